"""`pack`, and the encoding that it shares with the compressed PLY writer."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import warn
from splatflow.core.sizes import ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.dask_arrays import inputs_of
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.folders import TemporaryScratch
from splatflow.formats.ply import compressed_encode
from splatflow.formats.ply.compressed import CHUNK_ROWS, MOST_COEFFS
from splatflow.formats.ply.compressed import Packed as Packed
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.blocks import source_if_unedited
from splatflow.splats.schema import checked, coeffs_in, splat_variables
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Rows
from splatflow.splats.sort.sizing import WINDOW_ROWS
from splatflow.splats.sources.ply.compressed import CompressedFile

Receiver = Callable[[int, Packed], Any]


def pack(
    cloud: xr.Dataset, *, order: str | None = None, resources: Resources | None = None
) -> Packed:
    """Return the tables that `write_cloud` would put in a compressed PLY, with no file written.

    The tables come back whole, 16 to 61 bytes a splat, on top of the memory budget.

    Args:
        order: "tight" (the default), "morton" or "keep".

    >>> packed = splatflow.pack(splatflow.open_cloud("scan.ply"))
    >>> packed.chunks.shape[1], packed.vertices.shape[1]
    (18, 4)
    """
    cloud = checked(cloud)
    packer = Packer(cloud, order)
    with (
        Runner(resources, inputs=inputs_of(cloud)) as runner,
        TemporaryScratch(resources) as scratch,
    ):
        if runner.cluster and packer.arrangement.sorts:
            runner.cluster.check_shared(
                [scratch.folder], "Give a scratch that every worker reaches."
            )
        packer.arrangement.survey(runner, scratch.folder)
        pieces = packer.run(runner, _unchanged)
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


class Packer:
    """Makes a checked cloud's tables, a range at a time."""

    def __init__(self, cloud: xr.Dataset, order: str | None) -> None:
        self.coeffs = min(coeffs_in(cloud), MOST_COEFFS)
        self._drops_a_band = coeffs_in(cloud) > MOST_COEFFS
        variables = splat_variables(cloud)
        # A compressed file sits exactly on its chunks' grids, so any new chunks would add error.
        file = source_if_unedited(cloud, CompressedFile, variables)
        passes = file and file.coeffs == self.coeffs and "keep" not in cloud.variables
        self.original = file if passes and order in (None, "keep") else None
        self.chunk_floats = len(self.original.chunks.columns) if self.original else 18
        layout = Prepacked(tuple(variables), compressed_encode.record_words(self.coeffs))
        # The tables are held twice on their way to object storage.
        sink = Sink(layout, CHUNK_ROWS, row_bytes=2 * (17 + 3 * self.coeffs))
        order = "keep" if self.original else "tight" if order is None else order
        self.arrangement = Arrangement(cloud, order, sink)

    def run(self, runner: Runner, receive: Receiver, by_window: bool = False) -> list[Any]:
        """Return `receive(first_row, tables)` for each range, called in its task.

        With `by_window` a range is handed over in parts, which stay in cache and reuse memory.
        """
        if file := self.original:
            return runner.run(
                "Copying", [Call(_copy, file, *rows, receive) for rows in file.ranges()]
            )
        if self._drops_a_band:
            warn("Dropped the fourth band of harmonics: a compressed PLY stops at degree 3.")
        results = self.arrangement.run("Encoding", _encode, self.coeffs, receive, by_window)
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
        received.append(receive(rows.start + start, tables))
    return lost, received


def _copy(file: CompressedFile, start: int, stop: int, receive: Receiver) -> Any:
    return receive(start, file.tables(start, stop))


def _unchanged(start: int, tables: Packed) -> Packed:
    return tables
