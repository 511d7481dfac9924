"""What an explicit or implicit tile of 3D Tiles inherits, and its row in the table."""

import math
from typing import Any, NamedTuple

from splatflow.core.arrays import Array
from splatflow.core.errors import printable
from splatflow.formats.damage import DamagedError
from splatflow.formats.gltf.geometry import IDENTITY
from splatflow.lod.sources.files import name_of
from splatflow.lod.sources.hierarchy import Content, JsonEntry, Tile, TileList, TilesetFile
from splatflow.lod.sources.volumes import Volume

ALWAYS_REFINE = 2**53 - 1


class IndexFile(NamedTuple):
    """One file of the hierarchy: a tileset JSON or a Cogs asset."""

    address: str
    name: str
    up_axis: str = "Y"
    schema: Any = None
    """The metadata schema, or its URI."""
    chain: tuple[str, ...] = ()
    """The files from the root down to this one."""
    repeated: bool = False
    kept: TilesetFile | None = None


class OwnFields(NamedTuple):
    """What children do not inherit: the last fields of a `Tile`, and its JSON if that is kept."""

    tileset_error: float = math.nan
    index_count: int = 0
    index_bytes: int = 0
    error_absent: bool = False
    implicit: bool = False
    request_volume: Volume | None = None
    entry: JsonEntry | None = None


class Inherited(NamedTuple):
    parent: int = -1
    depth: int = 0
    level: int = 0
    far: float = math.inf
    """The scaled error of the ancestor whose refining shows this tile."""
    transform: Array = IDENTITY
    scale: float = 1.0
    adds: bool = False
    error: float = 0.0
    """Unscaled, as the file gives it."""
    own: OwnFields = OwnFields()

    def add_problem(self, tiles: TileList, name: str, error: DamagedError) -> None:
        """Stand in for the tiles that a damaged file hides."""
        problem = printable(f"{name} {error}")
        tiles.add(Tile(name, self.parent, self.depth, self.level, far=self.far, problem=problem))


def place(
    tiles: TileList,
    document: IndexFile,
    path: str,
    above: Inherited,
    volume: Volume,
    contents: tuple[Content, ...],
    *,
    externals: int = 0,
) -> Inherited:
    """Add a tile, and return what its children inherit."""
    parent, depth, level, far, transform, scale, adds, error, own = above
    near = math.inf if error >= ALWAYS_REFINE else error * scale
    name = name_of(document.name, contents[0].uri) if contents else f"{document.name}#{path}"
    tile = Tile(
        name, parent, depth, level, near, far, volume, contents, transform, document.up_axis, adds,
        externals, "", own.tileset_error * (scale or 1), *own[1:-1],
    )  # fmt: skip
    row = tiles.add(tile, document.repeated)
    if own.entry:
        tiles.entries[row] = own.entry
    if contents and near < math.inf:
        far = near
    elif not externals:
        # Viewers pass through a reference at any distance, but wait for an empty tile to refine.
        far = min(far, near)
    return Inherited(row, depth + 1, level + bool(contents), far, transform, scale, adds, error)
