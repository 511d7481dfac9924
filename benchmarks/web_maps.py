"""A mosaic of 4 x 4 SRTM tiles to each web format, and quantized-mesh against a peer.

The peer is GDAL's bilinear warp, pymartini and quantized-mesh-encoder, on a process for each core.
It makes the same tiles with the same tolerances. `pip install pymartini quantized-mesh-encoder`.
"""

import json
import math
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rasterio
import rasterio.merge
from harness import SPLATFLOW, measure, parser, report, work_folder

CELLS, RADIUS, WEST, NORTH = 128, 6378137, 8, 48
OUTPUTS = {"images": "images/land.pmtiles", "mesh": "mesh/layer.json"}


def mosaic(folder, side):
    import splatflow as sf

    world = sf.heightfield(4 * side, 4 * side, seed=7, domain=sf.Domain(0, 2500))
    step, paths = 1 / 3600, []
    for i, j in np.ndindex(4, 4):
        paths.append(path := folder / f"in{side}-{i}{j}.tif")
        if path.exists():
            continue
        top, left = i * (side - 1), j * (side - 1)
        corner = WEST + (left - 0.5) * step, NORTH - (top - 0.5) * step
        place = rasterio.Affine(step, 0, corner[0], 0, -step, corner[1])
        with rasterio.open(path, "w", "GTiff", side, side, 1, "EPSG:4326", place, "int16") as file:
            file.write(world[top : top + side, left : left + side].values, 1)
    return paths


@cache
def _opened(path):
    from pymartini import Martini

    return rasterio.open(path), Martini(CELLS + 1)


def _peer_tile(source, folder, finest, tolerance, tile):
    from pymartini import rescale_positions
    from quantized_mesh_encoder import VertexNormalsExtension, encode
    from rasterio.vrt import WarpedVRT

    (z, x, y), (file, martini) = tile, _opened(source)
    size = 180 / 2**z
    west, south, cell = x * size - 180, y * size - 90, size / CELLS
    grid = rasterio.Affine(cell, 0, west - cell / 2, 0, -cell, south + size + cell / 2)
    shape = {"width": CELLS + 1, "height": CELLS + 1, "dtype": "float32"}
    with WarpedVRT(file, transform=grid, resampling=1, **shape) as warped:
        heights = warped.read(1)
    error = tolerance if z == finest else math.radians(cell) * RADIUS / 8
    vertices, triangles = martini.create_tile(heights).get_mesh(error)
    bounds = west, south, west + size, south + size
    points = rescale_positions(vertices, heights, bounds=bounds, flip_y=True)
    normals = VertexNormalsExtension(indices=triangles, positions=points)
    (path := folder / f"{z}/{x}/{y}.terrain").parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        encode(target, points, triangles, bounds=bounds, extensions=[normals])


def peer(layer, folder, *paths):
    """Join the tiles and add overviews, without which coarse tiles would each read everything."""
    layer, folder = json.loads(Path(layer).read_text()), Path(folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rasterio.merge.merge(
        paths,
        dst_path=(source := folder / "all.tif"),
        dst_kwds={"tiled": True, "blockxsize": 256, "blockysize": 256},
    )
    with rasterio.open(source, "r+") as file:
        file.build_overviews([2, 4, 8, 16, 32, 64])
    tiles = [
        (z, x, y)
        for z, [at] in enumerate(layer["available"])
        for x in range(at["startX"], at["endX"] + 1)
        for y in range(at["startY"], at["endY"] + 1)
    ]
    tolerance = math.radians(1 / 3600) * RADIUS * math.cos(math.radians(NORTH)) / 16
    with ProcessPoolExecutor() as pool:
        work = partial(_peer_tile, source, folder, layer["maxzoom"], tolerance)
        list(pool.map(work, tiles, chunksize=16))
    source.unlink()


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--side", type=int, default=3601, help="samples along an input tile")
    arguments.add_argument("--only", choices=OUTPUTS)
    given = arguments.parse_args()
    with work_folder(given.work) as folder:
        paths, costs = mosaic(folder, given.side), {}
        for name in [OUTPUTS[given.only]] if given.only else OUTPUTS.values():
            command = [*SPLATFLOW, "terrain", folder / name, "--memory", "512MB", "--overwrite"]
            measure([*command, "--from", paths[0], "--window", "0,0,9,9"])  # compiles the kernels
            cost = costs[name] = measure([*command, "--from", folder / f"in{given.side}-*.tif"])
            size = megabytes((folder / name).parent)
            detail = f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, {size:.0f} MB"
            report(f"{name}, peak MB", cost.peak_mb, at_most=512, detail=detail)
        if given.only == "images":
            return
        if not (find_spec("pymartini") and find_spec("quantized_mesh_encoder")):
            sys.exit("The peer is not installed.")
        ours, layer = costs["mesh/layer.json"], folder / "mesh/layer.json"
        shutil.rmtree(folder / "mesh/terrain")
        cost = measure([sys.executable, __file__, "peer", layer, folder / "peer", *paths])
        detail = f"{cost.seconds:.1f} s, {megabytes(folder / 'peer'):.0f} MB"
        report("The peer's time over ours", cost.seconds / ours.seconds, at_least=3, detail=detail)
        report("The peer's CPU time over ours", cost.cpu_seconds / ours.cpu_seconds)


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["peer"] else main()
