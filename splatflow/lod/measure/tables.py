"""The columns that users see, by level and by tile. The command uses them without xarray."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.lod.measure.figures import LEVEL_ROW, TILE_ROW, blank_rows
from splatflow.lod.sources.boxes import oriented_boxes
from splatflow.lod.sources.hierarchy import Hierarchy, Kind, TileList, tile_spans
from splatflow.lod.sources.volumes import NO_VOLUME, REGION, in_world

Columns = Mapping[str, Array]

BOX_PARTS = ("centre", "x", "y", "z")
_SHAPES = np.array(["", "box", "sphere", "region"], object)


@dataclass(frozen=True)
class Tables:
    kind: Kind
    name: str
    levels: Columns
    tiles: Columns

    @cached_property
    def level_count(self) -> int:
        return int(self.tiles["level"][self.tiles["content_count"] > 0].max(initial=0)) + 1

    @property
    def is_tileset(self) -> bool:
        return self.kind == "3D Tiles"

    @property
    def is_sog(self) -> bool:
        return self.kind == "streamed SOG"

    @property
    def is_rad(self) -> bool:
        return self.kind == "Spark .rad"

    @property
    def is_streamed(self) -> bool:
        """Whether it holds nothing but splats, whose levels its viewer picks by its own rules."""
        return self.is_sog or self.is_rad

    @cached_property
    def unit(self) -> str:
        """What the asset is made of, in the singular."""
        only_splats = self.is_streamed or (
            self.tiles["splat_count"].any() and not self.tiles["triangle_count"].any()
        )
        return "splat" if only_splats else "triangle"

    @property
    def noun(self) -> str:
        """What its format calls a tile."""
        return "node" if self.is_sog else "chunk" if self.is_rad else "tile"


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
    columns |= {name: tiles[name] for name in ("index_count", "index_bytes")}
    columns |= _volume_columns("volume", tiles["volume"])
    if hierarchy.kind == "3D Tiles":
        columns["external_count"] = tiles["externals"]
        columns["refine"] = np.array(["REPLACE", "ADD"], object)[tiles["adds"].astype(int)]
        columns["geometric_error"], columns["parent_error"] = tiles["near"], tiles["far"]
        columns |= {name: tiles[name] for name in ("tileset_error", "error_absent", "implicit")}
        of_contents = [each[0].volume if len(each) == 1 else None for each in tiles["contents"]]
        for name, given in (("content", of_contents), ("request", tiles["request_volume"])):
            if any(given):
                volumes = np.empty((len(tiles), len(NO_VOLUME)))
                for rows in tile_spans(len(tiles)):
                    own = np.array([volume or NO_VOLUME for volume in given[rows]], np.float64)
                    volumes[rows] = in_world(own, np.array(tiles["transform"][rows].tolist()))
                columns |= _volume_columns(f"{name}_volume", volumes)
    elif hierarchy.kind == "streamed SOG":
        columns["lod"] = tiles["near"].astype(np.int32)
    elif hierarchy.kind == "Spark .rad":
        columns["opening_size"], columns["openings"] = tiles["far"], tiles["openings"]
    else:
        columns["min_distance"], columns["max_distance"] = tiles["near"], tiles["far"]
    return columns


def tile_columns(kind: Kind) -> list[str]:
    """Return the names of the columns by tile that every asset of this kind has."""
    no_tiles = TileList("", 0).finish(kind, "")
    return [*declared_columns(no_tiles), *measured_columns(kind, blank_rows(0))]


def _volume_columns(name: str, volumes: Array) -> dict[str, Array]:
    boxes = np.empty((len(volumes), len(BOX_PARTS), 3))
    with np.errstate(all="ignore"):
        for rows in tile_spans(len(volumes)):
            boxes[rows] = oriented_boxes(volumes[rows])
    columns = {f"{name}_shape": _SHAPES[volumes[:, 0].astype(int)]}
    columns |= {f"{name}_{part}": boxes[:, index] for index, part in enumerate(BOX_PARTS)}
    if (regions := volumes[:, :1] == REGION).any():
        columns[f"{name}_region_low"] = np.where(regions, volumes[:, [1, 2, 5]], np.nan)
        columns[f"{name}_region_high"] = np.where(regions, volumes[:, [3, 4, 6]], np.nan)
    return columns


def _applies(column: str, kind: Kind) -> bool:
    if kind in ("streamed SOG", "Spark .rad"):
        return not any(word in column for word in ("triangle", "texture", "point", "primitive"))
    return "splat_size" not in column
