"""What to type into Unreal and Unity for a heightmap, and the sizes that they take."""

from typing import Any

from splatflow.core.errors import warn
from splatflow.terrain.exports.coding import Coding
from splatflow.terrain.placement import Placement

UNITY_SIDES = [2**power + 1 for power in range(5, 13)]
# A landscape is whole components, each of 1 or 2 sections of 2^k - 1 quads along a side.
UNREAL_QUADS = [sections * (2**power - 1) for power in range(3, 9) for sections in (1, 2)]
UNREAL_MOST_COMPONENTS = 32
UNREAL_LARGE_QUADS = 510  # World Partition takes any number of these, or of half as many.


def engine_settings(place: Placement, sides: tuple[int, int], coding: Coding) -> dict[str, Any]:
    """Return the settings for images of `sides` (width, height), which have north up."""
    metres = place.frame.units.up
    x, y = (abs(step) * metres for step in place.middle_steps())
    offset, scale = coding.offset * metres, coding.scale * metres
    return {
        # At a scale of 100 a quad is 1 m, and a value is 1/128 m from 32768.
        "unreal": {
            "scale": _rounded(100 * x, 100 * y, 12800 * scale),
            "location_z": _rounded(100 * (offset + 2**15 * scale))[0],
        },
        # Unity divides by 65536, and puts the first row at z = 0, in the south.
        "unity": {
            "size": _rounded(x * (sides[0] - 1), 2**16 * scale, y * (sides[1] - 1)),
            "position_y": _rounded(offset)[0],
            "resolution": sides[0],
            "depth": 16,
            "byte_order": "Windows",
            "flip_vertically": True,
        },
    }


def engine_lines(settings: dict[str, Any], is_png: bool) -> list[str]:
    unreal, unity = settings["unreal"], settings["unity"]
    lines = [
        "Unreal: scale X {:.8g}, Y {:.8g}, Z {:.8g}; location Z {:.8g}".format(
            *unreal["scale"], unreal["location_z"]
        ),
        "Unity: size X {:.8g}, Y {:.8g}, Z {:.8g}; position Y {:.8g}; ".format(
            *unity["size"], unity["position_y"]
        )
        + "16 bits, byte order Windows, flip vertically on",
    ]
    return lines[:1] if is_png else lines


def warn_of_size(name: str, sides: tuple[int, int]) -> None:
    """`.raw` is Unity's name for a heightmap, and `.png` and `.r16` are Unreal's."""
    if name.lower().endswith(".raw"):
        engine, side = "Unity", min(UNITY_SIDES, key=lambda side: abs(side - max(sides)))
        nearest = side, side
    else:
        engine, nearest = "Unreal", _nearest_for_unreal(sides)
    if nearest != sides:
        warn(
            f"{name}: {engine} does not take a heightmap of {sides[0]}x{sides[1]} samples as it "
            f"is. The nearest size that works is {nearest[0]}x{nearest[1]}."
        )


def _nearest_for_unreal(sides: tuple[int, int]) -> tuple[int, int]:
    def fitted(quads: int) -> tuple[int, int]:
        most = UNREAL_MOST_COMPONENTS if 2 * quads < UNREAL_LARGE_QUADS else max(sides)
        width, height = (min(max(round((n - 1) / quads), 1), most) * quads + 1 for n in sides)
        return width, height

    if sides in map(fitted, UNREAL_QUADS):
        return sides
    # Small sections work too, but cost many more draw calls, so they are never the advice.
    sizes = [fitted(quads) for quads in UNREAL_QUADS if quads >= 63 or max(sides) < 64]
    return min(sizes, key=lambda size: abs(size[0] - sides[0]) + abs(size[1] - sides[1]))


def _rounded(*values: float) -> list[float]:
    return [float(f"{value:.12g}") for value in values]
