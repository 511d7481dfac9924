"""Measure the chunks of a `.rad`. A chunk's splats are all its nodes, merged ones too."""

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import printable
from splatflow.formats.damage import DamagedError
from splatflow.formats.rad import decode
from splatflow.formats.rad.container import RadHeader
from splatflow.lod.measure.figures import PARTS, blank_rows
from splatflow.lod.sources.files import Access, File
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.rad import header_of, read_chunk

# Spark's default packing of a splat with harmonics of each degree.
_GPU_BYTES = 16, 24, 40, 56


def measure_chunks(tiles: Array, access: Access, allowance: Allowance) -> Array:
    rows, header = blank_rows(len(tiles)), header_of(access)
    rows["file_count"] = 1
    for row, tile in zip(rows, tiles, strict=True):
        try:
            with Ledger(allowance) as ledger:
                _measure(row, tile, header, File(access, access.root.url, ledger))
        except DamagedError as error:
            row["problem"], row["missing_count"] = printable(f"{tile['name']} {error}"), 1
    rows["aligned_low"], rows["aligned_high"] = rows["low"], rows["high"]
    return rows


def _measure(row: np.void, tile: np.void, header: RadHeader, root: File) -> None:
    (content,) = tile["contents"]
    chunk = read_chunk(root, content, header.rows_of(content.part))
    root.claim(chunk.count * (decode.DECODING_BYTES + 24 * header.coeffs))
    position, logs = decode.positions(chunk), decode.log_scales(chunk).max(axis=1)
    decode.check_looks(chunk, header)
    row["model_count"], row["splat_count"], row["byte_count"] = 1, chunk.count, content.rows[1]
    row["geometry_gpu_bytes"] = chunk.count * _GPU_BYTES[header.degree]
    if (is_finite := np.isfinite(position).all(axis=1) & (logs < 100)).any():
        points, sizes = position[is_finite], np.exp(logs[is_finite], dtype=np.float64)
        row["low"], row["high"] = np.array([(axis.min(), axis.max()) for axis in points.T]).T
        for part in PARTS:
            row[f"splat_size_{part}"] = getattr(sizes, part)()
            row[f"model_size_{part}"] = (row["high"] - row["low"]).max()
