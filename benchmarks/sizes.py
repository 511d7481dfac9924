"""The bytes of SOG for a score: the default file, `--min-psnr`, and the plot in the manual.

Scores are `compare`'s. With --views, the PlayCanvas engine also draws each file from other places.
Files and scores in --work are used again.
"""

import json
import sys
from pathlib import Path

import numpy as np
from harness import (
    PEER,
    ROOT,
    SPLATFLOW,
    measure,
    other_version,
    parser,
    report,
    side_by_side,
    work_folder,
)
from scenes import INSIDE

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.support import engine

NEAR_DB, MOST_TRIES = 0.2, 5


class Scan:
    def __init__(self, source, folder, given):
        self.source, self.given, self.name = source, given, source.stem
        self.is_place = source in given.places
        (folder / self.name).mkdir(exist_ok=True)
        self.folder = folder / self.name

    def made(self, name, command):
        """Return the file that `command(path)` writes."""
        if not (path := self.folder / name).exists():
            cost = measure(command(path))
            print(f"  {name}: {cost.cpu_seconds:.1f} s of processor, {cost.peak_mb:.0f} MB")
        return path

    def converted(self, name, *flags, version=SPLATFLOW):
        return self.made(name, lambda path: [*version, "convert", self.source, path, *flags])

    def score(self, path):
        if not (note := path.with_suffix(".json")).exists():
            note.write_text(json.dumps(float(sf.compare(self.source, path).psnr)))
        return json.loads(note.read_text())

    def engine_score(self, path):
        position = sf.open_cloud(self.source).position.values
        views = (INSIDE if self.is_place else engine.views(position))[: self.given.views]

        def pictures(file):
            if not (kept := self.folder / f"{file.stem}-{len(views)}.npy").exists():
                np.save(kept, [engine.draw(file, *view) for view in views])
            return np.load(kept)

        if engine.covered(reference := pictures(self.source)) < 0.05:
            sys.exit(f"The engine drew almost nothing of {self.source}.")
        return engine.psnr(pictures(path), reference)

    def described(self, path):
        seen = f", the engine's {self.engine_score(path):.2f}" if self.given.views else ""
        return f"{path.stat().st_size:,} bytes at {self.score(path):.2f} dB{seen}"


def default(scan):
    ours = scan.converted("default.sog")
    before = scan.converted("before.sog", version=other_version(scan.given.baseline))
    for version in scan.given.peer_versions:
        flags = ["--sog-version", version, scan.source]
        theirs = scan.made(f"peer{version}.sog", lambda path, flags=flags: [*PEER, *flags, path])
        ratio = ours.stat().st_size / theirs.stat().st_size
        report(f"{scan.name}: size over the peer's version {version}", ratio, at_most=0.97)
    gain = scan.score(ours) - scan.score(before)
    detail = f"{scan.described(ours)}; before, {scan.described(before)}"
    report(f"{scan.name}: dB over the baseline's", gain, at_least=0, detail=detail)


def speed(scan):
    versions = {"now": SPLATFLOW, "before": other_version(scan.given.baseline)}
    words = ["convert", scan.source, scan.folder / "timed.sog", "--overwrite"]
    commands = {name: [*version, *words] for name, version in versions.items()}
    side_by_side(commands, 1)
    now, before = side_by_side(commands, 5).values()
    detail = ", ".join(f"{at.seconds:.2f} s ({at.cpu_seconds:.2f})" for at in (now, before))
    report(f"{scan.name}: time over the baseline's", now.seconds / before.seconds, detail=detail)


def baseline_size(scan, psnr, guess):
    """Return the bytes at which the baseline's --max-size scores so, and its nearest file."""
    version = other_version(scan.given.baseline)
    files = [scan.converted("before.sog", version=version), *scan.folder.glob("limit*.sog")]
    guess = min(guess, 0.9 * files[0].stat().st_size)

    def miss(path):
        return abs(scan.score(path) - psnr)

    for _ in range(MOST_TRIES - len([*scan.folder.glob(f"limit{psnr}-*.sog")])):
        if min(map(miss, files)) > NEAR_DB:
            limit = round(interpolated(scan, files, psnr) if files[1:] else guess)
            name = f"limit{psnr}-{limit}.sog"
            files.append(scan.converted(name, "--max-size", limit, version=version))
    return interpolated(scan, files, psnr), min(files, key=miss)


