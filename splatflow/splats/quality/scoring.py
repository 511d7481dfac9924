"""Draw a cloud from the views that suit it, and score other clouds against those pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, Setting, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.splats.cloud import Cloud
from splatflow.splats.quality.metrics import Score
from splatflow.splats.quality.views import Viewpoint, viewpoints
from splatflow.splats.render.camera import Camera, Up
from splatflow.splats.render.drawing import Patch, assembled, drawing
from splatflow.splats.render.framing import likely_up
from splatflow.splats.render.picture import over
from splatflow.splats.render.sample import Sample

SIZE = 512
# In turn. On any one background, splats of that colour could vanish unnoticed.
_BACKGROUNDS = (0.1, 0.1, 0.1), (0.9, 0.9, 0.9)
_LEAST_ALPHA = 0.05
PIXEL_BYTES = 130


@dataclass(frozen=True)
class Pictures:
    """A cloud from every viewpoint, in scratch."""

    views: Sequence[Viewpoint]
    up: Up
    patches: Sequence[Sequence[Patch]]

    def only(self, view: int) -> "Picture":
        return Picture(self.patches[view], self.views[view].camera, _BACKGROUNDS[view % 2])


@dataclass(frozen=True)
class Picture:
    patches: Sequence[Patch]
    camera: Camera
    background: tuple[float, float, float]

    def load(self) -> tuple[Array, Array]:
        """Return the colours as (channel, row, column), and where anything shows."""
        planes = assembled(self.patches, self.camera, _without_depth).transpose(2, 0, 1)
        return np.ascontiguousarray(over(self.background, planes)), planes[3] >= _LEAST_ALPHA


def reference_pictures(
    workspace: Workspace, cloud: Cloud, sample: Sample, size: int | tuple[int, int], up: Up | None
) -> Pictures:
    up = up or likely_up(sample)
    views = viewpoints(sample, size, up)
    cameras = [view.camera for view in views]
    _scoring(views).check(workspace.budget)
    plan = drawing(cloud, cameras, sample, _without_depth, workspace.setting)
    return Pictures(views, up, workspace.execute(plan))


def scored(
    workspace: Workspace, reference: Pictures, cloud: Cloud, sample: Sample, shift: Array
) -> tuple[Pictures, list[Score]]:
    """Draw a cloud in whose positions the reference's are `shift` further on, and score it."""
    cameras = [view.camera.moved(shift) for view in reference.views]
    patches = workspace.execute(drawing(cloud, cameras, sample, _without_depth, workspace.setting))
    own = Pictures(reference.views, reference.up, patches)
    stage = _scoring(reference.views)
    scores = workspace.run(stage, lambda view: Call(_score, reference.only(view), own.only(view)))
    if not any(score.pixels for score in scores):
        raise SplatflowError(
            f"There is nothing to compare: no splat shows in any of the {len(scores)} views. They "
            "are all invalid, or too faint to see."
        )
    return own, scores


def outline(cloud: Cloud, setting: Setting) -> Plan[object]:
    """Return about what one cloud's pictures take, for a dry run."""
    cameras = [Camera(SIZE, SIZE, np.eye(3), np.zeros(3), 1.0)] * 8
    return Plan([drawing(cloud, cameras, None, _without_depth, setting)], print, provisional=True)


def _scoring(views: Sequence[Viewpoint]) -> Stage:
    width, height = views[0].camera.width, views[0].camera.height
    purpose = f"comparing pictures of {width:,}x{height:,} pixels"
    return Stage("Scoring", range(len(views)), PIXEL_BYTES * width * height, purpose=purpose)


def _without_depth(planes: Array) -> Array:
    return planes[:4].transpose(1, 2, 0)


def _score(first: Picture, second: Picture) -> Score:
    (a, shown_in_a), (b, shown_in_b) = first.load(), second.load()
    return Score.of(a, b, shown_in_a | shown_in_b)
