"""What every output format tells `write_terrain` before any work, and how it then writes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from splatflow.engine.workspace.workspace import Job
from splatflow.storage.location import Location
from splatflow.terrain.heights import Terrain


class Export(ABC):
    """Making one checks its options and touches nothing. Sizes are upper bounds, in bytes."""

    stages: dict[str, int]
    """The number of tasks in each stage."""
    task_bytes: int
    output_bytes: int
    scratch_bytes = 0
    files = 1
    """Shards, tiles or meshes, for an estimate of storage requests."""
    companions: Sequence[str] = ()
    """Names that are written beside the destination."""

    def __init__(self, destination: Location) -> None:
        self.destination = destination

    @abstractmethod
    def write(self, job: Job, terrain: Terrain) -> None:
        """Fill the job's staging folder."""

    def obsolete(self) -> list[str]:
        """Return the names that belong to an earlier output at the destination."""
        return []
