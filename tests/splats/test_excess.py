"""Opacity above 1, as splat-transform's decimation writes it."""

import json
import zipfile

import numpy as np
import pytest
import xarray as xr
from plyfile import PlyData

import splatflow as sf
from tests.splats.sources.plies import DIMS, columns_of, save
from tests.support.web_formats import random_block

OPACITY = np.linspace(0.05, 2, 200, dtype="f4")
DRAWN = np.minimum(OPACITY, 1.5625)
"""PlayCanvas draws no more, and SOG holds no more."""


def dense_ply(path, block, opacity):
    columns = columns_of(block) | {"opacity_linear": np.asarray(opacity, "f4")}
    del columns["opacity"]
    return save(path, columns)


@pytest.fixture
def block():
    block = random_block(200)
    block["position"][:, 0] = np.linspace(0, 4, 200)
    return block


@pytest.fixture
def cloud(tmp_path, block):
    return sf.open_cloud(dense_ply(tmp_path / "dense.ply", block, OPACITY))


def along_x(path):
    cloud = sf.open_cloud(path).compute()
    return cloud.isel(splat=np.argsort(cloud.position.values[:, 0]))


def version_of(sog):
    return json.loads(zipfile.ZipFile(sog).read("meta.json"))["version"]


def test_a_ply_keeps_it_through_a_store_and_a_turn(tmp_path, cloud):
    sf.write_cloud(cloud, tmp_path / "a.zarr", order="keep")
    sf.write_cloud(
        sf.transform(sf.open_cloud(tmp_path / "a.zarr"), rotate=(0, 0, 90)), tmp_path / "b.ply"
    )
    vertex = PlyData.read(tmp_path / "b.ply")["vertex"]
    assert "opacity" not in vertex
    np.testing.assert_allclose(vertex["opacity_linear"], OPACITY, rtol=3e-7)


def test_the_usual_forms_are_written_when_no_kept_opacity_passes_one(tmp_path, cloud):
    faint = sf.keep_where(cloud, "opacity <= 1")
    assert sf.write_cloud(faint, tmp_path / "a.ply").count == (OPACITY <= 1).sum()
    logits = PlyData.read(tmp_path / "a.ply")["vertex"]["opacity"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), OPACITY[OPACITY <= 1], rtol=1e-6)
    sf.write_cloud(faint, tmp_path / "a.sog")
    assert version_of(tmp_path / "a.sog") == 2


def test_an_edit_of_the_logit_alone_sets_the_opacity(tmp_path, cloud):
    half = cloud.assign(opacity_logit=xr.zeros_like(cloud.opacity_logit))
    assert (sf.opacity(half) == 0.5).all()
    sf.write_cloud(half, tmp_path / "a.splat")
    np.testing.assert_allclose(sf.open_cloud(tmp_path / "a.splat").log_scale, cloud.log_scale, 1e-5)


def test_a_merge_with_an_ordinary_cloud_keeps_both(tmp_path, block, cloud):
    plain = save(tmp_path / "plain.ply", columns_of(block))
    expected = np.r_[1 / (1 + np.exp(-block["opacity_logit"])), OPACITY]
    by_hand = xr.concat([sf.open_cloud(plain), cloud], "splat")
    for both in (sf.open_cloud([plain, tmp_path / "dense.ply"]), by_hand):
        np.testing.assert_allclose(sf.opacity(both), expected, atol=1e-6)
    twice = sf.open_cloud([tmp_path / "dense.ply", dense_ply(tmp_path / "b.ply", block, OPACITY)])
    np.testing.assert_allclose(sf.opacity(twice), np.r_[OPACITY, OPACITY], atol=1e-6)


@pytest.mark.parametrize("name", ["a.sog", "lod-meta.json"])
def test_sog_holds_it_by_default(tmp_path, cloud, name):
    sf.write_cloud(cloud, tmp_path / name)
    np.testing.assert_allclose(sf.opacity(along_x(tmp_path / name)), DRAWN, atol=0.007)


