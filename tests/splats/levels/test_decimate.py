import gc

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.splats.catalog.edits import parse_target
from tests.splats.levels.scenes import (
    block_of,
    cloud_of,
    covariances,
    floor,
    ink_seen_from_above,
    opacity,
)
from tests.support.web_formats import load_ply, random_block, save_ply

WINDOW = 65_536


def decimated(block, **target):
    return block_of(sf.decimate(cloud_of(block), **target))


def assert_finite(block):
    assert all(np.isfinite(values).all() for values in block.values())


@pytest.mark.parametrize(
    ("total", "target", "expected"),
    [
        (1, {"count": 1}, 1),
        (2, {"count": 1}, 1),
        (3, {"count": 2}, 2),
        (1000, {"count": 1}, 1),
        (1000, {"count": np.int64(999)}, 999),
        (1000, {"fraction": 0.25}, 250),
        (WINDOW + 1, {"fraction": 0.1}, 6554),
        (2 * WINDOW + 5, {"count": 2}, 2),
    ],
)
def test_the_count_is_exact(total, target, expected):
    result = decimated(random_block(total), **target)
    assert len(result["position"]) == expected
    assert_finite(result)


def test_keeping_everything_changes_no_splat():
    block = random_block(500, coeffs=3)
    result = decimated(block, fraction=1)
    before, after = (np.argsort(each["position"][:, 0]) for each in (block, result))
    for name in block:
        np.testing.assert_array_equal(result[name][after], block[name][before])


@pytest.mark.parametrize("seed", range(5))
def test_a_merge_keeps_the_mean_covariance_and_colour(seed):
    """Equal sizes and opacities give equal weights, whatever the weighting."""
    block = random_block(6, coeffs=8, seed=seed)
    block["position"] *= 0.05
    block["log_scale"][:] = np.log([0.2, 0.05, 0.01])
    block["opacity_logit"][:] = -3
    merged = decimated(block, count=1)

    spread = np.cov(block["position"].T, bias=True) + covariances(block).mean(axis=0)
    np.testing.assert_allclose(covariances(merged)[0], spread, atol=1e-4 * spread.max())
    for name in ("position", "sh_dc", "sh_rest"):
        np.testing.assert_allclose(merged[name][0], block[name].mean(axis=0), atol=1e-6)


def test_a_faint_splat_hardly_moves_an_opaque_one():
    block = floor(2)
    block["opacity_logit"][:] = [5, -7]
    gap = np.linalg.norm(block["position"][0] - block["position"][1])
    moved = np.linalg.norm(decimated(block, count=1)["position"][0] - block["position"][0])
    assert moved < gap / 500


def test_twins_find_each_other():
    block = random_block(2000)
    block["opacity_logit"][:] = -3
    doubled = {name: np.concatenate([values, values]) for name, values in block.items()}
    merged = decimated(doubled, fraction=0.5)
    unmoved = np.isin(merged["position"][:, 0], block["position"][:, 0])
    assert unmoved.mean() > 0.99
    np.testing.assert_allclose(np.median(opacity(merged)), 2 * opacity(block)[0], rtol=1e-4)


def test_a_floor_stays_covered_across_windows_and_its_colours_stay_apart():
    block = floor(WINDOW + 20_000)
    merged = decimated(block, fraction=0.25)
    # The line crosses the whole floor, and so the border of the two windows.
    line = np.linspace([-4.5, -4.1], [4.5, 4.4], 120)
    kept = ink_seen_from_above(merged, line) / ink_seen_from_above(block, line)
    assert kept.mean() == pytest.approx(1, abs=0.03)
    assert kept.min() > 0.75
    assert np.mean(np.abs(merged["sh_dc"][:, 0]) < 1.4) < 0.001


def test_a_huge_backdrop_does_not_starve_the_subject():
    near, far = floor(8000), floor(8000, seed=1)
    far["position"] = far["position"] * 50 + [0, 0, 1000]
    far["log_scale"] += np.log(50)
    merged = decimated({name: np.concatenate([near[name], far[name]]) for name in near}, count=4000)
    assert np.count_nonzero(merged["position"][:, 2] < 500) > 1000


def test_far_floaters_are_not_smeared_into_the_scene():
    block = floor(5000)
    block["position"][:5] = np.random.default_rng(0).normal(0, 1e5, (5, 3))
    assert np.exp(decimated(block, fraction=0.25)["log_scale"]).max() < 1


def test_discs_stay_flat():
    block = floor(1000)
    block["log_scale"][:, 2] = -np.inf
    merged = decimated(block, count=200)
    assert (merged["log_scale"][:, 2] == -np.inf).all()
    assert np.abs(covariances(merged)[:, 2]).max() < 1e-9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("position", 1.0),
        ("position", 3e38),
        ("position", -3e38),
        ("log_scale", 3e38),
        ("log_scale", -3e38),
        ("rotation", 1e-44),
        ("rotation", 3e38),
        ("sh_dc", 3e38),
        ("opacity_logit", np.inf),
        ("opacity_logit", -np.inf),
    ],
)
@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.filterwarnings("error")
def test_extreme_valid_values_merge_to_valid_splats(name, value, step):
    block = random_block(600)
    block[name][::step] = value
    merged = decimated(block, count=40)
    assert len(merged["position"]) == 40
    assert not np.isnan(merged.pop("opacity_logit")).any()
    assert_finite(merged)


