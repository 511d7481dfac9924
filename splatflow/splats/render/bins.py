"""Footprints in scratch, grouped by tile: how a cloud of any size is sorted for drawing.

Projecting tasks write runs, in which each tile's footprints lie together. A drawing task reads its
tiles from every run, and sorts each by depth.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.core.intrinsics import copy_items
from splatflow.core.jit import kernel
from splatflow.core.sizes import ceil_div, packed
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.render.blend import MOST_FLARE, PLANES, WORDS, Canvas, Face, depth_keys
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.project import project
from splatflow.splats.sort.radix import stable_argsort
from splatflow.splats.sort.records import kept_rows
from splatflow.storage.location import Location

RECORD_BYTES = 4 * WORDS
SPILLING_BYTES = 2 * RECORD_BYTES + 8
"""What a projecting task holds per footprint: as projected, with its box, and as grouped."""
SORTING_BYTES = 2 * RECORD_BYTES + 16
"""What a drawing task holds: as read, and then the sort's arrays or a sorted copy."""

_LEAST_MERGED = 256


class Tiling(NamedTuple):
    """Pictures of one size, one below another, cut into square tiles and numbered by rows."""

    width: int
    height: int
    pictures: int
    side: int
    face: Face | None = None

    @property
    def across(self) -> int:
        return ceil_div(self.width, self.side)

    @property
    def down(self) -> int:
        return ceil_div(self.height, self.side)

    @property
    def tiles(self) -> int:
        return self.across * self.down * self.pictures

    def box(self, tiles: range) -> tuple[int, int, int, int]:
        """Return the left, top, width and height of some tiles of one row, in their picture."""
        row, column = divmod(tiles.start, self.across)
        left, top = column * self.side, row % self.down * self.side
        width = min(len(tiles) * self.side, self.width - left)
        return left, top, width, min(self.side, self.height - top)


class Run(NamedTuple):
    name: str
    offsets: Array
    """The record at which each tile starts, and the last one's end."""


def spill(
    blocks: Iterator[Block],
    starts: Sequence[int],
    cameras: Sequence[Camera],
    mode: str,
    tiling: Tiling,
    capacity: int,
    folder: Location,
) -> list[Run]:
    """Project blocks for every camera, and write runs of at most `capacity` footprints."""
    assert capacity >= tiling.across * tiling.down
    records, grouped = np.empty((2, capacity, WORDS), np.uint32)
    boxes, held = np.empty((capacity, 4), np.uint16), 0
    runs: list[Run] = []

    def flush() -> None:
        done = 0
        while done < held:
            offsets = np.zeros(tiling.tiles + 1, np.uint32)
            waiting = records[done:held].reshape(-1), boxes[done:held].reshape(-1)
            done += _group(*waiting, tiling.across, offsets, grouped.reshape(-1))
            runs.append(Run(f"{starts[0]}-{len(runs)}", offsets))
            (folder / runs[-1].name).write(grouped[: offsets[-1]])

    step = capacity // 4
    for block in blocks:
        kept = kept_rows(block)
        for rows in (kept[at : at + step] for at in range(0, len(kept), step)):
            for number, camera in enumerate(cameras):
                if held + len(rows) > capacity:
                    flush()
                    held = 0
                shown = project(
                    block, rows, camera, mode, tiling.side, records[held:], boxes[held:]
                )
                if tiling.face:
                    shown = _on_a_face(tiling, records[held:][:shown], boxes[held:][:shown])
                if number:
                    boxes[held : held + shown, 2:] += number * tiling.down
                held += shown
        del block  # Or it is held while the next is read.
    flush()
    return runs


