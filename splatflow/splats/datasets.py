"""Convert between the public xarray Dataset and the internal `Cloud`.

xarray and dask.array are imported on first use, since a command needs neither.
"""

import inspect
import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import cut
from splatflow.engine.columns import Column, Source, mapped
from splatflow.engine.job import Job, finished
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, Array
from splatflow.splats.cloud import DIMS, SIZES, Cloud, Filter, rows_per_block
from splatflow.splats.limits import Limits
from splatflow.storage.location import Location

if TYPE_CHECKING:
    import xarray as xr

Arguments = ParamSpec("Arguments")
Loader = Callable[["xr.Variable"], Array]

# In the encoding of a variable whose NaNs are a file's own. `Dataset.where` drops encodings.
_OPENED = "opened"
_NOT_WHERE = (
    "xarray's where() masks splats with NaN and removes none: use splatflow.keep_where instead."
)


class BaseDataset(NamedTuple):
    """The Dataset that a cloud came from, so that unedited variables go back unchanged."""

    dataset: "xr.Dataset"
    columns: Mapping[str, Column]
    filters: tuple[Filter, ...]


class _History(tuple[tuple[str, "xr.Variable", Array | None], ...]):
    """The filters that made a `keep`, in its encoding, so that a writer can count by filter."""

    def __deepcopy__(self, memo: Any) -> "_History":
        return self


def on_datasets(
    edit: Callable[Concatenate[Cloud, Arguments], Cloud | Job[Cloud]],
) -> Callable[Concatenate["xr.Dataset", Arguments], "xr.Dataset"]:
    """Make an edit public. Commands and pipelines call the plain function inside.

    One that may return a job takes `resources`, with which this runs it.
    """

    @wraps(edit)
    def public(cloud: "xr.Dataset", *args: Any, **options: Any) -> "xr.Dataset":
        edited = edit(as_cloud(cloud), *args, **options)
        return to_dataset(finished(edited, options.get("resources")))

    plain = inspect.signature(edit)
    cloud, *others = plain.parameters.values()
    public.__signature__ = plain.replace(  # type: ignore[attr-defined]
        parameters=[cloud.replace(annotation="xr.Dataset"), *others], return_annotation="xr.Dataset"
    )
    return public  # type: ignore[return-value]


def from_dataset(dataset: "xr.Dataset", load: Loader | None = None) -> Cloud:
    """Return a Dataset's variables over `splat`, cut at the same rows, or say what is wrong.

    `load` gives the values of a slice of any variable that is not in dask.
    """
    cloud = as_cloud(dataset, load)
    if load or any(_OPENED in dataset.variables[name].encoding for name in cloud.variables):
        return cloud
    rotation = cloud.columns["rotation"]
    if rotation.dtype.kind != "f" or rotation.source_of("rotation"):
        return cloud
    # On the rotation, which all that draws or writes a splat reads, and no survey does.
    operands = [rotation, cloud.columns["sh_dc"], *(each.kept for each in cloud.filters[-1:])]
    labels = {"shape": rotation.shape, "dims": rotation.dims, "attrs": rotation.attrs}
    columns = {**cloud.columns, "rotation": mapped(_unmasked, operands, rotation.dtype, **labels)}
    return replace(cloud, columns=columns, base=cloud.base._replace(columns=columns))


def _unmasked(rotation: Array, colour: Array, kept: Array | bool = True) -> Array:
    """Return the rotations, unless `Dataset.where` has left kept splats that are NaN throughout."""
    lost = np.flatnonzero(np.isnan(rotation[:, 0]) & kept)
    if np.isnan(np.hstack([rotation[lost], colour[lost]])).all(axis=1).any():
        raise SplatflowError(f"The cloud has splats that are all NaN. {_NOT_WHERE}")
    return rotation


