import gzip
import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import zstandard

from splatflow.core.errors import SplatflowError
from splatflow.formats.spz import container
from splatflow.formats.spz.attributes import choose_fractional_bits, decode_spz
from splatflow.formats.spz.encode import encode_positions, encode_splats
from splatflow.formats.spz.turning import with_least_turns
from tests.support.web_formats import assert_within, damaged_copies, random_block

HALF_STEPS = {
    "position": 2.0**-13,
    "log_scale": 1 / 32 + 1e-6,
    "rotation": 0.002,
    "sh_dc": 1 / 510 / 0.15 + 1e-6,
    "opacity_logit": 1 / 510,
    "sh_rest": 1 / 16,
}


def encode_spz(block, bits):
    tables, clamped = encode_splats(block, 4)
    return [encode_positions(tables[0], bits), *tables[1:]], clamped


def zstd_of(pieces, effort):
    return b"".join(container.zstd_stream(map(memoryview, pieces), sum(map(len, pieces)), effort))


def packed(version, count=50):
    """Return a file, and the tables that it holds."""
    tables = [table.tobytes() for table in encode_spz(random_block(count, 3), 12)[0]]
    header = container.SpzHeader(version, count, 3, 12)
    if version == 3:
        return gzip.compress(container.header_bytes(header) + b"".join(tables)), b"".join(tables)
    efforts = container.zstd_efforts(header, False)
    streams = [zstd_of([table], effort) for table, effort in zip(tables, efforts, strict=True)]
    head = container.header_bytes(header, list(map(len, streams)))
    return head + b"".join(streams), b"".join(tables)


def unpacked(data):
    file = io.BytesIO(data)
    return b"".join(container.unpack(file, container.read_header(file, "a.spz"), "a.spz", 16))


def old_header(version=3, count=1, flags=0):
    return struct.pack("<4sIIBBBB", b"NGSP", version, count, 0, 12, flags, 0)


@pytest.mark.parametrize("coeffs", [0, 3, 24])
def test_round_trip_is_within_half_a_step(coeffs):
    block = random_block(2000, coeffs)
    block["rotation"][:4] = [[0, 0, 0, -1e-30], [1e30, 1e30, 0, 0], [1, 1, 1, 1], [0, -1, 1, 0]]
    tables, clamped = encode_spz(block, 12)
    assert_within(decode_spz(tables, 12), block, HALF_STEPS)
    assert not clamped


@pytest.mark.parametrize(
    ("reach", "bits"), [(0.0, 12), (0.01, 16), (1, 12), (2047.9, 12), (2048, 11), (2**23 - 1, 0)]
)
def test_the_bits_are_chosen_so_that_nothing_wraps(reach, bits):
    assert choose_fractional_bits(reach) == bits
    block = random_block(1)
    block["position"][0] = reach, -reach, 0
    found = decode_spz(encode_spz(block, bits)[0], bits)["position"]
    assert np.abs(found - block["position"]).max() <= 2.0 ** -(bits + 1)


def test_values_past_a_range_saturate_and_are_counted_by_splat():
    block = random_block(10, 3)
    block["log_scale"][:3] = [[-12, 9, 0], [-np.inf, 0, 0], [3e38, 0, 0]]
    block["sh_rest"][4] = -3e38
    tables, clamped = encode_spz(block, 12)
    found = decode_spz(tables, 12)
    assert found["log_scale"][:3, :2].tolist() == [[-10, 5.9375], [-10, 0], [5.9375, 0]]
    assert (found["sh_rest"][4] == -1).all()
    assert clamped == {"a log scale outside -10 to 5.94": 2, "a harmonic outside -1 to 1": 1}


@pytest.mark.parametrize("version", [2, 4])
def test_invalid_splats_are_dropped_and_not_counted_as_clamped(version):
    block, bad = random_block(600, 3), []
    for name, values in block.items():
        for value in [np.nan, np.inf, -np.inf][: {"opacity_logit": 1, "log_scale": 2}.get(name, 3)]:
            bad.append(37 * len(bad))
            values[bad[-1], ...].flat[len(bad) % values[0].size] = value
    block["rotation"][599] = 0
    block["sh_dc"][599] = block["sh_rest"][599] = 50
    block["opacity_logit"][1:3], block["log_scale"][3] = (np.inf, -np.inf), -np.inf
    sound = {name: np.delete(values, [*bad, 599], axis=0) for name, values in block.items()}
    (found, clamped), (expected, _) = (
        encode_splats(with_least_turns(each, version, 24), version) for each in (block, sound)
    )
    assert [table.tobytes() for table in found] == [table.tobytes() for table in expected]
    assert (len(found[0]), clamped) == (599 - len(bad), {})


