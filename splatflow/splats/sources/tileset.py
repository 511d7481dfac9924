"""Open one level of a 3D Tiles tileset of splats."""

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.job import Job
from splatflow.formats.damage import DamagedError
from splatflow.formats.gltf.extras import Restored, restored
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.splat_values import Array
from splatflow.formats.tiles.content import TO_Z_UP
from splatflow.lod.sources.files import Access, File
from splatflow.lod.sources.hierarchy import Content, TileList
from splatflow.lod.sources.memory import Ledger
from splatflow.lod.sources.tileset import TilesetWalk
from splatflow.place.axes import Y_UP_TO_Z_UP
from splatflow.place.crs import EARTH_CENTRED
from splatflow.place.globe import heading_of, is_near_the_ground
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import HOLDS_A_MILLIMETRE
from splatflow.splats.sources.gltf import ALLOWANCE, GltfFile, PlacedSplats, assembled
from splatflow.splats.sources.gltf_tables import naming
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.requests import map_in_threads

_JSON_BYTES = 4096


def open_tileset(found: ProbedFile, level: int = 0) -> Cloud | Job[Cloud]:
    location, access = found.location, Access(found.location)
    with naming(location):
        document = parse_object(File(access, location.url, Ledger(ALLOWANCE)).open("")[0])
        listed = TileList(str(location), ALLOWANCE.most)
        TilesetWalk(access, ALLOWANCE, listed).run(document, location.name)
        tiles = listed.finish("3D Tiles", location.name).tiles
        if problem := next(filter(None, tiles["problem"]), ""):
            raise DamagedError(f"cannot be read whole: {problem}")

        def pieces_of(item: tuple[Content, Array]) -> list[PlacedSplats]:
            content, matrix = item
            file, stat = File(access, content.base, Ledger(ALLOWANCE)).locate(content.uri)
            file = file.pinned(stat)
            with naming(file):
                start = file.read(0, min(_JSON_BYTES, stat.size))
                model = GltfFile(ProbedFile(file, stat, start, found.notes), access)
                placed = matrix.copy()
                if (centre := model.gltf.centre) is not None:
                    placed[:3, 3] += matrix[:3, :3] @ Y_UP_TO_Z_UP.T @ centre
                return [PlacedSplats(cloud, placed @ own) for cloud, own in model.pieces()]

        contents = [
            (content, tile["transform"] @ TO_Z_UP[tile["up_axis"]])
            for tile in tiles[_level_of(tiles, level, found)]
            for content in tile["contents"]
        ]
        opened = (
            map(pieces_of, contents) if location.is_local else map_in_threads(pieces_of, contents)
        )
        pieces = [piece for own in opened for piece in own]
        frame, root = restored(document, "z"), tiles["transform"][0]
        if pieces and is_near_the_ground(middle := pieces[0].matrix[:3, 3]):
            # The root's frame is the scene's own, unless the tiles lie far from it.
            is_anchored = np.abs(root[:3, 3] - middle).max() < HOLDS_A_MILLIMETRE
            x, y, z = (root[:3, 3] if is_anchored else middle.round()).tolist()
            heading = heading_of((x, y, z), root[:3, 0]) if is_anchored else 0.0
            attrs = {name: value for name, value in frame.attrs.items() if name != "up"}
            attrs |= {"crs": EARTH_CENTRED, "heading": heading}
            frame = Restored(Y_UP_TO_Z_UP, (x, y, z), attrs)
            to_origin = np.outer([x, y, z, 0], [0, 0, 0, 1])
            pieces = [PlacedSplats(cloud, matrix - to_origin) for cloud, matrix in pieces]
        y_up = [PlacedSplats(cloud, TO_Z_UP["Y"].T @ matrix) for cloud, matrix in pieces]
        return assembled(found, y_up, frame)


def _level_of(tiles: Array, level: int, found: ProbedFile) -> Array:
    """Return which tiles show the scene with at most `level` finer ones below each."""
    parents, has_content = tiles["parent"].tolist(), tiles["content_count"] > 0
    below = [0] * len(tiles)
    for row in range(len(tiles) - 1, 0, -1):
        below[parents[row]] = max(below[parents[row]], below[row] + int(has_content[row]))
    coarsest = int(np.compress(has_content, below).max(initial=0))
    if level > coarsest:
        raise SplatflowError(f"{found.location} has the levels 0 to {coarsest}, and no {level}.")
    is_last = has_content & (np.array(below) <= level)
    is_hidden = [False] * len(tiles)
    for row in range(1, len(tiles)):
        is_hidden[row] = is_hidden[parents[row]] or is_last[parents[row]]
    return np.asarray(has_content & (is_last | tiles["adds"]) & ~np.array(is_hidden))
