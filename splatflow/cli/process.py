"""Process-wide settings, which the command makes and a library call must not."""

import atexit
import gc
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

from splatflow.core.heap import reuse_freed_memory


def prepare() -> None:
    # dask provides the parallelism; BLAS would start a thread pool a library as it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    reuse_freed_memory()
    # Imports make a million objects that live for good, and each collection would visit them all.
    gc.set_threshold(200_000, 20, 100)
    gc.callbacks.append(_spare_the_first_objects)
    # dask and numba import scipy where it is installed, at a third of a second. We do not use it.
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]
    sys.modules.setdefault("dask.widgets.widgets", None)  # type: ignore[arg-type]  # For notebooks.
    # A failure gets one message, ours.
    if not os.environ.get("SPLATFLOW_TRACEBACK"):
        logging.disable(logging.CRITICAL)
    # A file's name may hold characters that the terminal's encoding lacks.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def _spare_the_first_objects(*_: object) -> None:
    """The first collection would spend a tenth of a second on little but imported modules."""
    gc.callbacks.remove(_spare_the_first_objects)
    gc.freeze()


def leave(status: int) -> NoReturn:
    """Exit without taking every imported module apart, which costs a third of a second."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # One that is closed is None.
            stream.flush()
    os._exit(status)
