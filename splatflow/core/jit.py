"""The decorators that make a function a numba kernel.

Hand dask a plain function that calls the kernel, since a pickled kernel loses its disk cache.
Keep a kernel's callees in its own file, since the cache misses edits to any other.
A new kernel, or new types of arguments, needs its line in `signatures.txt`.
"""

import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
kernels: list["Deferred"] = []
"""Those of the modules imported so far."""
on_cache_miss: list[Callable[[str], None]] = []
"""Each gets the signature's line of a kernel that the cache lacks, which is then asked again."""


def kernel(function: Function) -> Function:
    """Compile on first use: serial, without the GIL, and with IEEE arithmetic.

    No fast-math flag is set, so results do not depend on the processor or on where a vectorized
    loop leaves its remainder.
    """
    kernels.append(deferred := Deferred(function, is_kernel=True))
    return cast(Function, deferred)


def inline(function: Function) -> Function:
    """Mark a small helper that kernels call, so that their loops can still vectorize."""
    return cast(Function, Deferred(function, is_kernel=False))


class Deferred:
    """Imports numba when first used, so that a job can plan, refuse or begin before that."""

    def __init__(self, function: Callable[..., Any], is_kernel: bool) -> None:
        update_wrapper(self, function)
        self._function, self._is_kernel = function, is_kernel
        self._dispatcher: Any = None

    def __call__(self, *args: Any) -> Any:
        return (self._dispatcher or self.dispatcher())(*args)

    @property
    def _numba_type_(self) -> Any:
        """How numba takes it, inside another kernel."""
        return self.dispatcher()._numba_type_

    def dispatcher(self) -> Any:
        with _lock:
            if self._dispatcher is None:
                from splatflow.core import compiler

                if self._is_kernel:
                    self._dispatcher = compiler.cached(self._function, on_cache_miss)
                else:
                    self._dispatcher = compiler.inlined(self._function)
        return self._dispatcher
