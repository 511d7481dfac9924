"""A page's harmonics: as bytes in the sort, and as one shared palette if that can hold them all.

It can for a cloud that came from a SOG. The pieces' own palettes would round those a second time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.encode import MAX_PALETTE, Labelled, centroid_pixels, palette_size
from splatflow.formats.sog.webp import encode_webp
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.scan import Scan
from splatflow.splats.sort.records import kept_rows

PALETTE = "palette.webp"

_MOST_HARMONIC, _ZERO = 4.0, 128
_MOST_TASKS = 4
"""Each returns a palette."""


def to_codes(values: Array) -> Array:
    """Return bytes that go by the values' roots, since most are small."""
    roots = np.abs(values, dtype=np.float32)
    roots.clip(max=_MOST_HARMONIC, out=roots)
    np.sqrt(np.multiply(roots, 127**2 / _MOST_HARMONIC, out=roots), out=roots)
    np.rint(np.copysign(roots, values, out=roots), out=roots)
    return np.asarray(np.add(roots, _ZERO, out=roots).astype(np.uint8))


def from_codes(codes: Array) -> Array:
    roots = np.arange(256, dtype=np.float32) - _ZERO
    return np.asarray((roots * abs(roots) * np.float32(_MOST_HARMONIC / 127**2))[codes])


def listing(cloud: Cloud, count: int, context: PlanContext) -> Plan[Array | None]:
    """Plan the sorted entries of the palette. There are none if one SOG's could not hold them."""
    tasks, most = min(context.budget.slots, _MOST_TASKS), palette_size(count)
    own_bytes = 3 * cloud.coeffs * 4 * MAX_PALETTE
    scan = Scan(cloud, ["sh_rest"]).plan("Listing harmonics", tasks, context, own_bytes)

    def run(workspace: Workspace) -> Array | None:
        entries = np.unique(np.concatenate(scan.run(workspace, _distinct, most)))
        return entries if len(entries) <= most else None

    return Plan([scan], run)


def palette_image(entries: Array) -> bytes:
    return encode_webp(centroid_pixels(entries.view(np.uint8).reshape(len(entries), -1)))


def labelled(codes: Array, entries: Array) -> Labelled:
    keys = _keys(codes)
    labels = np.searchsorted(entries, keys).clip(max=len(entries) - 1)
    if (entries[labels] != keys).any():
        raise SplatflowError(
            "A part of the cloud gave other harmonics when it was read again. Its steps must give "
            "the same result every time."
        )
    bands = COEFFS_BY_DEGREE.index(codes.shape[2])
    return Labelled(labels, len(entries), bands, from_codes(np.arange(256)), PALETTE)


def _keys(codes: Array) -> Array:
    """Return each splat's codes as one string, which sorts far faster than a row."""
    width = codes.shape[1] * codes.shape[2]
    return np.ascontiguousarray(codes).reshape(-1).view(f"S{width}")


def _distinct(blocks: Iterator[Block], _: Sequence[int], most: int) -> Array:
    """Stop at more than `most`, which a trainer's output has within two blocks."""
    found = np.empty(0, "S1")
    for block in blocks:
        with np.errstate(invalid="ignore"):  # Invalid splats are in the block, but are not kept.
            keys = _keys(to_codes(block["sh_rest"]))[kept_rows(block)]
        del block
        found = np.concatenate([found, keys])
        found.sort(kind="stable")  # Its start is in order already.
        found = np.delete(found, np.flatnonzero(found[1:] == found[:-1]))[: most + 1]
        if len(found) > most:
            break
    return found
