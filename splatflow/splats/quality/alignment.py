"""Bring a copy into the frame of its original, whatever its format kept of that."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.records import load
from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned, upright
from splatflow.place.crs import same_crs
from splatflow.splats.catalog.edits import REPROJECT
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.turning import in_world_axes, turned_up
from splatflow.splats.frames import frame_of, labelled
from splatflow.splats.render.framing import origin_of, point_text
from splatflow.splats.scene.sample import Sample, trimmed

_STRAYS = 0.001
_QUANTILES = np.linspace(0.05, 0.95, 19)


def aligned(a: Cloud, b: Cloud) -> tuple[Cloud, Cloud]:
    """Bring the second into the first's frame, as far as both state theirs."""
    first, second = frame_of(a), frame_of(b)
    if not second.crs:
        # A copy that lost its CRS has the map's axes, or those of the level frame.
        is_level = first.is_earth_centred and (first.up or first.heading is not None)
        cloud = turned_up(a, "-y") if is_level else in_world_axes(a)
        up = frame_of(cloud).up
        return cloud, turned_up(b, up) if up else b
    if not first.crs:
        if second.is_earth_centred:
            raise SplatflowError(
                f"The second cloud stands on the globe, in {second.crs:.60}, and the first has no "
                "CRS, so they have no views in common. Compare a copy that was given no place."
            )
        return a, b
    if same_crs(first.crs, second.crs):
        moved = in_world_axes(b)
    elif second.is_earth_centred:
        moved = load(REPROJECT.function)(b, first.crs)
    else:
        raise SplatflowError(
            f"The clouds are in different coordinate systems, {first.crs:.60} and "
            f"{second.crs:.60}, so they have no views in common. Put both in one, with "
            "convert --to-crs."
        )
    return in_world_axes(a), moved


def stood_like(a: Cloud, b: Cloud, first: Sample, second: Sample) -> tuple[Cloud, Sample]:
    """Turn back a copy that was stood up by a format which cannot say so, if it then fits best."""
    own, other, candidates = frame_of(a), frame_of(b), [(b, second)]
    if own.up and other.to_y_up is None:
        for up in ("-y", "y"):
            position = turned(upright(own.up).T @ upright(up), second.position)
            back = turned_up(labelled(b, up=up), own.up)
            candidates.append((back, replace(second, position=position)))

    def misfit(candidate: tuple[Cloud, Sample]) -> float:
        wanted, found = (
            np.quantile(sample.position, _QUANTILES, axis=0) for sample in (first, candidate[1])
        )
        return float(np.std(wanted - found, axis=0).sum())

    return min(candidates, key=misfit)


def shift_between(
    a: Cloud, b: Cloud, first: Sample, second: Sample, paths: Sequence[str | None]
) -> Array:
    """Return what takes the positions of `a` to those of `b`, or refuse clouds that lie apart."""
    boxes = [
        trimmed(each.subject.position, _STRAYS) + each.usual_reach * np.array([[-1], [1]])
        for each in (first, second)
    ]

    def overlap(shift: Array) -> bool:
        return bool(
            ((boxes[0][0] + shift <= boxes[1][1]) & (boxes[0][1] + shift >= boxes[1][0])).all()
        )

    names = paths[0] or "the first cloud", paths[1] or "the second cloud"
    shift: Array = origin_of(a) - origin_of(b)
    if overlap(shift):
        return shift
    if None in (a.origin, b.origin) and overlap(np.zeros(3)):
        lost, other = names if a.origin is None else names[::-1]
        warn(f"There is no origin in {lost}, so it was given that of {other}.")
        return np.zeros(3)
    spans = [
        " to ".join(map(point_text, corners))
        for corners in (boxes[0] + origin_of(a), boxes[1] + origin_of(b))
    ]
    raise SplatflowError(
        f"The clouds do not overlap: {names[0]} spans {spans[0]}, and {names[1]} spans {spans[1]}. "
        "Move one onto the other first, with convert --translate."
    )
