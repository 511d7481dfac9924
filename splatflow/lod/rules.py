"""The reference view and the limits that an asset is judged by. The command line imports this."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.records import Option


def _limit(default: float, meaning: str, *, zero_allowed: bool = True) -> Any:
    return field(default=default, metadata={"meaning": meaning, "zero_allowed": zero_allowed})


@dataclass(frozen=True, kw_only=True)
class LodRules:
    """The view in which sizes are projected, and the limits that `check_lod` applies.

    The first seven fields are the properties of the AssetStats batch command. Angles are in
    radians, and a cover is a node's longest side as a share of the screen's height.

    >>> rules = LodRules(reference_screen_size=2160, per_level_min_triangle_increase=2)
    >>> rules.split_point_screen_cover_max
    2.0
    """

    reference_field_of_view: float = _limit(
        math.pi / 4, "vertical field of view, in radians", zero_allowed=False
    )
    reference_screen_size: float = _limit(1000.0, "screen height, in pixels", zero_allowed=False)
    split_point_screen_cover_min: float = _limit(
        0.5, "least share of the screen's height that a node may fill at a transition"
    )
    split_point_screen_cover_max: float = _limit(
        2.0, "greatest share of the screen's height that a node may fill at a transition"
    )
    split_point_screen_cover_furthest_split_max: float = _limit(
        0.2, "greatest share that the coarsest level may fill when it gives way"
    )
    split_point_min_triangle_edge_length: float = _limit(
        10.0, "least mean longest edge, in pixels, when a tile gives way to finer ones"
    )
    per_level_min_triangle_increase: float = _limit(
        1.5, "least growth in triangles or splats from a tile to its children"
    )
    max_triangles_per_tile: float = _limit(500_000.0, "most triangles that one tile may draw")
    bounding_volume_tolerance: float = _limit(
        0.01, "how far content may leave its bounding volume, as a share of the longest side"
    )
    max_screen_space_error: float = _limit(
        16.0, "3D Tiles: the error, in pixels, at which the viewer refines", zero_allowed=False
    )
    lod_base_distance: float = _limit(
        5.0, "streamed SOG: the distance up to which the finest level is drawn", zero_allowed=False
    )
    lod_multiplier: float = _limit(
        3.0, "streamed SOG: the ratio of each switching distance to the last", zero_allowed=False
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            value, zero_allowed = getattr(self, each.name), each.metadata["zero_allowed"]
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and 0 <= value < 1e30 and (zero_allowed or value > 1e-30)):
                raise SplatflowError(
                    f"{each.name} is {value!r:.40}, and must be a finite number "
                    f"{'of 0 or more' if zero_allowed else 'above 0'}."
                )
            object.__setattr__(self, each.name, float(value))
        if self.reference_field_of_view >= math.pi:
            raise SplatflowError(
                f"reference_field_of_view is {self.reference_field_of_view:g}, but it is in "
                f"radians and must be under π. For that many degrees, give "
                f"{math.radians(self.reference_field_of_view):.4f}."
            )
        if self.split_point_screen_cover_min > self.split_point_screen_cover_max:
            raise SplatflowError(
                f"split_point_screen_cover_min is {self.split_point_screen_cover_min:g}, above "
                f"split_point_screen_cover_max, {self.split_point_screen_cover_max:g}. "
                "Lower the first or raise the second."
            )
        if self.lod_multiplier <= 1:
            raise SplatflowError(f"lod_multiplier is {self.lod_multiplier:g}, and must be above 1.")


AUDIT = Option(
    "statistics",
    "audit the levels, and write stats.json and report.html beside them",
    flag="--stats",
    type=bool | LodRules,
)


def property_name(field_name: str) -> str:
    """Return a field's name as batch files and `stats.json` spell it."""
    first, *others = field_name.split("_")
    return first + "".join(word.capitalize() for word in others)


def rules_or_default(rules: object) -> LodRules:
    if rules is not None and not isinstance(rules, LodRules):
        raise SplatflowError(f"rules must be a splatflow.LodRules, not {rules!r:.80}.")
    return rules or LodRules()


def rules_asked_by(statistics: object) -> LodRules | None:
    """Return the rules that a writer's `statistics` names, or None for no audit."""
    if isinstance(statistics, LodRules):
        return statistics
    if not isinstance(statistics, bool | None):
        raise SplatflowError(
            f"statistics must be True, False or a LodRules, not {statistics!r:.60}."
        )
    return LodRules() if statistics else None
