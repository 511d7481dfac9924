"""Measure a heap of known volume on real scans, and the false change between their levels.

Usage: python benchmarks/change.py SCAN OTHER_LEVEL --heap X,Y,RADIUS,HEIGHT

z must be up. The heap is a cone of splats, laid on a plane through the ground there. B is the
other level, so the scans share no splat. Nothing is cropped or cleaned.
"""

import json

import numpy as np
import xarray as xr
from harness import SPLATFLOW, measure, parser, report, work_folder

import splatflow as sf

SPLATS_ACROSS = 120


def heap_on(scan, x, y, radius, height):
    near = sf.apply_keep(
        sf.crop(scan, box=((x - radius, y - radius, -np.inf), (x + radius, y + radius, np.inf)))
    )
    points = near.position.values.astype(float) - (x, y, 0)
    points = points[(np.hypot(*points.T[:2]) < radius) & (sf.opacity(near).values > 0.5)]
    plane = np.array([0, 0, np.quantile(points[:, 2], 0.05)])
    for reach in height / np.array([4, 8, 16]):
        level = np.c_[points[:, :2], np.ones(len(points))]
        on = abs(level @ plane - points[:, 2]) < reach
        plane = np.linalg.lstsq(level[on], points[on, 2], rcond=None)[0]
    spacing = 2 * radius / SPLATS_ACROSS
    u, v = np.mgrid[-radius:radius:spacing, -radius:radius:spacing].reshape(2, -1)
    u, v = (each[np.hypot(u, v) < radius] for each in (u, v))
    z = np.c_[u, v, np.ones(len(u))] @ plane + height * (1 - np.hypot(u, v) / radius)
    one = np.ones((len(u), 1))
    return xr.Dataset(
        {
            "position": (("splat", "axis"), np.c_[u + x, v + y, z]),
            "log_scale": (("splat", "axis"), one * np.log([0.7 * spacing] * 3)),
            "rotation": (("splat", "quat"), one * [1, 0, 0, 0]),
            "sh_dc": (("splat", "channel"), one * [1, 0, -1]),
            "opacity_logit": ("splat", 3 * one[:, 0]),
        }
    )


def change(a, b, work):
    """Return the figures that the map's tags hold, and the command's cost."""
    import rasterio

    flags = ["--change", work / "change.tif", "--up", "z", "--cameras", work / "cameras.json"]
    flags += ["--size", 64, "--memory", "512MB"]
    cost = measure([*SPLATFLOW, "compare", a, b, *flags, "--overwrite"])
    with rasterio.open(work / "change.tif") as file:
        tags = {name.removeprefix("splatflow_"): text for name, text in file.tags().items()}
    return {name: json.loads(tags[name]) for name in ("added_volume", "removed_volume")}, cost


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scan")
    arguments.add_argument("other")
    arguments.add_argument("--heap", required=True, metavar="X,Y,RADIUS,HEIGHT")
    given = arguments.parse_args()
    x, y, radius, height = map(float, given.heap.split(","))
    volume = np.pi * radius**2 * height / 3
    with work_folder(given.work) as work:
        # One view for the scores, which are not what is measured here.
        camera = {"img_name": "up", "position": [x, y, 0], "rotation": np.eye(3).tolist()}
        lens = dict.fromkeys(("width", "height", "fx", "fy"), 64)
        (work / "cameras.json").write_text(json.dumps([camera | lens]))
        heap = heap_on(sf.open_cloud(given.scan), x, y, radius, height)
        heaped = sf.merge_clouds([sf.open_cloud(given.other), heap])
        sf.write_cloud(heaped, work / "heaped.ply", overwrite=True)
        found, cost = change(given.scan, work / "heaped.ply", work)
        detail = (
            f"{found['added_volume']:.4g} for {volume:.4g}; {found['removed_volume']:.3g} removed"
        )
        error = 100 * abs(found["added_volume"] / volume - 1)
        report("error of the heap's volume, %", error, at_most=5, detail=detail)
        report(
            "peak memory, MB",
            cost.peak_mb,
            at_most=512,
            detail=f"{cost.cpu_seconds:.1f} CPU s; {cost.stages}",
        )
        found, _ = change(given.scan, given.other, work)
        report(
            "change between levels, % of the heap", 100 * sum(found.values()) / volume, at_most=1
        )


if __name__ == "__main__":
    main()
