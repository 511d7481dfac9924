"""Draw heights as a map: tinted by height, shaded by slope, with contours and a legend."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from splatflow.core.arrays import Array, Doubles, Flags, Floats

# Colours by the share of the way from sea level to the highest point, or to the deepest.
LAND = {
    0.0: (112, 156, 98),
    0.1: (140, 174, 106),
    0.28: (196, 196, 132),
    0.5: (190, 158, 112),
    0.72: (160, 134, 116),
    0.88: (204, 198, 194),
    1.0: (252, 252, 252),
}
SEA = {0.0: (168, 212, 226), 0.06: (122, 178, 212), 0.4: (66, 124, 180), 1.0: (24, 54, 110)}
SUN_ALTITUDE = math.radians(45)  # from the north-west
SUN = (-0.5, 0.5, math.sqrt(0.5))  # the same, as east, north and up
# Mean slopes that shade well. Terrain outside them is scaled for shading, and the legend says so.
GENTLEST, STEEPEST = 0.08, 1.0
SEA_SHADING, LAND_SHADING = 0.16, 1.25
CONTOURS = 5
ROWS_PER_STRIP = 64
LEGEND_WIDTH, LEGEND_LEAST_HEIGHT = 132, 320
RIVER, VOID = (52, 108, 184), (226, 226, 226)
LEAST_RIVER = 100  # pixels that drain into it
PAPER, INK = (250, 249, 246), (40, 40, 40)


class ColourScale(NamedTuple):
    low: float
    high: float
    land_interval: float = 1
    sea_interval: float = 1

    def tint(self, heights: Array) -> Doubles:
        floor, ceiling = max(self.low, 0), min(self.high, 0)
        rise = (heights - floor) / max(self.high - floor, 1e-30)
        fall = (ceiling - heights) / max(ceiling - self.low, 1e-30)
        # Land runs from 1 to 2 on one ramp of colours, and sea from 0 down to -1.
        stops = [*(-share for share in reversed(SEA)), *(1 + share for share in LAND)]
        colours = np.array([*reversed(SEA.values()), *LAND.values()])
        place = np.where(self.is_land(heights), 1 + np.maximum(rise, 0), -np.maximum(fall, 0))
        return np.stack([np.interp(place, stops, channel) for channel in colours.T], axis=-1)

    def brightness(self, heights: Array, light: Array) -> Doubles:
        """Return the factor for the tint, where this much of the sun's light falls."""
        gain = light / math.sin(SUN_ALTITUDE) - 1
        shading = np.where(self.is_land(heights), LAND_SHADING, SEA_SHADING)
        return np.asarray(1 + shading * gain * np.where(gain > 0, 0.6, 0.8))

    def is_land(self, heights: Array) -> Flags:
        return (heights > 0) | (self.low >= 0)

    def band(self, heights: Floats) -> Array:
        interval = np.where(heights > 0, self.land_interval, self.sea_interval)
        # Less a hair, or rounding would speckle a terrace that lies right on a contour.
        return np.asarray(np.ceil(heights / interval - 1e-3))


def draw_relief(
    heights: Floats,
    shape: tuple[int, int],
    pixel_size: float,
    low: float,
    high: float,
    flow: Floats | None = None,
) -> Image.Image:
    """Draw north-up heights at `shape` pixels, each `pixel_size` wide in the heights' unit.

    NaN is a void. `flow` has the drainage area of each height, as a count of them.
    """
    rows, columns = shape
    if heights.shape != shape:
        small = Image.fromarray(np.ascontiguousarray(heights))
        heights = np.asarray(small.resize((columns, rows), Image.Resampling.BICUBIC))
        # A cubic overshoots, which would put specks of sea in a low river bed.
        linear = np.asarray(small.resize((columns, rows), Image.Resampling.BILINEAR))
        heights = np.where(heights * linear < 0, linear, heights)
    land, sea = high - max(low, 0), min(high, 0) - low
    scale = ColourScale(low, high, _round_step(land / CONTOURS), _round_step(sea / CONTOURS))
    padded = np.pad(heights, 1, "edge")
    exaggeration = _exaggeration(padded, pixel_size, scale)
    picture = Image.new("RGB", (columns + LEGEND_WIDTH, max(rows, LEGEND_LEAST_HEIGHT)), PAPER)
    for top in range(0, rows, ROWS_PER_STRIP):
        strip = _draw_strip(
            padded[top : top + ROWS_PER_STRIP + 2], pixel_size / exaggeration, scale
        )
        picture.paste(Image.fromarray(strip), (0, top))
    if flow is not None:
        picture.paste(RIVER, (0, 0), _river_mask(flow, scale.is_land(heights)))
    _draw_legend(picture, columns, scale, pixel_size, exaggeration)
    return picture


