"""Collision data of a real flat and a garden: the viewer's walker in it, its cost and its mesh."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import trimesh
from harness import (
    NODE_MODULES,
    REFERENCE,
    ROOT,
    SPLATFLOW,
    measure,
    parser,
    report,
    side_by_side,
    work_folder,
)
from scipy.spatial import KDTree
from shapely import Polygon, contains_xy

sys.path.insert(0, str(ROOT))
from tests.splats.collision.reading import read_voxels, walked

BUDGET = "--memory", "1GB", "--overwrite"
# In the flat's plan, with z up. Its outer walls and the balcony's rail are read off an orthophoto.
OUTLINE = Polygon(
    [
        *[(-7.8, 2.4), (-3.3, 1.5), (-3.2, 2.7), (8.8, 0), (7.5, -8.1), (3.0, -7.4), (1.5, -15.4)],
        *[(0.6, -15.3), (-1.0, -23.3), (-4.0, -22.7), (-2.6, -14.7), (-13.6, -12.2), (-11.5, -1.9)],
        (-8.8, -2.2),
    ]
)
FLOOR = -0.6
ROOMS = {"bedroom": (-5, -2), "living room": (3.3, -1.5), "breakfast room": (0.5, -10.3)}
HEADINGS = 0, 90, 180, 270
# Where a walk starts, and then the points that it heads for.
DOORS = {
    "main bedroom": [(-5, -2), (-5.3, -5), (-6.3, -6.3)],
    # It steps around a knee-high flake of the scan, at (-7.5, -3.3).
    "bathroom": [(-6, -2.2), (-7.2, -2.4), (-7.15, -3.6), (-8, -4), (-9.5, -3.6)],
    "second bedroom": [(-6.8, -6.6), (-8.6, -6.3), (-9.4, -8), (-9.8, -11)],
    "study": [(-6.8, -7), (-7.5, -8.8), (-7.8, -10.5)],
    "third bedroom": [(-3, -8.6), (-3, -10.5), (-3.2, -12.5)],
    "kitchen": [(-1.6, -13), (-1.3, -14.8), (-1.3, -16)],
}
FURNITURE = {
    "main bed": [(-5, -2), (-7.3, -0.4)],
    "sofa, from the front": [(0.6, -3.6), (2, -4)],
    "sofa, from behind": [(3.2, -4), (1.8, -3.8)],
    "coffee table": [(0.7, -3.9), (-0.4, -3.4)],
    "dining table": [(3.3, -5), (5.3, -4.8)],
    "second bed": [(-9.8, -11), (-11.6, -10.3)],
    "third bed": [(-3.2, -13), (-4.8, -12.5)],
    "kitchen island": [(-1.3, -15.8), (-1.6, -17.8)],
}


def straight_walk(voxels, x, y, heading):
    """Return the seconds with no floor, and the path in the plan. The tool's axes have -y up."""
    tool, eye = REFERENCE / "tools" / "walk.mjs", f"{-x},{-FLOOR - 1.6},{-y}"
    command = ["node", tool, "-", voxels, eye, str(heading), "8"]
    found = json.loads(subprocess.check_output(command, cwd=NODE_MODULES.parent))
    return found["unsupported"], -np.array(found["path"])[:, [1, 3, 2]]


def walks(voxels):
    found = [straight_walk(voxels, *at, heading) for at in ROOMS.values() for heading in HEADINGS]
    points = np.vstack([path for _, path in found])
    far = sum(np.linalg.norm(np.diff(path, axis=0), axis=1).sum() for _, path in found)
    detail = f"in {len(found)} walks of {far:.0f} m in all"
    report("Seconds with no floor", sum(lost for lost, _ in found), at_most=0, detail=detail)
    report("Points outside the flat", (~contains_xy(OUTLINE, points[:, :2])).sum(), at_most=0)
    report("Metres of the eye from 1.5 over the floor", abs(points[:, 2] - FLOOR - 1.5).max())

    routes = DOORS | FURNITURE
    paths = walked(voxels, {name: ((*at[0], FLOOR + 0.2), at[1:]) for name, at in routes.items()})
    short = {name: math.dist(path[-1, :2], routes[name][-1]) for name, path in paths.items()}
    shut = [name for name in DOORS if short[name] > 0.3]
    report("Doors passed", len(DOORS) - len(shut), at_least=len(DOORS), detail=", ".join(shut))
    passed = [name for name in FURNITURE if short[name] < 0.5 or np.ptp(paths[name][:, 2]) > 0.2]
    stopped = len(FURNITURE) - len(passed)
    report("Stopped by furniture", stopped, at_least=len(FURNITURE), detail=", ".join(passed))


