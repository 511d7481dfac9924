"""`splatflow terrain`: generate or read a terrain and write it, or a window of it."""

import argparse
from dataclasses import replace
from typing import Any

from splatflow.cli import options
from splatflow.cli.execution import run_steps
from splatflow.cli.serving import FLYOVER, SERVING, serve
from splatflow.core.records import Option, Step, options_of, output_for
from splatflow.core.sizes import parse_sides
from splatflow.terrain.catalog import (
    GENERATE,
    HEIGHT_OFFSET,
    OPEN,
    OUTPUTS,
    OVERVIEW,
    PLACE,
    READING,
    RECIPE,
    RENDER_WORLD,
    TO_CRS,
    WRITE,
)


def _size(text: str) -> tuple[int, int]:
    return sides if isinstance(sides := parse_sides(text), tuple) else (sides, sides)


SIZE = Option("size", "in samples, such as 4097x4097; with --from, resamples to this", _size, "WxH")
LEVELS = [
    Option("min", "lowest height (default: -7500)", float, "H"),
    Option("max", "highest height (default: 1000)", float, "H"),
    Option("step", "distance between height levels (default: 1)", float, "H"),
]
REPEAT = [
    Option("tileable", "repeat after --size samples"),
    Option("period", "repeat after these samples", _size, "WxH"),
]
FROM_AFAR = [
    Option(
        "overview", "write every Nth sample, less what is too fine to show: 2, 4, 8...", int, "N"
    ),
    Option(
        "preview", "draw a shaded map of the world, this wide, and export nothing", int, "PIXELS"
    ),
]
VIEW = Option("view", "fly over it in the browser, and export nothing")
OPENING = [*READING, TO_CRS]
WRITTEN = [*PLACE, *options_of(OUTPUTS)]
_UNPLACED = Step("origin", ".terrain.placement:check_unplaced", takes="terrain", gives="terrain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output(parser, OUTPUTS)
    # --from takes all the names after it, so `_sources` sees to an output that comes last.
    parser._actions[-1].required = False
    parser.add_argument(
        "--from",
        dest="sources",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="read a store, elevation model or heightmap, or several or a glob as one mosaic",
    )
    options.add_options(parser, [SIZE, *OPENING])
    world = parser.add_argument_group("generated world")
    options.add_options(world, [*LEVELS, *RECIPE])
    options.add_options(world.add_mutually_exclusive_group(), REPEAT)
    output = parser.add_argument_group("output")
    options.add_options(output, WRITTEN)
    options.add_options(output.add_mutually_exclusive_group(), [*FROM_AFAR, VIEW])
    options.add_options(parser.add_argument_group("with --view"), SERVING)
    options.add_resource_flags(parser)


def _sources(arguments: argparse.Namespace) -> list[str] | None:
    sources: list[str] | None = arguments.sources
    if getattr(arguments, VIEW.spelling):
        if arguments.output is not None:
            arguments.parser.error(f"--view exports nothing: leave out {arguments.output}")
    elif options.options_from(arguments, SERVING):
        arguments.parser.error("--port and --no-browser go with --view")
    elif arguments.output is None:
        if not sources or len(sources) < 2:
            arguments.parser.error("the following arguments are required: OUTPUT")
        from splatflow.cli.inputs import check_last_name
        from splatflow.storage.location import Location

        assert sources
        arguments.output = sources.pop()
        check_last_name(sources, Location.of(arguments.output), arguments.overwrite)
    return sources


def _for_reprojection(arguments: argparse.Namespace, written: dict[str, Any]) -> dict[str, Any]:
    """Take from the writer's options those that apply before the terrain is moved."""
    from splatflow.storage.location import Location

    if "origin" in written:
        arguments.parser.error("--to-crs needs a file that has its place: leave out --origin")
    taken: dict[str, Any] = {
        name: written.pop(name) for name in ("crs", "height_offset") if name in written
    }
    if arguments.output is None:
        return taken
    output = Location.of(arguments.output)
    if (
        "height_offset" in taken
        and HEIGHT_OFFSET in output_for(OUTPUTS, output.name, output, {})[0].options
    ):
        written["height_offset"] = 0.0  # The heights are then the ellipsoid's, whatever the CRS.
    return taken


def run(arguments: argparse.Namespace) -> int:
    source, size = _sources(arguments), getattr(arguments, SIZE.spelling)
    generator = [*LEVELS, *RECIPE, *REPEAT]
    if source is None and size is None:
        arguments.parser.error("give --size to generate a world, or --from to read one")
    if source is not None and (given := options.options_from(arguments, generator)):
        flags = ", ".join(option.spelling for option in generator if option.name in given)
        arguments.parser.error(f"--from takes heights and spacing from the file: leave out {flags}")
    for option in OPENING if source is None else ():
        if options.options_from(arguments, [option]):
            arguments.parser.error(f"{option.spelling} is for a file that is read with --from")

    from splatflow.pipeline.commands import Command
    from splatflow.storage.location import Location
    from splatflow.terrain.noise.heightfield import DEFAULT_DOMAIN

    command, written = Command(), options.options_from(arguments, WRITTEN)
    if source is not None:
        reading = options.options_from(arguments, OPENING)
        if "to_crs" in reading:
            reading |= _for_reprojection(arguments, written)
        elif "origin" not in written:  # An origin is for a terrain that has no CRS yet.
            reading["crs"] = written.get("crs")
        world = command.add(OPEN, path=source, size=size, **reading)
        if "origin" in written:
            world = command.add(_UNPLACED, world, name=source[0])
    else:
        domain = replace(DEFAULT_DOMAIN, **options.options_from(arguments, LEVELS))
        recipe, repeat = (options.options_from(arguments, each) for each in (RECIPE, REPEAT))
        recipe |= {"width": size[0], "height": size[1], "domain": domain}
        world = command.add(GENERATE, tileable=repeat.get("period", bool(repeat)), **recipe)
    if getattr(arguments, VIEW.spelling):
        if unused := [at.spelling for at in WRITTEN if at.name in written and at not in PLACE]:
            arguments.parser.error(f"--view exports nothing: leave out {', '.join(unused)}")
        title = str(Location.of(source[0])) if source else f"A world of {size[0]:,} x {size[1]:,}"
        command.add(FLYOVER, world, title=title, **written)
        return serve(arguments, command)
    step, pixels = (getattr(arguments, option.spelling) for option in FROM_AFAR)
    if pixels is not None:
        if source is not None:
            arguments.parser.error("--preview is for a generated world: use `splatflow preview`")
        if unused := [at.spelling for at in WRITTEN if at.name in written.keys() - {"window"}]:
            arguments.parser.error(f"--preview draws a map: leave out {', '.join(unused)}")
        command.add(RENDER_WORLD, world, destination=arguments.output, size=pixels, **written)
    else:
        world = world if step is None else command.add(OVERVIEW, world, step=step)
        command.add(WRITE, world, destination=arguments.output, **written)
    return run_steps(arguments, command)
