"""Compress SPZ's tables into its file. The bytes do not depend on where the ranges ended."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.spz import container
from splatflow.formats.spz.container import SpzHeader
from splatflow.formats.spz.encode import encode_positions
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, recut, size_of, spilled, viewed
from splatflow.storage.requests import requests_to_read

_FLOAT_POSITION_BYTES = 12
_PIECE_BYTES = _FLOAT_POSITION_BYTES << 18


def table_widths(header: SpzHeader) -> list[int]:
    """Positions wait as floats, since their precision depends on them all."""
    return [_FLOAT_POSITION_BYTES, *header.widths[1:]]


def packing(
    header: SpzHeader,
    is_coarse: bool,
    ranges: Sequence[range],
    is_held: bool,
    destination: Location,
    context: PlanContext,
) -> Plan[None]:
    """Plan the file from the tables of these `ranges`: `run(workspace, tables)`.

    If the tables are held in memory, so is what they are compressed to. `run` empties `tables`.
    """
    widths, is_zstd = table_widths(header), header.version == 4
    if is_zstd:
        pieces = sum(ceil_div(len(at) * width, _PIECE_BYTES) for at in ranges for width in widths)
        tasks, reads = len(widths), pieces
    else:
        tasks = pieces = sum(ceil_div(header.count * width, _PIECE_BYTES) for width in widths)
        reads = pieces + (len(ranges) - 1) * len(widths)
    stage = Stage(
        "Compressing",
        range(tasks),
        container.PACK_BYTES,
        held_bytes=is_held * (header.count * sum(widths) + header.raw_bytes),
        scratch_bytes=0 if is_held else header.raw_bytes,
        requests=(reads + pieces) * requests_to_read(context.scratch),
        resumable=not is_held,
        purpose="compressing SPZ",
    )
    file = joining(destination, header.count * (16 + header.coeffs), pieces, context)

    def run(workspace: Workspace, tables: list[list[Piece]]) -> None:
        folder = None if is_held else workspace.folder("packed")
        if is_zstd:
            packed = _as_zstd(workspace, stage, header, tables, folder, is_coarse)
        else:
            packed = _as_gzip(workspace, stage, header, tables, folder)
        tables.clear()  # So that the file can have their pages.
        file.run(workspace, packed)

    return Plan([stage, file], run)


def _raw(pieces: Sequence[Piece], header: SpzHeader, table: int) -> memoryview:
    if table:
        return viewed(pieces)
    position = np.frombuffer(viewed(pieces), np.float32).reshape(-1, 3)
    return encode_positions(position, header.fractional_bits).reshape(-1).data


def _kept(packed: bytes | memoryview, folder: Location | None, name: str) -> Piece:
    return packed if folder is None else spilled(folder / name, packed)


def _as_zstd(
    workspace: Workspace,
    stage: Stage,
    header: SpzHeader,
    tables: list[list[Piece]],
    folder: Location | None,
    is_coarse: bool,
) -> list[Piece]:
    efforts = container.zstd_efforts(header, is_coarse)
    # dask starts a few tasks from the last, and the largest table must not wait.
    order = sorted(range(len(tables)), key=header.widths.__getitem__)
    calls = [Call(_zstd, tables[at], header, at, efforts[at], folder) for at in order]
    by_table = dict(zip(order, workspace.run(replace(stage, tasks=calls)), strict=True))
    streams = [by_table[at] for at in range(len(tables))]
    sizes = [sum(map(size_of, stream)) for stream in streams]
    return [container.header_bytes(header, sizes), *chain(*streams)]


def _zstd(
    pieces: list[Piece],
    header: SpzHeader,
    table: int,
    effort: container.ZstdEffort,
    folder: Location | None,
) -> list[Piece]:
    raw = (_raw(part, header, table) for piece in pieces for part in recut([piece], _PIECE_BYTES))
    packed = container.zstd_stream(raw, header.count * header.widths[table], effort)
    return [_kept(piece, folder, f"{table}-{at}") for at, piece in enumerate(packed) if piece]


def _as_gzip(
    workspace: Workspace,
    stage: Stage,
    header: SpzHeader,
    tables: list[list[Piece]],
    folder: Location | None,
) -> list[Piece]:
    calls = [
        Call(_deflate, part, header, table, at, folder)
        for table, pieces in enumerate(tables)
        for at, part in enumerate(recut(pieces, _PIECE_BYTES))
    ]
    ends = container.header_bytes(header), header.extensions
    first, last = (container.deflate_piece(memoryview(end)) for end in ends)
    packed, notes = zip(first, *workspace.run(replace(stage, tasks=calls)), last, strict=True)
    head, tail = container.gzip_frame(notes)
    return [head, *packed, tail]


def _deflate(
    pieces: list[Piece], header: SpzHeader, table: int, at: int, folder: Location | None
) -> tuple[Piece, container.Deflated]:
    packed, note = container.deflate_piece(_raw(pieces, header, table))
    return _kept(packed, folder, f"{table}-{at}"), note
