"""From a user's track to the camera of each frame."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.cameras.tracks import EYE, LENS, TARGET, UP, Track
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import frame_of
from splatflow.splats.render.camera import Camera, axes_towards
from splatflow.splats.render.framing import View, focal_length, in_shape, origin_of, posed
from splatflow.splats.scene.survey import Scene
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location


class OwnTrack(NamedTuple):
    """Its points are relative to the cloud's origin."""

    track: Track
    files: Sequence[Location]

    @classmethod
    def of(cls, cloud: Cloud, path: PathLike) -> "OwnTrack":
        from splatflow.splats.sources.cameras import read_track

        track, files = read_track(path)
        if len(still := np.flatnonzero((track.keys[:, EYE] == track.keys[:, TARGET]).all(axis=1))):
            raise SplatflowError(
                f"Key {still[0] + 1} of {files[0]} has its eye at its target, so there is no "
                "direction to look in. Move one of them."
            )
        if track.is_from_viewer and frame_of(cloud).position_step is None:
            return cls(track, files)
        shift = np.r_[origin_of(cloud), origin_of(cloud), 0, 0, 0, 0]
        return cls(track._replace(keys=track.keys - shift), files)

    def size(self, size: int | tuple[int, int]) -> tuple[int, int]:
        return in_shape(size, self.track.shape)

    def cameras(self, scene: Scene, view: View, frames: int) -> list[Camera]:
        camera = posed(scene.sample, self.size(view.size), np.eye(3), np.zeros(3), 90)
        found = []
        for pose in self.track.poses(frames):
            forward = pose[TARGET] - pose[EYE]
            if not pose[UP].any():
                camera = replace(camera, axes=axes_towards(scene.up, forward))
            elif (right := np.cross(forward, pose[UP])).any():
                axes = np.array([right, np.cross(forward, right), forward])
                camera = replace(camera, axes=axes / np.sqrt((axes * axes).sum(axis=1))[:, None])
            elif forward.any():  # It looks along its own up.
                camera = replace(camera, axes=axes_towards(scene.likely_up, forward))
            fov = view.fov or float(pose[LENS].clip(0.01, 179))
            found.append(replace(camera, eye=pose[EYE], zoom=focal_length(camera.height, fov)))
        return found
