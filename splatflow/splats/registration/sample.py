"""The sample of a scan that registration works on. Neither order nor chunking changes it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import SH_C0, Array, Block, opacity_of
from splatflow.splats.cloud import ENVIRONMENT, Cloud
from splatflow.splats.scan import Scan
from splatflow.splats.scene.sample import UNUSABLE, hashes_of, sampled_names
from splatflow.splats.sort.records import kept_rows

SAMPLED, FEWEST = 2**19, 2000

_ROW = np.dtype([("priority", "f8"), ("weight", "f4"), ("half", "?"), ("values", "f4", 6)])
_HEAVIEST = 2


class Ball(NamedTuple):
    middle: Array
    radius: float

    def holds(self, points: Array) -> Array:
        return np.asarray(np.linalg.norm(points - self.middle, axis=1) < self.radius)


def sampling(cloud: Cloud, context: PlanContext, name: str) -> Plan[list[Array]]:
    """Plan two halves that share no splat: rows of x, y, z, a weight, lightness and two hues."""
    held = 4 * min(cloud.count, SAMPLED) * _ROW.itemsize
    # Each task returns up to a whole sample, so there are few.
    tasks = min(context.budget.slots, 8)
    scan = Scan(cloud, [*sampled_names(cloud), "sh_dc"])
    plan = scan.plan(f"Sampling {name}", tasks, context, held)

    def run(workspace: Workspace, within: Ball | None = None) -> list[Array]:
        rows = _foremost(part.view(_ROW) for part in plan.run(workspace, _sampled, within))
        if len(rows) < FEWEST:
            raise SplatflowError(
                f"Cannot align: {name} has {len(rows):,} splats that show, and it takes "
                f"{FEWEST:,}. Place it with --control-points or --matrix."
            )
        return _halves(rows)

    return Plan([plan], run)


def _drawn(block: Block, least: float = 0.0) -> Array:
    """Return the splats whose priority is at least this: their weight, over a draw from 0 to 1.

    Opaque and large splats come first. They are what a scan looks like at every level of detail.
    """
    hashes = hashes_of(block, kept := kept_rows(block))
    a, b, c = block["log_scale"].take(kept, axis=0).T
    with np.errstate(all="ignore"):
        width = np.exp(np.maximum(a + np.maximum(b, c), b + c).clip(-120, 120) / 2)
        weight = opacity_of(block["opacity_logit"][kept]) * width
        priority = weight / (hashes.astype(np.float64) + 1)
    is_usable = (hashes != UNUSABLE) & (weight > 0)
    if ENVIRONMENT in block:
        is_usable &= ~block[ENVIRONMENT][kept]
    chosen = np.flatnonzero(is_usable & (priority >= least))
    rows = np.zeros(len(chosen), _ROW)
    rows["priority"], rows["weight"], rows["half"] = (
        at[chosen] for at in (priority, weight, hashes >> 8 & 1)
    )
    rows["values"] = np.hstack([block[n].take(kept[chosen], 0) for n in ("position", "sh_dc")])
    return rows


def _halves(rows: Array) -> list[Array]:
    colours = np.nan_to_num(0.5 + SH_C0 * rows["values"][:, 3:], nan=0.5).clip(0, 1)
    # Copies of a splat have one priority, whatever their colours.
    order = np.lexsort([colours.sum(axis=1), -rows["priority"]])[:SAMPLED]
    rows, (red, green, blue) = rows[order], colours[order].T
    # A splat too light to be sure of a place stands for those like it that got none.
    sure = rows["priority"][-1] * 2.0**63 * (len(rows) == SAMPLED)
    weight = rows["weight"].clip(sure, _HEAVIEST * max(sure, np.median(rows["weight"])))
    tints = (red + green + blue) / 3, red - blue, green - (red + blue) / 2
    points = np.column_stack([rows["values"][:, :3], weight, *tints]).astype(np.float32)
    return [points[rows["half"]], points[~rows["half"]]]


def _sampled(blocks: Iterator[Block], _: Sequence[int], within: Ball | None) -> Array:
    parts, least = [np.empty(0, _ROW)], 0.0
    for block in blocks:
        rows = _drawn(block, least)
        parts.append(rows[within.holds(rows["values"][:, :3])] if within else rows)
        del block  # Or it is held while the next is read.
        if sum(map(len, parts)) > 1.5 * SAMPLED:
            parts = [_foremost(parts)]
            least = parts[0]["priority"].min()
    return _foremost(parts).view(np.uint8)


def _foremost(parts: Iterable[Array]) -> Array:
    rows = np.concatenate([*parts])
    if len(rows) <= SAMPLED:
        return rows
    order = np.argpartition(-rows["priority"], SAMPLED - 1)
    return rows.take(order[:SAMPLED])
