"""Write collision voxels for the SuperSplat viewer: `NAME.voxel.json` and `NAME.voxel.bin`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import MB, ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats import voxel_octree
from splatflow.formats.splat_values import Array
from splatflow.formats.voxel_octree import BLOCK, Level, levels_over, morton_codes, subtree
from splatflow.splats.cloud import Cloud
from splatflow.splats.collision.carving import blocks_of
from splatflow.splats.collision.grid import TILE, stored
from splatflow.splats.collision.request import WalkRequest, moved
from splatflow.splats.collision.space import Carved, carving, enclosing_box, in_tasks
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, concatenate, size_of
from splatflow.storage.requests import PART_BYTES

VOXELS, _ENDING = "scene.voxel.json", ".voxel.json"
_TASK_BYTES, _BYTES_PER_SPLAT = 32 * MB, 4
_FAR = 8192
# The turns that give a cloud with this up the -y that the stock viewer expects.
_TO_STOCK = {"y": "0,0,180", "z": "-90,0,180", "-z": "90,0,180", "x": "0,0,-90", "-x": "0,0,90"}

_Part = tuple[Span | None, list[int]]
"""A tile's blocks, and how many of its voxels lie in the grid along x, y and z."""


class Walk(NamedTuple):
    turn: Array
    """From the cloud's positions to the viewer's world, in which the rest lies."""
    eye: list[float]
    target: list[float]
    count: int  # type: ignore[assignment]
    """The octree's nodes."""
    bytes: int
    """Of the binary file."""


class _Files(NamedTuple):
    walk: Walk
    manifest: bytes
    binary: list[Piece]


def write(
    cloud: Cloud,
    destination: Location,
    voxel_size: float | None = None,
    eye: Any = None,
    target: Any = None,
) -> Job[Written]:
    request, upward = WalkRequest.of(cloud, voxel_size, eye, target), known_up(cloud)
    if destination.name.find(_ENDING) != len(destination.name) - len(_ENDING):
        raise SplatflowError(
            f"The viewer could not find the binary file of {destination}. The name must have "
            f"{_ENDING} once, at its end and in lower case."
        )
    binary = destination.parent / _binary_name(destination.name)

    def writing(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        encoding = _encoding(request, scene, context)
        file = joining(binary, _BYTES_PER_SPLAT * cloud.count, context.budget.slots, context)

        def run(workspace: Workspace) -> Written:
            walk, manifest, pieces = encoding.run(workspace)
            file.run(workspace, pieces)
            workspace.staged(destination).write(manifest)
            _tell(walk, scene)
            return Written(path="", count=walk.count, bytes=0)

        return Plan([encoding, replace(file, provisional=True)], run, files=1)

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(writing, context)),
        identity=cloud.kept_blocks(cloud.variables).name,
        inputs=cloud.inputs,
        destination=destination,
        companions=[binary.name],
    )


def walking(request: WalkRequest, scene: Scene | None, context: PlanContext) -> Plan[Walk]:
    """Plan the voxels for a page. `run(workspace, folder)` puts `VOXELS` and its binary there."""
    encoding, stage = _encoding(request, scene, context), Stage("Joining", [None], 3 * PART_BYTES)

    def run(workspace: Workspace, folder: Location) -> Walk:
        files: _Files = encoding.run(workspace)
        (folder / VOXELS).write(files.manifest)
        workspace.run(
            stage, lambda _: Call(concatenate, files.binary, folder / _binary_name(VOXELS))
        )
        return files.walk

    return Plan([encoding, stage], run)


def _binary_name(name: str) -> str:
    return f"{name.removesuffix('.json')}.bin"


def _tell(walk: Walk, scene: Scene | None) -> None:
    eye, target = (",".join(f"{at:.2f}" for at in point) for point in (walk.eye, walk.target))
    progress.note_once(f"In the viewer's settings, start at position {eye} with target {target}.")
    if max(map(abs, walk.eye)) > _FAR:
        warn(
            "The voxels lie far from zero, as a PLY of this scan does. Its SOG may be moved near "
            "zero, and then they do not fit. Bring both there with --translate and --keep-origin."
        )
    if scene and (turn := _TO_STOCK.get(str(scene.up))):
        progress.note_once(
            f"The voxels stand upright, as a page of this scan does. The stock viewer takes -y for "
            f"up, so write its PLY or SOG with --rotate {turn} --up -y."
        )


