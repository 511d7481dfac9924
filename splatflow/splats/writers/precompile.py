"""Compile a compressed PLY's last kernels in a second process, since numba does one at a time."""

import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from splatflow.core.jit import on_cache_miss
from splatflow.core.sizes import MB
from splatflow.engine.budget import PROCESS_BYTES
from splatflow.engine.plan import Plan, PlanContext, Result
from splatflow.formats.ply import compressed_encode
from splatflow.formats.strided import counting
from splatflow.splats.sort.tight import tighten

_ROWS = 512
_HELPER_BYTES = 250 * MB
_PRECOMPILED = ("_regroup", "_encode")
_PROGRAM = (
    "from splatflow.cli import process; process.prepare(); "
    f"import {__name__} as it; it._precompile(); process.leave(0)"
)


def with_precompiling(plan: Plan[Result], context: PlanContext) -> Plan[Result]:
    """Only a command does so: a program that embeds Python may have no interpreter to start."""

    def run(*arguments: Any) -> Result:
        with ExitStack() as stack, on_cache_miss(_Helper(stack).share_compiling):
            return plan.run(*arguments)

    budget = context.budget
    spare = budget.most_bytes - max(stage.peak_bytes(context) for stage in plan.stages())
    has_room = budget.slots > 1 and spare >= _HELPER_BYTES
    return replace(plan, run=run) if has_room and budget.overhead == PROCESS_BYTES else plan


class _Helper:
    """It leaves its kernels in the cache. If it fails, they are compiled when they are needed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._process: subprocess.Popen[bytes] | None = None

    def share_compiling(self, kernel: str) -> None:
        if self._process and kernel in _PRECOMPILED:
            self._process.wait()
        elif not self._process and kernel not in _PRECOMPILED:
            silent: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with suppress(OSError):
                self._process = subprocess.Popen([sys.executable, "-Pc", _PROGRAM], **silent)
                self._stack.enter_context(self._process)
                self._stack.callback(self._process.kill)


def _precompile() -> None:
    records, rows = np.zeros((_ROWS, compressed_encode.record_words(0)), np.uint32), counting(_ROWS)
    tighten(records.view(np.float32)[:, :3], rows, _ROWS, _ROWS)
    compressed_encode.encode(records, [rows], _ROWS, 0)
