"""Test each tile's bounding volumes against one camera: distance and frustum."""

from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.judge.cameras import LodCamera
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.rules import LodRules
from splatflow.lod.sources.hierarchy import tile_spans
from splatflow.lod.sources.volumes import longitude_span, region_point
from splatflow.place.globe import from_ecef


class Visibility(NamedTuple):
    distance: Array
    in_frustum: Array
    content_in_frustum: Array
    in_request_volume: Array


def visibility_of(
    tree: TileTree, camera: LodCamera, rules: LodRules, fitted: Array | None = None
) -> Visibility:
    """A box around the content stands in for unknown volumes, and for those that are `fitted`."""
    seen = Visibility(np.zeros(tree.count), *np.ones((3, tree.count), bool))
    planes, eye = camera.planes(rules), camera.eye
    for rows in tile_spans(tree.count):
        volumes = _Volumes(tree, "volume", rows)
        volumes.fit((volumes.shape == "") | (False if fitted is None else fitted[rows]))
        seen.distance[rows] = volumes.distance(eye)
        seen.in_frustum[rows] = volumes.in_frustum(eye, planes)
        if "content_volume_shape" in tree.tiles:
            content = _Volumes(tree, "content_volume", rows)
            seen.content_in_frustum[rows] = content.in_frustum(eye, planes)
        if "request_volume_shape" in tree.tiles:
            distance = _Volumes(tree, "request_volume", rows).distance(eye)
            seen.in_request_volume[rows] = distance < 1e-6
    return seen


class _Volumes:
    """An unknown volume is everywhere: in view, and at no distance."""

    def __init__(self, tree: TileTree, name: str, rows: slice) -> None:
        self._tree, self._name, self._rows = tree, name, rows
        self.shape = np.array(tree.tiles[f"{name}_shape"][rows])
        self._boxes = tree.boxes(name, rows)

    def fit(self, chosen: Array) -> None:
        if chosen.any():
            low, high = (corner[self._rows][chosen] for corner in self._tree.extent)
            self._boxes[chosen, 0] = (low + high) / 2 @ self._tree.axes
            self._boxes[chosen, 1:] = (high - low)[:, :, None] / 2 * self._tree.axes
            self.shape[chosen] = ""

    def in_frustum(self, eye: Array, planes: Array) -> Array:
        reach = np.abs(self._boxes[:, 1:].reshape(-1, 3) @ planes.T).reshape(-1, 3, len(planes))
        reach = np.where(self.shape[:, None] == "sphere", self._boxes[:, 1, :1], reach.sum(axis=1))
        return np.asarray(~((self._boxes[:, 0] - eye) @ planes.T <= -reach).any(axis=1))

    def distance(self, eye: Array) -> Array:
        offset, halves = eye - self._boxes[:, 0], self._boxes[:, 1:]
        along = np.einsum("nij,nj->ni", halves, offset) / np.einsum("nij,nij->ni", halves, halves)
        nearest = np.einsum("ni,nij->nj", np.nan_to_num(along).clip(-1, 1), halves)
        distance = np.linalg.norm(offset - nearest, axis=1)
        spheres, regions = self.shape == "sphere", self.shape == "region"
        distance[spheres] = np.linalg.norm(offset[spheres], axis=1) - halves[spheres, 0, 0]
        if regions.any():
            columns = (self._tree.tiles[f"{self._name}_region_{side}"] for side in ("low", "high"))
            low, high = (column[self._rows][regions] for column in columns)
            distance[regions] = np.maximum(distance[regions], _to_regions(eye, low, high))
        return np.asarray(np.nan_to_num(distance).clip(0))


def _to_regions(eye: Array, low: Array, high: Array) -> Array:
    *angles, height = from_ecef(eye)
    longitude, latitude = np.radians(angles)
    half = longitude_span(low[:, 0], high[:, 0]) / 2
    turn = (longitude - low[:, 0] - half + np.pi) % (2 * np.pi) - np.pi
    nearest = region_point(
        low[:, 0] + half + turn.clip(-half, half),
        np.clip(latitude, low[:, 1], high[:, 1]),
        np.clip(height, low[:, 2], high[:, 2]),
    )
    return np.asarray(np.linalg.norm(nearest - region_point(longitude, latitude, height), axis=1))
