"""Machine operations that numba lacks, for use inside kernels. None checks bounds.

These are their declarations, and `lowering` has their code.
"""

from typing import Any


def copy_items(target: Any, target_at: Any, source: Any, source_at: Any, count: Any) -> None:
    """`memcpy` between flat arrays of one type. A loop is slow for short rows."""


def prefetch(array: Any, at: Any) -> None:
    """Start loading `array[at]` into cache. `at` may lie outside the array."""


def least_lanes(first: Any, second: Any) -> Any:
    """Return the minimum of two uint64 in each of their four unsigned 16-bit lanes."""
