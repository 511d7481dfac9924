"""Programs keep working: the public names, signatures, commands and flags are pinned.

`public.txt` lists them, a line each. A line may be added, and never removed or changed.
`python -m tests.test_public` prints today's lines.
"""

import dataclasses
import inspect
from pathlib import Path

import splatflow
from splatflow.cli.main import build_parser

PINNED = Path(__file__).with_name("public.txt")


def python_surface():
    for name in splatflow.__all__:
        public = getattr(splatflow, name)
        yield name
        if isinstance(public, type) and issubclass(public, Exception):
            yield f"{name} is a {public.__base__.__name__}"
            continue
        for index, parameter in enumerate(inspect.signature(public).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {index}"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name} {place}: {parameter.name}{default}"
        if isinstance(public, type):
            fields = {field.name for field in dataclasses.fields(public)}
            yield from (
                f"{name}.{member}"
                for member in sorted(fields | set(vars(public)))
                if member[0] != "_"
            )


def command_surface():
    (commands,) = build_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        usage = [f"{action.metavar}{action.nargs or ''}" for action in positionals]
        yield " ".join(["splatflow", name, *usage]).replace("?", "")
        yield from (f"splatflow {name} without {word[:-1]}" for word in usage if word[-1] == "?")
        for action in parser._actions:
            for flag in action.option_strings:
                takes = "" if action.nargs == 0 else " VALUE"
                yield f"splatflow {name} {flag}{takes}{' required' * action.required}"
                yield from (f"splatflow {name} {flag} {choice}" for choice in action.choices or ())


def surface():
    return [*python_surface(), *command_surface()]


def test_nothing_public_is_removed_or_changed():
    assert not set(PINNED.read_text().splitlines()) - set(surface())


def test_everything_public_is_pinned():
    assert not set(surface()) - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    print("\n".join(surface()))
