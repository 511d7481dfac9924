"""Open an SPZ file. A small one is read lazily; a large one is first unpacked into scratch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from splatflow.core.sizes import MIB, ceil_div, cut
from splatflow.engine.calls import Call
from splatflow.engine.columns import Part
from splatflow.engine.job import Job, gathered
from splatflow.engine.plan import Stage
from splatflow.formats.splat_values import Block
from splatflow.formats.spz.attributes import decode_positions, decode_spz
from splatflow.formats.spz.container import (
    USUAL_WINDOW,
    SpzHeader,
    extensions_of,
    read_header,
    unpack,
)
from splatflow.formats.spz.extensions import SYSTEM_WITH_UP, Extensions, change_of_axes
from splatflow.place.crs import EARTH_CENTRED
from splatflow.place.globe import heading_of
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.edits.motion import Motion, matrix_of
from splatflow.splats.frames import HOLDS_A_MILLIMETRE, labelled
from splatflow.splats.sources.far import centred
from splatflow.splats.sources.probed import ProbedFile
from splatflow.splats.sources.staging import unpacking
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import requests_to_read, requests_to_write

_READ_BYTES, _HEADER_BYTES = 4 * MIB, 1 << 16
_SAMPLE_ROWS = 65_536


Opener = Callable[..., IO[bytes]]


def open_spz(found: ProbedFile) -> Cloud | Job[Cloud]:
    location, size = found.location, found.stat.size
    file = partial(as_file, location, size)
    header, unpacked = unpacked_spz(found, file, size, found.token, [location])
    extensions, sample = extensions_of(header, str(location)), np.empty((0, 3))
    if extensions.unknown:
        found.note("ignored some vendor extensions")
    if 2 ** (23 - header.fractional_bits) > HOLDS_A_MILLIMETRE and not extensions.place:
        first = next(_pieces(file, str(location), header, _SAMPLE_ROWS))
        sample = decode_positions(np.frombuffer(first, np.uint8), header.fractional_bits)
    return gathered(
        [unpacked], lambda clouds: _placed(centred(found, clouds[0], sample, 23), extensions)
    )


def unpacked_spz(
    found: ProbedFile, file: Opener, size: int, token: str, files: list[Location]
) -> tuple[SpzHeader, Cloud | Job[Cloud]]:
    """Return an SPZ's header and its values as they are. It may lie inside another file."""
    location, name = found.location, str(found.location)
    header = read_header(file(buffer=_HEADER_BYTES), name)
    if not header.count:
        raise found.empty()

    def cloud_of(parts: list[Part], **source: Any) -> Cloud:
        attrs = {"render_mode": "mip"} if header.antialiased else {}
        return Cloud.of(token, parts, header.coeffs, None, attrs, **source)

    step, reads = rows_per_block(splat_bytes(header.coeffs)), ceil_div(size, _READ_BYTES)
    reads *= requests_to_read(location)
    if header.count <= step and header.window <= USUAL_WINDOW:
        whole = header.count, partial(_read_whole, file, name, header)
        return header, cloud_of([whole], inputs=files, requests=reads)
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
        parts: list[Part] = [
            (n, partial(_read_staged, folder, index, header)) for index, n in enumerate(rows)
        ]
        requests = tables * requests_to_read(folder)
        return cloud_of(parts, inputs=[*files, *inputs], requests=requests, **source)

    return header, unpacking(
        token,
        stage_in,
        lambda _, folder, room: Call(_stage, file, name, header, step, folder),
        cloud_in,
    )


def _placed(cloud: Cloud, extensions: Extensions) -> Cloud:
    """Return the cloud on the globe if the file has a place, or with the up that it names."""
    axes, place = extensions.axes, extensions.place
    if place:
        to_earth = matrix_of(np.array(place.rotation))
        turn = to_earth @ change_of_axes(axes or "RUB", "RUB")
        placed = replace(Motion(turn, place.scale).of_cloud(cloud), origin=place.origin)
        # Its level frame is that of a trainer's PLY, where east is -x.
        heading = heading_of(place.origin, -to_earth[:, 0])
        return labelled(placed, crs=place.crs or EARTH_CENTRED, heading=heading)
    if not axes:  # Writers differ in what they leave unsaid.
        return cloud
    own_up = next((up for up, system in SYSTEM_WITH_UP.items() if system == axes), None)
    if extensions.keeps_axes and own_up:
        return labelled(cloud, up=None if extensions.is_up_guessed else own_up)
    turn = change_of_axes(axes, "RDF")
    origin = cloud.origin and tuple((turn @ cloud.origin).tolist())
    return labelled(replace(Motion(turn).of_cloud(cloud), origin=origin), up="-y")


def _pieces(file: Opener, name: str, header: SpzHeader, rows: int) -> Iterator[bytes]:
    return unpack(file(buffer=_READ_BYTES), header, name, rows)


def _stage(file: Opener, name: str, header: SpzHeader, rows: int, folder: Location) -> None:
    for number, piece in enumerate(_pieces(file, name, header, rows)):
        table, part = divmod(number, ceil_div(header.count, rows))
        (folder / f"{part}.{table}").write(piece)


def _read_whole(file: Opener, name: str, header: SpzHeader) -> Block:
    return _decode(list(_pieces(file, name, header, header.count)), header)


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
