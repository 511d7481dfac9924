"""Load a compiled kernel with llvmlite alone, since importing numba takes a third of a short job.

A kernel calls only Python's C API and three small C modules of numba's. This rests on their names.
"""

import builtins
import ctypes
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm


class MachineCode(NamedTuple):
    object_file: bytes
    entry: str
    """The symbol of the function that Python calls."""
    constants: dict[str, list[Any]]
    """The Python objects that each function reads, by the symbol of its environment."""
    maths: tuple[str, ...]
    """The C functions that must be numba's own, where a process holds several C libraries."""


def load(code: MachineCode, name: str) -> Callable[..., Any]:
    """The result checks no argument's type."""
    functions, helpers = _runtime()
    for symbol in code.maths:
        llvm.add_symbol(symbol, helpers[symbol])
    # An engine of its own, since symbols from different processes may share a name.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    environments = []
    for symbol, constants in code.constants.items():
        environments.append(environment := functions.Environment({}))
        environment.consts[:] = constants
        if address := engine.get_global_value_address(symbol):
            ctypes.c_void_p.from_address(address).value = id(environment)
    entry, kept = engine.get_function_address(code.entry), (engine, environments)
    return functions.make_function(builtins, name, "", entry, environments[0], kept)  # type: ignore[no-any-return]


@cache
def numba_folder() -> Path:
    return Path(find_spec("numba").origin).parent  # type: ignore[union-attr, arg-type]


@cache
def _runtime() -> tuple[Any, dict[str, int]]:
    """Give LLVM the addresses that numba would."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    functions, helpers = _extension("_dynfunc"), _extension("_helperlib").c_helpers
    memory = _extension("core.runtime._nrt_python")
    memory.memsys_use_cpython_allocator()
    symbols = {f"numba_{name}": at for name, at in (helpers | functions.c_helpers).items()}
    symbols |= {
        name if name[0] == "_" else f"NRT_{name}": at for name, at in memory.c_helpers.items()
    }
    symbols |= {
        f"PyExc_{kind.__name__}": id(kind)
        for kind in vars(builtins).values()
        if isinstance(kind, type) and issubclass(kind, BaseException)
    }
    for name, address in {**symbols, "_Py_NoneStruct": id(None)}.items():
        llvm.add_symbol(name, address)
    return functions, helpers


def _extension(path: str) -> Any:
    """Load a C module without its package. A later import of numba gets the same state."""
    if (name := f"numba.{path}") in sys.modules:
        return sys.modules[name]
    folder = numba_folder().joinpath(*path.split(".")[:-1])
    module = module_from_spec(PathFinder.find_spec(name, [str(folder)]))  # type: ignore[arg-type]
    sys.modules.pop(name, None)  # Or that import would not make it an attribute of the package.
    return module
