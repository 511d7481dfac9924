"""`splatflow convert`."""

import argparse
import dataclasses
import os
import warnings
from typing import TYPE_CHECKING

from splatflow.cli import edits, inputs, options
from splatflow.core.records import options_of, output_for
from splatflow.core.resources import Resources
from splatflow.splats.catalog import OUTPUTS, counted_in
from splatflow.storage.page_cache import read_ahead

if TYPE_CHECKING:
    from splatflow.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "INPUT", "files, stores, URLs or globs, to be merged")
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help=f"its name picks the format: {', '.join(format.name for format in OUTPUTS)}",
    )
    edits.add_arguments(parser)
    options.add_options(parser.add_argument_group("output"), options_of(OUTPUTS))
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.scheduler:
        read_ahead(arguments.inputs[0])  # Or the disk would idle through a second of imports.

    from splatflow.engine.job import Job, finished
    from splatflow.engine.workspace.overwrite import check_replaceable
    from splatflow.splats.cloud import Cloud
    from splatflow.splats.sources.open import expand
    from splatflow.splats.writers.write import cloud_job
    from splatflow.storage.location import Location

    resources, output = options.resources_from(arguments), Location.of(arguments.output)
    settings = options.options_from(arguments, options_of(OUTPUTS))
    steps = edits.edits_from(arguments)
    # All is checked before the inputs are opened and edited, which can be work in itself.
    output_for(OUTPUTS, output.name, output, settings)
    with warnings.catch_warnings(action="ignore"):
        tried = [step(Cloud.made_up()) for step in steps]
    sources, staging = expand(arguments.inputs), _with_scratch_beside(output, resources)
    if output.is_local and any(isinstance(result, Job) for result in tried):
        check_replaceable(output, sources, arguments.overwrite)
    cloud = inputs.opened(arguments, staging)
    for step in steps:
        cloud = finished(step(cloud), staging)
    source_bytes = sum(location.total_bytes() for location in sources)
    written = cloud_job(cloud, output, **settings).run(resources, arguments.overwrite)
    options.report_written(written, counted_in(output.name), source_bytes)


def _with_scratch_beside(output: "Location", resources: Resources) -> Resources:
    """Steps that come before the write know of no output, and would use the system's folder."""
    if resources.scratch or not (output.is_local and os.access(output.parent.url, os.W_OK)):
        return resources
    return dataclasses.replace(resources, scratch=output.parent.url)
