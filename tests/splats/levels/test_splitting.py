"""Splats too wide for CesiumJS, against the moments of the originals and against that viewer."""

import json

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.levels.splitting import split_wide
from tests.splats.edits.scenes import cloud_at
from tests.splats.reference import random_cloud, rotation_matrices

PLACE = (11, 48, 0)


def covariances(block):
    axes = rotation_matrices(block["rotation"]) * np.exp(block["log_scale"])[:, None]
    return axes @ axes.transpose(0, 2, 1)


@pytest.mark.parametrize("sizes", [(400, 2, 250), (1, 900, 30), (500, 500, 500)])
def test_pieces_have_the_place_and_the_spread_of_their_splat(sizes):
    splat = {name: at.values for name, at in random_cloud(1).data_vars.items()}
    splat["log_scale"][:] = np.log(sizes)
    pieces = split_wide(splat).splats
    assert np.isfinite((4 * covariances(pieces)).astype(np.float16)).all()
    np.testing.assert_allclose(pieces["position"].mean(axis=0), splat["position"][0], atol=0.01)
    spread = covariances(pieces).mean(axis=0) + np.cov(pieces["position"].T, bias=True)
    np.testing.assert_allclose(spread, covariances(splat)[0], atol=0.01 * max(sizes) ** 2)


def white_ground(folder, side, across):
    steps = np.linspace(-side / 2, side / 2, across)
    ground = np.stack(np.meshgrid(steps, steps, [0]), -1).reshape(-1, 3)
    cloud = cloud_at(ground, 0.64 * side / across).assign_attrs(up="z")
    cloud.sh_dc.values[:], cloud.opacity_logit.values[:] = 1.7, 3
    return sf.write_cloud(cloud, folder / "tileset.json", location=PLACE)


@pytest.mark.parametrize(("side", "levels"), [(20_000, 2), (60_000, 1)])
def test_every_level_of_a_wide_site_can_be_drawn_and_covers_it(side, levels, cli, tmp_path):
    assert white_ground(tmp_path, side, 160).count == 160**2
    for level in range(levels):
        tiles = sf.open_cloud(tmp_path, level=level)
        assert sf.scale(tiles).max() < 128
        areas = np.exp(np.sort(tiles.log_scale.values)[:, 1:].sum(axis=1))
        assert 2 * np.pi * (areas * sf.opacity(tiles).values).sum() > 2 * side**2
    with pytest.raises(sf.SplatflowError, match="has the levels"):
        sf.open_cloud(tmp_path, level=levels)
    root = json.loads((tmp_path / "tileset.json").read_text())["root"]
    assert ("content" in root) == (levels > 1)
    assert (
        cli("lod-stats", tmp_path / "tileset.json", tmp_path / "a", "--fail-on", "faults").status
        == 0
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cesium_draws_a_wide_site_from_afar(engine, tmp_path):
    white_ground(tmp_path, 20_000, 160)
    eye = np.array([0, -100_000, 1])
    picture, _ = engine.draw_tiles(tmp_path / "tileset.json", PLACE, eye, np.zeros(3))
    share = (20_000 / (2 * 100_000 * np.tan(np.radians(22.5)))) ** 2
    assert (picture[..., 0] > 128).mean() == pytest.approx(share, rel=0.1)
