"""The splats of a page: runs of the Morton order, each a small SOG, under a manifest of one level.

One SOG would need the whole cloud in memory. A piece has the same length on any budget, and needs
no more than the sort does.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.archive import zip_files
from splatflow.formats.sog.decode import from_log
from splatflow.formats.sog.encode import MAX_PALETTE, encode_sog
from splatflow.formats.sog.streamed import LeafRows, LodMeta, LodNode, dump_lod_meta
from splatflow.formats.splat_values import Array, Block, unit_quaternions
from splatflow.splats.cloud import Cloud, splat_bytes
from splatflow.splats.levels.tree import short_box
from splatflow.splats.scene.sample import Sample
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.viewer.inlining import inlined, inlined_size
from splatflow.splats.writers.sog import SogStyle
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, spilled
from splatflow.storage.requests import requests_to_write

MANIFEST = "lod-meta.json"
PIECE_ROWS = 1 << 16

_FEWEST_ENTRIES, _MOST_ENTRIES = 1 << 11, 1 << 13
_MOST_HARMONIC = 4.0
_MOST_HALF = 60_000
_STEPS, _MOST_FINER = 65535, 4
_UNSEEN = 1 / 16
"""Of the width of a small splat."""


@dataclass(frozen=True)
class _Narrow(Lossless):
    """Records with exact positions, and other values only somewhat finer than SOG's 8 bits."""

    @classmethod
    def for_cloud(cls, cloud: Cloud) -> "_Narrow":
        columns, offset = {}, 0
        for name in cloud.variables:
            dtype = {"position": "float32", "sh_rest": "int8"}.get(name, "float16")
            columns[name] = RecordField(offset, cloud.columns[name].shape, dtype)
            offset += columns[name].words
        return cls(columns, offset)

    def pack(self, block: Block, rows: Array, records: Array, slots: Array) -> None:
        with np.errstate(all="ignore"):  # Invalid splats are in the block, but not among its rows.
            narrow = {name: _narrowed(name, block[name]) for name in self.columns}
        super().pack(narrow, rows, records, slots)


def _narrowed(name: str, values: Array) -> Array:
    if name == "position":
        return values
    if name == "sh_rest":
        # By their roots, since most are small.
        roots = np.sqrt(np.abs(values).clip(max=_MOST_HARMONIC) * (127**2 / _MOST_HARMONIC))
        return np.asarray(np.rint(np.copysign(roots, values, out=roots), out=roots).astype(np.int8))
    values = unit_quaternions(values) if name == "rotation" else values
    return np.asarray(values.clip(-_MOST_HALF, _MOST_HALF).astype(np.float16))


def _widened(block: Block) -> Block:
    wide = {name: values.astype(np.float32, copy=False) for name, values in block.items()}
    for channel in wide["sh_rest"].transpose(1, 0, 2) if "sh_rest" in wide else ():
        channel *= np.abs(channel) * np.float32(_MOST_HARMONIC / 127**2)
    return wide


class _Encoded(NamedTuple):
    text: Span
    count: int  # type: ignore[assignment]
    low: Array
    high: Array


def arrangement(cloud: Cloud) -> Arrangement:
    """The splats must be valid."""
    rows = min(cloud.count, PIECE_ROWS)
    # Closer than the encoder's own bound, which is made for whole clouds.
    encoding = 5 * MB + 60 * rows + 30 * cloud.coeffs * min(rows, _MOST_ENTRIES)
    fixed = rows * splat_bytes(cloud.coeffs) + encoding
    return Arrangement(cloud, "morton", Sink(_Narrow.for_cloud(cloud), PIECE_ROWS, 0, fixed))


def expected_size(count: int, coeffs: int) -> int:
    entries = ceil_div(count, PIECE_ROWS) * min(count, _palette_for(count))
    return inlined_size(int(count * 12.7) + (2 * count + 3 * coeffs * entries) * (coeffs > 0))


def encoding(rows: Arrangement, context: PlanContext) -> Plan[list[Piece]]:
    """Plan the text of the pieces, and last the manifest, for `run(workspace, sample)`."""
    size, pieces = expected_size(rows.count, rows.cloud.coeffs), ceil_div(rows.count, PIECE_ROWS)
    writes = pieces * requests_to_write(context.scratch, size // pieces)
    stages = rows.ranges("Encoding", scratch_bytes=size, requests=writes)

    def run(workspace: Workspace, sample: Sample) -> list[Piece]:
        model, folder = SogStyle.of(rows.cloud, 2).model, workspace.folder("encoded")
        steps = np.ptp(_logs(sample.position), axis=0) / _STEPS
        ranges = stages.run(workspace, _encode, model, _palette_for(rows.count), steps, folder)
        found: list[_Encoded] = [piece for some in ranges for piece in some]
        leaves = tuple(
            LodNode(*short_box(piece.low, piece.high), lods={0: LeafRows(at, 0, piece.count)})
            for at, piece in enumerate(found)
        )
        corners = np.array([(piece.low, piece.high) for piece in found]).reshape(-1, 3)
        tree = LodNode(*short_box(corners.min(axis=0), corners.max(axis=0)), children=leaves)
        names = tuple(f"/{at}.sog" for at in range(len(found)))
        manifest = dump_lod_meta(LodMeta(1, names, tree, model=model))
        return [*(piece.text for piece in found), inlined(MANIFEST, manifest)]

    return replace(stages, run=run)


def _palette_for(count: int) -> int:
    """Pieces share out the entries of one SOG. Their shorter labels pay for some more."""
    return min(max(MAX_PALETTE * PIECE_ROWS // count, _FEWEST_ENTRIES), _MOST_ENTRIES)


def _logs(values: Array) -> Array:
    """Return what SOG quantizes of a coordinate."""
    return np.asarray(np.copysign(np.log1p(np.abs(values), dtype=np.float64), values))


def _round_positions(block: Block, whole_steps: Array) -> None:
    """Round in place, but never to coarser steps than one SOG of the whole cloud has.

    A piece's 16 bits span only its own box. The bits that this gains cannot be compressed, so it
    keeps only a few, and only those that its splats are small enough to show.
    """
    sizes = np.median(block["log_scale"][::16], axis=1)
    unseen = _UNSEEN * math.exp(min(np.quantile(sizes, 0.1), 50))
    for column, whole in zip(block["position"].T, whole_steps, strict=True):
        logs = _logs(column)
        low, step = logs.min(), np.ptp(logs) / _STEPS
        wanted = np.clip(unseen / (1 + np.abs(column).max()), whole / _MOST_FINER, whole)
        stride = step and wanted / step
        if stride >= 2:
            step *= 2 ** int(math.log2(stride))
            rounded = low + np.rint((logs - low) / step) * step
            # The ends stay, so the encoder finds the same grid.
            is_inner = (logs > low) & (np.maximum(logs, rounded) < logs.max())
            column[is_inner] = from_log(rounded[is_inner])


def _encode(
    rows: Rows, model: str | None, palette: int, steps: Array, folder: Location
) -> list[_Encoded]:
    def piece(start: int) -> _Encoded:
        block = _widened(rows.block(start, start + PIECE_ROWS))
        name, position = f"{(rows.start + start) // PIECE_ROWS}.sog", block["position"]
        _round_positions(block, steps)
        files = encode_sog(block, model=model, runs=[0, len(position)], most_palette=palette)
        sog = zip_files(files)
        text, along = spilled(folder / name, inlined(name, sog)), np.asfortranarray(position)
        return _Encoded(text, len(position), along.min(axis=0), along.max(axis=0))

    return [piece(start) for start in range(0, len(rows), PIECE_ROWS)]