def mesh(path, voxels):
    found, (manifest, solid) = trimesh.load_mesh(path), read_voxels(voxels)
    faces = np.vstack([np.argwhere(np.diff(solid, axis=k)) + np.eye(3)[k] / 2 for k in range(3)])
    faces = (faces + 0.5) * manifest["voxelResolution"] + manifest["gridBounds"]["min"]
    detail = f"for {2 * len(faces):,} of the voxels, in {path.stat().st_size / 1e6:.2f} MB"
    report("Triangles", len(found.faces), detail=detail)
    report("The mesh is watertight, and faces the air", found.is_volume, at_least=1)
    inner = trimesh.Trimesh(found.vertices, found.faces[12:]).sample(50_000, seed=0)
    errors = KDTree(faces, balanced_tree=False).query(inner)[0]
    report("Metres from the mesh to the middle of a voxel's face, p99", np.quantile(errors, 0.99))


def costs(flat, folder, repeats):
    names = "flat.compressed.ply", "flat.voxel.json", "flat.collision.glb"
    commands = {name: [*SPLATFLOW, "convert", flat, folder / name, *BUDGET] for name in names}
    (_, conversion), *others = side_by_side(commands, repeats).items()
    for name, cost in others:
        detail = f"{cost.seconds:.1f} s against {conversion.seconds:.1f} s ({cost.stages})"
        report(
            f"{name}, in conversions", cost.seconds / conversion.seconds, at_most=3, detail=detail
        )
        report(f"{name}, in CPU time", cost.cpu_seconds / conversion.cpu_seconds, at_most=3)
        report(f"{name}, peak MB", cost.peak_mb, at_most=1000)


def site(garden, folder):
    cost = measure([*SPLATFLOW, "convert", garden, voxels := folder / "site.voxel.json", *BUDGET])
    manifest = json.loads(voxels.read_text())
    detail = f"{cost.cpu_seconds:.1f} CPU s, {cost.peak_mb:.0f} MB"
    report("The garden's nodes", manifest["nodeCount"], detail=detail)
    x, up, south = manifest["start"]["position"]
    routes = {
        angle: ((x, -south, up - 1.5), [(999 * math.cos(angle), 999 * math.sin(angle))], options)
        for turn, angle in enumerate(np.radians([0, 90, 180, 270, 85, 275]))
        for options in [{"seconds": 30, "jumping": turn > 3}]
    }
    ends = [path[-1] - path[0] for path in walked(voxels, routes).values()]
    report(
        "Metres to the end of its longest walk, with a floor", np.linalg.norm(ends, axis=1).max()
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("flat", type=Path, help="the whole flat, as a PLY")
    arguments.add_argument("garden", type=Path, nargs="?", help="the garden, as a PLY")
    arguments.add_argument("--only", nargs="+", choices=["costs", "walks", "mesh"])
    arguments.add_argument("--repeats", type=int, default=3)
    given = arguments.parse_args()
    parts = given.only or ["costs", "walks", "mesh"]
    with work_folder(given.work) as folder:
        voxels, glb = folder / "flat.voxel.json", folder / "flat.collision.glb"
        for path in (voxels, glb):  # This also compiles the kernels.
            if not path.exists():
                measure([*SPLATFLOW, "convert", given.flat, path, *BUDGET])
        if "costs" in parts:
            costs(given.flat, folder, given.repeats)
        if "walks" in parts:
            walks(voxels)
        if "mesh" in parts:
            mesh(glb, voxels)
        if given.garden:
            site(given.garden, folder)


if __name__ == "__main__":
    main()
