"""Compile kernels with numba. `jit` imports this when the first of them is called."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numba
from numba.core import event

from splatflow.core import lowering, progress  # noqa: F401
from splatflow.core.heap import owns_process, release_freed_memory

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def cached(function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]) -> Any:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # No cache folder is writable.
        try:
            import_module("splatflow.core.kernel_cache").attach(dispatcher, on_miss)
        except (ImportError, AttributeError, TypeError):  # numba's private names have changed.
            return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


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
