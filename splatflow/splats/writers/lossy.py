"""Shared by the lossy writers: drop invalid splats, encode the rest, and report clamping."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.written import Written
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block, Clamped
from splatflow.splats.cloud import Cloud
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import only_valid
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span
from splatflow.storage.requests import requests_to_write

Encoder = Callable[[Block], tuple[list[Array], Clamped]]
"""Turns valid splats into rows of each of a format's tables. It may drop some from the block."""

_SLICE_ROWS = 8192
"""Few enough that an encoder's temporaries stay in the cache."""


@dataclass(frozen=True)
class WriteCounts:
    """What a task wrote. Tasks drop invalid splats themselves, which saves a pass."""

    count: int
    clamped: dict[str, int] = field(default_factory=dict)
    box: Array | None = None
    """Around an `encoding`'s first table, if that holds positions as floats."""
    spared: int = 0
    """Those of `count` that coarseness left out."""


def sliced_sink(cloud: Cloud, row_bytes: int) -> Sink:
    """Return the sink of a task that is an `encoding` to `row_bytes` per splat."""
    layout = Lossless.of(cloud.columns, cloud.variables)
    return Sink(layout, row_bytes=row_bytes, fixed_bytes=_SLICE_ROWS * 20 * layout.words)


def encoding(
    rows: Arrangement, encode: Encoder, row_bytes: int, context: PlanContext
) -> Plan[tuple[list[list[Span]], Sequence[WriteCounts]]]:
    """Plan the tables of all valid splats, in scratch. Each comes back as a span per range."""
    writes = sum(requests_to_write(context.scratch, len(at) * row_bytes) for at in rows.spans())
    stages = rows.ranges("Encoding", scratch_bytes=rows.count * row_bytes, requests=writes)

    def run(workspace: Workspace) -> tuple[list[list[Span]], Sequence[WriteCounts]]:
        step = max(_SLICE_ROWS, rows.sink.granule)
        ranges = stages.run(workspace, _encode, encode, step, workspace.folder("encoded"))
        spans, tallies = zip(*ranges, strict=True)
        return [[at for at in table if at.size] for table in zip(*spans, strict=True)], tallies

    return Plan([stages], run)


def _encode(
    rows: Rows, encode: Encoder, step: int, folder: Location
) -> tuple[list[Span], WriteCounts]:
    slices, count, kept, clamped, corners = [], 0, 0, Clamped(), []
    for start in range(0, len(rows), step):
        block = only_valid(rows.block(start, start + step))
        valid = len(block["position"])
        tables, more = encode(block)
        slices.append(tables)
        count, kept, clamped = count + valid, kept + len(block["position"]), clamped + more
        if tables[0].dtype.kind == "f" and len(along := np.asfortranarray(tables[0])):
            corners += [along.min(axis=0), along.max(axis=0)]
    by_table, file = list(zip(*slices, strict=True)), folder / str(rows.start)
    file.write(*chain(*by_table))
    ends = accumulate((sum(piece.nbytes for piece in table) for table in by_table), initial=0)
    box = np.array([np.min(corners, axis=0), np.max(corners, axis=0)]) if corners else None
    tally = WriteCounts(count, dict(clamped), box, count - kept)
    return [Span(file, a, b - a) for a, b in pairwise(ends)], tally


def box_of(tallies: Sequence[WriteCounts]) -> Array:
    corners = np.vstack([tally.box for tally in tallies if tally.box is not None])
    return np.array([corners.min(axis=0), corners.max(axis=0)])


def valid_count(tallies: Sequence[WriteCounts]) -> int:
    if not (count := sum(tally.count for tally in tallies)):
        raise SplatflowError("Every splat is invalid, so there is nothing to write.")
    return count


def warn_of_invalid(count: int, format_name: str) -> None:
    if count:
        warn(f"Dropped {count:,} invalid splats, which {format_name} cannot hold.")


def written(rows: Arrangement, tallies: Sequence[WriteCounts], format_name: str) -> Written:
    """Say what the format could not hold, and return the writer's result."""
    warn_of_invalid(rows.count - (count := valid_count(tallies)), format_name)
    clamped: Clamped = sum((Counter(tally.clamped) for tally in tallies), Counter())
    if clamped:
        causes = "; ".join(f"{splats:,} with {what}" for what, splats in sorted(clamped.items()))
        warn(f"Splats were clamped to what {format_name} holds: {causes}. A .ply holds any value.")
    result = rows.written(count)
    if spared := sum(tally.spared for tally in tallies):
        return replace(
            result, count=count - spared, dropped={**result.dropped, "coarseness": spared}
        )
    return result
