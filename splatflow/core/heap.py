"""Tune glibc's malloc to reuse freed memory.

Where glibc hands freed memory back to the system, each block's temporary arrays come as fresh
pages, which can cost a task more than its own work does.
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
# Enough for a block's arrays. No budget counts what is kept, so a range's larger tables must go
# back to the system: at twice these sizes, 200M splats can pass a budget of 512 MB.
_REUSING = {_M_TRIM_THRESHOLD: 32 * MIB, _M_MMAP_THRESHOLD: 16 * MIB}
_AS_A_NANNY_SETS = {_M_TRIM_THRESHOLD: 64 * 1024, _M_MMAP_THRESHOLD: 128 * 1024}

_lock = threading.Lock()
_running = 0
_is_ours = False


def reuse_freed_memory() -> None:
    """For a process that is ours alone: glibc's own, adaptive, setting cannot be put back."""
    global _is_ours
    _is_ours = True
    if libc := _glibc_started_with(trim_threshold=None):
        _apply(libc, _REUSING)


def owns_process() -> bool:
    return _is_ours


def release_freed_memory() -> None:
    """Hand back what earlier tasks freed, before a task that needs their room."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


@contextmanager
def reusing_freed_memory(has_nanny: bool) -> Iterator[None]:
    """On a worker, lift its nanny's setting while our tasks run, and put it back for others."""
    global _running
    libc = _glibc_started_with(str(_AS_A_NANNY_SETS[_M_TRIM_THRESHOLD])) if has_nanny else None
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
                _apply(libc, _AS_A_NANNY_SETS)
                libc.malloc_trim(ctypes.c_size_t(0))


def _apply(libc: ctypes.CDLL, settings: dict[int, int]) -> None:
    for option, value in settings.items():
        libc.mallopt(option, value)


@cache
def _glibc_started_with(trim_threshold: str | None) -> ctypes.CDLL | None:
    """Return nothing under another C library, or where the user has tuned this one."""
    untouched = (
        os.environ.get("MALLOC_TRIM_THRESHOLD_") == trim_threshold
        and "MALLOC_MMAP_THRESHOLD_" not in os.environ
        and "glibc.malloc." not in os.environ.get("GLIBC_TUNABLES", "")
    )
    return ctypes.CDLL(None) if untouched and platform.libc_ver()[0] == "glibc" else None