def interpolated(scan, files, psnr):
    """Return the size for a score, from the nearest file on each side, or else the two nearest.

    The root of the error falls about in a straight line as the size grows.
    """
    nearest, *others = sorted(files, key=lambda path: abs(scan.score(path) - psnr))
    is_under = scan.score(nearest) < psnr
    other = next((path for path in others if (scan.score(path) < psnr) != is_under), others[0])
    near, far = (path.stat().st_size for path in (nearest, other))
    error, at_near, at_far = 10 ** (np.array([psnr, scan.score(nearest), scan.score(other)]) / -20)
    return max(near + (far - near) * (error - at_near) / (at_far - at_near), near / 2)


def scores(scan):
    for psnr in scan.given.scores:
        refits = scan.given.refit and psnr < 40
        name = f"{'refit' if refits else 'least'}{psnr}.sog"
        path = scan.converted(name, "--min-psnr", psnr, *["--refit"] * refits)
        size, nearest = baseline_size(scan, psnr, path.stat().st_size * (3.3 if refits else 1.8))
        print(f"{scan.name}: the baseline needs {size:,.0f} bytes; {scan.described(nearest)}")
        most = 0.9 if psnr > 40 else 0.6 if scan.is_place else 0.5
        what, ratio = f"{scan.name} at {psnr} dB", path.stat().st_size / size
        report(f"{what}: size over that", ratio, at_most=most, detail=scan.described(path))
        report(f"{what}: dB past it", scan.score(path) - psnr, at_least=0, at_most=1)


def plot(scan):
    import matplotlib.pyplot as plt

    def by_peer(share):
        def merging(path):
            return [*PEER, "--ply-logit-opacity", scan.source, "--decimate", f"{share}%", path]

        merged = scan.made(f"peer-{share}.ply", merging)
        return scan.made(f"peer-{share}.sog", lambda path: [*PEER, merged, path])

    curves = {
        "splat-transform 3.13.1 --decimate": map(by_peer, (20, 40, 70)),
        "splatflow --min-psnr": (
            scan.converted(f"least{at}.sog", "--min-psnr", at) for at in (33, 37, 42)
        ),
        "splatflow --min-psnr --refit": [
            scan.converted("refit33.sog", "--min-psnr", 33, "--refit")
        ],
    }
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for (label, files), marker in zip(curves.items(), "so^", strict=True):
        points = [(path.stat().st_size / 1000, scan.score(path)) for path in files]
        print(label, np.round(points, 1).tolist())
        axes.plot(*zip(*points, strict=True), marker=marker, label=label)
    axes.set(xlabel="SOG file, kB", ylabel="PSNR by compare, dB", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(scan.given.plot, dpi=100, metadata={"Software": None})


def main():
    parts = {part.__name__: part for part in (default, speed, scores, plot)}
    options = parser(__doc__)
    options.add_argument("objects", type=Path, nargs="*", help="PLY files")
    options.add_argument("--places", type=Path, nargs="+", default=[], help="the flat, as a PLY")
    options.add_argument("--baseline", help="a checkout of version 0.2.0")
    options.add_argument("--only", choices=parts, nargs="+", default=["default", "speed", "scores"])
    options.add_argument("--scores", type=int, nargs="+", default=[33, 42])
    options.add_argument("--peer-versions", type=int, nargs="*", default=[2, 3])
    options.add_argument("--refit", action="store_true", help="refit, below 40 dB")
    options.add_argument("--views", type=int, default=0, choices=(0, 1, 2, 3))
    options.add_argument("--plot", type=Path, default=ROOT / "docs" / "sizes.png")
    given = options.parse_args()
    if not given.baseline and given.only != ["plot"]:
        options.error("all but the plot need --baseline")
    if given.views and (reason := engine.missing()):
        sys.exit(f"Pictures need {reason}.")
    with work_folder(given.work) as folder:
        for source in [*given.objects, *given.places]:
            for name in given.only:
                parts[name](Scan(source, folder, given))


if __name__ == "__main__":
    main()
