"""A process that compiles the kernels that it is sent, and leaves them in the cache."""

import gc
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

from splatflow.core import heap
from splatflow.core.errors import SplatflowError
from splatflow.core.kernels import signatures
from splatflow.core.sizes import MB

COMPILER_BYTES = 320 * MB
# numba keeps all that it has compiled, so a process that has grown to this is replaced.
_GROWN_BYTES = 240 * MB
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it._serve()"


class Compiler:
    """It starts when first asked. One thread asks, and any may stop it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._is_stopped = threading.Lock(), False

    def compile(self, line: str) -> bool:
        """Put a line of `signatures.txt` in the cache, and return whether it had to be compiled."""
        process = self._started()
        assert process.stdin
        assert process.stdout
        try:
            print(line, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            answer = {"error": "its process was killed, perhaps for want of memory."}
        if "error" in answer:
            raise SplatflowError(f"Cannot compile {signatures.name_in(line)}: {answer['error']}")
        if answer["bytes"] > _GROWN_BYTES:
            self._end()
        return bool(answer["compiled"])

    def stop(self) -> None:
        self._is_stopped = True
        self._end()

    def _started(self) -> "subprocess.Popen[str]":
        with self._lock:
            if self._is_stopped:
                raise SplatflowError("Compiling was stopped.")
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", signatures.LOG_VARIABLE: ""},
            )
            return self._process

    def _end(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def _serve() -> None:
    heap.reuse_freed_memory()
    gc.disable()  # Garbage is collected after each kernel.
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would import it.
    from splatflow.core.kernels import compiler

    compiler.load_tables()
    gc.freeze()
    for line in sys.stdin:
        try:
            answer = {"compiled": compiler.ensure_cached(line.strip())}
            print(json.dumps(answer | {"bytes": psutil.Process().memory_info().rss}), flush=True)
        except Exception as error:
            print(json.dumps({"error": str(error)}), flush=True)
