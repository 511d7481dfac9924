"""The one way to compile a kernel.

Hand dask a plain function that calls the kernel, since a pickled kernel loses its disk cache.
Keep a kernel's callees in its own file, since the cache misses edits to any other.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from splatflow.core import progress
from splatflow.core.heap import release_freed_memory

Function = TypeVar("Function", bound=Callable[..., Any])

_waiting: list[Callable[[], None]] = []


def kernel(function: Function) -> Function:
    """Compile on first use: serial, without the GIL, and with IEEE arithmetic.

    No fast-math flag is set, so results do not depend on the processor or on where a vectorized
    loop leaves its remainder.
    """
    return _compiled(function)


def inline(function: Function) -> Function:
    """Mark a small helper that kernels call, so that their loops can still vectorize."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **options)(function))


@contextmanager
def on_first_compiling(action: Callable[[], None]) -> Iterator[None]:
    """Do this if a kernel turns out not to be in the cache."""
    _waiting.append(action)
    try:
        yield
    finally:
        _waiting.clear()


def _compiled(function: Function) -> Function:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No cache folder is writable.
        return cast(Function, numba.njit(**options)(function))


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if _is_ours(started):
            progress.note_once("Compiling kernels for this machine; later runs skip this.")
            if _waiting:
                _waiting.pop()()

    def on_end(self, ended: Any) -> None:
        # The compiler's garbage is tens of MB per kernel, which no plan has counted.
        if _is_ours(ended) and ended.data["dispatcher"].targetoptions.get("nogil"):
            gc.collect()
            release_freed_memory()


def _is_ours(heard: Any) -> bool:
    # The user's functions are heard too, and a generated one may have no module.
    return str(heard.data["dispatcher"].py_func.__module__).startswith("splatflow.")


event.register("numba:compile", _CompileNotice())
