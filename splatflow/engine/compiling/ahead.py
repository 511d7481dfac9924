"""While a command compiles the kernel that it needs now, other processes compile its later ones.

Planning imports the code of every step, so a job is likely to need the kernels of the modules that
are imported. The largest go first, so that the processes end together. A wrong guess costs only
the time of a core that had little to do.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from splatflow.core import heap, jit
from splatflow.core.errors import SplatflowError
from splatflow.core.kernels import signatures
from splatflow.core.sizes import ceil_div
from splatflow.engine.budget import PROCESS_BYTES
from splatflow.engine.compiling.process import COMPILER_BYTES, Compiler
from splatflow.engine.plan import Plan, PlanContext

# Starting a process takes as long as a few small kernels do.
_KERNELS_PER_PROCESS = 4


@contextmanager
def compiling_ahead(plan: Plan[Any], context: PlanContext) -> Iterator[None]:
    """Use the cores and memory that a plan leaves. What has begun goes on into the next plan.

    Only a command does so: a program that embeds Python may have no interpreter to start.
    """
    budget = context.budget
    if not heap.owns_process() or budget.overhead != PROCESS_BYTES:
        yield
        return
    peak = max((stage.peak_bytes(context) for stage in plan.stages()), default=0)
    with _crew.limited_to(min(budget.slots - 1, (budget.most_bytes - peak) // COMPILER_BYTES)):
        yield


class _Crew:
    """The other processes. If one fails, its kernel is compiled here when it is needed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._limits: list[int] = []
        self._compilers: list[Compiler] = []
        self._seen: set[str] = set()
        self._waiting: list[str] = []
        """Lines of `signatures.txt`, with the largest kernel last."""
        self._elsewhere: set[str] = set()

    @contextmanager
    def limited_to(self, count: int) -> Iterator[None]:
        self.keep(count)
        self._limits.append(count)
        try:
            yield
        finally:
            self._limits.remove(count)

    def keep(self, count: int) -> None:
        with self._changed:
            while len(self._compilers) > max(count, 0):
                self._compilers.pop().stop()

    def share(self, line: str) -> None:
        """Return once no other process has, or will take, a kernel that this one needs."""
        with self._changed:
            self._seen.add(line)
            if line in self._waiting:
                self._waiting.remove(line)
            if (limit := min(self._limits, default=0)) > 0:
                self._hire(limit)
        while other := self._to_do_while_awaiting(line):
            from splatflow.core.kernels.compiler import ensure_cached

            with suppress(Exception):  # It fails again if the job needs it.
                ensure_cached(other)

    def _to_do_while_awaiting(self, line: str) -> str | None:
        with self._changed:
            self._changed.wait_for(lambda: line not in self._elsewhere or self._waiting)
            return self._waiting.pop() if line in self._elsewhere else None

    def _hire(self, limit: int) -> None:
        from splatflow.core.kernels.kernel_cache import Entry

        for line, kernel in _imported_kernels():
            if line not in self._seen and not Entry(kernel.function, line).read():
                self._waiting.append(line)
            self._seen.add(line)
        self._waiting.sort(key=lambda line: _size(signatures.kernel_of(line)))
        while len(self._compilers) < min(limit, ceil_div(len(self._waiting), _KERNELS_PER_PROCESS)):
            self._compilers.append(compiler := Compiler())
            threading.Thread(target=self._feed, args=[compiler], daemon=True).start()

    def _feed(self, compiler: Compiler) -> None:
        with suppress(SplatflowError, OSError):
            while line := self._taken_by(compiler):
                try:
                    compiler.compile(line)
                finally:
                    with self._changed:
                        self._elsewhere.remove(line)
                        self._changed.notify_all()
        compiler.stop()  # One that has failed stays on the list, and so is not replaced.

    def _taken_by(self, compiler: Compiler) -> str | None:
        with self._changed:
            if compiler in self._compilers and self._waiting:
                self._elsewhere.add(line := self._waiting.pop())
                return line
            self._compilers = [other for other in self._compilers if other is not compiler]
            return None


def _imported_kernels() -> Iterator[tuple[str, jit.Deferred]]:
    lines = signatures.listed()
    for kernel in list(jit.kernels):
        start = f"{signatures.name_of(kernel)}("
        yield from ((line, kernel) for line in lines if line.startswith(start))


def _size(kernel: jit.Deferred) -> int:
    """Return the bytecode of a kernel and its helpers, which the time to compile it follows."""
    code, scope = kernel.function.__code__, kernel.function.__globals__
    called = (scope.get(name) for name in code.co_names if name != code.co_name)
    return len(code.co_code) + sum(_size(at) for at in called if isinstance(at, jit.Deferred))


_crew = _Crew()
jit.on_cache_miss.append(_crew.share)
atexit.register(_crew.keep, 0)
if hasattr(os, "register_at_fork"):  # A fork has none of the threads that it would wait for.
    os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]
