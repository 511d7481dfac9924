"""Filters keep what plain numpy keeps, and compute nothing until they are written."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import splatflow as sf
from splatflow.splats.edits.conditions import parse_condition
from tests.splats.edits.scenes import UTM, cloud_at, georeferenced, sigmoid
from tests.splats.reference import SH_C0, random_cloud, save_ply

LOW, HIGH = np.array([-4, -20, 0.5]), np.array([3, 2, np.inf])


@pytest.fixture(scope="module")
def loaded():
    return random_cloud(3000, coeffs=3)


@pytest.fixture(params=["numpy", "file", "ragged", "float64", "transposed"])
def cloud(request, loaded, tmp_path):
    if request.param == "file":
        return sf.open_cloud(save_ply(loaded, tmp_path / "scan.ply"))
    if request.param == "ragged":
        chunked = loaded.chunk(splat=(1, 1499, 0, 1500), axis=2)
        return chunked.assign(opacity_logit=loaded.opacity_logit.chunk(splat=700))
    forms = {"numpy": loaded, "float64": loaded.astype("f8"), "transposed": loaded.transpose()}
    return forms[request.param]


@pytest.mark.parametrize("outside", [False, True])
def test_crops_match_numpy(cloud, loaded, outside):
    position = loaded.position.values
    in_box = ((position >= LOW) & (position <= HIGH)).all(axis=1)
    in_sphere = np.linalg.norm(position - [1, -2, 3], axis=1) <= 6
    assert 100 < in_box.sum() < 2900
    boxed = sf.crop(cloud, box=(LOW, HIGH), outside=outside)
    np.testing.assert_array_equal(boxed.keep, in_box ^ outside)
    both = sf.crop(boxed, sphere=((1, -2, 3), 6), outside=outside)
    np.testing.assert_array_equal(both.keep, (in_box ^ outside) & (in_sphere ^ outside))


def test_quantities_are_in_natural_units(cloud, loaded):
    np.testing.assert_allclose(sf.opacity(cloud), sigmoid(loaded.opacity_logit), rtol=1e-6)
    np.testing.assert_allclose(sf.scale(cloud), np.exp(loaded.log_scale).max("axis"), rtol=1e-6)
    np.testing.assert_allclose(sf.colour(cloud), 0.5 + SH_C0 * loaded.sh_dc, atol=1e-6)


def test_coordinates_are_the_worlds(loaded):
    placed, world = georeferenced(loaded), loaded.position.values + UTM
    boxed = sf.crop(placed, box=(LOW + UTM, HIGH + UTM))
    np.testing.assert_array_equal(boxed.keep, sf.crop(loaded, box=(LOW, HIGH)).keep)
    near = sf.crop(placed, sphere=(UTM, 5))
    np.testing.assert_array_equal(near.keep, np.linalg.norm(world - UTM, axis=1) <= 5)
    north = sf.keep_where(placed, "y > 5678600.01")
    np.testing.assert_array_equal(north.keep, world[:, 1] > 5_678_600.01)


def test_a_surface_is_inside_and_a_lost_position_outside():
    cloud = cloud_at([[0.1, 0, 0], [0.1001, 0, 0], [np.nan, 0, 0]])
    box = (-1, -1, -1), (0.1, 0, 0)
    assert sf.crop(cloud, box=box).keep.values.tolist() == [True, False, False]
    assert sf.crop(cloud, box=box, outside=True).keep.values.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("opacity > 0.05", lambda v: v.opacity > 0.05),
        ("Opacity>=.5&&scale<1e-1", lambda v: (v.opacity >= 0.5) & (v.scale < 0.1)),
        ("-2 < z <= +3", lambda v: (v.z > -2) & (v.z <= 3)),
        ("x<-1 or y > 2 and red > green", lambda v: (v.x < -1) | (v.y > 2) & (v.red > v.green)),
        ("(x < -1 | y > 2) & blue < 0.4", lambda v: ((v.x < -1) | (v.y > 2)) & (v.blue < 0.4)),
        ("not x > 0 and y != 0", lambda v: (v.x <= 0) & (v.y != 0)),
        ("!(x == 0 || 0 < y < inf)", lambda v: (v.x != 0) & (v.y <= 0)),
    ],
)
def test_conditions_match_numpy(text, expected, loaded):
    values = xr.Dataset(
        {"opacity": sigmoid(loaded.opacity_logit), "scale": np.exp(loaded.log_scale).max("axis")}
    )
    for index, (axis, channel) in enumerate(zip("xyz", ("red", "green", "blue"), strict=True)):
        values[axis] = loaded.position[:, index]
        values[channel] = 0.5 + SH_C0 * loaded.sh_dc[:, index]
    assert 0 < expected(values).mean() < 1
    np.testing.assert_array_equal(sf.keep_where(loaded, text).keep, expected(values))


def test_a_mask_may_be_any_array(cloud, loaded):
    mask = loaded.opacity_logit > 0
    for form in (mask, mask.values, mask.chunk(splat=77), sf.opacity(cloud) > 0.5):
        np.testing.assert_array_equal(sf.keep_where(cloud, form).keep, mask)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("opacty > 0.1", "no name 'opacty'. Did you mean 'opacity'"),
        ("color > 0.1", "red, green or blue"),
        ("__import__('os').getcwd() > 0", "no name '__import__'"),
        ("", "it ends where a name or a number"),
        ("opacity", "it ends where one of < <="),
        ("opacity > 0,5", "',' stands where 'and', 'or' or the end"),
        ("(x > 1", r"where '\)'"),
        ("1 < 2", "compares two numbers"),
        ("(" * 500 + "x > 1" + ")" * 500, "nests deeper"),
        ("x > 1 and " * 300, "the most is 2,000"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_conditions_are_refused_by_name(text, cause, loaded):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.keep_where(loaded, text)


@given(st.lists(st.sampled_from([*"()<>=!&|-.,e1 xz²é", "not ", " and ", "scale", "1e999", "x<1"])))
def test_any_text_gives_a_mask_or_a_refusal(pieces):
    try:
        condition = parse_condition("".join(pieces))
    except sf.SplatflowError:
        return
    block = {name: array.values for name, array in random_cloud(5).items()}
    mask = condition.holds(block, None)
    assert (mask.shape, mask.dtype) == ((5,), bool)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda c: sf.crop(c), "either a box, a sphere or a polygon"),
        (lambda c: sf.crop(c, box=(0, 0, 0, 1, 1, 1)), "two corners"),
        (lambda c: sf.crop(c, box=((0, 5, 0), (1, 1, 1))), "y runs backwards, from 5 to 1"),
        (lambda c: sf.crop(c, box=((0, np.nan, 0), (1, 1, 1))), "The y of a box's corner"),
        (lambda c: sf.crop(c, sphere=((0, 0, 0), -1)), "radius must be a finite number above 0"),
        (lambda c: sf.crop(c, sphere=((0, 0, 0), 1), outside="no"), "True or False"),
        (lambda c: sf.keep_where(c, sf.opacity(c)), "must hold booleans"),
        (lambda c: sf.keep_where(c, c.position > 0), "Reduce it"),
        (lambda c: sf.keep_where(c, np.ones(7, bool)), "7 values, but the cloud has 3,000"),
        (lambda c: sf.keep_where(c, None), "A condition is text"),
        (lambda c: sf.transform(c, scale=0), "scale must be a finite number above 0"),
        (lambda c: sf.transform(c, scale=(1, 2, 3)), "scale must be a finite number"),
        (lambda c: sf.transform(c, rotate=90), "rotate must be three numbers"),
        (lambda c: sf.transform(c, translate=(0, 0, np.inf)), "The z of translate"),
        (lambda c: sf.limit_sh_degree(c, 5), "from 0 to 4"),
        (lambda c: sf.drop_floaters(c, strength=0), "above 0"),
        (lambda c: sf.drop_invalid(c.position), "A cloud is an xarray.Dataset"),
    ],
)
def test_bad_arguments_are_refused(edit, cause, loaded):
    with pytest.raises(sf.SplatflowError, match=cause):
        edit(loaded)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 0.0, 3e38, 1e-44])
def test_invalid_means_what_the_format_says(value):
    cloud, expected = random_cloud(14 + 24, coeffs=8), []
    for name, array in cloud.items():
        for column in np.ndindex(array.shape[1:]):
            array.values[(len(expected), *column)] = value
            meant = name == "opacity_logit" or (name == "log_scale" and value < 0)
            expected.append(np.isfinite(value) or (np.isinf(value) and meant))
    np.testing.assert_array_equal(sf.drop_invalid(cloud).keep, expected)


def test_only_a_zero_quaternion_is_invalid():
    cloud = random_cloud(3)
    cloud.rotation.values[:] = [[0, -0.0, 0, 0], [0, 0, 0, 1e-40], [-1, 0, 0, 0]]
    assert sf.drop_invalid(cloud).keep.values.tolist() == [False, True, True]


def test_the_angel_loses_none(real_data):
    assert sf.drop_invalid(sf.open_cloud(real_data / "splats/angel.compressed.ply")).keep.all()


def edited(cloud):
    cloud = sf.crop(sf.crop(cloud, box=(LOW, HIGH)), sphere=((0, 0, 0), 9))
    cloud = sf.keep_where(sf.keep_where(cloud, "scale < 0.2"), sf.colour(cloud)[:, 0] > 0.3)
    cloud = sf.limit_sh_degree(sf.drop_invalid(cloud), 1)
    return sf.transform(cloud, scale=2, rotate=(1, 2, 3), translate=(4, 5, 6))


def test_edits_compute_nothing(cloud, no_compute):
    assert edited(cloud).keep.chunks


def test_edits_leave_their_input_alone(loaded):
    cloud = loaded.copy(deep=True)
    edited(cloud).compute()
    xr.testing.assert_identical(cloud, loaded)


def test_the_same_bytes_for_any_blocks_and_on_a_cluster(scheduler, tmp_path):
    cloud, files = random_cloud(3000, coeffs=15), []
    for rows, address in ((3000, None), (131, None), (1000, scheduler)):
        files.append(tmp_path / f"{rows}.ply")
        resources = sf.Resources(scheduler=address)
        turned = sf.transform(cloud.chunk(splat=rows), rotate=(5, 6, 7))
        written = sf.write_cloud(edited(turned), files[-1], resources=resources)
        assert list(written.dropped) == ["crop-box", "crop-sphere", "where", "invalid"]
    assert len({file.read_bytes() for file in files}) == 1
