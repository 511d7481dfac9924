"""Images and draw calls, by tile and by level."""

import base64
import json
import struct

import pytest

import splatflow as sf
from splatflow.formats.damage import DamagedError
from splatflow.formats.image_headers import image_header
from tests.lod.assets import Model, Quadtree, grid_arrays, image, levels_of, one_tile, square


def ktx2(width, height, levels, vulkan_format=0, bytes_per_pixel=1):
    sizes = [max(width >> n, 1) * max(height >> n, 1) * bytes_per_pixel for n in range(levels)]
    start = 80 + 24 * levels
    index = b"".join(
        struct.pack("<3Q", start + sum(sizes[n + 1 :]), size, size) for n, size in enumerate(sizes)
    )
    header = struct.pack("<9I32x", vulkan_format, 1, width, height, 0, 0, 1, levels, 0)
    return b"\xabKTX 20\xbb\r\n\x1a\n" + header + index + bytes(sum(sizes))


RGBA = 4 * 64 * 32
IMAGES = {
    "PNG": (image(64, 32), RGBA),
    "JPEG": (image(64, 32, "JPEG"), RGBA),
    "progressive JPEG with a profile": (
        image(64, 32, "JPEG", progressive=True, icc_profile=bytes(90_000)),
        RGBA,
    ),
    "WebP": (image(64, 32, "WEBP"), RGBA),
    "lossless WebP": (image(64, 32, "WEBP", lossless=True), RGBA),
    "extended WebP": (image(64, 32, "WEBP", exif=b"Exif\0\0II*\0"), RGBA),
    "Basis in KTX2": (ktx2(64, 32, 2), 64 * 32 + 32 * 16),
    "RGBA in KTX2": (ktx2(64, 32, 1, 37, 4), RGBA),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_embedded_in_a_uri_and_in_a_file(tmp_path, name):
    data, gpu = IMAGES[name]
    uri = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    content = square(0, 0, 1, images=[data, uri, "my%20image"])
    stats = one_tile(tmp_path, content, files={"my image": data}).isel(level=0, tile=0)
    assert (stats.texture_count, stats.texture_byte_count) == (3, 3 * len(data))
    assert (stats.texture_pixel_count, stats.texture_gpu_bytes) == (3 * 64 * 32, 3 * gpu)
    assert (stats.tile_texture_width, stats.tile_texture_height) == (64, 32)
    assert (stats.byte_count, stats.texture_file_bytes) == (len(content), len(data))


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_that_is_cut_or_scrambled_raises_nothing_else(name):
    def header(data):
        return image_header(lambda offset, length: data[offset : offset + length], len(data))

    whole, sizes = IMAGES[name][0], set()
    for length in (*range(min(len(whole) - 1, 120)), len(whole) - 1):
        with pytest.raises(DamagedError):
            header(whole[:length])
        for byte in (b"\0", b"\xff"):
            try:
                sizes.add(header(whole[:length] + byte + whole[length + 1 :])[:2])
            except DamagedError:
                sizes.add(None)
    assert {None, (64, 32)} <= sizes


def test_only_the_ends_of_an_image_are_read():
    data, asked = image(600, noisy=True), []
    image_header(lambda at, length: asked.append(length) or data[at : at + length], len(data))
    assert sum(asked) < 100 < len(data) / 10_000


def test_mipmaps_add_a_third(tmp_path):
    stats = one_tile(tmp_path, square(0, 0, 1, images=[image(96)], sampler=0))
    assert stats.texture_gpu_bytes[0] == 96 * 96 * 4 * 4 / 3


@pytest.mark.parametrize("tiles_per_task", [1, 50])
def test_a_shared_image_counts_once(tmp_path, tiles_per_task):
    tree = Quadtree(images=["maps/../atlas.png", "atlas.png", image(8)])
    tree.files["atlas.png"] = image(32)
    stats = sf.lod_stats(tree.save(tmp_path), tiles_per_task=tiles_per_task).compute()
    assert stats.texture_count.values.tolist() == [2, 5, 17]
    assert stats.texture_pixel_count.values.tolist() == [32 * 32 + 64 * n for n in (1, 4, 16)]
    assert set(stats.tile_texture_count.values) == {2}


@pytest.mark.parametrize(
    ("picture", "rule", "words", "complete"),
    [
        ("gone.png", "MissingContent", "needs gone.png, which does not exist", False),
        (image(64, noisy=True)[:-500], "DamagedTexture", "is cut short", True),
        (image(64, kind="GIF"), "UnknownTextureFormat", "GIF", True),
    ],
    ids=["missing", "damaged", "unknown"],
)
def test_a_bad_image_is_a_finding_on_its_tile(tmp_path, cli, picture, rule, words, complete):
    tree = Quadtree(2)
    tree.files["r2.glb"] = square(0, 400, 400, images=[picture])
    assert cli("lod-stats", tree.save(tmp_path), tmp_path).status == 0
    _, (_, fine) = levels_of(tmp_path / "stats.json")
    (issue,) = fine["issues"]
    assert (issue["id"], fine["triangleCount"]) == (rule, 4 * 128)
    assert "r2.glb" in issue["what"]
    assert words in issue["what"]
    assert json.loads((tmp_path / "stats.json").read_text())["complete"] == complete


def test_draw_calls_count_nodes_but_not_gpu_instances(tmp_path):
    model = Model().mesh(*grid_arrays())
    instances = {"attributes": {"TRANSLATION": model.accessor([[0, 0, 0]] * 5)}}
    node = {"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": instances}}
    model.json["scenes"][0]["nodes"].append(model.append("nodes", node))
    stats = one_tile(tmp_path, model.glb()).isel(level=0)
    assert (stats.primitive_count, stats.triangle_count) == (2, 12)
    assert stats.geometry_gpu_bytes == 4 * 12 + 6 * 4
