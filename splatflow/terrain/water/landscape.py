"""Any window of a world that drains.

One coarse grid drains the whole world. Each level below it halves the cells: it carries the streams
down, raises ridges between them, lets the new nodes join as tributaries, and erodes. A level reads
only `HALO` cells around, so a window costs little more than its own samples.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy import float32

from splatflow.core.arrays import Doubles, Flags, Floats, Integers
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.terrain.water import basins, channels, slopes, streams
from splatflow.terrain.water.network import (
    AREA,
    BOUNDLESS,
    CHANCE,
    HEIGHT,
    OUTLET,
    PLANES,
    SEA,
    UNLINKED,
    Links,
    Network,
    X,
    Y,
    sample_at,
)

GATHERINGS, EROSIONS, CREEPS, BASE_EROSIONS = 3, 3, 2, 40
# Streams reach 4 cells, the sea 1, ridges 2, joining 1, and each round of the others 1.
HALO = 8 + GATHERINGS + 2 * EROSIONS + CREEPS
SHARED_SIDE = 2 * HALO + 4  # Far above any window, its neighbours ask for the same few cells.
BASE_SIDE, MOST_TILEABLE_BASE_CELLS = 64, 256**2
CELLS_PER_WAVELENGTH = 16  # of the coarsest grid, in a world that is narrow enough
STEEPNESS, RIDGE_STEEPNESS, FOLLOW = 0.88, 0.65, 0.9
SHORE = 0.03  # of a ridge's steepness: how high a node may be that the sea comes in beside
WIDEST_FLOOR = 1 / 32  # of the wavelength, on either side of a river
SPREAD = float32(0.8)  # the share of its cell in which a new node may lie
PROBES = 24
COASTAL = 0.15  # Where the noise is lower than this, the sea may be near.
# A channel lies this far below its banks, so that it still shows in a valley floor of one level.
BANK_HEIGHT, BANK_AREA = 0.003, 300.0
WORN = 0.3  # measured: erosion takes this share of the highest land's rise, on average
SUMMITS = 0.7  # Heights above this are squeezed, so that they never reach 1.


class LandNoise(Protocol):
    """The noise, as a share of the land's range. It is below 0 at sea."""

    def land_at(self, x: Doubles, y: Doubles) -> Floats: ...

    def land_in(self, rows: range, columns: range) -> Floats: ...


