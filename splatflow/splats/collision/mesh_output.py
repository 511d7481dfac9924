"""Write `NAME.collision.glb`, a mesh for game engines: the closed surface of the voxels."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.sizes import MB, format_size
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.gltf.container import MOST_BYTES
from splatflow.formats.gltf.glb_mesh import bare_mesh_head
from splatflow.formats.splat_values import Array
from splatflow.formats.voxel_octree import BLOCK, voxels_of
from splatflow.splats.cloud import Cloud
from splatflow.splats.collision.carving import blocks_of
from splatflow.splats.collision.grid import TILE, Tile, VoxelGrid, squeezed, stored, unsqueezed
from splatflow.splats.collision.marching import surface
from splatflow.splats.collision.request import WalkRequest
from splatflow.splats.collision.simplify import simplified
from splatflow.splats.collision.space import RIM, Carved, carving, in_tasks
from splatflow.splats.frames import frame_of, with_guessed_up
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.writers.gltf_placement import GltfPlacement
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span

_MESHING_BYTES, _WELDING_BYTES, _BYTES_PER_SPLAT, _HEAD_BYTES = 100 * MB, 32 * MB, 2, 2**16
_STEPS = list(product(range(2), repeat=3))
_SPAN = 2 * TILE
"""A tile's side in the vertices' half voxels."""
# The solid's outer faces, whose corners are in the order of `_STEPS`.
_FACES = (0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)
_BOX = [face[at] for face in _FACES for at in (0, 1, 2, 0, 2, 3)]


class _Patch(NamedTuple):
    """A tile's surface. It owns its vertices but for those on its far faces."""

    vertices: Span
    triangles: Span
    owned: int
    triangle_count: int


_Placed = Mapping[Tile, tuple[_Patch, int]]
"""Patches, each with the index in the file of its first vertex."""


def write(
    cloud: Cloud,
    destination: Location,
    voxel_size: float | None = None,
    eye: Any = None,
    target: Any = None,
) -> Job[Written]:
    request, upward = WalkRequest.of(cloud, voxel_size, eye, target), known_up(cloud)

    def writing(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        # The axes, metres and translation are those of the splats in a .glb.
        stood = cloud if upward else with_guessed_up(cloud, str(scene.up) if scene else "-y")
        frame, placement = frame_of(stood), GltfPlacement.local(stood)
        assert frame.to_y_up is not None
        to_gltf = np.column_stack([frame.metres_per_unit[:, None] * frame.to_y_up, np.zeros(3)])
        grid = request.grid(scene, to_gltf) if scene else None
        meshing = partial(_meshing, request, placement.anchor, destination, context)
        return surveyed(carving(request, scene, grid, context), meshing)

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(writing, context)),
        identity=cloud.kept_blocks(cloud.variables).name,
        inputs=cloud.inputs,
        destination=destination,
    )


def _meshing(
    request: WalkRequest,
    anchor: Array,
    destination: Location,
    context: PlanContext,
    carved: Carved | None,
) -> Plan[Written]:
    blocks = carved.tiles if carved else {}
    # A tile's cubes reach one voxel into the next tiles.
    tiles = sorted({_stepped(tile, step, -1) for tile in blocks for step in _STEPS})
    tasks = in_tasks(tiles, context) or [None]
    meshing = Stage("Meshing", tasks, _MESHING_BYTES, purpose="making a collision mesh")
    welding = Stage("Welding", tasks, _WELDING_BYTES)
    size = _HEAD_BYTES if carved else _BYTES_PER_SPLAT * request.cloud.count
    file = joining(destination, size, 2 * len(tasks), context)

    def run(workspace: Workspace) -> Written:
        assert carved
        grid, to = carved.grid, workspace.folder("patches")
        found = workspace.run(
            meshing, lambda at: Call(_mesh, at[1], _around(at[1], blocks), to / str(at[0]))
        )
        placed, vertices, triangles = {}, len(_STEPS), len(_BOX) // 3
        for tile, patch in (item for some in found for item in some.items()):
            placed[tile] = patch, vertices
            vertices, triangles = vertices + patch.owned, triangles + patch.triangle_count
        if (size := 12 * (vertices + triangles) + _HEAD_BYTES) > MOST_BYTES:
            cause = f"its mesh takes {format_size(size)}, and a GLB file holds under 4.3 GB"
            raise request.too_fine(1.5 * size / MOST_BYTES, cause)
        spans = workspace.run(
            welding, lambda at: Call(_weld, at[1], _around(at[1], placed), grid, to / f"{at[0]}-w")
        )
        box = (grid.low + (carved.box + np.array([[-RIM], [RIM]])) * grid.size).astype("<f4")
        eye, target = (np.add(point, anchor).round(4).tolist() for point in carved.start[:2])
        extras = {"start": {"position": eye, "target": target}}
        node = {"name": "collision", "translation": anchor.tolist(), "extras": extras}
        points, corners = zip(*spans, strict=True)
        pieces = [bare_mesh_head(vertices, triangles, box, node), box[_STEPS, range(3)].tobytes()]
        pieces = [*pieces, *points, np.array(_BOX, "<u4").tobytes(), *corners]
        file.run(workspace, [at for at in pieces if isinstance(at, bytes) or at.size])
        progress.note_once(
            f"A walker can start with its eye at {','.join(f'{at:.2f}' for at in eye)}."
        )
        return Written(path="", count=triangles, bytes=0)

    return Plan([meshing, welding, file], run)


