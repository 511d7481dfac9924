"""A scene survey as `info` gives it: in values that JSON can hold, and in words."""

import math
from collections.abc import Iterator
from typing import Any

from splatflow.core.wording import Line
from splatflow.formats.splat_values import Array
from splatflow.place.axes import direction_of
from splatflow.splats.scene.planes import along
from splatflow.splats.scene.survey import Scene

_KINDS = {"object": "an object", "interior": "an interior", "site": "an open site"}


def scene_facts(scene: Scene, origin: Array) -> dict[str, Any]:
    sample, up = scene.sample, scene.likely_up
    low, high = (sample.bulk + origin).tolist()
    places = scene.standpoints if scene.is_walked else []
    return {
        "kind": scene.kind,
        "walked": scene.is_walked,
        "up": up if isinstance(up, str) else list(up),
        "up_is_guessed": not scene.stated_up,
        "floor": _floor_facts(scene, origin),
        "subject": {"min": low, "max": high},
        "background_share": 1 - float(sample.within(sample.bulk).mean()),
        "viewpoints": [
            {"eye": (eye + origin).tolist(), "target": (target + origin).tolist()}
            for eye, target in places
        ],
    }


def scene_lines(facts: dict[str, Any]) -> Iterator[Line]:
    low, high = facts["subject"]["min"], facts["subject"]["max"]
    side = max(b - a for a, b in zip(low, high, strict=True))
    decimals = max(2, 3 - math.floor(math.log10(side or 1)))

    def point(values: list[float]) -> str:
        return ",".join(f"{value:z.{decimals}f}" for value in values)

    kind = _KINDS[facts["kind"]] + ", taken on foot" * (facts["walked"] and facts["kind"] == "site")
    yield "Scene", kind + f"; {facts['up']} is up, by a guess" * facts["up_is_guessed"]
    if floor := facts["floor"]:
        text = f"through {point(floor['point'])}, {floor['tilt']:.1f} degrees off level"
        ceiling = floor["ceiling"] and f", {floor['ceiling']:.3g} under its ceiling"
        yield "Ground" if facts["kind"] == "site" else "Floor", text + (ceiling or "")
    background = f"; {facts['background_share']:.1%} of the splats lie outside"
    yield "Subject", f"from {point(low)} to {point(high)}{background}"
    if views := facts["viewpoints"]:
        best = f"--eye {point(views[0]['eye'])} --target {point(views[0]['target'])}"
        yield "Views", f"{len(views)} places to stand; the best is {best}"


def _floor_facts(scene: Scene, origin: Array) -> dict[str, Any] | None:
    if not (floor := scene.floor):
        return None
    middle, normal = scene.sample.body.mean(axis=0), floor.axes[2]
    point = middle + (floor.height - along(normal, middle)) * normal
    cosine = float(along(normal, direction_of(scene.likely_up)))
    return {
        "point": (point + origin).tolist(),
        "normal": normal.tolist(),
        "tilt": math.degrees(math.acos(min(cosine, 1))),
        "ceiling": floor.storey,
        "wall_direction": floor.axes[0].tolist() if floor.has_walls else None,
    }
