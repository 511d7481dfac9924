"""What each start-up and allocator shortcut gains in a real job. One that gains under 5% goes."""

import os
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import REFERENCE, ROOT, SPLATFLOW, city, measure, parser, report, work_folder
from lod import pyramid

sys.path.insert(0, str(ROOT))

from tests.support.dask_cluster import DaskCluster

_COMMAND = "import contextlib, sys\n{}\nfrom splatflow.cli.main import console; console()"
_NOTHING = "lambda *_, **__: None"
WITHOUT = {
    "The allocator's settings": f"import splatflow.core.heap as it; it._apply = {_NOTHING}",
    "Reading an ordered scan again": (
        "from splatflow.cli import process; process.prepare()\n"
        "import splatflow.splats.sort.rereading as it; it.LEAST_RECORD_BYTES = float('inf')"
    ),
    "Releasing the replaced output": (
        f"import splatflow.storage.page_cache as it; it.release_replaced = {_NOTHING}"
    ),
    "Reading ahead": f"import splatflow.storage.page_cache as it; it.read_ahead = {_NOTHING}",
    "Forks": "import splatflow.engine.forks as it; it.can_fork = lambda *_: False",
    "The second compiling process": (
        "from splatflow.cli import process; process.prepare()\n"
        "import splatflow.engine.compiling.ahead as it; it._Crew._hire = lambda *_: None"
    ),
    "Loading kernels without numba": (
        "from splatflow.cli import process; process.prepare()\n"
        "import importlib; importlib.import_module('splatflow.core.kernels.compiler')"
    ),
    "Fewer collections": f"import gc; gc.set_threshold = gc.freeze = {_NOTHING}",
    "Leaving at once": "import os; os._exit = sys.exit",
}
_ON_WORKERS = "The allocator's settings on workers"
# What a nanny's setting implies. Stating it counts as the user's own tuning, which is left alone.
_AS_A_NANNY_LEAVES_IT = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(name, job, pair, repeats):
    """`pair()` returns the seconds of a job with the shortcut, and without."""
    ours, without = map(median, zip(*(pair() for _ in range(repeats)), strict=True))
    detail = f"{job[0]} {Path(job[1]).name}: {ours:.2f} s for {without:.2f}"
    report(f"{name}, share saved", 1 - ours / without, at_least=0.05, detail=detail)


def compare_on_workers(job, repeats):
    with (
        TemporaryDirectory() as folder,
        DaskCluster(Path(folder, "ours")) as ours,
        DaskCluster(Path(folder, "without"), _AS_A_NANNY_LEAVES_IT) as without,
    ):

        def seconds(cluster):
            os.sync()
            return measure([*SPLATFLOW, *job, "--scheduler", cluster.address]).seconds

        for cluster in (ours, without):
            cluster.add_workers(2, nanny=True)
            seconds(cluster)  # A worker imports splatflow and loads kernels once in its life.
        compare(_ON_WORKERS, job, lambda: (seconds(ours), seconds(without)), repeats)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, default=5)
    arguments.add_argument("--only", default="", help="those whose name holds this text")
    options = arguments.parse_args()
    with work_folder(options.work) as work:
        scan, out = city(work, 12_000_000), work / "out.compressed.ply"
        large = "convert", scan, out, "--overwrite"
        small = "convert", REFERENCE / "data/splats/plant.splat", out, "--overwrite"
        audit = "lod-stats", pyramid(work / "pyramid", 5461), work / "audit", "--overwrite"
        edited = *large, "--where", "opacity > 0.1", "--rotate", "10,20,30", "--memory", "512MB"
        ordered = "convert", work / "ordered.ply", out, "--overwrite"
        measure([*SPLATFLOW, "convert", scan, ordered[1], "--order", "morton", "--overwrite"])
        jobs = [edited, ordered, large, large, audit, *[small] * 4]
        jobs = dict(zip(WITHOUT, jobs, strict=True))

        def seconds(name, patch):
            os.sync()
            if name == "Reading ahead":
                evict(scan)
            with TemporaryDirectory() as empty:
                cache = {"NUMBA_CACHE_DIR": empty} if "compiling" in name else {}
                command = [sys.executable, "-c", _COMMAND.format(patch), *jobs[name]]
                return measure(command, env={**os.environ, **cache}).seconds

        def pair(name):
            # Both import what the patch does, and as early.
            return [seconds(name, at) for at in (WITHOUT[name].rpartition(";")[0], WITHOUT[name])]

        for name in WITHOUT:
            if options.only.lower() in name.lower():
                seconds(name, "")
                compare(name, jobs[name], partial(pair, name), options.repeats)
        if options.only.lower() in _ON_WORKERS.lower():
            compare_on_workers(large, options.repeats)


if __name__ == "__main__":
    main()
