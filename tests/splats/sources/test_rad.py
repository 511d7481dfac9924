"""Read `.rad` files that are laid out as Spark's builder does it, sound and damaged."""

import zlib

import numpy as np
import pytest

import splatflow as sf
from tests.lod.test_remote import serving
from tests.splats.levels.scenes import block_of, cloud_of
from tests.support.rad import foreign_rad, rad_bytes, stored, with_header
from tests.support.web_formats import assert_within, random_block

BLOCK = random_block(50, 3)
# A root with a leaf and a node of 47 leaves.
CHILDREN = [2, 0, 47, *[0] * 47], [1, 0, 3, *[0] * 47]
VARIABLES = {
    "center": "position",
    "alpha": "opacity_logit",
    "rgb": "sh_dc",
    "scales": "log_scale",
    "orientation": "rotation",
    "sh": "sh_rest",
}
# Half a step of each, over the ranges that `foreign_rad` gives.
ENCODINGS = {
    "center": {"f32_lebytes": 0, "f16": 2**-9, "f16_lebytes": 2**-9},
    "alpha": {"f16": 2**-12, "r8": 1 / 255},
    "rgb": {"f16": 0.001, "r8": 0.0105, "r8_delta": 0.0105},
    "scales": {"ln_f16": 2**-9, "ln_0r8": 3.5 / 254},
    "orientation": {"f16": 0.03},
    "sh": {"f16": 2**-12, "palette": 2**-12} | dict.fromkeys(["s8", "s8_delta", "r8_delta"], 0.002),
}


def opened(data, folder, **options):
    (folder / "a.rad").write_bytes(data)
    return sf.open_cloud(folder / "a.rad", **options)


@pytest.mark.parametrize(
    ("column", "encoding"), [(name, each) for name, known in ENCODINGS.items() for each in known]
)
def test_every_encoding(column, encoding, tmp_path):
    limits = dict.fromkeys(BLOCK, 1e-4) | {VARIABLES[column]: ENCODINGS[column][encoding] + 1e-6}
    assert_within(block_of(opened(foreign_rad(BLOCK, {column: encoding}), tmp_path)), BLOCK, limits)


def test_only_leaves_are_read_and_their_opacity_may_pass_one(tmp_path):
    alpha = np.array([2, 1.25, 1.5, *[0.5] * 47])
    data = foreign_rad(BLOCK, {"sh": "palette", "label": "u32"}, CHILDREN, alpha, compression=None)
    cloud = opened(data, tmp_path).compute()
    assert np.array_equal(cloud.position, np.delete(BLOCK["position"], [0, 2], axis=0))
    assert cloud.opacity_excess.values == pytest.approx([np.exp(3 / np.e) - 1, *[0] * 47])
    assert "opacity_excess" not in opened(foreign_rad(BLOCK, children=CHILDREN), tmp_path)


def split(folder, name, filename):
    data = foreign_rad(BLOCK)
    chunk = data[data.index(b"RADC") :]
    (folder / name).write_bytes(chunk)
    return with_header(data[: -len(chunk)], lambda at: at["chunks"][0].update(filename=filename))


def test_a_split_file_of_sparks_is_read_from_disk_and_from_a_server(tmp_path):
    local = opened(split(tmp_path, "é 100%-0.radc", "é 100%-0.radc"), tmp_path)
    assert_within(block_of(local), BLOCK, 1e-4)
    with serving(tmp_path) as server:
        assert_within(block_of(sf.open_cloud(f"{server.url}/a.rad")), BLOCK, 1e-4)
    with pytest.raises(sf.SplatflowError, match=r"one chunk of a split \.rad"):
        sf.open_cloud(tmp_path / "é 100%-0.radc")


@pytest.mark.parametrize(
    "name", ["../a.radc", "%2e%2e/a.radc", "/a.radc", "C:a.radc", "http://127.0.0.1/a.radc"]
)
def test_a_chunk_outside_the_folder_is_refused(name, tmp_path):
    with pytest.raises(sf.SplatflowError, match="no file in its folder"):
        opened(split(tmp_path, "a.radc", name), tmp_path)


def edited(**fields):
    return with_header(foreign_rad(BLOCK), lambda header: header.update(fields))


def with_alpha(fields, data):
    return rad_bytes(50, [({"property": "alpha", **fields}, data)])


DAMAGE = {
    "is cut short: its header promises": foreign_rad(BLOCK)[:-100],
    "is cut short inside a header": b"RAD0\1",
    "is empty: it holds no splats": edited(count=0, chunks=[]),
    "is of version 2": edited(version=2),
    "lists 1 chunks of 65,536 for 1,000,000,000,000 nodes": edited(count=10**12),
    "the nodes in a chunk, past the limit": edited(chunkSize=10**12, count=10**12),
    "holds 50 nodes from 0, where the header has 49": edited(count=49),
    "has no column sh2": edited(maxSh=2),
    "unknown encoding 'u16'": rad_bytes(50, [stored("alpha", "u16", np.ones(50))]),
    "gives no range for alpha": with_alpha({"encoding": "r8"}, bytes(50)),
    "has damaged data in alpha": with_alpha({"encoding": "f16", "compression": "gz"}, b"\xff" * 9),
    "too many values of alpha": with_alpha(
        {"encoding": "f32", "compression": "gz"}, zlib.compress(bytes(10**6), wbits=-15)
    ),
    "its tree has no leaves": foreign_rad(BLOCK, children=([1] * 50, [1] * 50)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=rf"a\.rad .*{cause}"):
        opened(DAMAGE[cause], tmp_path).compute()


def test_an_output_never_replaces_the_chunks_that_it_reads(tmp_path):
    sf.write_cloud(cloud_of(BLOCK), tmp_path / "a.rad", split=True)
    copy = (tmp_path / "b.rad").write_bytes((tmp_path / "a.rad").read_bytes())
    with pytest.raises(sf.SplatflowError, match="which is an input"):
        sf.write_cloud(sf.open_cloud(tmp_path / "b.rad"), tmp_path / "a.rad", overwrite=True)
    assert (tmp_path / "a.rad").stat().st_size == copy


def test_spark_means_the_same_by_the_rarer_encodings(engine, tmp_path):
    """Our tests' writer stands in for Spark's builder, so the viewer must agree with the reader."""
    block, eye = BLOCK | {"log_scale": BLOCK["log_scale"] / 6 - 0.7}, (5, -4, 12)
    rare = {"center": "f16_lebytes", "alpha": "r8", "rgb": "r8", "scales": "ln_f16"}
    rare |= {"orientation": "f16", "sh": "s8_delta"}
    block["log_scale"][0] = 1
    data = foreign_rad(block, rare, ([49, *[0] * 49], [1, *[0] * 49]))
    sf.write_cloud(opened(data, tmp_path), tmp_path / "a.ply")
    expected, _ = engine.draw_spark(tmp_path / "a.ply", eye)
    assert engine.covered(expected) > 0.05
    assert engine.psnr(engine.draw_spark(tmp_path / "a.rad", eye)[0], expected) > 50
