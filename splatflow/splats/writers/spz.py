"""Write SPZ: encode ranges into scratch, fix the point once the extent is known, and compress.

The compressors are fed pieces of one size, wherever the ranges ended, so the bytes do not depend on
the plan.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.workspace.workspace import Job
from splatflow.formats.splat_values import Array, Clamped
from splatflow.formats.spz import attributes as spz
from splatflow.formats.spz import container
from splatflow.splats.schema import coeffs_in
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Rows
from splatflow.splats.writers import lossy
from splatflow.splats.writers.common import Options, Outline, surveyed_job, warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, joined, recut

_FLOAT_POSITION_BYTES = 12
_POSITION_ROWS = 1 << 18


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and the output's usual bytes a splat."""
    if options.spz_version not in (None, 3, 4):
        raise SplatflowError(
            f"SPZ version {options.spz_version!r} cannot be written. Choose 3 or 4."
        )
    coeffs = coeffs_in(cloud)
    sink = lossy.sliced_sink(cloud, 2 * sum(_scratch_widths(coeffs)))
    return Arrangement(cloud, options.order or "keep", sink), 16 + coeffs


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    count, widths = cloud.sizes["splat"], spz.row_widths(4, coeffs_in(cloud))
    pieces = ceil_div(count * sum(widths), container.PIECE_BYTES)
    later = {
        "Rounding": ceil_div(count, _POSITION_ROWS),
        "Compressing": pieces if options.spz_version == 3 else len(widths),
        "Joining": 1,
    }
    scratch = _scratch_bytes(count, coeffs_in(cloud))
    return Outline("Encoding", later=later, task_bytes=container.PACK_BYTES, scratch_bytes=scratch)


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, _ = estimate(cloud, options)
    antialiased = cloud.attrs.get("render_mode") == "mip"
    header = container.SpzHeader(int(options.spz_version or 4), 0, coeffs_in(cloud), 0, antialiased)
    with surveyed_job(cloud, arrangement, destination, options, header) as job:
        if arrangement.count > container.MAX_COUNT:
            raise SplatflowError(
                f"SPZ holds up to {container.MAX_COUNT:,} splats, not {arrangement.count:,}. "
                "Write streamed SOG (lod-meta.json) or a .zarr store."
            )
        job.budget.require(container.PACK_BYTES, "compressing SPZ")
        warn_of_extras(cloud)
        lossy.warn_of_lost_attributes(cloud, "SPZ", ["mip"])
        scratch = _scratch_bytes(arrangement.count, header.coeffs) + arrangement.scratch_bytes
        job.need_space(output=arrangement.count * sum(header.widths), scratch=scratch)

        starts, tallies = zip(*arrangement.run("Encoding", _encode, job.scratch), strict=True)
        header = replace(header, count=lossy.valid_count(tallies), fractional_bits=_bits(tallies))
        floats, *tables = _tables(job.scratch, starts, tallies, header.coeffs)
        tables.insert(0, _fixed_point(job, floats, header.fractional_bits))
        job.concatenate((_zstd if header.version == 4 else _gzip)(job, header, tables))
        return lossy.finished(job, arrangement, tallies, "SPZ")


def _scratch_widths(coeffs: int) -> list[int]:
    return [_FLOAT_POSITION_BYTES, *spz.row_widths(4, coeffs)[1:]]


def _scratch_bytes(count: int, coeffs: int) -> int:
    """Positions as floats, then the tables, and at worst as much again once compressed."""
    return count * (_FLOAT_POSITION_BYTES + 2 * sum(spz.row_widths(4, coeffs)))


def _encode(rows: Rows, scratch: Location) -> tuple[int, lossy.Tally]:
    slices: list[list[Array]] = []
    clamped, reach = Clamped(), 0.0
    for block in lossy.valid_slices(rows):
        tables, more = spz.encode_attributes(block)
        slices.append([block["position"], *tables])
        clamped += more
        reach = max(reach, float(np.abs(block["position"]).max(initial=0)))
    by_table = (piece for table in zip(*slices, strict=True) for piece in table)
    (scratch / f"encoded/{rows.start}").write(*by_table)
    return rows.start, lossy.Tally(sum(len(tables[0]) for tables in slices), dict(clamped), reach)


