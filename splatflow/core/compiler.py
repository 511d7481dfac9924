"""numba, as kernels use it. `jit` imports this when the first of them is called."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from splatflow.core import lowering, progress  # noqa: F401
from splatflow.core.heap import owns_process, release_freed_memory

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def cached(function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]) -> Any:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # No cache folder is writable.
        dispatcher._cache = _QuickCache(function, on_miss)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without the tenth of a second in which numba imports all that it can compile.

    Machine code needs only numba's runtime. The compiler's lock is held here.
    """

    def __init__(self, function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]):
        super().__init__(function)
        self._kernel, self._on_miss = function.__name__, on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh = partial(rtsys.initialize, context)
        try:
            if found := super().load_overload(signature, context):
                return found
            for action in self._on_miss:
                action(self._kernel)
            return super().load_overload(signature, context)
        finally:
            del context.refresh


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if _is_ours(started):
            progress.note_once("Compiling kernels for this machine; later runs skip this.")

    def on_end(self, ended: Any) -> None:
        # The compiler's garbage is tens of MB per kernel, which no plan has counted.
        if _is_ours(ended) and ended.data["dispatcher"].targetoptions.get("nogil"):
            gc.collect(1 if owns_process() else 2)  # A command collects so seldom that it is young.
            release_freed_memory()


def _is_ours(heard: Any) -> bool:
    # The user's functions are heard too, and a generated one may have no module.
    return str(heard.data["dispatcher"].py_func.__module__).startswith("splatflow.")


event.register("numba:compile", _CompileNotice())
