"""Tell the system's page cache what will be read soon, and what will not be read again.

A fresh page can cost more processor time than copying into it, and released ones are used first.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

# With its scratch and output, a larger input is more than the machine's memory.
_SHARE_OF_MEMORY = 0.5
# Smaller reads are of headers and samples.
_LEAST_BYTES = 2**20
# Shorter writes seldom meet, and then the extra read is a loss.
_LEAST_ROOM_BYTES = 4 * 10**6
# About what a fast disk delivers while a command starts.
_MOST_BYTES_AHEAD = 2 * 10**9
# A smaller output is over before the disk has taken much of it.
_LEAST_BEHIND_BYTES, _BEHIND_STEP_BYTES, _BEHIND_SECONDS = 2**28, 2**25, 0.02


def read_ahead(path: str) -> None:
    """Begin to bring the start of a file into the cache, if it is a file that can stay there."""
    if hasattr(os, "posix_fadvise") and os.path.isfile(path):
        threading.Thread(target=_load, args=[path], name="splatflow-ahead", daemon=True).start()


def release_if_huge(descriptor: int, offset: int, length: int) -> None:
    """Release a span that was just read, if its file cannot stay in the cache.

    It would be evicted before a second pass came back, along with scratch that is about to be read.
    """
    if length >= _LEAST_BYTES and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            if os.fstat(descriptor).st_size > _largest_cached():
                os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def release_replaced(path: str) -> None:
    """Release a file that is about to be replaced, if there is one. Its content is not touched."""
    if hasattr(os, "posix_fadvise") and os.path.isfile(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_room(path: str, offset: int, length: int) -> None:
    """Get the pages of a span that is about to be written, by reading the hole that it is.

    A write gets them while it holds the file's lock, so tasks that fill a file would take turns.
    """
    if length >= _LEAST_ROOM_BYTES and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
            # With no disk of its own, a file system may fetch the hole from a server.
            if os.major(os.fstat(file.fileno()).st_dev):
                os.sendfile(nowhere.fileno(), file.fileno(), offset, length)


@contextmanager
def releasing_behind(path: str) -> Iterator[None]:
    """While a large file is filled, send it to the disk, so that later writes reuse its pages.

    A thread does that, so no task waits for a slow disk.
    """
    if not hasattr(os, "posix_fadvise") or os.path.getsize(path) < _LEAST_BEHIND_BYTES:
        yield
        return
    done = threading.Event()
    thread = threading.Thread(None, _sweep, "splatflow-behind", [path, done], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _sweep(path: str, done: threading.Event) -> None:
    # The advice starts to write what is dirty, and releases what has been written.
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        while not done.wait(_BEHIND_SECONDS):
            for at in range(0, os.fstat(file.fileno()).st_size, _BEHIND_STEP_BYTES):
                if not done.is_set():
                    os.posix_fadvise(file.fileno(), at, _BEHIND_STEP_BYTES, os.POSIX_FADV_DONTNEED)


def _load(path: str) -> None:
    # WILLNEED loads a few MB a call, and each call would wait for the GIL. This one copies nothing.
    with suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
        if os.fstat(file.fileno()).st_size <= _largest_cached():
            os.sendfile(nowhere.fileno(), file.fileno(), 0, _MOST_BYTES_AHEAD)


@cache
def _largest_cached() -> float:
    return _SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
