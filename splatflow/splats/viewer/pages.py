"""The text of the pages, and the first view of a cloud in them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from splatflow.formats.cameras.photo import Photo
from splatflow.formats.splat_values import Array
from splatflow.place.axes import turned
from splatflow.splats.edits.motion import quaternion_of
from splatflow.splats.render.camera import orbit_axes
from splatflow.splats.render.framing import FOV, View, middle_of_view
from splatflow.splats.render.picture import BACKGROUND, checked_colour
from splatflow.splats.render.views import from_inside, of_photos
from splatflow.splats.scene.survey import Scene
from splatflow.splats.viewer.packages import Links

_FOV_INSIDE = 60.0
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def first_view(scene: Scene, photos: Sequence[Photo], shift: Array | float = 0) -> dict[str, Any]:
    """Return how to turn the scene so that +y is up, and the first camera once it is turned.

    `shift` takes the scene's positions to those in the viewer's file.
    """
    size, is_inside = (512, 512), scene.is_seen_from_inside
    if photos:
        camera, aim = of_photos(scene, size, photos[:1])[0]
    elif is_inside:
        camera, aim = from_inside(scene, size, _FOV_INSIDE)[0]
    else:
        camera = View(size, fov=FOV).camera(scene.sample, scene.up)
        aim = middle_of_view(camera, scene.sample)
    turn = orbit_axes(scene.up, 0, 0) * [[1], [-1], [-1]]
    eye, target = turned(turn, np.array([camera.eye, aim]) + shift).tolist()
    w, x, y, z = quaternion_of(turn).tolist()
    slope = math.tan(math.radians(camera.fov) / 2)
    # Orbiting would carry the camera out through a wall.
    mode = "fly" if is_inside else "orbit"
    return {"turn": [x, y, z, w], "eye": eye, "target": target, "slope": slope, "mode": mode}


def page(template: str, title: str, links: Links, **values: Any) -> bytes:
    values |= {"title": title, "links": links}
    values |= {"background": BACKGROUND, "colour": checked_colour(BACKGROUND)}
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(values).encode(errors="replace")
