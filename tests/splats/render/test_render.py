"""`render` against the geometry, a plain rasterizer and the PlayCanvas engine."""

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.place.globe import to_ecef
from tests.splats.edits.scenes import UTM, ball, georeferenced, sigmoid
from tests.splats.reference import SH_C0, covariances, random_cloud, save_ply
from tests.splats.render.scenes import globe, painted

# With -y up and this eye, the picture's right, down and forward are x, y and z.
AHEAD = {"eye": (0, 0, -10), "target": (0, 0, 0), "up": "-y", "background": "#000000"}


def plainly_drawn(cloud, width, height, fov):
    """Draw as the 3DGS paper says, from the back, with the viewer's rim at 8**0.5 deviations."""
    seen = cloud.position.values.astype(float) - AHEAD["eye"]
    focal = height / 2 / np.tan(np.radians(fov) / 2)
    pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
    picture, shapes = np.zeros((height, width, 3)), covariances(cloud)
    for row in np.argsort(-seen[:, 2]):
        x, y, z = seen[row]
        jacobian = focal / z * np.array([[1, 0, -x / z], [0, 1, -y / z]])
        spread = jacobian @ shapes[row] @ jacobian.T + 0.3 * np.eye(2)
        offset = pixels - focal * seen[row, :2] / z - (width / 2, height / 2)
        power = np.einsum("...i,ij,...j", offset, np.linalg.inv(spread), offset) / 2
        falloff = (np.exp(-power) - np.exp(-4)).clip(0) / (1 - np.exp(-4))
        alpha = (sigmoid(cloud.opacity_logit.values[row]) * falloff)[..., None]
        band = (3 / 4 / np.pi) ** 0.5 * np.array([-y, z, -x]) / np.linalg.norm(seen[row])
        colour = 0.5 + SH_C0 * cloud.sh_dc.values[row] + cloud.sh_rest.values[row] @ band
        picture = (picture * (1 - alpha) + colour.clip(0) * alpha).clip(0, 1)
    return picture


def test_it_draws_what_a_plain_rasterizer_draws():
    cloud = random_cloud(150, 3)
    cloud.position.values[:] /= 3
    cloud.log_scale.values[:] = cloud.log_scale.values / 2 + 0.3
    drawn = sf.render(cloud, size=(150, 90), fov=40, **AHEAD)
    assert drawn.alpha.mean() > 0.4
    assert abs(drawn.colour.values - plainly_drawn(cloud, 150, 90, 40)).max() < 0.015


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_harmonics_turn_with_the_cloud(degree):
    cloud = random_cloud(200, (degree + 1) ** 2 - 1)
    cloud.log_scale.values[:] += 2.5
    view = {"size": 48, "target": (0, 0, 0)}
    drawn = sf.render(cloud, eye=(30, -9, 4), up="-y", **view).colour
    turned = sf.render(sf.transform(cloud, rotate=(90, 0, 0)), eye=(30, -4, -9), up="-z", **view)
    fewer = sf.render(sf.limit_sh_degree(cloud, degree - 1), eye=(30, -9, 4), up="-y", **view)
    assert abs(turned.colour - drawn).max() < 0.01 < 0.1 < abs(fewer.colour - drawn).max()


def test_a_splat_lands_where_the_lens_puts_it_in_world_coordinates():
    cloud = georeferenced(painted([(2.05, 0, 0.95)], (1, 0, 0), size=0.2, logit=np.log(4)))
    eye = np.add(UTM, (0, -10, 0))
    drawn = sf.render(cloud, size=(300, 200), eye=eye, target=UTM, fov=90, background="#0000ff")
    peak = drawn.isel(drawn.alpha.argmax(...))
    assert np.unravel_index(drawn.alpha.values.argmax(), (200, 300)) == (90, 170)
    np.testing.assert_allclose(
        [peak.alpha, peak.depth, *peak.colour], [0.8, 10, 0.8, 0, 0.2], atol=0.01
    )
    corner = drawn.isel(y=0, x=0)
    np.testing.assert_array_equal(
        [corner.alpha, corner.depth, *corner.colour], [0, np.nan, 0, 0, 1]
    )


def test_depth_passes_through_a_veil():
    cloud = painted([(0, 0, -4), (0, 0, 2), (0, 0, 5)], (1, 1, 1), size=1, logit=[-1, 9, 9])
    assert sf.render(cloud, size=33, **AHEAD).depth[16, 16] == pytest.approx(12, abs=0.01)


def test_render_modes():
    def ink(cloud, mode):
        return float(sf.render(cloud.assign_attrs(render_mode=mode), size=64, **AHEAD).alpha.sum())

    # Anti-aliasing keeps a small splat's ink, where the usual filter adds to it.
    sigma = 0.6
    small = painted([(0, 0, 0)], (1, 1, 1), size=sigma * 10 * np.tan(np.pi / 8) / 32, logit=0)
    inside_the_rim = (1 - 5 * np.exp(-4)) / (1 - np.exp(-4))
    assert ink(small, "mip") == pytest.approx(np.pi * sigma**2 * inside_the_rim, rel=0.05)
    assert ink(small, "default") == pytest.approx(
        np.pi * (sigma**2 + 0.3) * inside_the_rim, rel=0.05
    )
    edge_on = painted([(0, 0, 0)], (1, 1, 1), size=1)
    edge_on.rotation.values[:] = 1, 1, 0, 0
    assert ink(edge_on, "2dgs") < 0.1 * ink(edge_on, "default")


