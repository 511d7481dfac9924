import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.splats.datasets import from_dataset
from tests.splats.sources.plies import (
    as_cloud,
    assert_holds,
    columns_of,
    opened,
    save,
    warnings_of,
    world,
)
from tests.support.web_formats import random_block


def merged(*clouds):
    return warnings_of(sf.merge_clouds, clouds)


def save_tiles(folder, blocks):
    return [
        save(folder / f"{index:04}.ply", columns_of(block), comments=[f"offsetx {10 * index}"])
        for index, block in enumerate(blocks)
    ]


@pytest.mark.parametrize("form", ["paths", "opened", "numpy", "odd chunks"])
def test_degrees_are_padded_and_positions_moved(tmp_path, form):
    blocks = [random_block(n, coeffs, n) for n, coeffs in ((50, 3), (60, 0), (70, 15), (80, 8))]
    paths = save_tiles(tmp_path, blocks)
    clouds = [sf.open_cloud(path) for path in paths]
    if form == "numpy":
        clouds = [cloud.compute().astype(float).transpose(..., "splat") for cloud in clouds]
    elif form == "odd chunks":
        clouds = [cloud.chunk(splat=17, axis=1) for cloud in clouds]
    cloud, said = opened(paths) if form == "paths" else merged(*clouds)

    for index, block in enumerate(blocks):
        rest = block.get("sh_rest", np.empty((60, 3, 0)))
        block["sh_rest"] = np.pad(rest, [(0, 0), (0, 0), (0, 15 - rest.shape[2])])
        block["position"] = np.float32(block["position"] + np.array([10.0 * index, 0, 0]))
    assert_holds(cloud, {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]})
    assert (cloud.origin.values.tolist(), said) == ([0, 0, 0], [])


def test_merging_computes_nothing_and_remembers_its_inputs(tmp_path, block, no_compute):
    first, second = map(sf.open_cloud, save_tiles(tmp_path, [block, block]))
    for cloud in (second, sf.keep_where(second, "opacity > 0.5")):
        both = sf.merge_clouds([first, cloud])
        assert {file.name for file in from_dataset(both).inputs} == {"0000.ply", "0001.ply"}


def test_edits_since_opening_are_not_lost(tmp_path, block):
    first, second = map(sf.open_cloud, save_tiles(tmp_path, [block, block]))
    cloud, _ = merged(first.assign(sh_dc=first.sh_dc * 2), second)
    np.testing.assert_array_equal(cloud.sh_dc[:200], 2 * block["sh_dc"])
    cloud, _ = merged(first.drop_vars("sh_rest"), second.assign_coords(origin=("axis", [0, 5, 0])))
    assert not cloud.sh_rest[:200].any()
    np.testing.assert_allclose(world(cloud)[200:], block["position"] + [0, 5, 0], atol=1e-6)
    assert merged(first.isel(splat=slice(0)), second.isel(splat=slice(7)))[0].sizes["splat"] == 7


def test_masks_and_their_counts_carry_over(tmp_path, block):
    cloud = as_cloud(block)
    left, bright = block["position"][:, 0] < 1, block["opacity_logit"] > 0
    cropped = sf.crop(cloud, box=((-9, -9, -9), (1, 9, 9)))
    parts = [cloud, sf.keep_where(cropped, "opacity > 0.5"), sf.keep_where(cloud, "opacity > 0.5")]
    both = sf.merge_clouds([*parts, cloud.assign(keep=("splat", ~left))])
    np.testing.assert_array_equal(both.keep, np.r_[[True] * 200, left & bright, bright, ~left])
    assert sf.write_cloud(both, tmp_path / "out.ply").dropped == {
        "crop-box": (~left).sum(),
        "where": (left & ~bright).sum() + (~bright).sum(),
        "keep": left.sum(),
    }


def test_extra_variables(block):
    cloud = as_cloud(block, site="quay", day=1).assign(unit=1.5, run=1)
    first = cloud.assign(label=("splat", np.arange(200), {"of": "trees"}), heat=cloud.sh_dc)
    second = cloud.assign(label=("splat", np.arange(200, dtype="u1")), run=2).assign_attrs(day=2)
    both, said = merged(first, second.assign_coords(pass_=("splat", np.ones(200, "i1"))))
    np.testing.assert_array_equal(both.label, np.tile(np.arange(200), 2))
    np.testing.assert_array_equal(both.heat, np.r_[block["sh_dc"], np.full((200, 3), np.nan)])
    np.testing.assert_array_equal(both.coords["pass_"], np.repeat([0, 1], 200))
    assert (both.attrs, both.label.attrs, both.unit) == ({"site": "quay"}, {"of": "trees"}, 1.5)
    assert "have heat, pass_" in said[0]
    assert "Left out run" in said[1]
    with pytest.raises(sf.SplatflowError, match="'heat': its dimensions"):
        sf.merge_clouds([first, first.assign(heat=first.rotation)])


