"""Write SPZ: encode into scratch, pick the fixed-point precision from the extent, and compress.

The compressors are fed pieces of one size, wherever the ranges ended, so the bytes do not depend on
the plan.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.rounding import ellipsoids
from splatflow.formats.splat_values import Array, Block, Clamped
from splatflow.formats.spz import attributes, container
from splatflow.formats.spz.coarse import round_to_steps
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.coarse.steps import WINDOW_BYTES, checked_coarseness, coarsened
from splatflow.splats.frames import frame_of
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_lost_attributes
from splatflow.splats.writers.spz_records import named_and_placed
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, joined, recut, spilled
from splatflow.storage.requests import requests_to_read

_FLOAT_POSITION_BYTES = 12
_POSITION_ROWS = 1 << 18
_SCALES, _SAMPLE_PLACES, _SAMPLE_ROWS = 3, 16, 4096


def write(
    cloud: Cloud,
    destination: Location,
    order: str | None = None,
    spz_version: int = 4,
    height_offset: float | None = None,
    coarseness: float = 0,
) -> Job[Written]:
    coarseness = checked_coarseness(coarseness, order or "tight")
    cloud, axes = named_and_placed(cloud, spz_version, height_offset)
    row_bytes = _FLOAT_POSITION_BYTES + sum(attributes.row_widths(spz_version, cloud.coeffs)[1:])
    is_mip = cloud.attrs.get("render_mode") == "mip"
    is_2dgs, sink = (
        cloud.attrs.get("render_mode") == "2dgs",
        lossy.sliced_sink(cloud, 2 * row_bytes),
    )
    if coarseness:
        window = WINDOW_BYTES + WINDOW_ROWS * 24 * sink.layout.words
        sink = replace(sink, granule=WINDOW_ROWS, fixed_bytes=window)
    rows = Arrangement(cloud, "morton" if coarseness else order or "keep", sink)

    def plan(context: PlanContext) -> Plan[Written]:
        if rows.is_counted and rows.count > container.MAX_COUNT:
            raise SplatflowError(
                f"SPZ holds up to {container.MAX_COUNT:,} splats, not {rows.count:,}. "
                "Write streamed SOG (lod-meta.json) or a .zarr store."
            )
        header = container.SpzHeader(int(spz_version), rows.count, cloud.coeffs, 0, is_mip, axes)
        encode = partial(_encode, int(spz_version), coarseness, is_2dgs)
        encoding, ranges = lossy.encoding(rows, encode, row_bytes, context), len(rows.spans())

        def run(workspace: Workspace) -> Written:
            warn_of_lost_attributes(
                cloud, "SPZ", ["mip"], holds_crs=bool(axes) and frame_of(cloud).is_earth_centred
            )
            tables, tallies = encoding.run(workspace)
            written = lossy.written(rows, tallies, "SPZ")
            final = replace(
                header, count=written.count, fractional_bits=_bits(tallies, tables[_SCALES])
            )
            _packing(final, ranges, destination, context).run(workspace, tables)
            return written

        return Plan([encoding, _packing(header, ranges, destination, context)], run)

    return rows.job(destination, plan)


def _packing(
    header: container.SpzHeader, ranges: int, destination: Location, context: PlanContext
) -> Plan[None]:
    """Plan the file from the tables of so many `ranges`: `run(workspace, tables)`."""
    count, widths, request = header.count, header.widths, requests_to_read(context.scratch)
    roundings, is_zstd = ceil_div(count, _POSITION_ROWS), header.version == 4
    raw, size = count * sum(widths), count * (16 + header.coeffs)
    pieces = ceil_div(raw, container.PIECE_BYTES)
    if is_zstd:
        pieces = sum(ceil_div(count * width, container.PIECE_BYTES) for width in widths)
    # The compressor's last bytes are a piece of their own.
    packed, tasks = (pieces + len(widths), len(widths)) if is_zstd else (pieces, pieces)
    stage = partial(Stage, task_bytes=container.PACK_BYTES, purpose="compressing SPZ")
    requests = (2 * roundings + ranges - 1) * request
    rounding = stage(
        "Rounding", range(roundings), scratch_bytes=count * widths[0], requests=requests
    )
    reads = roundings + ranges * (len(widths) - 1) + pieces - (len(widths) if is_zstd else 1)
    compressing = stage(
        "Compressing", range(tasks), scratch_bytes=raw, requests=(reads + packed) * request
    )
    file = joining(destination, size, packed, context)

    def run(workspace: Workspace, tables: list[list[Span]]) -> None:
        tables[0] = _fixed_point(workspace, rounding, tables[0], header.fractional_bits)
        file.run(workspace, (_zstd if is_zstd else _gzip)(workspace, compressing, header, tables))

    return Plan([rounding, compressing, file], run)


def _encode(
    version: int, coarseness: float, is_2dgs: bool, block: Block
) -> tuple[list[Array], Clamped]:
    ways: int | Array = ellipsoids.SAME_THIRD if is_2dgs else ellipsoids.ANY_WAY
    if not coarseness:  # Any other way would round these a second time.
        exact = ellipsoids.AS_GIVEN if version == 2 else ellipsoids.SAME_SCALES
        ways = np.where(attributes.is_held_exactly(block["rotation"], version), exact, ways)
    shape = ellipsoids.least_turned(block["rotation"], block["log_scale"], ways)
    block["rotation"], block["log_scale"] = shape
    if coarseness and len(block["position"]):
        steps = coarsened(block, coarseness).steps
        block = round_to_steps(block, steps, version)
    tables, clamped = attributes.encode_attributes(block, version)
    return [block["position"], *tables], clamped


def _bits(tallies: Sequence[lossy.WriteCounts], scales: list[Span]) -> int:
    reach = float(np.abs(lossy.box_of(tallies)).max())
    bits = attributes.choose_fractional_bits(reach)
    if bits >= attributes.USUAL_BITS:
        return bits
    cause = f"Coordinates reach {reach:,.0f}, so SPZ rounds all to steps of {2.0**-bits:.2g}"
    advice = (
        "Drop far splats with --drop-floaters or --crop-sphere, bring the scene to zero with "
        "--translate and --keep-origin, or write .compressed.ply."
    )
    if 2.0**-bits > (size := _median_size(scales)):
        raise SplatflowError(f"{cause}, which is more than the median splat's {size:.2g}. {advice}")
    warn(f"{cause}. For finer steps: {advice[0].lower()}{advice[1:]}")
    return bits


def _median_size(scales: list[Span]) -> float:
    """Return the usual longest axis, from rows of the encoded table that no plan can change."""
    stride = 3 * ceil_div(sum(span.size for span in scales) // 3, _SAMPLE_PLACES)
    firsts = (joined(recut(part, 3 * _SAMPLE_ROWS)[0]) for part in recut(scales, stride))
    codes = np.frombuffer(b"".join(firsts), np.uint8).reshape(-1, 3)
    return float(np.exp(np.median(codes.max(axis=1)) / 16 - 10))


def _fixed_point(workspace: Workspace, stage: Stage, floats: list[Span], bits: int) -> list[Span]:
    parts, folder = recut(floats, _FLOAT_POSITION_BYTES * _POSITION_ROWS), workspace.folder("fixed")
    return workspace.run(stage, lambda at: Call(_fix, parts[at], bits, folder / str(at)))


def _fix(pieces: list[Piece], bits: int, target: Location) -> Span:
    position = np.frombuffer(joined(pieces), np.float32).reshape(-1, 3)
    return spilled(target, attributes.encode_positions(position, bits))


def _zstd(
    workspace: Workspace, stage: Stage, header: container.SpzHeader, tables: list[list[Span]]
) -> list[Piece]:
    packed, harmonics = workspace.folder("packed"), len(tables) - 1 if header.coeffs else None
    streams = workspace.run(
        stage, lambda at: Call(_zstd_table, tables[at], at == harmonics, packed / str(at))
    )
    sizes = [sum(span.size for span in stream) for stream in streams]
    return [container.header_bytes(header, sizes), *chain(*streams)]


def _zstd_table(table: list[Span], harmonics: bool, folder: Location) -> list[Span]:
    pieces = (joined(part) for part in recut(table, container.PIECE_BYTES))
    packed = container.zstd_stream(pieces, sum(span.size for span in table), harmonics=harmonics)
    return [spilled(folder / str(at), piece) for at, piece in enumerate(filter(None, packed))]


def _gzip(
    workspace: Workspace, stage: Stage, header: container.SpzHeader, tables: list[list[Span]]
) -> list[Piece]:
    parts = recut(
        [container.header_bytes(header), *chain(*tables), header.extensions], container.PIECE_BYTES
    )
    folder = workspace.folder("packed")
    calls = [Call(_deflate, part, folder / str(at)) for at, part in enumerate(parts)]
    spans, notes = zip(*workspace.run(replace(stage, tasks=calls)), strict=True)
    head, tail = container.gzip_frame(notes)
    return [head, *spans, tail]


def _deflate(pieces: list[Piece], target: Location) -> tuple[Span, container.Deflated]:
    packed, note = container.deflate_piece(joined(pieces))
    return spilled(target, packed), note
