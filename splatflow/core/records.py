"""The records that declare a step or a format once.

Flags, pipeline keys, dispatch and suggestions are derived from tables of them. A record names its
function and does not import it, so that `--help` and a conversion load only what they use.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Literal, TypeVar

from splatflow.core.arguments import choice, switch
from splatflow.core.errors import SplatflowError

Kind = Literal["cloud", "terrain"]
Function = TypeVar("Function", bound=Callable[..., Any])


def load(function: str) -> Callable[..., Any]:
    """Import "module:name", where a leading dot stands for this package.

    A function that is public for xarray comes back in its plain form, which takes a `Cloud`.
    """
    module, _, name = function.partition(":")
    found: Callable[..., Any] = inspect.unwrap(getattr(import_module(module, "splatflow"), name))
    return found


@dataclass(frozen=True, eq=False)
class Option:
    """A flag, and the keyword argument that it gives."""

    name: str
    help: str
    parse: Callable[[str], Any] | None = None
    """Reads the flag's value. None makes it a switch."""
    metavar: str | None = None
    _: KW_ONLY
    choices: Sequence[Any] | None = None
    flag: str = ""
    """By default the name, with dashes."""
    type: Any = None
    """What Python and pipeline files give, if not what `parse` returns."""
    expand: Callable[[Any], dict[str, Any]] | None = None
    """Turns the value into a step's arguments, if it is not simply the one of this name."""
    repeats: bool = False
    """Whether the flag may be given many times, each for a step of its own."""
    once: bool = False
    """Whether to refuse a second, which would look as if it followed the first."""
    modifies: Sequence[str] = ()
    """The flags of which it needs one. Without any, it asks for its step by itself."""

    @property
    def spelling(self) -> str:
        return self.flag or f"--{self.name.replace('_', '-')}"

    @property
    def parameter(self) -> inspect.Parameter:
        given = self.type or self.parse or bool
        default, hint = (None, given | None) if self.parse else (False, given)  # type: ignore[operator]
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.name, kind, default=default, annotation=hint)


def numbers(name: str, form: str, help: str, kind: type = float, **more: Any) -> Option:
    """Return an option that takes the numbers of `form`, with commas between."""

    def parse(text: str) -> Any:
        count, noun = form.count(",") + 1, "whole number" if kind is int else "number"
        with suppress(ValueError):
            if len(values := tuple(map(kind, text.split(",")))) == count:
                return values if count > 1 else values[0]
        wanted = f"{count} {noun}s with commas between, {form}" if count > 1 else f"one {noun}"
        raise SplatflowError(f"{text!r:.80} is not {wanted}")

    return Option(name, help, parse, form, **more)


@dataclass(frozen=True)
class Conventions:
    """What a format of splats means by its coordinates, and what it can say of their place."""

    axes: Literal["as given", "level", "world", "-y up", "named", "y up", "z up"] = "as given"
    """"level" is any axes, but upright if they are the Earth's. "world" is that too, but a map's
    if there is one. "named" must say which is up."""
    holds_origin: bool = True
    """Whether an origin with no CRS can be recorded."""
    position_bits: int | None = None
    """The significant bits of a coordinate, if other programs take positions as they are."""
    limits_opacity: bool = False
    """Whether no form of it can hold an opacity above 1."""
    unnamed_with: tuple[str, object] | None = None
    """An option and its value, with which a "named" format cannot say which axis is up."""


@dataclass(frozen=True)
class Output:
    """A format that can be written. `function(value, destination, **options)` returns a `Job`."""

    name: str
    """A file's whole name, or its ending if this begins with a dot."""
    function: str
    options: Sequence[Option] = ()
    readers: Sequence[str] = ("open_cloud",)
    """The steps that can open it again."""
    conventions: Conventions = Conventions()
    counts: str = "splats"
    """What the `count` of its result counts."""

    def fits(self, file: str) -> bool:
        name = file.lower()
        return name == self.name or (self.name[0] == "." and name.endswith(self.name))


@dataclass(frozen=True)
class Input:
    """A format that can be read. `function(file, **options)` returns a `Cloud`, or its `Job`."""

    title: str
    function: str
    names: tuple[str, ...]
    """Its usual endings, and the whole name of the file that stands for a folder of it."""
    recognises: Callable[[str, bytes], bool] | None = None
    """Judges a file by its name in lower case and its first bytes. By default `names` decide."""
    options: Sequence[Option] = ()


