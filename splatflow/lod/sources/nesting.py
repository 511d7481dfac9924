"""Find the ancestors whose bounding volumes a tile's content might stick out of.

Content inside its own volume is inside every volume that holds that one. So in a well-nested tree
no vertex needs a second test.
"""

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.sources.hierarchy import tile_spans
from splatflow.lod.sources.volumes import BOX, REGION, SPHERE, UNKNOWN, fences, longitude_span

MOST_ANCESTORS_TESTED = 16
# Of the inner volume's size. Rounding makes volumes that share a face overlap by less.
_SLACK = 1e-4


def doubtful_ancestors(tiles: Array) -> Array:
    """Return rows of (tile, ancestor), in the order of the tiles and from the root downwards."""
    parent, volumes, sizes = tiles["parent"], tiles["volume"], tiles["node_size"]
    doubtful = np.zeros(len(tiles), bool)
    for span in tile_spans(len(tiles)):
        rows = np.arange(span.start, span.stop)[parent[span] >= 0]
        doubtful[rows] = ~_within(volumes, sizes, rows, parent[rows])
    while (spread := ~doubtful & doubtful[parent] & (parent >= 0)).any():
        doubtful |= spread
    candidates = np.flatnonzero(doubtful & (tiles["content_count"] > 0))
    pairs, found = [np.empty((0, 2), np.int32)], np.zeros(len(tiles), np.int8)
    for span in tile_spans(len(candidates)):
        rows = above = candidates[span]
        while (going := (parent[above] >= 0) & (found[rows] < MOST_ANCESTORS_TESTED)).any():
            rows, above = rows[going], parent[above[going]]
            unsure = ~_within(volumes, sizes, rows, above) & (volumes[above, 0] != UNKNOWN)
            found[rows[unsure]] += 1
            pairs.append(np.stack([rows[unsure], above[unsure]], axis=1).astype(np.int32))
    joined = np.concatenate(pairs)
    return np.asarray(joined[np.lexsort(joined.T[::-1])])


def _within(volumes: Array, sizes: Array, rows: Array, above: Array) -> Array:
    """Whether each volume is known to lie in the other. Two of different kinds never are."""
    result = np.zeros(len(rows), bool)
    for kind, overhang in ((BOX, _of_boxes), (SPHERE, _of_spheres), (REGION, _of_regions)):
        both = (volumes[rows, 0] == kind) & (volumes[above, 0] == kind)
        if both.any():
            outer, which = np.unique(above[both], return_inverse=True)
            limits = (volumes[outer] if kind == REGION else fences(volumes[outer]))[which]
            result[both] = overhang(volumes[rows[both]], limits) <= _SLACK * sizes[rows[both]]
    return result


def _of_boxes(inner: Array, fence: Array) -> Array:
    vectors = inner[:, 1:].reshape(-1, 4, 3).copy()
    vectors[:, 0] -= fence[:, 1:4]
    reach = np.abs(vectors @ fence[:, 4:13].reshape(-1, 3, 3).transpose(0, 2, 1)).sum(axis=1)
    return np.asarray((reach - fence[:, 13:16]).max(axis=1))


def _of_spheres(inner: Array, fence: Array) -> Array:
    apart = np.linalg.norm(inner[:, 1:4] - fence[:, 1:4], axis=1)
    return np.asarray(apart + inner[:, 4] - fence[:, 4])


def _of_regions(inner: Array, outer: Array) -> Array:
    west, south, east, north, bottom, top = inner[:, 1:7].T
    start = (west - outer[:, 1] + 1e-12) % (2 * np.pi)
    eastward = start + longitude_span(west, east) - longitude_span(outer[:, 1], outer[:, 3])
    angle = np.max([eastward, outer[:, 2] - south, north - outer[:, 4]], axis=0)
    return np.asarray(np.max([angle * 6.4e6, outer[:, 5] - bottom, top - outer[:, 6]], axis=0))
