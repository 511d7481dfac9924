"""`splatflow convert`."""

import argparse
from typing import TYPE_CHECKING

from splatflow.cli import edits, inputs, options
from splatflow.cli.execution import run_steps
from splatflow.core.records import options_of, output_for
from splatflow.core.written import Written
from splatflow.splats.catalog.inputs import INPUTS, PLACING
from splatflow.splats.catalog.outputs import OUTPUTS, REFIT, merges
from splatflow.splats.catalog.steps import EACH
from splatflow.storage.page_cache import read_ahead

if TYPE_CHECKING:
    from splatflow.pipeline.steps import StepCall


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "INPUT", "files, stores, URLs or globs, to be merged")
    options.add_output(parser, OUTPUTS)
    parser.add_argument(
        "--each",
        action="store_true",
        help="convert every input by itself, to an OUTPUT in which {name} stands for its name",
    )
    options.add_options(parser.add_argument_group("CRS and merging"), PLACING)
    edits.add_arguments(parser)
    writing = [option for option in options_of(OUTPUTS) if option is not REFIT]
    options.add_options(parser.add_argument_group("output"), writing)
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.scheduler:
        read_ahead(arguments.inputs[0])  # Or the disk would idle through a second of imports.

    from splatflow.engine.workspace.references import MANIFEST_ENDINGS
    from splatflow.pipeline.commands import Command
    from splatflow.splats.sources.open import expand
    from splatflow.storage.location import Location

    command, output = Command(), Location.of(arguments.output)
    steps = edits.edits_from(arguments, shared=[REFIT])
    given = options.options_from(arguments, [*options_of([*INPUTS, *OUTPUTS]), *PLACING])
    if any("refit" in step for step in steps):
        format, _ = output_for(OUTPUTS, output.name, output, {})
        given["refit"] = merges(format, given)
    if arguments.each:
        if "trim_overlap" in given:
            arguments.parser.error("--trim-overlap merges inputs, and --each keeps them apart")
        command.add(
            EACH, paths=arguments.inputs, destination=arguments.output, edits=steps, **given
        )
        return run_steps(arguments, command)
    command.convert(arguments.inputs, output, steps, **given)
    inputs.check_last_name(arguments.inputs, output, arguments.overwrite)

    def report(call: "StepCall", written: Written) -> None:
        sources = [at for at in expand(arguments.inputs) if at != output]
        # A manifest's own size says nothing of the scene's.
        is_whole = not any(at.name.lower().endswith(MANIFEST_ENDINGS) for at in sources)
        source_bytes = sum(at.total_bytes() for at in sources if is_whole)
        options.report_written(written, call.counts, source_bytes)

    return run_steps(arguments, command, report)
