"""Previews show the right colours in the right places, whatever the resources."""

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from tests.splats.edits.scenes import ball, cloud_at, georeferenced, ground, with_floaters
from tests.splats.render.scenes import painted

FRONT = {"up": "y", "azimuth": 0, "elevation": 0}


@pytest.fixture
def draw(tmp_path):
    def picture(cloud, size=128, **options):
        written = sf.write_cloud(cloud, tmp_path / "out.png", size=size, overwrite=True, **options)
        pixels = np.asarray(Image.open(written.path)).astype(int)
        assert (max(pixels.shape), written.count) == (size, pixels[..., 0].size)
        return pixels

    return picture


def covered(pixels):
    return abs(pixels - (0x18, 0x1A, 0x20)).max(axis=2) > 20


@pytest.mark.parametrize(
    ("view", "right", "top", "centre"),
    [
        (FRONT, "x", "y", "z"),
        ({**FRONT, "azimuth": 90}, "-z", "y", "x"),
        ({**FRONT, "up": "-y"}, "x", "-y", "-z"),
        ({**FRONT, "up": "+z"}, "x", "z", "-y"),
        ({"up": "z", "azimuth": 0, "elevation": 90}, "x", "y", "z"),
    ],
)
def test_the_near_side_is_seen_and_not_mirrored(view, right, top, centre, draw):
    points = ball(30_000)
    pixels = draw(painted(points, (points + 1) / 2), **view)
    rows, columns = (np.flatnonzero(covered(pixels).any(axis=axis)) for axis in (1, 0))
    middle = round(rows.mean()), round(columns.mean())
    for name, at in (
        (right, (middle[0], columns[-6])),
        (top, (rows[5], middle[1])),
        (centre, middle),
    ):
        seen = pixels[at] / 127.5 - 1
        assert seen["xyz".index(name[-1])] * (-1 if name[0] == "-" else 1) > 0.6


def test_a_splat_has_its_shape_and_its_opacity(draw):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 120)] * 2, [0]), axis=-1).reshape(-1, 3)
    cloud = painted([*grid, (0, 0, 0.5)], [*[(0, 0, 1)] * len(grid), (1, 0, 0)])
    cloud.log_scale.values[-1] = np.log([0.3, 0.05, 0.001])
    cloud.rotation.values[-1] = 3 * np.cos(np.pi / 8), 0, 0, 3 * np.sin(np.pi / 8)
    cloud.opacity_logit.values[-1] = np.log(0.3 / 0.7)
    pixels = draw(cloud, size=256, **FRONT)
    red = np.where(pixels[..., 2] > 128, pixels[..., 0], 0)[30:-30, 30:-30] / 255
    unit = np.ptp(np.flatnonzero(pixels[128, :, 2] > 128)) / 2.1
    down, across = np.indices(red.shape).reshape(2, -1) / unit
    variances, axes = np.linalg.eigh(np.cov([across, -down], aweights=red.ravel()))
    np.testing.assert_allclose(variances**0.5, [0.05, 0.3], rtol=0.15)
    np.testing.assert_allclose(axes[0, 1] * axes[1, 1], 0.5, atol=0.01)
    np.testing.assert_allclose(red.sum() / unit**2, 0.3 * 2 * np.pi * 0.3 * 0.05, rtol=0.15)


def test_floaters_invalid_and_dropped_splats_do_not_spoil_the_frame(draw):
    cloud = with_floaters(painted(ball(30_000), (1, 1, 1), size=0.02))
    cloud.position.values[:3] = [[1e6, 0, 0], [np.nan, 0, 0], [0, -np.inf, 0]]
    cloud.log_scale.values[3:6] = [[np.nan] * 3, [np.inf] * 3, [-np.inf] * 3]
    cloud.rotation.values[6], cloud.sh_dc.values[7] = 0, np.nan
    assert covered(draw(cloud)).mean() > 0.25
    green = painted(ball(90_000) * 2 + [1, 0, 0], (0, 1, 0))
    pixels = draw(sf.merge_clouds([cloud, sf.keep_where(green, "green < 0.5")]))
    assert covered(pixels).mean() > 0.25
    assert (pixels[..., 1] - pixels[..., 0]).max() < 10


def test_the_guess_at_which_way_is_up(draw):
    height = np.random.default_rng(0).uniform(size=(9000, 1))
    cone = painted(ball(9000) * [1, 0, 1] * (1 - height) + height * [0, 2, 0], (1, 1, 1))
    level = painted(ground(9000), (1, 1, 1), size=5)
    towers = ball(2000) * [400, 400, 0] + np.linspace(0, 900, 2000)[:, None] * [0, 0, 1]
    for cloud, up in (
        (painted(np.vstack([ground(7000), towers]), (1, 1, 1), size=5), "z"),
        (cone, "y"),
        (sf.transform(cone, rotate=(180, 0, 0)), "-y"),
        (painted(ball(9000), (1, 1, 1)), "-y"),
        (level, "z"),
        (georeferenced(cone), "z"),
    ):
        np.testing.assert_array_equal(draw(cloud, size=48), draw(cloud, size=48, up=up))


@pytest.mark.parametrize(
    ("position", "size"),
    [
        ([(5, 5, 5)], 0.1),
        ([(0, 0, 0), (1, 0, 0)], 1e-9),
        (np.zeros((100_000, 3)), 1),
        (ball(9000), 1e9),
    ],
    ids=["one", "specks", "identical", "vast"],
)
def test_odd_clouds_still_show(position, size, draw):
    assert covered(draw(painted(position, (1, 1, 1), size))).any()


def test_the_same_picture_for_any_blocks_and_on_a_cluster(draw, scheduler):
    cloud = sf.keep_where(cloud_at(ball(40_000)), "x < 0.5")
    expected = draw(cloud)
    for resources in (sf.Resources(workers=1, memory="20MB"), sf.Resources(scheduler=scheduler)):
        np.testing.assert_array_equal(draw(cloud.chunk(splat=3001), resources=resources), expected)


def test_the_plant_is_green_above_its_pale_pot(real_data, draw):
    pixels = draw(sf.open_cloud(real_data / "splats/plant.splat"), size=256)
    leaves, pot = (part[covered(part)].mean(axis=0) for part in (pixels[:100], pixels[180:]))
    assert leaves[1] > 1.1 * leaves[0] > 1.3 * leaves[2]
    assert pot[0] > pot[1] > pot[2] > leaves.max()
    rows = np.flatnonzero(covered(pixels).any(axis=1))
    assert 0 < rows[0] < 25 < 230 < rows[-1] < 255


@pytest.mark.parametrize(
    ("cloud", "options", "cause"),
    [
        (cloud_at(ball(9)), {"size": 10**5}, "from 16 to 8,192"),
        (cloud_at(ball(9)), {"up": "w"}, "up must be one of"),
        (cloud_at(ball(9)), {"azimuth": np.nan}, "azimuth must be a finite number"),
        (cloud_at(ball(99)), {"size": 8192, "resources": sf.Resources(memory="99MB")}, "too small"),
        (cloud_at(np.full((9, 3), np.nan)), {}, "none of the 9 splats has a finite position"),
        (cloud_at(ball(9)).assign(keep=("splat", [False] * 9)), {}, "keep nothing"),
        (cloud_at(ball(0)), {}, "empty"),
    ],
)
def test_refusals_leave_nothing(cloud, options, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(cloud, tmp_path / "out.png", **options)
    assert not list(tmp_path.iterdir())
