"""A cloud's `Frame`, which its origin and attributes hold, and what merged clouds share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from splatflow.core.arguments import number
from splatflow.core.errors import SplatflowError, warn
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import Array
from splatflow.place.axes import AXES, checked_axis
from splatflow.place.crs import crs_text, same_crs
from splatflow.place.frame import Frame
from splatflow.splats.cloud import Cloud

NEEDS_AN_ORIGIN = 8_192
HOLDS_A_MILLIMETRE = 16_384
"""Up to here, neighbouring float32 values are under 0.001 apart."""

_NEARBY = 4_096
_NUMBERS = "heading", "position_step"
# Only on the way into a writer, so that no file and no Dataset has it.
_GUESSED_UP = "splatflow: guessed up"


def frame_of(cloud: Cloud) -> Frame:
    attrs = cloud.attrs
    up, crs = str(attrs.get(_GUESSED_UP) or attrs.get("up")), attrs.get("crs")
    heading, step = (number(name, attrs[name]) if name in attrs else None for name in _NUMBERS)
    return Frame(
        cloud.origin,
        up if up in AXES else None,
        crs_text(crs) if crs else None,
        is_up_guessed=_GUESSED_UP in attrs,
        heading=heading,
        position_step=step,
    )


def labelled(cloud: Cloud, **facts: Any) -> Cloud:
    """Return the cloud with these attributes, and without those that are None."""
    kept = {name: value for name, value in cloud.attrs.items() if name not in facts}
    return replace(cloud, attrs=kept | {n: fact for n, fact in facts.items() if fact is not None})


def stating_up(cloud: Cloud, up: object) -> Cloud:
    """Return the cloud with the user's word on which axis points up, if there is any."""
    if up is None:
        return cloud
    axis, frame = checked_axis(up), frame_of(cloud)
    if frame.is_earth_centred and not frame.up:
        raise SplatflowError(
            f"A cloud in {frame.crs:.60} stands on the globe already. Leave out --up."
        )
    return labelled(cloud, up=axis)


def with_guessed_up(cloud: Cloud, up: str) -> Cloud:
    return labelled(cloud, **{_GUESSED_UP: up})


def up_direction(cloud: Cloud) -> Array | None:
    """Return the unit vector that points up among the positions, if the cloud knows it."""
    return None if (turn := frame_of(cloud).to_y_up) is None else turn[1]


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


def step_at(point: Origin, position_bits: int) -> float:
    """Return how far apart a format's positions are there."""
    return 2.0 ** (math.frexp(max(map(abs, point)))[1] - position_bits)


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


def common_crs(clouds: Sequence[Cloud], names: Sequence[str]) -> str | None:
    """Return the one CRS of those that have any, or refuse different ones."""
    systems: dict[str | None, str] = {}
    for cloud, name in zip(clouds, names, strict=True):
        systems.setdefault(frame_of(cloud).crs, name)
    first = next(filter(None, systems), None)
    for crs, name in systems.items():
        if crs and not same_crs(first, crs):
            raise SplatflowError(
                f"Cannot merge clouds in different coordinate systems (CRS): {systems[first]} is "
                f"in {first:.60} and {name} in {crs:.60}. Give --to-crs, or `reproject` them."
            )
    return first


def common_attrs(attrs: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Return the attributes that no two clouds disagree on."""
    merged = without_conflicts(attrs)
    if headings := [own["heading"] for own in attrs if "heading" in own]:
        merged["heading"] = headings[0]
    merged.pop("position_step", None)
    if all("position_step" in own for own in attrs):
        merged["position_step"] = min(own["position_step"] for own in attrs)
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
