"""Write a standard 3DGS PLY. The sort's record is the file's own row."""

import numpy as np
import xarray as xr

from splatflow.core.written import Written
from splatflow.formats.ply.standard import properties_by_variable, standard_header
from splatflow.splats.schema import coeffs_in
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.sort.sizing import WINDOW_ROWS
from splatflow.splats.writers.common import (
    Options,
    Outline,
    comments_for,
    committed,
    surveyed_job,
    warn_of_extras,
)
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler

_NORMALS = slice(3, 6)


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the output's bytes a splat."""
    columns, words = {}, 0
    for name, properties in properties_by_variable(coeffs_in(cloud)).items():
        if properties and name != "normal":
            columns[name] = RecordField(words, cloud[name].shape[1:], "float32")
        words += len(properties)
    sink = Sink(
        Lossless(columns, words), fixed_bytes=8 * words * min(WINDOW_ROWS, cloud.sizes["splat"])
    )
    return Arrangement(cloud, options.order or "keep", sink), 4 * words


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    return Outline("Writing")


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, row_bytes = estimate(cloud, options)
    comments = comments_for(cloud)
    with surveyed_job(cloud, arrangement, destination, options, comments) as job:
        warn_of_extras(cloud)
        header = standard_header(arrangement.count, coeffs_in(cloud), comments)
        size = len(header) + arrangement.count * int(row_bytes)
        job.need_space(output=size, scratch=arrangement.scratch_bytes)
        file = job.file(size)
        file.write(0, header)
        arrangement.run("Writing", _write_rows, file, len(header))
        return committed(job, arrangement)


def _write_rows(rows: Rows, file: Assembler, body_at: int) -> None:
    for start in range(0, len(rows), WINDOW_ROWS):
        window = np.take(rows.records, rows.order[start : start + WINDOW_ROWS], axis=0)
        window[:, _NORMALS] = 0
        file.write(body_at + (rows.start + start) * window[0].nbytes, window)
