"""`splatflow lod-stats` against a loop of trimesh and numpy, and its peak memory."""

import json
import math
import struct
import sys

import numpy as np
from harness import (
    SPLATFLOW,
    floor,
    measure,
    other_version,
    parser,
    report,
    side_by_side,
    work_folder,
)

CELLS = 68
WORLD = 64_000.0

TRIMESH_LOOP = """
import json, pathlib, sys
import numpy as np, trimesh
root = pathlib.Path(sys.argv[1])
waiting, triangles, longest = [json.loads(root.read_text())["root"]], 0, 0.0
while waiting:
    tile = waiting.pop()
    waiting += tile.get("children", [])
    for mesh in trimesh.load(root.parent / tile["content"]["uri"], process=False).geometry.values():
        corners = np.asarray(mesh.vertices)[np.asarray(mesh.faces)]
        edges = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2)
        triangles, longest = triangles + len(edges), longest + edges.max(axis=1).sum()
pathlib.Path(sys.argv[2]).write_text(json.dumps([triangles, longest]))
"""


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--levels", type=int, default=7, help="7 gives 5,461 tiles")
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--baseline", help="a checkout of another version, to time beside this")
    options = arguments.parse_args()
    tiles = (4**options.levels - 1) // 3
    with work_folder(options.work) as work:
        whole, tenth = (pyramid(work / "pyramid", count) for count in (tiles, tiles // 10 + 1))

        def audit(tileset, *flags):
            return [*SPLATFLOW, "lod-stats", tileset, work / "audit", "--overwrite", *flags]

        measure(audit(tenth))  # Compiles the kernel, if no earlier run has.
        loop = [sys.executable, "-c", TRIMESH_LOOP, whole, work / "loop.json"]
        least = floor(work / "floor", work / "audit", whole, whole.with_name("tiles"))
        commands = {"trimesh": loop, "ours": audit(whole), "floor": least}
        if options.baseline:
            other = [*other_version(options.baseline), "lod-stats", whole]
            commands["baseline"] = [*other, work / "baseline", "--overwrite"]
            measure(commands["baseline"])
        costs = side_by_side(commands, options.repeats)
        triangles, longest = json.loads((work / "loop.json").read_text())
        ours = totals(json.loads((work / "audit/stats.json").read_text()))
        if ours[0] != triangles or not math.isclose(ours[1], longest, rel_tol=1e-9):
            sys.exit(f"The two disagree: {ours} against {triangles, longest}")

        print(f"{triangles:,} triangles in {tiles:,} tiles")
        for name, cost in costs.items():
            times = f"{cost.seconds:.2f} s, {cost.cpu_seconds:.2f} s of processor time"
            print(f"{name}: {times} {cost.stages}")
        ratio = costs["trimesh"].seconds / costs["ours"].seconds
        report("Times as fast as the trimesh loop", ratio, at_least=9)
        if options.baseline:
            ratio = costs["ours"].seconds / costs["baseline"].seconds
            report("Times as long as the baseline", ratio, at_most=1.15)
        for name, tileset in (("the pyramid", whole), ("a tenth of it", tenth)):
            peak = measure(audit(tileset, "--memory", "512MB")).peak_mb
            report(f"Peak MB with --memory 512MB, on {name}", peak, at_most=512)


def totals(node):
    """Return the triangles of a `stats.json`, and the sum of their longest edges."""
    geometry, *finer = node["children"]
    count, longest = totals(finer[0]) if finer else (0, 0.0)
    own = geometry["triangleCount"]
    return count + own, longest + own * geometry["triangleMaxEdge"]["mean"]


def pyramid(folder, count):
    """Return a tileset of the first `count` tiles of a quadtree of hills, level by level."""

    def tile(index, level, column, row):
        side = WORLD / 2**level
        x, y, name = column * side, row * side, f"tiles/{level}/{column}_{row}.glb"
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(hills(x, y, side))
        children = [
            tile(4 * index + 1 + child, level + 1, 2 * column + child % 2, 2 * row + child // 2)
            for child in range(4)
            if 4 * index + 1 + child < count
        ]
        box = [x + side / 2, y + side / 2, 0, side / 2, 0, 0, 0, side / 2, 0, 0, 0, 400]
        return {
            "boundingVolume": {"box": box},
            "geometricError": side / CELLS if children else 0,
            "refine": "REPLACE",
            "content": {"uri": name},
        } | ({"children": children} if children else {})

    tileset = {"asset": {"version": "1.1"}, "geometricError": WORLD, "root": tile(0, 0, 0, 0)}
    path = folder / f"tileset{count}.json"
    path.write_text(json.dumps(tileset))
    return path


def hills(west, south, side):
    """Return a GLB of a grid with normals, y up, placed by its node."""
    x, y = np.meshgrid(*[np.linspace(0, side, CELLS + 1)] * 2)
    height = 400 * np.sin((x + west) / 900) * np.cos((y + south) / 1300)
    positions = np.stack([x, height, -y], axis=-1).reshape(-1, 3).astype("<f4")
    north, east = np.gradient(height, side / CELLS)
    normals = np.stack([-east, np.ones_like(x), north], axis=-1).reshape(-1, 3)
    normals = (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype("<f4")
    first = np.arange(len(positions)).reshape(x.shape)[:-1, :-1].reshape(-1, 1)
    indices = (first + np.array([0, 1, CELLS + 2, 0, CELLS + 2, CELLS + 1])).astype("<u2")
    arrays = (positions, normals, indices)
    body = b"".join(array.tobytes() for array in arrays)
    vectors = {"componentType": 5126, "count": len(positions), "type": "VEC3"}
    bounds = {"min": positions.min(axis=0).tolist(), "max": positions.max(axis=0).tolist()}
    gltf = {
        "asset": {"version": "2.0"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": [west, 0, -south]}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0, "NORMAL": 1}, "indices": 2}]}],
        "accessors": [
            {"bufferView": 0, **vectors, **bounds},
            {"bufferView": 1, **vectors},
            {"bufferView": 2, "componentType": 5123, "count": indices.size, "type": "SCALAR"},
        ],
        "bufferViews": [
            {"buffer": 0, "byteOffset": index * positions.nbytes, "byteLength": array.nbytes}
            for index, array in enumerate(arrays)
        ],
        "buffers": [{"byteLength": len(body)}],
    }
    text = json.dumps(gltf).encode()
    text += b" " * (-len(text) % 4)
    header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(body), len(text), b"JSON")
    return header + text + struct.pack("<I4s", len(body), b"BIN\0") + body


if __name__ == "__main__":
    main()
