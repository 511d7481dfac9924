"""`merge_clouds`: join clouds, with one origin, CRS and up axis."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from splatflow.core.arguments import switch
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.resources import Resources
from splatflow.core.sizes import packed
from splatflow.core.tokens import token
from splatflow.engine.columns import Column, Source, filled, joined, mapped
from splatflow.engine.job import Job, finished
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import Array, Block, with_padded_harmonics
from splatflow.splats.cloud import DIMS, OPTIONAL, Cloud, Filter, rows_per_block, splat_bytes
from splatflow.splats.datasets import from_dataset, to_dataset
from splatflow.splats.edits.turning import in_common_axes
from splatflow.splats.frames import common_attrs, common_crs, common_origin, without_conflicts
from splatflow.splats.limits import joined_limits, with_limits

if TYPE_CHECKING:
    import xarray as xr

Groups = list[list[tuple[int, int]]]
"""For each block of a merge, the clouds and their blocks that it is made of."""


def merge_clouds(
    clouds: "Iterable[xr.Dataset]",
    *,
    trim_overlap: bool = False,
    resources: Resources | None = None,
) -> "xr.Dataset":
    """Join clouds, in order, into one lazy cloud in which every splat keeps its place in the world.

    Positions become relative to one origin. A cloud with none is taken to be in world coordinates,
    and one with no CRS to be in that of the others; different CRSs are refused. Clouds that state
    different up axes are turned to agree. Lower degrees of harmonics are padded with zeros.
    Filters and extra variables carry over.

    Args:
        trim_overlap: Where clouds cover the same place, keep the splats of the densest, or else of
            the one in which the place lies deepest. This reads every position twice now, within
            `resources`.

    >>> scan = splatflow.open_cloud("scan.ply")
    >>> beside = scan.assign_coords(origin=("axis", [100.0, 0.0, 0.0]))
    >>> splatflow.merge_clouds([scan, beside]).sizes["splat"] == 2 * scan.sizes["splat"]
    True
    """
    import xarray as xr

    if isinstance(clouds, xr.Dataset | str) or not isinstance(clouds, Iterable):
        raise SplatflowError(
            f"merge_clouds takes a list of clouds, not a {type(clouds).__name__}. "
            "Write merge_clouds([first, second])."
        )
    given = [from_dataset(cloud) for cloud in clouds]
    if not given:
        raise SplatflowError("merge_clouds was given no clouds.")
    whole = to_dataset(finished(merging(given, trim_overlap=trim_overlap), resources))
    datasets = [cloud.base.dataset for cloud in given]
    whole = whole.assign(_shared_variables(datasets, whole))
    coordinates = {name for dataset in datasets for name in dataset.coords}
    return whole.set_coords([name for name in whole.variables if name in coordinates])


def merging(clouds: list[Cloud], *, trim_overlap: bool = False) -> Cloud | Job[Cloud]:
    whole = merged(clouds)
    return trimmed(whole, clouds) if switch("trim_overlap", trim_overlap) else whole


def trimmed(whole: Cloud, blocks: Sequence[Cloud]) -> Cloud | Job[Cloud]:
    from splatflow.splats.edits.overlap.trimming import trimming

    names = [str(at.inputs[0]) if at.inputs else f"cloud {n}" for n, at in enumerate(blocks, 1)]
    return trimming(whole, [block.count for block in blocks], names) if blocks[1:] else whole


def merged(clouds: Sequence[Cloud], names: Sequence[str] = ()) -> Cloud:
    """Merge clouds that messages call by these names, or else by their numbers and files."""
    if len(clouds) == 1:
        return clouds[0]
    files = enumerate((cloud.inputs for cloud in clouds), 1)
    names = names or [f"cloud {n}" + (f" ({at[0]})" if at else "") for n, at in files]
    clouds = in_common_axes(clouds, common_crs(clouds, names))
    attrs = common_attrs([cloud.attrs for cloud in clouds])
    origin, shifts = common_origin([cloud.origin for cloud in clouds], names)
    sources = [source for cloud in clouds if (source := _whole_source(cloud))]
    if len(sources) == len(clouds):
        whole, groups = _joined_reads(sources, shifts, [cloud.coeffs for cloud in clouds])
    else:
        whole, groups = _joined_columns(clouds, shifts)
    positions = [cloud.columns["position"] for cloud in clouds]
    whole = with_limits(whole, joined_limits(positions, np.array(shifts), groups))
    dropped: Counter[str] = Counter()
    for cloud in clouds:
        dropped.update(cloud.dropped)
    exact = all(cloud.exact for cloud in clouds)
    return replace(whole, origin=origin, attrs=attrs, dropped=dropped, exact=exact)


def _whole_source(cloud: Cloud) -> Source | None:
    """Return the source whose blocks are all that the cloud holds, if there is one."""
    if (
        cloud.filters
        or cloud.optional
        or cloud.extras
        or any(column.attrs for column in cloud.columns.values())
    ):
        return None
    return cloud.source(cloud.variables)


def _joined_reads(
    sources: Sequence[Source], shifts: Sequence[Origin], own: Sequence[int]
) -> tuple[Cloud, Groups]:
    """Join at the reads, so that thousands of tiles make one source and not a graph each.

    `own` is how many of its source's harmonics each cloud still has.
    """
    parts, coeffs = [], max(own)
    for group in (groups := _groups([source.rows for source in sources], splat_bytes(coeffs))):
        reads = [
            (sources[which].reader(block), shifts[which], own[which]) for which, block in group
        ]
        rows = sum(sources[which].rows[block] for which, block in group)
        parts.append((rows, partial(_read, reads, coeffs)))
    whole = Cloud.of(
        token([source.name for source in sources], shifts, own),
        parts,
        coeffs,
        inputs=[location for source in sources for location in source.inputs],
        requests=sum(source.requests * len(source.rows) for source in sources) / len(parts),
        keeps=[source.keeps for source in sources],
    )
    return whole, groups


def _joined_columns(clouds: Sequence[Cloud], shifts: Sequence[Origin]) -> tuple[Cloud, Groups]:
    """Join each variable by itself, so that reading one from a store still reads no other."""
    coeffs = max(cloud.coeffs for cloud in clouds)
    tiles = [_conformed(cloud, shift, coeffs) for cloud, shift in zip(clouds, shifts, strict=True)]
    names = [*(name for name in DIMS if name != "sh_rest" or coeffs), *_extras(clouds)]
    names += [name for name in OPTIONAL if name not in names and any(c.has(name) for c in clouds)]
    samples = {name: next(tile[name] for tile in tiles if name in tile) for name in names}
    row_bytes = sum(like.row_bytes for like in samples.values())
    groups, columns = _groups([cloud.rows for cloud in clouds], row_bytes), {}
    for name, like in samples.items():
        is_unknown = like.dtype.kind in "fc" and name not in OPTIONAL
        gap = np.nan if is_unknown else np.zeros((), like.dtype)[()]
        pieces = [
            tile.get(name) or filled(tile["position"].rows, gap, like.dtype, like.shape)
            for tile in tiles
        ]
        attrs = without_conflicts([c.columns[name].attrs for c in clouds if name in c.columns])
        columns[name] = replace(joined(pieces, groups), dims=DIMS.get(name, like.dims), attrs=attrs)
    filters = []
    for name, reached in _filters_in_turn(clouds):
        masks = [
            cloud.filters[step - 1].kept if step else filled(cloud.rows, True, bool)
            for cloud, step in zip(clouds, reached, strict=True)
        ]
        filters.append(Filter(name, joined(masks, groups)))
    return Cloud(columns, filters=tuple(filters)), groups


def _groups(rows: Sequence[Sequence[int]], row_bytes: int) -> Groups:
    """Pack short blocks together. None is split, since two blocks would then share a read."""
    blocks = [(which, block) for which, own in enumerate(rows) for block in range(len(own))]
    groups = packed([rows[which][block] for which, block in blocks], rows_per_block(row_bytes))
    return [[blocks[at] for at in group] for group in groups]


def _conformed(cloud: Cloud, shift: Origin, coeffs: int) -> dict[str, Column]:
    columns = dict(cloud.columns)
    if any(shift):
        move = partial(_shifted, shift=shift)
        columns["position"] = mapped(move, [columns["position"]], np.float32, shape=(3,))
    if not cloud.coeffs and coeffs:
        columns["sh_rest"] = filled(cloud.rows, 0, np.float32, (3, coeffs))
    elif cloud.coeffs < coeffs:
        pad = partial(_padded, coeffs - cloud.coeffs)
        columns["sh_rest"] = mapped(pad, [columns["sh_rest"]], np.float32, shape=(3, coeffs))
    for name in DIMS:
        if name in columns and (column := columns[name]).dtype != np.float32:
            columns[name] = mapped(np.float32, [column], np.float32, shape=column.shape)
    return columns


def _read(reads: Sequence[tuple[Callable[[], Block], Origin, int]], coeffs: int) -> Block:
    blocks = []
    for read, shift, own in reads:
        block = dict(read())
        if (rest := block.pop("sh_rest", None)) is not None and own:
            block["sh_rest"] = rest[:, :, :own]
        if any(shift):
            block["position"] = _shifted(block["position"], shift)
        blocks.append(with_padded_harmonics(block, coeffs))
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _shifted(position: Array, shift: Origin) -> Array:
    """Add in float64, so that the result is rounded once."""
    moved = np.empty(position.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for axis, step in enumerate(shift):
            np.add(position[:, axis], step, out=moved[:, axis], dtype=np.float64)
    return moved


def _padded(more: int, rest: Array) -> Array:
    return np.pad(np.asarray(rest, np.float32), ((0, 0), (0, 0), (0, more)))


def _extras(clouds: Sequence[Cloud]) -> list[str]:
    """Return the user's variables, once each is known to fit together."""
    names, partly = list(dict.fromkeys(name for cloud in clouds for name in cloud.extras)), []
    for name in names:
        found = [cloud.columns[name] for cloud in clouds if name in cloud.columns]
        if len({(c.dims, c.shape, c.dtype.kind in "biufc" or c.dtype.kind) for c in found}) > 1:
            raise SplatflowError(
                f"Cannot merge the variable {name!r}: its dimensions or its kind of values differ "
                "between the clouds. Rename or drop it."
            )
        if "coeff" in found[0].dims and len({cloud.coeffs for cloud in clouds}) > 1:
            raise SplatflowError(
                f"Cannot merge the variable {name!r}, which is over 'coeff', between clouds of "
                "different degrees. Drop it."
            )
        partly += [name] * (len(found) < len(clouds))
    if partly:
        warn(
            f"Only some of the merged clouds have {', '.join(partly)}. The others' splats get NaN "
            "there, or zero where the values are not floats."
        )
    return names


