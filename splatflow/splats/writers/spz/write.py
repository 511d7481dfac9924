"""Write SPZ: encode its tables, pick the fixed-point precision from the extent, and compress."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.rounding import ellipsoids
from splatflow.formats.splat_values import Block, Clamped
from splatflow.formats.spz import attributes, container
from splatflow.formats.spz.coarse import round_to_steps
from splatflow.formats.spz.encode import encode_splats
from splatflow.formats.spz.turning import with_least_turns
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.coarse.steps import WINDOW_BYTES, checked_coarseness, coarsened
from splatflow.splats.frames import frame_of
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows, StreamedRows
from splatflow.splats.validity import only_valid
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_lost_attributes
from splatflow.splats.writers.spz.packing import packing, table_widths
from splatflow.splats.writers.spz.records import named_and_placed
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, joined, recut, size_of
from splatflow.storage.requests import requests_to_write

_SCALES, _SAMPLE_PLACES, _SAMPLE_ROWS = 3, 16, 4096
_V2_ROTATION_BYTES = 200


class _Encoded(NamedTuple):
    """A range's part of each table."""

    tables: list[Piece]
    tally: lossy.WriteCounts
    reach: float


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
    mode = cloud.attrs.get("render_mode")
    blank = container.SpzHeader(int(spz_version), 0, cloud.coeffs, 0, mode == "mip", axes)
    ways = ellipsoids.SAME_THIRD if mode == "2dgs" else ellipsoids.ANY_WAY
    row_bytes, layout = sum(table_widths(blank)), Lossless.of(cloud.columns, cloud.variables)
    slice_row = 8 * layout.words + 2 * row_bytes + _V2_ROTATION_BYTES * (spz_version == 2)
    sink = Sink(layout, 1, row_bytes, slice_row * _slice_rows(blank, coarseness), streams=True)
    if coarseness:
        sink = Sink(layout, WINDOW_ROWS, row_bytes, WINDOW_BYTES + WINDOW_ROWS * 24 * layout.words)
    rows = Arrangement(cloud, "morton" if coarseness else order or "keep", sink)

    def plan(context: PlanContext) -> Plan[Written]:
        if rows.is_counted and rows.count > container.MAX_COUNT:
            raise SplatflowError(
                f"SPZ holds up to {container.MAX_COUNT:,} splats, not {rows.count:,}. "
                "Write streamed SOG (lod-meta.json) or a .zarr store."
            )
        header, size, spans = replace(blank, count=rows.count), rows.count * row_bytes, rows.spans()
        if is_held := _fits_in_memory(rows, size, context):
            encoding = rows.ranges("Encoding", held_bytes=size, resumable=False)
        else:
            writes = sum(requests_to_write(context.scratch, len(at) * row_bytes) for at in spans)
            encoding = rows.ranges("Encoding", scratch_bytes=size, requests=writes)

        def packing_of(header: container.SpzHeader) -> Plan[None]:
            return packing(header, coarseness > 0, spans, is_held, destination, context)

        def run(workspace: Workspace) -> Written:
            warn_of_lost_attributes(
                cloud, "SPZ", ["mip"], holds_crs=bool(axes) and frame_of(cloud).is_earth_centred
            )
            folder = None if is_held else workspace.folder("encoded")
            ranges: list[_Encoded] = encoding.run(
                workspace, _encode, blank, coarseness, ways, folder
            )
            rows.discard_runs()
            written = lossy.written(rows, [at.tally for at in ranges], "SPZ")
            by_table = zip(*(at.tables for at in ranges), strict=True)
            tables = [[*filter(size_of, table)] for table in by_table]
            bits = _bits(max(at.reach for at in ranges), tables[_SCALES])
            final = replace(header, count=written.count, fractional_bits=bits)
            del ranges, by_table
            packing_of(final).run(workspace, tables)
            return written

        return Plan([encoding, packing_of(header)], run)

    return rows.job(destination, plan)


def _fits_in_memory(rows: Arrangement, size: int, context: PlanContext) -> bool:
    """Whether tables of this size, and the file made of them, can do without scratch."""
    budget, stages = context.budget, rows.ranges("Encoding").stages()
    encoding = max(stage.held_bytes + budget.slots * stage.task_bytes for stage in stages)
    peak = size + max(encoding, size + budget.slots * container.PACK_BYTES)
    return not context.on_cluster and context.scratch.is_local and peak <= budget.most_bytes


def _slice_rows(header: container.SpzHeader, coarseness: float) -> int:
    return WINDOW_ROWS if coarseness else WINDOW_ROWS // (4 if header.coeffs else 2)


def _encode(
    rows: Rows | StreamedRows,
    header: container.SpzHeader,
    coarseness: float,
    ways: int,
    folder: Location | None,
) -> _Encoded:
    widths = table_widths(header)
    starts = [0, *accumulate(len(rows) * width for width in widths)]
    # One array, which is large enough for the system's larger and cheaper pages.
    whole, count, spared, clamped, reach = np.empty(starts[-1], np.uint8), 0, 0, Clamped(), 0.0
    for block in rows.blocks(_slice_rows(header, coarseness)):
        if coarseness:
            spared += len(only_valid(block)["position"])
            block = _coarse(block, header.version, coarseness, ways)
            spared -= len(block["position"])
        else:
            block = with_least_turns(block, header.version, ways)
        tables, more = encode_splats(block, header.version)
        for start, width, table in zip(starts, widths, tables, strict=False):
            whole[start + count * width :][: table.nbytes] = table.reshape(-1).view(np.uint8)
        reach = max(reach, float(tables[0].max(initial=0)), -float(tables[0].min(initial=0)))
        count, clamped = count + len(tables[0]), clamped + more
        del block, tables  # Or they are held while the next is read.
    views = [whole.data[at : at + count * width] for at, width in zip(starts, widths, strict=False)]
    tally = lossy.WriteCounts(count + spared, dict(clamped), spared=spared)
    if folder is None:
        return _Encoded([*views], tally, reach)
    (file := folder / str(rows.start)).write(*views)
    ends = accumulate(map(len, views), initial=0)
    return _Encoded([Span(file, a, b - a) for a, b in pairwise(ends)], tally, reach)


def _coarse(block: Block, version: int, coarseness: float, ways: int) -> Block:
    if not len(block["position"]):
        return block
    shape = ellipsoids.least_turned(block["rotation"], block["log_scale"], ways)
    block["rotation"], block["log_scale"] = shape
    steps = coarsened(block, coarseness).steps
    return round_to_steps(block, steps, version)


def _bits(reach: float, scales: Sequence[Piece]) -> int:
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


def _median_size(scales: Sequence[Piece]) -> float:
    """Return the usual longest axis, from rows of the encoded table that no plan can change."""
    stride = 3 * ceil_div(sum(map(size_of, scales)) // 3, _SAMPLE_PLACES)
    firsts = (joined(recut(part, 3 * _SAMPLE_ROWS)[0]) for part in recut(scales, stride))
    codes = np.frombuffer(b"".join(firsts), np.uint8).reshape(-1, 3)
    return float(np.exp(np.median(codes.max(axis=1)) / 16 - 10))
