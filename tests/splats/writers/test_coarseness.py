"""`coarseness` saves bytes where it shows least, in files that other readers take."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy.spatial import cKDTree

import splatflow as sf
from splatflow.splats.cloud import DIMS
from splatflow.splats.coarse.steps import coarsened
from tests.splats.render.scenes import globe
from tests.support.web_formats import random_block

pytestmark = pytest.mark.filterwarnings("ignore:Splats were clamped")
slow = pytest.mark.slow


def cloud_of(block, **attrs):
    return xr.Dataset({name: (DIMS[name], values) for name, values in block.items()}, attrs=attrs)


def shells(*radii):
    """Return opaque spheres around one centre, of splats of one size and of any colour."""
    counts = [int(30_000 * radius**2) for radius in radii]
    block = random_block(sum(counts))
    block["position"] = np.random.default_rng(1).normal(size=(sum(counts), 3)).astype("f4")
    block["position"] *= (np.repeat(radii, counts) / np.linalg.norm(block["position"], axis=1))[
        :, None
    ]
    block["log_scale"][:], block["opacity_logit"][:] = np.log(0.02), 4
    return block


@slow
def test_what_lies_close_behind_others_is_coarser_but_not_what_stands_in_a_room():
    def step_at(radius, *radii):
        steps = coarsened(
            block := shells(*radii), 3, runs=[0, len(shells(*radii)["position"])]
        ).steps
        return np.median(
            steps["sh_dc"][abs(np.linalg.norm(block["position"], axis=1) - radius) < 0.01]
        )

    alone = step_at(0.2, 0.2)
    assert step_at(0.2, 0.2, 0.3) > 1.5 * alone
    assert step_at(0.2, 0.2, 1.4) < 1.3 * alone


@slow
@pytest.mark.parametrize(("name", "strong"), [("opacity_logit", 1), ("log_scale", -1)])
def test_faint_and_small_splats_get_wider_steps(name, strong):
    block = shells(0.3)
    block[name][::2] -= 7 if strong > 0 else 1.5
    steps = coarsened(block, 2, runs=[0, len(block[name])]).steps["sh_dc"]
    is_weak = block[name].reshape(len(steps), -1)[:, 0] < block[name].max()
    assert np.median(steps[is_weak]) > 1.5 * np.median(steps[~is_weak])


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.sog", {}), ("a.sog", {"sog_version": 3}), ("a.spz", {}), ("a.spz", {"spz_version": 2})],
)
def test_each_turn_of_the_dial_trades_score_for_bytes(name, options, tmp_path):
    rest = np.random.default_rng(0).normal(0, 0.05, (3000, 3, 3)).astype("f4")
    cloud, sizes, scores = globe().assign(sh_rest=(DIMS["sh_rest"], rest)), [], []
    for level in (0, 6, 9):
        written = sf.write_cloud(cloud, tmp_path / f"{level}{name}", coarseness=level, **options)
        assert sf.open_cloud(written.path).sizes["splat"] == written.count
        assert written.count + written.dropped.get("coarseness", 0) == 3000
        sizes.append(written.bytes)
        scores.append(float(sf.compare(cloud, written.path, size=64).psnr))
    assert sizes[0] > sizes[1] > sizes[2]
    assert scores[0] > scores[1] > scores[2] > 22


@slow
@pytest.mark.parametrize("name", ["a.sog", "a.spz"])
def test_odd_splats_keep_what_makes_them_odd(name, tmp_path):
    block = random_block(4000)
    block["log_scale"][:, 2], block["log_scale"][5] = -np.inf, (3, 3, -np.inf)
    block["opacity_logit"][5], block["sh_dc"][5], block["position"][6] = np.inf, 3, np.nan
    block["log_scale"][7], block["opacity_logit"][8] = -np.inf, -np.inf
    with pytest.warns(sf.SplatflowWarning, match="1 invalid"):
        sf.write_cloud(cloud_of(block), tmp_path / name, coarseness=7)
    found = sf.open_cloud(tmp_path / name).compute()
    assert found.log_scale[:, 2].max() <= -10
    huge = found.isel(splat=int(found.log_scale.values[:, 0].argmax()))
    assert huge.log_scale.values[:2] == pytest.approx(3, abs=0.3)
    assert huge.sh_dc.values == pytest.approx(3, abs=0.3)
    assert huge.opacity_logit == np.inf


def test_a_log_scale_near_the_end_of_float32_harms_no_other(tmp_path):
    block = random_block(3000)
    block["log_scale"][:], block["opacity_logit"][:] = -3, 4
    block["log_scale"][5] = 3e38
    sf.write_cloud(cloud_of(block), tmp_path / "a.sog", coarseness=1, up="y")
    found = np.sort(sf.open_cloud(tmp_path / "a.sog").log_scale.values, axis=None)
    np.testing.assert_allclose(found[:-3], -3, atol=0.1)
    assert (found[-3:] > 1e30).all()


@slow
@pytest.mark.parametrize("name", ["a.sog", "a.spz", "lod-meta.json"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_cloud_of_next_to_nothing(name, count, tmp_path):
    block = random_block(count, 3)
    assert sf.write_cloud(cloud_of(block), tmp_path / name, coarseness=10).count == count
    found = sf.open_cloud(tmp_path / name).position.values
    assert cKDTree(block["position"]).query(found)[0].max() < 0.5


@slow
def test_streamed_leaves_keep_their_splats_inside_their_bounds(tmp_path):
    cloud, out = cloud_of(shells(1.1)), tmp_path / "coarse/lod-meta.json"
    plain = sf.write_cloud(cloud, tmp_path / "plain/lod-meta.json", levels=2)
    written = sf.write_cloud(cloud, out, levels=2, coarseness=10)
    assert written.count == plain.count
    assert written.bytes < 0.6 * plain.bytes
    meta, leaves = json.loads(out.read_text()), 0
    files = [sf.open_cloud(out.parent / name).position.values for name in meta["filenames"]]
    for node in (nodes := [meta["tree"]]):
        nodes += node.get("children", [])
        for run in node.get("lods", {}).values():
            own, leaves = files[run["file"]][run["offset"] :][: run["count"]], leaves + 1
            assert ((own >= node["bound"]["min"]) & (own <= node["bound"]["max"])).all()
    assert leaves > 4


@slow
@pytest.mark.parametrize("name", ["a.sog", "a.spz"])
def test_the_bytes_are_the_same_on_any_resources(name, scheduler, tmp_path):
    cloud, files = cloud_of(shells(1, 1.2)), []
    for chunk, resources in (
        (-1, sf.Resources(workers=2)),
        (9999, sf.Resources(scheduler=scheduler)),
    ):
        files.append(tmp_path / str(chunk) / name)
        sf.write_cloud(cloud.chunk(splat=chunk), files[-1], coarseness=5, resources=resources)
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.sog", {"coarseness": 11}, "from 0 to 10"),
        ("a.spz", {"coarseness": float("nan")}, "coarseness"),
        ("a.spz", {"coarseness": 2, "order": "keep"}, "Leave out --order"),
        ("a.ply", {"coarseness": 2}, "does not apply"),
    ],
)
def test_a_coarseness_that_cannot_be(name, options, message, tmp_path):
    with pytest.raises(sf.SplatflowError, match=message):
        sf.write_cloud(globe(), tmp_path / name, **options)
