"""numba's disk cache, made quick to load and safe against damaged files.

This rests on numba's private names. Importing it, or `attach`, fails where a release lacks one.
"""

import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import IO, Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

_CHECKSUM_BYTES = 4
# Setting or overriding a name that is gone would raise nothing, so each is looked up first.
_NEEDED_OF_DISPATCHER = attrgetter("_cache", "targetctx.refresh")
_NEEDED_OF_FILES = attrgetter(
    "_open_for_write", "_load_index", "_load_data", "_index_path", "_data_path"
)


def attach(dispatcher: Any, on_miss: Sequence[Callable[[str], None]]) -> None:
    _NEEDED_OF_DISPATCHER(dispatcher)
    dispatcher._cache = _QuickCache(dispatcher.py_func, on_miss)


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without the tenth of a second in which numba imports all that it can compile.

    Machine code needs only numba's runtime. The compiler's lock is held here.
    """

    def __init__(self, function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]):
        super().__init__(function)
        _NEEDED_OF_FILES(self._cache_file)
        self._cache_file.__class__ = _CheckedFiles
        self._kernel, self._on_miss = function.__name__, on_miss
        self._load, self._start_runtime = super().load_overload, rtsys.initialize

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh = partial(self._start_runtime, context)
        try:
            if found := self._load(signature, context):
                return found
            for action in self._on_miss:
                action(self._kernel)
            return self._load(signature, context)
        finally:
            del context.refresh


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Each file ends in a checksum, and one that fails it counts as absent.

    Catching pickle's errors would not do: damaged machine code loads, and then crashes or errs.
    """

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[IO[bytes]]:
        yield (held := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(held.getvalue() + _checksum(held.getvalue()))

    def _load_index(self) -> Any:
        return super()._load_index() if _is_whole(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_whole(self._data_path(name)) else None


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(_CHECKSUM_BYTES)  # From 1, or four zeros would pass.


def _is_whole(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return False
    return data[-_CHECKSUM_BYTES:] == _checksum(data[:-_CHECKSUM_BYTES])