def test_invalid_splats_are_dropped_and_poison_nothing(tmp_path):
    block = random_block(1006, coeffs=3)
    clean = {name: values[6:] for name, values in block.items()}
    block["position"][0, 1] = block["sh_rest"][1, 2, 2] = block["opacity_logit"][2] = np.nan
    block["log_scale"][3, 0] = block["sh_dc"][4, 0] = np.inf
    block["rotation"][5] = 0
    with pytest.warns(sf.SplatflowWarning, match="Dropped 6 invalid"):
        merged = sf.decimate(cloud_of(block), fraction=0.5)
    xr.testing.assert_identical(merged, sf.decimate(cloud_of(clean), fraction=0.5))
    assert sf.write_cloud(merged, tmp_path / "out.ply").dropped == {"invalid": 6, "decimate": 500}


def test_only_kept_splats_count_and_the_place_is_carried():
    cloud = cloud_of(floor(2000)).assign_coords(origin=("axis", [6e5, 5e6, 20.0]))
    cloud = cloud.assign_attrs(crs="EPSG:32651").assign(label=cloud.opacity_logit)
    cloud["keep"] = cloud.position.isel(axis=0, drop=True) > 0
    with pytest.warns(sf.SplatflowWarning, match="Left out label"):
        merged = sf.decimate(cloud, fraction=0.5)
    assert merged.sizes["splat"] == round(int(cloud.keep.sum()) / 2)
    assert merged.position[:, 0].min() > 0
    assert merged.origin.values.tolist() == [6e5, 5e6, 20.0]
    assert merged.attrs["crs"] == "EPSG:32651"


def test_resources_never_change_the_result(tmp_path, scheduler):
    cloud = sf.open_cloud(save_ply(random_block(3 * WINDOW + 9), tmp_path / "in.ply"))
    sf.write_cloud(cloud, tmp_path / "in.zarr")
    expected = sf.decimate(cloud, fraction=0.3).compute()
    for source, resources in [
        (cloud.chunk(splat=30_011), sf.Resources(memory="100MB", workers=1)),
        (sf.open_cloud(tmp_path / "in.zarr"), sf.Resources(workers=3)),
        (cloud, sf.Resources(scheduler=scheduler, scratch=tmp_path)),
    ]:
        xr.testing.assert_equal(sf.decimate(source, fraction=0.3, resources=resources), expected)


def test_scratch_lives_as_long_as_the_result(tmp_path):
    resources = sf.Resources(scratch=tmp_path)
    position = sf.decimate(cloud_of(floor(100)), count=10, resources=resources).position
    gc.collect()
    assert position.values.shape == (10, 3)
    del position
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({}, "either a count or a fraction"),
        ({"count": 5, "fraction": 0.5}, "not both"),
        ({"count": 0}, "at least 1"),
        ({"count": 0.5}, "whole number"),
        ({"count": 101}, "from 1 to 100"),
        ({"count": 60}, "from 1 to 50"),
        ({"fraction": 0}, "above 0"),
        ({"fraction": 25}, "the most is 100%"),
        ({"fraction": float("nan")}, "above 0"),
        ({"fraction": "25%"}, "must be a finite number"),
        ({"fraction": 0.001}, "50 splats to 0"),
    ],
)
def test_a_bad_target_is_refused(tmp_path, target, message):
    cloud = cloud_of(floor(100)).assign(keep=("splat", np.arange(100) < 50))
    with pytest.raises(sf.SplatflowError, match=message):
        sf.decimate(cloud, **target, resources=sf.Resources(scratch=tmp_path))
    assert not list(tmp_path.iterdir())


def test_targets_as_text():
    assert parse_target("12.5%") == {"fraction": 0.125}
    assert parse_target("1,500,000") == parse_target("1500000") == {"count": 1_500_000}
    for text in ("", "0", "0%", "101%", "-5", "0.25", "1,5", "nan%", "9" * 5000):
        with pytest.raises(sf.SplatflowError, match=r"Cannot decimate|at least 1|above 0"):
            sf.decimate(cloud_of(floor(10)), **parse_target(text))


def test_the_command_decimates_after_the_other_edits(tmp_path, cli):
    source = save_ply(block_of(cloud_of(floor(2000))), tmp_path / "in.ply")
    run = cli("convert", source, tmp_path / "out.ply", "--decimate", "300", "--where", "x > 0")
    assert run.status == 0, run.err
    position = load_ply(tmp_path / "out.ply")["position"]
    assert len(position) == 300
    assert position[:, 0].min() > 0
