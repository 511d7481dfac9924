"""Give an origin to a file that holds map coordinates in float32, and so has none."""

from dataclasses import replace

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.motion import Motion, read_through
from splatflow.splats.frames import HOLDS_A_MILLIMETRE, origin_for
from splatflow.splats.sources.found import Found


def lies_far(sample: Array) -> bool:
    """Whether the bulk is clear of zero along some axis, by more than its own length."""
    if not len(finite := sample[np.isfinite(sample).all(axis=1)].astype(np.float64)):
        return False
    low, high = np.percentile(finite, [2, 98], axis=0, method="nearest")
    return bool((np.maximum(low, -high) >= np.maximum(HOLDS_A_MILLIMETRE, high - low)).any())


def centred(found: Found, cloud: Cloud, sample: Array, step: float = 0.0) -> Cloud:
    """Return a file's cloud with the middle of a far `sample` of it moved into the origin.

    `step` is that of the file's positions, if it may be coarser than float32's.
    """
    if not lies_far(sample):
        return cloud
    shift, _ = origin_for(sample.astype(np.float64))
    step = max(step, float(np.spacing(np.float32(max(map(abs, shift))))))
    found.note(
        f"its positions lie so far from zero that it holds them in steps of {step:.2g}. They were "
        "given an origin. To keep their detail, export them with an offset or as double"
    )
    x, y, z = np.add(cloud.origin or 0.0, shift).tolist()
    return replace(read_through(cloud, Motion(shift=-np.array(shift)).matrix), origin=(x, y, z))
