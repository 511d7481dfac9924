"""What a cloud is: its variables, their shapes, and its place in the world."""

from typing import Any

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import COEFFS_BY_DEGREE

DIMS = {
    "position": ("splat", "axis"),
    "log_scale": ("splat", "axis"),
    "rotation": ("splat", "quat"),
    "sh_dc": ("splat", "channel"),
    "sh_rest": ("splat", "channel", "coeff"),
    "opacity_logit": ("splat",),
}
SIZES = {"axis": 3, "quat": 4, "channel": 3}


def checked(cloud: xr.Dataset) -> xr.Dataset:
    """Return the cloud with `splat` first in every variable, or say how it breaks the schema."""
    if not isinstance(cloud, xr.Dataset):
        raise SplatflowError(
            "A cloud is an xarray.Dataset, such as open_cloud returns, "
            f"not a {type(cloud).__name__}."
        )
    if "sh_rest" in cloud and cloud.sizes.get("coeff") == 0:
        cloud = cloud.drop_vars("sh_rest")
    for name, dims in {**DIMS, "keep": ("splat",)}.items():
        if name not in cloud.variables:
            if name in ("sh_rest", "keep"):
                continue
            raise SplatflowError(f"The cloud lacks the variable {name!r}, over {dims}.")
        variable = cloud.variables[name]
        if set(variable.dims) != set(dims):
            raise SplatflowError(
                f"The cloud's {name!r} is over {variable.dims}, but must be over {dims}."
            )
        if variable.dtype.kind not in ("b" if name == "keep" else "fiu"):
            wanted = "booleans" if name == "keep" else "numbers"
            raise SplatflowError(
                f"The cloud's {name!r} holds {variable.dtype}, but must hold {wanted}."
            )
    for dim, size in SIZES.items():
        if cloud.sizes[dim] != size:
            raise SplatflowError(
                f"The cloud's dimension {dim!r} has {cloud.sizes[dim]} entries, not {size}."
            )
    if coeffs_in(cloud) not in COEFFS_BY_DEGREE:
        raise SplatflowError(
            f"The cloud's sh_rest has {coeffs_in(cloud)} coefficients a channel; "
            "degrees 1 to 4 have 3, 8, 15 and 24."
        )
    origin_of(cloud)
    reordered = {
        name: variable.transpose(*DIMS.get(str(name), ("splat", ...)))
        for name, variable in cloud.variables.items()
        if "splat" in variable.dims
        and variable.dims[0 : len(DIMS.get(str(name), "_"))] != DIMS.get(str(name), ("splat",))
    }
    return cloud.assign(reordered) if reordered else cloud


def coeffs_in(cloud: xr.Dataset) -> int:
    """Return the number of higher harmonics that each colour channel has."""
    return cloud.sizes["coeff"] if "sh_rest" in cloud else 0


def splat_variables(cloud: xr.Dataset) -> list[str]:
    return [name for name in DIMS if name in cloud.variables]


def extra_variables(cloud: xr.Dataset) -> list[str]:
    """Return the user's own variables over `splat`."""
    return [
        str(name)
        for name, variable in cloud.variables.items()
        if "splat" in variable.dims and name not in DIMS and name != "keep"
    ]


def origin_of(cloud: xr.Dataset) -> Origin | None:
    if "origin" not in cloud.variables:
        return None
    origin = cloud.variables["origin"]
    if "splat" in origin.dims:
        raise SplatflowError(
            "The cloud's origin varies along 'splat', as after xarray.concat of clouds with "
            "different origins. Join them with splatflow.merge_clouds."
        )
    if (
        origin.dims != ("axis",)
        or origin.dtype.kind not in "fiu"
        or not np.isfinite(origin.values).all()
    ):
        raise SplatflowError("The cloud's origin must be three finite numbers over 'axis'.")
    x, y, z = map(float, origin.values)
    return x, y, z


def with_origin(cloud: xr.Dataset, origin: Any) -> xr.Dataset:
    if origin is None:
        return cloud
    return cloud.assign_coords(origin=xr.Variable("axis", np.array(origin, np.float64)))
