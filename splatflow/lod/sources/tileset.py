"""Walk a 3D Tiles tileset, through its external tilesets and subtrees, reading no geometry."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.formats.damage import MALFORMED, DamagedError, explained
from splatflow.formats.gltf.geometry import column_major
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.sniff import looks_like_object
from splatflow.formats.tiles.content import TO_Z_UP
from splatflow.lod.sources.files import Access, File, name_of, refusals_naming, suffix_of
from splatflow.lod.sources.hierarchy import Content, JsonEntry, TileList, TilesetFile
from splatflow.lod.sources.implicit import Branch, Implicit
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.placement import IndexFile, Inherited, OwnFields, place
from splatflow.lod.sources.volumes import finite_numbers, parse_volume
from splatflow.storage.location import Location
from splatflow.storage.requests import REQUESTS_AT_ONCE, map_in_threads

PARSED_JSON_GROWTH = 10
"""Python's objects for a tileset take about this many times its text."""

_GEOMETRY_SUFFIXES = {".glb", ".gltf", ".b3dm", ".i3dm", ".pnts", ".cmpt", ".vctr", ".geom"}


class _Reference(NamedTuple):
    """A tile with contents that may be tilesets, which only reading them can tell."""

    tile: dict[str, Any]
    above: Inherited
    document: IndexFile
    path: str


class TilesetWalk:
    """Files are taken in the order they are found, so rows do not depend on the network."""

    def __init__(self, access: Access, allowance: Allowance, tiles: TileList) -> None:
        self.access, self.allowance, self.tiles = access, allowance, tiles
        self._waiting: deque[_Reference | Branch] = deque()

    def run(self, tileset: dict[str, Any], name: str, size: int = 0) -> None:
        address = self.access.root.url
        kept = TilesetFile(tileset, address, name) if self.tiles.keeps_json else None
        self.tiles.root_file = kept
        self._tileset(tileset, size, Inherited(), IndexFile(address, name, kept=kept))
        at_once = 1 if self.access.root.is_local else REQUESTS_AT_ONCE
        while self._waiting:
            self.tiles.expect(len(self._waiting))
            wave = [self._waiting.popleft() for _ in range(min(at_once, len(self._waiting)))]
            for item, fetched in zip(wave, map_in_threads(self._fetch, wave), strict=True):
                if isinstance(item, Branch):
                    self._waiting += item.implicit.expand(item, fetched, self.tiles)
                else:
                    self._referring_tile(item, fetched)

    def _fetch(self, item: _Reference | Branch) -> Any:
        if isinstance(item, Branch):
            return item.implicit.read(item, self.access, self.allowance)
        return [
            self._external(content, item.document) if _may_be_tileset(content, item.tile) else None
            for content in _contents(item.tile, item.document)
        ]

    def _external(self, content: Content, document: IndexFile) -> tuple[Any, int, str] | None:
        """Return a tileset, its size and its address. Measuring will report anything else."""
        name = name_of(document.name, content.uri)
        try:
            with Ledger(self.allowance) as ledger, refusals_naming(name):
                data, file = File(self.access, document.address, ledger).open(content.uri)
                if not looks_like_object(data):
                    return None
                ledger.claim(len(data) * PARSED_JSON_GROWTH)
                parsed = parse_object(data)
        except DamagedError:
            return None
        return (parsed, ledger.bytes_read, file.address) if "root" in parsed else None

    def _tileset(
        self, tileset: dict[str, Any], size: int, above: Inherited, document: IndexFile
    ) -> None:
        up_axis = str(tileset.get("asset", {}).get("gltfUpAxis", document.up_axis)).upper()
        if up_axis not in TO_Z_UP:
            raise DamagedError(f"has {up_axis!r:.20} as gltfUpAxis, which must be X, Y or Z")
        metadata = tileset.get("extensions", {}).get("3DTILES_metadata", tileset)
        document = document._replace(
            up_axis=up_axis,
            schema=metadata.get("schema") or metadata.get("schemaUri") or document.schema,
            chain=(*document.chain, identity_of(document.address)),
        )
        own = OwnFields(_error(tileset, math.inf), index_count=int(size > 0), index_bytes=size)
        above = above._replace(error=_error(tileset, above.error), own=own)
        self._descend([(tileset["root"], above, "root")], document)

    def _descend(self, stack: list[tuple[Any, Inherited, str]], document: IndexFile) -> None:
        while stack:
            tile, above, path = stack.pop()
            if document.kept:
                above = above._replace(own=above.own._replace(entry=JsonEntry(tile, document.kept)))
            try:
                stack += self._tile(tile, _entered(tile, above), document, path)
            except MALFORMED as error:
                ours = explained(error)
                located = DamagedError(f"{ours}, in the tile {path}")
                raise located if isinstance(ours, DamagedError) else ours from None

    def _tile(
        self, tile: dict[str, Any], above: Inherited, document: IndexFile, path: str
    ) -> Iterable[tuple[Any, Inherited, str]]:
        """Add a tile and return its children, or else leave it to wait for the files it names."""
        contents, volume = _contents(tile, document), parse_volume(tile.get("boundingVolume"))
        tiling = _field(tile, "implicitTiling", "3DTILES_implicit_tiling")
        if tiling is not None:
            implicit = Implicit(tiling, volume, contents, above.error, document)
            self._waiting.append(implicit.first_branch(above))
        elif any(_may_be_tileset(content, tile) for content in contents):
            self._waiting.append(_Reference(tile, above, document, path))
        else:
            return _children(tile, place(self.tiles, document, path, above, volume, contents), path)
        if document.repeated:
            self.tiles.count_repeat()
        return ()

    def _referring_tile(self, item: _Reference, externals: list[Any]) -> None:
        tile, above, document, path = item
        pairs = list(zip(_contents(tile, document), externals, strict=True))
        geometry = tuple(content for content, external in pairs if external is None)
        volume = parse_volume(tile.get("boundingVolume"))
        count = len(pairs) - len(geometry)
        below = place(self.tiles, document, path, above, volume, geometry, externals=count)
        for (content, external), written in zip(pairs, content_objects(tile), strict=True):
            if external is not None:
                tileset, size, address = external
                name = name_of(document.name, content.uri)
                embedded = content.uri.startswith("data:")
                if identity_of(address) in document.chain and not embedded:
                    raise self.tiles.cycle(document.name, name)
                repeated = self.tiles.seen_before(identity_of(address))
                kept = document.kept and TilesetFile(tileset, address, name, document.kept, written)
                inner = document._replace(address=address, name=name, repeated=repeated, kept=kept)
                self._guarded(partial(self._tileset, tileset, size, below, inner), inner, below)
        self._guarded(
            lambda: self._descend(list(_children(tile, below, path)), document), document, below
        )

    def _guarded(self, walk: Callable[[], None], document: IndexFile, above: Inherited) -> None:
        try:
            with refusals_naming(self.tiles.name):
                walk()
        except DamagedError as error:
            above.add_problem(self.tiles, document.name, error)


