"""`splatflow info`."""

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

from splatflow.cli import inputs, options
from splatflow.core.sizes import format_size
from splatflow.terrain.catalog import NO_DATA

Line = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "PATH", "splat files, stores, URLs or globs, or one terrain")
    options.add_options(parser, [NO_DATA])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_resource_flags(parser, writes=False)


def run(arguments: argparse.Namespace) -> None:
    resources = options.resources_from(arguments)
    voids = options.options_from(arguments, [NO_DATA])
    if inputs.is_terrain(arguments):
        from splatflow.terrain.info import describe_terrain

        facts = describe_terrain(arguments.inputs[0], resources=resources, **voids)
        lines = _terrain_lines(facts)
    elif voids:
        arguments.parser.error("--no-data is for terrain")
    else:
        from splatflow.splats.info import describe_cloud

        facts = describe_cloud(inputs.opened(arguments, resources), resources=resources)
        lines = _cloud_lines(facts)
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        for label, text in lines:
            # Names and attributes come from the file, and could hold a terminal's escapes.
            print(f"{label:<12}{text if text.isprintable() else ascii(text)}")


def _cloud_lines(facts: dict[str, Any]) -> Iterator[Line]:
    yield "Splats", f"{facts['count']:,}"
    yield "SH degree", str(facts["sh_degree"])
    yield "Invalid", f"{facts['invalid']:,}"
    yield "Origin", _coordinates(facts["origin"]) if facts["origin"] else "none"
    for label, name in (("CRS", "crs"), ("Up", "up"), ("Rendering", "render_mode")):
        if facts[name]:
            yield label, facts[name]
    if bulk := facts["bulk_bounds"]:
        side = max(high - low for low, high in zip(bulk["min"], bulk["max"], strict=True))
        decimals = max(3, 3 - math.floor(math.log10(side or 1)))
        for label, box in (("Bounds", facts["bounds"]), ("Bulk", bulk)):
            spans = zip("xyz", box["min"], box["max"], strict=True)
            yield (
                label,
                ", ".join(f"{axis} {a:.{decimals}f} to {b:.{decimals}f}" for axis, a, b in spans),
            )
    if facts["extra_variables"]:
        yield "Extras", ", ".join(facts["extra_variables"])
    if facts["opacity"]:
        yield "", "".join(f"{name:>10}" for name in facts["opacity"])
        for name in ("opacity", "scale"):
            values = (math.inf if value is None else value for value in facts[name].values())
            yield name.title(), "".join(f"{value:>10.3g}" for value in values)


def _terrain_lines(facts: dict[str, Any]) -> Iterator[Line]:
    yield "Terrain", f"{facts['width']:,} x {facts['height']:,} samples of {facts['dtype']}"
    if facts["bytes"] is not None:
        yield "Size", format_size(facts["bytes"])
    if None not in (facts["min"], facts["max"], facts["mean"]):
        label = "Depths" if facts["positive"] == "down" else "Heights"
        yield label, f"{facts['min']:g} to {facts['max']:g}, mean {facts['mean']:g}"
    if facts["land_fraction"] is not None:
        yield "Land", f"{facts['land_fraction']:.1%}"
    if facts["voids"]:
        yield "No data", f"{facts['voids']:,} samples"
    for label, name in (("Spacing", "spacing"), ("Starts at", "first_sample")):
        if facts[name]:
            yield label, _coordinates(facts[name], 12)
    for label, name in (
        ("Unit", "units"),
        ("CRS", "crs"),
        ("Domain", "domain"),
        ("Recipe", "recipe"),
    ):
        if isinstance(value := facts[name], dict):
            yield label, ", ".join(f"{key} {item}" for key, item in value.items())
        elif value:
            yield label, str(value)


def _coordinates(values: list[float], digits: int = 15) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in values)
