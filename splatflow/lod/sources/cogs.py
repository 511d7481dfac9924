"""Walk a Cogs `.asset` hierarchy. Each lod that holds models is a tile, below the next coarser."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from splatflow.core.errors import SplatflowError, printable
from splatflow.formats.damage import DamagedError, natural
from splatflow.formats.lenient_json import parse_object
from splatflow.lod.sources.files import Access, File, name_of, refusals_naming, suffix_of
from splatflow.lod.sources.hierarchy import Content, Tile, TileList
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.placement import IndexFile
from splatflow.lod.sources.tileset import PARSED_JSON_GROWTH, identity_of
from splatflow.lod.sources.volumes import NO_VOLUME, Volume, box_volume, finite_numbers


class _Distances(NamedTuple):
    """The distances at which an entity is drawn, and the box of its group."""

    near: float = 0.0
    far: float = math.inf
    volume: Volume = NO_VOLUME


class _Coarser(NamedTuple):
    row: int = -1
    level: int = -1


class _Found(NamedTuple):
    """A model, a group, or why an asset cannot be read."""

    item: Content | dict[str, Any] | DamagedError
    document: IndexFile
    nesting: int


class AssetWalk:
    def __init__(self, access: Access, allowance: Allowance, tiles: TileList) -> None:
        self.access, self.allowance, self.tiles = access, allowance, tiles

    def run(self, asset: dict[str, Any], name: str) -> None:
        address = self.access.root.url
        document = IndexFile(address, name, chain=(identity_of(address),))
        self._lod([*self._flattened(asset["entities"], document, 0)], _Distances(), _Coarser())

    def _lod(self, found: list[_Found], span: _Distances, above: _Coarser) -> _Coarser:
        """Add entities that are drawn together, and return the finest tile among them."""
        level = above.level + 1
        blank = Tile("", above.row, level, level, span.near, span.far, span.volume)
        added = [above]
        if models := [(item, file) for item, file, _ in found if isinstance(item, Content)]:
            first, file = models[0]
            part = "" if first.part is None else f" (part {first.part})"
            name, contents = name_of(file.name, first.uri) + part, [model for model, _ in models]
            row = self.tiles.add(blank._replace(name=name, contents=tuple(contents)))
            added.append(_Coarser(row, level))
        for item, file, depth in found:
            try:
                if isinstance(item, DamagedError):
                    raise item
                if isinstance(item, dict):
                    with refusals_naming(self.tiles.name):
                        added.append(self._group(item, file, span, above, depth))
            except DamagedError as error:
                if len(file.chain) == 1:
                    raise
                problem = printable(f"{file.name} {error}")
                row = self.tiles.add(blank._replace(name=file.name, problem=problem))
                added.append(_Coarser(row, level))
        return max(added, key=lambda tile: tile.level)

    def _group(
        self, group: Any, document: IndexFile, span: _Distances, above: _Coarser, nesting: int
    ) -> _Coarser:
        properties, lods, volume = group.get("properties", {}), group["lods"], span.volume
        if "bbox" in properties:
            box = finite_numbers(properties["bbox"], 6, "a bbox")
            volume = box_volume(box[:3], box[3:])
        limits = [0.0, *map(float, properties.get("errors", ())), math.inf]
        if len(limits) <= len(lods) or not all(limit >= 0 for limit in limits):
            raise DamagedError(
                f"has a LodGroup with {len(lods)} lods and the errors {limits[1:-1]!r:.80}, "
                "where each lod needs a distance of 0 or more"
            )
        for index in reversed(range(len(lods))):
            far = min(limits[index + 1], span.far)
            inner = _Distances(max(limits[index], span.near), far, volume)
            entities = lods[index] if isinstance(lods[index], list) else [lods[index]]
            above = self._lod([*self._flattened(entities, document, nesting + 1)], inner, above)
        return above

    def _flattened(
        self, entities: list[Any], document: IndexFile, nesting: int
    ) -> Iterator[_Found]:
        self.tiles.check_depth(nesting)
        for entity in entities:
            if document.repeated:
                self.tiles.count_repeat()
            if not isinstance(entity, dict):
                raise DamagedError(f"has {entity!r:.40} as an entity, which must be a JSON object")
            if "lods" in entity:
                yield _Found(entity, document, nesting)
            elif "model" in entity:
                yield _Found(_model(entity["model"], document), document, nesting)
            elif "asset" in entity:
                yield from self._asset(_source(entity["asset"], document), document, nesting + 1)
            if entity.get("children"):
                yield from self._flattened(entity["children"], document, nesting + 1)

    def _asset(self, uri: str, document: IndexFile, nesting: int) -> list[_Found]:
        name = name_of(document.name, uri)
        inner = IndexFile(document.address, name, chain=(*document.chain, name))
        try:
            with Ledger(self.allowance) as ledger, refusals_naming(name):
                data, file = File(self.access, document.address, ledger).open(uri)
                ledger.claim(len(data) * PARSED_JSON_GROWTH)
                entities = parse_object(data)["entities"]
            identity = identity_of(file.address)
            if identity in document.chain:
                raise self.tiles.cycle(document.name, name)
            chain, repeated = (*document.chain, identity), self.tiles.seen_before(identity)
            inner = IndexFile(file.address, name, chain=chain, repeated=repeated)
            with refusals_naming(self.tiles.name):
                return list(self._flattened(entities, inner, nesting))
        except DamagedError as error:
            return [_Found(error, inner, nesting)]


def cogsbin_refusal(name: str) -> SplatflowError:
    return SplatflowError(
        f"{name} is a .cogsbin file, whose format is not public. Export the models as glTF or GLB."
    )


def _source(field: Any, document: IndexFile) -> str:
    uri = field["source"] if isinstance(field, dict) else field
    if not isinstance(uri, str) or not uri:
        raise DamagedError(f"has {uri!r:.40} as a source, which must be a path")
    if suffix_of(uri) == ".cogsbin":
        raise cogsbin_refusal(name_of(document.name, uri))
    return uri


def _model(field: Any, document: IndexFile) -> Content:
    part = field.get("part") if isinstance(field, dict) else None
    whole = part is None or part == -1
    uri = _source(field, document)
    return Content(document.address, uri, part=None if whole else natural(part, "a part"))
