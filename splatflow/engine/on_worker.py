"""The worker's side of a run on a cluster: what each task checks and waits for before it starts.

Workers join at any time, so the client cannot vouch for them all. And dask fills every thread
whatever its tasks hold, so a worker with little memory for its threads is held back here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from splatflow.core.errors import RESUME, ResumableError, SplatflowError
from splatflow.core.heap import reusing_freed_memory
from splatflow.core.sizes import format_size
from splatflow.core.version import __version__
from splatflow.engine.budget import DATA_SHARE, WORKER_BYTES
from splatflow.engine.dask_internals import worker_limits
from splatflow.engine.memory import reserved
from splatflow.storage.location import Location

# A worker pauses at 80% of its limit.
USABLE_SHARE_OF_LIMIT = 0.8
UNLIMITED_BYTES_PER_THREAD = 10**9


class SharedPath(NamedTuple):
    """Something that every worker must see."""

    location: Location
    size: int | None
    """A file's size on the client, which tells it from another of the same name."""
    name: str
    advice: str


@dataclass(frozen=True)
class StageNeeds:
    """What a worker must have to run a stage's tasks."""

    version: str
    paths: tuple[SharedPath, ...]
    memory: int | None
    """The user's bound on each worker."""
    least_bytes: int
    """What a task cannot do without."""
    task_bytes: int
    """What is set aside for it."""


def usable_bytes(limit: int | None, threads: int, memory: int | None) -> int:
    """Return what a worker's whole process may hold."""
    bounds = [int(limit * USABLE_SHARE_OF_LIMIT)] if limit else []
    bounds += [memory] if memory else []
    return min(bounds, default=threads * UNLIMITED_BYTES_PER_THREAD)


def path_problem(paths: Sequence[SharedPath]) -> str:
    """Return what is wrong with this process's view, to follow "The worker ...", or nothing."""
    for location, size, name, advice in paths:
        try:
            found = location.stat()
        except SplatflowError as error:
            return f"cannot see {name}. {error}"
        if found is None:
            return f"cannot see {name}. {advice}"
        if size not in (None, found.size):
            return f"sees another {name}, of {found.size:,} bytes and not {size:,}. {advice}"
    return ""


def run_when_ready(needs: StageNeeds, run: Callable[[], Any]) -> Any:
    """Run a task on its worker, once that is known to be fit and has room for it."""
    from distributed import get_worker

    worker = get_worker()
    room = int((usable_bytes(*worker_limits(worker), needs.memory) - WORKER_BYTES) * DATA_SHARE)
    try:
        _check_fit(needs.version, needs.paths)
        if needs.least_bytes > room:
            raise SplatflowError(
                f"has room for tasks of {format_size(max(room, 0))}, where this run's need "
                f"{format_size(needs.least_bytes)}. Give it the memory that the others have."
            )
    except SplatflowError as error:
        raise ResumableError(f"The worker at {worker.address} {error} {RESUME}") from None
    with (
        reserved(worker.address, needs.task_bytes, room),
        reusing_freed_memory(has_nanny=bool(worker.nanny)),
    ):
        return run()


@lru_cache(maxsize=64)  # Only a pass is remembered.
def _check_fit(version: str, paths: tuple[SharedPath, ...]) -> None:
    if version != __version__:
        raise SplatflowError(
            f"has splatflow {__version__}. Install {version} there, as it is on the client."
        )
    if problem := path_problem(paths):
        raise SplatflowError(problem)
