"""A cloud's frame: its origin, which way is up, and the attributes that merged clouds share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splatflow.core.arguments import triple
from splatflow.core.errors import SplatflowError, warn
from splatflow.formats.ply.comments import Origin, epsg_code
from splatflow.formats.splat_values import Array
from splatflow.place.axes import AXES, checked_axis, direction_of, nearest_axis
from splatflow.place.globe import east_north_up
from splatflow.splats.cloud import Cloud

NEEDS_AN_ORIGIN = 8_192
HOLDS_A_MILLIMETRE = 16_384
"""Up to here, neighbouring float32 values are under 0.001 apart."""

GEOCENTRIC = "4978"

Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])

_NEARBY = 4_096
_TEXTS = ("crs", "up", "render_mode")


def up_direction(cloud: Cloud) -> Array | None:
    """Return the unit vector that points up, if the cloud knows it. A CRS outranks `up`."""
    crs, up = cloud.attrs.get("crs"), str(cloud.attrs.get("up"))
    # No map has an origin so far from its plane.
    if crs and cloud.origin and (epsg_code(crs) == GEOCENTRIC or abs(cloud.origin[2]) > 100_000):
        return east_north_up(np.array(cloud.origin))[:, 2]
    return direction_of("z" if crs else up) if crs or up in AXES else None


def upright(cloud: Cloud, up: str | None = None) -> Array:
    """Return the turn from a cloud's axes to glTF's, which on a map are east, up and south.

    `up` overrides the cloud's own. Where neither says, it is a trainer's -y.
    """
    found = direction_of(checked_axis(up)) if up else up_direction(cloud)
    found = direction_of("-y") if found is None else found
    if np.count_nonzero(found) > 1:
        east = east_north_up(np.array(cloud.origin))[:, 0]
    else:
        east = direction_of({"-y": "-x", "x": "-y", "-x": "y"}.get(nearest_axis(found), "x"))
    return np.asarray(np.array([east, found, np.cross(east, found)]) + 0.0)


def extras_of(cloud: Cloud, up: str | None) -> dict[str, Any]:
    """Return the extras of a glTF's or a tileset's asset from which `frame_in` restores a frame."""
    facts: dict[str, Any] = {name: str(cloud.attrs[name]) for name in _TEXTS if name in cloud.attrs}
    if up or "crs" not in facts:
        facts["up"] = nearest_axis(upright(cloud, up)[1])
    else:
        facts.pop("up", None)
    return {"splatflow": facts | ({"origin": cloud.origin} if cloud.origin else {})}


def frame_in(document: Mapping[str, Any], usual: str = "-y") -> tuple[Cloud, str | None]:
    """Return an empty cloud in the frame that a file came from, and the axis for `upright`."""
    extras = document.get("asset", {}).get("extras")
    facts = extras.get("splatflow") if isinstance(extras, dict) else None
    facts = facts or {}
    facts = facts if "crs" in facts else {"up": usual, **facts}
    attrs = {name: str(facts[name]) for name in _TEXTS if name in facts}
    origin = triple("its origin", facts["origin"]) if "origin" in facts else None
    return Cloud({}, origin, attrs), attrs.get("up")


def origin_for(sample: Array) -> tuple[Origin, float]:
    """Return what to subtract from wide coordinates, and how far their bulk then reaches."""
    with np.errstate(invalid="ignore"):
        sample = sample[(np.abs(sample) < np.finfo(np.float32).max).all(axis=1)]
    if not len(sample):
        return (0.0, 0.0, 0.0), 0.0
    low, high = np.percentile(sample, [2, 98], axis=0, method="nearest")
    middle = np.where(np.maximum(-low, high) > NEEDS_AN_ORIGIN, np.round((low + high) / 2), 0)
    x, y, z = middle.tolist()
    return (x, y, z), float(np.maximum(middle - low, high - middle).max())


def rounding_at(distance: float) -> str:
    """Return a clause that says what float32 does to positions this far from their origin."""
    step = float(np.spacing(np.float32(min(distance, 1e38))))
    return f"float32 no longer holds a millimetre: positions are rounded to steps of {step:.2g}"


def common_origin(
    origins: Sequence[Origin | None], names: Sequence[str]
) -> tuple[Origin | None, list[Origin]]:
    """Return the origin of a merge, and what to add to each cloud's positions.

    The first origin serves if the others are near it. Otherwise their middle holds more precision.
    """
    given = np.array([origin for origin in origins if origin is not None])
    if not len(given):
        return None, [(0.0, 0.0, 0.0)] * len(origins)
    low, high = given.min(axis=0), given.max(axis=0)
    nearby = np.maximum(given[0] - low, high - given[0]) <= _NEARBY
    origin = np.where(nearby, given[0], np.round(low / 2 + high / 2))
    shifts = np.array([own or (0.0, 0.0, 0.0) for own in origins]) - origin
    distances = np.abs(shifts).max(axis=1)
    farthest = int(distances.argmax())
    if (distance := float(distances[farthest])) >= HOLDS_A_MILLIMETRE:
        if origins[farthest] is None:
            warn(
                f"Merging {names[farthest]}, which has no origin, with georeferenced clouds: its "
                f"coordinates are taken for world coordinates. Any near zero lie {distance:,.0f} "
                f"from the merged origin, where {rounding_at(distance)}. Give it an origin."
            )
        else:
            warn(
                f"The origin of {names[farthest]} is {distance:,.0f} from that of the merge, where "
                f"{rounding_at(distance)}. To avoid that, convert distant tiles separately."
            )
    x, y, z = origin.tolist()
    return (x, y, z), [(dx, dy, dz) for dx, dy, dz in shifts.tolist()]


def common_attrs(attrs: Sequence[Mapping[Any, Any]], names: Sequence[str]) -> dict[Any, Any]:
    """Return the attributes that no two clouds disagree on, or refuse different CRSs."""
    systems: dict[object, tuple[Any, str]] = {}
    for own, name in zip(attrs, names, strict=True):
        if (crs := own.get("crs")) is not None:
            systems.setdefault(epsg_code(crs) or str(crs), (crs, name))
    if len(systems) > 1:
        (one, its_name), (other, other_name) = list(systems.values())[:2]
        raise SplatflowError(
            f"Cannot merge clouds in different coordinate systems (CRS): {its_name} is in "
            f"{one!s:.60} and {other_name} in {other!s:.60}. Give --to-crs, or `reproject` them."
        )
    merged = without_conflicts(attrs)
    if systems:
        merged["crs"] = next(iter(systems.values()))[0]
    if len(ups := dict.fromkeys(str(own["up"]) for own in attrs if "up" in own)) > 1:
        warn(
            f"The clouds have different up axes ({', '.join(ups)}), so some will lie on their "
            "side in the merge. Turn them with --rotate first."
        )
    modes = dict.fromkeys(str(own.get("render_mode") or "default") for own in attrs)
    if len(modes) > 1:
        warn(
            f"The clouds have different render modes ({', '.join(modes)}), so the merge has the "
            "default one. Some splats will be drawn otherwise than they were trained."
        )
        merged.pop("render_mode", None)
        merged.pop("postshot_anti_aliasing", None)
    return merged


def without_conflicts(attrs: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    disputed = set()
    for own in attrs:
        for key, value in own.items():
            if not _same(merged.setdefault(key, value), value):
                disputed.add(key)
    return {key: value for key, value in merged.items() if key not in disputed}


def _same(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except ValueError:  # Arrays have no single truth value.
        return np.array_equal(first, second)