def _filters_in_turn(clouds: Sequence[Cloud]) -> Iterable[tuple[str, list[int]]]:
    """Yield a filter's name, and how many of its own filters each cloud has passed by then."""
    taken = [0] * len(clouds)
    while True:
        upcoming = [
            cloud.filters[done].name if done < len(cloud.filters) else None
            for cloud, done in zip(clouds, taken, strict=True)
        ]
        if (name := next(filter(None, upcoming), None)) is None:
            return
        taken = [done + (own == name) for done, own in zip(taken, upcoming, strict=True)]
        yield name, taken


def _shared_variables(datasets: "Sequence[xr.Dataset]", whole: "xr.Dataset") -> dict[Any, Any]:
    """Return the variables that are not over `splat` and that the clouds agree on."""
    shared: dict[Any, Any] = {}
    disputed: dict[Any, None] = {}
    for dataset in datasets:
        for name, variable in dataset.variables.items():
            if name == "origin" or "splat" in variable.dims:
                continue
            first = shared.setdefault(name, variable)
            fits = all(whole.sizes.get(dim, size) == size for dim, size in variable.sizes.items())
            if first.chunks or variable.chunks:  # Comparing their values would compute them.
                same = first.chunks and variable.chunks and first.data.name == variable.data.name
            else:
                same = first.equals(variable)
            if not (fits and same):
                disputed[name] = None
    if disputed:
        warn(f"Left out {', '.join(map(str, disputed))}, on which the merged clouds disagree.")
    return {name: variable for name, variable in shared.items() if name not in disputed}
