"""Volumes of change are those of the geometry, whatever the frame and whatever floats about."""

import base64
import io
import json
import re

import numpy as np
import pyproj
import pytest
import rasterio
from PIL import Image

import splatflow as sf
from splatflow.splats.maps.change import squares
from splatflow.splats.render import drawing
from tests.splats.render.scenes import lawn, painted

pytestmark = pytest.mark.slow

HEAP, PIT = np.pi * 2**2 * 1.5 / 3, np.pi * 1.5**2 * 0.8 / 2
ORIGIN = (691_000, 5_335_000, 500)


def slope(x, y):
    return 0.1 * x + 0.3 * np.sin(y / 2)


def worked(x, y):
    """A cone about (3, 3), and a bowl about (7, 7)."""
    heap = 1.5 * (1 - np.hypot(x - 3, y - 3) / 2).clip(0)
    return slope(x, y) + heap - 0.8 * (1 - ((x - 7) ** 2 + (y - 7) ** 2) / 1.5**2).clip(0)


def before():
    return lawn(100, 0.1, slope).assign_attrs(up="z")


def after():
    return lawn(125, 0.08, worked).assign_attrs(up="z")


def placed(cloud, crs="EPSG:32632", origin=ORIGIN):
    return cloud.assign_coords(origin=("axis", np.array(origin, float))).assign_attrs(crs=crs)


@pytest.fixture
def change(tmp_path):
    def measured(a, b, **options):
        found = sf.compare(a, b, size=16, change=tmp_path / "c.tif", overwrite=True, **options)
        with rasterio.open(tmp_path / "c.tif") as file:
            found.attrs |= {"rise": file.read(1), "index": file.index, "crs": file.crs}
        return found

    return measured


def volumes(found):
    return float(found.added_volume), float(found.removed_volume)


def test_a_heap_and_a_pit_and_the_map_that_holds_them(change):
    found = change(placed(before()), placed(after()))
    assert volumes(found) == pytest.approx((HEAP, PIT), rel=0.02)
    assert found.added_area == pytest.approx(np.pi * 2**2, rel=0.1)
    assert (found.crs.to_epsg(), found.unit) == (32632, "metre")
    assert found.rise[found.index(691_003.5, 5_335_003)] == pytest.approx(1.125, abs=0.06)
    counted = found.rise[found.rise > float(found.noise)].sum() * found.pixel_size**2
    assert counted == pytest.approx(found.added_volume)
    assert volumes(change(after(), before(), noise=0.9)) == pytest.approx(
        (0, HEAP * 0.4**2 * (0.4 + 3 * 0.6)), rel=0.06
    )


def block(x, y, length, width):
    return (abs(x - 5) < length / 2) & (abs(y - 5) < width / 2)


def cone(x, y, radius):
    return 0.6 * (radius - np.hypot(x - 5, y - 5)).clip(0)


@pytest.mark.parametrize(
    ("ground", "work"),
    [
        pytest.param(lambda x, y: 0.7 * x, lambda x, y: 0.15 * block(x, y, 6, 6), id="on a slope"),
        pytest.param(
            lambda x, y: cone(x, y, 4), lambda x, y: cone(x, y, 4.25) - cone(x, y, 4), id="grown"
        ),
        pytest.param(slope, lambda x, y: 0.12 * block(x, y, 1.2, 1.2), id="slab"),
        pytest.param(slope, lambda x, y: 6 * block(x, y, 3, 3), id="tower with no walls seen"),
        pytest.param(slope, lambda x, y: -0.8 * block(x, y, 8, 0.4), id="trench"),
        pytest.param(slope, lambda x, y: -2.5 * block(x, y, 1.6, 1.6), id="shaft"),
    ],
)
def test_thin_narrow_and_steep_work_is_change(change, ground, work):
    a, b = lawn(height=ground), lawn(height=lambda x, y: ground(x, y) + work(x, y))
    volume = work(*a.position.values.T[:2]).sum() * 0.1**2
    expected = max(volume, 0), max(-volume, 0)
    assert volumes(change(a, b, up="z")) == pytest.approx(expected, rel=0.05)


