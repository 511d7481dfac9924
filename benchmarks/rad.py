"""Spark's .rad: pictures in the real viewer against its own builder, downloads, time and memory."""

import sys
from pathlib import Path

from harness import ROOT, SPLATFLOW, city, measure, parser, report, work_folder

import splatflow as sf
from splatflow.formats.rad.container import read_header
from splatflow.storage.location import Location

sys.path.insert(0, str(ROOT))
from tests.support import engine

CONVERT = [*SPLATFLOW, "convert", "--overwrite"]
BUDGET = "--budget", 10_000
# From 10 m up, across the streets of one quarter.
CLOSE_VIEW = (300, 300, 10), (320, 320, 0)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scenes", nargs="*", type=Path, help="PLY files of captures to draw")
    arguments.add_argument("--only", nargs="+", choices=("pictures", "download", "cost"))
    arguments.add_argument("--refit", action="store_true", help="also draw a refitted tree")
    arguments.add_argument("--large", type=int, default=20_000_000, help="splats in the large city")
    given = arguments.parse_args()
    parts = given.only or ("pictures", "download", "cost")
    if {*parts} - {"cost"} and (reason := engine.missing()):
        sys.exit(reason)
    with work_folder(given.work) as folder:
        for scene in given.scenes if "pictures" in parts else ():
            pictures(folder, scene, given.refit)
        if "download" in parts:
            download(folder)
        if "cost" in parts:
            cost(folder, given.large)


def pictures(folder, source, refits):
    view, ours = engine.views(sf.open_cloud(source).position.values)[0], folder / "a.rad"
    expected, _ = engine.draw_spark(source, *view)

    def score(path, *flags):
        return engine.psnr(engine.draw_spark(path, *view, *flags)[0], expected)

    measure([*CONVERT, source, ours])
    size = f"{ours.stat().st_size / 1e6:.3g} MB"
    report(f"{source.stem}: dB with no budget", score(ours), at_least=50, detail=size)
    theirs = round(score(source, *BUDGET, "--quality"), 2)
    report(f"{source.stem}: dB with 10,000 splats", score(ours, *BUDGET), at_least=theirs)
    if refits:
        measure([*CONVERT, source, ours, "--refit"])
        report(f"{source.stem}: the same, refitted", score(ours, *BUDGET), at_least=theirs)


def download(folder):
    measure([*CONVERT, city(folder, 2_000_000), ours := folder / "city.rad"])
    size = ours.stat().st_size
    chunks = len(read_header(Location.of(ours).read, size).chunks)
    _, taken = engine.draw_spark(ours, *CLOSE_VIEW, "--ext")
    detail = f"{taken['requests'] - 1} of {chunks} chunks, {taken['bytes'] / 1e6:.3g} MB"
    report("2M city: share that a close view fetches", taken["bytes"] / size, detail=detail)


def cost(folder, count):
    source, ours = city(folder, count), folder / "large.rad"
    measure([*CONVERT, city(folder, 100_000), ours])  # Compiles the kernels.
    taken = measure([*CONVERT, source, ours, "--memory", "1GB"])
    detail = f"{taken.seconds:.1f} s, {ours.stat().st_size / 1e6:.0f} MB: {taken.stages}"
    per_million = taken.cpu_seconds / count * 1e6
    report("Processor seconds per million splats", per_million, at_most=4, detail=detail)
    report("Peak MB with --memory 1GB", taken.peak_mb, at_most=1000)
    ours.unlink()


if __name__ == "__main__":
    main()
