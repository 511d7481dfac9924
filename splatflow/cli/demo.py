"""`splatflow demo`."""

import argparse

from splatflow.cli import options
from splatflow.cli.execution import report_result, run_steps
from splatflow.core import progress
from splatflow.core.records import Step
from splatflow.core.written import Written
from splatflow.splats.catalog.steps import OPEN, RENDER, WRITE

OUTPUTS = ("island.zarr", "island.compressed.ply", "island.png")
_SCENE = Step("demo_scene", ".splats.demo_scene:demo_cloud", takes=None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help=f"where to write {', '.join(OUTPUTS)}")
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from splatflow.engine.workspace.overwrite import occupied
    from splatflow.engine.workspace.receipt import Receipt
    from splatflow.pipeline.commands import Command
    from splatflow.pipeline.steps import StepCall
    from splatflow.splats.accuracy import position_error
    from splatflow.splats.demo_scene import demo_cloud
    from splatflow.storage.fingerprints import fingerprints
    from splatflow.storage.location import Location

    folder, command = Location.of(arguments.folder), Command()
    store, compressed, picture = (str(folder / name) for name in OUTPUTS)
    # The demo replaces its own files unasked, and only while they are as it wrote them.
    receipt, arguments.overwrite = Receipt(folder, "demo", "the demo"), True
    listed = receipt.read() or {}
    receipt.check(occupied(folder, OUTPUTS), listed)

    def report(call: StepCall, written: Written) -> None:
        listed.update(fingerprints(folder, [call.destination.name]))
        receipt.write(listed)
        report_result(call, written)

    stored = command.add(WRITE, command.add(_SCENE), destination=store)
    packed = command.add(
        WRITE, command.add(OPEN, after=[stored], paths=store), destination=compressed
    )
    command.add(
        RENDER, command.add(OPEN, after=[packed], paths=compressed), destination=picture, up="-y"
    )
    run_steps(arguments, command, report)
    if arguments.dry_run:
        return 0

    scene, resources = demo_cloud(), options.resources_from(arguments)
    with progress.shown(False):
        errors = {at: position_error(scene, at, resources) for at in ("keep", "morton", "tight")}
    print("\nPosition error in the compressed PLY, for an island 10 m across:\n")
    print(f"{'order':<8}{'mean':>10}{'largest':>11}{'of keep':>9}")
    for order, error in errors.items():
        share = error.mean / errors["keep"].mean
        print(f"{order:<8}{1000 * error.mean:>7.3f} mm{1000 * error.max:>8.3f} mm{share:>9.1%}")
    return 0
