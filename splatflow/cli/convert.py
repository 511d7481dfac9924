"""`splatflow convert`."""

import argparse

from splatflow.cli import edits, inputs, options
from splatflow.core.records import options_of
from splatflow.splats.catalog import INPUTS, OUTPUTS, PLACING, counted_in
from splatflow.storage.page_cache import read_ahead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, "INPUT", "files, stores, URLs or globs, to be merged")
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help=f"its name picks the format: {', '.join(format.name for format in OUTPUTS)}",
    )
    parser.add_argument(
        "--each",
        action="store_true",
        help="convert every input by itself, to an OUTPUT in which {name} stands for its name",
    )
    options.add_options(parser.add_argument_group("assembling"), PLACING)
    edits.add_arguments(parser)
    options.add_options(parser.add_argument_group("output"), options_of(OUTPUTS))
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.scheduler:
        read_ahead(arguments.inputs[0])  # Or the disk would idle through a second of imports.

    from splatflow.splats.conversion import Conversion
    from splatflow.splats.sources.open import expand
    from splatflow.storage.location import Location

    resources, output = options.resources_from(arguments), Location.of(arguments.output)
    given = options.options_from(arguments, [*options_of([*INPUTS, *OUTPUTS]), *PLACING])
    steps = edits.edits_from(arguments)
    if arguments.each:
        from splatflow.splats.each import converting_each

        if "trim_overlap" in given:
            arguments.parser.error("--trim-overlap merges inputs, and --each keeps them apart")
        batch = converting_each(arguments.inputs, arguments.output, edits=steps, **given)
        options.report_written(batch.run(resources, arguments.overwrite), counted_in(output.name))
        return
    # All is checked before the inputs are opened and edited, which can be work in itself.
    conversion, sources = Conversion.of(output, steps, **given), expand(arguments.inputs)
    inputs.check_last_name(arguments.inputs, output, arguments.overwrite)
    written = conversion.run(arguments.inputs, output, resources, arguments.overwrite)
    source_bytes = sum(location.total_bytes() for location in sources)
    options.report_written(written, counted_in(output.name), source_bytes)
