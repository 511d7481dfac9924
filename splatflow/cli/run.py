"""`splatflow run FILE`."""

import argparse
import dataclasses

from splatflow.cli import options
from splatflow.cli.execution import run_steps
from splatflow.cli.lod_stats import add_failure_flags
from splatflow.core import progress
from splatflow.core.resources import Resources
from splatflow.storage.location import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="path or URL of a pipeline (TOML) or a batch file (JSON)"
    )
    add_failure_flags(parser)
    options.add_resource_flags(parser)
    parser.epilog = (
        "Resource flags override the file's [resources]. To run on this machine a file that names "
        "a scheduler, give --scheduler ''."
    )


def run(arguments: argparse.Namespace) -> int:
    from splatflow.pipeline.batch import read_batch
    from splatflow.pipeline.reading import pipeline_of_batch, read_pipeline

    file = Location.of(arguments.file)
    if not _is_batch(file):
        pipeline = read_pipeline(file)
    elif (batch := read_batch(file)).rules:
        pipeline = pipeline_of_batch(file, batch)
    else:
        progress.say(f"{file} has no AssetStats command, so there is nothing to do.")
        return 0
    resources = pipeline.resources or Resources()
    if arguments.scheduler == "":
        arguments.scheduler, resources = None, dataclasses.replace(resources, scheduler=None)
    return run_steps(arguments, pipeline, resources=resources)


def _is_batch(file: Location) -> bool:
    from splatflow.formats.sniff import looks_like_object

    if file.name.lower().endswith(".toml") or file.existing().is_folder:
        return False
    return file.name.lower().endswith(".json") or looks_like_object(file.read(0, 4096))