def as_cloud(dataset: "xr.Dataset", load: Loader | None = None) -> Cloud:
    dataset = _checked(dataset)
    names = [name for name in DIMS if name in dataset.variables]
    rows = _rows([dataset.variables[name] for name in (*names, *({"keep"} & {*dataset.variables}))])
    over_splat = [name for name, values in dataset.variables.items() if "splat" in values.dims]
    names += [name for name in over_splat if name not in (*DIMS, "keep")]  # type: ignore[misc]
    columns = {str(name): column_of(dataset.variables[name], rows, load) for name in names}
    filters = tuple(
        Filter(name, column_of(kept, rows, load), empty if kept.chunks == (rows,) else None)
        for name, kept, empty in _history(dataset)
    )
    position = dataset.variables["position"]
    limits = position.encoding.get("limits")
    if (
        limits
        and position.chunks
        and limits.array == position.data.name == columns["position"].name
    ):
        columns["position"] = replace(columns["position"], limits=limits.boxes)
    opened = dataset.encoding.get("source")
    return Cloud(
        columns,
        _origin(dataset),
        dataset.attrs,
        filters,
        dropped=dataset.encoding.get("dropped", {}),
        files=[Location.of(opened)] if isinstance(opened, str) and opened else (),
        base=BaseDataset(dataset, columns, filters),
        outlines=dataset.encoding.get("outlines", ()),
    )


def to_dataset(cloud: Cloud) -> "xr.Dataset":
    """Return a lazy Dataset. What no step changed stays as it was given."""
    import xarray as xr

    from splatflow.engine.dask_arrays import to_dask

    dataset, columns, filters = cloud.base or BaseDataset(xr.Dataset(), {}, ())
    if "sh_rest" in columns and cloud.coeffs < dataset.sizes["coeff"]:
        kept = slice(cloud.coeffs)
        dataset = dataset.isel(coeff=kept) if cloud.coeffs else dataset.drop_dims("coeff")
    changed = {name: c for name, c in cloud.columns.items() if c is not columns.get(name)}
    masks = [each.kept for each in cloud.filters] if cloud.filters is not filters else []
    arrays = to_dask([*changed.values(), *masks])
    variables = {
        name: xr.Variable(column.dims or "splat", array, column.attrs)
        for (name, column), array in zip(changed.items(), arrays, strict=False)
    }
    if "position" in changed and (boxes := changed["position"].limits):
        variables["position"].encoding["limits"] = Limits(variables["position"].data.name, boxes)
    for name in DIMS.keys() & variables.keys() if cloud.base is None else ():
        variables[name].encoding[_OPENED] = True
    if masks:
        history = _History(
            (each.name, xr.Variable("splat", array), each.empty)
            for each, array in zip(cloud.filters, arrays[len(changed) :], strict=True)
        )
        variables["keep"] = xr.Variable("splat", arrays[-1], encoding={"filters": history})
    gone = columns.keys() - cloud.columns.keys()
    dataset = dataset.drop_vars(gone, errors="ignore").assign(variables)
    if cloud.origin is None:
        dataset = dataset.drop_vars("origin", errors="ignore")
    elif cloud.origin != _origin(dataset):
        dataset = dataset.assign_coords(origin=("axis", np.array(cloud.origin, np.float64)))
    dataset.attrs = dict(cloud.attrs)
    if cloud.dropped:
        dataset.encoding = {**dataset.encoding, "dropped": dict(cloud.dropped)}
    if cloud.outlines:
        dataset.encoding = {**dataset.encoding, "outlines": cloud.outlines}
    return dataset


def column_of(variable: "xr.Variable", rows: tuple[int, ...], load: Loader | None = None) -> Column:
    """Return a variable whose first dimension is `splat` as a column with these blocks."""
    from splatflow.engine.dask_arrays import DaskColumn, recut

    labels: dict[str, Any] = {"dims": variable.dims, "attrs": variable.attrs}
    if variable.chunks:
        return DaskColumn.of(recut(variable.data, rows), **labels)
    # Not `from_array`, which copies the array and hashes every byte.
    reader = partial(_reader, load or _values, variable.to_base_variable(), [0, *accumulate(rows)])
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    name = f"array-{uuid.uuid4().hex}"
    return Source(name, rows, reader, dtype=dtype, shape=variable.shape[1:], **labels)


