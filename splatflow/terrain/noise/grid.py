"""OpenSimplex noise as a lazy grid."""

from functools import partial

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import ArrayLike

from splatflow.core.arguments import whole_number
from splatflow.core.arrays import Doubles
from splatflow.core.errors import SplatflowError

BLOCK_SAMPLES = 2**20
MAX_COORDINATE = 2.0**50  # beyond it a float64 cannot say where in a cell a point lies


def noise(
    x: ArrayLike,
    y: ArrayLike,
    z: ArrayLike | None = None,
    *,
    seed: int = 0,
    chunks: int | tuple[int, ...] | None = None,
) -> xr.DataArray:
    """Return OpenSimplex noise on the grid of `x`, `y` and optionally `z`, lazily.

    The values lie within -1..1 and match the other ports of the 2014 algorithm for the same seed.
    The dims are (y, x) or (z, y, x).

    Args:
        x, y, z: A number or a 1D list of them, in any order. Features are about 1 unit wide.
        seed: Any 64-bit integer.
        chunks: The side of a dask block in samples, or one for each dim.

    >>> field = noise([0, 1, 2], [0, 1], 0, seed=8675309)
    >>> field.dims
    ('z', 'y', 'x')
    >>> round(float(field.sel(x=1, y=1, z=0)), 6)
    0.464102
    """
    from splatflow.terrain.noise import opensimplex  # Or a world's first run compiles it too.

    given = {"y": y, "x": x} if z is None else {"z": z, "y": y, "x": x}
    axes = {name: _coordinates(name, values) for name, values in given.items()}
    table = opensimplex.permutation(seed_number(seed))
    sizes = tuple(values.size for values in axes.values())
    block = _block_shape(sizes) if chunks is None else block_shape(chunks, len(axes))
    indexed = [(da.from_array(axes[dim], side), dim) for dim, side in zip(axes, block, strict=True)]
    data = da.blockwise(
        *(partial(opensimplex.sample, table), "".join(axes)),
        *(item for pair in reversed(indexed) for item in pair),
        name=f"noise-{tokenize(table, axes, block)}",
        meta=np.empty((0,) * len(axes)),
        align_arrays=False,
    )
    attrs = {"seed": int(seed)}
    return xr.DataArray(data, dims=tuple(axes), coords=axes, name="noise", attrs=attrs)


def _coordinates(name: str, values: ArrayLike) -> Doubles:
    try:
        array = np.atleast_1d(np.asarray(values))
    except (TypeError, ValueError) as error:
        raise SplatflowError(f"{name} must be a number or a list of them: {error}") from error
    if array.dtype.kind not in "iuf":
        raise SplatflowError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    if array.ndim != 1 or not array.size:
        raise SplatflowError(
            f"{name} must be a number or a 1D list of at least one, not an array of shape "
            f"{array.shape}. The grid is every combination of the coordinates."
        )
    array = array.astype(np.float64)
    if not (usable := np.abs(array) <= MAX_COORDINATE).all():
        raise SplatflowError(
            f"{name} holds {array[~usable][0]}. Coordinates must be finite and within ±2**50."
        )
    return array


def _block_shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
    columns = min(sizes[-1], 1024)
    rows = min(sizes[-2], 1024 if len(sizes) == 2 else 256)
    return (BLOCK_SAMPLES // (rows * columns), rows, columns)[-len(sizes) :]


def seed_number(seed: object) -> int:
    """Accept any 64-bit seed, signed or not."""
    return whole_number("seed", seed, -(2**63), 2**64 - 1)


def block_shape(chunks: object, dims: int) -> tuple[int, ...]:
    sides = tuple(chunks) if isinstance(chunks, tuple | list) else (chunks,) * dims
    if len(sides) != dims:
        raise SplatflowError(f"chunks must be one number, or {dims} of them, not {chunks!r}.")
    return tuple(whole_number("chunks", side, 1, 2**31) for side in sides)
