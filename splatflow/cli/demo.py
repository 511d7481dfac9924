"""`splatflow demo`."""

import argparse
from typing import Any

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.written import Written

OUTPUTS = ("island.zarr", "island.compressed.ply", "island.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help=f"where to write {', '.join(OUTPUTS)}")
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from splatflow.engine.workspace.overwrite import occupied
    from splatflow.engine.workspace.receipt import Receipt
    from splatflow.splats.accuracy import position_error
    from splatflow.splats.datasets import from_dataset
    from splatflow.splats.demo_scene import demo_scene
    from splatflow.splats.render.picture import preview_cloud
    from splatflow.splats.sources.open import open_cloud
    from splatflow.splats.writers.write import write_cloud
    from splatflow.storage.fingerprints import fingerprints
    from splatflow.storage.location import Location

    resources, folder = options.resources_from(arguments), Location.of(arguments.folder)
    store, compressed, picture = (folder / name for name in OUTPUTS)
    # The demo replaces its own files unasked, and only while they are as it wrote them.
    receipt = Receipt(folder, "demo", "the demo")
    listed = receipt.read() or {}
    receipt.check(occupied(folder, OUTPUTS), listed)

    def report(written: Written, name: str, noun: str, source_bytes: int | None = None) -> None:
        listed.update(fingerprints(folder, [name]))
        receipt.write(listed)
        options.report_written(written, noun, source_bytes)

    how: dict[str, Any] = {"resources": resources, "overwrite": True}
    scene = demo_scene().assign_attrs(title="splatflow demo")
    stored = write_cloud(scene, str(store), **how)
    report(stored, store.name, "splats")
    written = write_cloud(open_cloud(store.url), str(compressed), **how)
    report(written, compressed.name, "splats", stored.bytes)
    drawn = preview_cloud(from_dataset(open_cloud(compressed.url)), str(picture), up="-y", **how)
    report(drawn, picture.name, "pixels")

    with progress.shown(False):
        errors = {
            order: position_error(from_dataset(scene), order, resources)
            for order in ("keep", "morton", "tight")
        }
    print("\nPosition error in the compressed PLY, for an island 10 m across:\n")
    print(f"{'order':<8}{'mean':>10}{'largest':>11}{'of keep':>9}")
    for order, error in errors.items():
        share = error.mean / errors["keep"].mean
        print(f"{order:<8}{1000 * error.mean:>7.3f} mm{1000 * error.max:>8.3f} mm{share:>9.1%}")