def _reader(load: Loader, variable: "xr.Variable", starts: list[int], index: int) -> Any:
    return partial(load, variable[starts[index] : starts[index + 1]])


def _values(variable: "xr.Variable") -> Array:
    return variable.to_numpy()


def _rows(variables: list["xr.Variable"]) -> tuple[int, ...]:
    """Return the blocks that the variables have, if they agree and are not too long."""
    step = rows_per_block(sum(math.prod(v.shape[1:]) * v.dtype.itemsize for v in variables))
    cuts = {variable.chunks[0] for variable in variables if variable.chunks}
    rows = cuts.pop() if len(cuts) == 1 else None
    return rows if rows and max(rows) <= 4 * step else cut(len(variables[0]), step)


def _history(dataset: "xr.Dataset") -> list[tuple[str, "xr.Variable", Array | None]]:
    """Return the filters in order. A mask that the user made or changed counts as one, "keep"."""
    if (keep := dataset.variables.get("keep")) is None:
        return []
    history = list(keep.encoding.get("filters", ()))
    if history and keep.chunks and history[-1][1].data.name == keep.data.name:
        return history
    return [("keep", keep, None)]


def _checked(cloud: "xr.Dataset") -> "xr.Dataset":
    """Return the cloud with `splat` first in every variable, or say how it breaks the schema."""
    import xarray as xr

    if not isinstance(cloud, xr.Dataset):
        raise SplatflowError(
            "A cloud is an xarray.Dataset, such as open_cloud returns, "
            f"not a {type(cloud).__name__}."
        )
    if "sh_rest" in cloud and cloud.sizes.get("coeff") == 0:
        cloud = cloud.drop_vars("sh_rest")
    for name, dims in {**DIMS, "keep": ("splat",)}.items():
        if name not in cloud.variables:
            if name in ("sh_rest", "keep"):
                continue
            raise SplatflowError(f"The cloud lacks the variable {name!r}, over {dims}.")
        variable = cloud.variables[name]
        if set(variable.dims) != set(dims):
            raise SplatflowError(
                f"The cloud's {name!r} is over {variable.dims}, but must be over {dims}."
            )
        if variable.dtype.kind not in ("b" if name == "keep" else "fiu"):
            wanted = "booleans" if name == "keep" else "numbers"
            raise SplatflowError(
                f"The cloud's {name!r} holds {variable.dtype}, but must hold {wanted}."
                + f" {_NOT_WHERE}" * (name == "keep")
            )
    for dim, size in SIZES.items():
        if cloud.sizes[dim] != size:
            raise SplatflowError(
                f"The cloud's dimension {dim!r} has {cloud.sizes[dim]} entries, not {size}."
            )
    if "sh_rest" in cloud and cloud.sizes["coeff"] not in COEFFS_BY_DEGREE:
        raise SplatflowError(
            f"The cloud's sh_rest has {cloud.sizes['coeff']} coefficients per channel; "
            "degrees 1 to 4 have 3, 8, 15 and 24."
        )
    _origin(cloud)
    reordered = {
        name: variable.transpose(*DIMS.get(str(name), ("splat", ...)))
        for name, variable in cloud.variables.items()
        if "splat" in variable.dims
        and variable.dims[0 : len(DIMS.get(str(name), "_"))] != DIMS.get(str(name), ("splat",))
    }
    return cloud.assign(reordered) if reordered else cloud


def _origin(cloud: "xr.Dataset") -> Origin | None:
    if "origin" not in cloud.variables:
        return None
    origin = cloud.variables["origin"]
    if "splat" in origin.dims:
        raise SplatflowError(
            "The cloud's origin varies along 'splat', as after xarray.concat of clouds with "
            "different origins. Join them with splatflow.merge_clouds."
        )
    if (
        origin.dims != ("axis",)
        or origin.dtype.kind not in "fiu"
        or not np.isfinite(origin.values).all()
    ):
        raise SplatflowError("The cloud's origin must be three finite numbers over 'axis'.")
    x, y, z = map(float, origin.values)
    return x, y, z
