"""A command seldom runs the collector, so an array in a reference cycle would pass the budget."""

import gc

import numpy as np
import pytest

from splatflow.splats.catalog.outputs import COLLISION, OUTPUTS
from splatflow.terrain.catalog import OUTPUTS as TERRAINS
from tests.splats.reference import random_cloud, save_ply

CLOUDS = [format for format in OUTPUTS if format not in COLLISION]
PLACE = " --crs EPSG:32633 --origin 400000,5200000"
COMMANDS = [
    *(f"convert in.ply out/{'a' * (f.name[0] == '.')}{f.name} --memory 512MB" for f in CLOUDS),
    "convert in.ply a.ply --where x>0 --drop-floaters --rotate 1,2,3 --decimate 50%",
    "convert in.ply lod-meta.json --levels 2 --stats",
    "preview in.ply a.png",
    *(
        f"terrain {'a' * (f.name[0] == '.')}{f.name} --size 600 --kind fluvial"
        + PLACE * ("web_maps" in f.function)
        for f in TERRAINS
    ),
]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_no_large_array_waits_for_the_collector(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_ply(random_cloud(40_000), tmp_path / "in.ply")
    assert cli(*command.split()).status == 0  # Compiling and importing leave cycles of their own.
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert cli(*command.split(), "--overwrite").status == 0
        gc.collect()
        held = [at.nbytes for at in gc.get_referents(*gc.garbage) if isinstance(at, np.ndarray)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert max(held, default=0) < 100_000
