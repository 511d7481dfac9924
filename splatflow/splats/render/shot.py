"""What a picture shows, or each frame of a moving one: from a user's options to cameras."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import number_between, switch, whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import round_up
from splatflow.formats.cameras.tracks import FPS, MOST_FRAMES
from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up, direction_of
from splatflow.splats.cloud import Cloud
from splatflow.splats.render import panorama
from splatflow.splats.render.camera import Camera, axes_towards
from splatflow.splats.render.drawing import Develop, Mosaic, Patch
from splatflow.splats.render.framing import View, as_in_a_viewer, posed, stand_in_camera
from splatflow.splats.render.track import OwnTrack
from splatflow.splats.render.turntable import circling, framed_all_round
from splatflow.splats.render.views import (
    OwnCameras,
    evenly,
    from_inside,
    from_the_centre,
    of_photos,
    viewpoints,
)
from splatflow.splats.scene import standpoints
from splatflow.splats.scene.survey import Scene, known_up
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

_COLUMNS, _ROWS, _GAP = 3, 2, 2
_ANGLES = "azimuth", "elevation"
_POINTS = "eye", "target"
# What each option leaves no room for.
_CLASHES = {
    "track": ("turntable", "cameras", "inside", "grid", *_POINTS, *_ANGLES),
    "turntable": ("cameras", "grid", "panorama"),
    "panorama": ("grid", "fov", *_ANGLES),
    "cameras": ("inside", "fov", *_POINTS, *_ANGLES),
    "inside": (*_POINTS, *_ANGLES),
    "grid": (*_POINTS, *_ANGLES),
}


class Still(NamedTuple):
    """One picture. `whole` has its size, and is its camera unless it is a sheet."""

    whole: Camera
    kind: Literal["plain", "sheet", "panorama"] = "plain"
    tiles: Sequence[Camera] = ()

    @property
    def cameras(self) -> Sequence[Camera]:
        return panorama.faces(self.whole) if self.kind == "panorama" else self.tiles or [self.whole]

    @property
    def pixels(self) -> int:
        return self.whole.width * self.whole.height

    def picture(self, patches: Sequence[Sequence[Patch]], develop: Develop) -> Array:
        """Put together what its cameras drew."""
        if self.kind == "panorama":
            return panorama.stitched([Mosaic(own, develop) for own in patches], self.whole)
        across, down = self.cameras[0].width + _GAP, self.cameras[0].height + _GAP
        laid_out = [
            at._replace(left=at.left + n % _COLUMNS * across, top=at.top + n // _COLUMNS * down)
            for n, own in enumerate(patches)
            for at in own
        ]
        return Mosaic(laid_out, develop).read(range(self.whole.height), range(self.whole.width))


@dataclass(frozen=True)
class Shot:
    view: View
    up: Up | None
    asked: frozenset[str]
    """The names of the options that were given."""
    own: OwnCameras
    track: OwnTrack | None
    frames: int
    fps: float
    has_even_sides: bool = False
    """As H.264 needs, which keeps one colour for each two by two pixels."""

    @classmethod
    def of(
        cls,
        cloud: Cloud,
        size: Any = 1024,
        up: Any = None,
        cameras: PathLike | None = None,
        turntable: Any = None,
        track: PathLike | None = None,
        frames: Any = None,
        fps: Any = None,
        **placing: Any,
    ) -> "Shot":
        switches = ("inside", "grid", "panorama")
        asked = {name for name in switches if switch(name, placing.pop(name, False))}
        given = {"cameras": cameras, "turntable": turntable, "track": track, **placing}
        asked |= {name for name, value in given.items() if value is not None}
        for name, others in _CLASHES.items():
            others += ("fov",) * (name == "grid" and "inside" not in asked)
            if name in asked and (other := next((at for at in others if at in asked), None)):
                raise SplatflowError(f"Give either {name} or {other}: both place the camera.")
        if frames is not None and track is None:
            raise SplatflowError("frames is the length of a track. Give --track, or --turntable N.")
        view, own = (
            View.of(cloud, size, **placing),
            None if track is None else OwnTrack.of(cloud, track),
        )
        if "panorama" in asked:
            view = replace(view, size=_panorama_size(view.size))
        count = 1
        if turntable is not None:
            count = whole_number("turntable, in frames,", turntable, 1, MOST_FRAMES)
        elif own:
            count = own.track.frames if frames is None else frames
            count = whole_number("A track's number of frames", count, 1, MOST_FRAMES)
        fps = (own.track.fps if own else FPS) if fps is None else fps
        fps, photos = number_between("fps", fps, 0.01, 1000), OwnCameras.of(cloud, cameras)
        return cls(view, known_up(cloud, up), frozenset(asked), photos, own, count, fps)

    @property
    def moves(self) -> bool:
        return bool(self.asked & {"turntable", "track"})

    @property
    def files(self) -> list[Location]:
        return [*self.own.files, *(self.track.files if self.track else ())]

    @property
    def identity(self) -> object:
        """What those files hold."""
        return self.own.identity, self.track and self.track.track

    def stills(self, scene: Scene | None) -> list[Still]:
        """Return every frame. Without a scene, they are stand-ins of about the right size."""
        if "grid" in self.asked:
            return [self._sheet(scene)]
        if scene is None:
            size = self.track.size(self.view.size) if self.track else self.view.size
            cameras = [stand_in_camera(size)] * self.frames
        elif self.track:
            cameras = self.track.cameras(scene, self.view, self.frames)
        elif "turntable" in self.asked:
            cameras = circling(*self._turning(scene), scene.up, self.frames)
        else:
            cameras = [self._camera(scene)]
        if scene and "panorama" in self.asked:
            zoom = cameras[0].width / math.tau
            cameras = [replace(_levelled(at, scene.up), zoom=zoom) for at in cameras]
        if scene and (self.moves or "panorama" in self.asked) and np.isinf(cameras[0].fence).all():
            # Specks that showed in only some frames would flicker.
            votes = [as_in_a_viewer(at, scene.sample).skips_specks for at in evenly(cameras, 9)]
            cameras = [replace(at, skips_specks=2 * sum(votes) > len(votes)) for at in cameras]
        if self.has_even_sides:
            width, height = (round_up(side, 2) for side in (cameras[0].width, cameras[0].height))
            cameras = [replace(at, width=width, height=height) for at in cameras]
        return [Still(at, "panorama" if "panorama" in self.asked else "plain") for at in cameras]

    def _camera(self, scene: Scene) -> Camera:
        view, is_panorama = self.view, "panorama" in self.asked
        if self.own.photos:
            return of_photos(scene, view.size, self.own.photos[:1])[0].camera
        if "inside" in self.asked and not is_panorama:
            return from_inside(scene, view.size, view.fov)[0].camera
        if is_panorama and view.eye is None:
            camera = from_the_centre(scene, view.size, None)
            if view.target is None:
                return camera
            view = replace(view, eye=tuple(camera.eye.tolist()))
        if is_panorama and view.target is None:
            return self._standing(scene)
        return view.camera(scene.sample, scene.up)

    def _turning(self, scene: Scene) -> tuple[Camera, Array]:
        """Return a turntable's first camera and its pivot. An orbit would leave a room."""
        view, is_placed = self.view, self.asked & {*_POINTS, *_ANGLES}
        if "inside" in self.asked or (not is_placed and scene.is_seen_from_inside):
            if "inside" not in self.asked:
                progress.note_once("Turning on the spot, inside. For an orbit, give --elevation.")
            camera = from_the_centre(scene, view.size, view.fov)
            return camera, camera.eye
        if view.eye is None:
            return framed_all_round(view, scene.sample, scene.up)
        if view.target is None and scene.is_seen_from_inside:
            return (camera := self._standing(scene)), camera.eye
        pivot = scene.sample.body.mean(axis=0) if view.target is None else np.array(view.target)
        return view.camera(scene.sample, scene.up), pivot

    def _standing(self, scene: Scene) -> Camera:
        """Return a level camera at the eye, which faces the subject's middle if it can."""
        view, sample = self.view, scene.sample
        axes = axes_towards(scene.up, np.subtract(sample.body.mean(axis=0), view.eye or 0))
        camera = posed(sample, view.size, axes, view.eye, view.fov or standpoints.FOV)
        return _levelled(camera, scene.up)

    def _sheet(self, scene: Scene | None) -> Still:
        size, count = self.view.size, _COLUMNS * _ROWS
        width, height = (size, size // 2) if isinstance(size, int) else size
        size = (width + _GAP) // _COLUMNS - _GAP, (height + _GAP) // _ROWS - _GAP
        if scene is None:
            found = [stand_in_camera(size)] * count
        elif self.own.photos:
            found = [at.camera for at in of_photos(scene, size, evenly(self.own.photos, count))]
        elif "inside" in self.asked or scene.is_seen_from_inside:
            found = [at.camera for at in from_inside(scene, size, self.view.fov)[:count]]
        else:
            found = [at.camera for at in evenly(viewpoints(scene, size), count)]
        return Still(stand_in_camera((width, height)), "sheet", found)


def _panorama_size(size: int | tuple[int, int]) -> tuple[int, int]:
    width, height = (size // 2 * 2, size // 2) if isinstance(size, int) else size
    if width != 2 * height:
        raise SplatflowError(
            f"A panorama is twice as wide as it is high, and {width}x{height} is not. Give its "
            "width alone as the size."
        )
    return width, height


def _levelled(camera: Camera, up: Up) -> Camera:
    _, down, forward = camera.axes
    upward = direction_of(up)
    # Looking straight down, the top of the picture is ahead.
    ahead = forward + 1e-6 * (forward * upward).sum() * down
    return replace(camera, axes=axes_towards(up, ahead - (ahead * upward).sum() * upward))
