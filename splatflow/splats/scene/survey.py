"""The scene survey: what one sample tells of a scan. Each fact is worked out when asked for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from splatflow.core import progress
from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up, checked_axis, direction_of, nearest_axis, turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import up_direction
from splatflow.splats.scene.floor import Floor, find_floor
from splatflow.splats.scene.grid import quantiles_by_square
from splatflow.splats.scene.occupancy import Occupancy
from splatflow.splats.scene.planes import Facets, frame_around
from splatflow.splats.scene.sample import BODY_TAIL, Sample, sampling, trimmed
from splatflow.splats.scene.standpoints import (
    Standpoint,
    choose_centre,
    choose_standpoints,
    free_places,
)
from splatflow.splats.scene.verticals import FLAT

_FEWEST_POINTS, _MOST_POINTS = 512, 65_536
_USUAL = "-y", "z", "y"
# An end of an object, as a share of its height, and how much broader it must be to be its base.
_END, _BROADER = 0.15, 4
# What stands on a floor is one object if it is this tall against its longer side, and this narrow
# against the floor.
_TALL, _NARROW = 0.6, 0.8
# Taken on foot, a site's highest splats are this many times as large as its lower half.
_COARSER_ALOFT = 1.6
_EYE_IN_A_STOREY, _GROUND_SQUARES, _LEAST_CONTENTS = 0.56, 20, 0.03


@dataclass(frozen=True)
class Scene:
    """Points and directions are in the cloud's positions, without its origin."""

    dense: Sample
    stated_up: Up | None = None
    is_place: bool = False
    """Whether the user takes it for one. A narrow, bare room is otherwise a box."""

    @property
    def sample(self) -> Sample:
        return self.dense.sparse

    @cached_property
    def evident_floor(self) -> Floor | None:
        """The floor as the splats and any stated up show it, with no guess."""
        return self._floor_under(self.stated_up)

    @cached_property
    def likely_up(self) -> Up:
        """The stated up, or else the one guess that every output shares."""
        if self.stated_up:
            return self.stated_up
        if (floor := self.evident_floor) and not floor.doubt:
            axis = nearest_axis(floor.axes[2])
            # An object may as well hang on a wall, which a trainer leaves across z or x.
            if axis in _USUAL or not self._is_compact(floor):
                return axis
        elif floor:
            for rival in floor.rivals:
                if (axis := nearest_axis(rival.up)) in _USUAL[: 2 + rival.shows_up]:
                    return axis
        return "z" if self._is_flat("z") else self._likely_y()

    @property
    def up(self) -> Up:
        """The same, for a result that depends on it. It tells the user of a guess."""
        if not self.stated_up:
            progress.note_once(f"Guessed that {self.likely_up} is up. If it is not, give --up.")
        return self.likely_up

    @cached_property
    def floor(self) -> Floor | None:
        found = self.evident_floor
        if found and not self.stated_up and nearest_axis(found.axes[2]) != self.likely_up:
            return self._floor_under(self.likely_up)
        return found

    @property
    def as_place(self) -> "Scene":
        return self if self.floor else self._as_place

    @cached_property
    def _as_place(self) -> "Scene":
        return Scene(self.dense, self.likely_up, is_place=True)

    @cached_property
    def kind(self) -> Literal["object", "interior", "site"]:
        if self.floor is None:
            return "site" if self._is_flat(self.likely_up) else "object"
        if self.floor.storey:
            return "interior" if self._has_contents(self.floor) else "object"
        return "object" if self._is_compact(self.floor) else "site"

    @cached_property
    def is_walked(self) -> bool:
        """Whether it was scanned from among its parts. Splats then grow with their height."""
        if self.kind != "site" or not self.floor:
            return self.kind == "interior"
        heights, sizes = self._heights, self._solid.sparse.longest
        middle, aloft = np.quantile(heights, [0.5, 0.85])
        high, low = sizes[heights >= aloft], sizes[heights <= middle]
        return bool(np.median(high) > _COARSER_ALOFT * np.median(low))

    @cached_property
    def eye_height(self) -> float:
        """Scans have no known unit. But their finest splats reach up to about the cameras."""
        assert self.floor
        sizes = self._solid.sparse.longest
        finest = float(np.quantile(self._heights[sizes <= np.median(sizes)], 0.8))
        if storey := self.floor.storey:
            return min(max(finest, 0.15 * storey), _EYE_IN_A_STOREY * storey)
        return finest

    @cached_property
    def standpoints(self) -> list[Standpoint]:
        """The free places at eye height from which it is seen well, best first."""
        return choose_standpoints(*self._space) if self._space else []

    @property
    def free_places(self) -> Array:
        """Eyes that are spread over all of its standing room."""
        return free_places(*self._space) if self._space else np.empty((0, 3))

    @cached_property
    def centre(self) -> Standpoint | None:
        """The free place from which to look all around."""
        return choose_centre(*self._space) if self._space else None

    @cached_property
    def _space(self) -> tuple[Occupancy, Array, bool] | None:
        if not self.floor or self._is_compact(self.floor) or not self.eye_height > 0:
            return None
        space = Occupancy.of(self.dense.subject, self.floor, self.eye_height)
        return space, self.floor.axes, bool(self.floor.storey)

    @property
    def is_seen_from_inside(self) -> bool:
        return self.is_walked and bool(self.standpoints)

    def _is_flat(self, up: Up) -> bool:
        from_above = turned(frame_around(direction_of(up)), self.sample.subject.position)
        sides = np.ptp(trimmed(from_above, BODY_TAIL), axis=0)
        return bool(sides[2] < FLAT * sides[:2].min())

    @cached_property
    def _facets(self) -> Facets:
        subject = self.dense.subject
        return Facets.of(subject.position[:_MOST_POINTS], subject.opacity[:_MOST_POINTS])

    @cached_property
    def _solid(self) -> Sample:
        return self.dense.subject.part(self._facets.solid)

    @cached_property
    def _heights(self) -> Array:
        """Of the subject's splats, over the ground around each."""
        assert self.floor
        points = turned(self.floor.axes, self._solid.sparse.position)
        side = np.sqrt(np.ptp(trimmed(points, 0.05), axis=0)[:2].prod()) / _GROUND_SQUARES
        square, (ground,) = quantiles_by_square(points, side or 1.0, [0.03])
        return np.asarray(points[:, 2] - ground[square])

    def _floor_under(self, up: Up | None) -> Floor | None:
        if len(self.dense.subject.position) < _FEWEST_POINTS:
            return None
        return find_floor(
            self._solid, self._facets, direction_of(up) if up else None, self.is_place
        )

    def _is_compact(self, floor: Floor) -> bool:
        points = turned(floor.axes, self._solid.sparse.position) - (0, 0, floor.height)
        top = np.quantile(points[:, 2], 0.99)
        if floor.storey or not len(standing := points[points[:, 2] > _END * top]):
            return False
        low, high = trimmed(standing, 0.1)
        side, whole = (high - low)[:2].max(), np.ptp(trimmed(points, 0.05), axis=0)[:2].max()
        return bool(high[2] > _TALL * side and side < _NARROW * whole)

    def _has_contents(self, floor: Floor) -> bool:
        """Whether furniture or partitions tell its rooms from the inside of a closed box."""
        points = turned(floor.axes, self._solid.sparse.position)
        low, high = trimmed(points, BODY_TAIL)
        offsets = abs(points - (low + high) / 2) / (high - low).clip(1e-30)
        between = offsets[offsets[:, 2] < 0.4, :2]
        return bool((between < 0.4).all(axis=1).sum() > _LEAST_CONTENTS * len(between))

    def _likely_y(self) -> str:
        """Trainers take their axes from a camera, whose y points down, but a broad base is down."""
        points, (low, high) = self.sample.subject.position, self.sample.body
        end = _END * (high - low)[1]
        ends = points[:, 1] <= low[1] + end, points[:, 1] >= high[1] - end
        at_low, at_high = (points[end, ::2].std(axis=0).prod() for end in ends)
        return "y" if at_low > _BROADER * at_high else "-y"


def surveying(cloud: Cloud, context: PlanContext, up: Up | None) -> Plan[Scene]:
    """Plan the one pass of a survey. `up` is what `known_up` gives."""
    plan = sampling(cloud, context, dense=True)
    return Plan([plan], lambda workspace: Scene(plan.run(workspace), up))


def known_up(cloud: Cloud, up: object = None) -> Up | None:
    """Return the axis that the user or else the cloud says points up, if either does."""
    if up is not None:
        return checked_axis(up)
    if (upward := up_direction(cloud)) is None:
        return None
    x, y, z = upward.tolist()
    return nearest_axis(upward) if abs(upward).max() == 1 else (x, y, z)