@dataclass(frozen=True)
class Step:
    """A function that pipeline files can call, with the flags that ask for it, if any.

    Its signature gives its keys, their types and their defaults. It returns a lazy value, or a
    `Job` if it has work to do.
    """

    name: str
    function: str
    flags: Sequence[Option] = ()
    _: KW_ONLY
    takes: Kind | None = "cloud"
    """What its first arguments are, if they are other steps' results."""
    arity: int | None = 1
    """How many of those it takes. With None they are one list."""
    gives: Kind | None = "cloud"
    """None if it is run for its files or its figures."""
    text: str = ""
    """The function that puts its figures in words."""
    keeps_positions: bool = False
    """Whether it moves and drops no splat, so that a sort can be shared through it."""
    formats: Sequence[Input | Output] = ()
    """Those among which it chooses, whose options it takes too."""
    reads_as: str = ""
    """The name by which formats list it among their readers, if not its own."""
    writes: Sequence[str] = ()
    """The files that it puts in its destination, if that is a folder. The first appears last."""
    writes_many: bool = False
    """Whether its destination is a pattern, for outputs that commit one by one."""
    plans_slowly: bool = False
    """Whether planning is a real part of its work, which only a dry run should do ahead."""

    # The rest name those of its options that planning must understand.
    destination: str = "destination"
    also_writes: str = ""
    """Has an output that it may write beside the first, or in its place."""
    reads: str = ""
    """Has the paths that it opens."""
    also_reads: str = ""
    """Each of these, with spaces between, has a file on which its result depends too."""
    resizes: str = ""
    """Makes what it opens another size than was written."""
    needs_size: str = ""
    """Cannot be checked against an input of unknown size."""
    contacts: str = ""
    """Lets it reach other hosts."""
    gate: str = ""
    """Sets a figure to reach. A result that falls short has a `failure`, which ends the run."""


def takes_resources(function: Callable[..., Any]) -> bool:
    return "resources" in inspect.signature(function).parameters


def options_of(formats: Sequence[Input | Output]) -> list[Option]:
    return list({option.name: option for format in formats for option in format.options}.values())


def given(options: Mapping[str, Any], known: Sequence[Option]) -> dict[str, Any]:
    """Return the options that are not at their defaults, or refuse an unknown name or choice."""
    by_name = {option.name: option for option in known}
    for name, value in options.items():
        option = by_name[choice("option", name, by_name)]
        if value is not None and not (option.parse or option.type):
            switch(name, value)
    found = {n: v for n, v in options.items() if v is not None and (by_name[n].parse or v)}
    for option in known:
        if option.choices and option.name in found:
            choice(option.name, found[option.name], option.choices)
    return found


def output_for(
    formats: Sequence[Output], file: str, shown: object, options: Mapping[str, Any]
) -> tuple[Output, dict[str, Any]]:
    """Return the format that a file's name picks and its options, or refuse either."""
    fitting = [format for format in formats if format.fits(file)]
    if not fitting:
        names = ", ".join(format.name for format in formats)
        if len(formats) == 1:
            raise SplatflowError(f"The name {shown} must end in {names}.")
        raise SplatflowError(f"The name {shown} does not tell a format. End it in one of: {names}.")
    chosen = max(fitting, key=lambda format: len(format.name))
    options = given(options, options_of(formats))
    for name in options:
        takers = [f for f in formats if any(option.name == name for option in f.options)]
        if chosen not in takers:
            names = ", ".join(format.name for format in takers)
            raise SplatflowError(f"The option {name} does not apply to {shown}, only to {names}.")
    return chosen, options


def signature_with(
    function: Callable[..., Any], formats: Sequence[Input | Output]
) -> inspect.Signature:
    """Return a function's signature, with the formats' options in place of `**options`."""
    signature = inspect.signature(function)
    own = {p.name: p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD}
    added = [option.parameter for option in options_of(formats) if option.name not in own]
    return signature.replace(parameters=[*own.values(), *added])


def taking_options_of(formats: Sequence[Input | Output]) -> Callable[[Function], Function]:
    """Show the formats' options in a public function's signature, and at {options} in its text."""

    def declare(function: Function) -> Function:
        function.__signature__ = signature_with(function, formats)  # type: ignore[attr-defined]
        entries = (f"{at.name}: {at.help[0].upper()}{at.help[1:]}." for at in options_of(formats))
        wrap = textwrap.TextWrapper(92, subsequent_indent="    ", break_on_hyphens=False).wrap
        lines = (line for entry in entries for line in wrap(entry))
        function.__doc__ = (function.__doc__ or "").replace("{options}", "\n        ".join(lines))
        return function

    return declare