def test_a_zstd_stream_does_not_depend_on_its_pieces():
    rows = np.random.default_rng(0).integers(0, 40, (3000, 9), np.uint8)
    table = rows[np.random.default_rng(1).integers(0, 3000, 300_000)].tobytes()
    for effort in container.zstd_efforts(container.SpzHeader(4, 0, 0, 0), False)[:2]:
        whole = zstd_of([table], effort)
        assert (
            zstd_of([table[:1], table[1:16384], table[16384:99_999], table[99_999:]], effort)
            == whole
        )
        assert zstandard.decompress(whole) == table


def skewed(size, decay):
    return np.random.default_rng(size).geometric(decay, size).astype(np.uint8).tobytes()


def test_noise_and_repeats_deflate_as_well_as_by_zlib():
    for piece in (skewed(300_000, 0.3), skewed(300_000, 0.02), skewed(9000, 0.02) * 40):
        assert len(container.deflate_piece(memoryview(piece))[0]) < 1.01 * len(
            zlib.compress(piece, 5)
        )


def test_a_small_file_is_one_gzip_member_in_which_runs_shrink():
    random = np.random.default_rng(0)
    # Counts that double would give codes past the longest.
    skewed = random.permutation(np.arange(17, dtype="u1").repeat(2 ** np.arange(17)))
    noise = [random.integers(0, 256, size, "u1") for size in (1, 2048, 2051, 65536, 65537)]
    for tables in (noise, [skewed]):
        assert gzip.decompress(container.gzipped(tables)) == b"".join(tables)
    assert len(container.gzipped([noise[1].repeat(100)])) < 10_000


def test_deflated_pieces_join_as_one_gzip_member():
    pieces = [np.random.default_rng(size).bytes(size) for size in (16, 70_001, 0, 3, 1 << 18)]
    # The last block of the first has one byte, and the rarest bytes of the second get long codes.
    pieces += [skewed((1 << 18) + 1, 0.1), skewed(300_003, 0.5), bytes(300_000)]
    bodies, notes = zip(*map(container.deflate_piece, map(memoryview, pieces)), strict=True)
    head, tail = container.gzip_frame(notes)
    member = zlib.decompressobj(wbits=31)
    assert member.decompress(head + b"".join(bodies) + tail) == b"".join(pieces)
    assert member.eof
    assert not member.unused_data


@pytest.mark.parametrize("version", [3, 4])
def test_a_damaged_file_gives_the_same_tables_or_an_error(version):
    data, tables = packed(version)
    assert unpacked(data) == tables
    for copy in damaged_copies(data, 1500):
        with suppress(SplatflowError):
            assert unpacked(copy) in (tables, b"")


def test_extensions_after_the_tables_are_skipped():
    assert unpacked(gzip.compress(old_header(flags=2) + bytes(20) + b"vendor")) == bytes(20)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"ply\n" * 9), "a gzip archive of something other than SPZ"),
        (gzip.compress(old_header(version=1)), "SPZ version 1, and only versions 2 to 4"),
        (old_header() + bytes(19), "ends after 3 of its 4 bytes"),
        (gzip.compress(old_header(count=2) + bytes(21)), "ends after 1 of its 6 bytes"),
        (gzip.compress(old_header() + bytes(10**6)), "unpacks past the limit of 20 bytes"),
        (gzip.compress(old_header(count=10**9)), "20,000,000,000 bytes.*limit of 256,000,000"),
        (packed(4)[0][:-9], "cut short: its header promises 50 splats"),
        (packed(3)[0][:-4], "gzip stream ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_name(data, message):
    with pytest.raises(SplatflowError, match=f"a.spz .*{message}"):
        unpacked(data)
