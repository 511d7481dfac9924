"""A PLY's own properties, its up axis, and the way back to a 2DGS trainer."""

import numpy as np
import pytest
import xarray as xr
from plyfile import PlyData

import splatflow as sf
from tests.splats.reference import covariances
from tests.splats.sources.plies import as_cloud, columns_of, opened, save
from tests.support.web_formats import load_ply, random_block

COUNT = 300
OWN = {
    "label": np.arange(COUNT, dtype="i4") + 2**30,
    "Class": (np.arange(COUNT) % 7).astype("u1"),
    "time": 1e9 + np.arange(COUNT) / 8,
}


@pytest.fixture
def block():
    return random_block(COUNT, 3)


@pytest.mark.parametrize("form", [{}, {"text": True}, {"byte_order": ">"}])
def test_own_properties_keep_their_values_and_types(form, block, cli, tmp_path):
    source = save(tmp_path / "in.ply", OWN | columns_of(block), **form)
    assert cli("convert", source, tmp_path / "out.zarr", "-q") == (0, "", "")
    flags = "--extra-properties", "--where", f"class == 3 and label > {2**30 + 100}", "-q"
    assert cli("convert", tmp_path / "out.zarr", tmp_path / "out.ply", *flags) == (0, "", "")
    rows = PlyData.read(tmp_path / "out.ply")["vertex"].data
    assert rows.dtype.names == (*columns_of(block), *OWN)
    rows, kept = np.sort(rows, order="label"), np.arange(101, COUNT, 7)
    for name, values in (columns_of(block) | OWN).items():
        assert rows[name].dtype == values.dtype
        np.testing.assert_array_equal(rows[name], values[kept])


def test_a_standard_ply_has_only_the_standard_layout(block, cli, tmp_path):
    source = save(tmp_path / "in.ply", columns_of(block) | OWN)
    outcome = cli("convert", source, tmp_path / "out.ply")
    assert "Left out label, Class, time" in outcome.err
    assert "--extra-properties" in outcome.err
    assert PlyData.read(tmp_path / "out.ply")["vertex"].data.dtype.names == (*columns_of(block),)
    outcome = cli("convert", source, tmp_path / "few.ply", "--where", "lable > 3")
    assert (outcome.status, "Did you mean 'label'" in outcome.err) == (1, True)


def test_names_that_a_cloud_cannot_have_are_ignored_aloud(block, tmp_path):
    odd = dict.fromkeys(("keep", "a/b", "scalar_label", "LABEL", "position"), OWN["Class"])
    cloud, said = opened(save(tmp_path / "in.ply", columns_of(block) | odd))
    assert set(cloud.data_vars) == {*block, "label"}
    assert "ignored the properties keep, a/b, LABEL, position" in said[0]


def test_extras_survive_a_merge_and_the_xarray_engine(block, tmp_path):
    source = save(tmp_path / "in.ply", columns_of(block) | OWN)
    copy = save(tmp_path / "copy.ply", columns_of(block) | OWN)
    np.testing.assert_array_equal(opened([source, copy])[0].label, np.tile(OWN["label"], 2))
    np.testing.assert_array_equal(xr.open_dataset(source).label[5:9], OWN["label"][5:9])


def test_any_variable_of_numbers_becomes_properties(block, tmp_path):
    pairs = np.arange(2 * COUNT).reshape(-1, 2)
    cloud = as_cloud(block).assign(
        pair=(("splat", "two"), pairs), odd=("splat", pairs[:, 0] % 4 > 0)
    )
    sf.write_cloud(cloud, tmp_path / "out.ply", extra_properties=True)
    rows = PlyData.read(tmp_path / "out.ply")["vertex"].data
    assert (rows["pair_1"].dtype, rows["odd"].dtype) == (np.float64, np.uint8)
    np.testing.assert_array_equal(rows["pair_1"], pairs[:, 1])
    np.testing.assert_array_equal(rows["odd"], np.arange(COUNT) % 2)
    for name in ("opacity", "a\nend_header"):
        with pytest.raises(sf.SplatflowError, match="Rename it"):
            sf.write_cloud(cloud.rename(odd=name), tmp_path / "bad.ply", extra_properties=True)


@pytest.mark.parametrize(
    ("comments", "up"),
    [
        (["Vertical Axis: z"], "z"),
        (["vertical axis: -X"], "-x"),
        (["Vertical axis: y"], "y"),
        (["Exported from Brush", "Vertical axis: y"], "-y"),
        (["Exported from Brush", "Vertical axis: 0.1 -0.2 -0.97"], "z"),
    ],
)
@pytest.mark.parametrize("name", ["out.ply", "out.compressed.ply", "out.zarr", "out.sog"])
def test_the_up_axis_is_read_and_kept(comments, up, name, tmp_path):
    source = save(tmp_path / "in.ply", columns_of(random_block(20)), comments=comments)
    sf.write_cloud(sf.open_cloud(source), tmp_path / name)
    assert sf.open_cloud(tmp_path / name).attrs["up"] == up


def test_the_up_axis_turns_with_the_cloud(block):
    cloud = as_cloud(block, up="z")
    assert sf.transform(cloud, rotate=(90, 0, 0)).attrs["up"] == "-y"
    assert sf.transform(cloud, rotate=(10, 0, 70)).attrs["up"] == "z"


def test_a_2dgs_file_goes_back_as_it_came(block, cli, tmp_path):
    columns = {name: values for name, values in columns_of(block).items() if name != "scale_2"}
    source = save(tmp_path / "in.ply", columns)
    assert cli("convert", source, tmp_path / "out.ply", "--two-scales", "-q") == (0, "", "")
    written, given = (PlyData.read(path)["vertex"].data for path in (tmp_path / "out.ply", source))
    assert written.dtype == given.dtype
    assert written.tobytes() == given.tobytes()


def test_two_scales_drop_the_thinnest_axis_wherever_it_is(block, tmp_path):
    block["log_scale"][np.arange(COUNT), np.arange(COUNT) % 3] = -30
    with pytest.warns(sf.SplatflowWarning, match="flattened along its thinnest axis"):
        sf.write_cloud(as_cloud(block), tmp_path / "flat.ply", two_scales=True)
    sf.write_cloud(sf.open_cloud(tmp_path / "flat.ply"), tmp_path / "back.ply")
    np.testing.assert_allclose(
        covariances(load_ply(tmp_path / "back.ply")), covariances(block), atol=1e-8
    )
