"""What one picture shows: a framed view, one from inside, a user's camera, or a sheet of six."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from splatflow.core.arguments import switch
from splatflow.core.errors import SplatflowError
from splatflow.place.axes import Up
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.camera import Camera
from splatflow.splats.render.drawing import Patch
from splatflow.splats.render.framing import View, stand_in_camera
from splatflow.splats.render.views import OwnCameras, evenly, from_inside, of_photos, viewpoints
from splatflow.splats.scene.survey import Scene, known_up
from splatflow.storage.address import PathLike

_COLUMNS, _ROWS, _GAP = 3, 2, 2


@dataclass(frozen=True)
class Shot:
    view: View
    up: Up | None
    inside: bool
    grid: bool
    own: OwnCameras

    @classmethod
    def of(
        cls,
        cloud: Cloud,
        size: Any,
        up: Any = None,
        inside: bool = False,
        grid: bool = False,
        cameras: PathLike | None = None,
        **placing: Any,
    ) -> "Shot":
        chosen = {"cameras": cameras is not None, "inside": switch("inside", inside)}
        ways = [name for name, is_given in chosen.items() if is_given]
        ways = ways or ["grid"] * switch("grid", grid)
        others = [name for name, value in placing.items() if value is not None]
        if ways and (clash := [*ways[1:], *(at for at in others if at != "fov" or not inside)]):
            raise SplatflowError(f"Give either {ways[0]} or {clash[0]}: both place the camera.")
        view = View.of(cloud, size, **placing)
        return cls(view, known_up(cloud, up), inside, grid, OwnCameras.of(cloud, cameras))

    def cameras(self, scene: Scene | None) -> tuple[list[Camera], Camera]:
        """Return the cameras to draw with, and one that has the size of the whole picture."""
        size, count = (self._tile, _COLUMNS * _ROWS) if self.grid else (self.view.size, 1)
        if scene is None:
            found = [stand_in_camera(size)] * count
        elif self.own.photos:
            found = [at.camera for at in of_photos(scene, size, evenly(self.own.photos, count))]
        elif self.inside or (self.grid and scene.is_seen_from_inside):
            found = [at.camera for at in from_inside(scene, size, self.view.fov)[:count]]
        elif self.grid:
            found = [at.camera for at in evenly(viewpoints(scene, size), count)]
        else:
            found = [self.view.camera(scene.sample, scene.up)]
        return found, stand_in_camera(self._sheet) if self.grid else found[0]

    def laid_out(self, pictures: Sequence[Sequence[Patch]]) -> list[Patch]:
        """Return the patches of every camera, at their places in the whole picture."""
        across, down = (side + _GAP for side in self._tile)
        return [
            at._replace(left=at.left + n % _COLUMNS * across, top=at.top + n // _COLUMNS * down)
            for n, patches in enumerate(pictures)
            for at in patches
        ]

    @property
    def _sheet(self) -> tuple[int, int]:
        size = self.view.size
        return (size, size // 2) if isinstance(size, int) else size

    @property
    def _tile(self) -> tuple[int, int]:
        width, height = self._sheet
        return (width + _GAP) // _COLUMNS - _GAP, (height + _GAP) // _ROWS - _GAP
