"""Splats as merging holds them: one table of records, as the sort and scratch do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.formats.splat_values import Array, Block
from splatflow.formats.strided import counting
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import valid_rows

LEADING = "position", "log_scale", "rotation", "sh_dc", "opacity_logit"
"""Kernels take these to be the first words of a record, with any `sh_rest` next."""
LEADING_WORDS = 14


def merging_layout(variables: Mapping[str, Any], names: Iterable[str]) -> Lossless:
    others = sorted(set(names) - set(LEADING), key=lambda name: (name != "sh_rest", name))
    return Lossless.of(variables, [*LEADING, *others])


def records_of(block: Block, layout: Lossless) -> Array:
    slots = counting(len(block["position"]))
    records = np.empty((len(slots), layout.words), np.uint32)
    layout.pack(block, slots, records, slots)
    return records


@dataclass(frozen=True)
class SplatTable:
    records: Array
    layout: Lossless
    """A `merging_layout`, perhaps with more after it."""

    @classmethod
    def of(cls, block: Block) -> "SplatTable":
        kinds = {name: values[:1].reshape(values.shape[1:]) for name, values in block.items()}
        layout = merging_layout(kinds, block)
        return cls(records_of(block, layout), layout)

    @classmethod
    def from_rows(cls, rows: Rows, start: int, stop: int) -> "SplatTable":
        assert isinstance(rows.layout, Lossless)
        return cls(rows.records.take(rows.order[start:stop], axis=0), rows.layout)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, name: str) -> Array:
        """Return a view of a variable."""
        field = self.layout.columns[name]
        start = 4 * field.offset
        values = self.records.view(np.uint8)[:, start : start + field.size].view(field.dtype)
        return values.reshape(len(self), *field.shape)

    def rows(self, which: slice | Array) -> "SplatTable":
        return SplatTable(self.records[which], self.layout)

    def valid(self) -> "SplatTable":
        is_valid = valid_rows(self.views())
        return self if is_valid.all() else self.rows(is_valid)

    def views(self) -> Block:
        return {name: self[name] for name in self.layout.columns}

    def block(self) -> Block:
        """Return copies of the variables."""
        return self.layout.unpack(self.records, counting(len(self)), self.layout.variables)
