"""The collision mesh: closed, small, and close to what it stands for."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy import ndimage
from scipy.spatial import KDTree

import splatflow as sf
from splatflow.splats.collision.marching import surface
from splatflow.splats.collision.simplify import simplified
from tests.splats.collision import places
from tests.splats.collision.reading import read_voxels
from tests.support.node import run_node

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("blur", [0, 1.5])
def test_any_voxels_give_a_closed_surface_that_simplifying_keeps_so(blur):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(22,) * 3), blur)
    solid = np.pad(noise > 0, 1)
    vertices, triangles = surface(solid)
    assert len(vertices) == sum(np.diff(solid, axis=axis).sum() for axis in range(3))
    full = trimesh.Trimesh(vertices / 2, triangles, process=False)
    vertices, triangles = simplified(vertices, triangles.copy(), 46)
    small = trimesh.Trimesh(vertices / 2, triangles, process=False)
    assert full.is_volume
    assert small.is_volume
    assert small.euler_number == full.euler_number
    assert full.volume == pytest.approx(solid.sum(), rel=0.2)
    assert len(small.faces) < (0.2 if blur else 0.9) * len(full.faces)


@pytest.mark.parametrize("place", ["house", "hill"])
def test_the_mesh_is_the_closed_surface_of_the_voxels(place, tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.splats.collision.carving.UNCLIMBED", 0)
    cloud = places.house() if place == "house" else places.hill(14)
    written = sf.write_cloud(cloud, path := tmp_path / "a.collision.glb")
    sf.write_cloud(cloud, tmp_path / "a.voxel.json")
    mesh, (manifest, solid) = trimesh.load_mesh(path), read_voxels(tmp_path / "a.voxel.json")
    assert mesh.is_volume
    assert len(np.unique(mesh.vertices, axis=0)) == len(mesh.vertices)
    assert np.prod(mesh.extents) - mesh.volume == pytest.approx((~solid).sum() * 0.05**3, rel=0.02)
    faces = [np.argwhere(np.diff(solid, axis=at)) + 0.5 + np.eye(3)[at] / 2 for at in range(3)]
    faces = np.vstack(faces) * 0.05 + manifest["gridBounds"]["min"]
    assert written.count == len(mesh.faces) < 2 * len(faces) / 30
    inner = trimesh.Trimesh(mesh.vertices, mesh.faces[12:]).sample(200_000, seed=0)
    # Two voxels, and the way along a face to its middle.
    assert KDTree(faces).query(inner[:20_000])[0].max() < 0.1 + 0.035
    assert KDTree(inner).query(faces[::20])[0].max() < 0.16


def test_the_validator_finds_nothing(tmp_path):
    sf.write_cloud(places.house(), path := tmp_path / "a.collision.glb", voxel_size=0.1)
    assert (
        run_node(Path(__file__).parents[1] / "writers/validate.mjs", "gltf-validator", path) == []
    )
