"""Write Spark's `.rad`: build the tree in tiers, and encode its sections, the coarsest first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count

import numpy as np

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import batches, ceil_div, packed, touched
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import Origin, format_comments
from splatflow.formats.rad.container import (
    CHUNK_ROWS,
    MOST_DEGREE,
    MOST_STREAMED_HEADER,
    header_bytes,
)
from splatflow.formats.rad.encode import ENCODING_BYTES, encode_chunk
from splatflow.formats.rad.values import CHILD_COUNT, CHILD_START, displaced_by_float16
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.lod.rules import AUDIT_FILES, LodRules, rules_asked_by
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.frames import frame_of
from splatflow.splats.levels.nodes import SECTION, widen_smallest
from splatflow.splats.levels.tiers import (
    NODES_PER_SPLAT,
    ROOT_SECTION,
    TIER_RATIO,
    Branch,
    TreeBuilder,
    node_layout,
    tier_shares,
)
from splatflow.splats.levels.windows import RecordSpan, merging_sink, read_pieces
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span
from splatflow.storage.requests import requests_to_read, requests_to_write

_NOTICEABLE_SHARE = 0.05

Sections = dict[int, RecordSpan]
"""By their numbers, in the order of the file."""


def write(
    cloud: Cloud,
    destination: Location,
    split: bool = False,
    statistics: bool | LodRules = False,
    refit: bool = False,
) -> Job[Written]:
    held, rules = with_coeffs(cloud, COEFFS_BY_DEGREE[MOST_DEGREE]), rules_asked_by(statistics)
    sink, degree = merging_sink(held, 5), COEFFS_BY_DEGREE.index(held.coeffs)
    if refit:
        from splatflow.splats.levels.refit.fitting import SECONDS_PER_SPLAT, fitting_bytes
        from splatflow.splats.levels.refit.viewing import surveying_views

        window = min(cloud.count, WINDOW_ROWS)
        fitting = fitting_bytes(window, window // 2, held.coeffs)
        sink = replace(sink, fixed_bytes=sink.fixed_bytes + fitting)
    rows = Arrangement(held, "morton", sink)
    assert isinstance(sink.layout, Lossless)
    layout = node_layout(sink.layout)
    folder = f"{destination.name.rpartition('.')[0]}-chunks"

    def header(nodes: int, sizes: Sequence[int], origin: Origin | None) -> bytes:
        comments = format_comments(origin, cloud.attrs)
        files = [f"{folder}/{index}.radc" for index in range(len(sizes)) if split]
        if len(data := header_bytes(nodes, degree, sizes, files, comments)) > MOST_STREAMED_HEADER:
            raise SplatflowError(
                f"{rows.count:,} splats need {len(sizes):,} chunks, more than fit the 1 MiB that "
                "Spark reads of a header. Decimate the cloud, or crop it into parts."
            )
        return data

    def plan(context: PlanContext) -> Plan[Written]:
        shares, windows = tier_shares(rows.count), ceil_div(rows.count, WINDOW_ROWS)
        nodes, record_bytes = int(rows.count * NODES_PER_SPLAT), 4 * layout.words
        chunks, size = ceil_div(nodes, CHUNK_ROWS), int(nodes * (20 + 2.2 * held.coeffs)) + 2000
        if rows.is_counted:
            header(nodes, [size // chunks] * chunks, cloud.origin)
        read = requests_to_read(context.scratch)
        spill = requests_to_write(context.scratch, min(nodes, 85_000) * record_bytes)
        survey = surveying_views(held, context) if refit else Plan([], lambda _: None)
        merging = rows.ranges(
            "Merging",
            scratch_bytes=(nodes + rows.count // (TIER_RATIO - 1)) * record_bytes,
            requests=windows * spill,
            cpu_seconds=SECONDS_PER_SPLAT * (nodes - rows.count) if refit else 0,
        )
        upper = 1 + sum(ceil_div(windows, TIER_RATIO**tier) for tier in range(1, len(shares)))
        coarsening = Stage(
            "Coarsening",
            range(upper),
            sink.fixed_bytes,
            requests=(windows + upper - 1) * read + upper * spill,
        )
        home = destination if split else context.scratch
        encoding = Stage(
            "Encoding",
            range(chunks),
            min(nodes, CHUNK_ROWS) * (3 * record_bytes + ENCODING_BYTES),
            scratch_bytes=0 if split else size,
            requests=(windows + upper + chunks - 1) * read
            + chunks * requests_to_write(home, size // chunks),
        )
        length, spans = (100 * chunks, 0) if split else (size, chunks)
        file, audits = joining(destination, length, spans, context, is_read=bool(rules)), []
        if rules:
            from splatflow.lod.audit import audit_plan

            audits.append(audit_plan(destination, rules, None, chunks, context))

        def run(workspace: Workspace) -> Written:
            warn_of_extras(cloud)
            if held.coeffs < cloud.coeffs:
                warn("Dropped the fourth band of harmonics, which .rad cannot hold.")
            builder = TreeBuilder(layout, workspace.folder("sections"), survey.run(workspace))
            ranges = merging.run(workspace, builder.windows, shares[0])
            rows.discard_runs()
            lowest = {number: branch for branches in ranges for number, branch in branches}
            lossy.valid_count([lossy.WriteCounts(len(lowest))])
            sections, shift = _coarsened(workspace, coarsening, builder, lowest, shares[1:])
            if sum(at.displaced for at in lowest.values()) <= _NOTICEABLE_SHARE * rows.count:
                shift = np.zeros_like(shift)
            place = workspace.staged(destination).parent / folder
            place = place if split else workspace.folder("chunks")
            calls = list(_encodings(sections, layout, shift, place))
            encoded = workspace.run(replace(encoding, tasks=calls))
            sizes, tallies, displaced = zip(*encoded, strict=True)
            written = lossy.written(rows, tallies, ".rad")
            _warn_of_float16(sum(displaced) / written.count)
            spans = [Span(place / f"{at}.radc", 0, size) for at, size in enumerate(sizes)]
            total = sum(span.rows for span in sections.values())
            origin = _moved_origin(cloud, shift) if shift.any() else cloud.origin
            file.run(workspace, [header(total, sizes, origin), *(() if split else spans)])
            for audit in audits:
                progress.note(audit.run(workspace).text())
            return written

        return Plan(
            [survey, merging, coarsening, encoding, file, *audits],
            run,
            output_bytes=size * split,
            files=chunks * split,
            folders=int(split),
            # An audit reads each chunk for the tree too, and each of its tasks the header.
            requests=len(audits) * chunks * (3 + 2 * split) * requests_to_read(destination),
        )

    return rows.job(
        destination, plan, companions=[*[folder] * split, *(AUDIT_FILES if rules else ())]
    )


def _coarsened(
    workspace: Workspace,
    stage: Stage,
    builder: TreeBuilder,
    tier: dict[int, Branch],
    shares: Sequence[float],
) -> tuple[Sections, Array]:
    """Build the tiers above the lowest, and the root. Add the scene's `shift_to_zero`."""
    sections = {number: branch.section for number, branch in tier.items()}
    numbers, cuts = count(max(tier) + 1), [branch.cut for branch in tier.values()]
    for share in shares:
        groups = dict(zip(numbers, packed([cut.rows for cut in cuts], WINDOW_ROWS), strict=False))
        calls = [
            Call(builder.tier, [cuts[at] for at in group], share, number)
            for number, group in groups.items()
        ]
        tier = dict(zip(groups, workspace.run(replace(stage, tasks=calls)), strict=True))
        sections = {number: branch.section for number, branch in tier.items()} | sections
        cuts = [branch.cut for branch in tier.values()]
    ((root, shift),) = workspace.run(replace(stage, tasks=[Call(builder.root, cuts)]))
    return {ROOT_SECTION: root} | sections, shift


