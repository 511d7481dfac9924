"""Generated worlds as lazy grids."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex

from splatflow.core import arguments, progress
from splatflow.core.errors import SplatflowError
from splatflow.terrain.noise.grid import block_shape, seed_number
from splatflow.terrain.noise.recipe import KINDS, Recipe
from splatflow.terrain.noise.world import BLOCK_SIDE, MAX_SIDE, SOUTHWARD, World
from splatflow.terrain.quantize import Domain, as_domain, levels_up_to_zero

DEFAULT_DOMAIN = Domain(-7500, 1000)
MAX_LISTED_COORDINATES = 2**23
MAX_OCTAVES = 32
MOST_ISLAND_LAND = 0.9
# A world this many wavelengths wide has about the land that was asked for. A smaller one is probed,
# and refused if its land or its sea is under a third of that.
SURE_WAVELENGTHS, LAND_PROBES, LEAST_OF_ASKED, CLOSE_SHARE = 8, 128, 1 / 3, 0.05
DEFAULT_FINEST_WAVELENGTH = 8
MIN_DEFAULT_OCTAVES, MAX_DEFAULT_OCTAVES = 3, 24


def heightfield(
    width: int,
    height: int,
    *,
    seed: int = 0,
    domain: Domain = DEFAULT_DOMAIN,
    kind: Literal["eroded", "fbm", "ridged", "billow", "fluvial"] = "eroded",
    octaves: int | None = None,
    wavelength: float = 1024,
    lacunarity: float = 2,
    gain: float = 0.5,
    warp: float = 0,
    land_fraction: float | None = None,
    tileable: bool | tuple[int, int] = False,
    island: bool = False,
    plains: float = 0,
    cell_size: float = 30,
    chunks: int | tuple[int, int] = BLOCK_SIDE,
) -> xr.DataArray:
    """Return a lazy world of `width` by `height` samples whose heights fill `domain`.

    A sample's height depends on its row, its column and the options, never on the window. Only
    in a fluvial world or an island does it depend on the world's size.
    The dims are (y, x). Row 0 is the north edge, and y is the distance south of it.

    Args:
        seed: Any 64-bit integer.
        domain: The levels that heights may take.
        kind: ``"eroded"`` is fBm whose finer octaves cut gullies down the slopes; ``"fbm"`` is the
            plain sum; ``"ridged"`` has sharp crests and ``"billow"`` round hills.
            ``"fluvial"`` is cut by rivers, and all of it drains.
        octaves: Layers of noise. By default, enough to reach a wavelength of 8 samples.
        wavelength: Samples from crest to crest in the coarsest octave.
        lacunarity: How many times shorter each octave's wavelength is than the last.
        gain: Each octave's amplitude over the last one's.
        warp: About how far, in samples, a second noise pushes the first aside.
        land_fraction: The share of the world that is above height 0. A world that is too small
            for its wavelength to come near it is refused.
        tileable: True to repeat after `width` and `height` samples, or else that period as (x, y).
        island: Surround the world with sea.
        plains: The share of a fluvial world's land that is lowland. Its valleys get flood plains
            too, and its rivers get beds.
        cell_size: The distance between samples, in the unit of the heights.
        chunks: The side of a dask block in samples, or (rows, columns).

    >>> world = heightfield(2**20, 2**20, seed=7, domain=Domain(-7500, 1000))
    >>> window = world[5000:5512, 9000:9512].compute()
    >>> window.shape, window.dtype
    ((512, 512), dtype('int16'))
    """
    width = arguments.whole_number("width", width, 1, MAX_SIDE)
    height = arguments.whole_number("height", height, 1, MAX_SIDE)
    cell_size = arguments.number_between("cell_size", cell_size, 1e-9, 1e9)
    if not cell_size.is_integer() and max(width, height) > MAX_LISTED_COORDINATES:
        raise SplatflowError(
            f"A world over {MAX_LISTED_COORDINATES:,} samples wide needs a whole cell_size, not "
            f"{cell_size:g}. Use a smaller unit, or a smaller world: its heights are the same."
        )
    wavelength = arguments.number_between("wavelength", wavelength, 1, 2**30)
    lacunarity = arguments.number_between("lacunarity", lacunarity, 1, 16)
    has_own_octaves = octaves is not None
    if octaves is None:
        octaves = _default_octaves(wavelength, lacunarity)
    recipe = Recipe(
        seed=seed_number(seed),
        domain=as_domain(domain),
        kind=arguments.choice("kind", kind, KINDS),
        octaves=arguments.whole_number("octaves", octaves, 1, MAX_OCTAVES),
        wavelength=wavelength,
        lacunarity=lacunarity,
        gain=arguments.number_between("gain", gain, 0, 2),
        warp=arguments.number_between("warp", warp, 0, 2**30),
        land_fraction=_land_fraction(land_fraction, domain),
        period=_period(tileable, width, height),
        island=bool(arguments.choice("value for island", island, (False, True))),
        plains=_plains(plains, kind),
    )
    world = World.of(recipe, width, height, cell_size)
    if recipe.island:
        _check_island(recipe)
    if landscape := world.recipe.landscape:
        landscape.check()
    _check_land(world, has_own_octaves)
    return xr.DataArray(
        world.lazy(block_shape(chunks, 2)),
        dims=("y", "x"),
        coords=_coordinates(world),
        name="height",
        attrs=world.attributes(),
    )


def _default_octaves(wavelength: float, lacunarity: float) -> int:
    count = 1
    while count < MAX_DEFAULT_OCTAVES and wavelength / lacunarity >= DEFAULT_FINEST_WAVELENGTH:
        count, wavelength = count + 1, wavelength / lacunarity
    return max(count, MIN_DEFAULT_OCTAVES)


def _land_fraction(value: float | None, domain: Domain) -> float | None:
    if value is None:
        return None
    share = arguments.number_between("land_fraction", value, 0, 1)
    if share > 0 and levels_up_to_zero(domain) == domain.count:
        raise SplatflowError(
            f"land_fraction is {share:g}, but the domain has no level above 0: it ends at "
            f"{domain.top}. Raise its max, or leave land_fraction out."
        )
    if share < 1 and levels_up_to_zero(domain) == 0:
        raise SplatflowError(
            f"land_fraction is {share:g}, but the domain has no level at or below 0: it starts at "
            f"{domain.min}. Lower its min, or leave land_fraction out."
        )
    return share


def _plains(value: float, kind: str) -> float:
    share = arguments.number_between("plains", value, 0, 1)
    if share and kind != "fluvial":
        raise SplatflowError(
            f"Plains are laid down by rivers, and the kind {kind} has none. Give the kind fluvial, "
            "or leave plains out."
        )
    return share or 0  # Not 0.0: dask's name for the world comes from its spelling.


def _check_land(world: World, has_own_octaves: bool) -> None:
    """The coast is fitted to endless noise, so a world of few wavelengths may miss it."""
    recipe, side = world.recipe, max(world.shape)
    asked = recipe.land_fraction
    if not asked or asked == 1 or recipe.island or side >= SURE_WAVELENGTHS * recipe.wavelength:
        return
    found = _land_share(recipe, world)
    is_lost = found < asked * LEAST_OF_ASKED or 1 - found < (1 - asked) * LEAST_OF_ASKED
    if not is_lost and abs(found - asked) <= 2 * CLOSE_SHARE:
        return
    misses = {}
    for wavelength in (2**n for n in range(math.ceil(math.log2(recipe.wavelength)) - 1, 0, -1)):
        count = (
            recipe.octaves if has_own_octaves else _default_octaves(wavelength, recipe.lacunarity)
        )
        shorter = replace(recipe, wavelength=float(wavelength), octaves=count)
        misses[wavelength] = abs(_land_share(shorter, world) - asked)
        if misses[wavelength] <= CLOSE_SHARE * min(4 * asked, 4 * (1 - asked), 1):
            break
    message = (
        f"{found:.0%} of this world is land, not the land_fraction of {asked:.0%}: "
        f"{world.width:,}x{world.height:,} samples are too few for a wavelength of "
        f"{recipe.wavelength:g}."
    )
    if misses:
        message += f" Give --wavelength {min(misses, key=misses.__getitem__)}, or a larger size."
    if is_lost:
        raise SplatflowError(message)
    progress.note(message)


def _land_share(recipe: Recipe, world: World) -> float:
    y, x = (np.linspace(0, side - 1, min(side, LAND_PROBES)).round() for side in world.shape)
    return float(np.mean(recipe.land_at(*np.meshgrid(x, y)) >= 0))


def _check_island(recipe: Recipe) -> None:
    domain = recipe.domain
    if recipe.period:
        raise SplatflowError("An island ends in sea, so it cannot also be tileable. Choose one.")
    if not domain.min < 0 < domain.top:
        raise SplatflowError(
            f"An island needs levels below and above 0, and the domain goes from {domain.min} to "
            f"{domain.top}. Give it a min below 0 and a max above."
        )
    if (recipe.land_fraction or 0) > MOST_ISLAND_LAND:
        raise SplatflowError(
            f"land_fraction is {recipe.land_fraction:g}, which leaves no room for a sea around an "
            f"island. Give at most {MOST_ISLAND_LAND}."
        )


def _period(tileable: object, width: int, height: int) -> tuple[int, int] | None:
    if isinstance(tileable, bool | np.bool_):
        return (width, height) if tileable else None
    x, y = arguments.pair("tileable, if not True or False,", tileable)
    return (
        arguments.whole_number("The period in x", x, 1, MAX_SIDE),
        arguments.whole_number("The period in y", y, 1, MAX_SIDE),
    )


def _coordinates(world: World) -> xr.Coordinates:
    indexes, variables = {}, {}
    for name, count in (("y", world.height), ("x", world.width)):
        # A range holds no array, which for a wide world would cost more than a window's heights.
        step = world.cell_size
        positions = (
            pd.RangeIndex(0, count * int(step), int(step))
            if step.is_integer()
            else pd.Index(np.arange(count) * step, copy=False)
        )
        indexes[name] = PandasIndex(positions, name, coord_dtype=np.dtype(np.float64))
        variables.update(indexes[name].create_variables())
    variables["y"].attrs.update(SOUTHWARD)
    return xr.Coordinates(variables, indexes)
