"""The columns that users see, by level and by tile. The command uses them without xarray."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.formats.gltf.buffers import Array
from splatflow.lod.measure.figures import LEVEL_ROW, TILE_ROW
from splatflow.lod.sources.hierarchy import Hierarchy, Kind

Columns = Mapping[str, Array]


@dataclass(frozen=True)
class Tables:
    kind: Kind
    name: str
    levels: Columns
    tiles: Columns

    @property
    def level_count(self) -> int:
        return len(self.levels["node_count"])

    @property
    def unit(self) -> str:
        """What the asset is made of, in the singular."""
        return "splat" if self.kind == "streamed SOG" else "triangle"


def level_columns(kind: Kind, rows: Any) -> dict[str, Any]:
    """Split rows, in numpy or dask, into the columns that this kind of asset has."""
    return {name: rows[name] for name in LEVEL_ROW.names or () if _applies(name, kind)}


def measured_columns(kind: Kind, rows: Any) -> dict[str, Any]:
    columns = {name: rows[name] for name in TILE_ROW.names or () if _applies(name, kind)}
    for redundant in ("node_count", "node_size_min", "node_size_max"):
        del columns[redundant]
    columns["node_size"] = columns.pop("node_size_mean")
    return columns


def declared_columns(hierarchy: Hierarchy) -> dict[str, Array]:
    """Return what the hierarchy's own files say of each tile."""
    tiles = hierarchy.tiles
    columns = {name: tiles[name] for name in ("name", "parent", "depth", "level", "content_count")}
    if hierarchy.kind == "3D Tiles":
        columns["external_count"] = tiles["externals"]
        columns["refine"] = np.array(["REPLACE", "ADD"], object)[tiles["adds"].astype(int)]
        columns["geometric_error"], columns["parent_error"] = tiles["near"], tiles["far"]
    elif hierarchy.kind == "streamed SOG":
        columns["lod"] = tiles["near"].astype(np.int32)
    else:
        columns["min_distance"], columns["max_distance"] = tiles["near"], tiles["far"]
    return columns


def _applies(column: str, kind: Kind) -> bool:
    if kind == "streamed SOG":
        return "triangle" not in column and column != "point_count"
    return "splat" not in column
