"""Binary PLY rows that hold lists, where a row's place is known only by walking those before it."""

import numpy as np

from splatflow.core.jit import kernel
from splatflow.formats.ply.header import Element
from splatflow.formats.splat_values import Array


def steps_of(element: Element, byte_order: str) -> Array:
    """Describe a row as (plain bytes, then a list's length and item sizes, and if big-endian)."""
    steps, plain = [], 0
    for prop in element.properties:
        if prop.length_type:
            steps.append((plain, int(prop.length_type[1]), int(prop.type[1]), byte_order == ">"))
            plain = 0
        else:
            plain += int(prop.type[1])
    return np.array([*steps, (plain, 0, 0, False)], np.int64)


def measure(data: Array, steps: Array, most: int) -> tuple[int, int]:
    """Return how many whole rows begin `data`, up to `most`, and their size in bytes."""
    return _walk(data, steps, most, np.empty(0, np.uint8))


def without_lists(data: Array, steps: Array, most: int) -> Array:
    """Return the plain properties of the same rows, as uint8 with a row each."""
    plain = np.empty((most, steps[:, 0].sum()), np.uint8)
    return plain[: _walk(data, steps, most, plain.reshape(-1))[0]]


@kernel
def _walk(data: Array, steps: Array, most: int, plain: Array) -> tuple[int, int]:
    size, end, written = len(data), 0, 0
    for row in range(most):
        at = end
        for step in range(len(steps)):
            kept, digits, item = steps[step, 0], steps[step, 1], steps[step, 2]
            if at + kept + digits > size:
                return row, end
            if len(plain):
                for k in range(kept):
                    plain[written + k] = data[at + k]
                written += kept
            at += kept
            length = 0
            for k in range(digits):
                length = 256 * length + data[at + (k if steps[step, 3] else digits - 1 - k)]
                if length > size:
                    return row, end
            at += digits + length * item
        end = at
    return most, end
