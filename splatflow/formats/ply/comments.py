"""What PLY comments say of a cloud: where it is, and how to draw it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import slices
from splatflow.place.axes import AXES, nearest_axis
from splatflow.place.crs import crs_text, epsg_code

Origin = tuple[float, float, float]

_NUMBER = r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)"
_ONE_OFFSET = re.compile(r"offset[_ ]?([xyz])[\s=:]+([-+.\d].*?)(?:\s*m)?", re.IGNORECASE)
_OFFSETS = re.compile(r"offset[\s=:(\[]+([-+.\d][-+.,;\de\s]*?)[\s)\]]*(?:\sm)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_EPSG = re.compile(
    r"(?:(?:[cs]rs|epsg)[\s=:]+)?epsg[\s=:]+(\d{1,9}(?:\s*\+\s*(?:epsg:)?\d{1,9})?)(?:\s.*)?",
    re.IGNORECASE,
)
_CRS_PIECE = re.compile(r"crs_text (\S+)")
# Some readers end a line at 1,024 bytes, and some the header at any "end_header".
_PIECE_CHARACTERS, _PLAIN = 200, '+=,:[]"'
_HEADING = re.compile(rf"level_frame_heading {_NUMBER}")
_MODE = re.compile(r"SplatRenderMode[\s=:]+(mip|2dgs)", re.IGNORECASE)
_UP = re.compile(
    rf"vertical[ _]axis[\s=:]+(?:\+?(-?[xyz])|{_NUMBER}[\s,]+{_NUMBER}[\s,]+{_NUMBER})",
    re.IGNORECASE,
)
_POSTSHOT = re.compile(r"postshot\.anti_aliasing\s*=\s*1", re.IGNORECASE)


def parse_comments(comments: Sequence[str], name: object) -> tuple[Origin | None, dict[str, Any]]:
    """Return the origin and the attributes that the file `name` states."""
    offsets: dict[str, str] = {}
    attrs: dict[str, Any] = {}
    for comment in comments:
        if own := _offsets_in(comment):
            offsets |= own
        elif (match := _EPSG.fullmatch(comment)) and epsg_code(match[1]):
            attrs["crs"] = crs_text(match[1])
        elif (match := _HEADING.fullmatch(comment)) and math.isfinite(float(match[1])):
            attrs["heading"] = float(match[1])
        elif match := _UP.fullmatch(comment):
            attrs["up"] = _up(match, any("from brush" in each.lower() for each in comments))
        elif match := _MODE.fullmatch(comment):
            attrs["render_mode"] = match[1].lower()
        elif _POSTSHOT.fullmatch(comment):
            attrs.setdefault("render_mode", "mip")
            attrs["postshot_anti_aliasing"] = 1
    if pieces := [match[1] for match in map(_CRS_PIECE.fullmatch, comments) if match]:
        attrs["crs"] = unquote("".join(pieces))
    return _origin(offsets, name) if offsets else None, attrs


def with_origin(comments: Sequence[str], origin: Origin) -> list[str]:
    return [*(each for each in comments if not _offsets_in(each)), *format_comments(origin, {})]


def format_comments(origin: Origin | None, attrs: Mapping[Any, Any]) -> list[str]:
    """Return the comments that `parse_comments` reads back. No user's text gets in as it is."""
    comments = []
    if origin is not None:
        comments += [f"offset{axis} {float(at)!r}" for axis, at in zip("xyz", origin, strict=True)]
    if code := epsg_code(attrs.get("crs")):
        comments.append(f"epsg {code}")
    elif attrs.get("crs"):
        text = quote(str(attrs["crs"]), _PLAIN, errors="replace").replace("d_h", "d%5Fh")
        comments += [f"crs_text {piece}" for piece in slices(text, _PIECE_CHARACTERS)]
    if str(attrs.get("up")) in AXES:
        comments.append(f"Vertical Axis: {attrs['up']}")
    if attrs.get("heading") and attrs.get("crs"):
        comments.append(f"level_frame_heading {float(attrs['heading'])!r}")
    if str(attrs.get("render_mode")) in ("mip", "2dgs"):
        comments.append(f"SplatRenderMode: {attrs['render_mode']}")
    if attrs.get("postshot_anti_aliasing"):
        comments.append("postshot.anti_aliasing=1")
    return comments


def _offsets_in(comment: str) -> dict[str, str]:
    if match := _ONE_OFFSET.fullmatch(comment):
        return {match[1].lower(): match[2]}
    if match := _OFFSETS.fullmatch(comment):
        words = [word.strip(",;") for word in re.split(r"[\s;]+", match[1])]
        words = [*filter(None, words)] if len(words) > 2 else re.split(r"[\s,;]+", match[1])
        if len(words) >= 3:
            return dict(zip("xyz", (*words[:2], " ".join(words[2:])), strict=True))
    return {}


def _origin(offsets: Mapping[str, str], name: object) -> Origin:
    """A comma is a decimal mark or parts thousands. One number may tell which for the others."""
    kinds = [
        (bool(_GROUPED.fullmatch(text)), bool(_DECIMAL_COMMA.fullmatch(text)))
        for text in offsets.values()
    ]
    is_grouped = (True, False) in kinds or any("." in text for text in offsets.values())
    is_decimal = (False, True) in kinds
    values = dict.fromkeys("xyz", 0.0)
    for (axis, text), (grouped, decimal) in zip(offsets.items(), kinds, strict=True):
        if grouped and decimal:
            grouped, decimal = is_grouped and not is_decimal, is_decimal and not is_grouped
        plain = text.replace(",", "" if grouped else "." if decimal else ",")
        values[axis] = float(plain) if re.fullmatch(_NUMBER, plain, re.IGNORECASE) else math.nan
        if not math.isfinite(values[axis]):
            raise SplatflowError(
                f"{name} gives the {axis} of its offset as {text!r:.40}, which is not one clear "
                "number, so its place is unknown. Give the whole offset as --origin X,Y,Z."
            )
    return values["x"], values["y"], values["z"]


def _up(match: re.Match[str], is_brush: bool) -> str:
    """Brush writes "y" for the usual axes, where y points down, and negates a vector's z."""
    if match[1]:
        return "-y" if is_brush and match[1].lower() == "y" else match[1].lower()
    return nearest_axis(np.array(match.groups()[1:], float) * (1, 1, -1 if is_brush else 1))
