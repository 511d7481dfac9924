"""Let a worker's tasks reuse the memory that they free.

dask's nanny tells glibc to hand freed memory straight back to the system. Every temporary array
then comes as fresh pages, which cost a task more than its own work does.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from splatflow.core.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc would choose by itself, so memory behaves as the budget expects of it.
_REUSING = {_M_TRIM_THRESHOLD: 64 * MIB, _M_MMAP_THRESHOLD: 32 * MIB}
_AS_DASK_STARTS = {_M_TRIM_THRESHOLD: 64 * 1024, _M_MMAP_THRESHOLD: 128 * 1024}

_lock = threading.Lock()
_running = 0


@contextmanager
def reusing_freed_memory(has_nanny: bool) -> Iterator[None]:
    """Lift dask's setting while any of our tasks runs, and put it back for other people's."""
    global _running
    libc = _glibc_as_dask_starts_it() if has_nanny else None
    if libc is None:
        yield
        return
    with _lock:
        _running += 1
        _apply(libc, _REUSING)
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                _apply(libc, _AS_DASK_STARTS)
                libc.malloc_trim(ctypes.c_size_t(0))


def _apply(libc: ctypes.CDLL, settings: dict[int, int]) -> None:
    for option, value in settings.items():
        libc.mallopt(option, value)


@cache
def _glibc_as_dask_starts_it() -> ctypes.CDLL | None:
    # glibc cannot be asked for its settings, so a user's own could not be put back.
    untouched = (
        os.environ.get("MALLOC_TRIM_THRESHOLD_") == str(_AS_DASK_STARTS[_M_TRIM_THRESHOLD])
        and "MALLOC_MMAP_THRESHOLD_" not in os.environ
        and "glibc.malloc." not in os.environ.get("GLIBC_TUNABLES", "")
    )
    return ctypes.CDLL(None) if untouched and platform.libc_ver()[0] == "glibc" else None
