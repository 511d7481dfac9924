"""Files from other programs' writers: SPZ's extensions, SOG 1, `.ksplat` and zipped downloads."""

import gzip
import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from tests.splats.reference import covariances, rotation_matrices
from tests.splats.sources.plies import as_cloud, assert_same_cloud, columns_of, opened, save, world
from tests.support.node import run_node
from tests.support.web_formats import errors, load_ply, random_block, save_ply

HERE = Path(__file__).parent


def adobe(*arguments):
    return run_node(HERE / "adobe_spz.mjs", "@adobe/spz", *arguments)


def values(cloud):
    return {name: cloud[name].values for name in cloud.data_vars}


def assert_agrees_with_the_peer(path, peer, tmp_path):
    peer(path, tmp_path / "peer.ply")
    cloud, said = opened(path)
    assert said == []
    assert max(errors(values(cloud), load_ply(tmp_path / "peer.ply")).values()) < 1e-3


def test_spz_in_any_coordinate_system_opens_as_the_same_scene(tmp_path):
    sf.write_cloud(as_cloud(random_block(200, 15)), tmp_path / "in.spz")
    expected = values(opened(tmp_path / "in.spz")[0])
    names = adobe("relabel", tmp_path / "in.spz", tmp_path)
    assert len(names) == 16
    for name in names:
        cloud, said = opened(tmp_path / f"{name}.spz")
        assert (said, cloud.attrs) == ([], {"up": "-y"})
        np.testing.assert_array_equal(cloud.position, expected["position"])
        np.testing.assert_allclose(cloud.sh_rest, expected["sh_rest"], atol=0.01)
        np.testing.assert_allclose(covariances(cloud), covariances(expected), atol=1e-4)


def test_spz_tells_of_a_trainers_axes_in_a_way_that_both_peers_read(peer, tmp_path):
    block = random_block(50)
    sf.write_cloud(as_cloud(block, up="-y"), tmp_path / "out.spz")
    upright = np.reshape(adobe("load", tmp_path / "out.spz")["positions"], (-1, 3))
    np.testing.assert_allclose(upright, block["position"] * (1, -1, -1), atol=2e-4)
    assert_agrees_with_the_peer(tmp_path / "out.spz", peer, tmp_path)


def with_extensions(path, records):
    raw = bytearray(gzip.decompress(path.read_bytes()))
    raw[14] |= 2
    path.write_bytes(gzip.compress(raw + records))
    return path


def test_a_georeferenced_spz_lands_on_the_globe(tmp_path):
    sf.write_cloud(as_cloud(random_block(50)), tmp_path / "in.spz", spz_version=3)
    place = 4177969.1, 855794.2, 4727453.3, 0.1, 0.5, -0.7, 0.5, 2.0, np.nan
    payload = struct.pack("<BBH9d", 1, 0, 9, *place) + b"EPSG:4978"
    with_extensions(tmp_path / "in.spz", struct.pack("<II", 0x4E530001, len(payload)) + payload)
    theirs, (cloud, said) = adobe("load", tmp_path / "in.spz"), opened(tmp_path / "in.spz")
    turn = (
        theirs["place"]["scale"] * rotation_matrices([np.roll(theirs["place"]["rotation"], 1)])[0]
    )
    expected = np.reshape(theirs["positions"], (-1, 3)) @ turn.T + theirs["place"]["origin"]
    assert (said, cloud.attrs["crs"]) == ([], "EPSG:4978")
    np.testing.assert_allclose(world(cloud), expected, 0, 1e-5)


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (struct.pack("<III", 0xADBE0003, 4, 17), "coordinate system 17"),
        (struct.pack("<III", 0xADBE0003, 400, 4), "runs past the end"),
        (struct.pack("<IIB75x", 0x4E530001, 76, 1), "means nothing"),
    ],
)
def test_a_damaged_extension_is_refused(records, cause, tmp_path):
    sf.write_cloud(as_cloud(random_block(5)), tmp_path / "in.spz", spz_version=3)
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.open_cloud(with_extensions(tmp_path / "in.spz", records))


def test_spz_2_is_written_and_opens_with_or_without_gzip(peer, tmp_path):
    block = random_block(2000, 3)
    sf.write_cloud(as_cloud(block), tmp_path / "two.spz", spz_version=2)
    raw = gzip.decompress((tmp_path / "two.spz").read_bytes())
    assert raw[4] == 2
    assert len(raw) == 16 + 2000 * 28, "GaussianSplats3D refuses anything after the tables"
    (tmp_path / "raw.spz").write_bytes(raw)
    for name in ("two.spz", "raw.spz"):
        assert_agrees_with_the_peer(tmp_path / name, peer, tmp_path)
    loaded = adobe("load", tmp_path / "two.spz")
    theirs = np.roll(np.reshape(loaded["rotations"], (-1, 4)), 1, 1)
    turns = rotation_matrices(theirs).transpose(0, 2, 1) @ rotation_matrices(block["rotation"])
    # The writer may name and point the axes otherwise, and the scales must follow them.
    axes = np.rint(turns)
    scales = np.einsum("nij,ni->nj", abs(axes), np.reshape(loaded["scales"], (-1, 3)))
    assert abs(scales - block["log_scale"]).max() < 0.04
    degrees = np.degrees(np.arccos(((np.einsum("nij,nij->n", axes, turns) - 1) / 2).clip(-1, 1)))
    assert np.median(degrees) < 0.7
    assert degrees.max() < 6


