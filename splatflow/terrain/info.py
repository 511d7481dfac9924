"""What a terrain holds."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.core.sizes import batches
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.address import PathLike
from splatflow.terrain.noise.world import recipe_of
from splatflow.terrain.placement import describe_place, upward_of
from splatflow.terrain.sources.model import HeightFacts, Model, Read
from splatflow.terrain.sources.open import open_model
from splatflow.terrain.sources.store import KIND

BLOCKS_PER_TASK = 4


def describe_terrain(
    path: PathLike, *, no_data: float | None = None, resources: Resources | None = None
) -> dict[str, Any]:
    """A store is described from its manifest. Any other file is read once."""
    model = open_model(path, no_data)
    model.check_fits(resources)
    field, details = model.lazy(), model.details or _surveyed(model, resources)
    is_depth = False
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


def _surveyed(model: Model, resources: Resources | None) -> dict[str, Any]:
    reads = [read for _, read in model.blocks()]
    tasks = [Call(_facts, reads[at.start : at.stop]) for at in batches(len(reads), BLOCKS_PER_TASK)]
    stage = Stage("Reading", tasks, model.block_bytes)

    def run(workspace: Workspace) -> HeightFacts:
        return sum(workspace.run(stage), HeightFacts())

    return Job(lambda _: Plan([stage], run), inputs=model.inputs).run(resources).details()


def _facts(reads: Sequence[Read]) -> HeightFacts:
    return sum((HeightFacts.of(read()) for read in reads), HeightFacts())
