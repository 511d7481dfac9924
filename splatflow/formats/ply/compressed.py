"""The tables of a PlayCanvas `.compressed.ply`, and their decoding."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.ply.header import Element, Property, format_header
from splatflow.formats.splat_values import SH_C0, Array, Block, logit_of

CHUNK_ROWS = 256
MOST_COEFFS = 15
CHUNK_PROPERTIES = tuple(
    f"{end}_{name}"
    for names in (("x", "y", "z"), ("scale_x", "scale_y", "scale_z"), ("r", "g", "b"))
    for end in ("min", "max")
    for name in names
)
VERTEX_PROPERTIES = ("packed_position", "packed_rotation", "packed_scale", "packed_color")

_LOGITS = logit_of(np.arange(256) / 255)
_HARMONICS = np.array([-4, *((np.arange(1, 255) + 0.5) / 32 - 4), 4], np.float32)


@dataclass(frozen=True, eq=False)
class Packed:
    """The tables of a compressed PLY, as a renderer uploads them.

    Attributes:
        chunks: float32, a row for each 256 splats: minimum and maximum of position, of log scale
            and of colour, 18 columns in all. An older file that passes through has the first 12.
        vertices: uint32, a row per splat: packed position, rotation, scale and colour.
        sh: uint8, a row per splat: all of red, then green, then blue. None without harmonics.
    """

    chunks: Array
    vertices: Array
    sh: Array | None


def compressed_header(
    count: int, coeffs: int, comments: Iterable[str], chunk_floats: int = 18
) -> bytes:
    elements = [
        ("chunk", -(-count // CHUNK_ROWS), "f4", CHUNK_PROPERTIES[:chunk_floats]),
        ("vertex", count, "u4", VERTEX_PROPERTIES),
    ]
    if coeffs:
        elements.append(("sh", count, "u1", tuple(f"f_rest_{i}" for i in range(3 * coeffs))))
    return format_header(
        comments,
        (
            Element(name, rows, [Property(each, kind) for each in names])
            for name, rows, kind, names in elements
        ),
    )


def decode(packed: Packed) -> Block:
    count = len(packed.vertices)
    bounds = np.empty((len(packed.chunks), 18))
    bounds[:, 12:] = (0, 0, 0, 1, 1, 1)
    with np.errstate(invalid="ignore"):
        bounds[:, : packed.chunks.shape[1]] = packed.chunks
    rows = np.empty((count, 14), np.float32)
    _decode(bounds, np.require(packed.vertices, np.uint32, ["C", "A", "W"]), _LOGITS, rows)
    block = {
        "position": rows[:, 0:3],
        "log_scale": rows[:, 3:6],
        "sh_dc": rows[:, 6:9],
        "rotation": rows[:, 9:13],
        "opacity_logit": rows[:, 13],
    }
    if packed.sh is not None:
        block["sh_rest"] = _HARMONICS[packed.sh].reshape(count, 3, -1)
    return block


@inline
def _between(low: float, high: float, word: int, shift: int, top: int) -> float:
    fraction = ((word >> shift) & top) / top
    return low * (1 - fraction) + high * fraction


@kernel
def _decode(bounds: Array, vertices: Array, logits: Array, rows: Array) -> None:
    for i in range(len(vertices)):
        box, row = bounds[i // CHUNK_ROWS], rows[i]
        position, rotation = int(vertices[i, 0]), int(vertices[i, 1])
        scale, colour = int(vertices[i, 2]), int(vertices[i, 3])
        for axis in range(3):
            shift = 21 if axis == 0 else 11 if axis == 1 else 0
            top = 1023 if axis == 1 else 2047
            row[axis] = _between(box[axis], box[3 + axis], position, shift, top)
            row[3 + axis] = _between(box[6 + axis], box[9 + axis], scale, shift, top)
            shade = _between(box[12 + axis], box[15 + axis], colour, 24 - 8 * axis, 255)
            row[6 + axis] = (shade - 0.5) / SH_C0
        largest, rest = rotation >> 30, 1.0
        for k in range(3):
            part = (((rotation >> (20 - 10 * k)) & 1023) / 1023 - 0.5) * 2**0.5
            row[9 + k + (k >= largest)] = part
            rest -= part * part
        row[9 + largest] = np.sqrt(rest) if rest > 0 else 0.0
        row[13] = logits[colour & 255]