def _bits(tallies: Sequence[lossy.Tally]) -> int:
    reach = max(tally.reach for tally in tallies)
    bits = spz.choose_fractional_bits(reach)
    if bits < spz.USUAL_BITS:
        warn(
            f"Coordinates reach {reach:,.0f}, past the ±2,048 that SPZ usually holds, "
            f"so all are rounded to steps of {2.0**-bits:.2g}. For finer steps, crop far splats or "
            "write .compressed.ply."
        )
    return bits


def _tables(
    scratch: Location, starts: Sequence[int], tallies: Sequence[lossy.Tally], coeffs: int
) -> list[list[Span]]:
    """Return where each table's rows lie in the files of the ranges."""
    widths = _scratch_widths(coeffs)
    return [
        [
            Span(
                scratch / f"encoded/{start}", tally.count * sum(widths[:index]), tally.count * width
            )
            for start, tally in zip(starts, tallies, strict=True)
            if tally.count
        ]
        for index, width in enumerate(widths)
    ]


def _fixed_point(job: Job, floats: list[Span], bits: int) -> list[Span]:
    parts = recut(floats, _FLOAT_POSITION_BYTES * _POSITION_ROWS)
    files = [job.scratch / f"positions/{index}" for index in range(len(parts))]
    calls = [Call(_fix, part, bits, file) for part, file in zip(parts, files, strict=True)]
    sizes = job.run("Rounding", calls, task_bytes=container.PACK_BYTES)
    return [Span(file, 0, size) for file, size in zip(files, sizes, strict=True)]


def _fix(pieces: list[Piece], bits: int, target: Location) -> int:
    position = np.frombuffer(joined(pieces), np.float32).reshape(-1, 3)
    return target.write(spz.encode_positions(position, bits))


def _zstd(job: Job, header: container.SpzHeader, tables: list[list[Span]]) -> list[Piece]:
    folders = [job.scratch / f"packed/{index}" for index in range(len(tables))]
    calls = [
        Call(_zstd_table, table, header.coeffs > 0 and table is tables[-1], folder)
        for table, folder in zip(tables, folders, strict=True)
    ]
    streams = job.run("Compressing", calls, task_bytes=container.PACK_BYTES)
    spans = [
        Span(folder / str(index), 0, size)
        for folder, sizes in zip(folders, streams, strict=True)
        for index, size in enumerate(sizes)
    ]
    return [container.header_bytes(header, list(map(sum, streams))), *spans]


def _zstd_table(table: list[Span], harmonics: bool, folder: Location) -> list[int]:
    pieces = (joined(part) for part in recut(table, container.PIECE_BYTES))
    packed = container.zstd_stream(pieces, sum(span.size for span in table), harmonics=harmonics)
    return [(folder / str(index)).write(piece) for index, piece in enumerate(filter(None, packed))]


def _gzip(job: Job, header: container.SpzHeader, tables: list[list[Span]]) -> list[Piece]:
    raw: list[Piece] = [
        container.header_bytes(header),
        *(span for table in tables for span in table),
    ]
    parts = recut(raw, container.PIECE_BYTES)
    files = [job.scratch / f"packed/{index}" for index in range(len(parts))]
    calls = [Call(_deflate, part, file) for part, file in zip(parts, files, strict=True)]
    sizes, notes = zip(*job.run("Compressing", calls, task_bytes=container.PACK_BYTES), strict=True)
    head, tail = container.gzip_frame(notes)
    return [head, *(Span(file, 0, size) for file, size in zip(files, sizes, strict=True)), tail]


def _deflate(pieces: list[Piece], target: Location) -> tuple[int, container.Deflated]:
    packed, note = container.deflate_piece(joined(pieces))
    return target.write(packed), note
