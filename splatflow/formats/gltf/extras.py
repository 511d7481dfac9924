"""The `extras` of a glTF's or a tileset's asset, from which a cloud's own frame is restored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arguments import number, triple
from splatflow.formats.splat_values import Array
from splatflow.place.axes import checked_axis
from splatflow.place.frame import Frame


class Restored(NamedTuple):
    from_gltf: Array
    """The 3x3 matrix from glTF's axes and metres to the cloud's own."""
    origin: tuple[float, float, float] | None
    attrs: dict[str, Any]


def extras_of(frame: Frame, metres_per_unit: Array, attrs: Mapping[Any, Any]) -> dict[str, Any]:
    facts = {
        "crs": frame.crs,
        "render_mode": attrs.get("render_mode") and str(attrs["render_mode"]),
        "guessed_up" if frame.is_up_guessed else "up": frame.up,
        "origin": frame.origin,
        "heading": frame.heading,
        "metres_per_unit": metres_per_unit.tolist() if (metres_per_unit != 1).any() else None,
    }
    known = {name: fact for name, fact in facts.items() if fact is not None}
    return {"splatflow": known} if known else {}


def restored(document: Mapping[str, Any], usual_up: str) -> Restored:
    """A file of another program is given `usual_up`."""
    extras = document.get("asset", {}).get("extras")
    facts = (extras.get("splatflow") if isinstance(extras, dict) else None) or {}
    facts = facts if {"crs", "guessed_up"} & set(facts) else {"up": usual_up, **facts}
    attrs: dict[str, Any] = {n: str(facts[n]) for n in ("crs", "up", "render_mode") if n in facts}
    if "heading" in facts:
        attrs["heading"] = number("its heading", facts["heading"])
    origin = triple("its origin", facts["origin"]) if "origin" in facts else None
    up = facts.get("up", facts.get("guessed_up"))
    frame = Frame(origin, up and checked_axis(up), attrs.get("crs"), heading=attrs.get("heading"))
    metres = triple("its metres per unit", facts.get("metres_per_unit", (1, 1, 1)))
    return Restored(np.transpose(frame.to_y_up) / metres, origin, attrs)  # type: ignore[arg-type]
