"""Sort the row numbers of a file whose rows lie near their neighbours, and leave its splats there.

Many scans come in some spatial order. Each range then finds its splats in a few parts of the file,
and to read those again costs less time and memory than to hold every record.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.sizes import ceil_div, packed
from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.cloud import RandomAccess
from splatflow.splats.sort.records import Layout

LEAST_RECORD_BYTES = 2**26
"""Less is held at little cost."""

# A read is of whole pieces of 2^10 rows.
_PIECE_BITS = 10
# Runs with few splats in a range are read together, up to this many pieces.
_PIECES_AT_ONCE = 64
_PROBES, _MOST_READINGS = 32, 3


def is_coherent(file: RandomAccess, count: int, range_of: Callable[[Array], Array]) -> bool:
    """Tell from how many ranges would read each of some pieces. One stray row is enough."""
    rows = min(count, 1 << _PIECE_BITS)
    starts = range(0, count - rows + 1, ceil_div(count, _PROBES))
    position = file.read([range(start, start + rows) for start in starts])["position"]
    ranges = np.sort(range_of(position).reshape(-1, rows))
    return bool(1 + np.count_nonzero(np.diff(ranges)) / len(starts) < _MOST_READINGS)


@dataclass(frozen=True)
class Rereading:
    """Stands for the records of all runs."""

    file: RandomAccess
    variables: Sequence[str]
    numbers: Array
    """In each record's place, its row in the file."""
    edges: Array
    """The first row of each run, and then the file's count."""
    _threads: threading.local = field(default_factory=threading.local)

    def read(self, firsts: Array, sizes: Array, layout: Layout) -> Array:
        """Return the records of each run in turn: so many, from its place in `firsts` on.

        They last until this thread reads again, since fresh pages would double their cost.
        """
        ends = np.cumsum([0, *sizes]).tolist()
        if len(getattr(self._threads, "records", ())) < ends[-1]:
            self._threads.records = None
            self._threads.records = np.empty((ends[-1] * 5 // 4, layout.words), np.uint32)
        records: Array = self._threads.records[: ends[-1]]
        rows = np.concatenate([self.numbers[at:][:n] for at, n in zip(firsts, sizes, strict=True)])
        # Two runs may share a piece.
        lows, highs = self.edges[:-1] >> _PIECE_BITS, -(-self.edges[1:] >> _PIECE_BITS)
        _close_up(rows, before := np.zeros(highs[-1] + 1, np.uint32))
        costs = (before[highs] - before[lows]).tolist()
        groups = packed(costs, _PIECES_AT_ONCE, np.flatnonzero(sizes).tolist())
        owned = [slice(ends[runs[0]], ends[runs[-1] + 1]) for runs in groups]
        slots = counting(max(own.stop - own.start for own in owned))
        for runs, own in zip(groups, owned, strict=True):
            block = self._pieces(before, low := lows[runs[0]], highs[runs[-1]])
            rows[own] -= before[low] << _PIECE_BITS
            layout.pack(block, rows[own], records[own], slots[: own.stop - own.start])
            del block
        return records

    def _pieces(self, before: Array, low: int, high: int) -> Block:
        """Read the wanted ones among these."""
        is_wanted, whole = np.zeros(high - low + 2, bool), range(self.edges[-1])
        is_wanted[1:-1] = before[low + 1 : high + 1] != before[low:high]
        turns = (low + np.flatnonzero(is_wanted[1:] != is_wanted[:-1])) << _PIECE_BITS
        block = self.file.read([whole[start:stop] for start, stop in turns.reshape(-1, 2).tolist()])
        return {name: block[name] for name in self.variables}


@kernel
def _close_up(rows: Array, before: Array) -> None:
    """Number rows as in a file of only their pieces, and count those before each piece."""
    u, bits = np.uint32, np.uint32(_PIECE_BITS)
    for j in range(len(rows)):
        before[(rows[j] >> bits) + u(1)] = 1
    for piece in range(1, len(before)):
        before[piece] += before[piece - 1]
    for j in range(len(rows)):
        rows[j] = before[rows[j] >> bits] << bits | rows[j] & u(2**_PIECE_BITS - 1)
