"""`reproject`: move a cloud to another CRS."""

from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.columns import mapped
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array, Block, coeffs_of
from splatflow.place.crs import check_area, checked_crs, degrees_of, same_crs
from splatflow.place.route import Route, checked_offset
from splatflow.place.tangent import TangentRoute
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.harmonics import harmonics_matrix, rotated_harmonics
from splatflow.splats.edits.motion import Motion, matrix_of
from splatflow.splats.edits.turning import in_world_axes
from splatflow.splats.frames import labelled
from splatflow.splats.limits import moved_limits, with_limits

# In a CRS's units: for a derivative, for the change of one, and the reach of that change.
_STEP, _STRIDE, _REACH = 10.0, 1000.0, 300_000.0


@on_datasets
def reproject(cloud: Cloud, crs: str, *, height_offset: float | None = None) -> Cloud:
    """Move a cloud from its own CRS to another. Lazy, and needs the extra `crs`.

    Centres move exactly. Orientations, sizes and harmonics follow the map's turn and scale.

    Args:
        crs: A code such as "EPSG:32633", or PROJ or WKT text. One with no vertical part has
            heights above the ellipsoid, in the map's unit.
        height_offset: Metres to add to heights, in place of PROJ's conversion between a geoid and
            the ellipsoid. That needs a grid, and is refused without one.

    >>> cloud = splatflow.open_cloud("scan.ply", crs="EPSG:32632")
    >>> site = splatflow.transform(cloud, translate=(691_000, 5_335_000, 0))
    >>> splatflow.reproject(site, "EPSG:32633").attrs["crs"]
    'EPSG:32633'
    """
    target, offset = checked_crs(crs), checked_offset(height_offset)
    if cloud.is_made_up:
        return cloud
    source, cloud = crs_of(cloud), labelled(in_world_axes(cloud), heading=None)
    if not cloud.has_known_place or (not offset and same_crs(source, target)):
        return labelled(cloud, crs=target)
    return Reprojection.of(cloud, target, offset).of_cloud(cloud)


def crs_of(cloud: Cloud) -> str:
    if (crs := cloud.attrs.get("crs")) is None:
        which = cloud.inputs[0] if cloud.inputs else "The cloud"
        raise SplatflowError(f"{which} has no CRS. Name the one that it is in with --crs.")
    return checked_crs(crs, "cloud's CRS")


def place_on_earth(cloud: Cloud) -> tuple[float, float]:
    """Return the rough longitude and latitude of its origin, or refuse a CRS that cannot be its."""
    place = degrees_of(crs := crs_of(cloud), np.array(cloud.origin or (0.0, 0.0, 0.0)))
    if cloud.origin is None:
        advice = "Its coordinates are near zero, so they may be local and not a map's."
        check_area(crs, *place, advice, strict=True)
    check_area(crs, *place, "Check that this is the CRS that it is in.")
    return place


