"""`align_to`: lay a scan on a reference, and give it the reference's frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import switch
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.records import load
from splatflow.core.resources import Resources
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.place.crs import same_crs
from splatflow.place.frame import Frame
from splatflow.place.similarity import Similarity
from splatflow.splats.catalog.edits import REPROJECT
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import as_cloud, to_dataset
from splatflow.splats.edits.matrix import similarity_in
from splatflow.splats.edits.motion import Motion
from splatflow.splats.edits.transforms import LONGEST_SHIFT
from splatflow.splats.frames import frame_of, labelled
from splatflow.splats.registration.pyramid import Pyramid
from splatflow.splats.registration.sample import SAMPLED, Ball, sampling
from splatflow.splats.registration.verdict import doubt_of_scale, registered
from splatflow.storage.address import PathLike

if TYPE_CHECKING:
    import xarray as xr

_BYTES_PER_SAMPLE, _OWN_BYTES = 150, 60_000_000
_UNEVEN_UNITS, _SMALL_PART = 0.005, 0.5
_ANY_POSE = Similarity(np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]]), 2.0, np.ones(3))


@dataclass(frozen=True)
class Alignment:
    """How a scan was laid on its reference. Lengths are in the reference's unit."""

    matrix: Array
    """4 x 4, from the scan's world coordinates to the reference's, as `apply_matrix` takes it."""
    scale: float
    overlap: float
    """The share of the scan that lies on the reference."""
    reference_overlap: float
    residual: float
    """The median distance between their surfaces there."""
    uncertainty: float
    """The standard error of the scan's outer parts."""

    def __str__(self) -> str:
        return (
            f"Aligned by {_flag(self.matrix)}\nOverlap {self.overlap:.0%} of the scan and "
            f"{self.reference_overlap:.0%} of the reference; residual {self.residual:.2g}; "
            f"scale {self.scale:.6g}; uncertainty {self.uncertainty:.2g}."
        )


def align_to(
    cloud: "xr.Dataset",
    reference: "xr.Dataset",
    *,
    matrix: PathLike | Sequence[Sequence[float]] | Sequence[float] | None = None,
    from_here: bool | None = None,
    keep_scale: bool = False,
    resources: Resources | None = None,
) -> "xr.Dataset":
    """Turn, scale and shift a scan onto another that it overlaps, or refuse if that is in doubt.

    The pose is found by this call, and the move is lazy. The result has the reference's origin, CRS
    and up. Its `encoding["alignment"]` has the `matrix`, `scale`, `overlap`, `reference_overlap`,
    `residual` and `uncertainty`.

    Args:
        matrix: A rough start, as `apply_matrix` takes it. It settles any ambiguity.
        from_here: Whether the scan lies roughly on the reference already. By default it does
            after a `matrix`, or if both are on a map.
        keep_scale: Hold the scale of `matrix`, or else the scan's true size.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> import numpy as np
    >>> hills = splatflow.open_cloud("scan.ply")
    >>> x, y = np.random.default_rng(0).uniform(0, 9, (2, hills.sizes["splat"]))
    >>> hills["position"] = ("splat", "axis"), np.c_[x, y, np.sin(x * y / 6 + np.cos(y))]
    >>> moved = splatflow.transform(hills, scale=2, rotate=(0, 70, 40))
    >>> round(splatflow.align_to(moved, hills).encoding["alignment"].scale, 2)
    0.5
    """
    found: list[Alignment] = []
    clouds = as_cloud(cloud), as_cloud(reference)
    moved = to_dataset(_job(*clouds, matrix, from_here, keep_scale, found.append).run(resources))
    moved.encoding = {**moved.encoding, "alignment": found[0]}
    return moved


def aligning(
    cloud: Cloud,
    reference: Cloud,
    *,
    matrix: PathLike | Sequence[Sequence[float]] | Sequence[float] | None = None,
    from_here: bool | None = None,
    keep_scale: bool = False,
) -> Job[Cloud]:
    return _job(cloud, reference, matrix, from_here, keep_scale)


