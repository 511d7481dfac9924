"""The reference view and the limits that an asset is judged by. The command line imports this."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from typing import Any, Literal, get_args

from splatflow.core.arguments import choice, number_between
from splatflow.core.errors import SplatflowError
from splatflow.core.records import Option, Step

FailOn = Literal["never", "faults", "strict", "any"]
MOST_CAMERAS = 16
STATS_NAME, REPORT_NAME = AUDIT_FILES = "stats.json", "report.html"

# Each rule in the order of reports, and the kind of node that `stats.json` lists it under.
NODE_OF_RULE = {
    "MissingContent": "geometry",
    "DamagedTexture": "geometry",
    "UnknownTextureFormat": "geometry",
    "ContentOutsideBoundingVolume": "geometry",
    "ContentOutsideAncestorVolume": "geometry",
    "TilesetErrorTooSmall": "lod",
    "EmptyTileErrorTooSmall": "lod",
    "GeometricErrorAbsent": "lod",
    "TooManyTrianglesInTile": "geometry",
    "GeometricErrorNotDecreasing": "lod",
    "ZeroGeometricErrorWithChildren": "lod",
    "TooManyPointsInTile": "geometry",
    "TooManySplatsInTile": "geometry",
    "TooManyDrawCallsInTile": "geometry",
    "TexturesTooLarge": "geometry",
    "TexturesNotReduced": "geometry",
    "TooManyChildren": "lod",
    "BoundingVolumeTooLoose": "lod",
    "NearScreenCoverAtCoarsestLodTooBig": "lod",
    "NearScreenCoverOutOfRange": "lod",
    "FarScreenCoverOutOfRange": "lod",
    "TriangleMeanMaxEdgeTooSmall": "geometry",
    "TooLittleTriangleIncrease": "geometry",
}
RULES = tuple(NODE_OF_RULE)


def _limit(default: float, meaning: str, *, zero_allowed: bool = True) -> Any:
    return field(default=default, metadata={"meaning": meaning, "zero_allowed": zero_allowed})


@dataclass(frozen=True, kw_only=True)
class LodRules:
    """The view in which sizes are projected, and the limits that `check_lod` applies.

    The first seven fields are the properties of the AssetStats batch command. Angles are in
    radians, and a cover is a node's longest side as a share of the screen's height.

    Args:
        ignore: The ids of rules to leave out.
        fail_on: Which findings have `fails` set, and make a command exit with status 1: ``"never"``
            none, ``"faults"`` the faults, and ``"any"`` or ``"strict"`` all.
        cameras: The views to cost in place of the three usual ones. Each is the x, y and z of the
            eye in world space, and then those of its target unless that is the asset's centre.
        geographic_cameras: The same as longitude and latitude in degrees, and height above the
            WGS 84 ellipsoid.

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
        0.2, "greatest share that the coarsest level may fill when it refines"
    )
    split_point_min_triangle_edge_length: float = _limit(
        10.0, "least mean longest edge, in pixels, when a tile refines"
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
    reference_aspect_ratio: float = _limit(
        16 / 9, "the screen's width over its height", zero_allowed=False
    )
    max_points_per_tile: float = _limit(500_000.0, "most points or splats that one tile may draw")
    max_draw_calls_per_tile: float = _limit(50.0, "most draw calls that one tile may make")
    max_texture_megabytes_per_tile: float = _limit(
        64.0, "most GPU memory, in MB, that the textures of one tile may take"
    )
    max_children_per_tile: float = _limit(
        100.0, "3D Tiles: most tiles with content that may follow one tile"
    )
    max_volume_to_content_ratio: float = _limit(
        2.5, "3D Tiles: how many times as wide as its content a bounding volume may be"
    )
    ignore: Sequence[str] = ()
    fail_on: FailOn = "never"
    cameras: Sequence[Sequence[float]] = ()
    geographic_cameras: Sequence[Sequence[float]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "ignore", _rule_ids(self.ignore))
        choice("fail_on", self.fail_on, get_args(FailOn))
        for name in ("cameras", "geographic_cameras"):
            object.__setattr__(self, name, _cameras(name, getattr(self, name)))
        for each in limit_fields():
            least = 0 if each.metadata["zero_allowed"] else 1e-30
            value = number_between(each.name, getattr(self, each.name), least, 1e30)
            object.__setattr__(self, each.name, value)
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


def limit_fields() -> list[Field[Any]]:
    """Return the fields of `LodRules` that are numbers."""
    return [each for each in fields(LodRules) if each.metadata]


def fails(is_fault: bool, fail_on: FailOn) -> bool:
    return is_fault if fail_on == "faults" else fail_on != "never"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _rule_ids(given: object) -> tuple[str, ...]:
    ids = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for rule in ids:
        choice("rule to ignore", rule, RULES)
    return tuple(rule for rule in RULES if rule in ids)


def _cameras(name: str, given: Any) -> tuple[tuple[float, ...], ...]:
    try:
        cameras = [tuple(camera) for camera in given]
    except TypeError:
        raise SplatflowError(
            f"{name} is {given!r:.60}, and must be a list of cameras such as [[0, -90, 40]]."
        ) from None
    if len(cameras) > MOST_CAMERAS:
        raise SplatflowError(f"{name} has {len(cameras):,}, past the limit of {MOST_CAMERAS}.")
    for camera in cameras:
        if len(camera) not in (3, 6) or not all(_is_number(n) and -1e30 < n < 1e30 for n in camera):
            raise SplatflowError(
                f"{name} has {camera!r:.80}. A camera is 3 finite numbers for the eye, or 6 for "
                "the eye and its target."
            )
        if camera[:3] == camera[3:]:
            raise SplatflowError(f"{name} has {camera!r:.80}, whose eye is at its target.")
        if name != "cameras" and max(map(abs, camera[1::3])) > 90:
            raise SplatflowError(
                f"{name} has {camera!r:.80}, with a latitude beyond 90°. Longitude comes first."
            )
    return tuple(tuple(map(float, camera)) for camera in cameras)


AUDIT = Option(
    "statistics",
    "audit the levels, and write stats.json and report.html beside them",
    flag="--stats",
    type=bool | LodRules,
)


LOD_STATS = Step(
    "lod_stats",
    ".lod.audit:audit_job",
    takes=None,
    gives=None,
    text=".lod.report.result:audit_text",
    writes=AUDIT_FILES,
    plans_slowly=True,
    reads="source",
    contacts="allow_hosts",
)

REPAIR_TILESET = Step(
    "repair_tileset",
    ".lod.repair.job:repair_job",
    takes=None,
    gives=None,
    text=".lod.repair.changes:repair_text",
    reads_as=LOD_STATS.name,
    plans_slowly=True,
    reads="source",
    contacts="allow_hosts",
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
        if statistics.fail_on != "never":
            raise SplatflowError(
                "statistics cannot have fail_on, since findings do not stop a writer. Audit the "
                "output with `splatflow lod-stats` or a lod_stats step."
            )
        return statistics
    if not isinstance(statistics, bool | None):
        raise SplatflowError(
            f"statistics must be True, False or a LodRules, not {statistics!r:.60}."
        )
    return LodRules() if statistics else None
