"""Plain rooms, as people make them to try it: bare, narrow, roofless, or in another unit."""

import re

import numpy as np
import pytest

import splatflow as sf
from tests.splats.collision.places import block, cloud_of, in_viewer, sheet
from tests.splats.collision.reading import read_voxels
from tests.splats.collision.test_limits import flags_in

pytestmark = pytest.mark.slow

TABLE = sheet((2, 2, 0.75), (3.6, 3, 0.75))


def room(x, y, *contents, height=2.6, is_roofed=True):
    sky = [] if is_roofed else [((-1, -1, height - 0.01), (x + 1, y + 1, height + 1))]
    shell = block((0, 0, 0), (x, y, height), *sky), sheet((0, 0, 0), (x, y, 0))
    points = np.vstack([*shell, *contents])
    return cloud_of(np.random.default_rng(0).permutation(points)[::2], 0.04)


def area_in(outcome):
    return int(re.search(r"Found (\d+) m2", outcome.err)[1])


@pytest.mark.parametrize(("x", "y"), [(3, 3), (12, 1.6)])
def test_a_narrow_bare_room_is_no_object(x, y, tmp_path):
    sf.write_cloud(room(x, y), path := tmp_path / "a.voxel.json", up="z")
    air = np.count_nonzero(~read_voxels(path).solid) * 0.05**3
    assert 0.7 < air / (x * y * 2.6) < 1


def test_shut_rooms_and_storeys_without_stairs_are_open(tmp_path):
    closet = sheet((6.2, 4.2, 0), (8, 4.2, 2.6)), sheet((6.2, 4.2, 0), (6.2, 6, 2.6))
    slab = (sheet((0, 0, z), (8, 6, z)) for z in (2.6, 2.8))
    house = room(8, 6, TABLE, *closet, *slab, height=5.4)
    sf.write_cloud(house, path := tmp_path / "a.voxel.json", up="z")
    assert not read_voxels(path).at(in_viewer([(5, 2, 1), (7.1, 5.1, 1), (4, 3, 4)])).any()


@pytest.mark.parametrize(
    ("side", "is_roofed", "tilt", "scale", "named"),
    [
        (6, True, 5, 1, "--up z --straighten"),
        (3, True, 5, 1, "--rotate"),
        (6, True, 0, 1 / 0.3048, "--scale 0.3048"),
        (6, False, 0, 1 / 0.3048, "--scale 0.3048"),
        (6, False, 0, 100, "--scale 0.01"),
        (6, False, 0, 0.5, "--scale 2"),
    ],
)
def test_the_flags_that_are_named_mend_it(side, is_roofed, tilt, scale, named, cli, tmp_path):
    source, output = tmp_path / "in.ply", tmp_path / "a.voxel.json"
    cloud = room(side + 1, side, *[TABLE] * (not tilt), is_roofed=is_roofed)
    sf.write_cloud(sf.transform(cloud, rotate=(tilt, 0, 0), scale=scale), source)
    refused = cli("convert", source, output, *["--up", "z"] * (side == 3))
    assert f"Give {named}" in refused.err
    mended = cli("convert", source, output, *flags_in(refused.err))
    assert 0.7 < area_in(mended) / (side * (side + 1)) < 1.1


def test_an_eye_settles_a_doubtful_unit(tmp_path):
    pen = room(4, 3, height=1.2, is_roofed=False)
    with pytest.warns(sf.SplatflowWarning, match=r"walls are 1\.\d+ high"):
        assert sf.write_cloud(pen, tmp_path / "a.voxel.json", up="z", eye=(2, 1.5, 1.5)).count


def test_a_hall_with_ordinary_furniture_only_gets_a_warning(tmp_path):
    hall = room(14, 12, *(np.add(TABLE, (at, at, 0)) for at in (0, 3, 6)), height=8)
    with pytest.warns(sf.SplatflowWarning, match=r"rooms are [78].* high.*--scale 0\.3048"):
        assert sf.write_cloud(hall, tmp_path / "a.voxel.json", up="z", voxel_size=0.1).count


def test_ground_that_is_flat_but_for_rounding(cli, tmp_path):
    x, y = np.random.default_rng(0).uniform(-6, 14, (2, 20_000))
    sf.write_cloud(cloud_of(np.column_stack([x, y, x / 10]), 0.1), source := tmp_path / "in.ply")
    flags = flags_in(cli("convert", source, output := tmp_path / "a.voxel.json").err)
    assert area_in(cli("convert", source, output, *flags)) == pytest.approx(400, rel=0.05)


def test_a_place_that_is_no_room_stays_solid(tmp_path, monkeypatch):
    on_the_roof = np.array([[4, 3, 4.0]])
    monkeypatch.setattr("splatflow.splats.scene.survey.free_places", lambda *_: on_the_roof)
    sf.write_cloud(room(8, 6, TABLE), path := tmp_path / "a.voxel.json", up="z")
    assert np.count_nonzero(~read_voxels(path).solid) * 0.05**3 < 8 * 6 * 2.6
