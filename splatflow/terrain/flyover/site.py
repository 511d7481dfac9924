"""What the page of a terrain asks for: its scripts, the terrain's facts, and tiles."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from splatflow.core.sizes import MB
from splatflow.engine.budget import Budget
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.terrain.field import as_field, cut_window
from splatflow.terrain.flyover.levels import TILE_BYTES, TILE_SIDE, Levels, levels_of
from splatflow.terrain.heights import Raster
from splatflow.terrain.noise.world import unedited_window
from splatflow.terrain.placement import as_heights, placed, placement_of
from splatflow.terrain.relief import VOID, ColourScale

MOST_CACHE_BYTES = 64 * MB
MAKING_BYTES = 32 * MB
"""What a tile takes while it is made, at worst."""
TINTS = 256

_FOLDER = Path(__file__).parent
_SCRIPTS = "camera.js", "drawing.js", "page.js", "tiles.js"
_TILE = re.compile(r"([0-9]{1,2})/([0-9]{1,9})/([0-9]{1,9})")


class Flyover(NamedTuple):
    page: bytes
    make: Callable[[str], bytes | None]
    """Returns what has this name, or None. Any thread may call it."""
    keeps: object
    """The scratch that holds its levels."""


def flyover_job(
    field: xr.DataArray,
    title: str,
    window: tuple[int, int, int, int] | None = None,
    crs: str | None = None,
    origin: tuple[float, float] | None = None,
) -> Job[Flyover]:
    """`window` is what the camera shows first."""
    field = as_heights(placed(as_field(field), crs, origin))
    if window is not None:
        cut_window(field, window)
    raster, place = Raster(field, keep_voids=True), placement_of(field)
    facts = {"title": title, "home": window or (0, 0, *field.shape[::-1]), "side": TILE_SIDE}
    facts |= {"size": field.shape[::-1], "x": place.x, "y": place.y, "ground": place.middle_steps()}

    def plan(context: PlanContext) -> Plan[Flyover]:
        # Tiles are made in this process, even if a cluster reads the terrain.
        budget, levelling = Budget.local(context.resources), levels_of(raster, context)
        budget.require(MAKING_BYTES + TILE_BYTES, "making a tile")
        cache_bytes = min(MOST_CACHE_BYTES, (budget.most_bytes - MAKING_BYTES) // 2)

        def run(workspace: Workspace) -> Flyover:
            levels: Levels = levelling.run(workspace)
            described = json.dumps(facts | _colours(levels) | {"top": len(levels.heights) - 1})
            files = {name: (_FOLDER / name).read_bytes() for name in _SCRIPTS}
            files["terrain.json"] = described.encode()
            threads = budget.at_once(MAKING_BYTES, cache_bytes)
            make = _maker(levels, files, threads, cache_bytes // TILE_BYTES)
            make("0/0/0")  # A recipe that cannot work fails here, and not in the browser.
            return Flyover((_FOLDER / "page.html").read_bytes(), make, workspace.folders)

        return Plan([levelling], run)

    identity = None if unedited_window(field) else ("view", raster.name, repr(field.attrs))
    return Job(plan, identity=identity, inputs=raster.inputs)


def _maker(
    levels: Levels, files: dict[str, bytes], threads: int, cached_tiles: int
) -> Callable[[str], bytes | None]:
    pool = ThreadPoolExecutor(threads)  # However many ask, so that the budget holds.

    @lru_cache(cached_tiles)
    def tile(*at: int) -> bytes | None:
        return pool.submit(levels.tile, *at).result() if levels.has(*at) else None

    def make(name: str) -> bytes | None:
        found = _TILE.fullmatch(name)
        return tile(*map(int, found.groups())) if found else files.get(name)

    return make


def _colours(levels: Levels) -> dict[str, Any]:
    """Return the tints of `preview`: from the coast to the deepest, and then to the highest."""
    low, high = levels.low, levels.high
    ends = (min(high, 0), low), (max(low, 1e-30), high)
    tints = ColourScale(low, high).tint(np.concatenate([np.linspace(*at, TINTS) for at in ends]))
    return {"low": low, "high": high, "tints": tints.astype(int).ravel().tolist(), "void": VOID}
