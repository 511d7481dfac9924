"""Judge the statistics of an asset by the rules."""

from typing import TYPE_CHECKING

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.lod.findings import Finding, findings_of
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import LodRules, rules_or_default
from splatflow.lod.view import view_of

if TYPE_CHECKING:
    import xarray as xr


def check_lod(
    stats: "xr.Dataset", rules: LodRules | None = None, *, resources: Resources | None = None
) -> list[Finding]:
    """Compute the result of `lod_stats` if it is still lazy, and return what the rules find.

    There is one finding for each rule and level, coarsest level first. It has `id`, `level`,
    `severity` (always 0), `count` (the tiles at fault), `worst` (up to five, each with `name` and
    `value`), `advice`, and `what`, which says all of that in words.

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
    >>> findings[0].id, findings[0].level, findings[0].count
    ('TooManyTrianglesInTile', 0, 1)
    """
    rules = rules_or_default(rules)
    if "format" not in getattr(stats, "attrs", ()) or "tile_parent" not in stats:
        raise SplatflowError(
            "check_lod needs the Dataset that lod_stats returns, with its tile_* variables."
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
            "check_lod needs every tile, in the order of lod_stats, since it compares parents with "
            "their children. Select among the findings instead."
        )
    tables = Tables(stats.attrs["format"], stats.attrs.get("source", ""), {}, tiles)
    findings = findings_of(tables, view_of(tables, rules), rules)
    if "level" not in stats.coords:
        return findings
    return [finding for finding in findings if finding.level in stats["level"].values]
