"""Control points against pyproj, and LAZ and CSV in and out. It needs `pdal` on the PATH."""

import json
import subprocess
import sys

import harness
import numpy as np
import pyproj
from harness import SPLATFLOW, measure, report

sys.path.insert(0, str(harness.ROOT))

import splatflow as sf
from tests.splats.control.surveys import HILLS, in_scan, on_map, save, scan_of, world

MAPS = {
    "EPSG:32632": (11.99, 60.4),
    "EPSG:2263+6360": (-73.9, 40.7),
    "EPSG:31468": (11.57, 48.14),
    "EPSG:3857": (11.57, 48.14),
}
CRS, ORIGIN = "EPSG:32632+5773", "691000,5335000,520"


def control(folder, _):
    site = np.random.default_rng(0).uniform(-1, 1, (200_000, 3)) * [2500, 2500, 100]
    for crs, place in MAPS.items():
        file = save(folder / "gcp.csv", in_scan(2500 * HILLS), on_map(2500 * HILLS, crs, place))
        placed = world(sf.georeference(scan_of(site), file, crs=crs))
        metres = pyproj.CRS(crs).axis_info[0].unit_conversion_factor
        worst = np.linalg.norm(placed - on_map(site, crs, place), axis=1).max() * metres
        report(f"Worst splat of a site 5 km wide in {crs}, mm", 1000 * worst, at_most=1)


def converted(what, source, target, *flags):
    cost = measure(
        [*SPLATFLOW, "convert", source, target, "--overwrite", "--memory", "512MB", *flags]
    )
    detail = f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s: {cost.stages}"
    report(f"{what}, peak MB", cost.peak_mb, at_most=512, detail=detail)


def laz(folder, arguments):
    source, target = arguments.city or harness.city(folder, 20_000_000), folder / "city.laz"
    converted("The city to LAZ", source, target, "--crs", CRS, "--origin", ORIGIN)
    cloud = sf.open_cloud(source, origin=tuple(map(float, ORIGIN.split(","))))
    # The city has no huge splat.
    kept = cloud.position.where(cloud.opacity_logit >= -np.log(9))
    ends = kept.min("splat").values, kept.max("splat").values
    count, bounds = int(kept[:, 0].count()), np.array(ends, float) + cloud.origin.values
    asked = ["pdal", "info", "--stats", "--dimensions", "X,Y,Z", "--metadata", target]
    found = json.loads(subprocess.check_output(asked))
    axes, header = found["stats"]["statistic"], found["metadata"]
    read = [[axis[end] for axis in axes] for end in ("minimum", "maximum")]
    stated = [[header[end + axis] for axis in "xyz"] for end in ("min", "max")]
    report("Bytes a point", target.stat().st_size / count, detail=f"{count:,} points")
    report("PDAL's count, less the kept splats", abs(axes[0]["count"] - count), at_most=0)
    report("PDAL's bounds, off by mm", 1000 * abs([read, stated] - bounds).max(), at_most=1)
    is_same = pyproj.CRS(header["comp_spatialreference"]) == pyproj.CRS(CRS)
    report("PDAL's CRS is the same", int(is_same), at_least=1)


def lidar(folder, arguments):
    small, source = arguments.small or harness.city(folder, 2_000_000), folder / "small.laz"
    measure([*SPLATFLOW, "convert", small, source, "--overwrite", "--all-splats"])
    converted("A LAZ to a compressed PLY", source, folder / "lidar.compressed.ply")


def table(folder, _):
    source, ours, peers = harness.city(folder, 200_000), folder / "ours.csv", folder / "peers.csv"
    for what, start, ends in (
        ("PLY to CSV", source, (ours, peers)),
        ("CSV to PLY", ours, (folder / "ours.ply", folder / "peers.ply")),
    ):
        own = measure([*SPLATFLOW, "convert", start, ends[0], "--overwrite"])
        peer = measure([*harness.PEER, start, ends[1]])
        detail = f"{own.cpu_seconds:.1f} CPU s, {own.peak_mb:.0f} MB; {peer.peak_mb:.0f} MB"
        report(
            f"{what}: the peer's CPU time over ours",
            peer.cpu_seconds / own.cpu_seconds,
            detail=detail,
        )


def main():
    parts = {part.__name__: part for part in (control, laz, lidar, table)}
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--city", help="the scan to write as LAZ (default: a city of 20M)")
    parser.add_argument("--small", help="the scan to open as points (default: one of 2M)")
    arguments = parser.parse_args()
    with harness.work_folder(arguments.work) as folder:
        for name in arguments.only:
            parts[name](folder, arguments)


if __name__ == "__main__":
    main()
