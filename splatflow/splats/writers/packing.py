"""`pack`, and the encoding that it shares with the compressed PLY writer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core.errors import warn
from splatflow.core.resources import Resources
from splatflow.core.sizes import ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply import compressed_encode
from splatflow.formats.ply.compressed import CHUNK_ROWS, MOST_COEFFS
from splatflow.formats.ply.compressed import Packed as Packed
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.datasets import from_dataset
from splatflow.splats.excess import limit_opacity
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Rows, positions_in
from splatflow.splats.sort.seam import anchor_seams
from splatflow.splats.sources.ply.compressed import CompressedFile

if TYPE_CHECKING:
    import xarray as xr

Receiver = Callable[[int, Packed], Any]


def pack(
    cloud: "xr.Dataset", *, order: str | None = None, resources: Resources | None = None
) -> Packed:
    """Return the tables that `write_cloud` would put in a compressed PLY, with no file written.

    The tables come back whole, 16 to 61 bytes per splat, on top of the memory budget.

    Args:
        order: "tight" (the default), "morton" or "keep".

    >>> packed = splatflow.pack(splatflow.open_cloud("scan.ply"))
    >>> packed.chunks.shape[1], packed.vertices.shape[1]
    (18, 4)
    """
    packer = Packer(from_dataset(cloud), order)
    plan = partial(packer.rows.plan, then=lambda _: packer.plan())
    pieces = Job(plan, inputs=packer.rows.cloud.inputs).run(resources)
    return Packed(
        np.concatenate([piece.chunks for piece in pieces]),
        np.concatenate([piece.vertices for piece in pieces]),
        np.concatenate([piece.sh for piece in pieces]) if packer.coeffs else None,
    )


@dataclass(frozen=True)
class Prepacked:
    variables: tuple[str, ...]
    words: int

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        compressed_encode.prepack(block, rows, records, slots)


def _unchanged(start: int, tables: Packed) -> Packed:
    return tables


class Packer:
    """Makes a cloud's tables, a range at a time."""

    def __init__(self, cloud: Cloud, order: str | None) -> None:
        cloud = limit_opacity(cloud)
        self.coeffs = min(cloud.coeffs, MOST_COEFFS)
        # A compressed file sits exactly on its chunks' grids, so any new chunks would add error.
        file = cloud.details(CompressedFile, cloud.variables)
        passes = file and file.coeffs == self.coeffs and not cloud.filters
        self._original = file if passes and order in (None, "keep") else None
        self.chunk_floats = len(self._original.chunks.columns) if self._original else 18
        layout = Prepacked(tuple(cloud.variables), compressed_encode.record_words(self.coeffs))
        # The tables are held twice on their way to object storage.
        sink = Sink(layout, CHUNK_ROWS, row_bytes=2 * (17 + 3 * self.coeffs))
        order = "keep" if self._original else "tight" if order is None else order
        self.rows = Arrangement(cloud, order, sink)

    def plan(self) -> Plan[list[Any]]:
        """`run(workspace, receive)` returns `receive(first_row, tables)` for each range.

        That is called in the range's task. With `by_window` a range is handed over in parts, which
        stay in cache and reuse memory.
        """
        if not (file := self._original):
            encoding = self.rows.ranges("Encoding")
            return Plan([encoding], partial(self._encode, encoding))
        ranges = file.ranges()
        task_bytes = len(ranges[0]) * self.rows.sink.row_bytes
        stage = Stage("Copying", ranges, task_bytes, requests=len(ranges) * file.requests)

        def copy(workspace: Workspace, receive: Receiver = _unchanged, **_: bool) -> list[Any]:
            return workspace.run(stage, lambda rows: Call(_copy, file, rows, receive))

        return Plan([stage], copy)

    def _encode(
        self,
        encoding: Plan[list[Any]],
        workspace: Workspace,
        receive: Receiver = _unchanged,
        by_window: bool = False,
    ) -> list[Any]:
        if self.coeffs < self.rows.cloud.coeffs:
            warn("Dropped the fourth band of harmonics: a compressed PLY stops at degree 3.")
        results = encoding.run(workspace, _encode, self.coeffs, receive, by_window)
        if lost := sum(count for count, _ in results):
            warn(
                f"{lost:,} of the splats have a position that is not finite. They were kept, with "
                "no opacity; --drop-invalid removes them."
            )
        return [result for _, received in results for result in received]


def _encode(rows: Rows, coeffs: int, receive: Receiver, by_window: bool) -> tuple[int, list[Any]]:
    windows, step = rows.order.windows(), WINDOW_ROWS if by_window else len(rows)
    lost, received = 0, []
    for start in range(0, len(rows), step):
        count = min(step, len(rows) - start)
        some = islice(windows, ceil_div(count, WINDOW_ROWS))
        tables, lost_here = compressed_encode.encode(rows.records, some, count, coeffs)
        lost += lost_here
        if rows.bulk and 0 < (bulk := rows.bulk - rows.start - start) < count:
            first = bulk - bulk % WINDOW_ROWS
            window = rows.order[start + first : start + first + WINDOW_ROWS]
            bounds, words = tables.chunks[first // CHUNK_ROWS :], tables.vertices[first:, 0]
            anchor_seams(positions_in(rows.records), window, bulk - first, bounds, words)
        received.append(receive(rows.start + start, tables))
    return lost, received


def _copy(file: CompressedFile, rows: range, receive: Receiver) -> Any:
    return receive(rows.start, file.tables(rows.start, rows.stop))
