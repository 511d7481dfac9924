"""Open a `.splat` file, whose fixed records are read where they lie."""

from functools import partial

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from splatflow.core.errors import SplatflowError
from splatflow.formats.dot_splat import RECORD, decode_splat, is_plausible
from splatflow.formats.splat_values import Block
from splatflow.splats.blocks import cloud_from_parts
from splatflow.splats.sort.sizing import rows_per_block
from splatflow.splats.sources.opening import Opening
from splatflow.storage.location import Location, Stat

_SAMPLE_BYTES = 16_384


def open_dot_splat(location: Location, found: Stat, opening: Opening) -> xr.Dataset:
    if not is_plausible(location.read(0, _SAMPLE_BYTES)):
        raise SplatflowError(
            f"{location} is not a .splat file: most of its first records have a negative or absurd "
            "size or position. Check that it is the right file."
        )
    count, spare = divmod(found.size, RECORD.itemsize)
    if spare:
        raise SplatflowError(
            f"{location} is cut short: a .splat file has {RECORD.itemsize} bytes a splat, and it "
            f"ends {spare} bytes into splat {count + 1:,}. Export or copy it again."
        )
    step = rows_per_block(56)
    spans = [(first, min(step, count - first)) for first in range(0, count, step)]
    parts = [(rows, partial(_read, location, first, rows)) for first, rows in spans]
    return cloud_from_parts(tokenize(location.url, found.version), parts, 0, inputs=[location])


def _read(location: Location, first: int, rows: int) -> Block:
    data = np.empty(rows * RECORD.itemsize, np.uint8)
    location.read_into(data, first * RECORD.itemsize)
    return decode_splat(data)