def _river_mask(flow: Floats, on_land: Flags) -> Image.Image:
    """Streams fade in as they grow, and the largest are a pixel wider."""
    doublings = np.log2(np.maximum(flow / LEAST_RIVER, 1))
    strength = np.minimum(doublings / 3, 1)
    banks = np.clip(doublings / 3 - 1.3, 0, 1)
    np.maximum(strength[1:], banks[:-1], out=strength[1:])
    np.maximum(strength[:, 1:], banks[:, :-1], out=strength[:, 1:])
    mask = Image.fromarray((255 * strength).astype(np.uint8))
    return Image.fromarray(
        np.asarray(mask.resize(on_land.shape[::-1], Image.Resampling.BICUBIC)) * on_land
    )


def horn_gradient(padded: Floats, pixel_size: float) -> tuple[Floats, Floats]:
    """Return the slopes to the east and to the south, inside a margin of one pixel."""
    down = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    across = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    run = 8 * pixel_size
    return (down[:, 2:] - down[:, :-2]) / run, (across[2:] - across[:-2]) / run


def hillshade(east: Floats, south: Floats) -> Floats:
    """Return the light that falls on these slopes, from 0 to 1."""
    facing = math.sin(SUN_ALTITUDE) + math.cos(SUN_ALTITUDE) * math.sqrt(0.5) * (east + south)
    return np.asarray(np.maximum(facing / np.sqrt(1 + east * east + south * south), 0))


def _exaggeration(padded: Floats, pixel_size: float, scale: ColourScale) -> float:
    tops = range(0, padded.shape[0] - 2, max(padded.shape[0] // 128, 1))
    slopes = np.concatenate([np.hypot(*horn_gradient(padded[y : y + 3], pixel_size)) for y in tops])
    on_land = scale.is_land(padded[1:-1, 1:-1][:: tops.step])
    slopes = slopes[np.isfinite(slopes) & (on_land | (on_land.mean() <= 0.02))]
    mean = float(slopes.mean()) if slopes.size else 0
    if scale.low == scale.high or not mean or GENTLEST <= mean <= STEEPEST:
        return 1.0
    return _round_step(0.25 / mean)


def _draw_strip(padded: Floats, pixel_size: float, scale: ColourScale) -> NDArray[np.uint8]:
    heights = padded[1:-1, 1:-1]
    brightness = scale.brightness(heights, hillshade(*horn_gradient(padded, pixel_size)))
    brightness[np.isnan(brightness)] = 1
    if scale.low < scale.high:
        for lines, darkness in ((scale.band(padded), 0.85), (scale.is_land(padded), 0.62)):
            here = lines[1:-1, 1:-1]
            brightness[(here != lines[2:, 1:-1]) | (here != lines[1:-1, 2:])] *= darkness
    colours = np.clip(scale.tint(heights) * brightness[..., None], 0, 255)
    colours[np.isnan(heights)] = VOID
    return np.asarray(colours, np.uint8)


def _draw_legend(
    picture: Image.Image, left: int, scale: ColourScale, pixel_size: float, exaggeration: float
) -> None:
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(12)
    left, top = left + 14, 38
    length = min(picture.height - 150, 480)
    # Land and sea each get half of the bar, since their colours and contours have their own scales.
    ends = [scale.high, *([0] if scale.low < 0 < scale.high else []), scale.low]
    places = np.linspace(0, length - 1, len(ends))
    bar = scale.tint(np.interp(np.arange(length), places, ends)).astype(np.uint8)
    picture.paste(Image.fromarray(np.repeat(bar[:, None], 18, axis=1)), (left, top))
    pen.rectangle((left - 1, top - 1, left + 18, top + length), outline=INK)
    pen.text((left, 12), "Height", INK, font)
    labelled: list[float] = []
    for height in [*ends, *_contour_heights(scale)]:
        y = top + float(np.interp(-height, [-end for end in ends], places))
        if all(abs(y - other) >= 13 for other in labelled):
            labelled.append(y)
            pen.line((left + 18, y, left + 23, y), INK)
            text = "0  sea level" if height == 0 > scale.low else f"{height:,.6g}"
            pen.text((left + 27, y - 8), text, INK, font)
    notes = [f"Contours: {scale.land_interval:,g}"] if scale.high > max(scale.low, 0) else []
    if scale.low < min(scale.high, 0):
        notes.append(f"Isobaths: {scale.sea_interval:,g}")
    if exaggeration != 1:
        notes.append(f"Shading: x{exaggeration:g}")
    pen.multiline_text((left, top + length + 14), "\n".join(notes), INK, font)
    distance, y = _round_step(40 * pixel_size), top + length + 96
    right = left + distance / pixel_size
    pen.line([(left, y - 4), (left, y), (right, y), (right, y - 4)], INK)
    pen.text((left + 4, y - 18), f"{distance:,.10g}", INK, font)


def _contour_heights(scale: ColourScale) -> list[float]:
    sides = (
        (max(scale.low, 0), scale.high, scale.land_interval),
        (scale.low, min(scale.high, 0), scale.sea_interval),
    )
    return [
        number * step
        for low, high, step in sides
        for number in range(math.floor(low / step) + 1, math.ceil(high / step))
    ]


def _round_step(least: float) -> float:
    """Return the first of 1, 2, 5, 10, 20... that reaches `least`."""
    if not least > 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
