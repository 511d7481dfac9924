"""Two workers against one, the plan for 10^9 splats, and the costs behind an estimate for it.

Run it on an otherwise idle Linux machine with two cores or more. The last part needs root, `weed`
on PATH, and Debian's iproute2, nftables, vde-switch and vde-wirefilter.
"""

import hashlib
import os
import shutil
import statistics
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import harness
import psutil

sys.path.insert(0, str(harness.ROOT))

import splatflow
from splatflow.engine.budget import Budget
from splatflow.engine.on_worker import usable_bytes
from splatflow.engine.plan import PlanContext
from splatflow.splats.datasets import from_dataset
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location
from tests.support import hosts, s3
from tests.support.dask_cluster import DaskCluster

LARGE_SPLATS, LARGE_WORKERS, LARGE_LIMIT = 10**9, 100, 4 * 10**9
DELAY_MS = 20
HASH_ROUNDS = 500_000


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
                estimate(
                    harness.city(folder, arguments.count // 5), own, arguments.limit, large, seconds
                )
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

    def hashing(cluster):
        """Tasks that only compute show what this machine leaves for a second worker."""
        started, rounds = time.perf_counter(), [HASH_ROUNDS] * 32
        work = partial(hashlib.pbkdf2_hmac, "sha256", b"", b"")
        cluster.client.gather(cluster.client.map(work, rounds, pure=False))
        return time.perf_counter() - started

    def timed(run, cluster):
        output.unlink(missing_ok=True)
        os.sync()
        # An idle cluster's polling takes a tenth of a core, which only two workers would miss.
        with (large if cluster is small else small).paused():
            return run(cluster)

    # Two clusters take turns, so that a slow spell of the machine falls on both.
    with DaskCluster(folder / "one") as small, DaskCluster(folder / "two") as large:
        for count, cluster in enumerate((small, large), 1):
            cluster.add_workers(count, memory=f"{limit}MB", nanny=True)
            timed(call, cluster)  # A worker imports splatflow and loads kernels once in its life.
        runs = {"write_cloud": call, "the whole command": command, "only hashing": hashing}
        for what, run in runs.items():
            turns = [(timed(run, small), timed(run, large)) for _ in range(repeats)]
            one, two = map(statistics.median, zip(*turns, strict=True))
            detail = f"({one:.1f} s and {two:.1f} s)"
            least = 1.6 if run is call else None
            harness.report(
                f"Two workers against one, {what}", one / two, at_least=least, detail=detail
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
    context = PlanContext(
        splatflow.Resources(), budget, bucket, on_cluster=True, on_one_machine=False
    )
    cloud = from_dataset(splatflow.open_cloud(scan))
    remote = cloud.stand_in(cloud.rows, requests=1)
    return cloud_job(remote, bucket / "out.compressed.ply").planned(context)


def tasks_by_stage(plan):
    return Counter(stage.name for stage in plan.stages() for _ in stage.tasks)


def estimate(city, folder, limit, large, planning_seconds):
    """Measure the city with everything on an S3 server on another host, and scale its costs up."""
    (folder / "hosts").mkdir()
    os.environ.update(hosts.ENVIRONMENT)
    bucket, count = f"s3://{s3.BUCKET}", splatflow.open_cloud(city).sizes["splat"]
    convert = [*harness.SPLATFLOW, "convert", f"{bucket}/city.ply", "--scheduler", hosts.SCHEDULER]
    with hosts.network(folder / "hosts", memory=f"{limit}MB") as (site, storage):
        # On two cores, more workers would hide one's waiting behind another's work.
        for name in hosts.WORKERS[1:]:
            site.power_off(name)
        site.on_client(upload, city, storage)
        scheduler = psutil.Process(*site.processes("scheduler"))

        def timed(name, milliseconds):
            site.delay("storage", milliseconds)
            before = site.bytes_moved("storage"), sum(scheduler.cpu_times()[:2])
            cost = site.on_client(harness.measure, [*convert, f"{bucket}/{name}.compressed.ply"])
            after = site.bytes_moved("storage"), sum(scheduler.cpu_times()[:2])
            return cost.seconds, after[0] - before[0], after[1] - before[1]

        timed("warm", 0)
        (near, moved, scheduling), (far, _, _) = timed("near", 0), timed("far", DELAY_MS)

    small = planned(city, 1, limit * 10**6)
    tasks, requests = tasks_by_stage(small), small.total("requests")
    print(f"The city on one worker, with input, scratch and output on S3: {dict(tasks)}")
    harness.report("  Seconds with no delay", near, detail=f"({moved / near / 1e6:.0f} MB/s)")
    harness.report(f"  Seconds with {DELAY_MS} ms to storage and back", far)
    harness.report("  Planned requests", requests)
    harness.report("  What the delay adds to each, ms", (far - near) / requests * 1e3)
    per_task = scheduling / tasks.total()
    harness.report("  Scheduler's processor time a task, ms", per_task * 1e3)

    parts = {
        "work and transfers": near / count * LARGE_SPLATS / LARGE_WORKERS,
        "delay": (far - near) / requests * large.total("requests") / LARGE_WORKERS,
        "planning and scheduling": planning_seconds + per_task * tasks_by_stage(large).total(),
    }
    detail = ", ".join(f"{name} {seconds:.0f}" for name, seconds in parts.items())
    harness.report("ESTIMATE for 10^9 splats, seconds", sum(parts.values()), detail=f"({detail})")
    harness.report("  GB moved", moved / count * LARGE_SPLATS / 1e9)


def upload(city, storage):
    with city.open("rb") as file:
        storage.put_object(Bucket=s3.BUCKET, Key="city.ply", Body=file)


def peak_mb(cluster):
    if "Restarting worker" in cluster.logs():
        sys.exit("A worker was restarted, so its peak is not known.")
    files = (Path(f"/proc/{pid}/status") for pid in cluster.client.run(os.getpid).values())
    return max(int(file.read_text().split("VmHWM:")[1].split()[0]) for file in files) * 1024 / 1e6


if __name__ == "__main__":
    main()
