"""The scene survey on two real places, a flat and a garden: views, straightening and its cost."""

import sys
from pathlib import Path

import numpy as np
from harness import (
    REFERENCE,
    ROOT,
    SPLATFLOW,
    as_ply,
    measure,
    other_version,
    parser,
    report,
    side_by_side,
    work_folder,
)
from scipy.spatial.transform import Rotation

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.support import engine

# West, south, east and north in the flat's plan.
FURNITURE = {
    "main bed": (-8.3, -1.7, -5.9, 0.6),
    "sofa": (1.0, -5.2, 2.9, -2.1),
    "dining table": (4.0, -6.4, 6.5, -2.9),
    "bath": (-11.45, -4.0, -10.45, -2.3),
    "second bed": (-12.7, -11.4, -10.3, -9.1),
    "desk": (-7.8, -13.1, -6.4, -11.2),
    "third bed": (-5.6, -13.5, -3.7, -11.4),
    "breakfast table": (-1.0, -14.4, 1.3, -11.5),
    "kitchen island": (-2.3, -19.1, -1.0, -16.6),
    "balcony chair": (0.4, -0.4, 1.15, 0.5),
}
# The engine's eyes and targets, which are none of the survey's.
INSIDE = [
    ((-5, -2, 0.8), (-8, 0, 0)),
    ((3.5, -1, 0.9), (-1, -4.5, 0)),
    ((1.5, -9.5, 1), (0, -14, 0.2)),
]


def floor_plane(cloud):
    """Return a, b, c of z = ax + by + c through the flat's floor, by trimmed least squares."""
    x, y, z = cloud.position.values.astype(float).T
    terms, plane = np.column_stack([x, y, np.ones_like(x)]), np.array([0, 0, -0.6])
    is_indoors = (x > -13) & (x < 8) & (y > -23) & (y < 0)
    for band in (0.25, 0.15, 0.1, 0.05, 0.05, 0.03, 0.03):
        near = is_indoors & (abs(z - terms @ plane) < band)
        plane = np.linalg.lstsq(terms[near], z[near])[0]
    return plane


def furniture(folder, arguments):
    flat = sf.open_cloud(as_ply(folder, arguments.flat, arguments.level))
    plane, scores = floor_plane(flat), []
    for name, (west, south, east, north) in FURNITURE.items():
        floor = plane @ ((west + east) / 2, (south + north) / 2, 1)
        box = (west, south, floor + 0.1), (east, north, floor + 1.2)
        scores.append(float(sf.compare(flat, sf.crop(flat, box=box, outside=True)).psnr))
        print(f"  without the {name}: {scores[-1]:.1f} dB", flush=True)
    report("Pieces whose loss scores under 45 dB", sum(at < 45 for at in scores), at_least=9)


def ranking(folder, arguments):
    def upright(cloud):
        """The engine takes -y for up."""
        turned = sf.transform(cloud, rotate=(90, 0, 0))
        sf.write_cloud(turned, path := folder / "upright.ply", overwrite=True)
        views = ([(x, -z, y) for x, y, z in view] for view in INSIDE)
        return np.array([engine.draw(path, *view) for view in views])

    flat = sf.open_cloud(as_ply(folder, arguments.flat, arguments.level))
    # Its values came through a SOG's tables, which a second SOG would repeat exactly.
    flat = sf.transform(flat, scale=1.003, rotate=(0, 0, 1))
    originals, own, theirs = upright(flat), {}, {}
    for label in ("sog", "spz", 0.5, 0.25, 0.1):
        if isinstance(label, str):
            sf.write_cloud(flat, other := folder / f"other.{label}", overwrite=True)
            changed = sf.open_cloud(other)
        else:
            changed = sf.decimate(flat, fraction=label)
        own[label] = float(sf.compare(flat, changed).psnr)
        theirs[label] = engine.psnr(upright(changed), originals)
        print(f"  {label}: {own[label]:.2f} dB; the engine's {theirs[label]:.2f} dB", flush=True)
    swapped = sum(own[a] > own[b] and theirs[a] < theirs[b] for a in own for b in own)
    report("Pairs that the engine ranks the other way", swapped, at_most=0)


def straightening(folder, arguments):
    random = np.random.default_rng(0)
    for name, most in (("flat", 1), ("garden", 3)):
        cloud = sf.open_cloud(as_ply(folder, getattr(arguments, name), arguments.level))
        up = np.array([*-floor_plane(cloud)[:2], 1] if name == "flat" else [0, 0, 1.0])
        before, errors = cloud.position[:1000].values.astype(float), []
        for pose in Rotation.random(20, rng=random):
            angles, scale = pose.as_euler("xyz", degrees=True), 10 ** random.uniform(-2, 2)
            level = sf.straighten(sf.transform(cloud, rotate=angles, scale=scale))
            turn = Rotation.align_vectors(level.position[:1000].values / scale, before)[0]
            errors.append(np.degrees(np.arccos(-turn.apply(up)[1] / np.linalg.norm(up))))
        detail = f"median {np.median(errors):.2f}"
        report(f"The {name}, straightened: degrees off", max(errors), at_most=most, detail=detail)


def cost(folder, arguments):
    flat, limits = as_ply(folder, arguments.flat, 0), ["--memory", "512MB"]
    converting = [*SPLATFLOW, "convert", flat, folder / "flat.compressed.ply", "--overwrite"]
    commands = {"conversion": [*converting, *limits], "info": [*SPLATFLOW, "info", flat, *limits]}
    for command in commands.values():
        measure(command)
    costs = side_by_side(commands, 5)
    detail = ", ".join(f"{name} {each.seconds:.2f} s" for name, each in costs.items())
    ratio = costs["info"].seconds / costs["conversion"].seconds
    report("The flat's survey, over its conversion", ratio, at_most=1, detail=detail)
    report("  its peak, MB", costs["info"].peak_mb, at_most=512)
    if not arguments.baseline:
        return
    plant = REFERENCE / "data" / "splats" / "plant.splat"
    for job in (["preview", plant, folder / "plant.png", "--overwrite"], ["info", plant]):
        commands = {"now": [*SPLATFLOW, *job], "before": [*other_version(arguments.baseline), *job]}
        for command in commands.values():
            measure(command)
        now, before = (each.seconds for each in side_by_side(commands, 11).values())
        detail = f"{now:.2f} s and {before:.2f} s"
        report(f"The plant's {job[0]}, over the baseline's", now / before, at_most=1, detail=detail)


def main():
    parts = {part.__name__: part for part in (furniture, ranking, straightening, cost)}
    options = parser(__doc__)
    options.add_argument("flat", type=Path, help="the folder of its streamed SOG")
    options.add_argument("garden", type=Path)
    options.add_argument("--level", type=int, default=2, help="for all but the cost")
    options.add_argument("--baseline", help="a checkout of a version without the survey")
    options.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    arguments = options.parse_args()
    with work_folder(arguments.work) as folder:
        for name in arguments.only:
            parts[name](folder, arguments)


if __name__ == "__main__":
    main()