def test_the_clouds_own_up_axis_is_used():
    cloud = globe(500)
    upright = sf.render(cloud, size=32, up="z")
    xr.testing.assert_equal(sf.render(cloud.assign_attrs(up="z"), size=32), upright)
    # On the equator at 90 degrees east, east is -x and up is y.
    placed = sf.transform(cloud, rotate=(90, 0, 180)).assign_attrs(crs="EPSG:4978")
    placed = placed.assign_coords(origin=("axis", to_ecef(90.001, 0.001, 0)))
    assert abs(sf.render(placed, size=32).colour - upright.colour).mean() < 0.02


def test_a_tile_that_does_not_fit_in_memory_gives_the_same_pixels():
    count = 300_000
    random = np.random.default_rng(0)
    # Few depths, so that the pieces have ties to merge.
    position = np.column_stack([random.normal(size=(count, 2)), random.integers(9, size=count)])
    cloud = painted(position, random.uniform(size=(count, 3)), size=0.1, logit=-5)
    expected = sf.render(cloud, size=16, **AHEAD)
    tight = sf.Resources(memory="9MB", workers=1)
    xr.testing.assert_equal(
        sf.render(cloud.chunk(splat=7001), size=16, resources=tight, **AHEAD), expected
    )
    xr.testing.assert_equal(
        sf.render(cloud.isel(splat=slice(None, None, -1)), size=16, **AHEAD), expected
    )


@pytest.mark.parametrize("view", [{"eye": (0, 0, -4), "target": (0, 0, 0)}, {"fov": 40}, {}])
def test_invalid_and_enormous_splats_change_nothing(view):
    cloud = globe()
    bad = painted(ball(60), (1, 0, 1), size=np.geomspace(1e3, 1e37, 60))
    bad.log_scale.values[:5] = -3
    bad.sh_dc.values[0], bad.rotation.values[1], bad.opacity_logit.values[2] = np.inf, 0, np.nan
    bad.position.values[3, 0], bad.log_scale.values[4, 1] = np.nan, np.inf
    view = {"size": (64, 64), "up": "-y", **view}
    spoilt = sf.render(sf.merge_clouds([cloud, bad]), **view).colour
    assert abs(spoilt - sf.render(cloud, **view).colour).mean(skipna=False) < 0.02


def test_a_splat_larger_than_the_subject_does_not_veil_a_wide_picture():
    view = {"size": (400, 32), "up": "-y"}
    veiled = sf.merge_clouds([globe(), painted([(0, 0, -1.5)], (1, 0, 1), size=4)])
    assert abs(sf.render(veiled, **view).colour - sf.render(globe(), **view).colour).mean() < 0.01


def test_the_command_writes_what_render_returns(cli, tmp_path):
    scan, png = save_ply(globe(), tmp_path / "scan.ply"), tmp_path / "out.png"
    flags = "--size 80x50 --eye -3,1,2 --target 0,0.5,0 --fov 30 --background #ff8000 --up -y"
    assert cli("preview", scan, png, *flags.split()).status == 0
    view = {"eye": (-3, 1, 2), "target": (0, 0.5, 0), "fov": 30, "background": "#ff8000"}
    expected = sf.render(globe(), size=(80, 50), up="-y", **view).colour.values
    np.testing.assert_allclose(np.asarray(Image.open(png)), 255 * expected, atol=0.51)


def test_looking_away_says_where_the_splats_are():
    with pytest.warns(sf.SplatflowWarning, match=r"No splat shows.*between \(-0.9"):
        assert not sf.render(globe(), size=16, eye=(0, 0, 5), target=(0, 0, 9)).alpha.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eye": (1, 2, 3), "target": (1, 2, 3)}, r"both at \(1, 2, 3\)"),
        ({"size": (9000, 100)}, "width must be from 16 to 8,192, not 9,000"),
        ({"fov": 180}, "from 0.01 to 179, not 180"),
        ({"eye": (1, 2, 3), "azimuth": 5}, "either an eye or an azimuth"),
        ({"background": "red"}, "like '#1a2b3c'"),
    ],
)
def test_refusals_come_before_any_work(options, cause, no_compute):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.render(globe(9), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plant.splat", "playbot"])
def test_it_draws_what_the_engine_draws(name, real_data, engine, tmp_path):
    cloud = sf.open_cloud(real_data / "splats" / name)
    sf.write_cloud(cloud, path := tmp_path / "scan.ply")
    eye, target = engine.views(cloud.position.values)[0]
    own = sf.render(cloud, size=(512, 512), eye=eye, target=target, up="-y", background="#1a1a1a")
    theirs = engine.draw(path, eye, target)
    assert engine.covered(theirs) > 0.1
    assert engine.psnr(np.rint(255 * own.colour.values), theirs) > 38
