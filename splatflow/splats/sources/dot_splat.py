"""Open a `.splat` file, by ranged reads of its fixed-size records."""

from functools import partial

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches
from splatflow.formats.dot_splat import RECORD, decode_splat, is_plausible
from splatflow.formats.splat_values import Block
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.sources.far import centred, lies_far
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

_SAMPLE_PLACES = 16


def open_dot_splat(found: ProbedFile) -> Cloud:
    location = found.location
    if not is_plausible(found.start):
        raise SplatflowError(
            f"{location} is not a .splat file: most of its first records have a negative or absurd "
            "size or position. Check that it is the right file."
        )
    count, spare = divmod(found.stat.size, RECORD.itemsize)
    if spare:
        raise SplatflowError(
            f"{location} is cut short: a .splat file has {RECORD.itemsize} bytes per splat, and it "
            f"ends {spare} bytes into splat {count + 1:,}. Export or copy it again."
        )
    spans = batches(count, rows_per_block(splat_bytes(0)))
    parts = [(len(rows), partial(_read, location, rows.start, len(rows))) for rows in spans]
    cloud = Cloud.of(found.token, parts, 0, inputs=[location], requests=requests_to_read(location))
    first = np.frombuffer(found.start, RECORD, len(found.start) // RECORD.itemsize)
    if not lies_far(first["position"]):
        return cloud
    places = np.linspace(0, count - 1, _SAMPLE_PLACES).astype(int).tolist()
    return centred(found, cloud, np.vstack([_read(location, at, 1)["position"] for at in places]))


def _read(location: Location, first: int, rows: int) -> Block:
    data = np.empty(rows * RECORD.itemsize, np.uint8)
    return decode_splat(location.read_into(data, first * RECORD.itemsize))
