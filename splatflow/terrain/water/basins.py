"""Drain the coarsest grid of a world: the only step that looks at all of it."""

import heapq
import math

import numpy as np

from splatflow.terrain.water.network import (
    AREA,
    BOUNDLESS,
    HEIGHT,
    OUTLET,
    UNLINKED,
    Floats,
    Links,
    X,
    Y,
)

BREACH_FALL = 0.98  # the most that a receiver keeps of its donor's height


def drain(nodes: Floats, links: Links) -> None:
    """Link every unlinked node, count the areas, and cut through whatever dams a basin.

    This is Priority-Flood (Barnes and others, 2014): nodes are visited from the sea and the outlets
    inwards, lowest first. Each takes its steepest way to one that was visited before it. The grid
    wraps around, which only matters where no ring of outlets closes it.
    """
    rows, columns = links.shape
    heights, xs, ys = (nodes[plane].ravel().tolist() for plane in (HEIGHT, X, Y))
    waiting = links == UNLINKED
    steps = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
    beside = np.any([np.roll(waiting, step, (0, 1)) for step in steps], axis=0)
    queue = [(heights[at], at) for at in np.flatnonzero(beside & ~waiting).tolist()]
    heapq.heapify(queue)
    unseen, drained, order = waiting.ravel().tolist(), (~waiting).ravel().tolist(), []
    while queue:
        height, at = heapq.heappop(queue)
        (i, j), ways = divmod(at, columns), []
        for down, across in steps:
            other = (i + down) % rows * columns + (j + across) % columns
            if unseen[other]:
                unseen[other] = False
                heapq.heappush(queue, (heights[other], other))
            elif drained[other] and not drained[at]:
                dx, dy = across + xs[other] - xs[at], down + ys[other] - ys[at]
                slope = (height - heights[other]) / math.sqrt(dx * dx + dy * dy + 0.01)
                ways.append((slope, other, 3 * down + across + OUTLET))
        if ways:
            _, receiver, links[i, j] = max(ways)
            drained[at] = True
            order.append((at, receiver))
    areas = [1.0] * links.size
    for at, receiver in reversed(order):
        areas[receiver] += areas[at]
        heights[receiver] = min(heights[receiver], BREACH_FALL * heights[at])
    nodes[HEIGHT] = np.reshape(heights, links.shape)
    nodes[AREA] = np.where(waiting, np.reshape(areas, links.shape), BOUNDLESS)
