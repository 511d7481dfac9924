"""Compile every kernel ahead of time."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from queue import SimpleQueue

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.kernels import signatures
from splatflow.core.resources import Resources, checked_resources
from splatflow.engine.budget import Budget
from splatflow.engine.compiling.process import COMPILER_BYTES, Compiler


def compile_kernels(*, resources: Resources | None = None) -> int:
    """Compile every kernel for this machine's processor, so that no later job has to.

    It starts a process for each of `resources.workers`, as far as its memory allows. Kernels that
    are in the cache already are left as they are. Returns how many it compiled.

    >>> splatflow.compile_kernels()  # doctest: +SKIP
    """
    if checked_resources(resources).scheduler:
        raise SplatflowError(
            "Kernels are compiled for one machine, so give no scheduler. Run `splatflow compile` "
            "on each host, or while building the workers' image."
        )
    budget, lines = Budget.local(resources), signatures.listed()
    budget.require(COMPILER_BYTES, "compiling")
    count = min(budget.slots, budget.most_bytes // COMPILER_BYTES)
    idle = SimpleQueue[Compiler]()

    def compiled(line: str) -> bool:
        compiler = idle.get()
        try:
            return compiler.compile(line)
        finally:
            idle.put(compiler)

    with ExitStack() as stack, progress.stage("Compiling", len(lines)) as advance:
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(compiler := Compiler())
            stack.callback(compiler.stop)
        total = 0
        for future in as_completed([threads.submit(compiled, line) for line in lines]):
            total += future.result()
            advance()
    return total
