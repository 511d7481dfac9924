"""How far each job could use more cores: its serial share, and its tasks. Needs py-spy, and Linux.

A job runs on one thread, with its kernels loaded. Its serial share is the time outside any stage
of several tasks, and the time inside one for which it holds Python's lock.
"""

import io
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import lod
from harness import SPLATFLOW, city, parser, report, side_by_side, work_folder

from splatflow.cli import process
from splatflow.cli.main import main as command
from splatflow.engine.runner import Runner

SAMPLES_PER_SECOND = 500
MANY = ["--workers", 64, "--memory", "16GB"]


def main():
    given = parser(__doc__).parse_args()
    process.prepare()
    with work_folder(given.work) as folder, work_folder(None) as out:
        scan, tileset = city(folder, 20_000_000), lod.pyramid(folder / "pyramid", 5461)
        jobs = {
            "20M city to compressed PLY": ["convert", scan, out / "a.compressed.ply"],
            "20M city to streamed SOG": ["convert", scan, out / "lod-meta.json", "--levels", 4],
            "16384² terrain to zarr": ["terrain", out / "a.zarr", "--size", "16384x16384"],
            "Audit of 50M triangles": ["lod-stats", tileset, out / "audit"],
        }
        for number, (name, job) in enumerate(jobs.items()):
            _, stages = run([*job, *MANY], out)
            with sampling_the_lock(samples := folder / "samples.txt"):
                seconds, timed = run([*job, "--workers", 1], out)
            outside = seconds - sum(took for _, tasks, took in timed if tasks > 1)
            locked = seconds_locked_in_stages(samples)
            report(
                f"{name}: serial share, %",
                100 * (outside + locked) / seconds,
                at_most=None if number else 5,
                detail=f"({outside:.2f} s outside stages, {locked:.2f} s locked, of {seconds:.1f})",
            )
            print("  Tasks for 64 threads:", ", ".join(f"{at} {n}" for at, n, _ in stages))
        one_sog(city(folder, 2_000_000, 3), out)


def run(job, out):
    """Return a command's seconds, and the name, tasks and seconds of each stage."""
    stages, execute = [], Runner._execute

    def timed(runner, graph, keys, advance, stage, *rest):
        started = time.perf_counter()
        results = execute(runner, graph, keys, advance, stage, *rest)
        stages.append((stage.name, len(keys), time.perf_counter() - started))
        return results

    with mock.patch.object(Runner, "_execute", timed), redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        status = command([*map(str, job), "--quiet"])
        seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"{job} failed.")
    shutil.rmtree(out)
    out.mkdir()
    return seconds, stages


@contextmanager
def sampling_the_lock(file):
    flags = ["--gil", "--nonblocking", "--format", "raw", "--rate", SAMPLES_PER_SECOND]
    spy = ["py-spy", "record", *flags, "--output", file, "--pid", os.getpid()]
    with subprocess.Popen(map(str, spy), stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        yield
        sampler.send_signal(signal.SIGINT)
        sampler.communicate()


def seconds_locked_in_stages(file):
    stacks = (line.rpartition(" ") for line in file.read_text().splitlines())
    inside = (int(n) for stack, _, n in stacks if "_execute" in stack or "_worker" in stack)
    return sum(inside) / SAMPLES_PER_SECOND


def one_sog(scan, out):
    convert = [*SPLATFLOW, "convert", scan, out / "a.sog", "--overwrite", "--workers"]
    one, two = side_by_side({count: [*convert, count] for count in (1, 2)}).values()
    report(
        "One SOG of 2M splats of degree 3: times as fast on two threads as on one",
        one.seconds / two.seconds,
        at_least=1.6,
        detail=f"({two.seconds:.1f} s against {one.seconds:.1f} s)",
    )


if __name__ == "__main__":
    main()
