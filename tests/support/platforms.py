"""Commands that should write the same bytes on every system: `python -m ... FOLDER` runs them."""

import os
import sys
from pathlib import Path

from splatflow.cli.main import main
from tests.splats.reference import random_cloud, save_ply

_WORLD = "--size 257x129 --seed 7"
COMMANDS = {
    "compressed": "convert ../scan.ply scan.compressed.ply",
    "standard": "convert ../sc*.ply scan.ply --order morton --rotate 10,20,30 --scale 1.5",
    "store": "convert ../scan.ply scan.zarr --where opacity>0.1 --drop-floaters",
    "splat": "convert ../scan.ply scan.splat",
    "spz": "convert ../scan.ply scan.spz",
    "gzip": "convert ../scan.ply scan.spz --spz-version 3",
    "sog": "convert ../scan.ply scan.sog",
    "decimated": "convert ../scan.ply few.ply --decimate 25%",
    "streamed": "convert ../scan.ply lod-meta.json --levels 2",
    "gltf": "convert ../scan.ply scan.glb",
    "tiles": "convert ../scan.ply tileset.json",
    "preview": "preview ../scan.ply scan.png --size 128",
    "heights": f"terrain land.zarr {_WORLD}",
    "heightmap": f"terrain land.png {_WORLD}",
    "geotiff": f"terrain land.tif {_WORLD}",
    "tileset": f"terrain tileset.json --tile-size 65 {_WORLD}",
    "audit": "lod-stats ../tileset/tileset.json .",
}


def run(name, folder):
    """Run a command in a folder of its name, which lies beside `scan.ply`."""
    (folder / name).mkdir()
    before = Path.cwd()
    os.chdir(folder / name)
    try:
        assert main([*COMMANDS[name].split(), "--quiet"]) == 0
    finally:
        os.chdir(before)
    return folder / name


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    save_ply(random_cloud(20_000, 3), target / "scan.ply")
    for each in COMMANDS:
        run(each, target)
