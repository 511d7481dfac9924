"""Open a PlayCanvas compressed PLY."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches, ceil_div
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.ply.compressed import (
    CHUNK_PROPERTIES,
    CHUNK_ROWS,
    VERTEX_PROPERTIES,
    Packed,
    decode,
)
from splatflow.formats.ply.header import Element, Header
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.limits import box_around, with_limits
from splatflow.splats.sources.far import centred, lies_far
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

_SAMPLE_PLACES = 8


@dataclass(frozen=True)
class ElementTable:
    offset: int
    dtype: str
    width: int
    columns: tuple[int, ...]
    """Where each of the format's properties is in a row of this file."""

    def read(self, location: Location, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, self.width), self.dtype)
        location.read_into(rows, self.offset + start * rows.strides[0])
        rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
        return rows if self.columns == tuple(range(self.width)) else rows.take(self.columns, axis=1)


@dataclass(frozen=True)
class CompressedFile:
    location: Location
    count: int
    chunks: ElementTable
    vertices: ElementTable
    sh: ElementTable | None

    @property
    def coeffs(self) -> int:
        return len(self.sh.columns) // 3 if self.sh else 0

    @property
    def requests(self) -> int:
        """To remote storage, per block."""
        return (2 + bool(self.sh)) * requests_to_read(self.location)

    def tables(self, start: int, stop: int) -> Packed:
        """Read the rows from `start`, which begins a chunk."""
        return Packed(
            self.chunks.read(self.location, start // CHUNK_ROWS, ceil_div(stop, CHUNK_ROWS)),
            self.vertices.read(self.location, start, stop),
            self.sh.read(self.location, start, stop) if self.sh else None,
        )

    def block(self, start: int, stop: int) -> Block:
        return decode(self.tables(start, stop))

    def limits(self) -> Array:
        """Return each block's box, from its chunks' corners."""
        boxes = []
        for rows in self.ranges():
            chunks = rows.start // CHUNK_ROWS, ceil_div(rows.stop, CHUNK_ROWS)
            corners = self.chunks.read(self.location, *chunks)[:, :6].reshape(-1, 3)
            boxes.append(box_around(corners))
        return np.array(boxes)

    def ranges(self) -> list[range]:
        return batches(self.count, rows_per_block(splat_bytes(self.coeffs)))


def is_compressed(header: Header) -> bool:
    vertex = header.element("vertex")
    return vertex is not None and "packed_position" in vertex.names


def open_compressed_ply(found: ProbedFile, header: Header) -> Cloud:
    location = found.location
    chunk, vertex, sh = (header.element(name) for name in ("chunk", "vertex", "sh"))
    assert vertex is not None
    damaged = f"{location} is a damaged compressed PLY"
    if chunk is None or chunk.count < ceil_div(vertex.count, CHUNK_ROWS):
        raise SplatflowError(
            f"{damaged}: its {vertex.count:,} splats need {ceil_div(vertex.count, CHUNK_ROWS):,} "
            f"chunks, but it has {chunk.count if chunk else 0:,}. Export it again."
        )
    if header.byte_order == "=" or any(element.has_lists for element in header.elements):
        raise SplatflowError(f"{damaged}: it must be binary and hold no lists. Export it again.")
    sh = sh if sh and sh.properties else None
    if sh and (sh.count != vertex.count or len(sh.properties) not in (9, 24, 45)):
        raise SplatflowError(
            f"{damaged}: its harmonics are {sh.count:,} rows of {len(sh.properties)}, and should "
            f"be {vertex.count:,} rows of 9, 24 or 45. Export it again."
        )

    def table(element: Element, kind: str, names: tuple[str, ...]) -> ElementTable:
        if missing := [name for name in names if name not in element.names]:
            raise SplatflowError(
                f"{damaged}: its {element.name} lacks {missing[0]}. Export it again."
            )
        if any(prop.type != kind for prop in element.properties):
            raise SplatflowError(f"{damaged}: its {element.name} must hold only {np.dtype(kind)}.")
        columns = tuple(map(element.names.index, names))
        return ElementTable(
            header.offset_of(element), header.byte_order + kind, len(element.names), columns
        )

    file = CompressedFile(
        location,
        vertex.count,
        table(chunk, "f4", CHUNK_PROPERTIES[: 18 if "min_r" in chunk.names else 12]),
        table(vertex, "u4", VERTEX_PROPERTIES),
        table(sh, "u1", tuple(f"f_rest_{i}" for i in range(len(sh.names)))) if sh else None,
    )
    parts = [(len(rows), partial(file.block, rows.start, rows.stop)) for rows in file.ranges()]
    origin, attrs = parse_comments(header.comments, found.location)
    source = {"inputs": found.inputs, "requests": file.requests, "details": file}
    cloud = Cloud.of(found.token, parts, file.coeffs, origin, attrs, keeps=found.keeps, **source)
    return centred(found, with_limits(cloud, file.limits), _sample(file, found.start))


def _sample(file: CompressedFile, start: bytes) -> Array:
    """Return corners of chunks: of those that came with the header, unless they lie far."""
    table, total = file.chunks, ceil_div(file.count, CHUNK_ROWS)
    held = start[table.offset :]
    count = min(total, len(held) // (4 * table.width))
    first = np.frombuffer(held, table.dtype, count * table.width).reshape(count, table.width)
    if not lies_far(corners := first[:, table.columns[:6]].reshape(-1, 3)):
        return corners
    places = np.unique(np.linspace(0, total - 1, _SAMPLE_PLACES).astype(int)).tolist()
    return np.vstack([table.read(file.location, at, at + 1)[:, :6] for at in places]).reshape(-1, 3)
