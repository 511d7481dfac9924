"""Tasks reuse freed memory on a worker, and leave its allocator as they found it."""

import mmap
import platform
import resource

import pytest

import splatflow
from splatflow.core.calls import Call
from splatflow.core.runner import Runner
from splatflow.core.sizes import MIB
from tests.support.dask_cluster import DaskCluster

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="dask only tunes glibc")


def pages_faulted_a_buffer(size):
    """Fill and free buffers in turn. Each page that the system has to supply is a fault."""
    turns, before = 100, resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(turns):
        buffer = b"x" * size
        del buffer
    return (resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before) / turns


def fail():
    raise splatflow.SplatflowError("It failed.")


def in_our_task(cluster, function, *args):
    with Runner(splatflow.Resources(scheduler=cluster.address)) as runner:
        return runner.run("Probing", [Call(function, *args)])[0]


def other_tasks_get_fresh_pages(cluster):
    # Larger than our task's buffers, so that no gap which they left can hold one.
    size = 16 * MIB
    faults = cluster.client.submit(pages_faulted_a_buffer, size, pure=False).result()
    return faults > 0.05 * size / mmap.PAGESIZE


def test_only_our_tasks_reuse_freed_memory(tmp_path):
    with DaskCluster(tmp_path) as cluster:
        cluster.add_workers(nanny=True)
        assert in_our_task(cluster, pages_faulted_a_buffer, MIB) < 0.05 * MIB / mmap.PAGESIZE
        assert other_tasks_get_fresh_pages(cluster)
        with pytest.raises(splatflow.SplatflowError, match="It failed"):
            in_our_task(cluster, fail)
        assert other_tasks_get_fresh_pages(cluster)


def test_a_users_own_setting_is_left_alone(tmp_path):
    with DaskCluster(tmp_path, {"MALLOC_MMAP_THRESHOLD_": "200000"}) as cluster:
        cluster.add_workers(nanny=True)
        assert in_our_task(cluster, pages_faulted_a_buffer, MIB) > 0.5 * MIB / mmap.PAGESIZE
