"""Open an asset, and cut its tiles into batches, whose figures are merged by level."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError, printable
from splatflow.core.sizes import MB, batches, slices
from splatflow.engine.budget import Budget
from splatflow.engine.plan import PlanContext
from splatflow.formats.damage import DamagedError, describe_unknown
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.sniff import looks_like_object
from splatflow.formats.tiles.content import MAGICS
from splatflow.lod.measure import streamed
from splatflow.lod.measure.figures import PARTS, LevelTally, level_rows
from splatflow.lod.measure.meshes import BatchContext, measure_meshes
from splatflow.lod.measure.parcels import Parcel
from splatflow.lod.measure.rad import measure_chunks
from splatflow.lod.sources.boxes import asset_axes, oriented_boxes
from splatflow.lod.sources.cogs import AssetWalk, cogsbin_refusal
from splatflow.lod.sources.files import Access, File, refusals_naming
from splatflow.lod.sources.hierarchy import Content, Hierarchy, Kind, Tile, TileList
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.nesting import doubtful_ancestors
from splatflow.lod.sources.rad import is_rad, walk_rad
from splatflow.lod.sources.tileset import PARSED_JSON_GROWTH, TilesetWalk
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

ROOT_NAMES = ("tileset.json", "lod-meta.json")
# Batches follow from the count of tiles alone, so that sums round alike on any resources.
WANTED_TASKS, MOST_TILES_PER_TASK = 64, 512
MERGED_AT_ONCE = 8
LEAST_ROOM = 20 * MB

Tallies = dict[int, LevelTally]


class Measured(NamedTuple):
    parcel: Parcel
    tallies: Tallies


@dataclass(frozen=True)
class AssetSurvey:
    hierarchy: Hierarchy
    batches: list["partial[Measured]"]
    """Each measures some tiles, and is small enough to send to a worker."""
    sizes: list[int]
    """Their numbers of tiles."""


def find_root(source: PathLike | Location) -> Location:
    """Return the asset's first file, also when given the folder that holds it."""
    root = Location.of(source)
    if root.name.lower().endswith(".cogsbin"):
        raise cogsbin_refusal(str(root))
    if root.is_http or not root.existing().is_folder:
        return root
    for name in ROOT_NAMES:
        if (root / name).exists():
            return root / name
    raise SplatflowError(
        f"{root} is a folder with no {' or '.join(ROOT_NAMES)}. Name the asset's root file."
    )