def test_one_crs_in_any_spelling(block):
    clouds = [as_cloud(block), *(as_cloud(block, crs=crs) for crs in ("EPSG:2056", 2056))]
    assert merged(*clouds)[0].attrs == {"crs": "EPSG:2056"}
    with pytest.raises(sf.SplatflowError, match="cloud 2 is in EPSG:2056 and cloud 4 in local"):
        sf.merge_clouds([*clouds, as_cloud(block, crs="local")])


def test_a_render_mode_needs_every_cloud(block):
    mip = as_cloud(block, render_mode="mip", postshot_anti_aliasing=1)
    assert merged(mip, mip)[0].attrs == mip.attrs
    cloud, (said,) = merged(mip, as_cloud(block))
    assert cloud.attrs == {}
    assert "different render modes (mip, default)" in said


@pytest.mark.parametrize(("apart", "step"), [(32_000.5, None), (33_000, "0.002"), (4e6, "0.12")])
def test_distant_tiles(block, apart, step):
    cloud, said = merged(as_cloud(block, (5e5, 0, 0)), as_cloud(block, (5e5, apart, 0)))
    places = np.r_[block["position"] + [5e5, 0, 0], block["position"] + [5e5, apart, 0]]
    error = np.abs(world(cloud) - places).max()
    if step:
        assert f"no longer holds a millimetre: positions are rounded to steps of {step}" in said[0]
        assert 0.0005 < error < float(step)
    else:
        assert said == []
        assert error < 0.0005


def test_a_cloud_with_no_origin_does_not_cost_the_others_precision(block):
    cloud, (said,) = merged(as_cloud(block), as_cloud(block, (6e5, 5e6, 0)))
    assert "cloud 1, which has no origin" in said
    np.testing.assert_array_equal(cloud.position[200:], block["position"])


def test_wrong_arguments(block):
    cloud = as_cloud(block)
    concatenated = xr.concat(
        [as_cloud(block, (0, 0, 0)), as_cloud(block, (1, 0, 0))], "splat", coords="all"
    )
    for wrong, cause in [
        (cloud, "list of clouds"),
        ([], "no clouds"),
        ([cloud, "b.ply"], "not a str"),
        ([cloud, cloud.drop_vars("rotation")], "rotation"),
        ([cloud, concatenated], "origin varies"),
    ]:
        with pytest.raises(sf.SplatflowError, match=cause):
            sf.merge_clouds(wrong)


def test_small_tiles_share_blocks_and_warnings(tmp_path):
    block = random_block(1500)
    columns = columns_of(block) | {"keep": np.zeros(1500, "u1")}
    for index in range(100):
        save(tmp_path / f"{index:02}.ply", columns, comments=[f"offsetz {index}"])
    save(tmp_path / "50a.ply", {name: values[:0] for name, values in columns.items()})
    with pytest.warns(sf.SplatflowWarning) as caught:
        cloud = sf.open_cloud(tmp_path / "*.ply")
    ignored, skipped = (str(said.message) for said in caught)
    assert ignored.endswith("00.ply and 99 more: ignored the property keep.")
    assert "50a.ply: skipped" in skipped
    assert cloud.chunks["splat"] == (87 * 1500, 13 * 1500)
    assert len(cloud.position.data.dask.layers) == 3
    heights = block["position"][:, 2] + np.arange(100)[:, None]
    np.testing.assert_allclose(world(cloud)[:, 2], heights.ravel(), atol=1e-5)


def test_both_ways_of_joining_write_the_same_bytes_on_a_cluster(tmp_path, scheduler):
    paths = save_tiles(tmp_path, [random_block(300, coeffs, coeffs) for coeffs in (0, 3, 8)])
    loaded = sf.merge_clouds(sf.open_cloud(path).compute() for path in paths)
    here, there = tmp_path / "here.compressed.ply", tmp_path / "there.compressed.ply"
    sf.write_cloud(loaded, here)
    sf.write_cloud(sf.open_cloud(paths), there, resources=sf.Resources(scheduler=scheduler))
    assert here.read_bytes() == there.read_bytes()


def test_a_file_that_is_named_twice_is_read_once(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.ply", "b.ply", "scene/meta.json"):
        sf.write_cloud(as_cloud(block), name)
    names = ["*.ply", "a*", tmp_path / "scene/../b.ply", "scene", "scene/meta.json"]
    assert sf.open_cloud(names).sizes["splat"] == 3 * len(block["position"])
