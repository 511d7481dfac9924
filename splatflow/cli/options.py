"""Flags and wording that commands share."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from splatflow.core import progress
from splatflow.core.records import Option, Output
from splatflow.core.resources import Resources
from splatflow.core.sizes import format_size, parse_size
from splatflow.core.written import Written

Value = TypeVar("Value")

_started = time.monotonic()


def add_resource_flags(parser: argparse.ArgumentParser, *, writes: bool = True) -> None:
    group = parser.add_argument_group("resources")
    group.add_argument(
        "--memory",
        type=usage_checked(parse_size),
        metavar="SIZE",
        help="most memory for the whole process, or for each worker of a cluster, such as 512MB "
        "(default: half of what is free)",
    )
    group.add_argument(
        "--workers", type=positive_integer, metavar="N", help="threads (default: one per core)"
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask cluster")
    group.add_argument(
        "--scratch",
        metavar="DIR",
        help="folder or URL for temporary files (default: beside a local output)",
    )
    if writes:
        group.add_argument("--overwrite", action="store_true", help="replace an earlier output")
    parser.set_defaults(overwrite=False)
    group.add_argument("--dry-run", action="store_true", help="print the plan, and do no work")
    group.add_argument(
        "--connect",
        action="store_true",
        help="let --dry-run ask the scheduler and remote storage, for a fuller plan",
    )
    group.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")


def add_output(parser: argparse.ArgumentParser, formats: Sequence[Output]) -> None:
    names = ", ".join(format.name for format in formats)
    parser.add_argument("output", metavar="OUTPUT", help=f"its name picks the format: {names}")


def add_options(group: Any, options: Sequence[Option]) -> None:
    """Add the flags of a record. One that is not given has the value None."""
    for option in options:
        form: dict[str, Any] = {"action": "store_true", "default": None}
        if option.parse:
            action = "append" if option.repeats else _Once if option.once else "store"
            parse = option.parse if isinstance(option.parse, type) else usage_checked(option.parse)
            form = {
                "action": action,
                "type": parse,
                "metavar": option.metavar,
                "choices": option.choices,
            }
        group.add_argument(option.spelling, dest=option.spelling, help=option.help, **form)


def options_from(arguments: argparse.Namespace, options: Sequence[Option]) -> dict[str, Any]:
    values = {option.name: getattr(arguments, option.spelling) for option in options}
    if getattr(arguments, "--straighten", None):
        values.pop("up", None)  # It went to that edit, whose result has another.
    if getattr(arguments, "--control-points", None):
        values |= {"up": None, "cameras": None}  # Likewise.
    return {name: value for name, value in values.items() if value is not None}


def resources_from(arguments: argparse.Namespace, base: Resources | None = None) -> Resources:
    """Return `base` with the flags that were given in place of its values."""
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Resources)}
    given = {name: value for name, value in flags.items() if value is not None}
    return dataclasses.replace(base or Resources(), **given)


def usage_checked(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Make a parser's own message the usage error, where argparse would hide it."""

    def checked(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def positive_integer(text: str) -> int:
    if not text.strip().replace("_", "").isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def start_clock() -> None:
    global _started
    _started = time.monotonic()


def report_written(written: Written, noun: str, source_bytes: int | None = None) -> None:
    """Print the closing line. `noun` names what `written.count` counts, in the plural."""
    sizes = format_size(written.bytes)
    if source_bytes:
        sizes += f" from {format_size(source_bytes)}"
    dropped = ", ".join(f"{count:,} by {name}" for name, count in written.dropped.items())
    progress.note(
        f"Wrote {written.path}: {written.count:,} {noun}, {sizes}, "
        f"in {time.monotonic() - _started:.1f} s" + (f"; dropped {dropped}" if dropped else "")
    )


class _Once(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, _: Any = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)
