"""What the writers of SPZ, `.splat` and SOG share: valid splats only, and saying what was lost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.written import Written
from splatflow.formats.splat_values import Block, Clamped
from splatflow.splats.cloud import Cloud
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import valid_rows

_SLICE_ROWS = 8192
"""Few enough that an encoder's temporaries stay in the cache."""


@dataclass(frozen=True)
class Tally:
    """What a task wrote. Tasks drop invalid splats themselves, which saves a pass."""

    count: int
    clamped: dict[str, int] = field(default_factory=dict)
    reach: float = 0.0
    """The largest magnitude of a coordinate."""


def sliced_sink(cloud: Cloud, row_bytes: int) -> Sink:
    """Return the sink of a task that encodes `valid_slices` to `row_bytes` per splat."""
    layout = Lossless.of(cloud.columns, cloud.variables)
    return Sink(layout, row_bytes=row_bytes, fixed_bytes=_SLICE_ROWS * 20 * layout.words)


def only_valid(block: Block) -> Block:
    """Drop invalid splats in place, a variable at a time."""
    if not (valid := valid_rows(block)).all():
        for name, values in block.items():
            block[name] = values[valid]
    return block


def valid_slices(rows: Rows) -> Iterator[Block]:
    for start in range(0, len(rows), _SLICE_ROWS):
        yield only_valid(rows.block(start, start + _SLICE_ROWS))


def valid_count(tallies: Sequence[Tally]) -> int:
    if not (count := sum(tally.count for tally in tallies)):
        raise SplatflowError("Every splat is invalid, so there is nothing to write.")
    return count


def written(rows: Arrangement, tallies: Sequence[Tally], format_name: str) -> Written:
    """Say what the format could not hold, and return the writer's result."""
    if invalid := rows.count - (count := valid_count(tallies)):
        warn(f"Dropped {invalid:,} invalid splats, which {format_name} cannot hold.")
    clamped: Clamped = sum((Counter(tally.clamped) for tally in tallies), Counter())
    if clamped:
        causes = "; ".join(f"{splats:,} with {what}" for what, splats in sorted(clamped.items()))
        warn(f"Splats were clamped to what {format_name} holds: {causes}. A .ply holds any value.")
    return rows.written(count)
