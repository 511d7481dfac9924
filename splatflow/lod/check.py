"""Apply the rules to the statistics of an asset, and work out what its views cost."""

from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.wording import listed
from splatflow.engine.runner import Runner
from splatflow.lod.judge.costs import ViewCost, Viewer
from splatflow.lod.judge.findings import Finding
from splatflow.lod.judge.verdict import judge, viewer_of
from splatflow.lod.measure.tables import Tables, tile_columns
from splatflow.lod.rules import LodRules, rules_or_default

if TYPE_CHECKING:
    import xarray as xr


def check_lod(
    stats: "xr.Dataset", rules: LodRules | None = None, *, resources: Resources | None = None
) -> list[Finding]:
    """Compute the result of `lod_stats` if it is still lazy, and return what the rules find.

    There is one finding for each rule and level, coarsest level first. It has `id`, `level`,
    `severity` (always 0), `count` (the tiles at fault), `worst` (up to five, each with `name` and
    `value`), `advice`, and `what`, which says all of that in words. `tiles` names every tile that
    it counts. `fault` tells a fault from advice, `rank` is the place of its cause from 1, and
    `fails` follows the rules' `fail_on`.

    Args:
        stats: The Dataset, with all its tiles. Selecting levels selects their findings.
        rules: By default ``LodRules()``.
        resources: By default those given to `lod_stats`.

    >>> import tempfile, splatflow as sf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     land = sf.heightfield(257, 257, seed=1, domain=sf.Domain(0, 100, step=1))
    ...     _ = sf.write_terrain(land, f"{folder}/tileset.json")
    ...     stats = sf.lod_stats(f"{folder}/tileset.json")
    ...     findings = sf.check_lod(stats, sf.LodRules(max_triangles_per_tile=100))
    >>> findings[0].id, findings[0].level, findings[0].count, findings[0].fault
    ('TooManyTrianglesInTile', 0, 1, False)
    """
    findings = judge(_viewer("check_lod", stats, rules, resources)).findings
    if "level" not in stats.coords:
        return findings
    return [finding for finding in findings if finding.level in stats["level"].values]


def view_costs(
    stats: "xr.Dataset", rules: LodRules | None = None, *, resources: Resources | None = None
) -> list[ViewCost]:
    """Compute the result of `lod_stats` if it is still lazy, and return what each view costs.

    A view has `name`, `eye`, `target` and `up`; `drawn` and `loaded`, with a flag for each tile;
    and two costs, `cost` and `first_picture`. Those have `drawn_tiles`, `loaded_tiles`, `requests`,
    `bytes`, `triangles`, `points`, `splats`, `draw_calls` and `gpu_bytes`.

    Args:
        stats: The Dataset, with all its tiles.
        rules: The screen and the cameras. By default ``LodRules()``, which has three cameras.
        resources: By default those given to `lod_stats`.

    >>> import tempfile, splatflow as sf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     land = sf.heightfield(257, 257, seed=1, domain=sf.Domain(0, 100, step=1))
    ...     _ = sf.write_terrain(land, f"{folder}/tileset.json")
    ...     whole, part_way, surface = sf.view_costs(sf.lod_stats(f"{folder}/tileset.json"))
    >>> surface.first_picture.requests, surface.cost.requests
    (2, 6)
    """
    return _viewer("view_costs", stats, rules, resources).views


def _viewer(
    caller: str, stats: "xr.Dataset", rules: LodRules | None, resources: Resources | None
) -> Viewer:
    rules = rules_or_default(rules)
    if "format" not in getattr(stats, "attrs", ()) or "tile_parent" not in stats:
        raise SplatflowError(
            f"{caller} needs the Dataset that lod_stats returns, with its tile_* variables."
        )
    table = stats[[name for name in stats.data_vars if str(name).startswith("tile_")]]
    if any(variable.chunks for variable in table.values()):
        with Runner(resources or stats.encoding.get("resources")) as runner:
            table = runner.compute("Measuring", table)
    tiles = {str(name).removeprefix("tile_"): column.values for name, column in table.items()}
    parent, depth = tiles["parent"], tiles["depth"]
    if parent.ndim != 1 or not (
        np.all(parent < np.arange(len(parent))) and np.all((parent < 0) | (depth[parent] < depth))
    ):
        raise SplatflowError(
            f"{caller} needs every tile, in the order of lod_stats, since it compares parents with "
            "their children. Select among the findings instead."
        )
    kind = stats.attrs["format"]
    if lacking := [f"tile_{name}" for name in tile_columns(kind) if name not in tiles]:
        raise SplatflowError(
            f"{caller} needs {listed(lacking, 3)}, which these statistics lack. Measure the asset "
            "again with lod_stats."
        )
    return viewer_of(Tables(kind, stats.attrs.get("source", ""), {}, tiles), rules)
