"""`splatflow demo`."""

import argparse

from splatflow.cli import options
from splatflow.core import progress
from splatflow.core.errors import SplatflowError

OUTPUTS = ("island.zarr", "island.compressed.ply", "island.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help=f"where to write {', '.join(OUTPUTS)}")
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from splatflow.splats.accuracy import position_error
    from splatflow.splats.datasets import from_dataset
    from splatflow.splats.demo_scene import demo_scene
    from splatflow.splats.render.picture import preview_cloud
    from splatflow.splats.sources.open import open_cloud
    from splatflow.splats.writers.write import write_cloud
    from splatflow.storage.location import Location

    resources, scene = options.resources_from(arguments), demo_scene()
    store, compressed, picture = (Location.of(arguments.folder) / name for name in OUTPUTS)
    # The demo replaces its own files unasked, and only those.
    overwrite = arguments.overwrite or (store.exists() and _is_demo(store.url))
    for output in (store, compressed, picture):
        if output.exists() and not overwrite:
            raise SplatflowError(f"{output} already exists. Pass --overwrite to replace it.")

    scene.attrs["title"] = "splatflow demo"
    stored = write_cloud(scene, str(store), resources=resources, overwrite=overwrite)
    options.report_written(stored, "splats")
    written = write_cloud(
        open_cloud(store.url), str(compressed), resources=resources, overwrite=overwrite
    )
    options.report_written(written, "splats", stored.bytes)
    drawn = preview_cloud(
        from_dataset(open_cloud(compressed.url)),
        str(picture),
        up="-y",
        resources=resources,
        overwrite=overwrite,
    )
    options.report_written(drawn, "pixels")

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


def _is_demo(store: str) -> bool:
    from splatflow.splats.sources.open import open_cloud

    try:
        return open_cloud(store).attrs.get("title") == "splatflow demo"
    except SplatflowError:
        return False
