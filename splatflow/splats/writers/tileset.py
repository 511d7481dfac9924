"""Write 3D Tiles: a tree of SPZ-compressed glTF tiles that refine by replacement."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import warn
from splatflow.core.sizes import ceil_div, slices
from splatflow.core.tokens import token
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.gltf.splats import EXTENSION, MOST_COEFFS, SPZ_EXTENSION, packed_frame
from splatflow.formats.splat_values import Array, Block, coeffs_of
from splatflow.formats.spz import attributes, container
from splatflow.formats.spz.encode import encode_positions, encode_splats
from splatflow.lod.rules import AUDIT_FILES, LodRules, rules_asked_by
from splatflow.lod.tileset_json import box_between, tile_pieces, tileset_pieces
from splatflow.place.axes import Y_UP_TO_Z_UP
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.levels.pyramid import (
    MOST_ROWS,
    SHRINKING,
    SOFTENING,
    BuiltTile,
    TileBuilder,
    siblings,
)
from splatflow.splats.levels.tree import LEAF_ROWS, short_box
from splatflow.splats.levels.windows import Cell, RecordSpan, merging_sink, read_pieces
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless
from splatflow.splats.writers import lossy
from splatflow.splats.writers.glb import warn_of_gltf_losses
from splatflow.splats.writers.gltf_placement import GltfPlacement
from splatflow.storage.fingerprints import crc_of
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, joined
from splatflow.storage.requests import requests_to_read, requests_to_write

# A viewer refines a tile whose error covers 16 pixels, and a blur of 1.6 begins to show.
ERROR_PER_BLUR = 10
# A root with more would have splats too small to draw while the scene is still many pixels wide.
_MOST_ROOT_ROWS = 2048
# Siblings with this many times fewer splats than others are floaters. A parent of their own would
# save nothing, and its error, as wide as they are far apart, would pass to all its ancestors.
_STRAY_RATIO = 64

_USUAL_LEAF_ROWS = 2 * LEAF_ROWS // 3
_PARENTS_PER_TASK = 2
# CesiumJS draws splats only if the tileset names these.
_NEEDS = dict.fromkeys(("extensionsUsed", "extensionsRequired"), (EXTENSION, SPZ_EXTENSION))


class _Saved(NamedTuple):
    clamped: dict[str, int]
    crc: str


class _Subtree(NamedTuple):
    node: BuiltTile
    box: Array
    """Around all that lies below it too."""
    blur: float
    """How far its splats lie from the source's."""
    children: Sequence["_Subtree"] = ()


_Refit = Callable[[list[list[_Subtree]]], list[RecordSpan]]
"""Gives the splats by which each child of some families shows in its parent."""


def write(
    cloud: Cloud,
    destination: Location,
    location: Sequence[float] | None = None,
    heading: float | None = None,
    height_offset: float | None = None,
    statistics: bool | LodRules = False,
    refit: bool = False,
) -> Job[Written]:
    placement = GltfPlacement.on_globe(cloud, location, heading, height_offset)
    held, rules = with_coeffs(cloud, MOST_COEFFS), rules_asked_by(statistics)
    sink = merging_sink(held, 4)
    layout = sink.layout
    assert isinstance(layout, Lossless)
    rows, is_mip = Arrangement(held, "morton", sink), cloud.attrs.get("render_mode") == "mip"

    def plan(context: PlanContext) -> Plan[Written]:
        widths = [ceil_div(rows.count, _USUAL_LEAF_ROWS)]
        while widths[-1] > 1 or rows.count > _MOST_ROOT_ROWS * SHRINKING ** (len(widths) - 1):
            widths.append(ceil_div(widths[-1], SHRINKING + 1))
        spill, save = requests_to_write(context.scratch), requests_to_write(destination)
        tiling = rows.ranges(
            "Tiling",
            scratch_bytes=4
            * layout.words
            * rows.count
            * (1 + SHRINKING * refit)
            // (SHRINKING - 1),
            requests=ceil_div(rows.count, WINDOW_ROWS) * spill + widths[0] * save,
        )
        coarsening = Stage(
            "Coarsening",
            range(sum(ceil_div(width, _PARENTS_PER_TASK) for width in widths[1:])),
            sink.fixed_bytes * _PARENTS_PER_TASK * MOST_ROWS // WINDOW_ROWS,
            requests=(sum(widths) - 1) * requests_to_read(context.scratch)
            + sum(widths[1:]) * (save + spill),
        )
        fitting = (
            _refitting(held, layout, rows.count, widths, context)
            if refit
            else Plan([], lambda *_: _as_merged)
        )
        audits = []
        if rules:
            from splatflow.lod.audit import audit_plan

            audits.append(audit_plan(destination, rules, None, sum(widths), context))

        def run(workspace: Workspace) -> Written:
            _say_what_is_lost(cloud, placement)
            root = workspace.staged(destination)
            saving = partial(_save, root.parent, is_mip)
            folder = workspace.folder("levels")
            builder = TileBuilder(layout, folder, saving, placement.to_gltf, refit)
            leaves = [node for nodes in tiling.run(workspace, builder.leaves) for node in nodes]
            rows.discard_runs()
            written = lossy.written(rows, [*map(_tally, leaves)], "SPZ")
            tops = _coarsened(
                workspace, coarsening, builder, leaves, fitting.run(workspace, leaves)
            )
            assert workspace.output
            workspace.output.crcs = _crcs(tops)
            root.write(joined(_json(tops, placement)))
            for audit in audits:
                progress.note(audit.run(workspace).text())
            return written

        return Plan(
            [tiling, fitting, coarsening, *audits],
            run,
            output_bytes=int(rows.count * (17 + held.coeffs) * SHRINKING / (SHRINKING - 1)),
            files=sum(widths) + 1,
            folders=1,
            requests=save,
        )

    companions = ["tiles", *(AUDIT_FILES if rules else ())]
    return rows.job(destination, plan, companions=companions)


