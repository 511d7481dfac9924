"""`merge_clouds`: join clouds in one frame."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from splatflow.core.errors import SplatflowError, warn
from splatflow.engine.dask_arrays import inputs_of
from splatflow.splats import keep
from splatflow.splats.blocks import aligned, row_bytes
from splatflow.splats.frames import common_attrs, common_origin, without_conflicts
from splatflow.splats.parts import Parts, Shift, joined, packed, padded, shifted
from splatflow.splats.schema import (
    DIMS,
    checked,
    coeffs_in,
    extra_variables,
    origin_of,
    splat_variables,
    with_origin,
)

Arrays = dict[Any, Any]
"""One cloud's aligned dask arrays: variables by name, and its filters' masks by number."""


def merge_clouds(clouds: Iterable[xr.Dataset]) -> xr.Dataset:
    """Join clouds, in order, into one lazy cloud in which every splat keeps its place in the world.

    Positions become relative to one origin. A cloud with none is taken to be in world coordinates,
    and one with no CRS to be in that of the others; different CRSs are refused. Lower degrees of
    harmonics are padded with zeros. Filters and extra variables carry over.

    >>> scan = splatflow.open_cloud("scan.ply")
    >>> beside = scan.assign_coords(origin=("axis", [100.0, 0.0, 0.0]))
    >>> splatflow.merge_clouds([scan, beside]).sizes["splat"] == 2 * scan.sizes["splat"]
    True
    """
    if isinstance(clouds, xr.Dataset | str) or not isinstance(clouds, Iterable):
        raise SplatflowError(
            f"merge_clouds takes a list of clouds, not a {type(clouds).__name__}. "
            "Write merge_clouds([first, second])."
        )
    given = [checked(cloud) for cloud in clouds]
    if not given:
        raise SplatflowError("merge_clouds was given no clouds.")
    names = []
    for number, cloud in enumerate(given, 1):
        files = inputs_of(cloud.variables["position"])
        names.append(f"cloud {number}" + (f" ({files[0]})" if files else ""))
    return merge_named(given, names)


def merge_named(clouds: Sequence[xr.Dataset | Parts], names: Sequence[str]) -> xr.Dataset:
    """Merge checked clouds. `names` are for messages."""
    if len(clouds) == 1:
        return _as_cloud(clouds[0]).copy()
    attrs = common_attrs([cloud.attrs for cloud in clouds], names)
    origins = [cloud.origin if isinstance(cloud, Parts) else origin_of(cloud) for cloud in clouds]
    origin, shifts = common_origin(origins, names)
    tiles = [cloud if isinstance(cloud, Parts) else Parts.of(cloud) for cloud in clouds]
    if all(tiles):
        return joined([tile for tile in tiles if tile], shifts, origin, attrs).cloud()
    merged = _concatenated([_as_cloud(cloud) for cloud in clouds], shifts)
    return with_origin(merged.assign_attrs(attrs), origin)


def _as_cloud(cloud: xr.Dataset | Parts) -> xr.Dataset:
    return cloud.cloud() if isinstance(cloud, Parts) else cloud


def _concatenated(clouds: Sequence[xr.Dataset], shifts: Sequence[Shift]) -> xr.Dataset:
    """Join each variable by itself, so that reading one from a store still reads no other."""
    coeffs = max(map(coeffs_in, clouds))
    histories = [keep.steps_of(cloud) for cloud in clouds]
    tiles = [_conformed(*own, coeffs) for own in zip(clouds, histories, shifts, strict=True)]
    dims = {name: DIMS[name] for name in DIMS if name != "sh_rest" or coeffs} | _extras(clouds)
    samples = {name: next(tile[name] for tile in tiles if name in tile) for name in dims}
    lengths = [length for tile in tiles for length in tile["position"].chunks[0]]
    rows = tuple(sum(lengths[group]) for group in packed(lengths, row_bytes(samples)))

    def join(arrays: Sequence[Any]) -> Any:
        whole = da.concatenate(arrays)
        # Left to choose, dask would hand this to the cluster's shuffle.
        return whole.rechunk({0: rows}, method="tasks") if whole.shape[0] else whole

    variables = {
        name: xr.Variable(
            dims[name],
            join([tile[name] if name in tile else _filler(tile, like) for tile in tiles]),
            without_conflicts([cloud.variables[name].attrs for cloud in clouds if name in cloud]),
        )
        for name, like in samples.items()
    }
    merged = xr.Dataset(variables)
    merged = merged.assign(_shared_variables(clouds, merged))
    coordinates = {name for cloud in clouds for name in cloud.coords}
    merged = merged.set_coords([name for name in merged.variables if name in coordinates])
    for name, reached in _filters_in_turn(histories):
        masks = [
            tile[step - 1] if step else da.ones_like(tile["opacity_logit"], dtype=bool)
            for tile, step in zip(tiles, reached, strict=True)
        ]
        merged = keep.narrowed(merged, xr.Variable("splat", join(masks)), name)
    dropped: Counter[str] = Counter()
    for cloud in clouds:
        dropped.update(keep.already_dropped(cloud))
    return keep.with_dropped(merged, dropped) if dropped else merged


def _conformed(cloud: xr.Dataset, steps: list[keep.Step], shift: Shift, coeffs: int) -> Arrays:
    names = splat_variables(cloud) + extra_variables(cloud)
    variables: Arrays = {name: cloud.variables[name] for name in names}
    variables.update(enumerate(step.kept for step in steps))
    arrays: Arrays = aligned(variables)
    if any(shift):
        meta = np.empty((0, 0), np.float32)
        arrays["position"] = arrays["position"].map_blocks(shifted, shift, meta=meta)
    if coeffs_in(cloud) < coeffs:
        chunks = (arrays["position"].chunks[0], (3,), (coeffs,))
        if "sh_rest" in arrays:
            meta = np.empty((0, 0, 0), np.float32)
            wider = arrays["sh_rest"].map_blocks(padded, coeffs, chunks=chunks, meta=meta)
        else:
            wider = da.zeros((cloud.sizes["splat"], 3, coeffs), chunks=chunks, dtype=np.float32)
        arrays["sh_rest"] = wider
    for name in arrays.keys() & DIMS.keys():
        arrays[name] = arrays[name].astype(np.float32)
    return arrays


def _extras(clouds: Sequence[xr.Dataset]) -> dict[str, tuple[Any, ...]]:
    """Return the dimensions of the user's variables, once each is known to fit together."""
    dims, partial = {}, []
    for name in dict.fromkeys(name for cloud in clouds for name in extra_variables(cloud)):
        found = [cloud.variables[name] for cloud in clouds if name in cloud.variables]
        forms = {(v.dims, v.shape[1:], v.dtype.kind in "biufc" or v.dtype.kind) for v in found}
        if len(forms) > 1:
            raise SplatflowError(
                f"Cannot merge the variable {name!r}: its dimensions or its kind of values differ "
                "between the clouds. Rename or drop it."
            )
        if "coeff" in found[0].dims and len(set(map(coeffs_in, clouds))) > 1:
            raise SplatflowError(
                f"Cannot merge the variable {name!r}, which is over 'coeff', between clouds of "
                "different degrees. Drop it."
            )
        dims[name] = found[0].dims
        partial += [name] * (len(found) < len(clouds))
    if partial:
        warn(
            f"Only some of the merged clouds have {', '.join(partial)}. The others' splats get NaN "
            "there, or zero where the values are not floats."
        )
    return dims


