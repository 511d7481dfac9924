"""Progress by stage on stderr: a bar on a terminal, plain lines in a log, nothing from Python."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

SECONDS_BETWEEN_LOG_LINES = 10.0
# A pipe whose reader has gone, a terminal that was closed, or a full log must not stop the work.
_UNHEARD = OSError, ValueError


@dataclass
class _Display:
    enabled: bool = False
    notes: set[str] = field(default_factory=set)


# Not a context variable: notes also come from dask's threads.
_display = _Display()
_is_hushed = ContextVar("is_hushed", default=False)


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Show progress and notes inside this block."""
    before, _display.enabled = _display.enabled, enabled
    _display.notes.clear()
    try:
        yield
    finally:
        _display.enabled = before


@contextmanager
def hushed() -> Iterator[None]:
    """Show nothing of what this thread does, while others go on."""
    token = _is_hushed.set(True)
    try:
        yield
    finally:
        _is_hushed.reset(token)


def _is_shown() -> bool:
    return _display.enabled and not _is_hushed.get()


def say(message: str) -> None:
    """Print a line on stderr without tearing a bar."""
    with suppress(*_UNHEARD):
        if _on_terminal():
            from tqdm import tqdm

            tqdm.write(message, file=sys.stderr)
        elif sys.stderr:
            print(message, file=sys.stderr, flush=True)


def result(text: str) -> None:
    """Print on stdout what is also written to a file."""
    with suppress(*_UNHEARD):
        print(text, flush=True)


def note(message: str) -> None:
    """Print a line if progress is shown."""
    if _is_shown():
        say(message)


def show(text: str) -> None:
    """Print a result on stdout, if progress is shown."""
    if _is_shown():
        result(text)


def note_once(message: str) -> None:
    if _is_shown() and message not in _display.notes:
        _display.notes.add(message)
        note(message)


def _on_terminal() -> bool:
    return bool(sys.stderr) and not sys.stderr.closed and sys.stderr.isatty()


@contextmanager
def stage(name: str, total: int, done: int = 0) -> Iterator[Callable[[], object]]:
    """Yield a function to call as each of a stage's `total` tasks ends."""
    if not _is_shown() or not total:
        yield lambda: None
    elif _on_terminal():
        from tqdm import tqdm

        layout = (
            "{desc:<12} {percentage:3.0f}% |{bar:30}| {n_fmt}/{total_fmt} {elapsed}<{remaining}"
        )
        # tqdm draws nothing on a terminal that reports no size, as a container's may.
        columns, rows = shutil.get_terminal_size()
        with tqdm(
            desc=name, total=total, initial=done, bar_format=layout, ncols=columns, nrows=rows
        ) as bar:
            yield bar.update
    else:
        started = said = time.monotonic()
        kept = f", {done:,} done by an earlier run" if done else ""
        say(f"{name}: {total:,} task{'s' if total != 1 else ''}{kept}")

        def advance() -> None:
            nonlocal done, said
            done += 1
            if time.monotonic() - said >= SECONDS_BETWEEN_LOG_LINES:
                said = time.monotonic()
                say(f"{name}: {done:,} of {total:,} ({done / total:.0%})")

        yield advance
        say(f"{name}: done in {time.monotonic() - started:.1f} s")
