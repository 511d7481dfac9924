"""The pyramid, measured from its files by trimesh and by Cesium's and Khronos's tools."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import trimesh
import xarray as xr

import splatflow as sf
from splatflow.terrain.exports import tileset
from tests.support.outside import absent, node_modules

OUR_RULES = {
    "GeometricErrorNotDecreasing",
    "ZeroGeometricErrorWithChildren",
    "ContentOutsideBoundingVolume",
    "TooManyTrianglesInTile",
    "MissingContent",
    "TooLittleTriangleIncrease",
}


@dataclass
class Tile:
    entry: dict
    ancestors: list
    mesh: trimesh.Trimesh
    """With z up."""

    @property
    def ground(self):
        return self.mesh.faces[np.abs(self.mesh.face_normals[:, 2]) > 1e-9]


def load(path):
    def walk(entry, ancestors):
        scene = trimesh.load(path.parent / entry["content"]["uri"], process=False)
        [node] = scene.graph.nodes_geometry
        matrix, name = scene.graph[node]
        source, z_up = scene.geometry[name], np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
        vertices, normals = (source.vertices + matrix[:3, 3]) @ z_up, source.vertex_normals @ z_up
        mesh = trimesh.Trimesh(vertices, source.faces, vertex_normals=normals, process=False)
        yield Tile(entry, ancestors, mesh)
        for child in entry.get("children", ()):
            yield from walk(child, [*ancestors, entry])

    return list(walk(json.loads(path.read_text())["root"], []))


def drawn_heights(tile, field):
    """Rasterize the tile's own triangles onto the samples, by barycentric coordinates."""
    x, y = field.x.values, -field.y.values
    columns = np.rint((tile.mesh.vertices[:, 0] - x[0]) / (x[1] - x[0])).astype(int)
    rows = np.rint((tile.mesh.vertices[:, 1] - y[0]) / (y[1] - y[0])).astype(int)
    r, c, z = rows[tile.ground], columns[tile.ground], tile.mesh.vertices[tile.ground, 2]
    down, across = np.mgrid[: np.ptp(r, axis=1).max() + 1, : np.ptp(c, axis=1).max() + 1]
    at_r, at_c = r.min(axis=1)[:, None] + down.ravel(), c.min(axis=1)[:, None] + across.ravel()
    weights = np.array(
        [
            (r[:, [a]] - at_r) * (c[:, [b]] - at_c) - (c[:, [a]] - at_c) * (r[:, [b]] - at_r)
            for a, b in ((1, 2), (2, 0), (0, 1))
        ]
    )
    weights = weights / weights.sum(axis=0)
    inside = (weights >= 0).all(axis=0)
    heights = np.full(field.shape, np.nan)
    heights[at_r[inside], at_c[inside]] = (weights * z.T[:, :, None]).sum(axis=0)[inside]
    return heights


@pytest.fixture(scope="module", params=[(75, 130), (9, 700), (2, 2)], ids=str)
def built(request, tmp_path_factory):
    """Small tiles and regions, so that there are slivers, many levels and several storeys."""
    rows, columns = request.param
    field = sf.heightfield(2000, 2000, seed=3, wavelength=60, cell_size=100)[7:, 11:]
    field = field[:rows, :columns].compute()
    path = tmp_path_factory.mktemp("tileset") / "tileset.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tileset, "REGION_CELLS", 32)
        sf.write_terrain(field, path, tile_size=17)
    return field, path, load(path)


def test_every_level_covers_the_terrain_within_its_geometric_error(built):
    field, path, tiles = built
    covered = {}
    for tile in tiles:
        heights, error = drawn_heights(tile, field), tile.entry["geometricError"]
        measured = np.nanmax(np.abs(heights - field.values))
        covered.setdefault(len(tile.ancestors), []).append(~np.isnan(heights))
        if children := tile.entry.get("children"):
            assert error > max(child["geometricError"] for child in children) >= 0
            floor = 1.28 * 100 * 2 ** int(tile.entry["content"]["uri"].split("/")[1])
            # A tile at the rim is up to 1.5 times as wide as others, and its floor 1.25 times.
            assert measured <= error <= max(2 * measured, 1.25 * floor)
        else:
            assert measured == error == 0
    assert all(np.any(level, axis=0).all() for level in covered.values())
    assert json.loads(path.read_text())["geometricError"] > tiles[0].entry["geometricError"]


def test_a_sliver_joins_its_neighbour(built):
    field, _, tiles = built
    leaves = [tile for tile in tiles if "children" not in tile.entry]
    widths, heights = ({round(tile.mesh.extents[axis] / 100) for tile in leaves} for axis in (0, 1))
    expected = {(75, 130): ({16, 17}, {16, 10}), (9, 700): ({16, 11}, {8}), (2, 2): ({1}, {1})}
    assert (widths, heights) == expected[field.shape]


def test_neighbours_share_vertices_and_normals(built):
    _, _, tiles = built
    normals = {}
    for tile in tiles:
        for index in np.unique(tile.ground):
            place = (len(tile.ancestors), *tile.mesh.vertices[index, :2])
            values = (tile.mesh.vertices[index, 2], *tile.mesh.vertex_normals[index])
            assert normals.setdefault(place, values) == values


def test_skirts_close_every_gap_between_levels(built):
    field, _, tiles = built
    drawn = [drawn_heights(tile, field) for tile in tiles]
    for (a, a_heights), (b, b_heights) in combinations(zip(tiles, drawn, strict=True), 2):
        related = any(entry is a.entry for entry in b.ancestors)
        gap = (a_heights - b_heights)[~np.isnan(a_heights + b_heights)]
        if gap.size and not related and abs(len(a.ancestors) - len(b.ancestors)) <= 3:
            assert gap.max() < skirt_depth(a)
            assert -gap.min() < skirt_depth(b)


