"""What PLY comments say of a cloud: where it is, and how to draw it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from splatflow.place.axes import AXES, nearest_axis

Origin = tuple[float, float, float]

_NUMBER = r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)"
_ONE_OFFSET = re.compile(rf"offset[_ ]?([xyz])[\s=:]+{_NUMBER}", re.IGNORECASE)
_OFFSETS = re.compile(
    rf"offset[\s=:(\[]+{_NUMBER}[\s,]+{_NUMBER}[\s,]+{_NUMBER}[\s)\]]*", re.IGNORECASE
)
_EPSG = re.compile(
    r"(?:(?:[cs]rs|epsg)[\s=:]+)?epsg[\s=:]+([0-9]{1,9})(?:\s*\+\s*(?:epsg:)?([0-9]{1,9}))?",
    re.IGNORECASE,
)
# One number or three with blanks between, so any comma is a decimal mark. "500,000" may not be.
_COMMA_NUMBER = r"[-+]?(?![1-9]\d{0,2},\d{3}\b)\d+(?:,\d+)?"
_DECIMAL_COMMAS = re.compile(
    rf"offset(?:[_ ]?[xyz][\s=:]+|[\s=:]+(?:{_COMMA_NUMBER}\s+){{2}}){_COMMA_NUMBER}", re.IGNORECASE
)
_GEOREFERENCING = re.compile(r"(?:offset[_ ]?[xyz]?|epsg)[\s=:]+[-+.(\[\d]", re.IGNORECASE)
_MODE = re.compile(r"SplatRenderMode[\s=:]+(mip|2dgs)", re.IGNORECASE)
_UP = re.compile(
    rf"vertical[ _]axis[\s=:]+(?:\+?(-?[xyz])|{_NUMBER}[\s,]+{_NUMBER}[\s,]+{_NUMBER})",
    re.IGNORECASE,
)
_POSTSHOT = re.compile(r"postshot\.anti_aliasing\s*=\s*1", re.IGNORECASE)


def parse_comments(comments: Sequence[str]) -> tuple[Origin | None, dict[str, Any]]:
    """Return the origin and the attributes: `crs`, `up`, `render_mode` and Postshot's flag."""
    offsets: dict[str, float] = {}
    attrs: dict[str, Any] = {}
    for text in comments:
        comment = text.replace(",", ".") if _DECIMAL_COMMAS.fullmatch(text) else text
        if match := _ONE_OFFSET.fullmatch(comment):
            offsets[match[1].lower()] = float(match[2])
        elif match := _OFFSETS.fullmatch(comment):
            offsets.update(zip("xyz", map(float, match.groups()), strict=True))
        elif (match := _EPSG.fullmatch(comment)) and int(match[1]):
            attrs["crs"] = f"EPSG:{epsg_code(comment)}"
        elif match := _UP.fullmatch(comment):
            attrs["up"] = _up(match, any("from brush" in each.lower() for each in comments))
        elif match := _MODE.fullmatch(comment):
            attrs["render_mode"] = match[1].lower()
        elif _POSTSHOT.fullmatch(comment):
            attrs.setdefault("render_mode", "mip")
            attrs["postshot_anti_aliasing"] = 1
    x, y, z = (offsets.get(axis, 0.0) for axis in "xyz")
    return (x, y, z) if offsets and math.isfinite(x + y + z) else None, attrs


def unreadable_georeferencing(comments: Iterable[str]) -> list[str]:
    """Return the comments that begin like an offset or a CRS, but that `parse_comments` skips."""
    return [
        comment
        for comment in comments
        if _GEOREFERENCING.match(comment)
        and not _EPSG.fullmatch(comment)
        and parse_comments([comment])[0] is None
    ]


def format_comments(origin: Origin | None, attrs: Mapping[Any, Any]) -> list[str]:
    """Return the comments that `parse_comments` reads back. Only numbers and fixed words get in."""
    comments = []
    if origin is not None:
        comments += [f"offset{axis} {float(at)!r}" for axis, at in zip("xyz", origin, strict=True)]
    if code := epsg_code(attrs.get("crs")):
        comments.append(f"epsg {code}")
    if str(attrs.get("up")) in AXES:
        comments.append(f"Vertical Axis: {attrs['up']}")
    if str(attrs.get("render_mode")) in ("mip", "2dgs"):
        comments.append(f"SplatRenderMode: {attrs['render_mode']}")
    if attrs.get("postshot_anti_aliasing"):
        comments.append("postshot.anti_aliasing=1")
    return comments


def epsg_code(crs: object) -> str | None:
    """Return the code of "EPSG:32651", 32651, or "EPSG:32651+5773" with its heights; else None."""
    match = _EPSG.fullmatch(str(crs).strip()) or _EPSG.fullmatch(f"epsg {crs}")
    if not match or not int(match[1]):
        return None
    return "+".join(str(int(code)) for code in match.groups() if code)


def _up(match: re.Match[str], is_brush: bool) -> str:
    """Brush writes "y" for the usual axes, where y points down, and negates a vector's z."""
    if match[1]:
        return "-y" if is_brush and match[1].lower() == "y" else match[1].lower()
    return nearest_axis(np.array(match.groups()[1:], float) * (1, 1, -1 if is_brush else 1))