@dataclass(frozen=True)
class Landscape:
    """Lengths are in samples."""

    ground: LandNoise
    seed: int
    wavelength: float
    finest_wavelength: float
    size: tuple[int, int]
    """Width and height, of the world or of its period."""
    repeats: bool

    def window(self, rows: range, columns: range, level: int = 0) -> tuple[Floats, Floats]:
        """Return heights in the unit of the ground, and drainage areas, which are 0 at sea."""
        network, land = self._network(level, rows, columns)
        i, j = rows.start - network.top, columns.start - network.left
        inside = np.s_[i : i + len(rows), j : j + len(columns)]
        at_sea, areas = network.links[inside] == SEA, np.maximum(network.nodes[AREA][inside], 1)
        if level:
            areas *= float32(4**level)
        # Every step here is monotone even as it is rounded, or it could leave a pit.
        heights = network.nodes[HEIGHT][inside] + BANK_HEIGHT / (1 + areas / BANK_AREA)
        high, rest = heights > SUMMITS, 1 - SUMMITS
        heights[high] = np.maximum(1 - rest * rest / (heights[high] - SUMMITS + rest), SUMMITS)
        depths = np.minimum(land[inside], float32(-1e-20))
        return np.where(at_sea, depths, heights), np.where(at_sea, float32(0), areas)

    def around(self, rows: range, columns: range) -> tuple[Floats, Floats]:
        """Return the network's own window, wider by a river's reach, with no area off the world."""
        wider = [
            range(at.start - channels.REACH, at.stop + channels.REACH) for at in (rows, columns)
        ]
        heights, areas = Landscape.window(self, wider[0], wider[1])
        if not self.repeats:
            i, j = (np.array(at) for at in wider)
            areas[(i < 0) | (i >= self.size[1])] = areas[:, (j < 0) | (j >= self.size[0])] = 0
        return heights, areas

    def river_widths(self, rows: range, columns: range) -> Floats:
        """Return the width of the widest river that covers each sample, or 0."""
        areas = self.around(rows, columns)[1]
        return channels.spread(areas, channels.widths_for(areas), np.zeros_like(areas), np.maximum)

    def shows_valleys(self, step: int) -> bool:
        """Whether samples this far apart are told better by the network than by the noise."""
        level = step.bit_length() - 1
        return level < self.base_level and not self._is_coarse(level)

    def overview(self, rows: range, columns: range) -> Floats:
        """Return heights at samples a power of two apart, from the cells of that size around."""
        level, places = rows.step.bit_length() - 1, []
        for samples, side in zip((rows, columns), self.size[::-1], strict=True):
            at = (np.array(samples) + 0.5) / rows.step - 0.5
            places.append(at if self.repeats else at.clip(0, (side - 1) >> level))
        spans = [range(math.floor(at[0]), math.floor(at[-1]) + 2) for at in places]
        heights = self.window(spans[0], spans[1], level)[0]
        for at, span in zip(places, spans, strict=True):
            before = np.floor(at).astype(np.intp) - span.start
            share = (at - np.floor(at)).astype(float32)[:, None]
            heights = (heights[before] + share * (heights[before + 1] - heights[before])).T
        return heights

    def courses(self, rows: range, columns: range) -> tuple[Floats, Links]:
        """Return each sample's drainage area, which is 0 at sea, and its link."""
        network = self._network(0, rows, columns)[0].cut(rows, columns)
        return np.where(network.links == SEA, float32(0), network.nodes[AREA]), network.links

    def streams(self, level: int, rows: range, columns: range) -> Floats:
        """Return the drainage area of the stream in each cell of a level, in samples."""
        network = self._network(level, rows, columns)[0].cut(rows, columns)
        is_sink = (network.links == SEA) | (network.links == OUTLET)
        return np.where(is_sink, float32(0), network.nodes[AREA]) * float32(4**level)

    @property
    def base_level(self) -> int:
        side = max(self.wavelength / CELLS_PER_WAVELENGTH, max(self.size) / BASE_SIDE, 2)
        level = (math.ceil(side) - 1).bit_length()
        while self.repeats and any(length % (1 << level) for length in self.size):
            level -= 1
        return level

    def check(self) -> None:
        """Refuse a period in which the network cannot repeat."""
        width, height = self.size
        level = self.base_level
        if self.repeats and (not level or width * height >> 2 * level > MOST_TILEABLE_BASE_CELLS):
            step = 1 << max((max(self.size) // 256).bit_length(), 1)
            x, y = (max(round(side / step), 1) * step for side in self.size)
            raise SplatflowError(
                f"A fluvial world cannot repeat after {width}x{height} samples: its period must "
                f"divide into a coarse grid. Give a period such as {x}x{y}."
            )

    def _network(self, level: int, rows: range, columns: range) -> tuple[Network, Floats]:
        """Return a level with its noise. It is right in these cells, and spoiled further out."""
        if level == self.base_level:
            return _base(self)
        above = [range((at.start - HALO) // 2, (at.stop + HALO + 1) // 2) for at in (rows, columns)]
        make = _remembered if max(map(len, above)) <= SHARED_SIDE else Landscape._network
        coarse = make(self, level + 1, *above)[0].cut(*above)
        streams.round_corners(coarse.nodes, coarse.links)
        fine = self._scattered(level, *(range(2 * at.start, 2 * at.stop) for at in above))
        _, _, _, nodes, links = fine
        streams.split(coarse.nodes, coarse.links, nodes, links)
        if not level:
            nodes[X] = nodes[Y] = 0.5
        land, cell = self._land(fine), 1 << level
        steepness, hillside_area, _ = self._erosion(level)
        root = math.sqrt(1 + float(hillside_area))
        ridges = RIDGE_STEEPNESS * float(steepness) * math.sqrt(math.sqrt(root)) / root
        shore = BOUNDLESS if self._is_coarse(level) else float32(SHORE * ridges)
        slopes.flood(nodes, links, land, shore)
        if (links[1:-1, 1:-1] == SEA).all():
            return fine, land
        follow = FOLLOW * cell / (cell + self.wavelength / 5)
        slopes.raise_ridges(nodes, links, land, float32(ridges), float32(follow))
        slopes.join(nodes, links)
        rain = self._inside(fine).astype(float32)
        for _ in range(GATHERINGS):
            slopes.gather(nodes, links, rain)
        for turn in range(EROSIONS):
            if turn:
                slopes.capture(nodes, links)
            self._erode(nodes, links, land, level)
        for _ in range(0 if level else CREEPS):
            slopes.creep(nodes, links)
        return fine, land

    def _erode(self, nodes: Floats, links: Links, land: Floats, level: int) -> None:
        slopes.erode(nodes, links, land, *self._erosion(level))

    def _is_coarse(self, level: int) -> bool:
        return CELLS_PER_WAVELENGTH << level >= self.wavelength

    def _erosion(self, level: int) -> tuple[float32, float32, float32]:
        """Return the steepness, the area at which streams begin, and the widest floor."""
        cell, finest = 1 << level, max(self.finest_wavelength, 4)
        steepness = STEEPNESS * math.sqrt(math.sqrt(cell / self.wavelength))
        hillside_area, widest = finest * finest / (2 * cell * cell), WIDEST_FLOOR * self.wavelength
        return float32(steepness), float32(hillside_area), float32(widest / cell)

    def _scattered(self, level: int, rows: range, columns: range) -> Network:
        shape = len(rows), len(columns)
        nodes, links = np.zeros((PLANES, *shape), float32), np.full(shape, UNLINKED, np.uint8)
        network = Network(level, rows.start, columns.start, nodes, links)
        cells = [at.astype(np.uint32) for at in self._cells(network)]
        streams.draw(nodes[CHANCE], cells[0], cells[1], self._key(level, "chance"))
        for plane in (X, Y) if level else ():
            streams.draw(nodes[plane], cells[0], cells[1], self._key(level, f"place {plane}"))
            nodes[plane] = _place_in_cell(nodes[plane])
        return network

    def _key(self, level: int, purpose: str) -> int:
        name = f"{self.seed % 2**64} water {level} {purpose}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")

    def _cells(self, network: Network) -> tuple[Integers, Integers]:
        """Return the numbers of the rows and the columns, within the first period."""
        (width, height), (down, across) = self.size, network.links.shape
        rows, columns = network.top + np.arange(down), network.left + np.arange(across)
        if self.repeats:
            return rows % (height >> network.level), columns % (width >> network.level)
        return rows, columns

    def _inside(self, network: Network) -> Flags:
        """Tell which cells have their middle in the world."""
        rows, columns = (
            (cells >= 0) & ((2 * cells + 1) << network.level < 2 * side)
            for cells, side in zip(self._cells(network), self.size[::-1], strict=True)
        )
        return np.asarray(rows[:, None] & columns)

    def _land(self, network: Network) -> Floats:
        """Return the noise under each node, once the new nodes of large cells have sunk.

        Such a cell may hold whole islands. Its stream belongs in its lowest place, or in its sea.
        A cell with any sea must find it, or a river would later cross that bay on a dam.
        """
        level, top, left, nodes, links = network
        if not level and not self.repeats:
            return self.ground.land_in(
                range(top, top + links.shape[0]), range(left, left + links.shape[1])
            )
        rows, columns = self._cells(network)
        land = self.ground.land_at(
            sample_at(columns, nodes[X], level), sample_at(rows[:, None], nodes[Y], level)
        )
        sinking = int(PROBES * (1 << level) / self.wavelength)
        sinking *= sinking > PROBES // 8
        if not level or not self._is_coarse(level):
            return land
        flat, near = land.reshape(-1), np.flatnonzero(links == UNLINKED)
        down, across = np.repeat(rows, len(columns)), np.tile(columns, len(rows))
        for probe in range(PROBES):
            heights = flat[near]
            near = near[(heights >= 0) & ((probe < sinking) | (heights < COASTAL))]
            if not near.size:
                break
            i, j, draws = down[near], across[near], np.empty((2, near.size), float32)
            for out, plane in zip(draws, (X, Y), strict=True):
                key = self._key(level, f"probe {probe} {plane}")
                streams.draw_at(out, i.astype(np.uint32), j.astype(np.uint32), key)
            x, y = _place_in_cell(draws)
            places = sample_at(j, x, level)[None], sample_at(i, y, level)[None]
            found = self.ground.land_at(*places)[0]
            lower = np.flatnonzero(found < (flat[near] if probe < sinking else 0))
            for kept, values in ((nodes[X], x), (nodes[Y], y), (flat, found)):
                kept.put(near[lower], values[lower])
        return land


def _place_in_cell(draws: Floats) -> Floats:
    return (draws - float32(0.5)) * SPREAD + float32(0.5)


_remembered = lru_cache(maxsize=32)(Landscape._network)


def mean_heights(land: Floats) -> Floats:
    """Return about how high the land stands, over ridges and valleys, where the noise is this."""
    return np.where(land < 0, land, float32(FOLLOW) * land * (1 - float32(WORN) * land))


@lru_cache(maxsize=16)
def _base(landscape: Landscape) -> tuple[Network, Floats]:
    level, margin = landscape.base_level, 0 if landscape.repeats else 2
    columns, rows = (range(-margin, ceil_div(n, 1 << level) + margin) for n in landscape.size)
    network = landscape._scattered(level, rows, columns)
    _, _, _, nodes, links = network
    land = landscape._land(network)
    nodes[HEIGHT] = np.maximum(land, 0) * float32(FOLLOW)
    if not landscape.repeats:
        (x, y), (width, height) = network.samples(), landscape.size
        outside = (x < 0) | (y < 0) | (x >= width) | (y >= height)
        links[outside] = OUTLET
        nodes[HEIGHT][outside] *= float32(0.5)
    links[land < 0] = SEA
    if (links == UNLINKED).all():
        raise SplatflowError(
            "A fluvial world that repeats has no edge, so its rivers need a sea, and this one has "
            "too little. Lower the land fraction or the domain's min, or do not make it tileable."
        )
    basins.drain(nodes, links)
    whole = network.cut(*(range(at.start - 1, at.stop + 1) for at in (rows, columns)))
    around = np.pad(land, 1, "wrap")
    for _ in range(BASE_EROSIONS):
        landscape._erode(whole.nodes, whole.links, around, level)
        whole.nodes[...] = np.pad(whole.nodes[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1)), "wrap")
    return whole.cut(rows, columns), land
