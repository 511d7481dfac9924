"""Write `tileset.json` in pieces, so that tasks can make its subtrees."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from splatflow.storage.pieces import Piece, Span


def box_between(low: ArrayLike, high: ArrayLike) -> list[float]:
    """Return the `box` of a bounding volume that follows the axes."""
    centre, half = np.add(high, low) / 2, np.subtract(high, low) / 2
    return [*centre.tolist(), *np.diag(half).ravel().tolist()]


def tile_pieces(
    box: list[float], error: float, uri: str | None, children: Iterable[Iterable[Piece]] = ()
) -> Iterator[Piece]:
    content = {"content": {"uri": uri}} if uri else {}
    entry = {"boundingVolume": {"box": box}, "geometricError": error, **content}
    yield json.dumps(entry, separators=(",", ":"), allow_nan=False).encode()[:-1]
    closing = b"}"
    for child in children:
        yield b',"children":[\n' if closing == b"}" else b",\n"
        yield from child
        closing = b"]}"
    yield closing


def tileset_pieces(
    root: Iterable[Piece],
    error: float,
    to_earth: ArrayLike | None,
    extras: dict[str, Any],
    **members: Any,
) -> list[Piece]:
    """Wrap a root that refines by replacement.

    `error` is the cost of drawing nothing, `to_earth` is a 4x4 matrix by rows, and `extras` are
    the asset's.
    """
    placed = {} if to_earth is None else {"transform": np.ravel(to_earth, "F").tolist()}
    opening = {
        "asset": {"version": "1.1"} | ({"extras": extras} if extras else {}),
        **members,
        "geometricError": error,
        "root": {"refine": "REPLACE"} | placed,
    }
    first, *rest = root
    # The root's own members follow those above, in place of its opening brace.
    first = Span(first.location, 1, first.size - 1) if isinstance(first, Span) else first[1:]
    return [json.dumps(opening, allow_nan=False).encode()[:-2] + b",\n", first, *rest, b"}\n"]
