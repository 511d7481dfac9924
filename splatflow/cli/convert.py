"""`splatflow convert`."""

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING

from splatflow.cli import edits, inputs, options
from splatflow.engine.resources import Resources
from splatflow.storage.page_cache import read_ahead

if TYPE_CHECKING:
    from splatflow.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "INPUT", "files, stores, URLs or globs, to be merged")
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="its name picks the format: .compressed.ply, .ply, .zarr, .splat, .spz, .sog, "
        "meta.json or lod-meta.json",
    )
    edits.add_arguments(parser)
    output = parser.add_argument_group("output")
    output.add_argument(
        "--order",
        choices=("tight", "morton", "keep"),
        help="order of the splats (default: tight for .compressed.ply, morton for .zarr and SOG, "
        "keep for the others)",
    )
    output.add_argument("--spz-version", type=int, choices=(3, 4), help="(default: 4)")
    output.add_argument("--sog-version", type=int, choices=(2, 3), help="(default: 2)")
    output.add_argument(
        "--levels",
        type=int,
        metavar="N",
        help="levels of a streamed SOG (default: enough for its size)",
    )
    output.add_argument(
        "--level-ratio",
        type=float,
        metavar="R",
        help="share of splats that each coarser level keeps (default: 0.5)",
    )
    output.add_argument(
        "--stats",
        action="store_true",
        help="audit a streamed SOG: write stats.json and report.html beside it",
    )
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.scheduler:
        read_ahead(arguments.inputs[0])  # Or the disk would idle through a second of imports.

    from splatflow.engine.workspace.overwrite import check_replaceable
    from splatflow.splats.sources.open import expand
    from splatflow.splats.writers.common import Options
    from splatflow.splats.writers.write import write_cloud, writer_for
    from splatflow.storage.location import Location

    resources = options.resources_from(arguments)
    settings = {
        name: getattr(arguments, name)
        for name in ("order", "spz_version", "sog_version", "levels", "level_ratio")
    }
    # Before the inputs are opened and edited, which can be work in itself.
    output = Location.of(arguments.output)
    writer_for(output, Options(statistics=arguments.stats or None, **settings))
    staging = _with_scratch_beside(output, resources)
    steps, sources = edits.edits_from(arguments, staging), expand(arguments.inputs)
    if edits.computes(arguments) and output.is_local:
        check_replaceable(output, sources, arguments.overwrite)

    cloud = inputs.opened(arguments, staging)
    for step in steps:
        cloud = step(cloud)
    source_bytes = sum(location.total_bytes() for location in sources)
    written = write_cloud(
        cloud,
        arguments.output,
        statistics=arguments.stats,
        resources=resources,
        overwrite=arguments.overwrite,
        **settings,
    )
    options.report_written(written, "splats", source_bytes)


def _with_scratch_beside(output: "Location", resources: Resources) -> Resources:
    """Steps that come before the write know of no output, and would use the system's folder."""
    if resources.scratch or not (output.is_local and os.access(output.parent.url, os.W_OK)):
        return resources
    return dataclasses.replace(resources, scratch=output.parent.url)
