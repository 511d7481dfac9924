"""Write streamed SOG: merge each window into levels, encode runs of leaves, then join the tree."""

import re
from dataclasses import dataclass

import numpy as np
import xarray as xr

from splatflow.core import progress
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import ceil_div
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.workspace.overwrite import is_ours
from splatflow.formats.sog.decode import META_NAME, MODELS, USUAL_FILES
from splatflow.formats.sog.encode import (
    MAX_COEFFS,
    check_version,
    encode_bytes,
    encode_sog,
    position_error,
)
from splatflow.formats.sog.streamed import LeafRows, LodMeta, Node, dump_lod_meta
from splatflow.formats.splat_values import Array
from splatflow.lod.names import AUDIT_FILES
from splatflow.lod.rules import rules_asked_by
from splatflow.splats.levels.leaves import (
    DEFAULT_RATIO,
    WindowLeaves,
    build_levels,
    check_levels,
    level_count,
    window_file,
)
from splatflow.splats.levels.tree import LEAF_ROWS, join_leaves, short_box
from splatflow.splats.levels.windows import RecordSpan, merging_sink, read_pieces
from splatflow.splats.schema import coeffs_in
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.sort.records import Lossless
from splatflow.splats.writers.common import (
    Options,
    Outline,
    comments_for,
    surveyed_job,
    warn_of_extras,
)
from splatflow.storage.location import Location

FILE_ROWS = 1 << 18

# A file's positions share 16 bits an axis, so leaves this much wider than most get their own files.
_STRAY_SIZE = 16
_FOLDER = re.compile(r"[0-9]+_[0-9]+")
_AUDITED = "0_0/.audited"  # Says that the audit files beside the scene are of this scene.


@dataclass(frozen=True)
class _Style:
    layout: Lossless
    version: int
    model: str | None
    comments: tuple[str, ...]


@dataclass(frozen=True)
class _File:
    folder: str
    level: int
    leaves: Array


def estimate(cloud: xr.Dataset, options: Options) -> tuple[Arrangement, float]:
    """Return the arrangement, and about how many bytes the output takes for each source splat."""
    check_version(version := _version(options))
    check_levels(options.levels, _ratio(options))
    rules_asked_by(options.statistics)
    if coeffs_in(cloud) > MAX_COEFFS[version]:
        cloud = cloud.isel(coeff=slice(MAX_COEFFS[version]))
    levels = level_count(max(1, cloud.sizes["splat"]), options.levels, _ratio(options))
    copies = _all_levels(levels, _ratio(options))
    arrangement = Arrangement(cloud, "morton", merging_sink(cloud, copies))
    return arrangement, copies * (15 + coeffs_in(cloud) * 2 / 3)


def outline(cloud: xr.Dataset, options: Options) -> Outline:
    return _outline(estimate(cloud, options)[0], coeffs_in(cloud), options)


def _outline(arrangement: Arrangement, coeffs: int, options: Options) -> Outline:
    splats, ratio = arrangement.count, _ratio(options)
    record_bytes, coeffs = (
        4 * arrangement.sink.layout.words,
        min(coeffs, MAX_COEFFS[_version(options)]),
    )
    levels = level_count(splats, options.levels, ratio)
    folders = sum(ceil_div(round(splats * ratio**level), FILE_ROWS) for level in range(levels))
    images = sum(coeffs > 0 or not name.startswith("shN") for name in USUAL_FILES)
    longest = min(splats, FILE_ROWS + LEAF_ROWS)
    held = longest * record_bytes
    return Outline(
        "Merging",
        later={"Encoding": folders},
        task_bytes=held + max(2 * held, encode_bytes(longest, coeffs)),
        scratch_bytes=int(splats * _all_levels(levels, ratio) * record_bytes),
        files=1 + folders * (1 + images) + len(AUDIT_FILES) * bool(options.statistics),
    )


def write(cloud: xr.Dataset, destination: Location, options: Options) -> Written:
    arrangement, row_bytes = estimate(cloud, options)
    layout = arrangement.sink.layout
    assert isinstance(layout, Lossless)
    model = MODELS.get(str(cloud.attrs.get("render_mode")))
    style = _Style(layout, _version(options), model, tuple(comments_for(cloud)))
    ratio, coeffs = _ratio(options), min(coeffs_in(cloud), MAX_COEFFS[style.version])
    settings = options.levels, ratio, style.version, model, style.comments, options.statistics
    companions = ["0_0", *(AUDIT_FILES if options.statistics else ())]
    with surveyed_job(cloud, arrangement, destination, options, repr(settings), companions) as job:
        levels = level_count(arrangement.count, options.levels, ratio)
        needs = _outline(arrangement, coeffs, options)
        job.budget.require(needs.task_bytes, "encoding a file of streamed SOG")
        job.need_space(
            output=int(arrangement.count * row_bytes),
            scratch=arrangement.scratch_bytes + needs.scratch_bytes,
        )
        warn_of_extras(cloud)
        if coeffs < coeffs_in(cloud):
            warn("Dropped the fourth band of harmonics, which needs --sog-version 3.")

        folder = job.scratch / "levels"
        ranges = arrangement.run("Merging", build_levels, levels, ratio, folder)
        leaves = _Leaves([window for windows in ranges for window in windows], folder)
        count, dropped = int(leaves.counts[0].sum()), dict(arrangement.dropped)
        if invalid := arrangement.count - count:
            warn(f"Dropped {invalid:,} invalid splats, which SOG cannot hold.")
            dropped["invalid"] = dropped.get("invalid", 0) + invalid
            level_count(count, options.levels, ratio)

        files = leaves.files()
        calls = [Call(_encode, leaves.pieces(f), job.staging / f.folder, style) for f in files]
        errors = job.run("Encoding", calls, task_bytes=needs.task_bytes)
        names = tuple(f"{file.folder}/{META_NAME}" for file in files)
        tree = join_leaves(leaves.nodes(files, errors))
        job.staged.write(dump_lod_meta(LodMeta(levels, names, tree, None, model, style.comments)))
        if rules := rules_asked_by(options.statistics):
            from splatflow.lod.audit import audit_beside

            progress.note(audit_beside(job, rules, _AUDITED).text())
        size = job.commit(obsolete=_earlier_entries(job.destination))
    return Written(path=str(job.destination), count=count, bytes=size, dropped=dropped)


