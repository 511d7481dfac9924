"""`--align-to` on real scans: parts in random poses, pairs to refuse, and its time and memory.

A trial cuts one part from a scene's fine level and one from its coarse level, by two parallel
upright planes of a random heading. The parts share 30% to 50% of each, and either is the one that
moves. Its error is the farthest that any of its splats in the scene's subject lands from its true
place. The scene's width is the longest side of that subject, as `info` gives it.
"""

import time
from itertools import combinations
from pathlib import Path

import numpy as np
from harness import SPLATFLOW, parser, report, side_by_side, work_folder
from scipy.spatial.transform import Rotation

import splatflow as sf

TOLERANCE = 0.001
TIMED = 10_000_000


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--scene",
        nargs=2,
        action="append",
        type=Path,
        required=True,
        metavar=("FINE", "COARSE"),
        help="two levels of a scan with z up, such as levels 0 and 2 converted to PLY",
    )
    arguments.add_argument("--only", nargs="+", default=["poses", "refusals", "cost"])
    arguments.add_argument("--trials", type=int, default=10)
    arguments.add_argument("--seed", type=int, default=0, help="of the first trial")
    arguments.add_argument("--grey", action="store_true", help="take the reference's colour away")
    arguments.add_argument("--repeats", type=int, default=3, help="of the timing")
    settings = arguments.parse_args()
    scenes = [Scene(*paths) for paths in settings.scene]
    if "poses" in settings.only:
        for scene in scenes:
            poses(scene, range(settings.seed, settings.seed + settings.trials), settings.grey)
    if "refusals" in settings.only:
        refusals(scenes, np.random.default_rng(settings.seed))
    if "cost" in settings.only:
        with work_folder(settings.work) as folder:
            cost(scenes[0], folder, settings.repeats)


class Scene:
    def __init__(self, fine, coarse):
        self.name, self.levels = fine.stem, [sf.open_cloud(fine), sf.open_cloud(coarse)]
        self.file, subject = fine, sf.info(coarse)["scene"]["subject"]
        self.box = np.array([subject["min"], subject["max"]])
        self.width = np.ptp(self.box, axis=0).max()
        self.points = self.levels[1].position.values[::16]

    def parts(self, random, overlap):
        """Return two parts, and some points of the first. With no overlap, a gap lies between."""
        heading = random.uniform(0, 2 * np.pi)
        east, north = np.cos(heading), np.sin(heading)
        along, shared = self.points[:, :2] @ [east, north], overlap / (2 - overlap)
        low, high = np.quantile(along, [0.5 - shared / 2, 0.5 + shared / 2])
        one, other = (self.levels[at] for at in random.permutation(2))
        here, there = (at.position[:, 0] * east + at.position[:, 1] * north for at in (one, other))
        is_inside = ((self.points >= self.box[0]) & (self.points <= self.box[1])).all(axis=1)
        points = self.points[is_inside & (along < high)]
        return one.assign(keep=here < high), other.assign(keep=there > low), points


def any_pose(random):
    pose = np.eye(4)
    pose[:3, :3] = (
        2 ** random.uniform(-1, 1) * Rotation.from_quat(random.normal(size=4)).as_matrix()
    )
    pose[:3, 3] = random.normal(0, 50, 3)
    return pose


def poses(scene, seeds, grey):
    errors = []
    for seed in seeds:
        random, started = np.random.default_rng(seed), time.process_time()
        overlap, pose = random.uniform(0.3, 0.5), any_pose(random)
        part, reference, points = scene.parts(random, overlap)
        if grey:
            reference = reference.assign(sh_dc=0 * reference.sh_dc)
        try:
            found = sf.align_to(sf.apply_matrix(part, pose), reference).encoding["alignment"]
        except sf.SplatflowError as refusal:
            outcome = str(refusal)
        else:
            left = (found.matrix @ pose - np.eye(4))[:3]
            off = np.linalg.norm(points @ left[:, :3].T + left[:, 3], axis=1)
            errors.append(off.max() / scene.width)
            outcome = (
                f"off by at most {off.max():.4f}, RMS {np.sqrt((off**2).mean()):.4f}; it reports "
                f"an uncertainty of {found.uncertainty:.4f} and an overlap of {found.overlap:.0%}"
            )
        seconds = time.process_time() - started
        print(f"  {seed}, sharing {overlap:.0%}, {seconds:.0f} CPU s: {outcome}", flush=True)
    right = sum(error <= TOLERANCE for error in errors)
    detail = f"of {len(seeds)}; {len(seeds) - len(errors)} refused"
    report(f"{scene.name}: within 0.1%", right, at_least=round(0.7 * len(seeds)), detail=detail)
    report(f"{scene.name}: wrong", len(errors) - right, at_most=0)
    figures = {"median": np.median(errors), "worst": max(errors)} if errors else {}
    for what, error in figures.items():
        report(f"{scene.name}: {what} error, % of its width of {scene.width:.0f}", 100 * error)


def refusals(scenes, random):
    pairs = {
        f"{a.name} on {b.name}": (a.levels[1], b.levels[1]) for a, b in combinations(scenes, 2)
    }
    for scene in scenes:
        pairs[f"{scene.name}, parts that lie apart"] = scene.parts(random, -0.04)[:2]
        part, reference, _ = scene.parts(random, 0.5)
        pairs[f"{scene.name}, mirrored"] = sf.apply_matrix(part, np.diag([-1, 1, 1, 1])), reference
    accepted = 0
    for name, (scan, reference) in pairs.items():
        try:
            found = sf.align_to(sf.apply_matrix(scan, any_pose(random)), reference)
            outcome, accepted = found.encoding["alignment"], accepted + 1
        except sf.SplatflowError as refusal:
            outcome = refusal
        print(f"  {name}: {outcome}", flush=True)
    report("Accepted, of pairs that no similarity joins", accepted, at_most=0)


def cost(scene, folder, repeats):
    """Time 10 million splats of the fine level, in a random pose, against all of it."""
    scan, pose = folder / "scan.ply", any_pose(np.random.default_rng(0))
    if not scan.exists():
        sf.write_cloud(sf.apply_matrix(scene.levels[0].isel(splat=slice(TIMED)), pose), scan)
    convert = [*SPLATFLOW, "convert", scan, folder / "out.compressed.ply", "--overwrite"]
    convert += ["--memory", "1GB"]
    commands = {"plain": convert, "aligned": [*convert, "--align-to", scene.file]}
    plain, aligned = side_by_side(commands, repeats).values()
    detail = f"{aligned.seconds:.1f} s against {plain.seconds:.1f} s; {aligned.stages}"
    report("Time, in conversions", aligned.seconds / plain.seconds, at_most=10, detail=detail)
    report("CPU time, in conversions", aligned.cpu_seconds / plain.cpu_seconds)
    report("Peak memory, MB", aligned.peak_mb, at_most=1000)


if __name__ == "__main__":
    main()