def mesh_batches(tiles: int, per_task: int | None = None) -> list[range]:
    return batches(tiles, per_task or min(MOST_TILES_PER_TASK, tiles // WANTED_TASKS + 1))


def survey(
    access: Access,
    context: PlanContext,
    tiles_per_task: int | None = None,
    keeps_json: bool = False,
) -> AssetSurvey:
    """Read the hierarchy now, and leave the geometry to the tasks."""
    here = Budget.local(context.resources) if context.on_cluster else context.budget
    here.require(LEAST_ROOM, "an audit")
    hierarchy = _walk(access, here.most_bytes, keeps_json)
    tiles = hierarchy.tiles
    if context.on_cluster:
        allowance = Allowance.on_cluster(context.budget)
    else:
        room = here.most_bytes - hierarchy.held_bytes
        allowance = Allowance.within(max(room, LEAST_ROOM), here.slots)
    if hierarchy.kind == "streamed SOG":
        spans = [range(*at) for at in pairwise([*streamed.file_starts(tiles), len(tiles)])]
    else:
        spans = mesh_batches(len(tiles), tiles_per_task)
    measure = partial(_measure, hierarchy.kind, access, allowance)
    with np.errstate(all="ignore"):
        work = [partial(measure, *batch) for batch in _with_context(hierarchy, spans)]
    return AssetSurvey(hierarchy, work, list(map(len, spans)))


def _with_context(
    hierarchy: Hierarchy, spans: list[range]
) -> Iterator[tuple[Parcel, BatchContext]]:
    tiles, is_tileset = hierarchy.tiles, hierarchy.kind == "3D Tiles"
    axes = asset_axes(oriented_boxes(tiles["volume"][:1])[0]) if is_tileset else np.eye(3)
    rows, ancestors = doubtful_ancestors(tiles if is_tileset else tiles[:1]).T
    for at in spans:
        own = slice(*np.searchsorted(rows, [at.start, at.stop]))
        above, which = np.unique(ancestors[own], return_inverse=True)
        context = BatchContext(axes, rows[own] - at.start, which, above, tiles["volume"][above])
        yield Parcel(tiles[at.start : at.stop]), context


def merged_levels(count: int, tallies: Sequence[Tallies]) -> Array:
    """Return a row for each level. Batches are merged as a tree, which keeps the sums accurate."""
    while len(tallies) > 1:
        tallies = [*map(_merge, slices(tallies, MERGED_AT_ONCE))]
    return level_rows(tallies[0], count)


def _walk(access: Access, room: int, keeps_json: bool) -> Hierarchy:
    root, allowance = access.root, Allowance.within(room, 1)
    name, tiles = printable(root.name), TileList(str(root), room, keeps_json)
    try:
        with refusals_naming(str(root)), np.errstate(all="ignore"):
            with Ledger(allowance) as ledger:
                if is_rad(access):
                    walk_rad(File(access, root.url, ledger), tiles, name)
                    return tiles.finish("Spark .rad", name)
                data, _ = File(access, root.url, ledger).open("")
                if data[:4] in MAGICS:
                    document = {"meshes": ()}
                elif looks_like_object(data):
                    # The bulk of a large .gltf is a few long strings, which do not grow.
                    structure = data.count(b",") * 16
                    ledger.claim(len(data) * 2 + min(len(data), structure) * PARSED_JSON_GROWTH)
                    document = parse_object(data)
                else:
                    raise DamagedError(describe_unknown(data))
            kind = _kind_of(document)
            if kind == "3D Tiles":
                TilesetWalk(access, allowance, tiles).run(document, name, ledger.bytes_read)
            elif kind == "Cogs asset":
                AssetWalk(access, allowance, tiles).run(document, name)
            elif kind == "streamed SOG":
                streamed.walk_streamed(data, access, tiles)
            else:
                tiles.add(Tile(name, -1, 0, 0, contents=(Content(root.url, ""),)))
            if not tiles.count:
                raise DamagedError("names no geometry")
            hierarchy = tiles.finish(kind, name)
            if kind in ("Cogs asset", "streamed SOG"):
                hierarchy.tiles[["index_count", "index_bytes"]][0] = 1, ledger.bytes_read
            return hierarchy
    except DamagedError as error:
        raise _unreadable(printable(f"{root} {error}")) from None


def _kind_of(document: dict[str, Any]) -> Kind:
    if "root" in document:
        return "3D Tiles"
    if "entities" in document:
        return "Cogs asset"
    if "lodLevels" in document:
        return "streamed SOG"
    if "meshes" in document or "nodes" in document:
        return "glTF"
    if "post" in document:
        raise SplatflowError("it is a batch file. Give it to `splatflow run`.")
    raise DamagedError("is JSON, but has none of the keys root, entities, lodLevels and meshes")


def _unreadable(problem: str) -> SplatflowError:
    return SplatflowError(
        f"{problem}. Give a whole tileset.json, glTF or GLB file, .rad, Cogs .asset or "
        "lod-meta.json."
    )


def _measure(
    kind: Kind, access: Access, allowance: Allowance, batch: Parcel, context: BatchContext
) -> Measured:
    tiles = batch.rows
    if kind == "streamed SOG":
        rows = streamed.measure_splats(tiles, access, allowance)
    elif kind == "Spark .rad":
        rows = measure_chunks(tiles, access, allowance)
    else:
        rows = measure_meshes(tiles, access, allowance, context)
    if kind == "glTF" and rows["missing_count"][0]:
        raise _unreadable(rows["problem"][0])
    hidden = tiles["problem"] != ""
    rows["problem"][hidden], rows["missing_count"][hidden] = tiles["problem"][hidden], 1
    rows["node_count"] = is_node = tiles["content_count"] > 0
    drawn = (rows["high"] - rows["low"]).max(axis=1)
    size = np.where(np.isnan(tiles["node_size"]), drawn, tiles["node_size"])
    for part in PARTS:
        rows[f"node_size_{part}"] = np.where(is_node, size, np.nan)
    levels = sorted(set(tiles["level"][is_node].tolist()))
    tallies = {level: LevelTally.of(rows[tiles["level"] == level]) for level in levels}
    return Measured(Parcel(rows), tallies)


def _merge(parts: Sequence[Tallies]) -> Tallies:
    tallies: Tallies = {}
    for part in parts:
        for level, tally in part.items():
            tallies[level] = tallies.get(level, LevelTally()) + tally
    return tallies