def _encoding(request: WalkRequest, scene: Scene | None, context: PlanContext) -> Plan[_Files]:
    grid = request.grid(scene, request.in_the_viewer(scene), pads=True) if scene else None

    def encoding(carved: Carved | None) -> Plan[_Files]:
        places, parts = _tiles_in_order(carved) if carved else (np.empty(0), [None])
        tasks = in_tasks([part for part in parts if part], context) or [None]
        counting, stage = (Stage(name, tasks, _TASK_BYTES) for name in ("Counting", "Encoding"))

        def run(workspace: Workspace) -> _Files:
            assert scene
            assert carved
            found = workspace.run(counting, lambda at: Call(_count, at[1]))
            top = _top_levels(places, parts, np.concatenate([roots for roots, _ in found]))
            counts = np.array([counts for _, counts in found])
            (sizes, partial_sizes), above = counts.sum(axis=0), [len(at.is_solid) for at in top]
            ends = np.cumsum([*above, *sizes])
            if (nodes := int(ends[-1])) > (most := voxel_octree.MOST_NODES):
                cause = f"it has {nodes:,} nodes, and the format's limit is {most:,}"
                # Thin things keep more of their nodes than a surface does.
                raise request.too_fine(1.2 * (nodes / most) ** 1.4, cause)
            # What a task's levels point to: its nodes of the next level, and last its masks.
            targets = np.column_stack([counts[:, 0, 1:], counts[:, 1, -1]])
            firsts = np.cumsum(targets, axis=0) - targets + [*ends[len(top) : -1], 0]
            folder = workspace.folder("nodes")
            spans = workspace.run(
                stage, lambda at: Call(_encode, at[1], firsts[at[0]], folder / str(at[0]))
            )
            pieces: list[Piece] = [at.words(ends[n]).tobytes() for n, at in enumerate(top)]
            pieces += [span for level in zip(*spans, strict=True) for span in level if span.size]
            interior = sum(len(level.octants) for level in top) + partial_sizes[:-1].sum()
            grid, (eye, target, _) = carved.grid, carved.start
            manifest = voxel_octree.manifest(
                grid.low + enclosing_box(carved) * grid.size,
                np.sort(moved(grid.to_output, scene.sample.position), axis=0)[[0, -1]],
                grid.size,
                len(ends) - 1,
                np.array([nodes, interior, partial_sizes[-1]]),
                start={"position": eye, "target": target},
            )
            walk = Walk(grid.to_output[:, :3], eye, target, nodes, sum(map(size_of, pieces)))
            return _Files(walk, manifest, pieces)

        return Plan([counting, stage], run)

    return surveyed(carving(request, scene, grid, context), encoding)


def _tiles_in_order(carved: Carved) -> tuple[Array, list[_Part | None]]:
    """Return the rising Morton codes of the grid's tiles, and each that is not all solid."""
    low, high = enclosing_box(carved)
    places = np.indices([ceil_div(side, TILE) for side in high - low]).reshape(3, -1).T
    places = places[np.argsort(morton_codes(places))]
    sides = np.minimum(high - low - places * TILE, TILE).tolist()
    spans = (carved.tiles.get(tuple(tile)) for tile in (places + low // TILE).tolist())
    parts = zip(spans, sides, strict=True)
    return morton_codes(places), [at if at[0] or min(at[1]) < TILE else None for at in parts]


def _top_levels(codes: Array, parts: Sequence[_Part | None], roots: Array) -> list[Level]:
    """Return the levels down to the tiles. `roots` has the octants of each part."""
    is_solid = np.array([part is None for part in parts])
    is_there = is_solid.copy()
    is_there[~is_solid] = roots > 0
    depth = ceil_div(int(codes[-1]).bit_length(), 3)
    levels, shown = levels_over(codes[is_there], is_solid[is_there], depth)
    return [*levels, Level(is_solid[is_there][shown], roots[roots > 0])]


def _subtree(part: _Part) -> list[Level]:
    masks, (x, y, z) = blocks_of(part[0]), (side // BLOCK for side in part[1])
    masks[z:], masks[:, y:], masks[:, :, x:] = 0, 0, 0
    return subtree(masks)


def _count(parts: Sequence[_Part]) -> tuple[Array, Array]:
    """Return each root's octants, and of each level under those all nodes and the partial ones."""
    roots, counts = [], []
    for root, *levels in map(_subtree, parts):
        roots.append(root.octants.sum())
        counts.append([[len(at.is_solid), len(at.octants)] for at in levels])
    return np.array(roots, np.uint8), np.sum(counts, axis=0).T


def _encode(parts: Sequence[_Part], firsts: Array, file: Location) -> list[Span]:
    """Store each level under the roots, and last the masks."""
    trees = (_subtree(part)[1:] for part in parts)
    levels = [Level(*map(np.concatenate, zip(*at, strict=True))) for at in zip(*trees, strict=True)]
    words = [level.words(first) for level, first in zip(levels, firsts, strict=True)]
    return stored(file, [array.tobytes() for array in (*words, levels[-1].octants)])
