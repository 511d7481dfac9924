"""Expand implicit tiling, one subtree at a time, into the tiles that it stands for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import DamagedError, natural
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.tiles.subtree import Subtree
from splatflow.lod.sources.files import Access, File, name_of, refusals_naming
from splatflow.lod.sources.hierarchy import MAX_DEPTH, Content, TileList
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.placement import IndexFile, Inherited, OwnFields, place
from splatflow.lod.sources.volumes import REGION, Volume, parse_volume, subdivided

_AXES = {"QUADTREE": 2, "OCTREE": 3}
_IMPLICIT = OwnFields(implicit=True)

Cell = tuple[int, ...]


class Branch(NamedTuple):
    """A subtree that is yet to be read, by the coordinates of its root."""

    implicit: "Implicit"
    level: int
    cell: Cell
    above: Inherited


class _Fetched(NamedTuple):
    subtree: Subtree
    overrides: dict[str, Array]
    address: str
    files: int
    size: int


class Implicit:
    """The template tile of an implicit tree."""

    def __init__(
        self,
        tiling: dict[str, Any],
        volume: Volume,
        contents: tuple[Content, ...],
        error: float,
        document: IndexFile,
    ) -> None:
        self.volume, self.contents, self.error, self.document = volume, contents, error, document
        self.axes = _AXES[tiling["subdivisionScheme"]]
        self.subtree_levels = natural(tiling["subtreeLevels"], "subtreeLevels")
        older = "availableLevels" not in tiling and "maximumLevel" in tiling
        stated = tiling["maximumLevel"] + 1 if older else tiling["availableLevels"]
        self.levels = natural(stated, "availableLevels")
        self.template = str(tiling["subtrees"]["uri"])
        if not self.subtree_levels:
            raise DamagedError("has 0 as subtreeLevels, which must be 1 or more")
        if self.subtree_levels > MAX_DEPTH:
            raise SplatflowError(
                f"its subtreeLevels is {self.subtree_levels:,}, past the limit of {MAX_DEPTH}."
            )
        self._schema = document.schema

    def first_branch(self, above: Inherited) -> Branch:
        return Branch(self, 0, (0,) * self.axes, above)

    def read(self, branch: Branch, access: Access, allowance: Allowance) -> _Fetched | DamagedError:
        uri = _filled(self.template, branch.level, branch.cell)
        try:
            with Ledger(allowance) as ledger, refusals_naming(self._name(branch)):
                tileset = File(access, self.document.address, ledger)
                data, file = tileset.open(uri)
                subtree = Subtree(data, file, 2**self.axes, self.subtree_levels)
                fetched = ledger.files_read, ledger.bytes_read
                if isinstance(self._schema, str) and "tileMetadata" in subtree.json:
                    self._schema = parse_object(tileset.follow(self._schema)[0])
                overrides = subtree.overrides(self._schema or {})
                return _Fetched(subtree, overrides, file.address, *fetched)
        except DamagedError as error:
            return error

    def expand(
        self, branch: Branch, fetched: _Fetched | DamagedError, tiles: TileList
    ) -> list[Branch]:
        """Add a subtree's tiles, and return the subtrees below it."""
        try:
            if isinstance(fetched, DamagedError):
                raise fetched
            with refusals_naming(tiles.name):
                return list(self._tiles(branch, fetched, tiles))
        except DamagedError as error:
            branch.above.add_problem(tiles, self._name(branch), error)
            return []

    def _name(self, branch: Branch) -> str:
        return name_of(self.document.name, _filled(self.template, branch.level, branch.cell))

    def _tiles(self, branch: Branch, fetched: _Fetched, tiles: TileList) -> Iterator[Branch]:
        subtree, overrides, address, files, size = fetched
        branches, height = 2**self.axes, max(0, self.levels - branch.level)
        goes_on = height > self.subtree_levels
        room = (branches ** min(height, self.subtree_levels) - 1) // (branches - 1)
        tiles.expect(min(subtree.tiles.count, room) + goes_on * subtree.children.count)
        document = self.document._replace(repeated=tiles.seen_before(address))
        ranks = subtree.tiles.ranks() if overrides else ()
        own = branch.above.own
        own = own._replace(
            index_count=own.index_count + files, index_bytes=own.index_bytes + size, implicit=True
        )
        stack = [(0, 0, branch.cell, branch.above._replace(own=own))] if height else []
        while stack:
            step, morton, cell, above = stack.pop()
            level = branch.level + step
            index = (branches**step - 1) // (branches - 1) + morton
            if step == self.subtree_levels:
                if morton in subtree.children:
                    yield Branch(self, level, cell, above)
            elif index in subtree.tiles:
                volume, error = subdivided(self.volume, level, cell), self.error * 0.5**level
                if overrides:
                    given = {key: rows[ranks[index]].tolist() for key, rows in overrides.items()}
                    volume, error = _overridden(volume, error, given)
                contents = tuple(
                    content._replace(uri=_filled(content.uri, level, cell), volume=None)
                    for content, available in zip(self.contents, subtree.contents, strict=False)
                    if index in available
                )
                path = "/".join(map(str, (level, *cell)))
                above = above._replace(error=error, own=_IMPLICIT if step else own)
                below = place(tiles, document, path, above, volume, contents)
                if step + 1 < height:
                    stack += [
                        (step + 1, morton * branches + child, _child_cell(cell, child), below)
                        for child in reversed(range(branches))
                    ]


def _child_cell(cell: Cell, child: int) -> Cell:
    return tuple([2 * index + (child >> axis & 1) for axis, index in enumerate(cell)])


def _filled(template: str, level: int, cell: Cell) -> str:
    for variable, value in zip(("{level}", "{x}", "{y}", "{z}"), (level, *cell), strict=False):
        template = template.replace(variable, str(value))
    return template


def _overridden(volume: Volume, error: float, given: dict[str, Any]) -> tuple[Volume, float]:
    """Apply a tile's metadata, which outranks what subdivision computes."""
    for kind in ("sphere", "region", "box"):
        if numbers := given.get(f"TILE_BOUNDING_{kind.upper()}"):
            volume = parse_volume({kind: numbers})
    if volume[0] == REGION:
        low = given.get("TILE_MINIMUM_HEIGHT", volume[5:6])
        high = given.get("TILE_MAXIMUM_HEIGHT", volume[6:7])
        volume = parse_volume({"region": [*volume[1:5], *low, *high]})
    (error,) = given.get("TILE_GEOMETRIC_ERROR", [error])
    if not error >= 0:
        raise DamagedError(f"has {error} as a geometric error, which must be 0 or more")
    return volume, error
