"""Kernels that shape the land between a network's streams.

`land` is the noise under each node: a share of the land's range, and below 0 at sea. It says where
the coast is and how fast the land rises. A kernel reads one cell around, unless it says otherwise.
"""

from typing import Any

import numpy as np
from numpy import float32

from splatflow.core.jit import inline, kernel
from splatflow.terrain.water.network import (
    ACROSS,
    AREA,
    BOUNDLESS,
    CHANCE,
    DOWN,
    FLOOR,
    HEIGHT,
    OUTLET,
    SEA,
    UNLINKED,
    Floats,
    Links,
    X,
    Y,
)

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)
FLOOR_SLOPE = float32(0.03)  # of a valley floor, as a share of a hillside's
FLOOR_WIDTH = float32(0.05)  # on either side, over the square root of the area
BANKED_AREA = 60  # no new node lies below a stream of this many cells beside it
RIVER_AREA = 400  # a stream of this many cells goes on where the noise has a pond
BANK_PER_DEPTH = float32(4)  # how much higher the shore may be, where the noise is deep
CAPTURED_AREA, CAPTURING_SLOPE = 16, float32(2)  # at most, and in the slopes of its own link
CHANNEL_AREA = float32(100)  # soil creeps half as fast in a channel of this many samples


@inline
def _distance(nodes: Floats, i: int, j: int, down: int, across: int) -> Any:
    dx = float32(across) + nodes[X, i + down, j + across] - nodes[X, i, j]
    dy = float32(down) + nodes[Y, i + down, j + across] - nodes[Y, i, j]
    return np.sqrt(dx * dx + dy * dy + float32(0.01))


@inline
def _uplift(land: Any) -> Any:
    return float32(0.04) + float32(1.4) * land / (ONE + land + land)


@inline
def _beyond(floor: Any, distance: Any) -> Any:
    """Return how much of a distance from a stream counts as hillside."""
    return max(distance - floor, ZERO) + FLOOR_SLOPE * distance


@kernel
def flood(nodes: Floats, links: Links, land: Floats, shore: Any) -> None:
    """Let the sea in, beside nodes no higher than `shore`: on a hill it would be a sinkhole.

    A river that is about to reach it has the sea's area, and ends here. With a `shore` of
    BOUNDLESS the sea comes in wherever the noise has it.
    """
    rows, columns = links.shape
    before = np.empty((rows, columns), float32)
    for i in range(rows):
        for j in range(columns):
            before[i, j] = BOUNDLESS if links[i, j] == UNLINKED else nodes[HEIGHT, i, j]
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            area = nodes[AREA, i, j]
            if land[i, j] < 0 and (shore == BOUNDLESS or area < RIVER_AREA or area == BOUNDLESS):
                lowest = BOUNDLESS
                for u in range(-1, 2):
                    for v in range(-1, 2):
                        lowest = min(lowest, before[i + u, j + v])
                if lowest <= shore - BANK_PER_DEPTH * land[i, j]:
                    links[i, j], nodes[HEIGHT, i, j], nodes[AREA, i, j] = SEA, 0, BOUNDLESS


@kernel
def raise_ridges(nodes: Floats, links: Links, land: Floats, steepness: Any, follow: Any) -> None:
    """Give each unlinked node the mean of the heights that the streams within two cells offer.

    Each offers its own, plus a hillside, plus `follow` times the rise of the noise.
    """
    rows, columns = links.shape
    for i in range(2, rows - 2):
        for j in range(2, columns - 2):
            if links[i, j] != UNLINKED:
                continue
            here = max(land[i, j], ZERO)
            slope = steepness * _uplift(here) * (float32(0.8) + float32(0.4) * nodes[CHANCE, i, j])
            total = weights = bank = floor = ZERO
            lowest = BOUNDLESS
            for u in range(-2, 3):
                for v in range(-2, 3):
                    if links[i + u, j + v] == UNLINKED:
                        continue
                    distance, there = _distance(nodes, i, j, u, v), nodes[HEIGHT, i + u, j + v]
                    room = nodes[FLOOR, i + u, j + v]
                    hillside = slope * _beyond(room, distance)
                    weight = max(float32(2.3) - distance, float32(0.01)) / distance
                    rise = follow * (here - max(land[i + u, j + v], ZERO))
                    total += weight * weight * (there + rise + hillside)
                    weights += weight * weight
                    if abs(u) < 2 and abs(v) < 2:
                        lowest = min(lowest, there + float32(0.2) * hillside)
                        floor = max(floor, room - distance)
                        if nodes[AREA, i + u, j + v] > BANKED_AREA:
                            bank = max(bank, there)
            # No stream has a smaller area than 4, so this is an upper bound that may join any.
            nodes[AREA, i, j], nodes[FLOOR, i, j] = 4, floor
            nodes[HEIGHT, i, j] = max(total / weights, lowest, bank)


