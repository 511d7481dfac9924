"""Turn `Resources` into the numbers that planners work with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import psutil

from splatflow.core.errors import BudgetError
from splatflow.core.resources import Resources
from splatflow.core.sizes import MB, format_size, round_up

# The interpreter, our dependencies and loaded kernels. Constants and not measurements, so that the
# same command plans the same way twice and can resume.
PROCESS_BYTES = 250 * MB
WORKER_BYTES = 290 * MB
# The rest is left to the allocator, which does not hand every freed page back.
DATA_SHARE = 0.85
# Threads are dropped before tasks get smaller than this, and larger tasks gain nothing.
COMFORTABLE_TASK_BYTES = 64 * MB
LARGEST_TASK_BYTES = 2000 * MB

_bounds_process = ContextVar("bounds_process", default=False)


@contextmanager
def bounding_whole_process() -> Iterator[None]:
    """Count the interpreter and its libraries against the budget, as a command must."""
    token = _bounds_process.set(True)
    try:
        yield
    finally:
        _bounds_process.reset(token)


@dataclass(frozen=True)
class Budget:
    """The memory and parallelism of a run, in plain integers."""

    slots: int
    """Tasks that run at once."""
    task_bytes: int
    """What each of them may hold."""
    most_bytes: int
    """What a task may hold if it is the only one. Locally, that is all the room for data."""
    memory: int
    """The limit as the user knows it."""
    overhead: int = 0
    sharers: int = 1
    """Tasks that run at once on one worker of a cluster."""

    @classmethod
    def local(cls, resources: Resources | None) -> "Budget":
        resources = resources or Resources()
        overhead = PROCESS_BYTES if _bounds_process.get() else 0
        if resources.memory is None:
            free = free_memory()
            memory = overhead + max(free // 2, min(free * 3 // 4, 256 * MB))
        else:
            memory = int(resources.memory)
        room = max(0, int((memory - overhead) * DATA_SHARE))
        slots = max(1, min(resources.workers or _cores(), room // COMFORTABLE_TASK_BYTES))
        return cls(slots, min(room // slots, LARGEST_TASK_BYTES), room, memory, overhead)

    @classmethod
    def cluster(cls, workers: list[tuple[int, int]]) -> "Budget":
        """Size tasks for the most cramped of `workers`, each given as (bytes, threads)."""
        rooms = [max(0, int((memory - WORKER_BYTES) * DATA_SHARE)) for memory, _ in workers]
        usable = [
            max(1, min(threads, room // COMFORTABLE_TASK_BYTES))
            for room, (_, threads) in zip(rooms, workers, strict=True)
        ]
        share, sharers = min(
            (room // count, count) for room, count in zip(rooms, usable, strict=True)
        )
        task_bytes = min(share, LARGEST_TASK_BYTES)
        return cls(sum(usable), task_bytes, min(rooms), min(workers)[0], WORKER_BYTES, sharers)

    def require(self, task_bytes: int, purpose: str, advice: str = "") -> int:
        """Return the bytes to plan tasks for, at least `task_bytes`, or refuse the work."""
        if task_bytes > self.most_bytes:
            limit = "--memory" + " or the workers' limit" * (self.overhead == WORKER_BYTES)
            raise BudgetError(
                f"The memory budget of {format_size(self.memory)} is too small: {purpose} needs "
                f"at least {self.needed_for(task_bytes) // MB}MB. Raise {limit}. {advice}".rstrip()
            )
        return max(task_bytes, self.task_bytes)

    def needed_for(self, task_bytes: int) -> int:
        """Return a budget that would hold one such task."""
        return round_up(int(task_bytes / DATA_SHARE) + self.overhead + 1, 10 * MB)

    def at_once(self, task_bytes: int, held_bytes: int = 0) -> int:
        """Return how many such tasks fit in one process, beside what it holds."""
        # A planner sizes its tasks before it knows to the byte what is held beside them.
        fitting = (self.most_bytes - held_bytes + task_bytes // 10) // max(task_bytes, 1)
        return max(1, min(self.slots, fitting))


def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def free_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes that this process could still take, within any container's limit."""
    free = int(psutil.virtual_memory().available)
    for folder, limit, usage, cache in _memory_cgroups(cgroups, membership):
        with suppress(OSError, ValueError):  # Absent, or "max".
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            held = int((folder / usage).read_text()) - int(stats.get(cache, 0))
            free = min(free, int((folder / limit).read_text()) - held)
    return max(free, 0)


def _memory_cgroups(root: Path, membership: Path) -> Iterator[tuple[Path, str, str, str]]:
    """Yield each group that holds this process, with the names of its figures."""
    for line in membership.read_text().splitlines() if os.access(membership, os.R_OK) else []:
        _, controllers, group = line.split(":", 2)
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            if not controllers:
                yield root / level, "memory.max", "memory.current", "file"
            elif "memory" in controllers.split(","):
                names = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"
                yield root / "memory" / level, *names