def test_heights_that_cannot_be_converted_name_a_way_out(change):
    with pytest.raises(sf.SplatflowError, match="first `convert` it"):
        change(placed(before(), "EPSG:32632+5773"), placed(after()))


def test_ground_that_one_scan_lacks_is_no_change(change):
    found = change(sf.keep_where(before(), "x < 9"), sf.keep_where(after(), "y > 5.2"))
    assert volumes(found) == pytest.approx((0, PIT), rel=0.02)
    assert np.isnan(found.rise[found.index(3, 3)])
    assert found.compared_area == pytest.approx(9 * 4.8, rel=0.08)


def test_floaters_and_a_fuller_tree_are_no_change_and_a_tower_is(change):
    random = np.random.default_rng(0)
    places = np.repeat([(3.4, 3, 6), (8, 2, 5), (7, 7.3, 3)], 200, axis=0)
    clumps = painted(random.normal(places, 0.1), (1, 1, 1), 0.04)
    blur = painted([(3, 3, 5)], (1, 1, 1), 1.5)
    trees = [
        painted(random.normal((2, 8, 3), 0.4, (n, 3)), (0, 1, 0), 0.05, 0) for n in (900, 3000)
    ]
    a = sf.merge_clouds([before(), trees[0]])
    found = change(a, sf.merge_clouds([after(), clumps, blur, trees[1]]))
    assert volumes(found) == pytest.approx((HEAP, PIT), rel=0.04)
    assert np.isnan(found.rise[found.index(8, 2)])

    x, y, z = np.mgrid[0:21, 0:21, 0:81].reshape(3, -1)
    shell = np.c_[x, y, z][(x % 20 == 0) | (y % 20 == 0) | (z == 80)] * 0.05 + (7, 1, 0)
    tower = sf.merge_clouds([lawn(), painted(shell, (1, 0, 0), 0.03)])
    assert volumes(change(lawn(), tower, up="z", pixel_size=0.02)) == pytest.approx((5.2, 0), abs=1)


def test_in_a_room_it_looks_under_the_ceiling(change):
    def box(low, high):
        sides = [np.arange(a, b + 0.01, 0.05) for a, b in zip(low, high, strict=True)]
        points = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 3)
        return points[(np.isclose(points, low) | np.isclose(points, high)).any(axis=1)]

    parts = box((0, 0, 0), (6, 5, 2.5)), box((1, 1, 0), (2, 4, 0.8)), box((3, 4, 0), (5, 4.5, 1))
    room = painted(np.vstack(parts), (1, 1, 1), 0.035)
    heap = lawn(40, 0.05, lambda x, y: 0.8 * (1 - np.hypot(x - 1, y - 1)).clip(0))
    heaped = sf.merge_clouds([room, sf.transform(heap, translate=(3, 1, 0))])
    assert volumes(change(room, heaped, up="z")) == pytest.approx((np.pi * 0.8 / 3, 0), rel=0.05)


def test_a_crop_of_either_scan_bounds_both(change):
    half = sf.crop(after(), polygon=[(3, 0), (9, 0), (9, 5), (3, 5)])
    moved = sf.transform(half, translate=(8, 0, 0)).assign_coords(origin=("axis", [-8.0, 0, 0]))
    found = change(before(), moved)
    assert volumes(found) == pytest.approx((HEAP / 2, 0), rel=0.03)
    assert found.compared_area == pytest.approx(30, rel=0.01)
    roofed = sf.merge_clouds([before(), lawn(40, 0.1, lambda x, y: 3 + 0 * x)])
    low = sf.crop(after(), box=((-1, -1, -2), (11, 11, 2.5)))
    assert volumes(change(roofed, low)) == pytest.approx((HEAP, PIT), rel=0.02)
    assert volumes(change(low, roofed)) == pytest.approx((PIT, HEAP), rel=0.02)


