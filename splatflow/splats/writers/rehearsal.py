"""Compile a compressed PLY's kernels in two processes, since numba compiles one at a time."""

import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from splatflow.core.jit import on_first_compiling
from splatflow.core.sizes import MB
from splatflow.engine.budget import PROCESS_BYTES, Budget
from splatflow.engine.plan import Plan, Result
from splatflow.formats.ply import compressed_encode
from splatflow.formats.strided import counting
from splatflow.splats.sort.morton import morton_keys
from splatflow.splats.sort.radix import stable_argsort
from splatflow.splats.sort.tight import tighten

_ROWS = 512
_HELPER_BYTES = 250 * MB


def rehearsed(plan: Plan[Result], budget: Budget) -> Plan[Result]:
    """Only a command does so: a program that embeds Python may have no interpreter to start."""

    def run(*arguments: Any) -> Result:
        with ExitStack() as helpers, on_first_compiling(lambda: _start_helper(helpers)):
            _first_half()
        return plan.run(*arguments)

    has_room = budget.slots > 1 and budget.most_bytes >= _HELPER_BYTES
    return replace(plan, run=run) if has_room and budget.overhead == PROCESS_BYTES else plan


def _start_helper(helpers: ExitStack) -> None:
    """It leaves its kernels in the cache. If it fails, they are compiled when they are needed."""
    program = f"import os, {__name__} as it; it._second_half(); os._exit(0)"
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with suppress(OSError):
        helpers.enter_context(subprocess.Popen([sys.executable, "-Pc", program], **silent))  # type: ignore[call-overload]


def _first_half() -> None:
    records, rows = _records(), counting(_ROWS)
    stable_argsort(morton_keys(records.view(np.float32)[:, :3], rows, np.ones(7)))
    compressed_encode.encode(records, [rows], _ROWS, 0)


def _second_half() -> None:
    values, rows = np.zeros((_ROWS, 4), np.float32), counting(_ROWS)
    tighten(values[:, :3], rows, _ROWS, _ROWS)
    block = dict.fromkeys(("position", "log_scale", "sh_dc"), values[:, :3])
    block |= {"rotation": values, "opacity_logit": values[:, 0]}
    compressed_encode.prepack(block, rows, _records(), rows)


def _records() -> Any:
    return np.zeros((_ROWS, compressed_encode.record_words(0)), np.uint32)
