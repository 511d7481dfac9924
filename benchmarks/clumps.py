"""`--keep-connected` on real scans: clumps planted in their air, and its time against a conversion.

A clump is 1,000 splats: a ball of splats drawn from those near it, a Gaussian puff of the same, or
a piece of real surface, moved. It is put over a finely scanned place, which is where people stood.
Its centres all lie at least the clearance from those of the scan and of the other clumps.
"""

from pathlib import Path

import numpy as np
from harness import SPLATFLOW, parser, report, side_by_side, work_folder
from scipy.spatial import KDTree

import splatflow as sf

SPLATS = 1000
KINDS = ("ball", "puff", "surface")
# In clearances: a clump's radius, and its height over the splat that it is planted above.
RADII, HEIGHTS = (0.1, 0.8), (1, 5)
NEARBY = 5000


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scenes", nargs="+", type=Path, help="scans with z up")
    arguments.add_argument("--level", type=int, help="of a streamed SOG")
    arguments.add_argument("--clearance", type=float, default=0.5, help="in the scans' unit")
    arguments.add_argument("--clumps", type=int, default=60)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--repeats", type=int, default=3, help="of the timing; 0 skips it")
    settings = arguments.parse_args()
    options = {} if settings.level is None else {"level": settings.level}
    with work_folder(settings.work) as folder:
        for path in settings.scenes:
            scene = sf.open_cloud(path, **options).compute()
            random = np.random.default_rng(settings.seed)
            cloud = planted(scene, settings.clumps, settings.clearance, random)
            score(path.name, cloud, scene.sizes["splat"])
            moved = sf.transform(cloud, scale=37, rotate=random.uniform(0, 360, 3))
            score(f"{path.name}, turned and scaled", moved, scene.sizes["splat"])
            if settings.repeats:
                sf.write_cloud(cloud, folder / "planted.ply", overwrite=True)
                time_commands(path.name, folder, settings.repeats)


def planted(scene, clumps, clearance, random):
    """Return the scene, followed by so many clumps of each kind in turn."""
    position = scene.position.values
    tree, size = KDTree(position, balanced_tree=False), scene.log_scale.values.max(axis=1)
    fine = np.flatnonzero(size <= np.median(size))
    rows, places, trees = [], [], [tree]
    for _ in range(5000 * clumps):
        radius = clearance * np.exp(random.uniform(*np.log(RADII)))
        foot = position[random.choice(fine)]
        centre = foot + np.array([0, 0, radius + clearance * random.uniform(*HEIGHTS)])
        if not all(is_clear(at, centre, clearance + radius / 2) for at in trees):
            continue
        if not is_in_view(tree, foot, centre, clearance):
            continue
        own, offsets = clump(KINDS[len(rows) % len(KINDS)], tree, foot, radius, random)
        place = centre + offsets
        if all(is_clear(at, place[::step], clearance) for step in (50, 1) for at in trees):
            rows.append(own)
            places.append(place)
            trees[1:] = [KDTree(np.concatenate(places))]
        if len(rows) == clumps:
            cloud = scene.isel(splat=np.concatenate([np.arange(len(position)), *rows]))
            cloud.position.values[len(position) :] = np.concatenate(places)
            return cloud
    raise SystemExit(f"There is room for only {len(rows)} clumps. Ask for less clearance.")


def is_clear(tree, places, clearance):
    return np.min(tree.query(places, distance_upper_bound=clearance)[0]) == np.inf


def is_in_view(tree, foot, centre, clearance):
    """Whether the way up is free, and the scan goes on above: no clump is put over the roof."""
    way = np.linspace(foot + np.array([0, 0, clearance / 2]), centre, 20)
    if not is_clear(tree, way, clearance / 5):
        return False
    above = centre + np.array([0, 0, 4 * clearance])
    return tree.query(above, 30, distance_upper_bound=4 * clearance)[0][-1] < np.inf


def clump(kind, tree, foot, radius, random):
    """Return the rows that a clump copies, and their offsets from its centre."""
    if kind == "surface":
        rows = tree.query(foot, SPLATS)[1]
        return rows, tree.data[rows] - tree.data[rows].mean(axis=0)
    offsets = random.normal(size=(SPLATS, 3))
    if kind == "ball":
        offsets /= np.linalg.norm(offsets, axis=1, keepdims=True)
        offsets *= random.uniform(size=(SPLATS, 1)) ** (1 / 3)
    rows = random.choice(tree.query(foot, min(NEARBY, tree.n))[1], SPLATS)
    return rows, offsets * radius / (2 if kind == "puff" else 1)


def score(name, cloud, count):
    keep = sf.keep_connected(cloud).keep.values
    gone = 100 * (1 - keep[count:].reshape(-1, SPLATS).mean(axis=1))
    kinds = (f"{kind} {gone[at :: len(KINDS)].mean():.1f}" for at, kind in enumerate(KINDS))
    detail = f"{', '.join(kinds)}; {(gone < 50).sum()} of {len(gone)} clumps stay"
    report(f"{name}: % of planted splats dropped", gone.mean(), at_least=95, detail=detail)
    report(f"{name}: % of the scene kept", 100 * keep[:count].mean(), at_least=99)


def time_commands(name, folder, repeats):
    files = folder / "planted.ply", folder / "out.compressed.ply"
    convert = [*SPLATFLOW, "convert", *files, "--overwrite", "--memory", "512MB"]
    commands = {"plain": convert, "connected": [*convert, "--keep-connected"]}
    side_by_side(commands, 1)  # Compiles.
    plain, cost = side_by_side(commands, repeats).values()
    report(
        f"{name}: time that it adds, in plain conversions",
        cost.seconds / plain.seconds - 1,
        at_most=2,
        detail=f"{cost.seconds:.2f} s against {plain.seconds:.2f} s; of processor time, "
        f"{cost.cpu_seconds:.2f} s against {plain.cpu_seconds:.2f} s; {cost.stages}",
    )
    report(f"{name}: peak MB", cost.peak_mb, at_most=512)


if __name__ == "__main__":
    main()
