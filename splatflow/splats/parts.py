"""A cloud as a plain list of reads, which thousands of tiles can join without a graph for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from splatflow.engine.dask_arrays import inputs_of, sources_of
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.blocks import Provenance, cloud_from_parts
from splatflow.splats.schema import coeffs_in, origin_of
from splatflow.splats.sort.sizing import rows_per_block
from splatflow.storage.location import Location

Part = tuple[int, Callable[[], Block]]
Shift = tuple[float, float, float]


@dataclass(frozen=True)
class Parts:
    """The arguments of `cloud_from_parts`."""

    token: str
    parts: Sequence[Part]
    coeffs: int
    inputs: Sequence[Location]
    source: object
    origin: Origin | None
    attrs: Mapping[str, Any]

    @classmethod
    def of(cls, cloud: xr.Dataset) -> "Parts | None":
        """Return the reads behind a checked cloud, if it holds what they give and nothing else."""
        variables = {name: array for name, array in cloud.variables.items() if name != "origin"}
        if cloud.encoding.get("dropped") or any(
            v.attrs or not v.chunks for v in variables.values()
        ):
            return None
        names = {name: variable.data.name for name, variable in variables.items()}
        position = variables["position"].data
        for found in sources_of(position):
            if isinstance(found, Provenance) and found.names == names and found.parts:
                return cls(
                    token=position.name,
                    parts=found.parts,
                    coeffs=coeffs_in(cloud),
                    inputs=inputs_of(position),
                    source=found.source,
                    origin=origin_of(cloud),
                    attrs=cloud.attrs,
                )
        return None

    def cloud(self) -> xr.Dataset:
        return cloud_from_parts(
            self.token,
            self.parts,
            self.coeffs,
            inputs=self.inputs,
            source=self.source,
            origin=self.origin,
            attrs=self.attrs,
        )


def joined(
    tiles: Sequence[Parts], shifts: Sequence[Shift], origin: Origin | None, attrs: Mapping[str, Any]
) -> Parts:
    """Join tiles, each moved by its shift. Short reads are packed into blocks of the usual size."""
    coeffs = max(tile.coeffs for tile in tiles)
    reads = [
        (rows, read, shift)
        for tile, shift in zip(tiles, shifts, strict=True)
        for rows, read in tile.parts
    ]
    groups = [reads[at] for at in packed([rows for rows, _, _ in reads], 56 + 12 * coeffs)]
    parts = [(sum(read[0] for read in group), partial(_read, group, coeffs)) for group in groups]
    token = tokenize(repr([tile.token for tile in tiles]), repr(list(shifts)))
    inputs = [location for tile in tiles for location in tile.inputs]
    return Parts(token, parts, coeffs, inputs, [tile.source for tile in tiles], origin, attrs)


def packed(lengths: Sequence[int], row_bytes: int) -> list[slice]:
    """Group neighbours into blocks. None is split, since two blocks would then share a read."""
    most, groups = rows_per_block(row_bytes), []
    first = total = 0
    for index, length in enumerate(lengths):
        if total and length and total + length > most:
            groups.append(slice(first, index))
            first, total = index, 0
        total += length
    return [*groups, slice(first, len(lengths))]


def shifted(position: Array, shift: Shift) -> Array:
    """Add in float64, so that the result is rounded once."""
    moved = np.empty(position.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for axis, step in enumerate(shift):
            np.add(position[:, axis], step, out=moved[:, axis], dtype=np.float64)
    return moved


def padded(rest: Array, coeffs: int) -> Array:
    if rest.shape[2] == coeffs:
        return rest
    wider = np.zeros((len(rest), 3, coeffs), np.float32)
    wider[:, :, : rest.shape[2]] = rest
    return wider


def _read(group: Sequence[tuple[int, Callable[[], Block], Shift]], coeffs: int) -> Block:
    blocks = []
    for rows, read, shift in group:
        block = dict(read())
        if any(shift):
            block["position"] = shifted(block["position"], shift)
        if coeffs:
            block["sh_rest"] = padded(block.get("sh_rest", np.empty((rows, 3, 0))), coeffs)
        blocks.append(block)
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