def _as_merged(families: list[list[_Subtree]]) -> list[RecordSpan]:
    return [child.node.coarser for family in families for child in family]


def _refitting(
    cloud: Cloud, layout: Lossless, count: int, widths: list[int], context: PlanContext
) -> Plan[_Refit]:
    """`run(workspace, leaves)` surveys those, which unlike the cloud are in the tree's frame."""
    from splatflow.splats.levels.refit.pieces import Refitter
    from splatflow.splats.levels.refit.viewing import surveying_views

    counts = [ceil_div(count, SHRINKING**level) for level in range(len(widths))]
    refitter = Refitter(layout)
    stage = refitter.stage(list(pairwise(counts)), widths[0], context)

    def run(workspace: Workspace, leaves: list[BuiltTile]) -> _Refit:
        parts = [(at.count, partial(read_pieces, [at.own], layout)) for at in leaves if at.own]
        placed = Cloud.of(token(leaves[0].coarser.file.url), parts, cloud.coeffs, None, cloud.attrs)
        viewing = workspace.execute(surveying_views(placed, context, "y"))

        def refit(families: list[list[_Subtree]]) -> list[RecordSpan]:
            cells = [
                Cell(node.own, node.coarser, node.box, SOFTENING * _blur_above(family))
                for family in families
                for node, *_ in family
                if node.own
            ]
            views = viewing.for_level(sum(cell.merged.rows for cell in cells) / count)
            return [cell.merged for cell in refitter.run(workspace, stage, cells, views)]

        return refit

    return Plan([surveying_views(cloud.stand_in(), context, "y"), stage], run)


def _say_what_is_lost(cloud: Cloud, placement: GltfPlacement) -> None:
    warn_of_gltf_losses(cloud)
    if placement.axes is None:
        warn(
            "The cloud has no place on Earth, so the tileset is in local coordinates and a globe "
            "will not show it. Give --location LON,LAT,HEIGHT, or --crs."
        )
    if placement.note:
        progress.note(placement.note)


def _tally(leaf: BuiltTile) -> lossy.WriteCounts:
    """Count the source's splats, and not the pieces of those that were split."""
    shrunk = {"a size too wide for CesiumJS even in pieces": leaf.shrunk} if leaf.shrunk else {}
    return lossy.WriteCounts(leaf.count, leaf.saved.clamped | shrunk)


