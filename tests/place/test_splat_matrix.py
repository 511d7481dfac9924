"""An asymmetric scene with a mast, through every splat format, with each fact stated or absent."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyproj
import pytest
from scipy.spatial import KDTree

import splatflow as sf
from splatflow.splats.catalog.inputs import INPUTS
from splatflow.splats.catalog.outputs import COLLISION, PICTURES
from splatflow.splats.catalog.outputs import OUTPUTS as ALL_OUTPUTS
from tests.place.splat_readers import LEVEL, READERS, Seen, tileset
from tests.splats.geodesy import exactly
from tests.support.node import run_node
from tests.support.web_formats import save_ply

pytestmark = pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")

# Collision data needs a room, which tests/splats/collision/test_frames.py takes through CASES.
OUTPUTS = [format for format in ALL_OUTPUTS if format not in COLLISION]
FOOT, GEOID = 1200 / 3937, 45.0
OWN_MAP = "+proj=tmerc +lat_0=48 +lon_0=11.5 +datum=WGS84 +units=m"
WITHIN = 0.05


def scene():
    """Metres east, north and up: an L of ground, and last the mast that stands near its corner."""
    east, north = np.mgrid[0:30:2, 0:20:2].reshape(2, -1)
    ground = np.column_stack([east, north, 0.01 * east])[(east < 10) | (north < 8)]
    return np.vstack([ground, [(4, 2, height) for height in (1, 2, 3, 4, 5)]])


class Case(NamedTuple):
    axis: str = "z"
    is_stated: bool = False
    origin: tuple | None = None
    crs: str | None = None
    unit: tuple = (1, 1, 1)
    """True metres in a unit east, north and up."""
    geoid: float | None = None

    @property
    def positions(self):
        return scene() / self.unit @ LEVEL[self.axis]

    @property
    def world(self):
        if self.crs:
            return scene() / self.unit + self.origin
        return self.positions + (self.origin or 0)

    @property
    def on_a_map(self):
        """A map has x to the right."""
        level = self.world if self.crs else self.world @ LEVEL[self.axis].T
        return level * (-1, -1, 1) if not self.crs and self.axis == "-y" else level

    @property
    def on_earth(self):
        flat = pyproj.CRS(self.crs).to_2d()
        lon, lat = exactly(self.world[:, :2], flat, 4326).T
        heights = self.world[:, 2] * self.unit[2] + (self.geoid or 0)
        return exactly(np.column_stack([lon, lat, heights]), 4979, 4978)

    def saved(self, folder):
        count, comments = len(scene()), []
        block = {
            "position": self.positions,
            "log_scale": np.log(np.full((count, 3), 0.3 / self.unit[2])),
            "rotation": np.tile([1, 0, 0, 0], (count, 1)),
            "sh_dc": np.zeros((count, 3)),
            "opacity_logit": np.full(count, 4),
        }
        comments += [f"Vertical Axis: {self.axis}"] * self.is_stated
        comments += [f"Offset: {' '.join(map(str, self.origin))}"] if self.origin else []
        block = {name: values.astype(np.float32) for name, values in block.items()}
        return save_ply(block, folder / "in.ply", comments)

    def written(self, format, folder):
        path = path_of(format, folder / "out")
        options = {"height_offset": self.geoid, "surface": True, "pixel_size": 0.1}
        options |= {"elevation": 0, "size": 128} | (
            {"turntable": 1} if format.name == ".mp4" else {}
        )
        options = {at.name: options[at.name] for at in format.options if at.name in options}
        sf.write_cloud(sf.open_cloud(self.saved(folder), crs=self.crs), path, **options)
        return path


MUNICH = (691_000, 5_335_000, 500)
CASES = {
    "nothing": Case("-y"),
    "z unstated": Case("z"),
    "y unstated, origin": Case("y", origin=(100, 20, -300)),
    "z": Case("z", True),
    "y, origin": Case("y", True, (100, 20, -300)),
    "UTM": Case(origin=MUNICH, crs="EPSG:32632"),
    "UTM, -y": Case("-y", True, MUNICH, "EPSG:32632"),
    "UTM, geoid, y": Case("y", True, MUNICH, "EPSG:32632+5773", geoid=GEOID),
    "feet": Case(origin=(987_000, 210_000, 30), crs="EPSG:2263", unit=(FOOT,) * 3),
    "Mercator": Case(origin=(1e6, 8_399_738, 9), crs="EPSG:3857", unit=(0.50126, 0.50042, 1)),
    "no code": Case(origin=(300, 400, 500), crs=OWN_MAP),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def every(formats):
    slow = dict.fromkeys((".las", ".laz", ".csv"), pytest.mark.slow)
    slow |= {at.name: pytest.mark.slow for at in PICTURES[1:]}
    cases = [pytest.param(at, id=at.name, marks=slow.get(at.name, ())) for at in formats]
    return pytest.mark.parametrize("format", cases)


def path_of(format, folder):
    return folder / (f"a{format.name}" if format.name[0] == "." else format.name)


def assert_same_points(found, expected, within=WITHIN):
    assert len(found) == len(expected)
    assert KDTree(found).query(expected)[0].max() < within


def assert_same_shape_and_upright(seen):
    """The scene in metres, standing on the axis that the format says, and not mirrored."""
    level, expected = seen.points @ LEVEL[seen.up].T, scene() - scene().mean(axis=0)
    level -= level.mean(axis=0)
    tip, wanted = level[level[:, 2].argmax()], expected[-1]
    turn = complex(*wanted[:2]) / complex(*tip[:2])
    flat = (level[:, 0] + 1j * level[:, 1]) * turn / abs(turn)
    assert_same_points(np.column_stack([flat.real, flat.imag, level[:, 2]]), expected, 3 * WITHIN)


def world_of(seen):
    points = seen.points @ LEVEL[seen.up].T if seen.crs and seen.up else seen.points
    return points + (0 if seen.origin is None else seen.origin)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Return a case's file in a format, which is written once and only read."""
    paths = {}

    def path(case, format):
        if (key := (case, format.name)) not in paths:
            paths[key] = case.written(format, tmp_path_factory.mktemp("written"))
        return paths[key]

    return path


