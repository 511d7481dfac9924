"""Compile kernels with numba. `jit` imports this when the first of them is called."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba.core import event
from numba.core.registry import cpu_target

from splatflow.core import lowering, progress, signatures  # noqa: F401
from splatflow.core.errors import SplatflowError
from splatflow.core.heap import owns_process, release_freed_memory
from splatflow.core.kernel_cache import KernelCache
from splatflow.core.lean_compiler import LeanCompiler

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": LeanCompiler}


def cached(function: Callable[..., Any], on_miss: Sequence[Callable[[str], None]]) -> Any:
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function, on_miss)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def load_tables() -> None:
    """Import all that numba can compile, as its first compiling would."""
    cpu_target.target_context.refresh()


def is_cached(kernel: Any, line: str) -> bool:
    return kernel.dispatcher()._cache.read(line) is not None


def ensure_cached(line: str) -> bool:
    """Put a line of `signatures.txt` in the cache, and return whether it had to be compiled."""
    if is_cached(kernel := signatures.kernel_of(line), line):
        return False
    dispatcher = kernel.dispatcher()
    if dispatcher._cache.writable_folder():
        dispatcher.compile(signatures.types_in(line))
    if not is_cached(kernel, line):
        folders = " or ".join(map(str, dispatcher._cache.folders))
        raise SplatflowError(
            f"nothing can be written in {folders}. Set NUMBA_CACHE_DIR to a folder with room."
        )
    return True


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
