"""A cloud's extra variables as columns of one number each."""

import math
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import Cloud


class ExtraColumn(NamedTuple):
    variable: str
    part: int
    dtype: np.dtype[Any]

    def of(self, block: Block) -> Array:
        values = block[self.variable]
        return values.reshape(len(values), -1)[:, self.part]


def extra_columns(cloud: Cloud, format_name: str) -> dict[str, ExtraColumn]:
    """A variable with several values a splat gets a column for each, as `name_0` and so on."""
    found = {}
    for variable in cloud.extras:
        dtype, shape = cloud.columns[variable].dtype, cloud.columns[variable].shape
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or not math.prod(shape):
            raise SplatflowError(
                f"{format_name} holds booleans and numbers, but {variable!r:.60} is {dtype} of "
                f"shape {(cloud.count, *shape)}. Convert it or drop it."
            )
        for index in range(math.prod(shape)):
            if (name := f"{variable}_{index}" if shape else str(variable)) in found:
                raise SplatflowError(f"Two columns would be named {name!r:.60}. Rename one.")
            found[name] = ExtraColumn(variable, index, dtype)
    return found
