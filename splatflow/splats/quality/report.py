"""The page of a comparison. It has no script and no link, so that it can be mailed or archived."""

import base64
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from splatflow.core.errors import printable
from splatflow.core.sizes import format_size
from splatflow.core.wording import Line
from splatflow.formats.splat_values import Array
from splatflow.splats.quality.scoring import Picture
from splatflow.splats.render.picture import png_of, to_bytes
from splatflow.storage.location import Location

WORST_VIEWS = 4
_GAIN = 4
_RAMP, _LEAST_SHADE = [(178, 24, 43), (222, 222, 222), (20, 80, 165)], 0.15
_PLURALS = {"metre": "metres", "foot": "feet", "US survey foot": "US survey feet"}


def write_report(
    found: Mapping[str, Any],
    pairs: Mapping[int, tuple[Picture, Picture]],
    change: Array | None,
    target: Location,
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
    values = {"pictures": pictures, "gain": _GAIN, "format_size": format_size}
    values["change"] = None if change is None else _change_map(found, change)
    page = template.render(found, **values)
    target.write(page.encode(errors="backslashreplace"))


def change_lines(found: Mapping[str, Any]) -> list[Line]:
    if "noise" not in found:
        return []
    unit = _PLURALS.get(found["unit"], printable(found["unit"] or "units"))

    def figure(name: str, power: int) -> str:
        digits = max(0, 3 - math.floor(math.log10(found[name]))) if found[name] else 0
        return f"{found[name]:,.{digits}f} {'square' if power == 2 else 'cubic'} {unit}"

    return [
        ("Added", f"{figure('added_volume', 3)} over {figure('added_area', 2)}"),
        ("Removed", f"{figure('removed_volume', 3)} over {figure('removed_area', 2)}"),
        (
            "Compared",
            f"{figure('compared_area', 2)} in pixels of {found['pixel_size']:g}, of which "
            f"{found['uncertain_area'] / found['compared_area']:.1%} is uncertain and left out",
        ),
        ("Noise", f"a difference of height up to {found['noise']:g} is no change"),
    ]


def _change_map(found: Mapping[str, Any], rise: Array) -> dict[str, Any]:
    is_changed = abs(rise) > found["noise"]
    most = np.quantile(abs(rise[is_changed]), 0.99) if is_changed.any() else 2 * found["noise"] or 1
    most = float(f"{most:.2g}")
    # The ramp starts clear of the grey, so that the least change shows.
    shade = np.where(is_changed, rise / most + _LEAST_SHADE * np.sign(rise), 0) / (1 + _LEAST_SHADE)
    colours = [np.interp(shade, (-1, 0, 1), channel) / 255 for channel in np.transpose(_RAMP)]
    return {
        "url": _data_url(np.array([*colours, np.isfinite(rise)])),
        "most": most,
        "ramp": [f"#{bytes(colour).hex()}" for colour in _RAMP],
        "lines": change_lines(found),
    }


def _data_url(colours: Array) -> str:
    png = png_of(to_bytes(colours).transpose(1, 2, 0))
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
