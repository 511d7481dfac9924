"""Open an SPZ file. One of a single block is read when asked for; a larger one is staged now."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.sizes import MIB, ceil_div, cut
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Stage
from splatflow.formats.splat_values import Block
from splatflow.formats.spz.attributes import decode_spz
from splatflow.formats.spz.container import USUAL_WINDOW, SpzHeader, read_header, unpack
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.sources.found import Found
from splatflow.splats.sources.staging import unpacking
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import requests_to_read, requests_to_write

_READ_BYTES = 4 * MIB


def open_spz(found: Found) -> Cloud | Job[Cloud]:
    location, size = found.location, found.stat.size
    header = read_header(as_file(location, size), str(location))
    if not header.count:
        raise found.empty()
    if header.extended:
        found.note("ignored the vendor extensions")
    attrs = {"render_mode": "mip"} if header.antialiased else {}
    cloud_of = partial(Cloud.of, found.token, coeffs=header.coeffs, attrs=attrs)
    step, reads = rows_per_block(splat_bytes(header.coeffs)), ceil_div(size, _READ_BYTES)
    reads *= requests_to_read(location)
    if header.count <= step and header.window <= USUAL_WINDOW:
        parts = [(header.count, partial(_read_whole, location, size, header))]
        return cloud_of(parts, inputs=[location], requests=reads)
    rows, tables = cut(header.count, step), len(header.widths)

    def stage_in(scratch: Location) -> Stage:
        return Stage(
            "Unpacking",
            [location],
            header.window + 3 * step * max(header.widths) + 6 * _READ_BYTES,
            scratch_bytes=header.raw_bytes,
            requests=reads + len(rows) * tables * requests_to_write(scratch),
            purpose=f"unpacking {location}",
        )

    def cloud_in(folder: Location, inputs: list[Location], **source: Any) -> Cloud:
        parts = [(n, partial(_read_staged, folder, index, header)) for index, n in enumerate(rows)]
        requests = tables * requests_to_read(folder)
        return cloud_of(parts, inputs=[location, *inputs], requests=requests, **source)

    return unpacking(
        found.token,
        stage_in,
        lambda _, folder, room: Call(_stage, location, size, header, step, folder),
        cloud_in,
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
