"""What compiling adds to the first run of four jobs, and what `splatflow compile` takes."""

import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import REFERENCE, SPLATFLOW, measure, other_version, parser, report, work_folder

_PLANT = REFERENCE / "data" / "splats" / "plant.splat"
JOBS = {
    "demo": ["demo", "demo"],
    "fluvial": ["terrain", "world.zarr", "--kind", "fluvial", "--size", "1024x1024"],
    "tileset": ["convert", _PLANT, "tiles/tileset.json"],
    "conversion": ["convert", _PLANT, "plant.compressed.ply"],
}


def seconds(command, cache, work):
    with TemporaryDirectory(dir=work) as outputs:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        return measure(command, cwd=outputs, env=environment).seconds


def added_by_compiling(command, work):
    with TemporaryDirectory(dir=work) as cache:
        return seconds(command, cache, work) - seconds(command, cache, work)


def everything(work):
    with TemporaryDirectory(dir=work) as cache:
        report("splatflow compile, seconds", seconds([*SPLATFLOW, "compile"], cache, work))
        files = {file: file.stat().st_size for file in Path(cache).rglob("*.kernel")}
        report("  MB on disk", sum(files.values()) / 1e6, detail=f"({len(files)} kernels)")
        for job in JOBS.values():
            seconds([*SPLATFLOW, *job], cache, work)
        later = set(Path(cache).rglob("*.kernel")) - set(files)
        report("  kernels that the jobs then compile", len(later), at_most=0)


def main():
    arguments, parts = parser(__doc__), [*JOBS, "everything"]
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--baseline", type=Path, help="a checkout of 0.2.0, to run beside this")
    chosen = arguments.parse_args()
    programs = [SPLATFLOW, *([other_version(chosen.baseline.resolve())] if chosen.baseline else [])]
    with work_folder(chosen.work) as work:
        for name in (name for name in JOBS if name in chosen.only):
            turns = [
                [added_by_compiling([*program, *JOBS[name]], work) for program in programs]
                for _ in range(chosen.repeats)
            ]
            added, *baseline = map(median, zip(*turns, strict=True))
            report(f"{name}: seconds that compiling adds", added)
            for other in baseline:
                most = None if name == "conversion" else 0.5
                report(
                    "  over the baseline's", added / other, at_most=most, detail=f"({other:.1f} s)"
                )
        if "everything" in chosen.only:
            everything(work)


if __name__ == "__main__":
    main()