def _filler(tile: Arrays, like: Any) -> Any:
    position = tile["position"]
    shape, chunks = (len(position), *like.shape[1:]), (position.chunks[0], *like.chunks[1:])
    value = np.nan if like.dtype.kind in "fc" else np.zeros((), like.dtype)[()]
    return da.full(shape, value, chunks=chunks, dtype=like.dtype)


def _shared_variables(clouds: Sequence[xr.Dataset], merged: xr.Dataset) -> dict[Any, xr.Variable]:
    """Return the variables that are not over `splat` and that the clouds agree on."""
    shared: dict[Any, xr.Variable] = {}
    disputed: dict[Any, None] = {}
    for cloud in clouds:
        for name, variable in cloud.variables.items():
            if name == "origin" or "splat" in variable.dims:
                continue
            first = shared.setdefault(name, variable)
            fits = all(merged.sizes.get(dim, size) == size for dim, size in variable.sizes.items())
            if first.chunks or variable.chunks:  # Comparing their values would compute them.
                same = first.chunks and variable.chunks and first.data.name == variable.data.name
            else:
                same = xr.DataArray(first).equals(xr.DataArray(variable))
            if not (fits and same):
                disputed[name] = None
    if disputed:
        warn(f"Left out {', '.join(map(str, disputed))}, on which the merged clouds disagree.")
    return {name: variable for name, variable in shared.items() if name not in disputed}


def _filters_in_turn(histories: Sequence[list[keep.Step]]) -> Iterable[tuple[str, list[int]]]:
    """Yield a filter's name, and how many of its own steps each cloud has taken by then."""
    taken = [0] * len(histories)
    while True:
        upcoming = [
            steps[done].name if done < len(steps) else None
            for steps, done in zip(histories, taken, strict=True)
        ]
        if (name := next(filter(None, upcoming), None)) is None:
            return
        taken = [done + (own == name) for done, own in zip(taken, upcoming, strict=True)]
        yield name, taken
