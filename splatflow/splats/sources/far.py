"""Give an origin to a file whose float32 positions are large map coordinates."""

from dataclasses import replace

import numpy as np

from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion, read_through
from splatflow.splats.frames import HOLDS_A_MILLIMETRE, frame_of, labelled, origin_for, step_at
from splatflow.splats.sources.probed import ProbedFile


def lies_far(sample: Array) -> bool:
    """Whether the bulk is clear of zero along some axis, by more than its own length."""
    if not len(finite := sample[np.isfinite(sample).all(axis=1)].astype(np.float64)):
        return False
    low, high = np.percentile(finite, [2, 98], axis=0, method="nearest")
    return bool((np.maximum(low, -high) >= np.maximum(HOLDS_A_MILLIMETRE, high - low)).any())


def centred(found: ProbedFile, cloud: Cloud, sample: Array, position_bits: int = 24) -> Cloud:
    """Return a file's cloud with the middle of a far `sample` of it moved into the origin."""
    if not lies_far(sample):
        return cloud
    shift, _ = origin_for(sample.astype(np.float64))
    step = step_at(shift, position_bits)
    found.note(
        f"its positions lie so far from zero that it holds them in steps of {step:.2g}. They were "
        "given an origin. To keep their detail, export them with an offset or as double"
    )
    return shifted_origin(read_through(cloud, Motion(shift=-np.array(shift)).matrix), shift, step)


def shifted_origin(cloud: Cloud, shift: Origin, step: float) -> Cloud:
    """Add to the origin what a reader took from positions that came in steps of this size."""
    frame = frame_of(cloud)
    x, y, z = np.add(frame.origin or 0.0, frame.to_world @ shift).tolist()
    moved = replace(cloud, origin=(x, y, z))
    return (
        moved if frame.origin and not frame.position_step else labelled(moved, position_step=step)
    )
