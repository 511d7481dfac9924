"""`splatflow terrain`: generate a world and write it, or a window of it."""

import argparse
import re

from splatflow.cli import options
from splatflow.core.records import options_of
from splatflow.terrain.catalog import OUTPUTS, PLACE, RECIPE

WRITTEN = [*PLACE, *options_of(OUTPUTS)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help=f"its name picks the format: {', '.join(format.name for format in OUTPUTS)}",
    )
    world = parser.add_argument_group("world")
    world.add_argument(
        "--size", type=_size, required=True, metavar="WxH", help="in samples, such as 4097x4097"
    )
    for name, default, meaning in (
        ("min", -7500, "lowest height"),
        ("max", 1000, "highest height"),
        ("step", 1, "distance between height levels"),
    ):
        help_text = f"{meaning} (default: {default})"
        world.add_argument(f"--{name}", type=float, default=default, metavar="H", help=help_text)
    options.add_options(world, RECIPE)
    repeat = world.add_mutually_exclusive_group()
    repeat.add_argument("--tileable", action="store_true", help="repeat after --size samples")
    repeat.add_argument("--period", type=_size, metavar="WxH", help="repeat after these samples")
    output = parser.add_argument_group("output")
    options.add_options(output, WRITTEN)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from splatflow.terrain.exports.write import terrain_job
    from splatflow.terrain.noise.heightfield import heightfield
    from splatflow.terrain.quantize import Domain

    domain = Domain(arguments.min, arguments.max, step=arguments.step)
    recipe = options.options_from(arguments, RECIPE)
    tileable = arguments.period or arguments.tileable
    world = heightfield(*arguments.size, domain=domain, tileable=tileable, **recipe)
    job = terrain_job(world, arguments.output, **options.options_from(arguments, WRITTEN))
    written = job.run(options.resources_from(arguments), arguments.overwrite)
    options.report_written(written, "samples")


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:[xX×]\s*(\d{1,18})\s*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4097x2049")
    return int(match[1]), int(match[2] or match[1])