def test_any_up_and_any_crs_give_the_volume_on_the_ground(change):
    a, b = (sf.transform(cloud, rotate=(90, 0, 0)) for cloud in (before(), after()))
    assert volumes(change(a, b)) == pytest.approx((HEAP, PIT), rel=0.02)
    a, b = placed(before()), placed(after())
    feet = "+proj=utm +zone=32 +datum=WGS84 +units=ft"
    for first, second, unit in (
        ("EPSG:32632", "EPSG:32633", 1),
        ("EPSG:3857", "EPSG:32632", 1),
        ("EPSG:4978", "EPSG:4978", 1),
        (feet, "EPSG:4978", 0.3048),
    ):
        found = change(sf.reproject(a, first), sf.reproject(b, second))
        assert np.multiply(volumes(found), unit**3) == pytest.approx((HEAP, PIT), rel=0.025)
        to_map = pyproj.Transformer.from_crs(32632, found.crs.to_wkt(), always_xy=True)
        assert found.rise[found.index(*to_map.transform(691_003, 5_335_003))] * unit > 1.2
    assert found.unit == "foot"


def test_any_squares_and_resources_give_the_same(change, scheduler, tmp_path, monkeypatch):
    whole = change(before(), after(), pixel_size=0.03)
    first = (tmp_path / "c.tif").read_bytes()
    cluster = sf.Resources(scheduler=scheduler)
    change(before().chunk(splat=701), after().chunk(splat=900), pixel_size=0.03, resources=cluster)
    assert (tmp_path / "c.tif").read_bytes() == first
    monkeypatch.setattr(squares, "SIDE", 64)
    monkeypatch.setattr(drawing, "_FEW_FOOTPRINTS", 10**9)
    np.testing.assert_array_equal(change(before(), after(), pixel_size=0.03).rise, whole.rise)


def test_the_command_the_report_and_a_pipeline_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cloud in (("a.ply", before()), ("b.ply", after())):
        sf.write_cloud(placed(cloud), name)
    command = "compare", "a.ply", "b.ply", "--size", 16, "--change", "maps/c.tif"
    assert "Subtracting" in cli(*command, "--dry-run").out
    found = json.loads(cli(*command, "--report", "r.html", "--json").out)
    assert found["added_volume"] == pytest.approx(HEAP, rel=0.02)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert f"{found['added_volume']:.3f} cubic metres" in page
    shown = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1])))
    heap, pit = (shown.getpixel((shown.width * x // 10, shown.height * x // 10)) for x in (3, 7))
    assert heap == pit == (222, 222, 222, 255)
    red, _, blue, _ = shown.getpixel((shown.width * 3 // 10, shown.height * 7 // 10))
    assert blue > 2 * red
    assert "c.tif already exists" in cli(*command, "--report", "other.html").err
    assert not (tmp_path / "other.html").exists()

    (tmp_path / "job.toml").write_text(
        """
        open_cloud.a = { paths = "a.ply" }
        open_cloud.b = { paths = "b.ply" }
        crop.pit = { cloud = "b", sphere = [[691007, 5335007, 500], 2.5] }
        compare.dug = { a = "a", b = "pit", size = 16, change = "pit.tif" }
        """
    )
    done = cli("run", "job.toml")
    assert re.search(r"A +a.ply: 10,000 splats.*\nB +\[crop.pit\]: ", done.out)
    assert re.search(r"Added +0 cubic metres.*\nRemoved +2.8\d+ cubic metres", done.out)
    assert "already exists" in cli("run", "job.toml").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": "c.png"}, "must end in .tif"),
        ({"noise": 1}, "Give --change"),
        ({"change": "c.tif", "up": "y"}, "Leave out --up"),
        ({"change": "c.tif", "noise": -1}, "noise must be"),
        ({"change": "c.tif", "pixel_size": 1e-6}, "the limit is 131,072"),
        ({"change": "c.tif", "report": "r.html"}, "no surface in common"),
    ],
)
def test_refusals_leave_nothing(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = (placed(sf.keep_where(before(), side)) for side in ("x < 3 or x > 9", "5 < x < 7"))
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.compare(a, b, size=16, **options)
    assert not list(tmp_path.iterdir())
