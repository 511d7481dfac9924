"""The decorators that make a function a numba kernel.

Hand dask a plain function that calls the kernel, since a pickled kernel loses its disk cache.
Keep a kernel's callees in its own file, since the cache misses edits to any other.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_told_of_misses: list[Callable[[str], None]] = []


def kernel(function: Function) -> Function:
    """Compile on first use: serial, without the GIL, and with IEEE arithmetic.

    No fast-math flag is set, so results do not depend on the processor or on where a vectorized
    loop leaves its remainder.
    """
    return cast(Function, _Deferred(function, is_kernel=True))


def inline(function: Function) -> Function:
    """Mark a small helper that kernels call, so that their loops can still vectorize."""
    return cast(Function, _Deferred(function, is_kernel=False))


@contextmanager
def on_cache_miss(action: Callable[[str], None]) -> Iterator[None]:
    """Call `action` with the name of each kernel that the cache lacks, and then look again."""
    _told_of_misses.append(action)
    try:
        yield
    finally:
        _told_of_misses.remove(action)


class _Deferred:
    """Imports numba when first used, so that a job can plan, refuse or begin before that."""

    def __init__(self, function: Callable[..., Any], is_kernel: bool) -> None:
        update_wrapper(self, function)
        self._function, self._is_kernel = function, is_kernel
        self._dispatcher: Any = None

    def __call__(self, *args: Any) -> Any:
        return (self._dispatcher or self._made())(*args)

    @property
    def _numba_type_(self) -> Any:
        """How numba takes it, inside another kernel."""
        return self._made()._numba_type_

    def _made(self) -> Any:
        with _lock:
            from splatflow.core import compiler

            if self._dispatcher is None and self._is_kernel:
                self._dispatcher = compiler.cached(self._function, _told_of_misses)
            elif self._dispatcher is None:
                self._dispatcher = compiler.inlined(self._function)
        return self._dispatcher
