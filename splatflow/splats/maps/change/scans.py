"""Make two scans ready to subtract: one map, the same crops, and no ceiling."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.records import load
from splatflow.formats.splat_values import Array, Block
from splatflow.place.axes import turned
from splatflow.place.crs import checked_crs, same_crs
from splatflow.splats.catalog.edits import REPROJECT
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.reprojection import place_on_earth
from splatflow.splats.frames import frame_of, labelled
from splatflow.splats.maps.stencil import outlines_of
from splatflow.splats.outline import Move, Outline
from splatflow.splats.render.framing import origin_of
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import Scene

# Of a room's height. Lamps and beams hang above that.
_UNDER_THE_CEILING = 0.8
# With less of a cropped scan under its ceiling, the crop has chosen a roof or an upper floor.
_LEAST_INDOORS = 0.1
_FEWEST_SAMPLED = 32


class Surveyed(NamedTuple):
    cloud: Cloud
    sample: Sample

    def within(self, keeps: Move) -> "Surveyed":
        mask = self.cloud.mapped(partial(_kept, keeps), ["position"], bool)
        rows = np.flatnonzero(keeps(self.sample.position))
        # A small crop may miss the sample, which then only tells how large the splats are.
        sample = self.sample.part(rows) if len(rows) >= _FEWEST_SAMPLED else self.sample
        return Surveyed(self.cloud.narrowed(mask, "crop"), sample)


def on_one_map(a: Cloud, b: Cloud) -> tuple[Cloud, Cloud]:
    """Where both have a CRS, move them to A's, or else to B's, or else to their zone of UTM."""
    frames = frame_of(a), frame_of(b)
    maps = [
        checked_crs(at.crs, "cloud's CRS") for at in frames if at.crs and not at.is_earth_centred
    ]
    if not (frames[0].crs and frames[1].crs and a.has_known_place):
        return a, b
    if not maps:
        lon, lat = place_on_earth(a)
        maps = [f"EPSG:{32601 + 100 * (lat < 0) + int(lon + 180) // 6 % 60}"]
    a, b = (
        cloud if same_crs(frame.crs, maps[0]) else load(REPROJECT.function)(cloud, maps[0])
        for cloud, frame in zip((a, b), frames, strict=True)
    )
    return a, b


def comparable(a: Surveyed, b: Surveyed, scene: Scene, shift: Array) -> tuple[Surveyed, Surveyed]:
    """`scene` is A's, and `shift` takes A's positions to B's. A gets all that is known of both."""
    to_a, to_b = (np.column_stack([np.eye(3), by]) for by in (-shift, shift))
    own, others = outlines_of(*a), [each.moved(to_a) for each in outlines_of(*b)]
    for outline in others:
        a = a.within(outline.keeps)
    for outline in own:
        b = b.within(outline.moved(to_b).keeps)
    if scene.kind == "interior" and (floor := scene.floor) and floor.storey:
        top = floor.height + _UNDER_THE_CEILING * floor.storey
        indoors = Outline(partial(_is_under, floor.axes[2:], top))
        if indoors.keeps(a.sample.position).mean() >= _LEAST_INDOORS:
            progress.note_once("This is an interior, so the change is measured under its ceiling.")
            a, b = a.within(indoors.keeps), b.within(indoors.moved(to_b).keeps)

    cloud, frames = (
        replace(a.cloud, outlines=(*own, *others)),
        [frame_of(at.cloud) for at in (a, b)],
    )
    if cloud.origin is None and b.cloud.origin:
        cloud = replace(cloud, origin=tuple((origin_of(b.cloud) + shift).tolist()))
    # A scan from the globe that is compared in its level frame has left that CRS.
    crs = None if frames[0].is_earth_centred else frames[0].crs
    if not frames[0].crs and frames[1].up in (None, "z") and scene.likely_up == "z":
        crs = frames[1].crs
    return Surveyed(labelled(cloud, crs=crs), a.sample), b


def _kept(keeps: Move, block: Block) -> Array:
    return keeps(block["position"])


def _is_under(up: Array, top: float, position: Array) -> Array:
    return turned(up, position)[:, 0] < top
