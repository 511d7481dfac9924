"""How much a finding adds to the cost of the views: a share to rank by, and a sentence."""

from typing import NamedTuple

from splatflow.core.arrays import Array
from splatflow.core.sizes import format_size
from splatflow.lod.judge.costs import Cost, ViewCost, Viewer

MEASURES = {
    "requests": "requests",
    "bytes": "bytes",
    "triangles": "triangles",
    "points": "points",
    "splats": "splats",
    "draw_calls": "draw calls",
    "gpu_bytes": "GPU memory",
}
_OF_DRAWN_TILES = ("triangles", "points", "splats", "draw_calls")


class CostImpact(NamedTuple):
    share: float = 0.0
    """The most that mending it takes off a view's cost. Negative if it only adds."""
    words: str = ""


def amount(cost: Cost, measure: str) -> str:
    value: int = getattr(cost, measure)
    return format_size(value) if measure.endswith("bytes") else f"{value:,}"


def cost_share(
    viewer: Viewer, measure: str, excess: Array, subject: str = "The excess is"
) -> CostImpact:
    """Return the largest share of a view's cost that some amount in each tile makes up."""

    def share_of(view: ViewCost) -> float:
        chosen = view.drawn if measure in _OF_DRAWN_TILES else view.loaded
        return min(float(excess[chosen].sum()) / max(int(getattr(view.cost, measure)), 1), 1)

    view = max(viewer.views, key=lambda each: (round(share_of(each), 2), each.cost.bytes))
    if not (share := share_of(view)):
        return CostImpact()
    whole = f"{MEASURES[measure]} of the view '{view.name}' ({amount(view.cost, measure)})"
    return CostImpact(
        share, f"{subject} {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the {whole}."
    )


def effect(viewer: Viewer, after: list[Cost]) -> CostImpact:
    """Tell what a change does to the view whose bytes it alters most."""
    changed = [pair for pair in zip(viewer.views, after, strict=True) if pair[0].cost != pair[1]]
    if not changed:
        return CostImpact(0, "That changes the cost of none of the views.")
    ratios = [(cost.bytes + 1) / (view.cost.bytes + 1) for view, cost in changed]
    view, cost = changed[max(range(len(ratios)), key=lambda at: max(ratios[at], 1 / ratios[at]))]
    changes = ", ".join(
        f"{noun} from {amount(view.cost, measure)} to {amount(cost, measure)}"
        for measure, noun in MEASURES.items()
        if getattr(view.cost, measure) != getattr(cost, measure)
    )
    return CostImpact(
        1 - min(ratios), f"In the view '{view.name}' that takes {changes or 'other tiles'}."
    )
