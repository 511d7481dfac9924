"""The chunks of a `.rad` that Spark fetches for a view, and about how many splats it draws."""

import math

import numpy as np

from splatflow.lod.judge.cameras import LodCamera
from splatflow.lod.judge.transitions import pixels_per_unit
from splatflow.lod.judge.traversal import Selection
from splatflow.lod.judge.tree import TileTree
from splatflow.lod.rules import LodRules
from splatflow.lod.sources.rad import openings_in

# Spark's defaults on a desktop: its budget, and what a size counts for by its angle from the view.
_BUDGET = 2_500_000
_COSINES, _FOVEATION = (0, math.cos(math.pi / 3), math.cos(math.pi / 4)), (0.2, 0.4, 1)


@np.errstate(all="ignore")
def select_chunks(tree: TileTree, camera: LodCamera, rules: LodRules) -> Selection:
    """Open nodes from the largest on screen, down to a pixel or until the budget is spent."""
    samples = [openings_in(text) for text in tree.tiles["openings"]]
    openings, tile = np.concatenate(samples), np.arange(tree.count).repeat([*map(len, samples)])
    offsets, forward = openings["position"] - camera.eye, camera.target - camera.eye
    distance = np.linalg.norm(offsets, axis=1).clip(1e-6)
    cosine = offsets @ forward / (distance * np.linalg.norm(forward))
    pixels = openings["size"] * pixels_per_unit(distance, rules)
    pixels = np.nan_to_num(pixels * np.interp(cosine, _COSINES, _FOVEATION))
    order = np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels > 1)]
    order = order[openings["added"][order].cumsum(dtype=np.float64) < _BUDGET]
    loaded = np.isin(np.arange(tree.count), [0, *np.unique(tile[order])])
    splats = np.bincount(tile[order], openings["added"][order], tree.count)
    splats[0] += 1
    drawn = loaded & (tree.tiles["missing_count"] == 0)
    return Selection(drawn, loaded, tree.parent < 0, splats)
