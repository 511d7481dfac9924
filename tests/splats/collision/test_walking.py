"""The real viewer's walker, in a house and on a hill."""

import numpy as np
import pytest

import splatflow as sf
from tests.splats.collision import places
from tests.splats.collision.places import STOREY, from_viewer, in_viewer
from tests.splats.collision.reading import read_voxels, walked

pytestmark = pytest.mark.slow

JUMPING = {"jumping": True, "seconds": 2}
AROUND = [(40 * np.cos(angle), 40 * np.sin(angle)) for angle in np.arange(7) * 2.4]
WALKS = {
    "door": ((2, 2.9, 0), [(5, 3)]),
    "hole": ((4.6, 3, 0), [(7.5, 3)]),
    "floor short of the wall": ((2, 2, 0), [(2, -9)]),
    "window": ((2, 1.7, 0), [(-9, 1.7)], JUMPING),
    "partition": ((3, 1.5, 0), [(9, 1.5)]),
    "table": ((1.7, 2.5, 0), [(1.7, 5.5)]),
    "low table": ((6.2, 2.8, 0), [(6.2, 0.3)]),
    "stray": ((1, 2.5, 0), [(3.5, 2.5)]),
    "upstairs": ((7.5, 4, 0), [(7.5, 5.5), (2, 5.5), (2, 4)], {"seconds": 5}),
    "downstairs": ((2, 5.5, STOREY), [(7.5, 5.5), (7.5, 4)], {"seconds": 5}),
    "upper hole": ((1.6, 3, STOREY), [(1.6, 0.5)]),
    "balcony": ((7, 3, STOREY), [(30, 3)]),
    "roaming": ((7, 3, STOREY), [(9, 3), *AROUND], JUMPING),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("house") / "house.voxel.json"
    sf.write_cloud(places.house(), path)
    return path


@pytest.fixture(scope="module")
def paths(file):
    return walked(file, WALKS)


@pytest.mark.parametrize("walk", ["door", "hole", "stray", "upper hole"])
def test_it_goes_straight_and_level(walk, paths):
    start, (goal,) = WALKS[walk]
    np.testing.assert_allclose(paths[walk][-1, :2], goal, atol=0.2)
    np.testing.assert_allclose(paths[walk][:, 2], start[2], atol=0.15)
    if walk == "stray":
        np.testing.assert_allclose(paths[walk][:, 1], 2.5, atol=0.01)


@pytest.mark.parametrize(
    ("walk", "end"),
    [
        ("floor short of the wall", (2, 0.25, 0)),
        ("partition", (3.75, 1.5, 0)),
        ("table", (1.7, 3.35, 0)),
        ("low table", (6.2, 2.05, 0)),
        ("balcony", (9.5, 3, STOREY)),
        ("upstairs", (2, 4, STOREY)),
        ("downstairs", (7.5, 4, 0)),
    ],
)
def test_where_it_ends(walk, end, paths):
    np.testing.assert_allclose(paths[walk][-1], end, atol=0.17)


def test_it_cannot_jump_out(paths):
    assert -0.1 < paths["window"][:, 0].min() < 0.4
    assert ((paths["roaming"] > (0, 0, -0.1)) & (paths["roaming"] < (9.7, 6, STOREY + 1.7))).all()
    assert np.ptp(paths["roaming"][:, 2]) > 0.5


def test_the_start_is_at_eye_height_with_room_around(file):
    voxels = read_voxels(file)
    eye, target = (np.array(voxels.manifest["start"][name]) for name in ("position", "target"))
    assert min(abs(eye[1] - 1.5 - floor) for floor in (0, STOREY)) < 0.11
    body = eye + np.mgrid[-0.3:0.3:7j, -1.3:0.2:16j, -0.3:0.3:7j].reshape(3, -1).T
    assert not voxels.at(body).any()
    assert voxels.at(eye - (0, 1.52, 0))
    assert 1 < np.linalg.norm(target - eye) < 5


def test_the_voxels_are_the_rooms(file):
    voxels = read_voxels(file)
    assert not voxels.at(in_viewer([*places.STRAYS, (1.7, 4.1, 1), (9, 3, STOREY + 2)])).any()
    assert voxels.at(in_viewer([(1.7, 4.1, 0.4), (4, 1, 1), (3, 3, STOREY), (9, 3, 1)])).all()
    for axis in range(3):
        assert voxels.solid.take([0, -1], axis).all()
    rooms = 8 * 6 * 2 * (STOREY - 0.2)
    assert 0.85 * rooms < np.count_nonzero(~voxels.solid) * 0.05**3 < 1.05 * rooms


@pytest.mark.parametrize("size", [0.02, 0.12])
def test_other_sizes_of_voxel(size, tmp_path):
    sf.write_cloud(places.house(), path := tmp_path / "a.voxel.json", voxel_size=size)
    paths = walked(path, {name: WALKS[name] for name in ("door", "table", "upstairs")})
    ends = [path[-1] for path in paths.values()]
    np.testing.assert_allclose(ends, [(5, 3, 0), (1.7, 3.35, 0), (2, 4, STOREY)], atol=0.25)


def test_walls_that_are_too_sparse_to_be_opaque_hold(tmp_path):
    sparse = places.cloud_of(places.house_points(), 0.008).assign_attrs(up="z")
    sf.write_cloud(sparse, path := tmp_path / "a.voxel.json")
    paths = walked(path, {name: WALKS[name] for name in ("door", "partition")})
    np.testing.assert_allclose(
        [at[-1] for at in paths.values()], [(5, 3, 0), (3.75, 1.5, 0)], atol=0.2
    )


def test_a_start_of_ones_own(tmp_path):
    path = tmp_path / "a.voxel.json"
    sf.write_cloud(places.house(), path, eye=(8.83, 3.02, STOREY + 1.9), target=(0, 1, 4))
    start = read_voxels(path).manifest["start"]
    np.testing.assert_allclose(
        from_viewer(start["position"]), (8.83, 3.02, STOREY + 1.55), atol=0.051
    )
    np.testing.assert_allclose(from_viewer(start["target"]), (0, 1, 4))


def test_a_start_over_a_hole_in_the_floor(tmp_path):
    sf.write_cloud(places.house(), path := tmp_path / "a.voxel.json", eye=(5.8, 3.1, 1.6))
    eye = from_viewer(read_voxels(path).manifest["start"]["position"])
    np.testing.assert_allclose(eye, (5.8, 3.1, 1.55), atol=0.051)


@pytest.mark.parametrize("most_cells", [2**22, 2**12])
def test_open_ground_is_followed_to_its_edge(most_cells, tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.splats.collision.grid._MOST_CELLS", most_cells)
    sf.write_cloud(places.hill(), path := tmp_path / "a.voxel.json")
    over = (3, 12, 0.2), [(60, 12)], {"seconds": 10}
    paths = walked(path, {"over": over, "off": ((2, 2, 0), [(-9, -9), (9, -30)], JUMPING)})
    x, y, z = paths["over"].T
    np.testing.assert_allclose(z, places.hill_height(x, y) + 0.15, atol=0.15)
    assert 23.5 < x[-1] < 24.3
    assert -0.3 < paths["off"][:, :2].min() < 0.5
