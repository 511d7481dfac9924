"""Shared by decimation and levels of detail: memory needs, and merged splats in scratch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import ENVIRONMENT, WINDOW_ROWS, Cloud
from splatflow.splats.levels.table import SplatTable, merging_layout
from splatflow.splats.sort.arrange import Sink
from splatflow.splats.sort.records import Lossless
from splatflow.storage.location import Location

# Shapes, traits, sort keys and the sums of groups.
_MERGING_BYTES_PER_ROW = 300


class RecordSpan(NamedTuple):
    """Consecutive records of a scratch file."""

    file: Location
    start: int
    rows: int


class Cell(NamedTuple):
    """Up to 65,536 valid splats in a spatial order, and those that they were merged to."""

    original: RecordSpan
    merged: RecordSpan
    box: Array
    """Around the merged ones."""
    thinnest: float = 0.0
    """The least standard deviation that they may have."""


def merging_sink(cloud: Cloud, copies: float, *, with_environment: bool = False) -> Sink:
    """Return the sink of a task that takes a window at a time and holds `copies` of it."""
    marks = [ENVIRONMENT] * (with_environment and cloud.has(ENVIRONMENT))
    layout = merging_layout(cloud.columns, cloud.variables + marks)
    # Colours are averaged in float64 and then cast, which takes three copies more.
    row_bytes = _MERGING_BYTES_PER_ROW + int((copies + 3) * 4 * layout.words)
    return Sink(layout, WINDOW_ROWS, fixed_bytes=row_bytes * min(WINDOW_ROWS, cloud.count))


def read_table(pieces: Sequence[RecordSpan], layout: Lossless) -> SplatTable:
    records = np.empty((sum(piece.rows for piece in pieces), layout.words), np.uint32)
    done = 0
    for piece in pieces:
        piece.file.read_into(records[done : done + piece.rows], piece.start * 4 * layout.words)
        done += piece.rows
    return SplatTable(records, layout)


def read_pieces(pieces: Sequence[RecordSpan], layout: Lossless) -> Block:
    return read_table(pieces, layout).block()
