"""Open an SPZ file. One of a single block is read when asked for; a larger one is staged now."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from splatflow.core.sizes import MIB, ceil_div
from splatflow.engine.calls import Call
from splatflow.formats.splat_values import Block
from splatflow.formats.spz.attributes import decode_spz
from splatflow.formats.spz.container import MAGIC, USUAL_WINDOW, SpzHeader, read_header, unpack
from splatflow.splats.blocks import cloud_from_parts
from splatflow.splats.sort.sizing import rows_per_block
from splatflow.splats.sources.opening import EmptyError, Opening
from splatflow.storage.location import Location, Stat
from splatflow.storage.ranged_file import as_file

_READ_BYTES = 4 * MIB


def is_spz(start: bytes) -> bool:
    with suppress(zlib.error):
        start = zlib.decompressobj(wbits=31).decompress(start, len(MAGIC))
    return start.startswith(MAGIC)


def open_spz(location: Location, found: Stat, opening: Opening) -> xr.Dataset:
    header = read_header(as_file(location, found.size), str(location))
    if not header.count:
        raise EmptyError(f"{location} is empty: it holds no splats.")
    if header.extended:
        opening.note(location, "ignored the vendor extensions")
    step = rows_per_block(56 + 12 * header.coeffs)
    parts: list[tuple[int, Callable[[], Block]]]
    if header.count <= step and header.window <= USUAL_WINDOW:
        parts = [(header.count, partial(_read_whole, location, found.size, header))]
    else:
        peak = header.window + 3 * step * max(header.widths) + 6 * _READ_BYTES
        opening.runner.budget.require(peak, f"unpacking {location}")
        folder = opening.folder(location, header.raw_bytes)
        opening.run("Unpacking", [Call(_stage, location, found.size, header, step, folder)], peak)
        parts = [
            (min(step, header.count - first), partial(_read_staged, folder, index, header))
            for index, first in enumerate(range(0, header.count, step))
        ]
    token = tokenize(location.url, found.version)
    attrs = {"render_mode": "mip"} if header.antialiased else {}
    return cloud_from_parts(
        token, parts, header.coeffs, inputs=[location], source=opening.scratch, attrs=attrs
    )


def _pieces(location: Location, size: int, header: SpzHeader, rows: int) -> Iterator[bytes]:
    return unpack(as_file(location, size, buffer=_READ_BYTES), header, str(location), rows)


def _stage(location: Location, size: int, header: SpzHeader, rows: int, folder: Location) -> None:
    for number, piece in enumerate(_pieces(location, size, header, rows)):
        table, part = divmod(number, ceil_div(header.count, rows))
        (folder / f"{part}.{table}").write(piece)


def _read_whole(location: Location, size: int, header: SpzHeader) -> Block:
    return _decode(list(_pieces(location, size, header, header.count)), header)


def _read_staged(folder: Location, part: int, header: SpzHeader) -> Block:
    return _decode(
        [(folder / f"{part}.{table}").read() for table in range(len(header.widths))], header
    )


def _decode(pieces: list[bytes], header: SpzHeader) -> Block:
    tables = [
        np.frombuffer(piece, np.uint8).reshape(-1, width)
        for piece, width in zip(pieces, header.widths, strict=True)
    ]
    return decode_spz(tables, header.fractional_bits)