def _on_a_face(tiling: Tiling, records: Array, boxes: Array) -> int:
    """Turn depths into distances, and fit the boxes to a `Face`. Return how many still show."""
    assert tiling.face
    (middle, zoom), values = tiling.face, records.view(np.float32)
    x, y, (wide, lean, tall) = values[:, 0] - middle, values[:, 1] - middle, values[:, 3:6].T
    off = x * x + y * y
    values[:, 2] *= np.sqrt(1 + off / zoom**2)
    flare = np.sqrt((x * wide) ** 2 + ((x * lean + y) * tall) ** 2) / (off + zoom**2)
    kept = np.flatnonzero(off - flare * zoom**2 <= middle * (abs(x) + abs(y)) * (1 + flare))
    growth = 1.01 / (1 - flare.clip(max=MOST_FLARE))
    for at, half in enumerate((np.sqrt(wide * wide + (lean * tall) ** 2), tall)):
        for end, edge in enumerate((values[:, at] - half * growth, values[:, at] + half * growth)):
            boxes[:, 2 * at + end] = edge.clip(0, tiling.width - 1).astype(np.int32) // tiling.side
    if len(kept) < len(records):
        records[: len(kept)], boxes[: len(kept)] = records[kept], boxes[kept]
    return len(kept)


@kernel
def _group(records: Array, boxes: Array, across: int, offsets: Array, grouped: Array) -> int:
    """Copy as many footprints as fit to each tile that they touch, and return that number."""
    u, count, room = np.uint64, 0, len(grouped) // WORDS
    while count < len(boxes) // 4:
        left, right = np.int64(boxes[u(4 * count)]), np.int64(boxes[u(4 * count + 1)]) + 1
        top, bottom = np.int64(boxes[u(4 * count + 2)]), np.int64(boxes[u(4 * count + 3)]) + 1
        room -= int((right - left) * (bottom - top))
        if room < 0:
            break
        for row in range(top, bottom):
            for tile in range(row * across + left, row * across + right):
                offsets[u(tile + 1)] += 1
        count += 1
    cursors = np.empty(len(offsets) - 1, np.int64)
    for tile in range(len(cursors)):
        cursors[tile] = offsets[tile]
        offsets[tile + 1] += offsets[tile]
    for j in range(count):
        left, right = np.int64(boxes[u(4 * j)]), np.int64(boxes[u(4 * j + 1)]) + 1
        for row in range(np.int64(boxes[u(4 * j + 2)]), np.int64(boxes[u(4 * j + 3)]) + 1):
            for tile in range(row * across + left, row * across + right):
                copy_items(grouped, cursors[u(tile)] * WORDS, records, j * WORDS, WORDS)
                cursors[u(tile)] += 1
    return count


