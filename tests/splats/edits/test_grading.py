"""Grading, against pictures that are graded after they are drawn, and against colour science."""

import numpy as np
import pytest
import xarray as xr
from skimage.color import rgb2xyz, xyz2rgb

import splatflow as sf
from tests.splats.reference import random_cloud, save_ply

C0, LUMA = 0.28209479, np.array([0.2126, 0.7152, 0.0722])


def graded(colours, **options):
    cloud = random_cloud(len(colours))
    cloud.sh_dc.values[:] = (np.array(colours) - 0.5) / C0
    return 0.5 + C0 * sf.grade(cloud, **options).sh_dc.values.astype(float)


def test_the_view_from_every_side_is_the_graded_view():
    cloud = random_cloud(300, coeffs=15)
    cloud.log_scale.values[:] = 0
    cloud["sh_dc"], cloud["sh_rest"] = cloud.sh_dc * 0.15, cloud.sh_rest * 0.1
    options = {"exposure": -0.6, "white_balance": "#c0b098", "saturation": 1.3}
    whole = sf.grade(cloud, **options)
    base_only = whole.assign(sh_rest=cloud.sh_rest)
    white = np.array([0xC0, 0xB0, 0x98]) / 255
    for eye in [(40, 0, 5), (-25, 30, 0), (3, -20, -35)]:
        view = {"size": 32, "eye": eye, "target": (0, 0, 0), "up": "z", "background": "#000000"}
        before, after, half_done = (
            sf.render(each, **view).colour.values for each in (cloud, whole, base_only)
        )
        light = (before / white) ** 2.2 * (LUMA @ white**2.2) * 2**-0.6
        balanced = light ** (1 / 2.2)
        grey = (balanced @ LUMA)[..., None]
        expected = grey + 1.3 * (balanced - grey)
        assert abs(after - expected).max() < 0.001
        assert abs(half_done - expected).max() > 0.02


@pytest.mark.parametrize("coeffs", [3, 8, 24])
def test_no_saturation_leaves_each_coefficient_its_luma(coeffs):
    cloud = random_cloud(50, coeffs)
    expected = np.repeat((LUMA @ cloud.sh_rest.values)[:, None], 3, axis=1)
    np.testing.assert_allclose(sf.grade(cloud, saturation=0).sh_rest, expected, atol=1e-6)


@pytest.mark.parametrize("stops", [-1, 0.5, 1])
def test_a_stop_doubles_the_light_and_black_stays_black(stops):
    greys = np.linspace(0, 0.7, 15)[:, None] * np.ones(3)
    found = graded(greys, exposure=stops)
    np.testing.assert_allclose(found, xyz2rgb(rgb2xyz(greys) * 2**stops), atol=0.025)
    np.testing.assert_allclose(found[0], 0, atol=1e-6)


def test_a_grey_card_under_a_tungsten_lamp_comes_out_grey_and_as_bright():
    x, y = 0.44757, 0.40745  # CIE illuminant A, of 2,856 K.
    card = xyz2rgb(0.3 * np.array([[x / y, 1, (1 - x - y) / y]]))
    assert np.ptp(card) > 0.35
    (found,) = graded(card, white_balance=2856)
    np.testing.assert_allclose(found, xyz2rgb(0.3 * rgb2xyz(np.ones(3))), atol=0.025)
    np.testing.assert_array_equal(graded(card, white_balance=" 2856 K"), [found])
    red, _, blue = graded([[0.5] * 3], white_balance=9000)[0]
    assert red > 0.5 > blue


def test_the_picked_colour_and_no_saturation_give_grey():
    assert np.ptp(graded([[200 / 255, 184 / 255, 154 / 255]], white_balance="#C8B89A")) < 1e-6
    np.testing.assert_allclose(graded(np.eye(3), saturation=0).T, [LUMA] * 3, atol=1e-6)


@pytest.mark.parametrize("white_balance", [None, 6500, "#808080"])
def test_neutral_settings_change_no_bit(white_balance):
    cloud = random_cloud(50, coeffs=3)
    xr.testing.assert_identical(sf.grade(cloud, white_balance=white_balance), cloud)


def test_it_is_lazy_and_touches_only_colours(no_compute):
    cloud = random_cloud(50, coeffs=24).chunk(splat=20)
    found = sf.grade(cloud, exposure=1)
    changed = {name for name in cloud if found[name].data.name != cloud[name].data.name}
    assert changed == {"sh_dc", "sh_rest"}


def test_flags_and_a_pipeline_file_do_what_python_does(cli, tmp_path):
    cloud = random_cloud(200, coeffs=8)
    scan = save_ply(cloud, tmp_path / "scan.ply")
    flags = "--saturation", 0.8, "--exposure", -0.5, "--white-balance", 4000
    assert cli("convert", scan, tmp_path / "flags.ply", *flags).status == 0
    (tmp_path / "job.toml").write_text(
        '[open_cloud.a]\npaths = "scan.ply"\n'
        '[write_cloud.c]\ncloud = "b"\ndestination = "job.ply"\n'
        '[grade.b]\ncloud = "a"\nexposure = -0.5\nwhite_balance = 4000\nsaturation = 0.8'
    )
    assert cli("run", tmp_path / "job.toml").status == 0
    expected = sf.grade(cloud.chunk(splat=67), exposure=-0.5, white_balance=4000, saturation=0.8)
    for name in ("flags.ply", "job.ply"):
        xr.testing.assert_equal(sf.open_cloud(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exposure": 100}, "from -10 to 10"),
        ({"exposure": float("nan")}, "finite number"),
        ({"saturation": -1}, "from 0 to 10"),
        ({"white_balance": 1.1}, "from 2000 to 15000"),
        ({"white_balance": "warm"}, "a temperature such as 3200"),
        ({"white_balance": "#ff8800"}, "lacks red, green or blue"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.grade(random_cloud(5), **options)
