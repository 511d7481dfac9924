"""Commands and tasks reuse freed memory, and leave a worker's allocator as they found it."""

import mmap
import os
import platform
import resource
import subprocess
import sys

import pytest

import splatflow
from splatflow.core.sizes import MIB
from splatflow.engine.calls import Call
from splatflow.engine.runner import Runner
from tests.support.dask_cluster import DaskCluster
from tests.support.jobs import run_stage

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")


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
        return run_stage(runner, "Probing", [Call(function, *args)])[0]


def other_tasks_get_fresh_pages(cluster):
    # Larger than our task's buffers, so that no gap which they left can hold one.
    size = 8 * MIB
    faults = cluster.client.submit(pages_faulted_a_buffer, size, pure=False).result()
    return faults > 0.05 * size / mmap.PAGESIZE


@pytest.mark.slow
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


def printed_in_a_command(code, **variables):
    # A LocalCluster leaves its nanny's setting in this process's environment.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    program = f"from splatflow.cli import process\nprocess.prepare()\n{code}"
    return float(subprocess.check_output([sys.executable, "-c", program], env=plain | variables))


# Together the buffers pass twice the largest, which is where glibc by itself hands them back.
_SHARE_OF_FRESH_PAGES = """
import mmap, resource
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(100):
    buffers = [b"x" * 2**20 for _ in range(8)]
    del buffers
print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * mmap.PAGESIZE / (800 * 2**20))
"""

_BYTES_KEPT_OF_A_TABLE = """
import psutil
before = psutil.Process().memory_info().rss
table = b"x" * (24 * 2**20)
del table
print(psutil.Process().memory_info().rss - before)
"""


def test_a_command_reuses_freed_memory_unless_told_otherwise():
    assert printed_in_a_command(_SHARE_OF_FRESH_PAGES) < 0.05
    assert printed_in_a_command(_SHARE_OF_FRESH_PAGES, MALLOC_TRIM_THRESHOLD_="65536") > 0.5


def test_a_command_hands_back_what_is_larger_than_a_block():
    assert printed_in_a_command(_BYTES_KEPT_OF_A_TABLE) < 4 * MIB
