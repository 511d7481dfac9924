"""Compile kernels with numba. `jit` imports this when the cache lacks one."""

import gc
from collections.abc import Callable
from typing import Any

import numba
from numba.core import intrinsics
from numba.core.registry import cpu_target

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.heap import owns_process, release_freed_memory
from splatflow.core.kernels import lowering, signatures  # noqa: F401
from splatflow.core.kernels.kernel_cache import Entry
from splatflow.core.kernels.lean_compiler import LeanCompiler
from splatflow.core.kernels.machine_code import MachineCode

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": LeanCompiler}


def dispatcher_of(function: Callable[..., Any]) -> Any:
    return numba.njit(nogil=True, **_OPTIONS)(function)


def compiled(function: Callable[..., Any], line: str) -> MachineCode:
    progress.note_once("Compiling kernels for this machine; later runs skip this.")
    code = _machine_code(function, line)
    # The compiler's garbage is tens of MB per kernel, which no plan has counted.
    gc.collect(1 if owns_process() else 2)  # A command collects so seldom that it is young.
    release_freed_memory()
    return code


def _machine_code(function: Callable[..., Any], line: str) -> MachineCode:
    dispatcher = dispatcher_of(function)
    dispatcher.compile(signatures.types_in(line))
    (result,) = dispatcher.overloads.values()
    # Such code holds addresses in this process, as of a large global array.
    assert not result.library.has_dynamic_globals, f"{line} cannot be cached."
    environments = [result.environment, *result._find_referenced_environments()]
    return MachineCode(
        result.library._get_compiled_object(),
        result.fndesc.llvm_cpython_wrapper_name,
        {environment.env_name: list(environment.consts) for environment in environments},
        tuple(intrinsics.INTR_MATH),
    )


def inner(function: Callable[..., Any], is_inlined: bool) -> Any:
    """Return what kernels call."""
    return numba.njit(forceinline=is_inlined, no_cpython_wrapper=True, **_OPTIONS)(function)


def load_tables() -> None:
    """Import all that numba can compile, as its first compiling would."""
    cpu_target.target_context.refresh()


def ensure_cached(line: str) -> bool:
    """Put a line of `signatures.txt` in the cache, and return whether it had to be compiled."""
    entry = Entry(function := signatures.kernel_of(line).function, line)
    if entry.read():
        return False
    if entry.writable_folder():
        entry.write(compiled(function, line))
    if not entry.read():
        folders = " or ".join(map(str, entry.folders()))
        raise SplatflowError(
            f"nothing can be written in {folders}. Set NUMBA_CACHE_DIR to a folder with room."
        )
    return True
