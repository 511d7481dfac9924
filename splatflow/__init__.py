"""Streaming dataflow for 3D data that is bigger than memory.

The names in ``__all__`` are public. Submodules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from splatflow.core.version import __version__ as __version__

# Resolved on first use: dask, xarray and numba take seconds to import, which `--help` must not pay.
_HOMES = {
    "Resources": "engine.resources",
    "SplatflowError": "core.errors",
    "SplatflowWarning": "core.errors",
    "Written": "core.written",
    "open_cloud": "splats.sources.open",
    "write_cloud": "splats.writers.write",
    "pack": "splats.writers.packing",
    "Packed": "splats.writers.packing",
    "merge_clouds": "splats.merge",
    "crop": "splats.edits.filters",
    "keep_where": "splats.edits.filters",
    "drop_invalid": "splats.edits.filters",
    "drop_floaters": "splats.edits.floaters",
    "opacity": "splats.quantities",
    "scale": "splats.quantities",
    "colour": "splats.quantities",
    "limit_sh_degree": "splats.edits.transforms",
    "transform": "splats.edits.transforms",
    "decimate": "splats.levels.decimation",
    "noise": "terrain.noise.grid",
    "Domain": "terrain.quantize",
    "quantize": "terrain.quantize",
    "heightfield": "terrain.noise.heightfield",
    "open_terrain": "terrain.store",
    "write_terrain": "terrain.exports.write",
    "lod_stats": "lod.stats",
    "LodRules": "lod.rules",
    "check_lod": "lod.check",
}

__all__ = list(_HOMES)

if TYPE_CHECKING:
    from splatflow.core.errors import SplatflowError as SplatflowError
    from splatflow.core.errors import SplatflowWarning as SplatflowWarning
    from splatflow.core.written import Written as Written
    from splatflow.engine.resources import Resources as Resources
    from splatflow.lod.check import check_lod as check_lod
    from splatflow.lod.rules import LodRules as LodRules
    from splatflow.lod.stats import lod_stats as lod_stats
    from splatflow.splats.edits.filters import crop as crop
    from splatflow.splats.edits.filters import drop_invalid as drop_invalid
    from splatflow.splats.edits.filters import keep_where as keep_where
    from splatflow.splats.edits.floaters import drop_floaters as drop_floaters
    from splatflow.splats.edits.transforms import limit_sh_degree as limit_sh_degree
    from splatflow.splats.edits.transforms import transform as transform
    from splatflow.splats.levels.decimation import decimate as decimate
    from splatflow.splats.merge import merge_clouds as merge_clouds
    from splatflow.splats.quantities import colour as colour
    from splatflow.splats.quantities import opacity as opacity
    from splatflow.splats.quantities import scale as scale
    from splatflow.splats.sources.open import open_cloud as open_cloud
    from splatflow.splats.writers.packing import Packed as Packed
    from splatflow.splats.writers.packing import pack as pack
    from splatflow.splats.writers.write import write_cloud as write_cloud
    from splatflow.terrain.exports.write import write_terrain as write_terrain
    from splatflow.terrain.noise.grid import noise as noise
    from splatflow.terrain.noise.heightfield import heightfield as heightfield
    from splatflow.terrain.quantize import Domain as Domain
    from splatflow.terrain.quantize import quantize as quantize
    from splatflow.terrain.store import open_terrain as open_terrain
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'splatflow' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"splatflow.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
