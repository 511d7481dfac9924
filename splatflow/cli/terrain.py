"""`splatflow terrain`: generate or read a terrain and write it, or a window of it."""

import argparse
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from splatflow.cli import options
from splatflow.core.records import Option, options_of
from splatflow.terrain.catalog import NO_DATA, OUTPUTS, PLACE, RECIPE

if TYPE_CHECKING:
    import xarray as xr


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:[xX×]\s*(\d{1,18})\s*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4097x2049")
    return int(match[1]), int(match[2] or match[1])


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help=f"its name picks the format: {', '.join(format.name for format in OUTPUTS)}",
    )
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FILE",
        help="read this store, GeoTIFF, PNG or RAW file, and generate nothing",
    )
    parser.add_argument(
        "--size",
        type=_size,
        metavar="WxH",
        help="in samples, such as 4097x4097. With --from it is optional, and resamples",
    )
    options.add_options(parser, [NO_DATA])
    world = parser.add_argument_group("generated world")
    options.add_options(world, [*LEVELS, *RECIPE])
    options.add_options(world.add_mutually_exclusive_group(), REPEAT)
    output = parser.add_argument_group("output")
    options.add_options(output, WRITTEN)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    generator = [*LEVELS, *RECIPE, *REPEAT]
    if arguments.source is None and arguments.size is None:
        arguments.parser.error("give --size to generate a world, or --from to read one")
    if arguments.source is not None and (given := options.options_from(arguments, generator)):
        flags = ", ".join(option.spelling for option in generator if option.name in given)
        arguments.parser.error(f"--from takes heights and spacing from the file: leave out {flags}")
    if arguments.source is None and options.options_from(arguments, [NO_DATA]):
        arguments.parser.error("--no-data is for a file that is read with --from")

    from splatflow.terrain.exports.write import terrain_job
    from splatflow.terrain.noise.heightfield import DEFAULT_DOMAIN, heightfield

    if arguments.source is not None:
        world = _opened(arguments)
    else:
        domain = replace(DEFAULT_DOMAIN, **options.options_from(arguments, LEVELS))
        recipe, repeat = (options.options_from(arguments, each) for each in (RECIPE, REPEAT))
        tileable = repeat.get("period", bool(repeat))
        world = heightfield(*arguments.size, domain=domain, tileable=tileable, **recipe)
    job = terrain_job(world, arguments.output, **options.options_from(arguments, WRITTEN))
    written = job.run(options.resources_from(arguments), arguments.overwrite)
    options.report_written(written, "samples")


def _opened(arguments: argparse.Namespace) -> "xr.DataArray":
    from splatflow.terrain.placement import check_unplaced
    from splatflow.terrain.sources.open import open_model
    from splatflow.terrain.sources.resample import resampled

    model = open_model(arguments.source, **options.options_from(arguments, [NO_DATA]))
    model.check_fits(resources := options.resources_from(arguments))
    if "origin" in options.options_from(arguments, PLACE):
        check_unplaced(model.lazy(), arguments.source)
    if arguments.size is not None:
        model = resampled(model, arguments.size)
        model.check_fits(resources)
    return model.lazy()
