"""Watch a run's stages, and kill it or its workers at a chosen point of the work, not of time."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from dask.task_spec import List, Task, TaskRef

from splatflow.cli.main import main
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location

# On Windows any signal but Ctrl-C ends a process at once.
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


def stage_of(keys):
    """Return the name of the stage that has these keys."""
    return keys[0][0].partition("-")[0]


def before_each_stage(monkeypatch, hook):
    """Call `hook(stage, graph, keys)` once a stage is planned. It may change the graph."""
    execute = Runner._execute

    def hooked(runner, graph, keys, *args, **options):
        hook(stage_of(keys), graph, keys)
        return execute(runner, graph, keys, *args, **options)

    monkeypatch.setattr(Runner, "_execute", hooked)


def join_for_next_stage(monkeypatch, cluster, **worker):
    """Start a worker and give it the next stage, which a scheduler is free to keep from it."""
    import distributed

    before, processes = set(cluster.workers()), cluster.add_workers(**worker)
    newcomer, get = list(set(cluster.workers()) - before), distributed.Client.get

    def pinned(client, *args, **options):
        monkeypatch.setattr(distributed.Client, "get", get)
        return get(client, *args, workers=newcomer, **options)

    monkeypatch.setattr(distributed.Client, "get", pinned)
    return processes


def wrap(graph, key, wrapper, *args):
    """Make the task at `key` run as `wrapper(run_the_task, *args)`."""
    needs = list(graph[key].dependencies)
    wrapped = _Wrapped(graph[key], needs, wrapper, args)
    graph[key] = Task(key, wrapped, List(*map(TaskRef, needs)))


class _Wrapped(NamedTuple):
    task: Task
    needs: list
    wrapper: object
    args: tuple

    def __call__(self, values):
        inputs = dict(zip(self.needs, values, strict=True))
        return self.wrapper(lambda: self.task(inputs), *self.args)


def die_once(run, mark):
    """The first time, kill this process half way through the task's first write."""
    if mark.exists():
        return run()
    mark.touch()
    return tear_a_write(run, die)


def tear_a_write(run, die):
    write, write_at = Location.write, Location.write_at

    def torn(buffers):
        return b"\xff" * (sum(memoryview(buffer).nbytes for buffer in buffers) // 2)

    Location.write = lambda self, *buffers: (write(self, torn(buffers)), die())
    Location.write_at = lambda self, at, *buffers: (write_at(self, at, torn(buffers)), die())
    run()
    return die()


def die(how=KILL):
    os.kill(os.getpid(), how)


def note_process(run, folder):
    (folder / str(os.getpid())).touch()
    return run()


class Attempt(NamedTuple):
    status: int
    submitted: Counter
    """The tasks that were handed to dask, by stage."""
    finished: Counter
    stopped_in: str | None
    err: str


def attempt(arguments, folder, prepare=None, *args):
    """Run a command in a process of its own, after `prepare(log, *args)` there."""
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    # Imported once, where each process would spend two seconds on it.
    context.set_forkserver_preload(["tests.support.warm"])
    log, err = folder / "attempt.log", folder / "attempt.err"
    log.write_text("")
    settings = list(map(str, arguments)), dict(os.environ), log, err, prepare, args
    process = context.Process(target=_attempt, args=settings)
    process.start()
    try:
        process.join(300)
    finally:
        process.kill()
    submitted, finished, stage = Counter(), Counter(), None
    for kind, name, *count in map(json.loads, log.read_text().splitlines()):
        if kind == "stopped":
            stage = name
        else:
            (submitted if kind == "submitted" else finished)[name] += count[0] if count else 1
    return Attempt(process.exitcode, submitted, finished, stage, err.read_text())


def _attempt(arguments, environment, log, err, prepare, args):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stderr = open(err, "w", buffering=1)  # noqa: SIM115
    (prepare or stop_in_stage)(log, *args)
    from splatflow.cli import process

    process.leave(main(arguments))


def stop_in_stage(log, passing=None, how=KILL):
    """Log tasks, and send `how` as a task ends in the first stage that is not in `passing`."""
    execute = Runner._execute

    def watched(runner, graph, keys, advance, *args, **options):
        stage = stage_of(keys)
        _log(log, "submitted", stage, len(keys))

        def ended():
            _log(log, "finished", stage)
            if passing is not None and stage not in passing:
                _log(log, "stopped", stage)
                die(how)
            advance()

        return execute(runner, graph, keys, ended, *args, **options)

    Runner._execute = watched


def stop_in_commit(log, nth):
    """Kill this process just before the `nth` rename or deletion since its commit began."""
    commit, steps = Workspace.commit, itertools.count(1)

    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == nth:
            _log(log, "stopped", event)
            die()

    Workspace.commit = lambda *args, **options: (sys.addaudithook(watch), commit(*args, **options))[
        1
    ]


def _log(log, *event):
    with Path(log).open("a") as file:
        file.write(json.dumps(event) + "\n")
