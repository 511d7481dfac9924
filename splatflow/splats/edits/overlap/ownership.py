"""Decide which survey block keeps each voxel where blocks overlap. No axis is taken to be up.

Each place is judged at the finest level at which a block has enough splats around it, by a contest
between each two blocks there. Strays then follow the ground that they lie over, and what is left,
such as a sky, has contests of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.edits.overlap.voxels import (
    LEVELS,
    CellIndex,
    Cells,
    VoxelGrid,
    among,
    at_level,
    corners,
)

_OPEN, _KEPT, _OUTDONE, _LOST = range(4)
"""A cell is undecided, stays, goes to a denser block, or goes to one in which it lies deeper."""

# Splats in 27 cells: enough to judge by, and too many for another block to have none by chance.
_ENOUGH, _TELLING = 32, 12
# With under the first share of another's splats, a block does not cover a cell. With under the
# second of its own usual, it may have only haze there, which follows ground within so many cells.
_COVERING, _HAZY, _HAZE_CELLS = 1 / 16, 1 / 4, 4
# So many cells from ground that it lacks, a block may cover only a part of its cell.
_EDGE = 2.9
# Ratios of density that win an overlap, and the ground of a block that has little other.
_DENSER, _DENSER_WITHIN = 1.5, 1.15
_LEAST_SAMPLES = 16


class BlockShape(NamedTuple):
    """A sample of a survey block, and its oriented bounding box, shortest side first."""

    sample: Array
    axes: Array
    ends: Array
    sides: Array
    """Without the outermost tenth."""

    @classmethod
    def of(cls, sample: Array) -> "BlockShape":
        if not len(sample):
            return cls(sample, np.eye(3), np.zeros((2, 3)), np.zeros(3))
        distance = np.linalg.norm(sample - np.median(sample.astype(np.float64), axis=0), axis=1)
        bulk = sample[distance <= 4 * np.percentile(distance, 40)].astype(np.float64)  # No sky.
        offsets = bulk - bulk.mean(axis=0)
        axes = np.linalg.eigh(offsets.T @ offsets)[1]
        ends = np.percentile(bulk @ axes, [0.2, 5, 95, 99.8], axis=0)
        order = (sides := ends[2] - ends[1]).argsort()
        return cls(sample, axes[:, order], ends[::3, order], sides[order])

    def spans(self, positions: Array) -> Array:
        """Return which positions lie in the bulk, or off one of its two widest faces."""
        along = positions @ self.axes
        return np.asarray(((along >= self.ends[0]) & (along <= self.ends[1]))[:, 1:].all(axis=1))


@dataclass
class _Block:
    cells: Cells
    outline: BlockShape
    finest: Array
    """The level from which each cell can be judged."""
    usual: float = 0
    """The splats around a cell of level 0 that most of its own exceed."""

    def __post_init__(self) -> None:
        self.verdicts = np.full(len(self.finest), _OPEN, np.int8)
        self.is_ground = np.zeros(len(self.finest), bool)


@dataclass
class _BlockAtLevel:
    """A block at one level."""

    cells: Cells
    judged: Array
    """The keys of its cells that are decided at this level."""
    verdicts: Array
    usual: float
    sample: Array
    sample_keys: Array


def given_up(
    grid: VoxelGrid, tables: list[Cells], outlines: list[BlockShape], level: int
) -> list[Array]:
    """Return which of its cells, of this level, each block gives up."""
    blocks = [
        _Block(cells, outline, grid.finest_levels(cells.keys))
        for cells, outline in zip(tables, outlines, strict=True)
    ]
    rivals = [block for block in blocks if block.cells.counts.sum() >= _ENOUGH]
    for block in rivals:
        around = block.cells.around(block.cells.keys, level)
        order = around.argsort()
        below = block.cells.counts[order].cumsum()
        block.usual = (around[order[np.searchsorted(below, below[-1] / 4)]] - 1) / 4**level
    inside = [block.finest == 0 for block in rivals]
    for each in range(level, LEVELS):
        if _judge(grid, rivals, inside, each, by_open_cells=True):
            for block in rivals:
                _spread_verdicts(block, _HAZE_CELLS * 2**each)
    _settle_strays(grid, rivals, level)
    left = [block.verdicts == _OPEN for block in rivals]
    for block in rivals:
        block.usual = 0
    for each in range(level, LEVELS):
        _judge(grid, rivals, left, each, by_open_cells=False)
    return [block.verdicts > _KEPT for block in blocks]


def _judge(
    grid: VoxelGrid, blocks: list[_Block], entered: list[Array], level: int, *, by_open_cells: bool
) -> bool:
    """Decide those of the `entered` cells that have enough splats around them, if there are any.

    With `by_open_cells`, a stray cannot count the ground below it, which is decided already.
    """
    open_rows = [
        np.flatnonzero(own & (block.verdicts == _OPEN) & (block.finest <= level))
        for block, own in zip(blocks, entered, strict=True)
    ]
    undecided = [
        Cells.of(*block.cells.where(rows), level)
        for block, rows in zip(blocks, open_rows, strict=True)
    ]
    if not sum(len(cells.keys) for cells in undecided):
        return False
    keys = np.unique(np.concatenate([cells.keys for cells in undecided]))
    is_full = np.zeros(len(keys), bool)
    for block, own, cells in zip(blocks, entered, undecided, strict=True):
        cells = cells if by_open_cells else Cells.of(*block.cells.where(own), level)
        near, enough = cells.span_in(keys, level), max(_ENOUGH, _HAZY * block.usual * 4**level)
        is_full[near] |= cells.around(keys[near], level) >= enough
    if not len(judged := keys[is_full]):
        return False
    entrants = [
        _entrant(grid, block, own, rows, judged, level)
        for block, own, rows in zip(blocks, entered, open_rows, strict=True)
    ]
    _contest_pairs(entrants, level)
    for block, rows, entrant in zip(blocks, open_rows, entrants, strict=True):
        keys = at_level(block.cells.keys[rows], level)
        decided = among(keys, entrant.judged)
        slots = np.searchsorted(entrant.judged, keys[decided])
        block.verdicts[rows[decided]] = entrant.verdicts[slots]
        around = entrant.cells.around(entrant.judged, level)
        block.is_ground[rows[decided]] = around[slots] >= _HAZY * _ENOUGH
    return True


def _spread_verdicts(block: _Block, reach: int) -> None:
    """Let the haze within `reach` of a block's decided cells share the fate of the closest."""
    decided = block.verdicts != _OPEN
    if len(rows := np.flatnonzero(~decided & (block.finest == 0))):
        places = corners(block.cells.keys[rows])
        known = CellIndex(block.cells.keys[decided], block.verdicts[decided])
        verdicts = known.closest(places, within=reach + 0.01)[1]
        follows = (verdicts == _KEPT) | (verdicts == _LOST)
        block.verdicts[rows[follows]] = verdicts[follows]