@kernel
def join(nodes: Floats, links: Links) -> None:
    """Link each unlinked node down its steepest slope. A level link may only end on a stream."""
    rows, columns = links.shape
    before = links.copy()
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            if before[i, j] != UNLINKED:
                continue
            steepest, chosen = -ONE, UNLINKED
            for u in range(-1, 2):
                for v in range(-1, 2):
                    drop = nodes[HEIGHT, i, j] - nodes[HEIGHT, i + u, j + v]
                    slope = drop / _distance(nodes, i, j, u, v)
                    is_way = (drop > 0) | ((drop == 0) & (before[i + u, j + v] != UNLINKED))
                    if is_way & (slope > steepest):
                        steepest, chosen = slope, 3 * u + v + OUTLET
            links[i, j] = chosen


@kernel
def capture(nodes: Floats, links: Links) -> None:
    """Turn a small stream down a much steeper slope, into one that is at least as large.

    Or it would stay behind as a wall or a pillar, where the land around it is cut away.
    """
    rows, columns = links.shape
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            down, across = DOWN[links[i, j]], ACROSS[links[i, j]]
            height, area = nodes[HEIGHT, i, j], nodes[AREA, i, j]
            if not (down or across) or area > CAPTURED_AREA:
                continue
            drop = height - nodes[HEIGHT, i + down, j + across]
            steepest = CAPTURING_SLOPE * drop / _distance(nodes, i, j, down, across)
            for u in range(-1, 2):
                for v in range(-1, 2):
                    slope = (height - nodes[HEIGHT, i + u, j + v]) / _distance(nodes, i, j, u, v)
                    if (slope > steepest) & (nodes[AREA, i + u, j + v] >= area):
                        steepest, links[i, j] = slope, 3 * u + v + OUTLET


@kernel
def gather(nodes: Floats, links: Links, rain: Floats) -> None:
    """Lower each area to what flows in. Unlike a new count, this cannot break a river."""
    rows, columns = links.shape
    inflow = rain.copy()
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            inflow[i + DOWN[links[i, j]], j + ACROSS[links[i, j]]] += nodes[AREA, i, j]
    for i in range(rows):
        for j in range(columns):
            nodes[AREA, i, j] = min(nodes[AREA, i, j], inflow[i, j])


@kernel
def erode(
    nodes: Floats, links: Links, land: Floats, steepness: Any, hillside_area: Any, widest: Any
) -> None:
    """Cut each link down to the stream-power law: its slope falls as area to the power of 3/8."""
    rows, columns = links.shape
    heights, floors = nodes[HEIGHT].copy(), nodes[FLOOR].copy()
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            down, across = DOWN[links[i, j]], ACROSS[links[i, j]]
            if down or across:
                distance, room = _distance(nodes, i, j, down, across), floors[i + down, j + across]
                area, here = nodes[AREA, i, j], max(land[i, j], ZERO)
                width = FLOOR_WIDTH * np.sqrt(area) / (ONE + float32(4) * here)
                nodes[FLOOR, i, j] = max(width * widest / (width + widest), room - distance)
                root = np.sqrt(area + hillside_area)
                fall = steepness * _uplift(here) * np.sqrt(np.sqrt(root)) / root
                # The floor flattens small streams that cross it, and leaves its own river alone.
                run = distance if width + width > room else min(_beyond(room, distance), distance)
                nodes[HEIGHT, i, j] = min(heights[i, j], heights[i + down, j + across] + fall * run)


@kernel
def creep(nodes: Floats, links: Links) -> None:
    """Smooth the hillsides. No node passes half way to its receiver or to a donor."""
    rows, columns = links.shape
    h = nodes[HEIGHT].copy()
    ceiling = np.empty((rows, columns), float32)
    for i in range(rows):
        for j in range(columns):
            ceiling[i, j] = BOUNDLESS
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            r, c = i + DOWN[links[i, j]], j + ACROSS[links[i, j]]
            ceiling[r, c] = min(ceiling[r, c], HALF * (h[i, j] + h[r, c]))
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            down, across = DOWN[links[i, j]], ACROSS[links[i, j]]
            if down or across:
                sides = h[i - 1, j] + h[i + 1, j] + h[i, j - 1] + h[i, j + 1]
                corners = h[i - 1, j - 1] + h[i + 1, j + 1] + h[i + 1, j - 1] + h[i - 1, j + 1]
                change = (sides + sides + corners) / float32(12) - h[i, j]
                wanted = h[i, j] + float32(0.8) * change / (ONE + nodes[AREA, i, j] / CHANNEL_AREA)
                least = HALF * (h[i, j] + h[i + down, j + across])
                nodes[HEIGHT, i, j] = min(max(wanted, least), ceiling[i, j])
