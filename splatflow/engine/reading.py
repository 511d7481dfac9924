"""How the tasks of a job get the blocks of its columns."""

from collections.abc import Iterable, Sequence

from splatflow.engine.calls import BlockStream
from splatflow.engine.columns import Column, recipe, sources_of
from splatflow.engine.plan import Plan, PlanContext


class Reading:
    """Makes the blocks of columns that hold no dask array, each from its own reads alone."""

    held_bytes = 0
    """What the client holds to know a user's steps."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        reads = (max(source.rows) * source.read_bytes for source in sources_of(columns))
        self.block_bytes = max(reads, default=0)
        """What it takes to make one block."""

    def plan(self, context: PlanContext, task_bytes: int) -> Plan[None]:
        """Return what must run before `stream`, in a job whose tasks hold `task_bytes` besides."""
        return Plan([], lambda workspace: None)

    def stream(self, which: int, blocks: Iterable[int]) -> BlockStream:
        """Return these blocks of one of the columns, for a `Call`."""
        return BlockStream([recipe(self._columns[which], index) for index in blocks])

    def requests(self, which: int, blocks: int) -> int:
        """Return what reading this many blocks of one of the columns asks of remote storage."""
        column = self._columns[which]
        total = sum(source.requests * len(source.rows) for source in sources_of([column]))
        return round(total * blocks / len(column.rows))