def _entrant(
    grid: VoxelGrid, block: _Block, entered: Array, open_rows: Array, judged: Array, level: int
) -> _BlockAtLevel:
    own = np.unique(at_level(block.cells.keys[open_rows], level))
    own, usual = own[among(own, judged)], block.usual * 4**level
    cells, sample = Cells.of(*block.cells.where(entered), level), block.outline.sample
    verdicts = np.full(len(own), _KEPT, np.int8)
    return _BlockAtLevel(cells, own, verdicts, usual, sample / grid.cell, grid.keys(sample, level))


def _contest_pairs(entrants: list[_BlockAtLevel], level: int) -> None:
    entrants = [each for each in entrants if len(each.cells.keys)]
    places = (corners(each.cells.keys) for each in entrants)
    low, high = np.array([(at.min(axis=0), at.max(axis=0)) for at in places]).transpose(1, 0, 2)
    for number, one in enumerate(entrants):
        meets = ((low <= high[number] + 2**level) & (high >= low[number] - 2**level)).all(axis=1)
        for other in (entrants[at] for at in np.flatnonzero(meets) if at > number):
            if (one.verdicts == _KEPT).any() or (other.verdicts == _KEPT).any():
                _contest((one, other), level)


def _contest(pair: tuple[_BlockAtLevel, _BlockAtLevel], level: int) -> None:
    """The denser block wins a cell, or else the one in which it lies deeper.

    Depth is the distance to ground that only the other covers. So the site's own edge and a lake
    that neither covers move no seam.
    """
    keys = np.union1d(*(each.cells.keys for each in pair))
    around = np.array([each.cells.around(keys, level) for each in pair])
    covers = around > _COVERING * around[::-1]
    slots = [np.searchsorted(keys, each.judged) for each in pair]
    # A block that has lost a cell wins it from no other, so that one always stays.
    contested = np.isin(np.arange(len(keys)), np.concatenate(slots)) & around.all(axis=0)
    for each, own in zip(pair, slots, strict=True):
        contested[own[each.verdicts != _KEPT]] = False
    if not contested.any() or _only_meet(pair, keys[covers.all(axis=0)], level):
        return
    places, depths = corners(keys[contested]), []
    is_dense = around > _HAZY * around[::-1]
    for side, other in enumerate(pair[::-1]):
        # The other's haze is no ground of its own, and neither is a gap that chance has left.
        own = around[side, contested & is_dense[side] & among(keys, pair[side].cells.keys)]
        haze = _HAZY * min(other.usual, np.percentile(own, 25) if len(own) else 0)
        chance = min(_TELLING, other.usual / 2) if other.usual else _TELLING / 4
        lacking = ~covers[side] & (around[1 - side] >= max(haze, chance))
        depths.append(
            CellIndex(keys[lacking]).distances(places) * covers[side, contested].clip(1e-9)
        )
    winner = (depths[1] > depths[0]).astype(int)
    verdict = np.full(len(winner), _LOST)
    if (denser := _denser(pair, keys, around, covers)) is not None:
        outdoes = (2 * around[denser] >= around[1 - denser])[contested]
        winner[outdoes], verdict[outdoes] = denser, _OUTDONE
    is_clear = np.choose(winner, depths) > _EDGE * 2**level
    is_clear &= np.choose(winner, is_dense[:, contested])
    for side, (each, own) in enumerate(zip(pair, slots, strict=True)):
        verdicts = np.zeros(len(keys), np.int8)
        verdicts[contested] = verdict * (is_clear & (winner != side))
        np.maximum(each.verdicts, verdicts[own], out=each.verdicts)


