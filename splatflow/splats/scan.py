"""A pass over a cloud's blocks that leaves them in their order: what `info` and `preview` run."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.engine.calls import Blocks, Call
from splatflow.splats.blocks import row_bytes, zipped
from splatflow.splats.rowwise import arrays_of
from splatflow.splats.skipping import blocks_to_read

_TEMPORARY_BYTES_PER_ROW = 48


class Stream:
    """The named variables of a checked cloud, with its `keep` if it has one."""

    def __init__(self, cloud: xr.Dataset, names: Sequence[str]) -> None:
        arrays = arrays_of(cloud)
        rows = arrays["position"].chunks[0]
        self._live, _ = blocks_to_read(cloud, rows)
        self._starts = [0, *accumulate(rows)]
        self.rows: int = sum(rows[index] for index in self._live)
        if not self.rows:
            raise nothing_kept(cloud)
        contents = zipped(arrays, [*names, *({"keep"} & arrays.keys())])
        self.name: str = contents.name
        # As for a writer: the file's bytes, and edits' results and temporaries.
        per_row = 3 * row_bytes(arrays) + _TEMPORARY_BYTES_PER_ROW
        self.block_bytes: int = max(rows) * per_row
        self._blocks = Blocks(contents)

    def groups(self, most: int) -> list[list[int]]:
        step = ceil_div(len(self._live), most)
        return [self._live[at : at + step] for at in range(0, len(self._live), step)]

    def starts(self, group: list[int]) -> list[int]:
        """Return the first row of each of these blocks."""
        return [self._starts[index] for index in group]

    def call(self, group: list[int], function: Callable[..., Any], *args: Any) -> Call:
        return Call(function, *args, blocks=self._blocks[group])


def nothing_kept(cloud: xr.Dataset) -> SplatflowError:
    if count := cloud.sizes["splat"]:
        return SplatflowError(f"The filters keep nothing of the {count:,} splats. Loosen them.")
    return SplatflowError("The cloud is empty: it holds no splats.")
