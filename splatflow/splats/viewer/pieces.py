"""The splats of a page: runs of the Morton order, each a small SOG, under a manifest of one level.

One SOG would need the whole cloud in memory. A piece has the same length on any budget.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splatflow.core.sizes import MB, ceil_div
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.archive import zip_pieces
from splatflow.formats.sog.decode import from_log
from splatflow.formats.sog.encode import MAX_PALETTE, encode_sog
from splatflow.formats.sog.streamed import LeafRows, LodMeta, LodNode, dump_lod_meta
from splatflow.formats.splat_values import Array, Block, coeffs_of, unit_quaternions
from splatflow.splats.cloud import Cloud, splat_bytes
from splatflow.splats.levels.tree import short_box
from splatflow.splats.scene.sample import Sample
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, RecordField, Rows
from splatflow.splats.viewer import harmonics
from splatflow.splats.viewer.inlining import inlined, inlined_size
from splatflow.splats.writers.sog.file import SogStyle
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, Span, spilled
from splatflow.storage.requests import requests_to_write

MANIFEST = "lod-meta.json"
PIECE_ROWS = 1 << 16

_FEWEST_ENTRIES = 1 << 11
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
            dtype = {"position": "float32", "sh_rest": "uint8"}.get(name, "float16")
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
        return harmonics.to_codes(values)
    values = unit_quaternions(values) if name == "rotation" else values
    return np.asarray(values.clip(-_MOST_HALF, _MOST_HALF).astype(np.float16))


class _Encoded(NamedTuple):
    text: Span
    count: int  # type: ignore[assignment]
    low: Array
    high: Array


def arrangement(cloud: Cloud, count: int) -> Arrangement:
    """The cloud keeps `count` splats, which must be valid."""
    rows = min(count, PIECE_ROWS)
    entries = min(rows, _palette_for(rows, count, cloud.coeffs))
    # Closer than the encoder's own bound, which is made for whole clouds.
    encoding = 5 * MB + 60 * rows + 50 * cloud.coeffs * entries
    fixed = rows * splat_bytes(cloud.coeffs) + encoding
    return Arrangement(cloud, "morton", Sink(_Narrow.for_cloud(cloud), PIECE_ROWS, 0, fixed))


def expected_size(count: int, coeffs: int) -> int:
    rows = min(count, PIECE_ROWS)
    entries = count * min(rows, _palette_for(rows, count, coeffs)) // rows
    return inlined_size(int(count * 12.7) + (2 * count + 3 * coeffs * entries) * (coeffs > 0))


def encoding(rows: Arrangement, context: PlanContext) -> Plan[list[Piece]]:
    """Plan the text of any palette, the pieces and the manifest, for `run(workspace, sample)`."""
    size, pieces = expected_size(rows.count, rows.cloud.coeffs), ceil_div(rows.count, PIECE_ROWS)
    writes = pieces * requests_to_write(context.scratch, size // pieces)
    stages = rows.ranges("Encoding", scratch_bytes=size, requests=writes)
    may_share = rows.cloud.coeffs and pieces > 1
    listings = [harmonics.listing(rows.cloud, rows.count, context)] if may_share else []

    def run(workspace: Workspace, sample: Sample) -> list[Piece]:
        model, folder = SogStyle.of(rows.cloud, 2).model, workspace.folder("encoded")
        steps = np.ptp(_logs(sample.position), axis=0) / _STEPS
        shared, text = listings[0].run(workspace) if listings else None, list[Piece]()
        if shared is not None:
            palette = inlined(harmonics.PALETTE, harmonics.palette_image(shared))
            text.append(spilled(folder / harmonics.PALETTE, palette))
            del palette
        ranges = stages.run(workspace, _encode, model, rows.count, shared, steps, folder)
        found: list[_Encoded] = [piece for some in ranges for piece in some]
        leaves = tuple(
            LodNode(*short_box(piece.low, piece.high), lods={0: LeafRows(at, 0, piece.count)})
            for at, piece in enumerate(found)
        )
        corners = np.array([(piece.low, piece.high) for piece in found]).reshape(-1, 3)
        tree = LodNode(*short_box(corners.min(axis=0), corners.max(axis=0)), children=leaves)
        names = tuple(f"/{at}.sog" for at in range(len(found)))
        manifest = dump_lod_meta(LodMeta(1, names, tree, model=model))
        return [*text, *(piece.text for piece in found), inlined(MANIFEST, manifest)]

    return Plan([*listings, stages], run)


def _palette_for(rows: int, count: int, coeffs: int) -> int:
    """A piece has its share of one SOG's entries, and 1.5 bytes for each splat buy more."""
    return max(MAX_PALETTE * rows // (count or 1) + rows // (2 * coeffs or 1), _FEWEST_ENTRIES)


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
    rows: Rows, model: str | None, count: int, shared: Array | None, steps: Array, folder: Location
) -> list[_Encoded]:
    def piece(start: int) -> _Encoded:
        block, labelled = rows.block(start, start + PIECE_ROWS), None
        if shared is not None:
            labelled = harmonics.labelled(block.pop("sh_rest"), shared)
        elif "sh_rest" in block:
            block["sh_rest"] = harmonics.from_codes(block["sh_rest"])
        block = {name: values.astype(np.float32, copy=False) for name, values in block.items()}
        name, position = f"{(rows.start + start) // PIECE_ROWS}.sog", block["position"]
        _round_positions(block, steps)
        runs, most = [0, len(position)], _palette_for(len(position), count, coeffs_of(block))
        files = encode_sog(block, model=model, runs=runs, most_palette=most, labelled=labelled)
        sog = b"".join(zip_pieces(files.items()))
        text, along = spilled(folder / name, inlined(name, sog)), np.asfortranarray(position)
        return _Encoded(text, len(position), along.min(axis=0), along.max(axis=0))

    return [piece(start) for start in range(0, len(rows), PIECE_ROWS)]
