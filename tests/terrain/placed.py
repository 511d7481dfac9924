"""Where the vertices of a tileset lie, against pyproj. The benchmark measures with this too."""

import json
from pathlib import Path
from typing import NamedTuple

import DracoPy
import numpy as np
import pyproj
import trimesh
from PIL import Image

from tests.support.node import run_node

Z_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
FAULTS = (
    "MissingContent",
    "ContentOutsideBoundingVolume",
    "TooManyTrianglesInTile",
    "GeometricErrorNotDecreasing",
    "ZeroGeometricErrorWithChildren",
)


class Tile(NamedTuple):
    entry: dict
    ancestors: list
    local: np.ndarray
    """The vertices in the tileset's frame."""
    earth: np.ndarray
    faces: np.ndarray
    colours: np.ndarray | None


def tiles_of(path):
    root = json.loads(path.read_text())["root"]
    matrix = np.reshape(root.get("transform", np.eye(4)), (4, 4))

    def walk(entry, ancestors):
        data = (file := path.parent / entry["content"]["uri"]).read_bytes()
        length = int.from_bytes(data[12:16], "little")
        gltf, colours = json.loads(data[20 : 20 + length]), None
        if "extensionsRequired" in gltf:
            mesh = DracoPy.decode(data[28 + length :])
            points, colours = mesh.points, mesh.colors
        else:
            [mesh] = trimesh.load(file, process=False).geometry.values()
            points = mesh.vertices
        local = (np.asarray(points, float) + gltf["nodes"][0]["translation"]) @ Z_UP
        earth = local @ matrix[:3, :3] + matrix[3, :3]
        yield Tile(entry, ancestors, local, earth, np.asarray(mesh.faces), colours)
        for child in entry.get("children", ()):
            yield from walk(child, [*ancestors, entry])

    return walk(root, [])


class Survey:
    """Heights in metres, at the eastings `x` and northings `y` of a CRS."""

    def __init__(self, heights, x, y, crs):
        self.heights, self.x, self.y = heights, x, y
        self.to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
        self.to_earth = pyproj.Transformer.from_crs("EPSG:4979", "EPSG:4978", always_xy=True)

    def places(self, rows, columns):
        degrees = self.to_degrees.transform(self.x[columns], self.y[rows])
        return np.transpose(self.to_earth.transform(*degrees, self.heights[rows, columns]))

    def samples(self, tile):
        """Return the row and column that each vertex stands for."""
        degrees = self.to_earth.transform(*tile.earth.T, direction="INVERSE")[:2]
        x, y = self.to_degrees.transform(*degrees, direction="INVERSE")
        return [
            np.rint((at - axis[0]) / (axis[1] - axis[0])).astype(int)
            for at, axis in ((y, self.y), (x, self.x))
        ]

    def vertex_error(self, tile):
        """Of two vertices at one sample, the further is a skirt's and does not count."""
        rows, columns = self.samples(tile)
        distances = np.linalg.norm(tile.earth - self.places(rows, columns), axis=1)
        order = np.argsort(distances)
        _, nearest = np.unique((rows * self.x.size + columns)[order], return_index=True)
        return distances[order][nearest].max()

    def surface_errors(self, tile):
        """Return how far each sample is from the triangle over it, or NaN where there is none."""
        errors, (rows, columns) = np.full(self.heights.shape, np.nan), self.samples(tile)
        places = self.places(*np.indices(errors.shape).reshape(2, -1)).reshape(*errors.shape, 3)
        for face in tile.faces:
            corners = np.array([rows[face], columns[face], [1, 1, 1]])
            if abs(np.linalg.det(corners)) > 0.5:
                (top, left, _), (bottom, right, _) = corners.min(axis=1), corners.max(axis=1)
                at = np.mgrid[top : bottom + 1, left : right + 1, 1:2].reshape(3, -1)
                weights = np.linalg.solve(corners, at)
                inside = (weights > -1e-9).all(axis=0)
                drawn, (i, j, _) = weights.T[inside] @ tile.earth[face], at[:, inside]
                errors[i, j] = np.linalg.norm(drawn - places[i, j], axis=1)
        return errors


def cracks_in_cesium(folder, views):
    """Return the background pixels in views that terrain should fill, and the levels in each."""
    found = run_node(
        Path(__file__).with_name("draw_tileset.mjs"), "cesium", folder, json.dumps(views)
    )
    assert not found["errors"]
    pictures = [np.array(Image.open(folder / f"view{at}.png"))[..., :3] for at in range(len(views))]
    return sum(int((each == (255, 0, 255)).all(axis=2).sum()) for each in pictures), found["levels"]