@pytest.mark.parametrize("coeffs", [0, 8])
def test_sog_1_agrees_with_the_peer(coeffs, peer, tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "scene"
    folder.mkdir()
    for name in ("means_l", "means_u", "scales", "quats", "sh0", "labels", "centroids"):
        pixels = random.integers(90, 166, (3, 512, 4) if name == "centroids" else (8, 8, 4), "u1")
        pixels[..., 3] = {"quats": 253, "sh0": pixels[..., 3]}.get(name, 255)
        pixels[..., 1] *= name != "labels"
        Image.fromarray(pixels).save(folder / f"{name}.webp", lossless=True, exact=True)

    def entry(low, high, *images):
        return {"shape": [60], "mins": low, "maxs": high, "files": [f"{n}.webp" for n in images]}

    meta = {
        "means": entry([-1, -2, -3], [1, 3, 2], "means_l", "means_u"),
        "scales": entry([-6, -7, -8], [-2, -3, -1], "scales"),
        "quats": {"files": ["quats.webp"]},
        "sh0": entry([-2, -1, -3, -4], [2, 3, 1, 5], "sh0"),
    } | ({"shN": entry(-0.5, 0.7, "centroids", "labels")} if coeffs else {})
    (folder / "meta.json").write_text(json.dumps(meta))
    assert_agrees_with_the_peer(folder / "meta.json", peer, tmp_path)
    with zipfile.ZipFile(tmp_path / "scene.sog", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    assert opened(tmp_path / "scene.sog")[0].equals(opened(folder)[0])


@pytest.fixture(scope="module")
def ksplats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ksplat")
    source = save_ply(random_block(2000, 8), folder / "in.ply")
    run_node(HERE / "ksplat.mjs", "@mkkellogg/gaussian-splats-3d", source, folder)
    return folder


@pytest.mark.parametrize("level", [0, 1, 2])
def test_ksplat_agrees_with_the_peer_and_with_its_source(level, ksplats, peer, tmp_path):
    assert_agrees_with_the_peer(ksplats / f"{level}.ksplat", peer, tmp_path)
    found, source = values(opened(ksplats / f"{level}.ksplat")[0]), load_ply(ksplats / "in.ply")
    nearest = np.linalg.norm(found["position"][:, None] - source["position"], axis=2).argmin(axis=1)
    assert len(set(nearest)) == 2000
    assert max(errors(found, {n: v[nearest] for n, v in source.items()}).values()) < 0.02


def test_a_damaged_ksplat_is_refused(ksplats, tmp_path):
    data = (ksplats / "1.ksplat").read_bytes()
    for damaged in (data[:100], data[:5000], data[:-9], data[:4096] + b"\xff" * 4 + data[4100:]):
        (tmp_path / "bad.ksplat").write_bytes(damaged)
        with pytest.raises(sf.SplatflowError, match="cut short or damaged"):
            sf.open_cloud(tmp_path / "bad.ksplat")


def zipped(path, **files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("text", [False, True])
def test_a_zip_of_one_ply_opens_as_that_ply(text, tmp_path):
    block = random_block(20_000 if text else 100, 3)
    data = save(tmp_path / "in.ply", columns_of(block), text=text).read_bytes()
    beside = {"__MACOSX/a/._Scene.PLY": b"\0\5\26\7", "a/README.txt": b"hello"}
    assert_same_cloud(zipped(tmp_path / "download.zip", **{"a/Scene.PLY": data}, **beside), block)


def test_a_zip_is_planned_unread_and_its_faults_are_named(cli, tmp_path):
    data = save_ply(random_block(100), tmp_path / "in.ply").read_bytes()
    zipped(tmp_path / "one.zip", **{"a.ply": data})
    (tmp_path / "job.toml").write_text(
        '[open_cloud.a]\npaths = "one.zip"\n[write_cloud.b]\ncloud = "a"\ndestination = "a.spz"'
    )
    assert "100 splats" in cli("run", tmp_path / "job.toml", "--dry-run").out
    with pytest.raises(sf.SplatflowError, match=r"2 PLY files \(a.ply, b.ply\)"):
        sf.open_cloud(zipped(tmp_path / "two.zip", **{"a.ply": data, "b.ply": data}))
    with pytest.raises(sf.SplatflowError, match=r"a.ply in .*cut.zip is cut short"):
        sf.open_cloud(zipped(tmp_path / "cut.zip", **{"a.ply": data[:-30]}))