def _job(
    cloud: Cloud,
    reference: Cloud,
    matrix: Any,
    from_here: bool | None,
    keep_scale: bool,
    tell: Callable[[Alignment], None] = lambda _: None,
) -> Job[Cloud]:
    target, keep_scale = frame_of(reference), switch("keep_scale", keep_scale)
    both_placed = _is_placed(frame_of(cloud)) and _is_placed(target)
    if both_placed and matrix is None and not same_crs(frame_of(cloud).crs, target.crs):
        cloud = load(REPROJECT.function)(cloud, target.crs)
        progress.note_once(f"Moving the scan --to-crs {target.crs:.60}, the reference's, first.")
    source = frame_of(cloud)
    if source.crs and not target.crs and reference.has_known_place:
        warn(
            f"The reference has no CRS, so the result no longer has {source.crs:.60}. "
            "If the reference is on a map, convert it with --crs first."
        )
    # A matrix takes the positions of a scan that is not yet on its map as they are.
    frames = _Frames(source if _is_placed(source) else replace(source, crs=None), target)
    if matrix is None:
        given = frames.matrix_of(_Frames(source, target).pose_of(np.eye(4)))[:3]
    else:
        given = similarity_in(matrix)[0]
    start, ratio = frames.pose_of(given), frames.true_scale()
    scale = (ratio if matrix is None else start.scale) if keep_scale else None
    # A mirrored start only flips the scan: what is left to find is a true turn.
    frames = replace(frames, is_flipped=bool(np.linalg.det(start.turn) < 0))
    if from_here is None:
        from_here = both_placed if matrix is None else not _is_mere_flip(given)
    first = frames.pose_of(given) if switch("from_here", from_here) else None

    def plan(context: PlanContext) -> Plan[Cloud]:
        ours = sampling(cloud, context, "the scan")
        theirs = sampling(reference, context, "the reference")
        nearby = [sampling(reference, context, "the reference near the start")] if first else []
        rows = min(cloud.count, SAMPLED) + min(reference.count, SAMPLED)
        stage = Stage("Aligning", [0], _OWN_BYTES + _BYTES_PER_SAMPLE * rows, purpose="aligning")

        def run(workspace: Workspace) -> Cloud:
            moving, fixed, share = ours.run(workspace), theirs.run(workspace), 1.0
            if first:
                # A sample of a whole district has too few splats where one flight lies.
                ball = _around(moving[0], first)
                is_thinned = sum(map(len, fixed)) == SAMPLED
                if is_thinned and (near := ball.holds(fixed[0][:, :3]).mean()) < _SMALL_PART:
                    fixed, share = nearby[0].run(workspace, ball), float(near)
            call = Call(_alignment, moving, fixed, frames, first, scale)
            ((found, doubt),) = workspace.run(stage, lambda _: call)
            found = replace(found, reference_overlap=share * found.reference_overlap)
            progress.note(str(found))
            if doubt:
                warn(doubt)
            tell(found)
            return _moved(cloud, reference, replace(frames, is_flipped=False).pose_of(found.matrix))

        return Plan([ours, theirs, *nearby, stage], run)

    inputs = [*cloud.inputs, *reference.inputs]
    return Job(plan, inputs=inputs, expected=lambda _: _moved(cloud, reference, _ANY_POSE))


@dataclass(frozen=True)
class _Frames:
    """A pose is between two clouds' positions, and a matrix between their world coordinates."""

    source: Frame
    target: Frame
    is_flipped: bool = False
    """Whether poses are of the scan with its x negated."""

    def pose_of(self, matrix: Array) -> Similarity:
        before, after = self._placings
        shift = matrix[:3] @ before[:, 3] - after[:3, 3]
        motion, _ = Motion.like(after[:3, :3].T @ matrix[:3, :3] @ before[:3, :3])
        return Similarity(motion.turn, motion.scale, shift @ after[:3, :3])

    def matrix_of(self, pose: Similarity) -> Array:
        before, after = self._placings
        return np.asarray(after @ pose.matrix @ np.linalg.inv(before))

    def flag_for(self, pose: Similarity) -> str:
        return _flag(self.matrix_of(pose))

    def true_scale(self) -> float:
        """Return the scale that keeps a scan's size, or refuse units that no similarity joins."""
        ours, theirs = self.source.metres_per_unit, self.target.metres_per_unit
        if np.ptp(ratios := ours / theirs) > _UNEVEN_UNITS * ratios.max():
            crs = (self.target if np.ptp(theirs) > np.ptp(ours) else self.source).crs
            raise SplatflowError(
                f"Cannot align in {crs:.60}, whose unit is not as long across as it is upward. "
                "Convert that scan --to-crs a survey grid, such as UTM, first."
            )
        return float(np.median(ratios))

    @property
    def _placings(self) -> tuple[Array, Array]:
        before, after = (
            Similarity(frame.to_world, 1.0, np.array(frame.origin or (0.0, 0.0, 0.0))).matrix
            for frame in (self.source, self.target)
        )
        before[:3, 0] *= -1 if self.is_flipped else 1
        return before, after


def _alignment(
    moving: list[Array],
    fixed: list[Array],
    frames: _Frames,
    start: Similarity | None,
    scale: float | None,
) -> tuple[Alignment, str]:
    if frames.is_flipped:
        moving = [np.column_stack([-half[:, 0], half[:, 1:]]) for half in moving]
    fit, overlaps = registered(moving, fixed, start, scale, frames.flag_for)
    matrix = frames.matrix_of(fit.pose)
    found = Alignment(matrix, fit.pose.scale, *overlaps, fit.residual, fit.uncertainty)
    return found, doubt_of_scale(fit)


def _around(points: Array, start: Similarity) -> Ball:
    scan = Pyramid(points)
    return Ball(start(np.median(scan.splats, axis=0)), start.scale * scan.width)


def _moved(cloud: Cloud, reference: Cloud, pose: Similarity) -> Cloud:
    if reference.is_made_up:
        return reference
    moved = replace(Motion(*pose).of_cloud(cloud), origin=reference.origin)
    facts = {name: reference.attrs.get(name) for name in ("crs", "up", "heading")}
    moved = labelled(moved, position_step=None, **facts)
    return moved if reference.has_known_place else moved.with_unknown_place()


def _is_placed(frame: Frame) -> bool:
    """As for `apply_matrix`, a cloud near zero is not yet on its map."""
    return bool(frame.crs and frame.origin and max(map(abs, frame.origin)) > LONGEST_SHIFT)


def _is_mere_flip(rows: Array) -> bool:
    return bool((abs(rows) == np.eye(3, 4)).all() and np.linalg.det(rows[:, :3]) < 0)


def _flag(matrix: Array) -> str:
    return "--matrix " + ",".join(f"{value + 0.0:.13g}" for value in matrix.round(15).flat)
