"""The decorators that make a function a numba kernel.

Hand dask a plain function that calls the kernel, since a pickled kernel loses its disk cache.
Keep a kernel's callees in its own file, since the cache misses edits to any other.
A new kernel, or new types of arguments, needs its line in `signatures.txt`.
"""

import threading
from collections.abc import Callable, Hashable
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, TypeVar, cast

from splatflow.core.kernels import signatures

if TYPE_CHECKING:
    from splatflow.core.kernels.machine_code import MachineCode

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
    """Loads machine code when first called, and imports numba only if that must be compiled."""

    def __init__(self, function: Callable[..., Any], is_kernel: bool) -> None:
        update_wrapper(self, function)
        self.function, self._is_kernel = function, is_kernel
        self._dispatcher: Any = None
        self._loaded: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        kinds = signatures.kinds_of(args)
        return (self._loaded.get(kinds) or self._load(kinds, args))(*args)

    @property
    def _numba_type_(self) -> Any:
        """How numba takes it, inside another kernel."""
        if self._dispatcher is None:  # numba's lock is held here.
            from splatflow.core.kernels import compiler

            self._dispatcher = compiler.inner(self.function, is_inlined=not self._is_kernel)
        return self._dispatcher._numba_type_

    def _load(self, kinds: Hashable, args: tuple[Any, ...]) -> Callable[..., Any]:
        with _lock:
            if kinds not in self._loaded:
                from splatflow.core.kernels import machine_code

                line = signatures.line_of(self.function, args)
                signatures.log(line)
                self._loaded[kinds] = machine_code.load(self._code(line), self.function.__name__)
        return self._loaded[kinds]

    def _code(self, line: str) -> "MachineCode":
        from splatflow.core.kernels.kernel_cache import Entry

        entry = Entry(self.function, line)
        if not (code := entry.read()) and on_cache_miss and entry.writable_folder():
            for action in on_cache_miss:
                action(line)
            code = entry.read()
        if not code:
            from splatflow.core.kernels import compiler

            entry.write(code := compiler.compiled(self.function, line))
        return code
