"""One parallel pass over a cloud's blocks, with no sort."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.engine.blocks import reading_of
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.splats.cloud import Cloud, splat_bytes

_TEMPORARY_BYTES_PER_ROW = 48


class Scan:
    """The named variables of a cloud, with "keep" if it has any filter."""

    def __init__(self, cloud: Cloud, names: Sequence[str]) -> None:
        self._cloud, self._contents = cloud, cloud.kept_blocks(names)
        self._live, self.name = cloud.live_blocks()[0], self._contents.name
        self.rows = sum(cloud.rows[index] for index in self._live)
        if not self.rows:
            raise nothing_kept(cloud)

    def plan(
        self, name: str, tasks: int, context: PlanContext, own_bytes: int = 0, purpose: str = ""
    ) -> Plan[list[Any]]:
        """Plan a stage of at most so many `tasks`, each of which holds `own_bytes` and a block.

        `run(workspace, function, *args)` returns `function(blocks, their_first_rows, *args)`.
        """
        rows, reading = self._cloud.rows, reading_of([self._contents])
        starts, step = [0, *accumulate(rows)], ceil_div(len(self._live), tasks)
        groups = [self._live[at : at + step] for at in range(0, len(self._live), step)]
        # As for a writer: the file's bytes, and edits' results and temporaries.
        peak = own_bytes + max(rows) * (
            3 * splat_bytes(self._cloud.coeffs) + _TEMPORARY_BYTES_PER_ROW
        )
        peak = max(peak, min(own_bytes + reading.block_bytes, context.budget.most_bytes))
        held, requests = reading.held_bytes, reading.requests(0, len(self._live))
        stage = Stage(name, groups, peak, held_bytes=held, requests=requests, purpose=purpose)
        sharing = reading.plan(context, own_bytes)

        def run(workspace: Workspace, function: Callable[..., Any], *args: Any) -> list[Any]:
            def call_for(group: list[int]) -> Call:
                firsts = [starts[index] for index in group]
                return Call(function, firsts, *args, blocks=reading.stream(0, group))

            sharing.run(workspace)
            return workspace.run(stage, call_for)

        return Plan([sharing, stage], run)


def nothing_kept(cloud: Cloud) -> SplatflowError:
    if cloud.count:
        return SplatflowError(
            f"The filters keep nothing of the {cloud.count:,} splats. Loosen them."
        )
    return SplatflowError("The cloud is empty: it holds no splats.")
