"""Two workers against one, the plan for 10^9 splats, and the costs behind an estimate for it.

Run it on an otherwise idle Linux machine with two cores or more. The last part needs `weed` on
PATH, or moto.
"""

import os
import shutil
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import harness
import psutil

sys.path.insert(0, str(harness.ROOT))

import splatflow
from splatflow.engine.budget import Budget
from splatflow.engine.gate import usable_bytes
from splatflow.engine.plan import Setting
from splatflow.splats.datasets import from_dataset
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, concatenate
from tests.support import s3
from tests.support.dask_cluster import DaskCluster

LARGE_SPLATS, LARGE_WORKERS, LARGE_LIMIT = 10**9, 100, 4 * 10**9
# What the estimate assumes of S3, since loopback cannot show it.
SECONDS_PER_REQUEST, BYTES_PER_SECOND_PER_WORKER = 0.03, 80e6


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=20_000_000, help="splats in the city")
    parser.add_argument("--limit", type=int, default=1000, help="each worker's limit, in MB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=["scaling", "plan", "estimate"])
    arguments = parser.parse_args()
    with harness.work_folder(arguments.work) as folder:
        city, own = harness.city(folder, arguments.count), folder / "cluster-run"
        own.mkdir()
        try:
            if "scaling" in arguments.parts:
                scaling(city, own / "scaling", arguments.limit, arguments.repeats)
            if {"plan", "estimate"} & set(arguments.parts):
                large, seconds = large_plan(city, own)
            if "estimate" in arguments.parts:
                estimate(city, own, arguments.limit, large, seconds)
        finally:
            shutil.rmtree(own)


def scaling(city, folder, limit, repeats):
    output = folder / "city.compressed.ply"

    def call(cluster):
        resources = splatflow.Resources(scheduler=cluster.address)
        started = time.perf_counter()
        splatflow.write_cloud(splatflow.open_cloud(city), output, resources=resources)
        return time.perf_counter() - started

    def command(cluster):
        convert = [*harness.SPLATFLOW, "convert", city, output]
        return harness.measure([*convert, "--scheduler", cluster.address]).seconds

    def timed(run, cluster):
        output.unlink(missing_ok=True)
        os.sync()
        return run(cluster)

    # Two clusters take turns, so that a slow spell of the machine falls on both.
    with DaskCluster(folder / "one") as small, DaskCluster(folder / "two") as large:
        for count, cluster in enumerate((small, large), 1):
            cluster.add_workers(count, memory=f"{limit}MB", nanny=True)
            timed(call, cluster)  # A worker imports splatflow and loads kernels once in its life.
        for what, run in {"write_cloud": call, "the whole command": command}.items():
            turns = [(timed(run, small), timed(run, large)) for _ in range(repeats)]
            one, two = map(statistics.median, zip(*turns, strict=True))
            detail = f"({one:.1f} s and {two:.1f} s)"
            harness.report(
                f"Two workers against one, {what}", one / two, at_least=1.6, detail=detail
            )
        harness.report("Peak of a worker, MB", max(peak_mb(small), peak_mb(large)), at_most=limit)


def large_plan(city, folder):
    """Plan for a sparse file with the city's columns and 10^9 rows."""
    with city.open("rb") as file:
        header = b"".join(file.read(65536).partition(b"end_header\n")[:2])
    count = splatflow.open_cloud(city).sizes["splat"]
    row_bytes = (city.stat().st_size - len(header)) // count
    header = header.replace(b"vertex %d" % count, b"vertex %d" % LARGE_SPLATS)
    (sparse := folder / "large.ply").write_bytes(header)
    os.truncate(sparse, len(header) + row_bytes * LARGE_SPLATS)
    started = time.perf_counter()
    plan = planned(sparse, LARGE_WORKERS, LARGE_LIMIT)
    seconds = time.perf_counter() - started
    tasks = tasks_by_stage(plan)
    print(f"10^9 splats to a compressed PLY on S3, {LARGE_WORKERS} workers of 4 GB: {dict(tasks)}")
    harness.report("  Seconds to plan", seconds, at_most=10)
    harness.report("  Thousand tasks", tasks.total() / 1e3, at_most=200)
    harness.report("  Million storage requests", plan.total("requests") / 1e6, at_most=2)
    harness.report("  Scratch, GB", plan.total("scratch_bytes") / 1e9)
    harness.report("  Output, GB", plan.total("output_bytes") / 1e9)
    return plan, seconds


def planned(scan, workers, limit):
    """Plan as if the scan, scratch and output were on S3. Nothing is contacted."""
    budget = Budget.cluster([(usable_bytes(limit, 1, None), 1)] * workers)
    bucket = Location(f"s3://{s3.BUCKET}")
    setting = Setting(splatflow.Resources(), budget, bucket, on_cluster=True, on_one_machine=False)
    cloud = from_dataset(splatflow.open_cloud(scan))
    remote = cloud.stand_in(cloud.rows, requests=1)
    return cloud_job(remote, bucket / "out.compressed.ply").planned(setting)


def tasks_by_stage(plan):
    return Counter(stage.name for stage in plan.stages() for _ in stage.tasks)


def estimate(city, folder, limit, large, planning_seconds):
    """Measure the city with everything on S3, and scale its costs up."""
    (folder / "s3").mkdir()
    with s3.serving(folder / "s3") as server:
        os.environ.update(server.environment)
        scan = Location(f"s3://{s3.BUCKET}/city.ply")
        concatenate([Span(Location.of(city), 0, city.stat().st_size)], scan)
        with DaskCluster(folder / "on-s3") as cluster:
            cluster.add_workers(2, memory=f"{limit}MB", nanny=True)
            resources = splatflow.Resources(scheduler=cluster.address)
            cloud, output = splatflow.open_cloud(scan.url), f"s3://{s3.BUCKET}/%s.compressed.ply"
            warm_up = cloud.isel(splat=slice(600_000))
            splatflow.write_cloud(warm_up, output % "warm", resources=resources)
            server.proxy.reset()
            before = processor_seconds(cluster)
            count = splatflow.write_cloud(cloud, output % "city", resources=resources).count
            workers, scheduler = (
                b - a for a, b in zip(before, processor_seconds(cluster), strict=True)
            )
            requests, peak = len(server.proxy.requests), peak_mb(cluster)

    small = planned(city, 2, limit * 10**6)
    tasks = tasks_by_stage(small)
    per_task = scheduler / tasks.total()
    print(f"The city with input, scratch and output on S3: {dict(tasks)}")
    harness.report("  Peak of a worker, MB", peak, at_most=limit)
    harness.report("  Requests", requests, detail=f"(the plan said {small.total('requests'):,})")
    harness.report("  Workers' processor time a splat, microseconds", workers / count * 1e6)
    harness.report("  Scheduler's processor time a task, ms", per_task * 1e3)

    # The input is read twice; scratch is written and read; the output is sent once.
    moved = 2 * city.stat().st_size * LARGE_SPLATS / count
    moved += 2 * large.total("scratch_bytes") + large.total("output_bytes")
    parts = {
        "processor": workers / count * LARGE_SPLATS / LARGE_WORKERS,
        "transfers": moved / BYTES_PER_SECOND_PER_WORKER / LARGE_WORKERS,
        "waiting on requests": large.total("requests") * SECONDS_PER_REQUEST / LARGE_WORKERS,
        "planning and scheduling": planning_seconds + per_task * tasks_by_stage(large).total(),
    }
    detail = ", ".join(f"{name} {seconds:.0f}" for name, seconds in parts.items())
    harness.report("ESTIMATE for 10^9 splats, seconds", sum(parts.values()), detail=f"({detail})")
    harness.report("  GB moved", moved / 1e9)


def processor_seconds(cluster):
    """Return what the workers have used, and what the scheduler has."""
    workers = map(psutil.Process, cluster.client.run(os.getpid).values())
    used = [sum(p.cpu_times()[:2]) for p in (psutil.Process(cluster.scheduler.pid), *workers)]
    return sum(used[1:]), used[0]


def peak_mb(cluster):
    if "Restarting worker" in cluster.logs():
        sys.exit("A worker was restarted, so its peak is not known.")
    files = (Path(f"/proc/{pid}/status") for pid in cluster.client.run(os.getpid).values())
    return max(int(file.read_text().split("VmHWM:")[1].split()[0]) for file in files) * 1024 / 1e6


if __name__ == "__main__":
    main()
