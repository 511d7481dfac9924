"""The region that a crop kept, which a cloud carries so that its maps can end there."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned

Move = Callable[[Array], Array]

_REFINEMENTS = 3


class Outline(NamedTuple):
    """xarray can move splats behind its back, so check it against them before it is used."""

    crop_keeps: Move
    """Tells which positions the crop kept, as they were then."""
    undoing: tuple[Move, ...] = ()
    """Take the present positions back to those, in turn."""

    def keeps(self, position: Array) -> Array:
        with np.errstate(all="ignore"):
            for undo in self.undoing:
                position = undo(position)
            return self.crop_keeps(np.ascontiguousarray(position, np.float32))

    def moved(self, matrix: Array, exactly: Move | None = None) -> "Outline":
        """Follow three rows of four, or a smooth function which they come close to."""
        undo = partial(_undone, np.linalg.pinv(matrix[:, :3]), matrix[:, 3], exactly)
        return self._replace(undoing=(undo, *self.undoing))


def _undone(inverse: Array, shift: Array, exactly: Move | None, position: Array) -> Array:
    before = turned(inverse, position - shift)
    for _ in range(_REFINEMENTS) if exactly else ():
        assert exactly
        before += turned(inverse, position - exactly(before))
    return before
