"""`splatflow terrain`: generate a world and write it, or a window of it."""

import argparse
import re

from splatflow.cli import options
from splatflow.core.records import options_of
from splatflow.terrain.catalog import OUTPUTS

# Flags that go to `heightfield` under their own names, if given, so that it keeps the defaults.
RECIPE_FLAGS: dict[str, tuple[type, str, str]] = {
    "seed": (int, "N", "any 64-bit integer (default: 0)"),
    "octaves": (int, "N", "layers of noise (default: down to a wavelength of 8 samples)"),
    "wavelength": (float, "SAMPLES", "crest to crest in the coarsest octave (default: 1024)"),
    "lacunarity": (float, "RATIO", "each octave's wavelength over the next one's (default: 2)"),
    "gain": (float, "RATIO", "each octave's amplitude over the last one's (default: 0.5)"),
    "warp": (float, "SAMPLES", "how far a second noise pushes the first aside (default: 0)"),
    "land_fraction": (float, "SHARE", "share of the world above height 0, from 0 to 1"),
    "cell_size": (float, "LENGTH", "distance between samples, in the heights' unit (default: 30)"),
}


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
    world.add_argument(
        "--kind",
        choices=("eroded", "fbm", "ridged", "billow"),
        help="how the octaves are joined (default: eroded)",
    )
    for name, (kind, metavar, meaning) in RECIPE_FLAGS.items():
        world.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    repeat = world.add_mutually_exclusive_group()
    repeat.add_argument("--tileable", action="store_true", help="repeat after --size samples")
    repeat.add_argument("--period", type=_size, metavar="WxH", help="repeat after these samples")
    output = parser.add_argument_group("output")
    output.add_argument(
        "--window",
        type=_window,
        metavar="X,Y,W,H",
        help="write only this part: its first column and row, then its width and height",
    )
    output.add_argument("--crs", help="coordinate reference system, such as EPSG:32633")
    output.add_argument(
        "--origin",
        type=_origin,
        metavar="EAST,NORTH",
        help="where the world's first sample lies (default: 0,0)",
    )
    options.add_options(output, options_of(OUTPUTS))
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from splatflow.terrain.exports.write import write_terrain
    from splatflow.terrain.noise.heightfield import heightfield
    from splatflow.terrain.quantize import Domain

    flags = {name: getattr(arguments, name) for name in ("kind", *RECIPE_FLAGS)}
    world = heightfield(
        *arguments.size,
        domain=Domain(arguments.min, arguments.max, step=arguments.step),
        tileable=arguments.period or arguments.tileable,
        **{name: value for name, value in flags.items() if value is not None},
    )
    written = write_terrain(
        world,
        arguments.output,
        window=arguments.window,
        crs=arguments.crs,
        origin=arguments.origin,
        resources=options.resources_from(arguments),
        overwrite=arguments.overwrite,
        **options.options_from(arguments, options_of(OUTPUTS)),
    )
    options.report_written(written, "samples")


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:[xX×]\s*(\d{1,18})\s*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4097x2049")
    return int(match[1]), int(match[2] or match[1])


def _window(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if len(parts) != 4 or not all(re.fullmatch(r"\s*-?\d{1,18}\s*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not four whole numbers: X,Y,W,H")
    return tuple(map(int, parts))


def _origin(text: str) -> tuple[float, float]:
    try:
        east, north = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers: EAST,NORTH") from None
    return east, north