def identity_of(address: str) -> str:
    """Return the same text for every spelling of one file."""
    return os.path.realpath(address) if Location(address).is_local else address


def _field(tile: dict[str, Any], key: str, extension: str) -> Any:
    """Return a part of 3D Tiles 1.1, or the extension of 1.0 that preceded it."""
    return tile[key] if key in tile else tile.get("extensions", {}).get(extension)


def content_objects(tile: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield those of a tile's contents that name a file."""
    listed = _field(tile, "contents", "3DTILES_multiple_contents")
    if isinstance(listed, dict):
        listed = listed.get("contents") or listed["content"]
    for content in listed or ([tile["content"]] if tile.get("content") else ()):
        uri = content.get("uri", content.get("url"))
        if not isinstance(uri, str | None):
            raise DamagedError(f"has {uri!r:.40} as a content's uri, which must be text")
        if uri:
            yield content


def _contents(tile: dict[str, Any], document: IndexFile) -> tuple[Content, ...]:
    contents = []
    for content in content_objects(tile):
        volume = parse_volume(content["boundingVolume"]) if "boundingVolume" in content else None
        contents.append(Content(document.address, content.get("uri") or content["url"], volume))
    return tuple(contents)


def _may_be_tileset(content: Content, tile: dict[str, Any]) -> bool:
    suffix = suffix_of(content.uri)
    return suffix == ".json" or not (suffix in _GEOMETRY_SUFFIXES or tile.get("children"))


def _entered(tile: dict[str, Any], above: Inherited) -> Inherited:
    """Apply a tile's own transform, refinement and error to what it inherits."""
    if tile.get("transform") is not None:
        transform = above.transform @ column_major(
            finite_numbers(tile["transform"], 16, "a transform")
        )
        finite_numbers(transform.ravel().tolist(), 16, "the product of its transforms")
        scale = float(np.linalg.norm(transform[:3, :3], axis=0).max())
        above = above._replace(transform=transform, scale=scale)
    absent, request = tile.get("geometricError") is None, tile.get("viewerRequestVolume")
    if absent or request:
        volume = parse_volume(request) if request else None
        above = above._replace(own=above.own._replace(error_absent=absent, request_volume=volume))
    adds = str(tile["refine"]).upper() == "ADD" if "refine" in tile else above.adds
    return Inherited(*above[:-3], adds, _error(tile, above.error), above.own)


def _error(owner: dict[str, Any], inherited: float) -> float:
    value = owner.get("geometricError")
    try:
        error = inherited if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        error = math.nan
    if not error >= 0:
        raise DamagedError(f"has {value!r:.40} as a geometricError, which must be 0 or more")
    return error


def _children(
    tile: dict[str, Any], below: Inherited, path: str
) -> Iterator[tuple[Any, Inherited, str]]:
    children = tile.get("children") or ()
    return ((children[index], below, f"{path}/{index}") for index in reversed(range(len(children))))
