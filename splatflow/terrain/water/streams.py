"""Kernels that carry a network's streams to cells of half the size."""

from typing import Any

import numpy as np
from numpy import float32, uint32
from numpy.typing import NDArray

from splatflow.core.jit import inline, kernel
from splatflow.terrain.water.network import (
    ACROSS,
    AREA,
    BOUNDLESS,
    CHANCE,
    DOWN,
    FLOOR,
    HEIGHT,
    OUTLET,
    SEA,
    UNLINKED,
    Floats,
    Links,
    X,
    Y,
)

# A stream cannot leave its cells, so one that came near their edge would run straight along it.
MARGIN = 0.25
BEND = 0.35  # the most that a link's middle moves aside, in its own lengths
MEANDER = 0.3  # and how much more, where its valley floor has the room


@inline
def _mix(bits: Any) -> Any:
    bits = uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(0x7FEB352D))
    bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(0x846CA68B))
    return uint32(bits ^ (bits >> uint32(16)))


@inline
def _drawn(row: int, column: int, key: int) -> float32:
    along = _mix(uint32(_mix(uint32(row ^ uint32(key))) + uint32(key >> 32)))
    bits = _mix(uint32(along ^ _mix(uint32(column + uint32(key >> 16)))))
    return float32(np.int32(bits >> uint32(8))) * float32(2**-24)


@kernel
def draw(out: Floats, rows: NDArray[np.uint32], columns: NDArray[np.uint32], key: int) -> None:
    """Give each cell a random number from 0 to 1, which its row, its column and `key` decide."""
    for i in range(rows.size):
        row = rows[i]
        for j in range(columns.size):
            out[i, j] = _drawn(row, columns[j], key)


@kernel
def draw_at(out: Floats, rows: NDArray[np.uint32], columns: NDArray[np.uint32], key: int) -> None:
    """Give the same numbers to a list of cells."""
    for n in range(out.size):
        out[n] = _drawn(rows[n], columns[n], key)


@inline
def _link(down: int, across: int) -> int:
    return 3 * down + across + OUTLET


@kernel
def round_corners(nodes: Floats, links: Links) -> None:
    """Move each node half way to the middle of its receiver and its largest donor."""
    rows, columns = links.shape
    xs, ys, half = nodes[X].copy(), nodes[Y].copy(), float32(0.5)
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            down, across = DOWN[links[i, j]], ACROSS[links[i, j]]
            if not (down or across):
                continue
            most = x = y = float32(0)
            for u in range(-1, 2):
                for v in range(-1, 2):
                    if links[i + u, j + v] == _link(-u, -v) and nodes[AREA, i + u, j + v] > most:
                        most = nodes[AREA, i + u, j + v]
                        x, y = float32(v) + xs[i + u, j + v], float32(u) + ys[i + u, j + v]
            if most > 0:
                x = half * (x + float32(across) + xs[i + down, j + across])
                y = half * (y + float32(down) + ys[i + down, j + across])
                nodes[X, i, j] = min(max(half * (xs[i, j] + x), MARGIN), 1 - MARGIN)
                nodes[Y, i, j] = min(max(half * (ys[i, j] + y), MARGIN), 1 - MARGIN)


@inline
def _facing(place: float, step: int, first: int) -> tuple[int, float]:
    """Move a place into those of the cells `first` and the next that lie towards `step`."""
    low, high = first + (step > 0), first + 1 - (step < 0)
    place = min(max(place, low + MARGIN), high + 1 - MARGIN)
    return int(np.floor(place)), place - np.floor(place)


@inline
def _faces(cell: int, step: int) -> bool:
    return step == 0 or (cell & 1) == (step > 0)


@inline
def _inherited(area: Any) -> Any:
    return min(float32(4) * max(area, float32(1)), BOUNDLESS)


@kernel
def split(coarse: Floats, coarse_links: Links, nodes: Floats, links: Links) -> None:
    """Put each coarse node in the fine cell under it, and lay its link along a bent path.

    A path leaves its coarse cell by one fine cell and enters its receiver's by another, where the
    two nodes do not lie there already. So it stays in those two cells, and meets no other stream.
    Its nodes take the receiver's area, which is an upper bound.
    """
    rows, columns = coarse_links.shape
    for i in range(rows):
        for j in range(columns):
            x, y = 2.0 * coarse[X, i, j], 2.0 * coarse[Y, i, j]
            a, b = 2 * i + int(y), 2 * j + int(x)
            nodes[X, a, b], nodes[Y, a, b] = x - int(x), y - int(y)
            nodes[HEIGHT, a, b], nodes[FLOOR, a, b] = coarse[HEIGHT, i, j], 2 * coarse[FLOOR, i, j]
            nodes[AREA, a, b] = _inherited(coarse[AREA, i, j])
            links[a, b] = SEA if coarse_links[i, j] == SEA else OUTLET
    # All ways out come first, since a stream that enters by one joins it there.
    for entering in range(2):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                down, across = DOWN[coarse_links[i, j]], ACROSS[coarse_links[i, j]]
                if not (down or across):
                    continue
                r, c = i + down, j + across
                x0, y0 = 2.0 * coarse[X, i, j], 2.0 * coarse[Y, i, j]
                x1, y1 = 2.0 * (across + coarse[X, r, c]), 2.0 * (down + coarse[Y, r, c])
                i0, j0 = int(y0), int(x0)
                i1 = 2 * down + int(2 * coarse[Y, r, c])
                j1 = 2 * across + int(2 * coarse[X, r, c])
                leaves = not (_faces(i0, down) and _faces(j0, across))
                enters = not (_faces(i1, -down) and _faces(j1, -across))
                if entering and not enters:
                    continue
                room = 4.0 * coarse[FLOOR, i, j]
                aside = (2.0 * coarse[CHANCE, i, j] - 1) * (BEND + MEANDER * room / (1 + room))
                aside /= 1 + room / 24  # A wide river takes no small bends.
                part, dx, dy = 1 / (1.0 + leaves + enters), x1 - x0, y1 - y0
                j_out, x_out = _facing(x0 + part * dx - aside * dy, across, 0)
                i_out, y_out = _facing(y0 + part * dy + aside * dx, down, 0)
                j_in, x_in = _facing(x1 - part * dx - aside * dy, -across, 2 * across)
                i_in, y_in = _facing(y1 - part * dy + aside * dx, -down, 2 * down)
                if not enters:
                    i_in, j_in = i1, j1
                if entering:
                    a, b, x, y, link = i_in, j_in, x_in, y_in, _link(i1 - i_in, j1 - j_in)
                else:
                    a, b, x, y, link = i_out, j_out, x_out, y_out, _link(i_in - i_out, j_in - j_out)
                    first = _link(a - i0, b - j0) if leaves else _link(i_in - i0, j_in - j0)
                    links[2 * i + i0, 2 * j + j0] = first
                    if not leaves:
                        continue
                a, b = 2 * i + a, 2 * j + b
                high, low = coarse[HEIGHT, i, j], coarse[HEIGHT, r, c]
                height = min(low + float32(part if entering else 1 - part) * (high - low), high)
                if links[a, b] == UNLINKED:
                    links[a, b], nodes[X, a, b], nodes[Y, a, b] = link, x, y
                    nodes[HEIGHT, a, b], nodes[AREA, a, b] = height, _inherited(coarse[AREA, r, c])
                    nodes[FLOOR, a, b] = 2 * min(coarse[FLOOR, i, j], coarse[FLOOR, r, c])
                else:
                    nodes[HEIGHT, a, b] = min(nodes[HEIGHT, a, b], height)
