"""Draw a cloud from the views that suit it, and score other clouds against those pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up
from splatflow.splats.cloud import Cloud
from splatflow.splats.quality.metrics import Score
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.drawing import Patch, assembled, drawing
from splatflow.splats.render.framing import stand_in_camera
from splatflow.splats.render.picture import over
from splatflow.splats.render.views import OwnCameras, Viewpoint, viewpoints
from splatflow.splats.scene.sample import Sample
from splatflow.splats.scene.survey import Scene

SIZE = 512
# In turn. On any one background, splats of that colour could vanish unnoticed.
_BACKGROUNDS = (0.1, 0.1, 0.1), (0.9, 0.9, 0.9)
_LEAST_ALPHA = 0.05
PIXEL_BYTES = 130
_USUAL_VIEWS = 12

Patches = Sequence[Sequence[Patch]]
"""A cloud from every viewpoint, in scratch."""


@dataclass(frozen=True)
class Views:
    """The viewpoints from which clouds are compared, and the axis that is up in them."""

    points: Sequence[Viewpoint]
    up: Up

    @classmethod
    def of(cls, scene: Scene | None, size: int | tuple[int, int], own: OwnCameras) -> "Views":
        if scene is None:
            return cls([Viewpoint(stand_in_camera(size), np.zeros(3))] * _USUAL_VIEWS, "-y")
        return cls(viewpoints(scene, size, own.photos), scene.likely_up)

    def picture(self, patches: Patches, view: int) -> "Picture":
        return Picture(patches[view], self.points[view].camera, _BACKGROUNDS[view % 2])

    def drawing(
        self, cloud: Cloud, sample: Sample | None, context: PlanContext, shift: Array | float = 0
    ) -> Plan[list[list[Patch]]]:
        """Plan the pictures of a cloud in whose positions the viewpoints are `shift` further on."""
        cameras = [point.camera.moved(np.zeros(3) + shift) for point in self.points]
        return drawing(cloud, cameras, sample, _without_depth, context)

    def scoring(self, with_ssim: bool = True) -> Plan[list[Score]]:
        """Plan a score for each view: `run(workspace, reference, others)` takes their patches."""
        width, height = self.points[0].camera.width, self.points[0].camera.height
        purpose = f"comparing pictures of {width:,}x{height:,} pixels"
        views = range(len(self.points))
        stage = Stage("Scoring", views, PIXEL_BYTES * width * height, purpose=purpose)

        def run(workspace: Workspace, *both: Patches) -> list[Score]:
            calls = [
                Call(_score, with_ssim, *(self.picture(own, at) for own in both)) for at in views
            ]
            scores = workspace.run(stage, calls.__getitem__)
            if not any(score.pixels for score in scores):
                raise SplatflowError(
                    f"There is nothing to compare: no splat shows in any of the {len(scores)} "
                    "views. They are all invalid, or too faint to see."
                )
            return scores

        return Plan([stage], run)


@dataclass(frozen=True)
class Picture:
    patches: Sequence[Patch]
    camera: Camera
    background: tuple[float, float, float]

    def load(self) -> tuple[Array, Array]:
        """Return the colours as (channel, row, column), and where anything shows."""
        planes = assembled(self.patches, self.camera, _without_depth).transpose(2, 0, 1)
        return np.ascontiguousarray(over(self.background, planes)), planes[3] >= _LEAST_ALPHA


def _without_depth(planes: Array) -> Array:
    return planes[:4].transpose(1, 2, 0)


def _score(with_ssim: bool, first: Picture, second: Picture) -> Score:
    (a, shown_in_a), (b, shown_in_b) = first.load(), second.load()
    return Score.of(a, b, shown_in_a | shown_in_b, with_ssim)
