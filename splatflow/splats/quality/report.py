"""The page of a comparison. It has no script and no link, so that it can be mailed or archived."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splatflow.core.sizes import format_size
from splatflow.formats.splat_values import Array
from splatflow.splats.quality.scoring import Picture
from splatflow.splats.render.picture import png_of, to_bytes
from splatflow.storage.location import Location

WORST_VIEWS = 4
_GAIN = 4


def write_report(
    found: Mapping[str, Any], pairs: Mapping[int, tuple[Picture, Picture]], target: Location
) -> None:
    import jinja2

    pictures = {}
    for view, pair in pairs.items():
        a, b = (picture.load()[0] for picture in pair)
        pictures[view] = [*map(_data_url, (a, b, (_GAIN * abs(a - b)).clip(0, 1)))]
    template = jinja2.Template(
        Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = template.render(found, pictures=pictures, gain=_GAIN, format_size=format_size)
    target.write(page.encode(errors="backslashreplace"))


def _data_url(colours: Array) -> str:
    png = png_of(to_bytes(colours).transpose(1, 2, 0))
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
