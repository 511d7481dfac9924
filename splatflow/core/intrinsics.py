"""Machine operations that numba lacks, for use inside kernels. None checks bounds.

These are their declarations, and `lowering` has their code.
"""

from typing import Any


def copy_items(target: Any, target_at: Any, source: Any, source_at: Any, count: Any) -> None:
    """`memcpy` between contiguous arrays, taken as flat. A loop is slow for short rows."""


def load_word(source: Any, at: Any) -> Any:
    """Return the eight bytes from `source[at]` on as a uint64, however they are aligned."""


def store_word(target: Any, at: Any, word: Any) -> None:
    """Put a uint64 in the eight bytes from `target[at]` on, however they are aligned."""


def prefetch(array: Any, at: Any) -> None:
    """Start loading `array[at]` into cache. `at` may lie outside the array."""


def least_lanes(first: Any, second: Any) -> Any:
    """Return the minimum of two uint64 in each of their four unsigned 16-bit lanes."""


def part_eight(
    items: Any, kept: Any, others: Any, moved: Any, cells: Any, at: Any, limit: Any
) -> Any:
    """Of the eight uint64 from `items[at]` on, return how many have a uint16 cell under `limit`.

    Those are put in order from `items[kept]` on, which is not past `at`, and the rest from
    `others[moved]` on. Both places may be spoilt for up to eight items.
    """


def gather_columns(columns: Any, source: Any, stride: Any, rows: Any, width: Any) -> None:
    """Put the first `width` items of row `rows[j]` in `columns[:, j]`, as far as both reach.

    Row i starts at `source[i * stride]`, and later rows are prefetched. `width` is a constant.
    """


def gather_cached_columns(columns: Any, source: Any, stride: Any, rows: Any, width: Any) -> None:
    """The same without prefetching, which doubles the cost where `source` is in cache."""


def nearest_column(
    table: Any, table_at: Any, ranks: Any, ranks_at: Any, column: Any, rows: Any, width: Any
) -> Any:
    """Return the least `score << 8 | rank` over the columns of a flat table of bytes.

    A score is the first row's byte, plus how far each of `rows` more falls short of that of
    `column`, and stops at 255. Those rows' bytes are under 128. `ranks` is uint16, and has the even
    columns before the odd ones. `rows` and `width` are constants.
    """
