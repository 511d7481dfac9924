"""`info`: what a cloud holds and what its scene is, by one streaming pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.resources import Resources
from splatflow.core.summary import LogHistogram
from splatflow.core.wording import Line, as_text, coordinates
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.quantities import opacity_in, scale_in
from splatflow.splats.render.framing import origin_of
from splatflow.splats.scan import Scan
from splatflow.splats.scene.facts import scene_facts, scene_lines
from splatflow.splats.scene.sample import SamplePart, Sampler, sampled_names
from splatflow.splats.scene.survey import Scene, known_up
from splatflow.splats.sort.morton import PositionSample
from splatflow.splats.sort.records import kept_rows
from splatflow.splats.sources.open import cloud_of
from splatflow.splats.validity import valid_rows
from splatflow.storage.address import PathLike

if TYPE_CHECKING:
    import xarray as xr

QUANTILES = {"p1": 0.01, "p10": 0.1, "median": 0.5, "p90": 0.9, "p99": 0.99}

_TASKS_PER_SLOT = 3


def info(
    cloud: "xr.Dataset | PathLike", *, up: str | None = None, resources: Resources | None = None
) -> dict[str, Any]:
    """Describe a cloud's kept splats and survey its scene, in one pass. This computes when called.

    Args:
        cloud: A cloud, or a path or URL that `open_cloud` reads.
        up: "x", "y", "z", or one of them after a "-". By default the cloud's own, or a guess.

    Returns:
        What `splatflow info --json` prints. Points and bounds are in world coordinates.

    >>> facts = splatflow.info("scan.ply")
    >>> facts["scene"]["kind"] in ("object", "interior", "site")
    True
    """
    return info_job(cloud_of(cloud, resources), up=up).run(resources)


def info_job(cloud: Cloud, *, up: str | None = None) -> Job[dict[str, Any]]:
    """The bounds cover every finite position, and the spreads every valid splat."""
    stated, total = known_up(cloud, up), cloud.count * cloud.is_counted
    names = list(dict.fromkeys([*cloud.variables, *sampled_names(cloud)]))

    def plan(context: PlanContext) -> Plan[dict[str, Any]]:
        tasks = _TASKS_PER_SLOT * context.budget.slots
        reading = Scan(cloud, names).plan("Reading", tasks, context)

        def run(workspace: Workspace) -> dict[str, Any]:
            tally, sampler = _Tally(), Sampler(True, total)
            for own, part in reading.run(workspace, _tally, total):
                tally += own
                sampler.add(part)
            sample = sampler.sample()
            scene = sample and scene_facts(Scene(sample, stated), origin_of(cloud))
            return _facts(cloud, tally) | {"scene": scene}

        return Plan([reading], run)

    return Job(plan, inputs=cloud.inputs)


def info_text(facts: dict[str, Any]) -> str:
    return as_text(_lines(facts))


def _lines(facts: dict[str, Any]) -> Iterator[Line]:
    yield "Splats", f"{facts['count']:,}"
    yield "SH degree", str(facts["sh_degree"])
    yield "Invalid", f"{facts['invalid']:,}"
    yield "Origin", coordinates(facts["origin"]) if facts["origin"] else "none"
    for label, name in (("CRS", "crs"), ("Up", "up"), ("Rendering", "render_mode")):
        if facts[name]:
            yield label, facts[name]
    if bulk := facts["bulk_bounds"]:
        side = max(high - low for low, high in zip(bulk["min"], bulk["max"], strict=True))
        decimals = max(3, 3 - math.floor(math.log10(side or 1)))
        for label, box in (("Bounds", facts["bounds"]), ("Bulk", bulk)):
            spans = zip("xyz", box["min"], box["max"], strict=True)
            yield (
                label,
                ", ".join(f"{axis} {a:.{decimals}f} to {b:.{decimals}f}" for axis, a, b in spans),
            )
    if facts["extra_variables"]:
        yield "Extras", ", ".join(facts["extra_variables"])
    if facts["scene"]:
        yield from scene_lines(facts["scene"])
    if facts["opacity"]:
        yield "", "".join(f"{name:>10}" for name in facts["opacity"])
        for name in ("opacity", "scale"):
            values = (math.inf if value is None else value for value in facts[name].values())
            yield name.title(), "".join(f"{value:>10.3g}" for value in values)


def _facts(cloud: Cloud, tally: "_Tally") -> dict[str, Any]:
    origin, placed = cloud.origin, len(tally.position_sample.hashes) > 0
    labels = {name: cloud.attrs.get(name) for name in ("crs", "up", "render_mode")}
    return {
        "kind": "cloud",
        "count": tally.count,
        "sh_degree": COEFFS_BY_DEGREE.index(cloud.coeffs),
        "origin": origin and list(origin),
        **{name: None if value is None else str(value) for name, value in labels.items()},
        "bounds": _box(tally.bounds, origin) if placed else None,
        "bulk_bounds": _box(tally.position_sample.grid()[:6], origin) if placed else None,
        "invalid": tally.count - tally.opacity.summary.count,
        "opacity": _figures(tally.opacity),
        "scale": _figures(tally.scale),
        "extra_variables": cloud.extras,
    }


@dataclass(frozen=True)
class _Tally:
    count: int = 0
    bounds: Array = field(default_factory=lambda: np.repeat([np.inf, -np.inf], 3))
    position_sample: PositionSample = field(default_factory=PositionSample.none)
    opacity: LogHistogram = field(default_factory=LogHistogram)
    scale: LogHistogram = field(default_factory=LogHistogram)

    def __add__(self, other: "_Tally") -> "_Tally":
        both = np.array([self.bounds, other.bounds])
        return _Tally(
            self.count + other.count,
            np.concatenate([both.min(axis=0)[:3], both.max(axis=0)[3:]]),
            self.position_sample.merged(other.position_sample),
            self.opacity + other.opacity,
            self.scale + other.scale,
        )

    def including(self, block: Block) -> "_Tally":
        rows = kept_rows(block)
        if not len(rows):
            return self
        bounds, valid = self.bounds.copy(), valid_rows(block) & block.get("keep", True)
        _widen(*flat_rows(block["position"]), rows, bounds)
        return _Tally(
            self.count + len(rows),
            bounds,
            self.position_sample.including(block["position"], rows),
            self.opacity + LogHistogram.of(opacity_in(block)[valid]),
            self.scale + LogHistogram.of(scale_in(block)[valid]),
        )


def _tally(blocks: Iterator[Block], starts: list[int], total: int) -> tuple[_Tally, SamplePart]:
    tally, sampler = _Tally(), Sampler(True, total)
    for block in blocks:
        tally = tally.including(block)
        sampler.read(block)
        del block  # Or it is held while the next is read.
    return tally, sampler.part()


def _box(corners: Array, origin: Any) -> dict[str, list[float]]:
    low, high = (corners.reshape(2, 3) + (origin or 0.0)).tolist()
    return {"min": low, "max": high}


def _figures(spread: LogHistogram) -> dict[str, float | None] | None:
    if not spread.summary.count:
        return None
    figures = {
        "min": spread.summary.min,
        **{name: spread.quantile(share) for name, share in QUANTILES.items()},
        "max": spread.summary.max,
        "mean": spread.summary.mean,
    }
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


@kernel
def _widen(position: Array, stride: int, rows: Array, bounds: Array) -> None:
    u = np.uint64
    x0, y0, z0, x1, y1, z1 = bounds[0], bounds[1], bounds[2], bounds[3], bounds[4], bounds[5]
    for j in range(len(rows)):
        at = u(rows[j]) * u(stride)
        x, y, z = np.float64(position[at]), position[at + u(1)], position[at + u(2)]
        if abs(x) + abs(y) + abs(z) < np.inf:
            x0, y0, z0 = min(x0, x), min(y0, y), min(z0, z)
            x1, y1, z1 = max(x1, x), max(y1, y), max(z1, z)
    bounds[0], bounds[1], bounds[2], bounds[3], bounds[4], bounds[5] = x0, y0, z0, x1, y1, z1
