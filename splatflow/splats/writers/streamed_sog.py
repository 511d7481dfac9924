"""Write streamed SOG: build levels of detail, encode them as SOG files, and write the tree."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.decode import META_NAME, decode_sog, parse_meta
from splatflow.formats.sog.positions import position_error
from splatflow.formats.sog.streamed import MAX_LEVELS, LeafRows, LodMeta, LodNode, dump_lod_meta
from splatflow.formats.splat_values import Array
from splatflow.lod.rules import AUDIT_FILES, LodRules, rules_asked_by
from splatflow.splats.cloud import ENVIRONMENT, WINDOW_ROWS, Cloud
from splatflow.splats.coarse.steps import checked_coarseness
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.levels.leaves import (
    DEFAULT_RATIO,
    WindowLeaves,
    build_levels,
    level_count,
    window_file,
)
from splatflow.splats.levels.tree import LEAF_ROWS, join_leaves, short_box
from splatflow.splats.levels.windows import Cell, RecordSpan, merging_sink, read_table
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless
from splatflow.splats.writers import lossy
from splatflow.splats.writers.sog.file import SogStyle
from splatflow.splats.writers.sog.write import by_version
from splatflow.storage.fingerprints import crc_of
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

FILE_ROWS = 1 << 18

# A file's positions share 16 bits per axis, so leaves this much wider than most go apart.
_STRAY_SIZE = 16
_SKY_FOLDER = "environment"
# A level is refitted to the nearest finer one of which it has at most this share.
_FITTED_SHARE = 0.3


@dataclass(frozen=True)
class _LevelFile:
    folder: str
    level: int
    leaves: Array


def write(
    cloud: Cloud, destination: Location, sog_version: int | None = None, **options: Any
) -> Job[Written]:
    return by_version(cloud, sog_version, partial(_job, destination, **options))


def _job(
    destination: Location,
    cloud: Cloud,
    sog_version: int,
    levels: int | None = None,
    level_ratio: float = DEFAULT_RATIO,
    statistics: bool | LodRules = False,
    refit: bool = False,
    coarseness: float = 0,
) -> Job[Written]:
    style = SogStyle.of(cloud, sog_version, checked_coarseness(coarseness))
    rules = rules_asked_by(statistics)
    if levels is not None:
        whole_number("The number of levels", levels, 1, MAX_LEVELS)
    if not (isinstance(level_ratio, Real) and 0 < level_ratio < 1):
        raise SplatflowError(f"level_ratio must be above 0 and below 1, not {level_ratio!r:.40}.")
    held = with_coeffs(cloud, style.coeffs)

    def shares(splats: int) -> list[float]:
        return [level_ratio**level for level in range(level_count(splats, levels, level_ratio))]

    sink = merging_sink(held, sum(shares(max(1, cloud.count))), with_environment=True)
    rows, layout = Arrangement(held, "morton", sink), sink.layout
    assert isinstance(layout, Lossless)

    def file_bytes(splats: int) -> int:
        block = splats * 4 * layout.words
        return block + max(2 * block, style.task_bytes(splats))

    def plan(context: PlanContext) -> Plan[Written]:
        counts = [round(rows.count * share) for share in shares(rows.count)]
        windows, record_bytes = ceil_div(rows.count, WINDOW_ROWS), 4 * layout.words
        writes = windows * requests_to_write(context.scratch, sum(counts) * record_bytes // windows)
        merging = rows.ranges("Merging", scratch_bytes=sum(counts) * record_bytes, requests=writes)
        folders = sum(ceil_div(count, FILE_ROWS) for count in counts) + cloud.has(ENVIRONMENT)
        longest, files = min(rows.count, FILE_ROWS + LEAF_ROWS), folders * style.files
        encoding = Stage(
            "Encoding",
            range(folders),
            file_bytes(longest),
            requests=((windows - 1) * len(counts) + folders) * requests_to_read(context.scratch)
            + files * requests_to_write(destination),
            purpose="encoding a file of streamed SOG",
        )
        fitting = _refitting(held, layout, counts, level_ratio, context) if refit else None
        audits = []
        if rules:
            from splatflow.lod.audit import audit_plan

            # It reads a folder's description and three images, and asks the size of every image.
            reads = folders * (3 + style.files)
            audits.append(audit_plan(destination, rules, folders, reads, context))

        def run(workspace: Workspace) -> Written:
            style.warn_of_losses(cloud)
            folder, root = workspace.folder("levels"), workspace.staged(destination)
            ranges = merging.run(workspace, build_levels, len(counts), level_ratio, folder)
            rows.discard_runs()
            spilled = [window for windows, _ in ranges for window in windows]
            sky = [span for _, spans in ranges for span in spans]
            in_levels = sum(int(window.counts[0].sum()) for window in spilled)
            in_sky = sum(span.rows for span in sky)
            written = lossy.written(rows, [lossy.WriteCounts(in_levels + in_sky)], "SOG")
            if not in_levels:
                raise SplatflowError(
                    f"All {in_sky:,} splats belong to the environment, and a streamed SOG needs "
                    "others for its levels. Write a single .sog."
                )
            level_count(in_levels, levels, level_ratio)
            leaves = _Leaves(spilled, folder)
            if fitting:
                fitting.run(workspace, leaves)
            files = leaves.files()
            encode = partial(Call, _encode, layout, style)
            calls = [
                encode(
                    leaves.pieces(at), leaves.counts[at.level, at.leaves], root.parent / at.folder
                )
                for at in files
            ]
            calls += [encode(sky, [in_sky], root.parent / _SKY_FOLDER)] if sky else []
            stage = replace(encoding, tasks=calls, task_bytes=file_bytes(max(longest, in_sky)))
            stage.check(context.budget)
            encoded = workspace.run(stage)
            assert workspace.output
            workspace.output.crcs = {path: crc for at in encoded for path, crc in at.crcs.items()}
            errors = [at.widening for at in encoded[: len(files)]]
            names = tuple(f"{file.folder}/{META_NAME}" for file in files)
            tree = join_leaves(leaves.nodes(files, errors))
            sky_name = f"{_SKY_FOLDER}/{META_NAME}" if sky else None
            scene = LodMeta(len(counts), names, tree, sky_name, style.model, style.comments)
            root.write(dump_lod_meta(scene))
            for audit in audits:
                progress.note(audit.run(workspace).text())
            return written

        return Plan(
            [merging, *filter(None, [fitting]), encoding, *audits],
            run,
            output_bytes=int(sum(counts) * (15 + style.coeffs * 2 / 3)),
            files=files + 1,
            folders=folders,
            requests=requests_to_write(destination),
        )

    companions = ["0_0", *[_SKY_FOLDER] * cloud.has(ENVIRONMENT), *(AUDIT_FILES if rules else ())]
    return rows.job(destination, plan, companions=companions)


def _refitting(
    cloud: Cloud, layout: Lossless, counts: list[int], ratio: float, context: PlanContext
) -> Plan[None]:
    """Plan the fitting of each coarser level to a finer one. `run(workspace, leaves)` does it."""
    from splatflow.splats.levels.refit.pieces import Refitter
    from splatflow.splats.levels.refit.viewing import surveying_views

    if len(counts) == 1:
        return Plan([], lambda *_: progress.note("There is one level, so none is refitted."))
    back = next(
        (steps for steps in range(1, MAX_LEVELS) if ratio**steps <= _FITTED_SHARE), MAX_LEVELS
    )
    pairs = [(max(level - back, 0), level) for level in range(1, len(counts))]
    refitter, survey = Refitter(layout), surveying_views(cloud, context)
    rows = [(counts[finer], counts[level]) for finer, level in pairs]
    stage = refitter.stage(rows, ceil_div(counts[0], LEAF_ROWS // 2), context)

    def run(workspace: Workspace, leaves: _Leaves) -> None:
        viewing = survey.run(workspace)
        for finer, level in pairs:
            cells, views = leaves.cells(finer, level), viewing.for_level(counts[level] / counts[0])
            leaves.replace_level(level, refitter.run(workspace, stage, cells, views))

    return Plan([survey, stage], run)


class _Leaves:
    """Every window's leaves, in Morton order."""

    def __init__(self, windows: list[WindowLeaves], folder: Location) -> None:
        self.counts = np.hstack([window.counts for window in windows])
        self._low = np.vstack([window.low for window in windows])
        self._high = np.vstack([window.high for window in windows])
        starts = np.hstack(
            [np.cumsum(w.counts).reshape(w.counts.shape) - w.counts for w in windows]
        )
        sources = [window_file(folder, window.index) for window in windows for _ in window.low]
        self._spans = [
            list(map(RecordSpan, sources, *level))
            for level in zip(starts.tolist(), self.counts.tolist(), strict=True)
        ]

    def cells(self, finer: int, level: int) -> list[Cell]:
        boxes = np.stack([self._low, self._high], axis=1)
        return list(map(Cell, self._spans[finer], self._spans[level], boxes))

    def replace_level(self, level: int, cells: list[Cell]) -> None:
        boxes = np.array([cell.box for cell in cells])
        self._low, self._high = (
            np.minimum(self._low, boxes[:, 0]),
            np.maximum(self._high, boxes[:, 1]),
        )
        self._spans[level] = [cell.merged for cell in cells]

    def files(self) -> list[_LevelFile]:
        """Share each level's leaves evenly among files of about `FILE_ROWS` splats at most."""
        side = (self._high - self._low).max(axis=1)
        usual = np.quantile(side, 0.5, weights=self.counts[0], method="inverted_cdf")
        is_stray = side > _STRAY_SIZE * usual
        files: list[_LevelFile] = []
        for level, counts in enumerate(self.counts):
            runs = []
            for leaves in filter(len, (np.flatnonzero(~is_stray), np.flatnonzero(is_stray))):
                total = int(counts[leaves].sum())
                before = np.cumsum(counts[leaves]) - counts[leaves]
                file = before * ceil_div(total, FILE_ROWS) // total
                runs += np.split(leaves, np.flatnonzero(np.diff(file)) + 1)
            files += [
                _LevelFile(f"{level}_{number}", level, run) for number, run in enumerate(runs)
            ]
        return files

    def pieces(self, file: _LevelFile) -> list[RecordSpan]:
        pieces: list[RecordSpan] = []
        for leaf in file.leaves:
            span, last = self._spans[file.level][leaf], pieces[-1] if pieces else None
            if last and (last.file, last.start + last.rows) == (span.file, span.start):
                pieces[-1] = last._replace(rows=last.rows + span.rows)
            else:
                pieces.append(span)
        return pieces

    def nodes(self, files: list[_LevelFile], errors: list[Array]) -> list[LodNode]:
        """Return the leaves, widened by how far each file's encoding may have moved a splat."""
        lods: list[dict[int, LeafRows]] = [{} for _ in self._low]
        slack = np.zeros_like(self._low)
        for index, (file, error) in enumerate(zip(files, errors, strict=True)):
            slack[file.leaves] = np.maximum(slack[file.leaves], error)
            offset = 0
            for leaf in file.leaves:
                count = int(self.counts[file.level, leaf])
                lods[leaf][file.level] = LeafRows(index, offset, count)
                offset += count
        boxes = map(short_box, self._low - slack, self._high + slack)
        return [LodNode(*box, lods=runs) for box, runs in zip(boxes, lods, strict=True)]


class _Encoded(NamedTuple):
    widening: Array
    """The most that a leaf has grown along each axis."""
    crcs: dict[str, str]


def _encode(
    layout: Lossless, style: SogStyle, pieces: list[RecordSpan], counts: Array, folder: Location
) -> _Encoded:
    """Write one SOG folder."""
    block, edges = read_table(pieces, layout).views(), np.append(0, np.cumsum(counts))
    block.pop(ENVIRONMENT, None)
    files = style.encode(block, edges.tolist())
    for name, content in files.items():
        (folder / name).write(content)
    meta = parse_meta(files[META_NAME], META_NAME)
    error = position_error(np.array([meta.log_low, meta.log_high]))
    if style.coarseness:
        found = decode_sog(meta, files.__getitem__, ["position"])
        for end in (np.minimum, np.maximum):
            new, old = (end.reduceat(at["position"], edges[:-1]) for at in (found, block))
            error = np.maximum(error, abs(new - old).max(axis=0))
    return _Encoded(error, {f"{folder.name}/{name}": crc_of([at]) for name, at in files.items()})