def _coarsened(
    workspace: Workspace, stage: Stage, builder: TileBuilder, leaves: list[BuiltTile], refit: _Refit
) -> list[_Subtree]:
    """Return the tiles of the coarsest level."""
    tiles, level = [_Subtree(node, node.box, 0.0) for node in leaves], 0
    while len(tiles) > 1 or tiles[0].node.count > _MOST_ROOT_ROWS:
        # Wider splats would only be split again, into as many pieces.
        if 2 * sum(tile.node.wide for tile in tiles) > sum(tile.node.count for tile in tiles):
            break
        level += 1
        families = [tiles[at.start : at.stop] for at in siblings([tile.node for tile in tiles])]
        counts = [sum(tile.node.count for tile in family) for family in families]
        least = max(counts) / _STRAY_RATIO
        merged = [n for n, count in enumerate(counts) if count >= least]
        coarser = iter(refit([families[n] for n in merged]))
        calls = [
            Call(
                builder.parents,
                {f"{level}/{n}": [next(coarser) for _ in families[n]] for n in at},
                [_blur_above(families[n]) for n in at],
            )
            for at in slices(merged, _PARENTS_PER_TASK)
        ]
        nodes = [node for own in workspace.run(replace(stage, tasks=calls)) for node in own]
        parents = {n: [_parent(node, families[n])] for n, node in zip(merged, nodes, strict=True)}
        tiles = [tile for n, family in enumerate(families) for tile in parents.get(n, family)]
    return tiles


def _blur_above(children: Sequence[_Subtree]) -> float:
    blurs = [math.hypot(child.blur, child.node.blur) for child in children]
    mean = np.average(blurs, weights=[child.node.count for child in children])
    return max(float(mean), 1.5 * max(child.blur for child in children))


def _parent(node: BuiltTile, children: Sequence[_Subtree]) -> _Subtree:
    box = _around([node.box, *(child.box for child in children)])
    return _Subtree(node, box, _blur_above(children), children)


def _around(boxes: Sequence[Array]) -> Array:
    return np.array([np.min(boxes, axis=(0, 1)), np.max(boxes, axis=(0, 1))])


def _volume(box: Array) -> list[float]:
    corners = np.sort(box @ Y_UP_TO_Z_UP.T, axis=0)
    return [float(f"{value:.9g}") for value in box_between(*short_box(*corners))]


def _json(tops: Sequence[_Subtree], placement: GltfPlacement) -> list[Piece]:
    def pieces(tile: _Subtree) -> Iterator[Piece]:
        # A parent with no error would never refine.
        error = float(f"{max(ERROR_PER_BLUR * tile.blur, 1e-9 * bool(tile.children)):.4g}")
        children = map(pieces, tile.children)
        return tile_pieces(_volume(tile.box), error, _path(tile.node.name), children)

    # Drawing nothing would lose the whole scene, which must show until it is one pixel wide.
    box = _around([top.box for top in tops])
    error = 16 * max(math.dist(*box), *(2 * top.blur for top in tops), 1e-6)
    root = (
        tile_pieces(_volume(box), error, None, map(pieces, tops)) if tops[1:] else pieces(tops[0])
    )
    gltf = "3DTILES_content_gltf"
    members = {"extensionsUsed": [gltf], "extensions": {gltf: _NEEDS}}
    return tileset_pieces(root, error, placement.root_transform, placement.extras, **members)


def _crcs(tiles: Sequence[_Subtree]) -> dict[str, str]:
    below = (item for tile in tiles for item in _crcs(tile.children).items())
    return {_path(tile.node.name): tile.node.saved.crc for tile in tiles} | dict(below)


def _path(name: str) -> str:
    return f"tiles/{name}.glb"


def _save(folder: Location, is_mip: bool, name: str, block: Block) -> _Saved:
    tables, clamped = encode_splats(block, 3)
    count, coeffs = len(tables[0]), coeffs_of(block)
    along = np.ascontiguousarray(tables[0].T)  # numpy is slow over rows of three.
    low, high = box = np.array([along.min(axis=1), along.max(axis=1)], np.float64)
    bits = attributes.choose_fractional_bits(max((high - low).tolist()) / 2 + 2**-12)
    centre = np.rint((low + high) / 2 * 2.0**bits) / 2.0**bits
    header = container.SpzHeader(3, count, coeffs, bits, is_mip)
    tables[0] = encode_positions(tables[0], bits, centre.tolist())
    packed = container.gzipped([container.header_bytes(header), *tables])
    box = np.rint((box - centre) * 2.0**bits) / 2.0**bits
    head, tail = packed_frame(count, coeffs, box, centre.tolist(), len(packed))
    (folder / _path(name)).write(whole := b"".join([head, packed, tail]))
    return _Saved(dict(clamped), crc_of([whole]))
