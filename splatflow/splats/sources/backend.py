"""The `engine="splatflow"` of `xarray.open_dataset`.

xarray imports this module whenever it opens anything, so the rest of splatflow is imported late.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import xarray as xr
from xarray.backends import BackendEntrypoint

if TYPE_CHECKING:
    from splatflow.core.resources import Resources

# Most such files hold no splats, and xarray asks no other engine once one has claimed a file.
_GENERAL = ("meta.json", ".csv", ".tsv")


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
        from splatflow.engine.job import finished
        from splatflow.splats.sources.indexed import lazily_indexed
        from splatflow.splats.sources.open import opened

        cloud = lazily_indexed(finished(opened([filename_or_obj], level=level), resources))
        return cloud.drop_vars(drop_variables or (), errors="ignore")

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        from splatflow.splats.catalog.inputs import INPUTS

        names = tuple(name for format in INPUTS for name in format.names if name not in _GENERAL)
        path = os.fsdecode(filename_or_obj).lower()
        return (path.partition("?")[0] if "://" in path else path).endswith(names)
