"""What one primitive draws, as pieces of bounded size: from indices, an SPZ or a declared box."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.sizes import ceil_div
from splatflow.formats.damage import Bytes, DamagedError, ReadContext, as_damage, natural
from splatflow.formats.spz.attributes import decode_positions
from splatflow.formats.spz.container import read_header, unpack

POINTS, LINE_LOOP, LINE_STRIP, TRIANGLES, STRIP, FAN = 0, 2, 3, 4, 5, 6
RESTARTABLE = LINE_LOOP, LINE_STRIP, STRIP, FAN
ELEMENTS_PER_PIECE = 2**17

# Positions in float32 and float64 with a flag, and the temporaries of building an index list.
_VERTEX_BYTES, _CORNER_BYTES = 37, 20


class Primitive(NamedTuple):
    """Vertices that are drawn once for each of `placements`, (count, 4, 4) float64 matrices."""

    positions: Array
    corners: Array
    """The vertices that are drawn, not yet checked against `positions`. In threes for triangles."""
    triangles: int
    points: int
    placements: Array
    declared: bool = False
    """Whether `positions` are only the middles of the faces of a box that holds the points."""


def assemble(
    positions: Array,
    indices: Array | None,
    mode: int,
    placements: Array,
    around: ReadContext,
    restart: int | None = None,
) -> Iterator[Primitive]:
    """Yield a primitive in pieces of bounded size, with strips and fans as lists of triangles.

    The index `restart` is no vertex: it ends one strip, fan or line, and the next follows.
    """

    def take(start: int, count: int) -> Array:
        return (
            np.arange(start, start + count) if indices is None else indices[start : start + count]
        )

    listed = len(positions if indices is None else indices)
    elements = listed // 3 if mode == TRIANGLES else listed - 2 if mode > TRIANGLES else listed
    hub = 0  # Where the present fan begins.
    for start in range(0, elements, ELEMENTS_PER_PIECE):
        count = min(ELEMENTS_PER_PIECE, elements - start)
        corners = take(3 * start, 3 * count) if mode == TRIANGLES else take(start, count)
        if mode > TRIANGLES:
            corners = np.stack([corners, take(start + 1, count), take(start + 2, count)], 1)
        if restart is not None and indices is not None:
            breaks = (corners == restart).reshape(count, -1)
            if mode == FAN:
                after_breaks = np.where(breaks[:, 0], np.arange(start, start + count) + 1, hub)
                hubs = np.maximum.accumulate(after_breaks)
                corners[:, 0], hub = indices[hubs], hubs[-1]
            corners = corners[~breaks.any(axis=1)]
            if not (count := len(corners)):
                continue
        elif mode == FAN:
            corners[:, 0] = take(0, 1)
        corners = corners.ravel()
        vertices = positions
        if len(corners) < len(positions) or count < elements:
            # A piece, or one of several primitives, may draw a small part of a long list.
            lowest, highest = int(corners.min()), int(corners.max())
            if lowest >= 0 and highest < len(positions):
                vertices, corners = positions[lowest : highest + 1], corners - lowest
        around.claim(
            len(vertices) * _VERTEX_BYTES + len(corners) * _CORNER_BYTES + placements.nbytes
        )
        triangles, points = count * (mode >= TRIANGLES), count * (mode == POINTS)
        yield Primitive(vertices, corners, triangles, points, placements)


def spz_points(data: Bytes, placements: Array, around: ReadContext) -> Iterator[Primitive]:
    """Decode the positions, since some tilers declare -1 to 1 as the bounds of any SPZ."""
    around.claim(len(data), kept=True)
    file, name = io.BytesIO(data), "has an SPZ that"
    with as_damage(_first_sentence):
        header = read_header(file, name)
    around.claim(header.window, kept=True)
    tables = unpack(file, header, name, ELEMENTS_PER_PIECE)
    for _ in range(ceil_div(header.count, ELEMENTS_PER_PIECE)):
        with as_damage(_first_sentence):
            table = np.frombuffer(next(tables), np.uint8)
        positions = decode_positions(table, header.fractional_bits)
        yield from assemble(positions, None, POINTS, placements, around)


def _first_sentence(message: str) -> str:
    return message.partition(". ")[0]


def undecoded(accessor: dict[str, Any], mode: int, names: Any, placements: Array) -> Primitive:
    """Count points in an unknown compression by their declared box."""
    if mode != POINTS:
        raise DamagedError(f"is compressed in a way that cannot be read ({', '.join(names):.80})")
    count = natural(accessor["count"], "an accessor's count")
    if "min" not in accessor:
        return Primitive(np.empty((0, 3), np.float32), np.arange(0), 0, count, placements)
    box = np.array([accessor["min"], accessor["max"]], np.float32).reshape(2, 3)
    # Some point touches each face, but none need be near a corner.
    middles = np.where(np.eye(3, dtype=bool), box[:, None], box.mean(axis=0)).reshape(6, 3)
    return Primitive(middles, np.arange(6), 0, count, placements, declared=True)
