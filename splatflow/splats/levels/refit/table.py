"""Splats as the fitting holds them: sixteen to a group, with a line of lanes for each value.

Values are in natural units, and lengths are relative to the piece, so that float32 holds them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splatflow.core.jit import kernel
from splatflow.core.lanes import LANES, aligned
from splatflow.core.sizes import ceil_div
from splatflow.formats.splat_values import (
    EXCESS,
    SH_C0,
    Array,
    Block,
    coeffs_of,
    excess_in,
    split_opacity,
    unit_quaternions,
)
from splatflow.splats.levels.exponential import exp

POSITION, SCALE, ROTATION, OPACITY, COLOUR, HARMONICS = 0, 3, 6, 10, 11, 14

_MOST_OPAQUE = 0.9999
# In units of the usual splat. Past these, products would leave float32 or be slow subnormals.
_FARTHEST, _WIDEST, _THINNEST = 1e12, 25.0, -12.0


class Units(NamedTuple):
    centre: Array
    length: float
    is_flat: bool
    """Whether splats are drawn without their third scale."""

    @classmethod
    def of(cls, block: Block, mode: str) -> "Units":
        some = slice(None, None, max(1, len(block["position"]) // 1024))
        longest = np.median(block["log_scale"][some].max(axis=1).clip(-60, 60))
        centre = np.median(block["position"][some].astype(np.float64), axis=0)
        return cls(centre, 2.0 ** round(float(longest) / math.log(2)), mode == "2dgs")


def table_of(blocks: Sequence[Block], units: Units) -> Array:
    """Return (group, line, lane). Each block starts a new group, and spare lanes are clear."""
    groups = [ceil_div(len(block["position"]), LANES) for block in blocks]
    table, first = aligned(sum(groups), HARMONICS + 3 * coeffs_of(blocks[0]), LANES), 0
    for block, count in zip(blocks, groups, strict=True):
        for line, values in _natural(block, units).items():
            _put(values.reshape(len(values), -1), table[first : first + count, line:])
        first += count
    return table


def block_of(table: Array, start: Block, units: Units) -> Block:
    """Return the splats that began the table as `start`. What has not changed keeps its bits."""
    before, block = _natural(start, units), dict(start)
    now = {}
    for line, values in before.items():
        lines = table[: ceil_div(len(values), LANES), line : line + values[0].size]
        rows = lines.transpose(0, 2, 1).reshape(-1, values[0].size)
        now[line] = rows[: len(values)].reshape(values.shape)

    def update(name: str, line: int, values: Array) -> None:
        changed = now[line] != before[line]
        if line == ROTATION:
            changed = changed.any(axis=1, keepdims=True)
        block[name] = np.where(changed, values, start[name]).astype(np.float32, copy=False)

    moves = (now[POSITION].astype(np.float64) - before[POSITION]) * units.length
    update("position", POSITION, start["position"] + moves)
    with np.errstate(divide="ignore"):
        update("log_scale", SCALE, np.log(now[SCALE].astype(np.float64) * units.length))
    update("rotation", ROTATION, now[ROTATION])
    update("sh_dc", COLOUR, (now[COLOUR] - 0.5) / SH_C0)
    opacity = now[OPACITY].astype(np.float64)
    opacity = np.where(opacity > 1, opacity, np.minimum(opacity, _MOST_OPAQUE))
    for name, values in split_opacity(opacity).items():
        if name != EXCESS or EXCESS in start:
            update(name, OPACITY, values)
    if HARMONICS in now:
        block["sh_rest"] = np.ascontiguousarray(now[HARMONICS])
    return block


def _natural(block: Block, units: Units) -> dict[int, Array]:
    position = ((block["position"] - units.centre) / units.length).clip(-_FARTHEST, _FARTHEST)
    logs = block["log_scale"].astype(np.float64) - math.log(units.length)
    scale = _exp(logs.clip(_THINNEST, _WIDEST)) * (logs > -np.inf)
    scale[:, 2] *= not units.is_flat
    opacity = 1 / (1 + _exp(-block["opacity_logit"].clip(-20, 20))) + excess_in(block)
    found = {
        POSITION: position,
        SCALE: scale,
        ROTATION: unit_quaternions(block["rotation"]),
        OPACITY: opacity,
        COLOUR: 0.5 + SH_C0 * block["sh_dc"],
    }
    if "sh_rest" in block:
        found[HARMONICS] = block["sh_rest"]
    return {line: values.astype(np.float32, copy=False) for line, values in found.items()}


def _put(rows: Array, lines: Array) -> None:
    (whole, rest), width = divmod(len(rows), LANES), rows.shape[1]
    lines[:whole, :width] = rows[: whole * LANES].reshape(whole, LANES, width).transpose(0, 2, 1)
    lines[whole:, :width, :rest] = rows[whole * LANES :].T


def _exp(powers: Array) -> Array:
    """numpy's differs between processors, and the fitting would magnify that."""
    values = np.array(powers, np.float64, order="C")
    _raise_e(values.reshape(-1))
    return values


@kernel
def _raise_e(values: Array) -> None:
    for at in range(len(values)):
        values[at] = exp(values[at])
