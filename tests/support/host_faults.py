"""What befalls a host during a run. Each `prepare` of `traps.attempt` moves it to the client."""

import os
import subprocess
import time

import distributed
import pytest

from tests.support import traps
from tests.support.hosts import CUT, SCHEDULER, WORKERS, worker_address
from tests.support.processes import wait_for

VICTIM = WORKERS[-1]


def staff(hosts, wanted=WORKERS):
    """Wait until just these workers have joined, and boot those that are off."""
    for name in set(WORKERS) - set(wanted):
        hosts.power_off(name)

    def have_joined():
        # dask ends a worker that the scheduler has given up on.
        for name in wanted:
            if not hosts.processes(name):
                hosts.boot_worker(name)
        time.sleep(0.2)
        return set(client.nthreads()) == set(map(worker_address, wanted))

    with distributed.Client(SCHEDULER, timeout=120, set_as_default=False) as client:
        wait_for(have_joined, f"the workers {wanted}")


def none(log, hosts, workers=WORKERS):
    hosts.enter("client")
    staff(hosts, workers)
    traps.stop_in_stage(log)


def power_cut_in_each_stage(log, hosts):
    def after():
        assert not hosts.processes(VICTIM)

    none(log, hosts)
    _in_each_stage(lambda: staff(hosts), after, _lose_power)


def link_cut_in_each_stage(log, hosts, seconds):
    none(log, hosts)
    _in_each_stage(lambda: staff(hosts), lambda: None, _lose_link, seconds)


def late_host(log, hosts):
    none(log, hosts, WORKERS[:-1])
    _in_each_stage(lambda: staff(hosts), lambda: None, _leave_a_mark)


def _in_each_stage(before, after, fault, *args):
    """Steer each stage's tasks to the victim, where they run as `fault(run, stage, *args)`."""
    get, execute = distributed.Client.get, traps.Runner._execute

    def steered(client, *args, **options):
        victim = {"workers": [worker_address(VICTIM)], "allow_other_workers": True}
        return get(client, *args, **victim, **options)

    def faulty(runner, graph, keys, *rest):
        before()
        for key in keys:
            traps.wrap(graph, key, _on_victim, fault, traps.stage_of(keys), *args)
        results = execute(runner, graph, keys, *rest)
        after()
        return results

    pytest.MonkeyPatch().setattr(distributed.Client, "get", steered)
    pytest.MonkeyPatch().setattr(traps.Runner, "_execute", faulty)


def _on_victim(run, fault, stage, *args):
    if os.environ["HOST_NAME"] != VICTIM or os.path.exists(f"{stage}.mark"):
        return run()
    open(f"{stage}.mark", "w").close()
    return fault(run, *args)


def _leave_a_mark(run):
    return run()


def _lose_power(run):
    return traps.tear_a_write(run, lambda: (subprocess.run(CUT, shell=True), traps.die()))


def _lose_link(run, seconds):
    subprocess.run(CUT, shell=True, check=True)
    subprocess.Popen(f"sleep {seconds}; nft flush ruleset", shell=True)
    return run()
