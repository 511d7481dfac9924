"""Slips that look like a request, and would give a wrong result if taken at their word."""

import inspect
import os

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from tests.support.outputs import random_cloud


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        sf.write_cloud(random_cloud(100), f"{name}.ply")


SWITCHES = [
    (name, keyword)
    for name in dir(sf)
    if inspect.isfunction(function := getattr(sf, name)) and name[0] != "_"
    for keyword, parameter in inspect.signature(function).parameters.items()
    if isinstance(parameter.default, bool)
]


@pytest.mark.parametrize(("name", "keyword"), SWITCHES)
def test_no_switch_takes_text_for_true(name, keyword):
    cloud, land = random_cloud(9), xr.DataArray(np.zeros((9, 9)), dims=("y", "x"))
    scene = "tileset.json" * (keyword == "statistics")
    arguments = {
        "align_to": (cloud, cloud),
        "apply_matrix": (cloud, np.eye(4)),
        "compare": (cloud, cloud),
        "convert_each": ("a.ply", "{name}/tileset.json"),
        "heightfield": (9, 9),
        "lod_stats": ("a.ply",),
        "merge_clouds": ([cloud],),
        "open_cloud": ("a.ply",),
        "render_world": (sf.heightfield(9, 9), "out.png"),
        "repair_tileset": ("tileset.json", "out/tileset.json"),
        "write_cloud": (cloud, scene or "out.ply"),
        "write_terrain": (land, scene or "out.tif"),
    }.get(name, (cloud,))
    if name == "repair_tileset":
        sf.write_terrain(land, "tileset.json")
    more = {"crop": {"sphere": ((0, 0, 0), 1)}, "transform": {"scale": 2}}.get(name, {})
    with pytest.raises(sf.SplatflowError, match=f"{keyword}.*'no'"):
        getattr(sf, name)(*arguments, **more, **{keyword: "no"})


@pytest.mark.parametrize("output", ["{name}.spz", "*.spz", "web/{name}/meta.json"])
def test_a_pattern_is_no_name_for_one_output(output, cli, no_compute):
    assert "--each" in cli("convert", "*.ply", output, "--decimate", "50%").err
    with pytest.raises(sf.SplatflowError, match="convert_each"):
        sf.write_cloud(random_cloud(9), output)
    with open("job.toml", "w") as file:
        file.write('[open_cloud.a]\npaths = "*.ply"\n')
        file.write(f'[write_cloud.a]\ncloud = "a"\ndestination = "{output}"\n')
    assert "job.toml:5" in cli("run", "job.toml").err
    assert sorted(os.listdir()) == ["a.ply", "b.ply", "job.toml"]


def test_a_flag_may_come_between_the_names(cli):
    assert cli("convert", "a.ply", "b.ply", "--where", "x < 1e9", "c.ply", "-q").status == 0
    assert sf.open_cloud("c.ply").sizes["splat"] == 200
    assert "unrecognized arguments: --wher" in cli("convert", "a.ply", "d.ply", "--wher").err


@pytest.mark.parametrize("name", ["out.ply", "out.compressed.ply", "out.zarr"])
@pytest.mark.parametrize("loaded", [False, True])
def test_where_is_no_filter(name, loaded):
    cloud = sf.open_cloud("a.ply")
    cloud = cloud.compute() if loaded else cloud
    masked = cloud.where(east := cloud.position[:, 0] > 0)
    for slip in (masked, sf.transform(masked, scale=2), sf.merge_clouds([cloud, masked])):
        with pytest.raises(sf.SplatflowError, match="keep_where"):
            sf.write_cloud(slip, name)
    assert not os.path.exists(name)
    assert sf.write_cloud(sf.drop_invalid(masked), name).count == east.sum()
    assert np.isnan(sf.opacity(masked)).sum() == (~east).sum()


def test_where_after_a_filter_names_the_way_out():
    cloud = sf.keep_where(sf.open_cloud("a.ply"), "y > 0")
    with pytest.raises(sf.SplatflowError, match="keep_where"):
        sf.write_cloud(cloud.where(cloud.position[:, 0] > 0), "out.ply")


def test_the_nans_of_a_file_are_copied():
    with open("a.ply", "r+b") as file:
        row = 4 * file.read().count(b"property float")
        file.seek(-row, os.SEEK_END)
        file.write(np.full(row // 4, np.nan, "<f4").tobytes())
    cloud = sf.open_cloud("a.ply")
    for same in (cloud, cloud.compute(), sf.merge_clouds([cloud, cloud]).isel(splat=slice(100))):
        sf.write_cloud(same, "out.ply", overwrite=True)
        assert np.isnan(sf.open_cloud("out.ply").position).sum() == 3
