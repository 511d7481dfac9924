"""Sort the row numbers of a file whose rows lie near their neighbours, and leave its splats there.

Many scans come in some spatial order. Each range then finds its splats in a few parts of the file,
and to read those again costs less time and memory than to hold every record.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from splatflow.core.sizes import ceil_div
from splatflow.formats.splat_values import Array
from splatflow.formats.strided import counting
from splatflow.splats.cloud import RandomAccess
from splatflow.splats.sort.records import Layout

LEAST_RECORD_BYTES = 2**26
"""Less is held at little cost."""

# A read is of whole pieces of 2^10 rows.
_PIECE_BITS = 10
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
    """In each record's place, its row in the file, counted from its run's first."""
    run_rows: Sequence[range]

    def read_into(self, records: Array, run: int, first: int, layout: Layout) -> None:
        """Make the records of one run from place `first` on."""
        rows, whole = self.numbers[first : first + len(records)], self.run_rows[run]
        pieces = np.right_shift(rows, _PIECE_BITS, dtype=np.intp)
        is_wanted = np.zeros((len(whole) >> _PIECE_BITS) + 1, bool)
        is_wanted[pieces] = True
        edges = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False)) << _PIECE_BITS
        block = self.file.read([whole[start:stop] for start, stop in edges.reshape(-1, 2).tolist()])
        skipped = np.cumsum(~is_wanted, dtype=np.uint32) << _PIECE_BITS
        block = {name: block[name] for name in self.variables}
        layout.pack(block, rows - skipped.take(pieces), records, counting(len(rows)))