def skirt_depth(tile):
    """Check that the skirt hangs from the whole rim and faces outwards, and return its depth."""
    mesh = tile.mesh
    upright = np.abs(mesh.face_normals[:, 2]) <= 1e-9
    outwards = (mesh.triangles_center[upright] - mesh.bounds.mean(axis=0))[:, :2]
    assert ((mesh.face_normals[upright, :2] * outwards).sum(axis=1) > 0).all()
    return mesh.area_faces[upright].sum() / (2 * mesh.extents[:2].sum())


@pytest.mark.parametrize("y_step", [2.0, -2.0])
@pytest.mark.parametrize("x_step", [0.5, -0.5])
def test_a_slope_has_its_normal_and_faces_up_whichever_way_the_axes_run(x_step, y_step, tmp_path):
    x, y = 1e6 + x_step * np.arange(40), 50 + y_step * np.arange(30)
    slope = xr.DataArray(3 * (x - 1e6) + 2 * y[:, None], dims=("y", "x"), coords={"x": x, "y": y})
    sf.write_terrain(slope, tmp_path / "tileset.json", tile_size=17)
    normal = np.array([-3, -2, 1]) / 14**0.5
    for tile in load(tmp_path / "tileset.json"):
        east, north, up = tile.mesh.vertices[tile.ground].T
        np.testing.assert_allclose(up, 3 * (east - 1e6) + 2 * north)
        assert np.allclose(tile.mesh.vertex_normals, normal)
        assert np.allclose(tile.mesh.face_normals[: len(tile.ground)], normal)
        assert skirt_depth(tile) > 0


def run_node(*arguments):
    node = shutil.which("node") or absent("node is not on PATH")
    environment = {**os.environ, "NODE_PATH": str(node_modules())}
    done = subprocess.run([node, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A tileset far from its origin, at a spacing that float32 cannot hold."""
    path = tmp_path_factory.mktemp("awkward") / "tileset.json"
    world = sf.heightfield(2**20, 2**20, cell_size=0.7, domain=sf.Domain(0, 90, step=0.01))
    sf.write_terrain(world[-70:, -100:], path, tile_size=33)
    return path


def test_cesium_tools_and_the_gltf_validator_find_nothing_wrong(awkward):
    for package in ("3d-tiles-tools", "gltf-validator"):
        if not (node_modules() / package).exists():
            absent(f"{package} is not installed: set SPLATFLOW_NODE_MODULES")
    found = json.loads(run_node(Path(__file__).with_name("check_tileset.cjs"), awkward.parent))
    assert found == {"tiles": 6 + 2 + 1, "messages": [], "outside": 0}


def test_the_json_keeps_to_the_specification(built):
    _, path, tiles = built
    document = json.loads(path.read_text())
    assert set(document) == {"asset", "geometricError", "root"}
    assert (document["asset"]["version"], document["root"]["refine"]) == ("1.1", "REPLACE")
    for tile in tiles:
        assert set(tile.entry) - {"refine", "children"} == {
            "boundingVolume",
            "geometricError",
            "content",
        }
        assert tile.entry.get("children") != []
        for entry in [tile.entry, *tile.ancestors]:
            middle, *axes = np.reshape(entry["boundingVolume"]["box"], (4, 3))
            assert np.abs((tile.mesh.vertices - middle) @ np.linalg.inv(axes)).max() <= 1
    assert len(list(path.parent.rglob("*.glb"))) == len(tiles)


def finding_ids(node):
    if isinstance(node, list):
        return {name for item in node for name in finding_ids(item)}
    own = {issue["id"] for issue in node.get("issues", ())}
    return own | finding_ids(node.get("children", []))


@pytest.mark.parametrize(
    "world",
    [
        pytest.param({"width": 4098, "height": 4098}, marks=pytest.mark.slow),
        {"width": 700, "height": 450, "domain": sf.Domain(0, 0)},
        {"width": 700, "height": 450, "domain": sf.Domain(-7500, 1000, step=500)},
        {"width": 1500, "height": 2},
        {"width": 194, "height": 193},
    ],
    ids=["4098", "flat", "terraced", "thin", "small"],
)
def test_the_default_pyramid_passes_our_audit(world, tmp_path):
    sf.write_terrain(sf.heightfield(**world, seed=7), tmp_path / "tileset.json", statistics=True)
    shutil.rmtree(tmp_path / "tiles")
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert not finding_ids(stats) & OUR_RULES
    assert '"triangleCount": ' in json.dumps(stats)
    assert "<html" in (tmp_path / "report.html").read_text()


def test_statistics_follow_the_rules_given_and_go_with_their_tileset(tmp_path):
    land, path = sf.heightfield(300, 300), tmp_path / "tileset.json"
    sf.write_terrain(land, path, statistics=sf.LodRules(max_triangles_per_tile=1000))
    assert "TooManyTrianglesInTile" in finding_ids(
        json.loads((tmp_path / "stats.json").read_text())
    )
    sf.write_terrain(land[:9, :9], path, overwrite=True)
    assert {entry.name for entry in tmp_path.glob("[!.]*")} == {"tileset.json", "tiles"}
    (tmp_path / "report.html").write_text("not ours")
    sf.write_terrain(land[:9, :9], path, overwrite=True)
    assert (tmp_path / "report.html").read_text() == "not ours"