def _stepped(tile: Tile, step: Sequence[int], way: int = 1) -> Tile:
    return tile[0] + way * step[0], tile[1] + way * step[1], tile[2] + way * step[2]


def _around(tiles: Sequence[Tile], known: Mapping[Tile, Any]) -> dict[Tile, Any]:
    """Return what is known of these tiles, and of those beyond their far faces."""
    near = (_stepped(tile, step) for tile in tiles for step in _STEPS)
    return {tile: known[tile] for tile in near if tile in known}


def _mesh(tiles: Sequence[Tile], blocks: Mapping[Tile, Span], file: Location) -> dict[Tile, _Patch]:
    parts, counts, side = [], {}, TILE // BLOCK
    for tile in tiles:
        masks = np.empty((side + 1,) * 3, np.uint64)
        for x, y, z in _STEPS:
            part = masks[z * side :, y * side :, x * side :][:side, :side, :side]
            whole = blocks_of(blocks.get(_stepped(tile, (x, y, z))))
            part[:] = whole[tuple(map(slice, part.shape))]
        vertices, triangles = surface(voxels_of(masks)[: TILE + 1, : TILE + 1, : TILE + 1])
        if len(triangles):
            vertices, triangles = simplified(vertices, triangles, _SPAN)
            parts += [squeezed(vertices), squeezed(triangles)]
            counts[tile] = int((vertices < _SPAN).all(axis=1).sum()), len(triangles)
    spans = iter(stored(file, parts))
    return {tile: _Patch(next(spans), next(spans), *count) for tile, count in counts.items()}


def _weld(tiles: Sequence[Tile], placed: _Placed, grid: VoxelGrid, file: Location) -> list[Span]:
    """Store the tiles' own vertices in metres, and their triangles with the file's indices."""
    points, corners = [], []
    for tile in filter(placed.__contains__, tiles):
        vertices = _vertices(placed[tile][0])
        steps, indices = vertices // _SPAN, np.empty(len(vertices), "<u4")
        for step in _STEPS:
            if (is_theirs := (steps == step).all(axis=1)).any():
                owner, first = placed[_stepped(tile, step)]
                theirs = _vertices(owner)
                keys = _keys(theirs[(theirs < _SPAN).all(axis=1)])
                order = np.argsort(keys)
                found = np.searchsorted(keys, _keys(vertices[is_theirs] % _SPAN), sorter=order)
                indices[is_theirs] = first + order[found]
        own = vertices[~steps.any(axis=1)] / 2 + 0.5 + np.array(tile) * TILE
        points.append((grid.low + own * grid.size).astype("<f4").tobytes())
        corners.append(indices[unsqueezed(placed[tile][0].triangles, np.int32)].tobytes())
    return stored(file, [b"".join(points), b"".join(corners)])


def _vertices(patch: _Patch) -> Array:
    return unsqueezed(patch.vertices, np.int32).reshape(-1, 3)


def _keys(vertices: Array) -> Array:
    return np.asarray((vertices[:, 2] * _SPAN + vertices[:, 1]) * _SPAN + vertices[:, 0])
