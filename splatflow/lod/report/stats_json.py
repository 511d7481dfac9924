"""`stats.json`: the tree of LOD and geometry nodes that the AssetStats command defines."""

import dataclasses
import json
import math
from typing import Any

from splatflow.lod.judge.costs import Cost, ViewCost
from splatflow.lod.judge.findings import Cause
from splatflow.lod.judge.transitions import pixels_per_unit
from splatflow.lod.measure.textures import TEXTURE_COUNTS
from splatflow.lod.report.result import Audit
from splatflow.lod.rules import NODE_OF_RULE, property_name

MOST_PROBLEMS_LISTED = 1000

# Each projected summary, with the power of length that it is measured in.
_PROJECTED = {"triangle_area": 2, "triangle_min_edge": 1, "triangle_max_edge": 1, "splat_size": 1}
_COUNTS = (
    "triangle_count",
    "degenerate_triangle_count",
    "point_count",
    "splat_count",
    "byte_count",
    "primitive_count",
    "geometry_gpu_bytes",
    "missing_texture_count",
    *TEXTURE_COUNTS,
)


def stats_json(audit: Audit) -> bytes:
    finer: list[dict[str, Any]] = []
    for level in reversed(range(audit.tables.level_count)):
        near, far = audit.distances(level)
        span = {"minDistance": _finite(near), "maxDistance": _finite(far)}
        lod = {"lod": audit.lod(level)} if audit.tables.is_sog else {}
        bounds = _bounds(audit, level, "node")
        node = {"level": level, **lod, "files": audit.files[level], **span, "lodNodeBounds": bounds}
        node |= _issues(audit, level, "lod")
        finer = [node | {"children": [span | _geometry(audit, level, near), *finer]}]
    problems = audit.problems
    heading = {
        "source": audit.tables.name,
        "format": audit.tables.kind,
        "complete": not problems,
        **({"missing": problems[:MOST_PROBLEMS_LISTED]} if problems else {}),
        "properties": {property_name(k): v for k, v in dataclasses.asdict(audit.rules).items()},
        "causes": [_cause(audit, cause) for cause in audit.verdict.causes],
        "views": [_view(view) for view in audit.viewer.views],
    }
    return (json.dumps(heading | finer[0], indent=2, allow_nan=False) + "\n").encode()


def _cause(audit: Audit, cause: Cause) -> dict[str, Any]:
    return {
        "ids": cause.rules,
        "levels": cause.levels,
        "fault": cause.fault,
        "share": _finite(round(cause.share, 4)),
        "summary": cause.summary,
        "worst": [offender.detail for offender in cause.worst],
        "advice": cause.advice,
        "tiles": audit.tables.tiles["name"][cause.rows].tolist(),
    }


def _view(view: ViewCost) -> dict[str, Any]:
    def keyed(cost: Cost) -> dict[str, int]:
        return {property_name(name): value for name, value in cost._asdict().items()}

    camera = {name: list(map(_finite, getattr(view, name))) for name in ("eye", "target", "up")}
    first = {"firstPicture": keyed(view.first_picture)}
    return {"name": view.name, **camera, **keyed(view.cost), **first}


def _geometry(audit: Audit, level: int, near: float) -> dict[str, Any]:
    levels = audit.tables.levels
    powers = {name: power for name, power in _PROJECTED.items() if f"{name}_mean" in levels}
    node: dict[str, Any] = {"modelBounds": _bounds(audit, level, "model")}
    node |= {property_name(name): int(levels[name][level]) for name in _COUNTS if name in levels}
    node |= {property_name(name): _summary(audit, level, name) for name in powers}
    if 0 < near < math.inf:
        scale = float(pixels_per_unit(near, audit.rules))
        node["pixels"] = {"screenDistance": near} | {
            property_name(name): _summary(audit, level, name, math.prod([scale] * power))
            for name, power in powers.items()
        }
    return node | _issues(audit, level, "geometry")


def _bounds(audit: Audit, level: int, noun: str) -> dict[str, Any]:
    count = int(audit.tables.levels[f"{noun}_count"][level])
    return {"count": count, **_summary(audit, level, f"{noun}_size")}


def _summary(audit: Audit, level: int, name: str, scale: float = 1.0) -> dict[str, float | None]:
    keys = {"mean": "mean", "minValue": "min", "maxValue": "max"}
    levels = audit.tables.levels
    return {
        key: _finite(float(levels[f"{name}_{part}"][level]) * scale) for key, part in keys.items()
    }


def _issues(audit: Audit, level: int, node: str) -> dict[str, Any]:
    issues = [
        {"id": finding.id, "severity": finding.severity, "what": finding.what}
        for finding in audit.findings
        if finding.level == level and NODE_OF_RULE[finding.id] == node
    ]
    return {"issues": issues} if issues else {}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