@every(OUTPUTS)
@every_case
def test_what_other_programs_find(case, format, written):
    seen, axes = READERS[format.name](written(case, format)), format.conventions.axes
    if format in PICTURES:
        tip = seen.points[seen.points[:, 2] > 0.5 * seen.points[:, 2].max()]
        assert np.ptp(tip[:, 0]) < 0.2 * np.ptp(seen.points[:, 0])
    elif format.name.startswith(".tif"):
        np.testing.assert_allclose(seen.points[0], case.on_a_map[-1], 0, 0.2)
        assert (seen.crs and pyproj.CRS(seen.crs)) == (case.crs and pyproj.CRS(case.crs))
    elif axes == "z up":
        assert_same_points(seen.points, case.on_a_map, 0.001)
        assert (seen.crs and pyproj.CRS(seen.crs)) == (case.crs and pyproj.CRS(case.crs))
    elif format.name == ".html":
        assert_same_shape_and_upright(seen._replace(points=seen.points * _units_as_y_up(case)))
    elif seen.crs == "EPSG:4978":
        assert_same_points(world_of(seen), case.on_earth)
    elif axes in ("named", "y up"):
        assert_same_shape_and_upright(seen)
        if not case.crs:
            heights = seen.points @ LEVEL[seen.up][2]
            np.testing.assert_allclose(heights.max(), case.world[-1] @ LEVEL[case.axis][2], 0, 0.01)
    elif axes == "world":
        assert_same_points(seen.points, case.world)
    elif axes == "-y up" and case.crs:
        assert_same_points(seen.points + case.origin, case.world)
    elif axes == "-y up" and case.is_stated:
        assert_same_points(seen.points @ LEVEL["-y"].T, case.world @ LEVEL[case.axis].T)
    else:
        assert_same_points(world_of(seen), case.world)
        assert (seen.up, seen.crs) == (case.axis if case.is_stated else None, case.crs)


def _units_as_y_up(case):
    return np.array(case.unit)[[0, 2, 1]]


@every([format for format in OUTPUTS if "open_cloud" in format.readers])
@every_case
def test_each_output_opens_in_its_place(case, format, written, tmp_path):
    cloud, axes = sf.open_cloud(written(case, format)), format.conventions.axes
    if axes == "z up":
        world = cloud.position.values + cloud.get("origin", np.zeros(3)).data
        assert_same_points(world, case.on_a_map, 0.001)
    elif axes == "world":  # It names neither its up nor its CRS.
        world = cloud.position.values + cloud.get("origin", np.zeros(3)).data
        assert_same_points(world, case.world, 0.001)
        return
    elif not case.crs and (axes != "-y up" or not case.is_stated):
        assert cloud.attrs.get("up") == (case.axis if case.is_stated else None)
        assert_same_points(
            cloud.position.values + cloud.get("origin", np.zeros(3)).data, case.world
        )
    needs_offset = case.geoid and cloud.attrs.get("crs") == case.crs
    placing = {"height_offset": case.geoid} if needs_offset else {}
    sf.write_cloud(cloud, tmp_path / "tileset.json", **placing)
    seen = tileset(tmp_path / "tileset.json")
    if "crs" in cloud.attrs:
        assert_same_points(world_of(seen), case.on_earth)
    else:
        assert axes == "-y up" or not case.crs
        assert_same_shape_and_upright(seen._replace(points=seen.points * case.unit))


def zipped(source):
    with zipfile.ZipFile(path := source.with_suffix(".zip"), "w") as archive:
        archive.write(source, source.name)
    return path


def ksplat(source):
    script = Path(__file__).parents[1] / "splats/sources/ksplat.mjs"
    run_node(script, "@mkkellogg/gaussian-splats-3d", source, source.parent)
    return source.parent / "0.ksplat"


UNWRITTEN = {
    "a zip of SOG or of one PLY": (zipped, "UTM, -y"),
    ".ksplat": (ksplat, "z unstated"),
}


