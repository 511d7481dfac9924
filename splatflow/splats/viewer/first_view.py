"""How a page turns a cloud so that +y is up, where its camera starts, and any walk from there."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arguments import Triple, switch
from splatflow.core.errors import SplatflowError
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.cloud import Cloud
from splatflow.splats.collision.request import WalkRequest, viewer_turn
from splatflow.splats.collision.voxel_output import VOXELS, walking
from splatflow.splats.edits.motion import quaternion_of
from splatflow.splats.render.framing import FOV, View, middle_of_view
from splatflow.splats.render.views import OwnCameras, from_inside, of_photos
from splatflow.splats.scene.survey import Scene
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

_SIZE, _FOV_INSIDE = (512, 512), 60.0
# The camera's target may go this share of the body's size beyond it.
_LEEWAY = 0.1
_VOXEL_BINARY = VOXELS.replace(".json", ".bin")


class Opening(NamedTuple):
    view: dict[str, Any]
    """For the page's script."""
    files: Mapping[str, Location] = {}
    """Any collision data, by the name that the page asks for."""


class FirstView(NamedTuple):
    """What the user asked for."""

    cameras: OwnCameras
    asked: View
    walk: WalkRequest | None
    shift: Array | float
    """Takes the cloud's positions to those in the viewer's file."""

    @classmethod
    def of(
        cls,
        cloud: Cloud,
        shift: Array | float = 0,
        *,
        cameras: PathLike | None = None,
        eye: Triple | None = None,
        target: Triple | None = None,
        walk: bool = False,
        voxel_size: float | None = None,
    ) -> "FirstView":
        if cameras is not None and not (eye is None and target is None):
            other = "target" if eye is None else "eye"
            raise SplatflowError(f"Give either cameras or {other}: both place the camera.")
        if not switch("walk", walk) and voxel_size is not None:
            raise SplatflowError("A page has voxels only for a walk. Add --walk to --voxel-size.")
        own, asked = OwnCameras.of(cloud, cameras), View.of(cloud, _SIZE, eye=eye, target=target)
        request = WalkRequest.of(cloud, voxel_size, eye, target, shift) if walk else None
        if request and own.photos:
            photo = own.photos[0]
            request = replace(request, eye=photo.eye, target=photo.eye + photo.axes[2])
        return cls(own, asked, request, shift)

    @property
    def identity(self) -> object:
        voxels = self.walk and self.walk.voxel_size
        return self.cameras.identity, self.asked.eye, self.asked.target, voxels

    def plan(self, scene: Scene | None, context: PlanContext) -> Plan[Opening]:
        """With no scene, it is an outline."""
        voxels = [walking(self.walk, scene, context)] if self.walk else []

        def run(workspace: Workspace) -> Opening:
            assert scene
            if not voxels:
                return Opening(self._view(scene))
            walk = voxels[0].run(workspace, folder := workspace.folder("collision"))
            start = {"eye": walk.eye, "target": walk.target, "slope": slope_of(_FOV_INSIDE)}
            view = self._view(scene) | start | {"mode": "walk", "collision": f"/{VOXELS}"}
            return Opening(view, {name: folder / name for name in (VOXELS, _VOXEL_BINARY)})

        return Plan(voxels, run)

    def _view(self, scene: Scene) -> dict[str, Any]:
        eye, aim, fov = self._camera(scene)
        turn, body = viewer_turn(scene.up), scene.sample.body + self.shift
        middle = turned(turn, body.mean(axis=0)[None])[0]
        half = turned(np.abs(turn), np.ptp(body, axis=0)[None] / 2)[0]
        half += 2 * _LEEWAY * half.max() + scene.sample.usual_reach
        eye, aim = turned(turn, np.array([eye, aim]) + self.shift)
        is_among = self.asked.eye is None or (np.abs(eye - middle) <= half).all()
        w, x, y, z = quaternion_of(turn).tolist()
        return {
            "turn": [x, y, z, w],
            "eye": eye.tolist(),
            "target": aim.tolist(),
            "slope": slope_of(fov),
            # Orbiting would carry the camera out through a wall.
            "mode": "fly" if scene.is_seen_from_inside and is_among else "orbit",
            "low": (middle - half).tolist(),
            "high": (middle + half).tolist(),
            "ground": scene.kind == "site",
        }

    def _camera(self, scene: Scene) -> tuple[Array, Any, float]:
        asked, aim = self.asked, None
        if self.cameras.photos:
            camera, aim = of_photos(scene, _SIZE, self.cameras.photos[:1])[0]
        elif scene.is_seen_from_inside and asked.eye is None:
            camera, aim = from_inside(scene, _SIZE, _FOV_INSIDE)[0]
        else:
            camera = replace(asked, fov=FOV).camera(scene.sample, scene.up)
            aim = middle_of_view(camera, scene.sample)
        return camera.eye, aim if asked.target is None else asked.target, camera.fov


def slope_of(fov: float) -> float:
    return math.tan(math.radians(fov) / 2)
