"""The shapes that `crop` cuts with. Their surfaces count as inside."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from splatflow.core.arguments import Triple, number, parts, triple
from splatflow.core.errors import SplatflowError
from splatflow.core.jit import kernel
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import flat_rows


class CropShape(Protocol):
    def holds(self, position: Array) -> Array: ...

    def misses(self, low: Array, high: Array) -> Array: ...


class Box(NamedTuple):
    low: Triple
    high: Triple

    @classmethod
    def of(cls, box: Any) -> "Box":
        corners = parts("box", box, 2, "two corners, ((x0, y0, z0), (x1, y1, z1))")
        low, high = (triple("a box's corner", corner, finite=False) for corner in corners)
        for axis, start, stop in zip("xyz", low, high, strict=True):
            if start > stop:
                raise SplatflowError(
                    f"The box's {axis} runs backwards, from {start:.12g} to {stop:.12g}. "
                    "Give the lowest corner first, then the highest."
                )
        return cls(low, high)

    def relative_to(self, origin: Triple) -> "Box":
        # Rounded as positions are, so that a splat saved at 0.1 is on a face given as 0.1.
        with np.errstate(over="ignore"):
            low, high = (np.array(self) - origin).astype(np.float32).tolist()
        return Box(tuple(low), tuple(high))

    def holds(self, position: Array) -> Array:
        inside = np.empty(len(position), bool)
        _in_box(*flat_rows(position), np.array(self, np.float32).reshape(-1), inside)
        return inside

    def misses(self, low: Array, high: Array) -> Array:
        """Return which of these boxes have no point in common with the shape."""
        return np.asarray(((high < self.low) | (low > self.high)).any(axis=1))


class Sphere(NamedTuple):
    centre: Triple
    radius: float

    @classmethod
    def of(cls, sphere: Any) -> "Sphere":
        centre, radius = parts("sphere", sphere, 2, "a centre and a radius, ((x, y, z), radius)")
        return cls(
            triple("a sphere's centre", centre), number("A sphere's radius", radius, positive=True)
        )

    def relative_to(self, origin: Triple) -> "Sphere":
        x, y, z = (at - start for at, start in zip(self.centre, origin, strict=True))
        return Sphere((x, y, z), self.radius)

    def holds(self, position: Array) -> Array:
        inside = np.empty(len(position), bool)
        _in_sphere(*flat_rows(position), *self.centre, self.radius * self.radius, inside)
        return inside

    def misses(self, low: Array, high: Array) -> Array:
        """Return which of these boxes have no point in common with the shape."""
        x, y, z = (np.clip(self.centre, low, high) - self.centre).T
        with np.errstate(over="ignore"):
            return np.asarray(x * x + y * y + z * z > self.radius * self.radius)


@kernel
def _in_box(position: Array, stride: int, corners: Array, inside: Array) -> None:
    u = np.uint64
    x0, y0, z0, x1, y1, z1 = corners[0], corners[1], corners[2], corners[3], corners[4], corners[5]
    for row in range(len(inside)):
        at = u(row) * u(stride)
        x, y, z = position[at], position[at + u(1)], position[at + u(2)]
        inside[row] = (x >= x0) & (x <= x1) & (y >= y0) & (y <= y1) & (z >= z0) & (z <= z1)


@kernel
def _in_sphere(
    position: Array, stride: int, x0: float, y0: float, z0: float, square: float, inside: Array
) -> None:
    u = np.uint64
    for row in range(len(inside)):
        at = u(row) * u(stride)
        x, y, z = position[at] - x0, position[at + u(1)] - y0, position[at + u(2)] - z0
        inside[row] = x * x + y * y + z * z <= square
