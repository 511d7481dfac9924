"""A splat's opacity, size and colour in natural units, from the values as they are trained."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from splatflow.formats.splat_values import EXCESS, SH_C0, Array, Block, excess_in
from splatflow.splats.datasets import from_dataset

if TYPE_CHECKING:
    import xarray as xr


def opacity(cloud: "xr.Dataset") -> "xr.DataArray":
    """Return each splat's opacity, lazily. It passes 1 only in a cloud with `opacity_excess`.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> solid = splatflow.keep_where(cloud, splatflow.opacity(cloud) > 0.05)
    """
    return _quantity("opacity", opacity_in, cloud, "opacity_logit", {})


def scale(cloud: "xr.Dataset") -> "xr.DataArray":
    """Return each splat's standard deviation along its largest axis, in world units, lazily.

    >>> splatflow.scale(splatflow.open_cloud("scan.ply")).dims
    ('splat',)
    """
    return _quantity("scale", scale_in, cloud, "log_scale", {})


def colour(cloud: "xr.Dataset") -> "xr.DataArray":
    """Return each splat's red, green and blue without the higher harmonics, lazily.

    Black is 0 and white is 1. Trained values can pass either, and are not clamped.

    >>> splatflow.colour(splatflow.open_cloud("scan.ply")).dims
    ('splat', 'channel')
    """
    return _quantity("colour", colour_in, cloud, "sh_dc", {"channel": 3})


def opacity_in(block: Block) -> Array:
    with np.errstate(all="ignore"):
        share = np.asarray(1 / (1 + np.exp(-block["opacity_logit"])))
    return share + excess_in(block) if EXCESS in block else share


def scale_in(block: Block) -> Array:
    x, y, z = block["log_scale"].T
    with np.errstate(all="ignore"):
        return np.asarray(np.exp(np.maximum(np.maximum(x, y), z)))


def colour_in(block: Block, channel: int | slice = slice(None)) -> Array:
    with np.errstate(all="ignore"):
        return 0.5 + SH_C0 * block["sh_dc"][:, channel]


def _quantity(
    name: str,
    function: Callable[[Block], Array],
    cloud: "xr.Dataset",
    variable: str,
    sides: dict[str, int],
) -> "xr.DataArray":
    import xarray as xr

    from splatflow.engine.dask_arrays import to_dask

    column = from_dataset(cloud).mapped(function, [variable], np.float32, tuple(sides.values()))
    return xr.DataArray(to_dask([column])[0], dims=("splat", *sides), name=name)