def _encodings(
    sections: Sections, layout: Lossless, shift: Array, folder: Location
) -> Iterator[Call]:
    spans = list(sections.values())
    edges = [0, *accumulate(span.rows for span in spans)]
    starts = np.zeros(max(sections) + 1, np.uint32)
    starts[list(sections)] = edges[:-1]
    for index, rows in enumerate(batches(edges[-1], CHUNK_ROWS)):
        pieces = []
        for at in touched(edges, rows):
            first, stop = max(rows.start, edges[at]), min(rows.stop, edges[at + 1])
            pieces += [RecordSpan(spans[at].file, first - edges[at], stop - first)] * (stop > first)
        yield Call(_encode, pieces, layout, starts, shift, rows.start, folder / f"{index}.radc")


def _encode(
    pieces: list[RecordSpan],
    layout: Lossless,
    starts: Array,
    shift: Array,
    base: int,
    file: Location,
) -> tuple[int, lossy.WriteCounts, int]:
    """Write a chunk. Return its size, its leaves, and how many of those float16 would displace."""
    nodes = read_pieces(pieces, layout)
    nodes["position"] -= shift
    widen_smallest(nodes)
    is_leaf = nodes[CHILD_COUNT] == 0
    nodes[CHILD_START] = np.where(is_leaf, 0, nodes[CHILD_START] + starts[nodes[SECTION]])
    displaced = displaced_by_float16(nodes["position"], nodes["log_scale"]) & is_leaf
    data, clamped = encode_chunk(nodes, base)
    tally = lossy.WriteCounts(int(np.count_nonzero(is_leaf)), dict(clamped))
    return file.write(data), tally, int(np.count_nonzero(displaced))


def _moved_origin(cloud: Cloud, shift: Array) -> Origin:
    """Return the origin of positions that are less by `shift`, and say that they are."""
    numbers = ", ".join(np.format_float_positional(float(at), trim="-") for at in shift)
    warn(
        "Spark rounds positions to float16, which would blur a scene so far from zero. So "
        f"({numbers}) was taken from the positions, and added to the origin."
    )
    x, y, z = np.add(cloud.origin or 0.0, frame_of(cloud).to_world @ shift).tolist()
    return x, y, z


def _warn_of_float16(share: float) -> None:
    if share > _NOTICEABLE_SHARE:
        warn(
            f"By default Spark rounds positions to float16, which blurs {share:.0%} of these "
            "splats. The file holds them exactly: give the page's SparkRenderer pagedExtSplats: "
            "true and accumExtSplats: true."
        )
