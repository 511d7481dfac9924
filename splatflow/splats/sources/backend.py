"""The `engine="splatflow"` of `xarray.open_dataset`.

xarray imports this module whenever it opens anything, so the rest of splatflow is imported late.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import xarray as xr
from xarray.backends import BackendEntrypoint

if TYPE_CHECKING:
    from splatflow.engine.resources import Resources

_ENDINGS = (".ply", ".splat", ".spz", ".sog", "lod-meta.json")


class SplatflowBackend(BackendEntrypoint):
    """Opens whatever `splatflow.open_cloud` does, and takes its `level` and `resources`."""

    description = "Open Gaussian splat files (PLY, .splat, SPZ, SOG) with splatflow"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        level: int | None = None,
        resources: "Resources | None" = None,
    ) -> xr.Dataset:
        from splatflow.splats.sources.indexed import lazily_indexed
        from splatflow.splats.sources.open import open_cloud

        cloud = lazily_indexed(open_cloud([filename_or_obj], level=level, resources=resources))
        return cloud.drop_vars(drop_variables or (), errors="ignore")

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        path = os.fsdecode(filename_or_obj).lower()
        return (path.partition("?")[0] if "://" in path else path).endswith(_ENDINGS)
