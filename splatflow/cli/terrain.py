"""`splatflow terrain`: generate or read a terrain and write it, or a window of it."""

import argparse
from dataclasses import replace

from splatflow.cli import options
from splatflow.cli.execution import run_steps
from splatflow.core.records import Option, Step, options_of
from splatflow.core.sizes import parse_sides
from splatflow.terrain.catalog import GENERATE, OPEN, OUTPUTS, PLACE, READING, RECIPE, WRITE


def _size(text: str) -> tuple[int, int]:
    return sides if isinstance(sides := parse_sides(text), tuple) else (sides, sides)


SOURCE = [
    Option(
        "from", "read this store, elevation model or heightmap, and generate nothing", str, "FILE"
    ),
    Option("size", "in samples, such as 4097x4097; with --from, resamples to this", _size, "WxH"),
]
LEVELS = [
    Option("min", "lowest height (default: -7500)", float, "H"),
    Option("max", "highest height (default: 1000)", float, "H"),
    Option("step", "distance between height levels (default: 1)", float, "H"),
]
REPEAT = [
    Option("tileable", "repeat after --size samples"),
    Option("period", "repeat after these samples", _size, "WxH"),
]
WRITTEN = [*PLACE, *options_of(OUTPUTS)]
_UNPLACED = Step("origin", ".terrain.placement:check_unplaced", takes="terrain", gives="terrain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output(parser, OUTPUTS)
    options.add_options(parser, [*SOURCE, *READING])
    world = parser.add_argument_group("generated world")
    options.add_options(world, [*LEVELS, *RECIPE])
    options.add_options(world.add_mutually_exclusive_group(), REPEAT)
    output = parser.add_argument_group("output")
    options.add_options(output, WRITTEN)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    source, size = (getattr(arguments, option.spelling) for option in SOURCE)
    generator = [*LEVELS, *RECIPE, *REPEAT]
    if source is None and size is None:
        arguments.parser.error("give --size to generate a world, or --from to read one")
    if source is not None and (given := options.options_from(arguments, generator)):
        flags = ", ".join(option.spelling for option in generator if option.name in given)
        arguments.parser.error(f"--from takes heights and spacing from the file: leave out {flags}")
    for option in READING if source is None else ():
        if options.options_from(arguments, [option]):
            arguments.parser.error(f"{option.spelling} is for a file that is read with --from")

    from splatflow.pipeline.commands import Command
    from splatflow.terrain.noise.heightfield import DEFAULT_DOMAIN

    command, written = Command(), options.options_from(arguments, WRITTEN)
    if source is not None:
        reading = options.options_from(arguments, READING)
        world = command.add(OPEN, path=source, size=size, **reading)
        if "origin" in written:
            world = command.add(_UNPLACED, world, name=source)
    else:
        domain = replace(DEFAULT_DOMAIN, **options.options_from(arguments, LEVELS))
        recipe, repeat = (options.options_from(arguments, each) for each in (RECIPE, REPEAT))
        recipe |= {"width": size[0], "height": size[1], "domain": domain}
        world = command.add(GENERATE, tileable=repeat.get("period", bool(repeat)), **recipe)
    command.add(WRITE, world, destination=arguments.output, **written)
    return run_steps(arguments, command)
