"""Describe a terrain: its size, heights, spacing and CRS."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import format_size, slices
from splatflow.core.wording import Line, as_text, coordinates
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.address import PathLike
from splatflow.terrain.noise.world import recipe_of
from splatflow.terrain.placement import describe_place, upward_of
from splatflow.terrain.sources.model import Dem, HeightFacts, Read
from splatflow.terrain.sources.open import open_model
from splatflow.terrain.sources.store import KIND

BLOCKS_PER_TASK = 4


def info_job(
    path: PathLike | Iterable[PathLike],
    *,
    no_data: float | None = None,
    allow_hosts: Iterable[str] = (),
    resources: Resources | None = None,
) -> Job[dict[str, Any]]:
    """A store is described from its manifest. Any other file is read once."""
    model = open_model(path, no_data, resources, allow_hosts)
    reads = [] if model.details else [read for _, read in model.blocks()]
    tasks = [Call(_facts, some) for some in slices(reads, BLOCKS_PER_TASK)]
    stage = Stage("Reading", tasks, model.block_bytes * bool(tasks))

    def run(workspace: Workspace) -> dict[str, Any]:
        return _described(
            model, model.details or sum(workspace.run(stage), HeightFacts()).details()
        )

    return Job(lambda _: Plan([stage], run), inputs=model.inputs)


def info_text(facts: dict[str, Any]) -> str:
    return as_text(_lines(facts))


def _lines(facts: dict[str, Any]) -> Iterator[Line]:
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
            yield label, coordinates(facts[name], 12)
    for label in ("Unit", "CRS", "Domain", "Recipe"):
        if isinstance(value := facts["units" if label == "Unit" else label.lower()], dict):
            yield label, ", ".join(f"{key} {item}" for key, item in value.items())
        elif value:
            yield label, str(value)


def _described(model: Dem, details: Mapping[str, Any]) -> dict[str, Any]:
    field, is_depth = model.lazy(), False
    with suppress(SplatflowError):  # A CRS that cannot be read is still shown.
        is_depth = upward_of(field) < 0
    return {
        "kind": KIND,
        "format": model.format,
        "width": field.shape[1],
        "height": field.shape[0],
        "count": field.size,
        "dtype": field.dtype.name,
        "bytes": sum(each.total_bytes() for each in model.inputs) or None,
        **{name: details.get(name) for name in ("min", "max", "mean")},
        "land_fraction": None if is_depth else details.get("land_fraction"),
        "positive": "down" if is_depth else "up",
        "voids": details.get("voids", 0),
        "domain": field.attrs.get("domain"),
        **describe_place(field),
        "recipe": recipe_of(field.attrs),
    }


def _facts(reads: Sequence[Read]) -> HeightFacts:
    return sum((HeightFacts.of(read()) for read in reads), HeightFacts())
