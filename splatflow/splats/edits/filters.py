"""Lazy filters. Each narrows the cloud's `keep` mask, which writers honour."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from splatflow.core.arguments import switch
from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.engine.columns import Column, filled, joined
from splatflow.engine.job import Job
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import column_of, on_datasets
from splatflow.splats.edits.conditions import parse_condition
from splatflow.splats.edits.gate import gated
from splatflow.splats.edits.shapes import Box, CropShape, Sphere
from splatflow.splats.frames import stating_up
from splatflow.splats.outline import Outline
from splatflow.splats.validity import valid_mask
from splatflow.storage.address import PathLike

if TYPE_CHECKING:
    import xarray as xr


@on_datasets
def crop(
    cloud: Cloud,
    *,
    box: Sequence[Sequence[float]] | None = None,
    sphere: tuple[Sequence[float], float] | None = None,
    polygon: PathLike | Any = None,
    up: str | None = None,
    outside: bool = False,
    min_kept: float | None = None,
    resources: Resources | None = None,
) -> Cloud | Job[Cloud]:
    """Keep the splats whose centres are in a shape, its surface included. Lazy.

    Coordinates are the world's: position plus origin. Where an input tells the bounds of its
    parts, as a store does, those that lie clear of the shape are never read.

    Args:
        box: The lowest corner and the highest. A side may be at infinity.
        sphere: The centre and the radius.
        polygon: A GeoJSON file, its dictionary, an object with `__geo_interface__`, or a list of
            corners. It is in longitude and latitude if the cloud has a CRS, and else along the two
            axes that are not up, in the order x, y, z. It needs the extra `crs`.
        up: For a polygon, the axis that points up, such as "-y". By default the cloud's own.
        outside: Keep the other splats instead.
        min_kept: Fail unless it keeps this share of the splats that it is given. This call then
            counts them, within `resources`.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> block = splatflow.crop(cloud, box=((0, 0, -20), (800, 800, 90)))
    >>> holed = splatflow.crop(block, sphere=((5, 5, 0), 2), outside=True)
    >>> yard = splatflow.crop(cloud, polygon=[(0, 0), (90, 0), (0, 60)], up="z")
    """
    given = {"box": box, "sphere": sphere, "polygon": polygon}
    if len(kinds := [kind for kind, value in given.items() if value is not None]) != 1:
        raise SplatflowError("crop needs either a box, a sphere or a polygon, and only one.")
    cropped = _cropping(cloud, f"crop-{kinds[0]}", switch("outside", outside), up, **given)
    return gated(cropped, min_kept)


def _cropping(
    cloud: Cloud, name: str, outside: bool, up: str | None, box: Any, sphere: Any, polygon: Any
) -> Cloud:
    shape: CropShape
    standing = stating_up(cloud, up)
    if polygon is None:
        shape = Sphere.of(sphere) if box is None else Box.of(box)
        shape = shape.relative_to(cloud.origin or (0.0, 0.0, 0.0))
    else:
        from splatflow.splats.edits.areas import read_polygons
        from splatflow.splats.edits.polygon import Polygon

        if not cloud.has_known_place:
            read_polygons(polygon)
            return cloud.narrowed(filled(cloud.rows, True, bool), name)
        shape = Polygon.on(standing, polygon)
    keeps = partial(_cropped, shape, outside)
    mask = cloud.mapped(partial(_of_positions, keeps), ["position"], bool)
    cloud = replace(cloud, outlines=(*cloud.outlines, Outline(keeps)))
    # Limits say nothing of positions that are not finite, which count as outside.
    if outside or not (limits := cloud.columns["position"].limits):
        return cloud.narrowed(mask, name)
    empty = shape.misses(*limits().transpose(1, 0, 2))
    choices = [[(int(is_empty), block)] for block, is_empty in enumerate(empty)]
    return cloud.narrowed(joined([mask, filled(cloud.rows, False, bool)], choices), name, empty)


@on_datasets
def keep_where(
    cloud: Cloud,
    condition: "xr.DataArray | Array | str",
    *,
    min_kept: float | None = None,
    resources: Resources | None = None,
) -> Cloud | Job[Cloud]:
    """Keep the splats that meet a condition. Lazy.

    Args:
        condition: A boolean for each splat, or text that compares `opacity`, `scale`, `red`,
            `green`, `blue` and the world's `x`, `y` and `z` and any extra variable with
            numbers or with each other, joined by `and`, `or` and `not`.
        min_kept: As for `crop`.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> solid = splatflow.keep_where(cloud, splatflow.opacity(cloud) > 0.05)
    >>> small = splatflow.keep_where(solid, "scale < 0.5 and -2 < z < 30")
    """
    if isinstance(condition, str):
        numbers = [
            name for name in cloud.optional + cloud.extras if _is_a_number(cloud.columns[name])
        ]
        parsed = parse_condition(condition, None if cloud.is_made_up else numbers)
        holds, mask = partial(parsed.holds, origin=cloud.origin), filled(cloud.rows, True, bool)
        mask = mask if cloud.is_made_up else cloud.mapped(holds, parsed.variables, bool)
    else:
        mask = column_of(_checked_mask(condition, cloud.count), cloud.rows)
    return gated(cloud.narrowed(mask, "where"), min_kept)


@on_datasets
def drop_invalid(
    cloud: Cloud, *, min_kept: float | None = None, resources: Resources | None = None
) -> Cloud | Job[Cloud]:
    """Drop the splats with a NaN, a zero quaternion, or an infinity that means nothing. Lazy.

    An infinite opacity logit (fully opaque or clear) and a log scale of -inf (flat) are valid.
    `min_kept` is as for `crop`.

    >>> sound = splatflow.drop_invalid(splatflow.open_cloud("scan.ply"))
    """
    return gated(cloud.narrowed(valid_mask(cloud), "invalid"), min_kept)


def _is_a_number(column: Column) -> bool:
    return not column.shape and column.dtype.kind in "biuf"


def _cropped(shape: CropShape, outside: bool, position: Array) -> Array:
    inside = shape.holds(position)
    return ~inside if outside else inside


def _of_positions(function: Callable[[Array], Array], block: Block) -> Array:
    return function(block["position"])


def _checked_mask(condition: object, count: int) -> "xr.Variable":
    import xarray as xr

    if isinstance(condition, xr.DataArray):
        mask = condition.variable
    elif isinstance(condition, xr.Variable):
        mask = condition
    elif getattr(condition, "ndim", None) == 1:
        mask = xr.Variable("splat", condition)
    else:
        raise SplatflowError(
            "A condition is text such as 'opacity > 0.05', or an array of a boolean per splat, "
            f"not {condition!r:.60}."
        )
    if mask.dims != ("splat",):
        raise SplatflowError(
            f"The condition is over {mask.dims}, but must be over ('splat',) alone. "
            "Reduce it with .all() or .any() along the others."
        )
    if mask.dtype != bool:
        raise SplatflowError(
            f"The condition holds {mask.dtype}, but must hold booleans: compare it with something."
        )
    if mask.size != count:
        raise SplatflowError(
            f"The condition has {mask.size:,} values, but the cloud has {count:,} splats."
        )
    return mask
