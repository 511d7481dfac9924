"""PMTiles version 3: an archive of map tiles that a client reads by ranges."""

import gzip
import json
import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

_HEADER = struct.Struct("<7sB11Q6B4iB2i")
_MOST_ROOT_BYTES = 16384 - _HEADER.size - 1
_LEAST_LEAF_ENTRIES = 4096
_CLUSTERED, _UNCOMPRESSED, _GZIP, _PNG = 1, 1, 2, 2


def tile_id(zoom: int, x: int, y: int) -> int:
    """Count the tiles of the zooms above, and then along a Hilbert curve."""
    number: int = (4**zoom - 1) // 3
    for bit in reversed(range(zoom)):
        right, lower = x >> bit & 1, y >> bit & 1
        number += (3 * right ^ lower) << 2 * bit
        if not lower:
            x, y = (~y, ~x) if right else (y, x)
    return number


def front(
    ids: Sequence[int], sizes: Sequence[int], zoom: int, bounds: Sequence[float], metadata: Any
) -> bytes:
    """Return all that precedes PNG tiles of zooms 0 to `zoom`, in the order of their `ids`.

    `bounds` is west, south, east and north, in degrees.
    """
    offsets = [0, *accumulate(sizes)]
    root, leaves = _directories(ids, sizes, offsets)
    sections = [root, _packed(json.dumps(metadata).encode()), leaves]
    lengths = [*map(len, sections), offsets[-1]]
    starts = accumulate(lengths, initial=_HEADER.size)
    west, south, east, north = (round(degrees * 1e7) for degrees in bounds)
    header = _HEADER.pack(
        b"PMTiles",
        3,
        *(number for span in zip(starts, lengths, strict=False) for number in span),
        *[len(ids)] * 3,
        *(_CLUSTERED, _GZIP, _UNCOMPRESSED, _PNG, 0, zoom),
        *(west, south, east, north),
        *(max(zoom - 2, 0), (west + east) // 2, (south + north) // 2),
    )
    return b"".join([header, *sections])


def _directories(
    ids: Sequence[int], sizes: Sequence[int], offsets: Sequence[int]
) -> tuple[bytes, bytes]:
    """Return the root, and the leaves that it needs to fit in the client's first read."""
    step = _LEAST_LEAF_ENTRIES
    while True:
        leaves = [
            _directory(ids[at : at + step], 1, sizes[at : at + step], offsets[at])
            for at in range(0, len(ids), step)
        ]
        if len(leaves) == 1 and len(leaves[0]) <= _MOST_ROOT_BYTES:
            return leaves[0], b""
        if len(root := _directory(ids[::step], 0, [*map(len, leaves)], 0)) <= _MOST_ROOT_BYTES:
            return root, b"".join(leaves)
        step *= 2


def _directory(ids: Sequence[int], run: int, sizes: Sequence[int], offset: int) -> bytes:
    """List entries that follow each other from `offset`. A `run` of 0 makes them directories."""
    count, gaps = len(ids), (after - before for before, after in pairwise([0, *ids]))
    return _packed(_varints([count, *gaps, *[run] * count, *sizes, offset + 1, *[0] * (count - 1)]))


def _varints(numbers: Iterable[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


def _packed(data: bytes) -> bytes:
    packed = gzip.compress(data, mtime=0)
    return packed[:9] + b"\xff" + packed[10:]  # That byte would name the operating system.
