"""The memory, workers and scratch that the user allows a run."""

import math
import os
from dataclasses import dataclass
from numbers import Real

from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Limits and places for a run. Results never depend on them.

    Args:
        memory: Bytes, or text such as ``"512MB"`` or ``"2GiB"``. It bounds the whole process for a
            command, what the call adds from Python, and each worker on a cluster. The default is
            half of what is free, container limits included, or each worker's own limit.
        workers: Threads on this machine; by default one per core. Fewer run when the memory does
            not stretch to all. A cluster uses the workers that it has.
        scheduler: Address of a dask scheduler. An active ``distributed.Client`` is used without it.
        scratch: Folder or URL for temporary files. By default they go beside the output, if
            that is local or a cluster writes it, and otherwise in the system's temporary folder.

    >>> Resources(memory="512MB", workers=2).memory
    512000000
    """

    memory: int | str | None = None
    workers: int | None = None
    scheduler: str | None = None
    scratch: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            size = parse_size(self.memory) if isinstance(self.memory, str) else self.memory
            if not isinstance(size, Real) or isinstance(size, bool) or not 1 <= size < math.inf:
                raise SplatflowError(f"memory must be a size such as '2GB', not {self.memory!r}.")
            object.__setattr__(self, "memory", int(float(size)))
        if self.workers is not None:
            object.__setattr__(self, "workers", whole_number("workers", self.workers, 1))
        if self.scheduler is not None and not (isinstance(self.scheduler, str) and self.scheduler):
            raise SplatflowError(
                f"scheduler must be an address such as 'tcp://host:8786', not {self.scheduler!r}."
            )
        if self.scratch is not None and not isinstance(self.scratch, str | os.PathLike):
            raise SplatflowError(f"scratch must be a folder or a URL, not {self.scratch!r}.")


def checked_resources(resources: object) -> Resources:
    if resources is not None and not isinstance(resources, Resources):
        raise SplatflowError(f"resources must be a splatflow.Resources, not {resources!r:.80}.")
    return resources or Resources()
