"""The errors and the warning that users see."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
RESUME = "Finished work is kept: run the same command again to carry on."
_PACKAGE = str(Path(__file__).parent.parent)
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class SplatflowError(ValueError):
    """Bad input or a failed run. The message names the cause and the way out."""

    def __str__(self) -> str:
        # A message quotes names from files and command lines, which may hold anything.
        return "\n".join(map(printable, super().__str__().split("\n")))


class ResumableError(SplatflowError):
    """The cause lies outside the job, as with a lost cluster. Scratch is kept, so it can go on."""


class BudgetError(SplatflowError):
    """The work needs more memory than it was given."""


class SplatflowWarning(UserWarning):
    """Something was dropped, clamped or looks wrong, and the work went on."""


def warn(message: str) -> None:
    """Warn the user. Call it from the client: a warning in a task stays on its worker."""
    import inspect

    if (collected := _collected.get()) is not None:
        collected.append(message)
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, SplatflowWarning, stacklevel=level)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Put this thread's warnings in a list. `warnings.catch_warnings` would take every thread's."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SplatflowError(
            f"{purpose} needs the package {module.partition('.')[0]}. "
            f'Run: pip install "splatflow[{extra}]"'
        ) from error


def printable(text: str) -> str:
    """Escape what would drive a terminal or break an encoder, and cut what would flood a page."""
    text = text if text.isprintable() else UNPRINTABLE.sub(lambda m: ascii(m[0])[1:-1], text)
    return text if len(text) <= 1000 else f"{text[:500]}…{text[-499:]}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else all of them."""
    names = {each.lower(): each for each in known}
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names.values())}."