@dataclass(frozen=True)
class Strip:
    """Some tiles of one row, and where their footprints lie."""

    tiling: Tiling
    tiles: range
    folder: Location
    names: Sequence[str]
    offsets: Array
    """Per run: where each of the tiles starts, and the last one's end."""
    capacity: int
    """The most footprints to hold at once."""

    @classmethod
    def of(
        cls, runs: Sequence[Run], tiling: Tiling, tiles: range, folder: Location, capacity: int
    ) -> "Strip":
        runs = [run for run in runs if run.offsets[tiles.start] < run.offsets[tiles.stop]]
        offsets = np.array([run.offsets[tiles.start : tiles.stop + 1] for run in runs], np.uint32)
        offsets = offsets.reshape(len(runs), len(tiles) + 1)
        return cls(tiling, tiles, folder, [run.name for run in runs], offsets, capacity)

    def draw(self) -> Array:
        """Return its pixels as (plane, row, column)."""
        left, _, width, height = self.tiling.box(self.tiles)
        planes = np.empty((PLANES, height, width), np.float32)
        offsets = self.offsets.astype(np.int64)
        counts = np.diff(offsets.sum(axis=0)).tolist()
        # Empty tiles count as one, so that none is grouped with a tile that is too full to hold.
        for group in packed([count or 1 for count in counts], self.capacity):
            bounds = offsets[:, group[0] : group[-1] + 2]
            is_held = counts[group[0]] <= self.capacity
            records, moved = self._read(bounds) if is_held else (None, bounds)
            for index, tile in enumerate(group):
                canvas = Canvas(
                    *(box := self.tiling.box(self.tiles[tile : tile + 1])), self.tiling.face
                )
                if records is None:
                    self._merge_into(canvas, bounds)
                elif counts[tile]:
                    canvas.blend(records, _sorted(records, moved[:, index], moved[:, index + 1]))
                planes[:, :, box[0] - left : box[0] - left + box[2]] = canvas.planes()
            del records
        return planes

    def unsorted(self) -> Iterator[tuple[tuple[int, int, int, int], Array]]:
        """Yield every footprint, in pieces, each with the box of its tile."""
        offsets = self.offsets.astype(np.int64)
        for tile in range(len(self.tiles)):
            for records in self._pieces(offsets[:, tile : tile + 2]):
                yield self.tiling.box(self.tiles[tile : tile + 1]), records

    def _pieces(self, bounds: Array) -> Iterator[Array]:
        """Yield the records between each run's two bounds, as many at a time as may be held."""
        sizes = bounds[:, 1] - bounds[:, 0]
        before = (np.cumsum(sizes) - sizes)[:, None]
        for start in range(0, int(sizes.sum()), self.capacity):
            wanted = np.array([start, start + self.capacity]) - before
            yield self._read(bounds[:, :1] + wanted.clip(0, sizes[:, None]))[0]

    def _read(self, bounds: Array) -> tuple[Array, Array]:
        """Return the records between each run's first and last bound, and the bounds in them."""
        sizes = bounds[:, -1] - bounds[:, 0]
        ends = np.cumsum(sizes)
        records = np.empty((int(sizes.sum()), WORDS), np.uint32)
        for run in np.flatnonzero(sizes).tolist():
            part = records[ends[run] - sizes[run] : ends[run]]
            (self.folder / self.names[run]).read_into(part, int(bounds[run, 0]) * RECORD_BYTES)
        return records, bounds + (ends - bounds[:, -1])[:, None]

    def _merge_into(self, canvas: Canvas, bounds: Array) -> None:
        """Draw a tile that does not fit in memory: sort it in pieces, and merge those."""
        folder, pieces = self.folder / f"sorted-{uuid.uuid4().hex}", list[_Piece]()
        try:
            for records in self._pieces(bounds):
                pieces.append(_Piece(folder / str(len(pieces)), len(records)))
                pieces[-1].file.write(records.take(_sorted(records), axis=0))
                del records
            share = max(self.capacity // 3 // len(pieces), _LEAST_MERGED)
            while pieces and not canvas.is_opaque:
                records = _nearest(pieces, share)
                canvas.blend(records, _sorted(records))
                pieces = [piece for piece in pieces if piece.unread or len(piece.keys)]
        finally:
            folder.remove()


def _keys(records: Array) -> Array:
    return depth_keys(records, np.array([0]), np.array([len(records)]))[1]


def _sorted(records: Array, starts: Array | None = None, stops: Array | None = None) -> Array:
    if starts is None or stops is None:
        return stable_argsort(_keys(records))
    rows, keys = depth_keys(records, starts, stops)
    return rows.take(stable_argsort(keys))


class _Piece:
    """Sorted footprints in a file, of which the nearest are at hand."""

    def __init__(self, file: Location, count: int) -> None:
        self.file, self.unread, self._done = file, count, 0
        self.records, self.keys = np.empty((0, WORDS), np.uint32), np.empty(0, np.uint64)

    def top_up(self, share: int) -> None:
        if self.unread and len(self.keys) <= share // 2:
            more = np.empty((min(share - len(self.keys), self.unread), WORDS), np.uint32)
            self.file.read_into(more, self._done * RECORD_BYTES)
            self._done, self.unread = self._done + len(more), self.unread - len(more)
            self.records = np.concatenate([self.records, more])
            self.keys = _keys(self.records)

    def take(self, count: int) -> Array:
        taken, self.records, self.keys = (
            self.records[:count],
            self.records[count:],
            self.keys[count:],
        )
        return taken


def _nearest(pieces: Sequence[_Piece], share: int) -> Array:
    """Take the footprints that no unread one comes before. Of equals, earlier pieces are first."""
    for piece in pieces:
        piece.top_up(share)
    ends = [(piece.keys[-1], number) for number, piece in enumerate(pieces) if piece.unread]
    limit, last = min(ends, default=(np.uint64(2**64 - 1), len(pieces)))
    return np.concatenate(
        [
            piece.take(int(piece.keys.searchsorted(limit, "right" if number <= last else "left")))
            for number, piece in enumerate(pieces)
        ]
    )
