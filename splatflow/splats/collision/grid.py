"""The grid of voxels, its tiles, and the walker's measures in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import zstandard

from splatflow.core.sizes import ceil_div
from splatflow.formats.splat_values import Array
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

TILE, HALO = 128, 8
"""In voxels. A task works on a cubic tile, with a halo of what lies around it."""
SIDE = TILE + 2 * HALO
EYE_HEIGHT = 1.5
"""Of the SuperSplat viewer's walker, in metres."""

_WIDEST_CELL, _MOST_CELLS = 0.24, 2**22

Tile = tuple[int, int, int]
"""Along x, y and z. Arrays of voxels are indexed the other way: by z, y and x."""


class Body(NamedTuple):
    """Heights in voxels, and distances in cells. They err towards letting the walker through."""

    step: int
    head: int
    """The least room over a floor."""
    jump: int
    """The room over a floor that a jumping walker takes."""
    lid: int
    """The most room over a floor."""
    gap: int
    """An opening that air reaches through, as over a cupboard."""
    widest_hole: int
    deepest_furniture: int


@dataclass(frozen=True)
class VoxelGrid:
    """It lies along the output's axes, with y up. The plan is cut into square cells of voxels."""

    low: Array
    size: float
    shape: tuple[int, int, int]
    """Voxels along x, y and z."""
    to_output: Array
    """The 3 x 4 matrix from a cloud's positions to the output's metres."""
    room: float
    """The height that is left open over a floor."""
    growth: float
    """How many times as wide the splats count."""
    pads_furniture: bool
    """Whether low furniture is made too high for the viewer's walker to step on."""

    @property
    def to_voxels(self) -> Array:
        return np.asarray((self.to_output - np.c_[np.zeros((3, 3)), self.low]) / self.size)

    @property
    def tiles(self) -> tuple[int, int, int]:
        x, y, z = (ceil_div(side, TILE) for side in self.shape)
        return x, y, z

    @property
    def cell(self) -> int:
        """A cell's side in voxels. A large site has wider ones, which bounds their memory."""
        fine = math.floor(math.log2(_WIDEST_CELL / self.size))
        fitting = math.ceil(math.log2(self.shape[0] * self.shape[2] / _MOST_CELLS) / 2)
        return min(1 << max(fine, fitting, 0), HALO)

    @property
    def cell_size(self) -> float:
        return self.cell * self.size

    @property
    def cells(self) -> tuple[int, int]:
        """Along x and z. A cell's index is x + z * cells[0]."""
        return ceil_div(self.shape[0], self.cell), ceil_div(self.shape[2], self.cell)

    @property
    def body(self) -> Body:
        heights = max(0.45, self.cell_size), 1.5, 2.2, self.room, 0.3
        return Body(
            *(max(1, round(metres / self.size)) for metres in heights),
            *(max(2, round(metres / self.cell_size)) for metres in (6, 1.6)),
        )


def squeezed(*arrays: Array) -> bytes:
    return zstandard.compress(b"".join(np.ascontiguousarray(at).data for at in arrays), 1)


def unsqueezed(span: Span, dtype: type) -> Array:
    data = span.location.read_into(bytearray(span.size), span.start)
    return np.frombuffer(zstandard.decompress(data), dtype)


def stored(file: Location, parts: Sequence[bytes]) -> list[Span]:
    """Write the parts as one file, and return where each is."""
    file.write(*parts)
    ends = accumulate(map(len, parts))
    return [Span(file, end - len(at), len(at)) for at, end in zip(parts, ends, strict=True)]