def _denser(
    pair: tuple[_BlockAtLevel, _BlockAtLevel], keys: Array, around: Array, covers: Array
) -> int | None:
    if not (both := around[:, covers.all(axis=0)]).size:
        return None
    ratio = np.exp(np.average(np.log(both[1] / both[0]), weights=both.min(axis=0)))
    denser = int(ratio > 1)
    own = pair[denser].cells
    shared = own.counts[around[1 - denser, np.searchsorted(keys, own.keys)] > 0].sum()
    wanted = _DENSER_WITHIN if 2 * shared > own.counts.sum() else _DENSER
    return denser if max(ratio, 1 / ratio) >= wanted else None


def _only_meet(pair: tuple[_BlockAtLevel, _BlockAtLevel], shared: Array, level: int) -> bool:
    """Whether a plane parts two blocks in the cells that they share, as a ceiling from a floor."""
    samples = [each.sample[among(each.sample_keys, shared)] / 2**level for each in pair]
    if min(map(len, samples)) < _LEAST_SAMPLES:
        return False
    spread = sum(np.cov(at.T) for at in samples) + 1e-6 * np.eye(3)
    normal = np.linalg.solve(spread, samples[1].mean(axis=0) - samples[0].mean(axis=0))
    normal /= np.linalg.norm(normal) or 1
    below, above = (np.percentile(at @ normal, [10, 50, 90]) for at in samples)
    return bool(below[2] < above[0] and above[1] - below[1] < _EDGE)


def _settle_strays(grid: VoxelGrid, blocks: list[_Block], level: int) -> None:
    """Keep the strays over a block's own ground, and drop those over another's."""
    kept = [block.cells.keys[block.is_ground & (block.verdicts == _KEPT)] for block in blocks]
    if not sum(map(len, kept)):
        return
    ground = CellIndex(np.concatenate(kept), np.arange(len(kept)).repeat([*map(len, kept)]))
    for block in blocks:
        rows = np.flatnonzero((block.verdicts == _OPEN) & (block.finest == 0))
        places = corners(block.cells.keys[rows])
        foot, owner = ground.closest(places)
        height, is_over = np.linalg.norm(places - foot, axis=1), np.zeros(len(rows), bool)
        for number in np.unique(owner).astype(int):
            outline = blocks[number].outline
            is_near = height * grid.cell <= outline.sides[2]
            is_over |= is_near & outline.spans(grid.positions(places))
        rows, places, height = rows[is_over], places[is_over], height[is_over]
        to_lost, to_own = (
            CellIndex(block.cells.keys[block.is_ground & which]).distances(places)
            for which in (block.verdicts == _LOST, block.verdicts != _LOST)
        )
        # A sparse ceiling lies nearer to the storey above than to its own floor.
        leeway = np.maximum(height + _EDGE * 2**level, block.outline.sides[2] / grid.cell / 4)
        block.verdicts[rows] = np.where((to_lost < to_own) | (to_own > leeway), _LOST, _KEPT)
