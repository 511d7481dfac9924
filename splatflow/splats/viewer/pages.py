"""The text of the pages, and the first view of a cloud in them."""

import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from splatflow.formats.splat_values import Array
from splatflow.splats.edits.motion import quaternion_of
from splatflow.splats.render.camera import Up, orbit_axes, turned
from splatflow.splats.render.framing import FOV, View, likely_up, middle_of_view
from splatflow.splats.render.picture import BACKGROUND, checked_colour
from splatflow.splats.render.sample import Sample
from splatflow.splats.viewer.packages import Links

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def first_view(sample: Sample, up: Up | None, shift: Array | float = 0) -> dict[str, Any]:
    """Return how to turn the scene so that +y is up, and a camera on its bulk once it is turned.

    `shift` takes the sample's positions to those in the viewer's file.
    """
    up = up or likely_up(sample)
    camera = View((512, 512), up, fov=FOV).camera(sample)
    turn = orbit_axes(up, 0, 0) * [[1], [-1], [-1]]
    points = np.array([camera.eye, middle_of_view(camera, sample)]) + shift
    eye, target = turned(turn, points).tolist()
    w, x, y, z = quaternion_of(turn).tolist()
    slope = math.tan(math.radians(FOV) / 2)
    return {"turn": [x, y, z, w], "eye": eye, "target": target, "slope": slope}


def page(template: str, title: str, links: Links, **values: Any) -> bytes:
    values |= {"title": title, "links": links}
    values |= {"background": BACKGROUND, "colour": checked_colour(BACKGROUND)}
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(values).encode(errors="replace")