class _Leaves:
    """Every window's leaves, in Morton order."""

    def __init__(self, windows: list[WindowLeaves], folder: Location) -> None:
        if not windows:
            raise SplatflowError("Every splat is invalid, so there is nothing to write.")
        self.counts = np.hstack([window.counts for window in windows])
        self._low = np.vstack([window.low for window in windows])
        self._high = np.vstack([window.high for window in windows])
        self._starts = np.hstack(
            [np.cumsum(w.counts).reshape(w.counts.shape) - w.counts for w in windows]
        )
        self._sources = [
            window_file(folder, window.index) for window in windows for _ in window.low
        ]

    def files(self) -> list[_File]:
        """Share each level's leaves evenly among files of about `FILE_ROWS` splats at most."""
        side = (self._high - self._low).max(axis=1)
        usual = np.quantile(side, 0.5, weights=self.counts[0], method="inverted_cdf")
        is_stray = side > _STRAY_SIZE * usual
        files: list[_File] = []
        for level, counts in enumerate(self.counts):
            runs = []
            for leaves in filter(len, (np.flatnonzero(~is_stray), np.flatnonzero(is_stray))):
                total = int(counts[leaves].sum())
                before = np.cumsum(counts[leaves]) - counts[leaves]
                file = before * ceil_div(total, FILE_ROWS) // total
                runs += np.split(leaves, np.flatnonzero(np.diff(file)) + 1)
            files += [_File(f"{level}_{number}", level, run) for number, run in enumerate(runs)]
        return files

    def pieces(self, file: _File) -> list[RecordSpan]:
        pieces: list[RecordSpan] = []
        for leaf in file.leaves:
            start, rows = int(self._starts[file.level, leaf]), int(self.counts[file.level, leaf])
            last = pieces[-1] if pieces else None
            if last and (last.file, last.start + last.rows) == (self._sources[leaf], start):
                pieces[-1] = last._replace(rows=last.rows + rows)
            else:
                pieces.append(RecordSpan(self._sources[leaf], start, rows))
        return pieces

    def nodes(self, files: list[_File], errors: list[Array]) -> list[Node]:
        """Return the leaves, widened by how far each file's encoding may have moved a splat."""
        lods: list[dict[int, LeafRows]] = [{} for _ in self._low]
        slack = np.zeros_like(self._low)
        for number, (file, error) in enumerate(zip(files, errors, strict=True)):
            slack[file.leaves] = np.maximum(slack[file.leaves], error)
            offset = 0
            for leaf in file.leaves:
                run = lods[leaf][file.level] = LeafRows(
                    number, offset, int(self.counts[file.level, leaf])
                )
                offset += run.count
        boxes = map(short_box, self._low - slack, self._high + slack)
        return [Node(*box, lods=runs) for box, runs in zip(boxes, lods, strict=True)]


def _encode(pieces: list[RecordSpan], folder: Location, style: _Style) -> Array:
    """Write one SOG folder, and return the farthest that it moves a splat along each axis."""
    block = read_pieces(pieces, style.layout)
    files = encode_sog(block, version=style.version, model=style.model, comments=style.comments)
    for name, content in files.items():
        (folder / name).write(content)
    return position_error(block["position"])


def _earlier_entries(destination: Location) -> list[str]:
    """Return what belongs to the scene that is being replaced, which may have had more files."""
    beside = destination.parent
    folders = [name for name in beside.names() if _FOLDER.fullmatch(name)]
    audit = AUDIT_FILES if (beside / _AUDITED).exists() else ()
    return [*(name for name in folders if is_ours(beside / name)), *audit]


def _all_levels(levels: int, ratio: float) -> float:
    return sum(ratio**level for level in range(levels))


def _version(options: Options) -> int:
    return 2 if options.sog_version is None else options.sog_version


def _ratio(options: Options) -> float:
    return DEFAULT_RATIO if options.level_ratio is None else options.level_ratio