def test_sog_goes_both_ways_with_the_peer(tmp_path, cloud, peer):
    sf.write_cloud(cloud, tmp_path / "ours.sog", order="keep")
    peer(tmp_path / "ours.sog", tmp_path / "theirs.ply")
    theirs = PlyData.read(tmp_path / "theirs.ply")["vertex"]["opacity_linear"]
    np.testing.assert_allclose(theirs, DRAWN, atol=0.007)
    peer(tmp_path / "dense.ply", tmp_path / "theirs.sog")
    np.testing.assert_allclose(sf.opacity(along_x(tmp_path / "theirs.sog")), DRAWN, atol=0.007)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ply", {"opacity_logits": True}),
        ("a.sog", {"sog_version": 2}),
        ("lod-meta.json", {"sog_version": 2}),
        *((name, {}) for name in ("a.compressed.ply", "a.splat", "a.spz")),
        ("a.glb", {"up": "-y"}),
        ("tileset.json", {"up": "-y", "location": (0, 0, 0)}),
    ],
)
def test_other_formats_widen_what_they_cannot_hold(tmp_path, block, name, options):
    block["log_scale"][:] = -3
    dense = sf.open_cloud(dense_ply(tmp_path / "dense.ply", block, OPACITY))
    sf.write_cloud(dense, tmp_path / name, **options)
    found = sf.open_cloud(tmp_path / name)
    np.testing.assert_allclose(np.sort(sf.opacity(found)), np.minimum(OPACITY, 1), atol=0.003)
    growth = np.sort(sf.scale(found)) / np.exp(-3)
    np.testing.assert_allclose(growth, np.cbrt(np.maximum(DRAWN, 1)), rtol=0.035)


@pytest.mark.slow
def test_a_pipeline_on_a_cluster_writes_the_same_bytes(tmp_path, cloud, cli, scheduler):
    steps = '[open_cloud.a]\npaths = "dense.ply"\n[decimate.b]\ncloud = "a"\ncount = 190\n'
    for name in ("ply", "sog"):
        steps += f'[write_cloud.{name}]\ncloud = "b"\ndestination = "far.{name}"\n'
    (tmp_path / "job.toml").write_text(steps)
    assert "Checking opacity" in cli("run", tmp_path / "job.toml", "--dry-run").out
    assert cli("run", tmp_path / "job.toml", "--scheduler", scheduler).status == 0
    for name in ("ply", "sog"):
        sf.write_cloud(sf.decimate(cloud, count=190), near := tmp_path / f"near.{name}")
        assert (tmp_path / f"far.{name}").read_bytes() == near.read_bytes()
        assert sf.opacity(sf.open_cloud(near)).max() > 1.5


def ball(opacity, count=1):
    values = {
        "position": np.zeros((count, 3)),
        "log_scale": np.full((count, 3), -1.0),
        "rotation": np.tile([1.0, 0, 0, 0], (count, 1)),
        "sh_dc": np.zeros((count, 3)),
        "opacity_logit": np.full(count, np.inf),
    }
    cloud = xr.Dataset({name: (DIMS[name], at) for name, at in values.items()})
    return cloud.assign(opacity_excess=("splat", np.full(count, opacity - 1.0)))


def alpha_of(cloud):
    return sf.render(cloud, size=(96, 96), eye=(0, 0, -4), target=(0, 0, 0), up="-y").alpha.values


@pytest.mark.parametrize(("opacity", "drawn"), [(1.2, 1.2), (1.5, 1.5), (4, 1.5625)])
def test_a_picture_covers_in_proportion_within_the_same_rim(opacity, drawn):
    plain, dense = alpha_of(ball(1)), alpha_of(ball(opacity))
    assert dense.sum() / plain.sum() == pytest.approx(drawn, rel=0.005)
    assert (dense > 0).sum() == pytest.approx((plain > 0).sum(), rel=0.03)
    assert dense.max() == pytest.approx(1, abs=1e-3)


def test_decimation_counts_it_and_leaves_single_splats_whole():
    far = ball(1.4).assign(position=lambda cloud: cloud.position + 100)
    sizes = []
    for opacity in (1, 1.5):
        fewer = sf.decimate(xr.concat([ball(opacity, 2), far], "splat"), count=2)
        np.testing.assert_allclose(sf.opacity(fewer), [1, 1.4], atol=1e-3)
        sizes.append(float(sf.scale(fewer)[0]))
    assert sizes[1] > 1.05 * sizes[0]


@pytest.mark.slow
def test_the_engine_draws_what_we_draw(tmp_path, engine):
    block = random_block(1500)
    block["log_scale"] = block["log_scale"] / 3 - 1
    path = dense_ply(tmp_path / "dense.ply", block, np.linspace(0.8, 2, 1500))
    view = {"eye": (1, 1, -14), "target": (1, 1, 1)}
    theirs, cloud = engine.draw(path, **view), sf.open_cloud(path)

    def score(cloud):
        own = sf.render(cloud, size=(512, 512), up="-y", background="#1a1a1a", **view)
        return engine.psnr(np.rint(255 * own.colour.values), theirs)

    assert score(cloud) > 40 > 32 > score(cloud.drop_vars("opacity_excess"))
