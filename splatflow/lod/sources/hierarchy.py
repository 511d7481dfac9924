"""The tiles of an asset, whatever its format, packed into a table as they are found."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches
from splatflow.formats.gltf.geometry import IDENTITY
from splatflow.lod.sources.volumes import NO_VOLUME, Volume, in_world, longest_sides

MAX_TILES = 5_000_000
MAX_DEPTH = 200
# A few small files that name one another many times over would otherwise take minutes to refuse.
MAX_REPEATED_TILES = 100_000
BYTES_PER_TILE = 2500
"""What a tile costs the client in all, if it has textures and a content volume of its own."""
_BYTES_PER_KEPT_TILE = 3500
"""What its JSON adds, with the record of a change to it."""

_TILES_AT_ONCE = 2**12

Kind = Literal["3D Tiles", "glTF", "Cogs asset", "streamed SOG", "Spark .rad"]


class Content(NamedTuple):
    """A file of geometry, as the file at the address `base` names it."""

    base: str
    uri: str
    volume: Volume | None = None
    part: int | None = None
    rows: tuple[int, int] = (0, 0)
    """The offset and count of a node's splats, or of a chunk's bytes."""


@dataclass(frozen=True, eq=False)
class TilesetFile:
    """A tileset as parsed, once for each reference to it."""

    json: dict[str, Any]
    address: str
    name: str
    referrer: "TilesetFile | None" = None
    content: dict[str, Any] | None = None
    """The object in the referrer that names it."""


class JsonEntry(NamedTuple):
    tile: dict[str, Any]
    file: TilesetFile


class Tile(NamedTuple):
    name: str
    parent: int
    """The row of its parent, which comes before it, or -1."""
    depth: int
    level: int
    near: float = 0.0
    """Where it switches to finer tiles: a geometric error, a distance or a SOG level number."""
    far: float = math.inf
    """Where it switches to coarser ones, in the same measure."""
    volume: Volume = NO_VOLUME
    contents: tuple[Content, ...] = ()
    transform: Array = IDENTITY
    up_axis: str = "Z"
    adds: bool = False
    externals: int = 0
    problem: str = ""
    """Why what lies below this tile is unknown."""
    tileset_error: float = math.nan
    """For the root of a tileset file, that file's own error: infinite if it gives none."""
    index_count: int = 0
    """The tileset and subtree files that a viewer must fetch to learn of it."""
    index_bytes: int = 0
    error_absent: bool = False
    implicit: bool = False
    request_volume: Volume | None = None
    """In the tile's own space."""
    openings: str = ""
    """For a chunk of a `.rad`, a sample of the nodes whose children it holds."""


_ROW = np.dtype(
    [
        ("name", "O"), ("parent", "i8"), ("depth", "i4"), ("level", "i4"), ("near", "f8"),
        ("far", "f8"), ("volume", "f8", 13), ("contents", "O"), ("transform", "O"),
        ("up_axis", "U1"), ("adds", "?"), ("externals", "i4"), ("problem", "O"),
        ("tileset_error", "f8"), ("index_count", "i4"), ("index_bytes", "i8"),
        ("error_absent", "?"), ("implicit", "?"), ("request_volume", "O"),
        ("openings", "O"), ("content_count", "i4"), ("node_size", "f8"),
    ]
)  # fmt: skip
_PACKED_AT_ONCE = 4096


@dataclass(frozen=True)
class Hierarchy:
    """`tiles` has the fields of `Tile`, with volumes in world space, and two derived ones."""

    kind: Kind
    name: str
    tiles: Array
    levels: int
    root_file: TilesetFile | None
    entries: dict[int, JsonEntry]
    """By row. These two are only kept for a repair."""
    held_bytes: int


class TileList:
    """Collects tiles within the stated limits and the memory budget."""

    def __init__(self, name: str, spare_bytes: int, keeps_json: bool = False) -> None:
        self.name, self._spare_bytes, self.keeps_json = name, spare_bytes, keeps_json
        self.bytes_per_tile = BYTES_PER_TILE + _BYTES_PER_KEPT_TILE * keeps_json
        self.root_file: TilesetFile | None = None
        self.entries: dict[int, JsonEntry] = {}
        self.count = 0
        self._loose: list[Tile] = []
        self._packed: list[Array] = []
        self._files: set[str] = set()
        self._repeated = 0

    def add(self, tile: Tile, repeated: bool = False) -> int:
        """Return the tile's row. `repeated` says that its file has been walked before."""
        self.expect(1)
        self.check_depth(tile.depth)
        if repeated:
            self.count_repeat()
        self._loose.append(tile)
        self.count += 1
        if len(self._loose) == _PACKED_AT_ONCE:
            self._pack()
        return self.count - 1

    def seen_before(self, address: str) -> bool:
        seen = address in self._files
        self._files.add(address)
        return seen

    def cycle(self, referrer: str, name: str) -> SplatflowError:
        return SplatflowError(
            f"{self.name} has a cycle: {referrer} refers to {name}, which lies above it in the "
            "tree. Remove that reference."
        )

    def count_repeat(self) -> None:
        self._repeated += 1
        if self._repeated > MAX_REPEATED_TILES:
            raise SplatflowError(
                f"{self.name} names the same files again and again, past the limit of "
                f"{MAX_REPEATED_TILES:,} repeated tiles. Audit those files one at a time."
            )

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise SplatflowError(
                f"{self.name} is nested past the limit of {MAX_DEPTH} tiles deep. "
                "Audit a file further down its tree, or build a shallower one."
            )

    def expect(self, more: int) -> None:
        total = self.count + more
        if total > MAX_TILES:
            raise SplatflowError(
                f"{self.name} has at least {total:,} tiles, past the limit of {MAX_TILES:,}. "
                "Audit its parts one at a time."
            )
        if total * self.bytes_per_tile > self._spare_bytes:
            raise SplatflowError(
                f"{self.name} has at least {total:,} tiles, and the memory budget holds the table "
                f"of {self._spare_bytes // self.bytes_per_tile:,}. Raise it (--memory)."
            )

    def finish(self, kind: Kind, name: str) -> Hierarchy:
        self._pack()
        tiles = np.concatenate(self._packed)
        self._packed.clear()
        levels = int(tiles["level"][tiles["content_count"] > 0].max(initial=0)) + 1
        held = len(tiles) * self.bytes_per_tile
        return Hierarchy(kind, name, tiles, levels, self.root_file, self.entries, held)

    def _pack(self) -> None:
        rows = np.empty(len(self._loose), _ROW)
        for field, values in zip(Tile._fields, zip(*self._loose, strict=True), strict=False):
            boxed = _ROW[field].hasobject
            rows[field] = np.fromiter(values, object, len(rows)) if boxed else values
        transforms = np.array([tile.transform for tile in self._loose]).reshape(-1, 4, 4)
        rows["volume"] = in_world(rows["volume"], transforms)
        rows["node_size"] = longest_sides(rows["volume"])
        rows["content_count"] = [len(tile.contents) or bool(tile.problem) for tile in self._loose]
        self._packed.append(rows)
        self._loose.clear()


def tile_spans(count: int) -> list[slice]:
    """Cut a table into spans, whose temporary arrays then add nothing to the cost per tile."""
    return [slice(at.start, at.stop) for at in batches(count, _TILES_AT_ONCE)]
