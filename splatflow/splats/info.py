"""What a cloud holds, by one streaming pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from splatflow.core.histogram import LogHistogram
from splatflow.core.jit import kernel
from splatflow.core.resources import Resources
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block
from splatflow.formats.strided import flat_rows
from splatflow.splats.cloud import Cloud
from splatflow.splats.quantities import opacity_in, scale_in
from splatflow.splats.scan import Scan
from splatflow.splats.sort.morton import Landmarks
from splatflow.splats.sort.records import kept_rows
from splatflow.splats.validity import valid_rows

QUANTILES = {"p1": 0.01, "p10": 0.1, "median": 0.5, "p90": 0.9, "p99": 0.99}

_TASKS_PER_SLOT = 8


def describe_cloud(cloud: Cloud, *, resources: Resources | None = None) -> dict[str, Any]:
    """Describe the kept splats in values that JSON can hold. Bounds are in world coordinates.

    The bounds cover every finite position, and the spreads every valid splat.
    """
    scan = Scan(cloud, cloud.variables)
    with Workspace(resources, inputs=cloud.inputs) as workspace:
        reading = scan.plan("Reading", _TASKS_PER_SLOT * workspace.budget.slots, workspace.setting)
        tally = sum(reading.run(workspace, _tally), _Tally())
    origin, placed = cloud.origin, len(tally.landmarks.hashes) > 0
    labels = {name: cloud.attrs.get(name) for name in ("crs", "up", "render_mode")}
    return {
        "kind": "cloud",
        "count": tally.count,
        "sh_degree": COEFFS_BY_DEGREE.index(cloud.coeffs),
        "origin": origin and list(origin),
        **{name: None if value is None else str(value) for name, value in labels.items()},
        "bounds": _box(tally.bounds, origin) if placed else None,
        "bulk_bounds": _box(tally.landmarks.grid()[:6], origin) if placed else None,
        "invalid": tally.count - tally.opacity.summary.count,
        "opacity": _figures(tally.opacity),
        "scale": _figures(tally.scale),
        "extra_variables": cloud.extras,
    }


@dataclass(frozen=True)
class _Tally:
    count: int = 0
    bounds: Array = field(default_factory=lambda: np.repeat([np.inf, -np.inf], 3))
    landmarks: Landmarks = field(default_factory=Landmarks.none)
    opacity: LogHistogram = field(default_factory=LogHistogram)
    scale: LogHistogram = field(default_factory=LogHistogram)

    def __add__(self, other: "_Tally") -> "_Tally":
        both = np.array([self.bounds, other.bounds])
        return _Tally(
            self.count + other.count,
            np.concatenate([both.min(axis=0)[:3], both.max(axis=0)[3:]]),
            self.landmarks.merged(other.landmarks),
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
            self.landmarks.including(block["position"], rows),
            self.opacity + LogHistogram.of(opacity_in(block)[valid]),
            self.scale + LogHistogram.of(scale_in(block)[valid]),
        )


def _tally(blocks: Iterator[Block], starts: list[int]) -> _Tally:
    tally = _Tally()
    for block in blocks:
        tally = tally.including(block)
        del block  # Or it is held while the next is read.
    return tally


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
