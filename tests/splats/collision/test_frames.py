"""Collision data lies where the splats of the same cloud are drawn, in every kind of frame."""

import re

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

import splatflow as sf
from tests.place.splat_readers import LEVEL, READERS
from tests.place.test_splat_matrix import CASES
from tests.splats.collision.places import block, cloud_of, sheet
from tests.splats.collision.reading import read_voxels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")]

# No turn or mirror image fits it. It is coarse, since every case writes it.
ROOM = np.vstack(
    [
        block((1, 2, 0), (7, 6, 2.6)),
        sheet((1, 2, 0), (7, 6, 0)),
        block((1.5, 2.5, 0), (3.5, 3.5, 0.8)),
        block((5, 4.5, 0), (7, 6, 0.6)),
    ]
)[::3]
STOCK_VIEWER = np.diag([-1, -1, 1])


def room_in(case):
    cloud = cloud_of(ROOM / case.unit @ LEVEL[case.axis], 0.045 / case.unit[2])
    facts = {"up": case.axis if case.is_stated else None, "crs": case.crs}
    cloud = cloud.assign_attrs({name: fact for name, fact in facts.items() if fact})
    return (
        cloud.assign_coords(origin=("axis", np.array(case.origin, float))) if case.origin else cloud
    )


def assert_on_the_surface(points, path):
    """Nearly all splats are in the solid, and have air just inward of them."""
    voxels = read_voxels(path)
    assert voxels.at(points).mean() > 0.99
    assert np.mean(~voxels.at(points + 0.2 * np.sign(np.median(points, axis=0) - points))) > 0.75


def written(cloud, folder, *names):
    for name in names:
        sf.write_cloud(cloud, folder / name)
    return [folder / name for name in names]


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.unit[0] == 1])
def test_voxels_fit_a_page(case, tmp_path):
    voxels, page = written(room_in(CASES[case]), tmp_path, "a.voxel.json", "a.html")
    assert_on_the_surface(READERS[".html"](page).points, voxels)


@pytest.mark.parametrize("case", ["nothing", "UTM, -y"])
def test_with_minus_y_up_they_fit_a_ply_in_the_stock_viewer(case, tmp_path):
    voxels, ply = written(room_in(CASES[case]), tmp_path, "a.voxel.json", "a.ply")
    assert_on_the_surface(READERS[".ply"](ply).points @ STOCK_VIEWER, voxels)


@pytest.mark.parametrize("place", ["far from zero", "on the globe"])
def test_and_so_do_those_of_a_scene_that_a_ply_moves(place, tmp_path):
    cloud = room_in(CASES["nothing"])
    if place == "on the globe":
        sf.write_cloud(
            cloud, source := tmp_path / "t/tileset.json", location=(11, 48, 9), heading=30
        )
    else:
        far = sf.transform(cloud, translate=(9000, 0, 0), keep_origin=True)
        sf.write_cloud(far, source := tmp_path / "far.ply")
    voxels, ply = written(sf.open_cloud(source), tmp_path, "a.voxel.json", "a.ply")
    assert_on_the_surface(READERS[".ply"](ply).points @ STOCK_VIEWER, voxels)


def test_a_sog_of_a_scene_far_from_zero_fits_after_the_move_that_is_named(cli, tmp_path):
    source, voxels, sog = (tmp_path / name for name in ("in.ply", "a.voxel.json", "a.sog"))
    far = sf.transform(room_in(CASES["nothing"]), translate=(9000, 0, 0), keep_origin=True)
    sf.write_cloud(far, source)
    assert "with --translate and --keep-origin" in cli("convert", source, voxels).err
    move = "--translate", "-9000,0,0", "--keep-origin"
    for path in (voxels, sog):
        moved = cli("convert", source, path, *move, "--overwrite")
        assert "with --translate" not in moved.err
    assert_on_the_surface(READERS[".sog"](sog).points @ STOCK_VIEWER, voxels)


@pytest.mark.parametrize(
    ("up", "turn"),
    [
        ("z", (0, 0, 0)),
        ("-z", (180, 0, 0)),
        ("y", (-90, 0, 0)),
        ("x", (0, 90, 0)),
        ("-x", (0, -90, 0)),
    ],
)
def test_with_another_up_the_flags_that_are_named_make_a_ply_fit(up, turn, cli, tmp_path):
    source, voxels, ply = (tmp_path / name for name in ("in.ply", "a.voxel.json", "a.ply"))
    sf.write_cloud(sf.transform(cloud_of(ROOM, 0.045), rotate=turn), source, up=up)
    flags = re.search(r"SOG with (.*)\.", cli("convert", source, voxels).err)[1]
    assert cli("convert", source, ply, *flags.split()).status == 0
    assert_on_the_surface(READERS[".ply"](ply).points @ STOCK_VIEWER, voxels)


@pytest.mark.parametrize("case", ["feet", "Mercator"])
def test_a_map_that_is_not_in_metres_is_refused_for_the_viewer(case, tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"a unit of EPSG:\d+ is 0\.[35].*--to-crs"):
        sf.write_cloud(room_in(CASES[case]), tmp_path / "a.voxel.json")


@pytest.mark.parametrize("case", ["nothing", "y unstated, origin", "UTM, -y", "feet", "Mercator"])
def test_the_mesh_fits_the_splats_of_a_glb(case, tmp_path):
    mesh, splats = written(room_in(CASES[case]), tmp_path, "a.collision.glb", "a.glb")
    mesh, points = trimesh.load_mesh(mesh, process=False), READERS[".glb"](splats).points
    inner = trimesh.Trimesh(mesh.vertices, mesh.faces[12:])
    assert np.quantile(KDTree(points).query(inner.sample(2000))[0], 0.98) < 0.17
