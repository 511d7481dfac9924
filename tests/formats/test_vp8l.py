"""Our decoder of lossless WebP, against libwebp."""

import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from splatflow.core.errors import SplatflowError
from splatflow.formats.sog.noisy_webp import encode_noisy_webp
from splatflow.formats.sog.vp8l import decode_vp8l
from splatflow.formats.sog.vp8l_entropy import UnreadableError
from splatflow.formats.sog.webp import decode_webp
from tests.support.web_formats import damaged_copies, read_by_libwebp

pytestmark = pytest.mark.slow


def saved(rgba, **options):
    Image.fromarray(rgba).save(out := io.BytesIO(), "WEBP", exact=True, **options)
    return out.getvalue()


def ours(data):
    return decode_vp8l(memoryview(data)[20:])[..., None].view(np.uint8)


def pictures():
    random = np.random.default_rng(0)
    noise = random.integers(256, size=(67, 93, 4), dtype=np.uint8)
    smooth = (noise // 64).cumsum(axis=0).cumsum(axis=1).astype(np.uint8)
    found = {
        "noise": noise,
        "no alpha": noise[..., :3].copy(),
        "smooth": smooth,
        "grey": noise[..., :1] + noise // 64,
        "long codes": random.geometric(0.4, (150, 150, 4)).astype(np.uint8),
        "unlike parts": np.vstack([noise, smooth, noise & 3, noise | 0xF0]),
        "copies": np.tile(noise[:19, :23], (5, 6, 1)),
        "one pixel": noise[:1, :1].copy(),
        "one column": smooth[:, :1].copy(),
    }
    for colours in (1, 2, 3, 16, 17, 256, 700):
        found[f"{colours} colours"] = noise.reshape(-1, 4)[random.integers(colours, size=(41, 53))]
    return found


PICTURES = pictures()


@pytest.mark.parametrize("name", PICTURES)
def test_it_reads_what_libwebp_writes(name):
    for method, quality in [(0, 0), (1, 15), (4, 75)]:
        data = saved(PICTURES[name], lossless=True, method=method, quality=quality)
        np.testing.assert_array_equal(ours(data), read_by_libwebp(data))


def test_it_follows_copies_from_every_near_pixel():
    random = np.random.default_rng(0)
    rgba = random.integers(256, size=(8 * 17 * 9, 48, 4), dtype=np.uint8)
    for number, (up, left) in enumerate(np.ndindex(8, 17)):
        for x in range(12, 36):
            rgba[9 * number + 8, x] = rgba[9 * number + 8 - up, x + 8 - left]
    data = saved(rgba, lossless=True, method=1, quality=90)
    assert len(data) < rgba.size - 120 * 24 * 3
    np.testing.assert_array_equal(ours(data), rgba)


def test_it_knows_every_predictor():
    drifting = (PICTURES["noise"] // 16 - 8).cumsum(axis=1, dtype=np.uint8)
    data = bytes(encode_noisy_webp(drifting.view("<u4")[..., 0]))
    number, at, seen = int.from_bytes(data, "little"), 8 * 20 + 50, set()
    assert number >> at & 0xFF == 1  # The one predictor that our writer names.
    for mode in range(16):
        changed = (number + (mode - 1 << at)).to_bytes(len(data), "little")
        np.testing.assert_array_equal(found := ours(changed), read_by_libwebp(changed))
        seen.add(found.tobytes())
    assert len(seen) == 14


@pytest.mark.parametrize("name", ["smooth", "unlike parts", "copies", "3 colours"])
def test_a_damaged_stream_is_refused_or_read_as_libwebp_reads_it(name):
    data, read = saved(PICTURES[name], lossless=True), 0
    for rest in damaged_copies(data[25:], 150):
        stream = data[20:25] + rest + bytes(len(rest) % 2 == 0)
        copy = struct.pack("<4sI8sI", b"RIFF", 12 + len(stream), b"WEBPVP8L", len(stream)) + stream
        with suppress(UnreadableError):
            np.testing.assert_array_equal(ours(copy), read_by_libwebp(copy))
            read += 1
    assert 0 < read < 150


def test_a_large_image_may_be_lossy_or_have_tags_but_must_be_whole():
    rgba = np.tile(PICTURES["smooth"], (4, 3, 1))
    plain = saved(rgba, lossless=True, method=0)
    for data in (plain, saved(rgba, method=0), saved(rgba, lossless=True, method=0, xmp=b"<a/>")):
        found = decode_webp(data, "it", max_pixels=10**6)
        np.testing.assert_array_equal(found, read_by_libwebp(data))
    for data in (plain[:-2], plain[:25] + b"\xff" * (len(plain) - 25)):
        with pytest.raises(SplatflowError, match="it is cut short, damaged"):
            decode_webp(data, "it", max_pixels=10**6)
    with pytest.raises(SplatflowError, match="past the limit of 70,000"):
        decode_webp(plain, "it", max_pixels=70_000)
