"""Collision voxels as the format describes them, and as the real viewer's walker meets them."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.splats.collision.places import from_viewer, in_viewer
from tests.support.node import run_node


class Voxels(NamedTuple):
    manifest: dict
    solid: np.ndarray
    """By x, y and z."""

    def at(self, points):
        """Return whether these points of the viewer's world are solid."""
        low, size = self.manifest["gridBounds"]["min"], self.manifest["voxelResolution"]
        cells = np.floor((np.reshape(points, (-1, 3)) - low) / size).astype(int)
        is_inside = ((cells >= 0) & (cells < self.solid.shape)).all(axis=1)
        return self.solid[tuple(cells.T * is_inside)] & is_inside


def read_voxels(path):
    manifest = json.loads(path.read_text())
    words = np.fromfile(path.with_suffix(".bin"), "<u4")
    assert len(words) == manifest["nodeCount"] + manifest["leafDataCount"]
    nodes, masks = words[: manifest["nodeCount"]].tolist(), words[manifest["nodeCount"] :]
    bits = np.unpackbits(masks.view("u1"), bitorder="little").reshape(-1, 4, 4, 4)
    sides = np.ptp(list(manifest["gridBounds"].values()), axis=0) / manifest["voxelResolution"]
    np.testing.assert_allclose(sides / 4, np.rint(sides / 4), atol=1e-5)
    solid = np.zeros(np.rint(sides).astype(int), bool)
    cubes, interior, mixed = [(0, 0, 0, 4 << manifest["treeDepth"])], 0, 0
    for node, (x, y, z, side) in zip(nodes, cubes, strict=True):
        if node >> 24 and node != 0xFF000000:
            assert node & 0xFFFFFF == len(cubes)
            half, interior = side // 2, interior + 1
            octants = (at for at in range(8) if node >> 24 + at & 1)
            cubes += [
                (x + at % 2 * half, y + at // 2 % 2 * half, z + at // 4 * half, half)
                for at in octants
            ]
            continue
        cube = solid[x : x + side, y : y + side, z : z + side]
        assert cube.shape == (side,) * 3
        cube[:] = True if node >> 24 else bits[node].T
        mixed += not node >> 24
    assert (interior, mixed) == (manifest["numInteriorNodes"], manifest["numMixedLeaves"])
    assert mixed == len(bits)
    return Voxels(manifest, solid)


def walked(path, walks):
    """Return the path of the feet on each named walk, with z up. None may lose its floor.

    A walk is where the feet start, points [x, y] to head for in turn, and any options.
    """
    listed = [
        {
            "eye": in_viewer(np.add(feet, (0, 0, 1.5))).tolist(),
            "towards": [[x, -y] for x, y in points],
            "seconds": 3,
            **dict(*options),
        }
        for feet, points, *options in walks.values()
    ]
    (file := path.with_name("walks.json")).write_text(json.dumps(listed))
    script = Path(__file__).with_name("walker.mjs")
    found = dict(
        zip(walks, run_node(script, "@playcanvas/supersplat-viewer", path, file), strict=True)
    )
    assert not [name for name, walk in found.items() if walk["floorless"]]
    return {name: from_viewer(walk["path"]) - (0, 0, 1.5) for name, walk in found.items()}