@pytest.mark.parametrize(
    "title", [at.title for at in INPUTS if not {*at.names} & {out.name for out in OUTPUTS}]
)
def test_inputs_that_are_no_output(title, tmp_path):
    make, name = UNWRITTEN[title]
    case = CASES[name]
    sf.write_cloud(
        sf.open_cloud(make(case.saved(tmp_path)), crs=case.crs), tmp_path / "tileset.json"
    )
    seen = tileset(tmp_path / "tileset.json")
    if case.crs:
        assert_same_points(world_of(seen), case.on_earth)
    else:
        assert_same_shape_and_upright(seen)


@every([format for format in OUTPUTS if format.conventions.axes in ("level", "-y up", "named")])
def test_a_scene_on_the_globe_is_written_in_its_own_level_frame(format, tmp_path):
    case, placed = CASES["nothing"], tmp_path / "placed/tileset.json"
    sf.write_cloud(sf.open_cloud(case.saved(tmp_path)), placed, location=(11, 48, 500), heading=30)
    path = path_of(format, tmp_path / "out")
    sf.write_cloud(sf.open_cloud(placed), path)
    seen, on_earth = READERS[format.name](path), world_of(tileset(placed))
    if format.name == ".spz":
        assert_same_points(world_of(seen), on_earth)
    else:
        assert_same_points(seen.points, case.positions)
    if format.conventions.axes != "-y up":
        sf.write_cloud(sf.open_cloud(path), tmp_path / "tileset.json")
        assert_same_points(world_of(tileset(tmp_path / "tileset.json")), on_earth)
    assert sf.compare(placed, path, size=32).psnr > 30


@every([format for format in OUTPUTS if format.conventions.position_bits or format.name == ".glb"])
def test_a_scene_far_from_zero_stays_put_when_it_is_copied(format, tmp_path):
    cloud = sf.open_cloud(CASES["nothing"].saved(tmp_path))
    far = sf.transform(cloud, translate=(20_000, 0, 0), keep_origin=True)
    first, second = (path_of(format, tmp_path / at) for at in "ab")
    sf.write_cloud(far, first)
    sf.write_cloud(sf.open_cloud(first), second)
    before, after = map(READERS[format.name], (first, second))
    assert after.origin is None
    assert np.abs(after.points[:, 0]).min() > 19_900
    assert_same_points(after.points, before.points)


def test_earth_centred_coordinates_that_were_asked_for_stay_so(tmp_path):
    case = CASES["UTM, -y"]
    cloud = sf.open_cloud(case.saved(tmp_path), crs=case.crs, to_crs="EPSG:4978")
    sf.write_cloud(cloud, tmp_path / "out.ply")
    seen = READERS[".ply"](tmp_path / "out.ply")
    assert seen.up is None
    assert_same_points(world_of(seen), case.on_earth)


@pytest.mark.parametrize(
    "names", [("z", "y, origin"), ("y, origin", "z"), ("UTM", "UTM, -y"), ("UTM, -y", "UTM")]
)
def test_a_merge_turns_inputs_whose_stated_ups_differ(names, tmp_path):
    cases = [CASES[name] for name in names]
    clouds = [sf.open_cloud(case.saved(tmp_path), crs=case.crs).compute() for case in cases]
    merged = sf.merge_clouds(clouds)
    seen = Seen(merged.position.values, merged.attrs.get("up", "z"), merged.origin.values)
    expected = [case.world if case.crs else case.world @ LEVEL[case.axis].T for case in cases]
    np.testing.assert_allclose(world_of(seen) @ LEVEL[seen.up].T, np.vstack(expected), 0, 1e-3)


@pytest.mark.parametrize("name", ["a.splat", "a.spz", "a.glb"])
@pytest.mark.parametrize("case", ["z", "z unstated", "UTM, -y"])
def test_a_copy_in_other_axes_compares_with_its_original(case, name, tmp_path):
    cloud = sf.open_cloud(CASES[case].saved(tmp_path), crs=CASES[case].crs)
    sf.write_cloud(cloud, tmp_path / name)
    assert sf.compare(cloud, tmp_path / name, size=32).psnr > 30


@pytest.mark.parametrize("name", ["a.glb", "a.spz", "tileset.json", "a.html", "a.tif"])
def test_a_guess_is_named_once_with_its_flag(name, cli, tmp_path):
    source = CASES["z unstated"].saved(tmp_path)
    said = cli("convert", source, tmp_path / "a" / name).err
    assert said.count("Guessed that z is up. If it is not, give --up.") == 1
    assert "Guessed" not in cli("convert", source, tmp_path / "b" / name, "--up", "y").err


@pytest.mark.parametrize(("version", "case"), [(3, "nothing"), (3, "z unstated"), (2, "z")])
def test_older_versions_of_spz_stand_upright_in_the_reference_library(version, case, tmp_path):
    cloud = sf.open_cloud(CASES[case].saved(tmp_path))
    sf.write_cloud(cloud, tmp_path / "a.spz", spz_version=version)
    assert_same_shape_and_upright(READERS[".spz"](tmp_path / "a.spz"))
    assert sf.compare(cloud, tmp_path / "a.spz", size=32).psnr > 30
