"""Warn of the variables and attributes that a format cannot hold."""

from collections.abc import Sequence

from splatflow.core.errors import warn
from splatflow.core.wording import listed
from splatflow.splats.cloud import Cloud


def warn_of_lost_attributes(
    cloud: Cloud, format_name: str, modes: Sequence[str] = (), *, holds_crs: bool = False
) -> None:
    """For a format with no comments, and no place for a render mode but `modes`."""
    warn_of_extras(cloud)
    origin, crs, mode = cloud.origin, cloud.attrs.get("crs"), cloud.attrs.get("render_mode")
    lost = []
    if origin is not None and any(origin) and not (crs and holds_crs):
        lost.append(f"the origin {origin}, to which the positions are still relative")
    if crs is not None and not holds_crs:
        lost.append(f"the CRS {crs!s:.60}")
    if mode is not None and mode not in modes:
        lost.append(f"the render mode {mode!s:.20}")
    if lost:
        warn(f"{format_name} has no place for {', nor for '.join(lost)}. SOG and PLY have.")


def warn_of_extras(cloud: Cloud) -> None:
    if cloud.extras:
        warn(
            f"Left out {listed(cloud.extras)}: only a .zarr store, LAS and CSV hold extra "
            "variables, or a .ply with --extra-properties."
        )
