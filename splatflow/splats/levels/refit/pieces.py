"""The stage "Refitting": merged splats in scratch, a piece at a time, each amid its neighbours.

A piece's halo is the plainly merged splats around it. It is drawn alike in the pictures of the
original and of the copy, so a piece mends only its own error, and two never mend the same one.
Pieces follow from counts of rows, and never from the budget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatflow.core.sizes import ceil_div, packed
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.place.axes import Up
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, rows_per_block, splat_bytes
from splatflow.splats.levels.refit.fitting import (
    FEWEST_SPLATS,
    SECONDS_PER_SPLAT,
    Fitting,
    fitting_bytes,
)
from splatflow.splats.levels.refit.nearness import distances, probes_of
from splatflow.splats.levels.refit.regrouping import joined, regrouped, rows_of, slices_of
from splatflow.splats.levels.refit.viewing import Viewing, surveying_views
from splatflow.splats.levels.shapes import LOG_SIZE, shapes_of
from splatflow.splats.levels.table import SplatTable, records_of
from splatflow.splats.levels.windows import Cell, RecordSpan, read_pieces, read_table
from splatflow.splats.sort.records import Lossless
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

# A merged splat takes the room of this many originals.
_MERGED_WEIGHT = 4
# Against a piece's merged splats: its halo, and the neighbours from which that is chosen.
_HALO_SHARE, _CANDIDATES = 0.15, 8
_MOST_NEIGHBOURS = 64


@dataclass(frozen=True)
class Refitter:
    layout: Lossless
    effort: float = 1.0
    shares_counts: bool = False
    """Whether splats may go from one cell to another."""

    def plan(
        self, cloud: Cloud, rows: tuple[int, int], cells: int, context: PlanContext, up: Up | None
    ) -> Plan[list[Cell]]:
        """Plan a survey of the cloud, and one level. `run(workspace, cells)` does both."""
        survey, stage = surveying_views(cloud, context, up), self.stage([rows], cells, context)
        return Plan([survey, stage], lambda at, cells: self.run(at, stage, cells, survey.run(at)))

    def stage(self, levels: Sequence[tuple[int, int]], cells: int, context: PlanContext) -> Stage:
        """Outline the work on some levels, each given as its original and merged rows."""
        most = self._most_rows
        pieces = [ceil_div(_size(*rows), most) for rows in levels]
        original = min(max((rows for rows, _ in levels), default=0), most)
        merged = min(
            max((min(rows, rows * most // _size(of, rows)) for of, rows in levels), default=0),
            WINDOW_ROWS,
        )
        halo = int(_HALO_SHARE * merged) * (max(pieces, default=0) > 1)
        work = sum(max(rows, FEWEST_SPLATS) for _, rows in levels)
        reads = 2 * cells + sum(min(cells, _MOST_NEIGHBOURS) * n for n in pieces if n > 1)
        return Stage(
            "Refitting",
            range(sum(pieces)),
            self._bytes(original, merged, halo),
            scratch_bytes=4 * self.layout.words * sum(rows for _, rows in levels),
            requests=reads * requests_to_read(context.scratch)
            + sum(pieces) * requests_to_write(context.scratch),
            cpu_seconds=self.effort * SECONDS_PER_SPLAT * work,
            purpose="refitting a piece",
        )

    def run(
        self, workspace: Workspace, stage: Stage, cells: Sequence[Cell], viewing: Viewing
    ) -> list[Cell]:
        """Return the cells of one level, with new merged splats and boxes."""
        folder, calls, task_bytes = workspace.folder("refitted"), [], 0
        boxes = np.array([cell.box for cell in cells])
        counts = np.array([cell.merged.rows for cell in cells])
        sizes = [_size(cell.original.rows, cell.merged.rows) for cell in cells]
        for piece in packed(sizes, self._most_rows):
            own, merged = [cells[at] for at in piece], int(counts[piece].sum())
            around = [cells[at].merged for at in _neighbours(boxes, counts, piece)]
            views = viewing.near(boxes[piece])
            calls.append(Call(self._refit, own, around, views, folder / str(piece[0])))
            halo = int(_HALO_SHARE * merged) * bool(around)
            original = sum(cell.original.rows for cell in own)
            task_bytes = max(task_bytes, self._bytes(original, merged, halo))
        results = workspace.run(replace(stage, tasks=calls, task_bytes=task_bytes))
        return [cell for piece in results for cell in piece]

    @property
    def _coeffs(self) -> int:
        rest = self.layout.columns.get("sh_rest")
        return rest.shape[1] if rest else 0

    @property
    def _most_rows(self) -> int:
        return 2 * rows_per_block(splat_bytes(self._coeffs))

    def _bytes(self, original: int, merged: int, halo: int) -> int:
        merging = min(original, WINDOW_ROWS) * 300
        return merging + fitting_bytes(original + halo, merged + halo, self._coeffs)

    def _refit(
        self, cells: list[Cell], around: list[RecordSpan], viewing: Viewing, file: Location
    ) -> list[Cell]:
        sizes, counts = np.array([(cell.original.rows, cell.merged.rows) for cell in cells]).T
        best, thinnest = (
            read_pieces([cell.merged for cell in cells], self.layout),
            np.array([cell.thinnest for cell in cells]),
        )
        best = _thickened(best, thinnest.repeat(counts))
        if (sizes > counts).any():
            halo = self._halo(best, around)
            original = read_pieces([cell.original for cell in cells], self.layout)
            fitting = Fitting(original, int(counts.sum()), viewing, halo, self.effort)
            start, shares = regrouped(original, sizes, counts, fitting, self.shares_counts)
            del original
            thinnest = thinnest.repeat(shares)
            if fitting.is_better(
                fitted := fitting.fitted(_thickened(start, thinnest), thinnest), best
            ):
                best, counts = fitted, shares
        splats = SplatTable(records_of(best, self.layout), self.layout)
        file.write(splats.records)
        return [
            cell._replace(
                merged=RecordSpan(file, rows.start, rows.stop - rows.start),
                box=shapes_of(splats.rows(rows)).box,
            )
            for cell, rows in zip(cells, slices_of(counts), strict=True)
        ]

    def _halo(self, piece: Block, around: list[RecordSpan]) -> Block | None:
        """Return the neighbours' splats that are nearest to the piece for their own size."""
        probes, most = probes_of(piece["position"]), int(_HALO_SHARE * len(piece["position"]))
        found, gaps = list[Block](), np.empty(0)
        for span in around if most else ():
            splats = read_table([span], self.layout)
            block, sizes = splats.block(), shapes_of(splats).table[:, LOG_SIZE]
            # In octaves, by a float's bits: numpy's logarithm differs between processors.
            octaves = distances(block["position"], probes).view(np.int64) / 2**52
            gaps = np.append(gaps, octaves - sizes * 1.4427)
            nearest = np.sort(gaps.argsort(kind="stable")[:most])
            found, gaps = [rows_of(joined([*found, block]), nearest)], gaps[nearest]
        return found[0] if found else None


def _thickened(block: Block, thinnest: Array) -> Block:
    with np.errstate(divide="ignore"):
        least = np.log(thinnest).astype(np.float32)[:, None]
    return block | {"log_scale": np.maximum(block["log_scale"], least)}


def _size(original: int, merged: int) -> int:
    return max(original, _MERGED_WEIGHT * merged)


def _neighbours(boxes: Array, counts: Array, piece: list[int]) -> list[int]:
    """Return the other cells that are nearest to a piece, as many as its halo is chosen from."""
    gaps = apart = np.full(len(boxes), np.inf)
    for low, high in boxes[piece]:
        gaps = np.minimum(gaps, np.maximum(boxes[:, 0] - high, low - boxes[:, 1]).max(axis=1))
        apart = np.minimum(apart, abs(boxes.sum(axis=1) - low - high).max(axis=1))
    ranked = np.lexsort((apart, gaps.clip(0)))
    ranked = ranked[~np.isin(ranked, piece)][:_MOST_NEIGHBOURS]
    before = np.cumsum(counts[ranked]) - counts[ranked]
    return sorted(ranked[before < _CANDIDATES * counts[piece].sum()].tolist())