@dataclass(frozen=True)
class Reprojection:
    """A change of CRS. Shapes follow its Jacobian at the origin, and how that varies.

    It takes positions that are along the axes of their CRS.
    """

    route: Route | TangentRoute
    departure: Array
    arrival: Array
    """The old origin and the new one."""
    derivative: Array
    slopes: Array
    """A turn about x, y and z, and a log of scale, for each unit along each axis."""

    @classmethod
    def of(cls, cloud: Cloud, target: str, height_offset: float | None) -> "Reprojection":
        source, origin = crs_of(cloud), np.array(cloud.origin or (0.0, 0.0, 0.0))
        check_area(target, *place_on_earth(cloud), "Choose a CRS for that place.")
        return cls.along(Route.of(source, target, height_offset, origin), origin)

    @classmethod
    def along(cls, route: Route | TangentRoute, origin: Array) -> "Reprojection":
        stations = origin + _STRIDE * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
        around = stations[:, None, None] + _STEP * np.array([np.eye(3), -np.eye(3)])
        points = route(around.reshape(-1, 3)).reshape(around.shape)
        if not np.isfinite(points).all():
            raise SplatflowError(f"The cloud has no place in {route.target:.60}. Choose another.")
        derivatives = (points[:, 0] - points[:, 1]).transpose(0, 2, 1) / (2 * _STEP)
        here, *others = (Motion.like(each)[0] for each in derivatives)
        turns = np.array([here.turn.T @ other.turn for other in others])
        angles = (turns - turns.transpose(0, 2, 1))[:, [2, 0, 1], [1, 2, 0]] / 2
        changes = np.column_stack([angles, np.log([other.scale for other in others])])
        slopes = (changes[:3] - changes[3:]).T / (2 * _STRIDE)
        return cls(route, origin, route(origin[None])[0].round(), derivatives[0], slopes)

    def of_cloud(self, cloud: Cloud) -> Cloud:
        names = [name for name in cloud.variables if name in ("log_scale", "rotation", "sh_rest")]
        shapes = cloud.mapped(self.of_shapes, ["position", *names], object)
        columns = {
            name: mapped(itemgetter(name), [shapes], np.float32, shape=cloud.columns[name].shape)
            for name in names
        }
        position = cloud.columns["position"]
        columns["position"] = mapped(self.of_positions, [position], np.float32, shape=(3,))
        limits = moved_limits(position, self.of_positions)
        moved = with_limits(cloud.with_columns(**columns), limits)
        linear = np.column_stack([self.derivative, np.zeros(3)])
        outlines = tuple(each.moved(linear, self.of_positions) for each in cloud.outlines)
        moved = replace(moved, origin=tuple(self.arrival.tolist()), outlines=outlines)
        return labelled(moved, crs=self.route.target, position_step=None)

    def of_block(self, block: Block) -> Block:
        return block | self.of_shapes(block) | {"position": self.of_positions(block["position"])}

    def of_positions(self, position: Array) -> Array:
        with np.errstate(all="ignore"):
            moved = self.route(position + self.departure) - self.arrival
            if not np.isfinite(moved).all():
                lost = np.flatnonzero(~np.isfinite(moved).all(axis=1))
                if (np.abs(position[lost]).max(axis=1) < _REACH).any():
                    raise SplatflowError(
                        f"PROJ cannot take some splats from {self.route.source:.60} to "
                        f"{self.route.target:.60}. Every worker needs the same grids."
                    )
                # A sky can lie past the edge of a map.
                moved[lost] = np.einsum("ij,nj->ni", self.derivative, position[lost])
            return moved.astype(np.float32)

    def of_shapes(self, block: Block) -> Block:
        along = np.nan_to_num(block["position"].T).clip(-_REACH, _REACH)
        slopes = self.slopes.astype(np.float32)
        *angles, growth = (a * along[0] + b * along[1] + c * along[2] for a, b, c in slopes)
        (w, x, y, z), (i, j, k) = block["rotation"].T, (angle / 2 for angle in angles)
        with np.errstate(all="ignore"):
            turned = [
                w - (i * x + j * y + k * z),
                x + (i * w + j * z - k * y),
                y + (j * w + k * x - i * z),
                z + (k * w + i * y - j * x),
            ]
            shapes = {
                "log_scale": block["log_scale"] + growth[:, None],
                "rotation": np.column_stack(turned),
            }
            if coeffs := coeffs_of(block):
                shapes["sh_rest"] = rest = block["sh_rest"].copy()
                for angle, rate in zip(angles, _rates(coeffs), strict=True):
                    change = rotated_harmonics(block["sh_rest"], rate)
                    change *= angle[:, None, None]
                    rest += change
        motion, stretch = Motion.like(self.derivative)
        return motion.of_block(shapes, stretch)


@lru_cache
def _rates(coeffs: int) -> list[Array]:
    """Return how fast harmonics change as they turn about each axis."""
    degree, half = COEFFS_BY_DEGREE.index(coeffs), 0.005
    turns = (matrix_of(np.array([1, *axis])) for axis in np.tan(half) * np.eye(3))
    ahead = (harmonics_matrix(turn, degree) for turn in turns)
    return [(matrix - matrix.T) / np.float32(4 * half) for matrix in ahead]
