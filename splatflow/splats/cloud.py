"""The internal form of a splat cloud: one lazy, chunked column for each variable.

`datasets` turns one into the xarray Dataset that users see, and back.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import cut
from splatflow.engine.columns import Column, Part, Source, filled, mapped, per_block, sources_of
from splatflow.formats.ply.comments import Origin
from splatflow.formats.splat_values import EXCESS, Array, Block
from splatflow.splats.outline import Outline
from splatflow.storage.location import Location

Details = TypeVar("Details")

DIMS = {
    "position": ("splat", "axis"),
    "log_scale": ("splat", "axis"),
    "rotation": ("splat", "quat"),
    "sh_dc": ("splat", "channel"),
    "sh_rest": ("splat", "channel", "coeff"),
    "opacity_logit": ("splat",),
}
ENVIRONMENT = "is_environment"
"""Marks the splats that a streamed scene draws at every level, such as its sky."""
OPTIONAL = {EXCESS: np.dtype(np.float32), ENVIRONMENT: np.dtype(bool)}
"""Variables over `splat` that only some clouds have. To lack one is to have zeros."""
FLOATS = {*DIMS, EXCESS}
"""The variables that a block holds as float32, whatever their columns hold."""
SIZES = {"axis": 3, "quat": 4, "channel": 3}
WINDOW_ROWS = 65_536
_MADE_UP, _UNPLACED = "splatflow: made up", "splatflow: place unknown"


def rows_per_block(row_bytes: int) -> int:
    """Stores depend on this: it is also their shard length."""
    return 2 * WINDOW_ROWS if row_bytes <= 128 else WINDOW_ROWS


def splat_bytes(coeffs: int) -> int:
    return 56 + 12 * coeffs


class MortonCounts(NamedTuple):
    """How many rows of the Morton order come before the outliers, and before lost positions."""

    bulk: int
    finite: int


class StoredOrder(NamedTuple):
    """Whether a store is in Morton order."""

    morton: MortonCounts | None


class RandomAccess(NamedTuple):
    """A source of which any rows are cheap to read."""

    read: Callable[[Sequence[range]], Block]


class PackedFile(NamedTuple):
    """A file that can only be decoded whole."""

    runs: Sequence[range]
    """The cloud's rows that it holds."""
    decoding_bytes: int
    windows: Callable[[Mapping[str, int], Array, int], Iterator[tuple[int, Array]]]
    """Takes each variable's first column in a float32 table of zeros, the table, and the room to
    decode in. Yields the top of the table, filled anew each time, after its first row's number."""


class PackedSource(NamedTuple):
    """A source that a writer can take file by file. It lists none once they are in scratch."""

    files: Sequence[PackedFile] = ()
    requests: int = 0


class Filter(NamedTuple):
    name: str
    kept: Column
    """The mask after this filter and all before it."""
    empty: Array | None = None
    """The blocks of which it is known to keep nothing, so that nobody need read them."""


@dataclass(frozen=True)
class Cloud:
    columns: Mapping[str, Column]
    """The variables of `DIMS`, then any that are `OPTIONAL` or the user's own."""
    origin: Origin | None = None
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    filters: tuple[Filter, ...] = ()
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The splats that are no longer rows, by the step that removed them."""
    files: Sequence[Location] = ()
    """Inputs that its columns do not tell of."""
    exact: bool = True
    """False for a stand-in whose rows are an upper bound."""
    base: Any = None
    """The Dataset that it was taken from, with the columns that this still holds."""
    outlines: tuple[Outline, ...] = ()

    @classmethod
    def of(
        cls,
        token: str,
        parts: Sequence[Part],
        coeffs: int,
        origin: Origin | None = None,
        attrs: Mapping[Any, Any] | None = None,
        **source: Any,
    ) -> "Cloud":
        """Return a cloud whose every part reads a whole `Block`. `token` names its values."""
        read = Source.of(f"read-{token}", parts, read_bytes=2 * splat_bytes(coeffs), **source)
        columns = {}
        for name, dims in DIMS.items():
            if name != "sh_rest" or coeffs:
                shape = tuple(SIZES.get(dim, coeffs) for dim in dims[1:])
                form = {"shape": shape, "dims": dims, "variable": name}
                columns[name] = mapped(itemgetter(name), [read], np.float32, **form)
        return cls(columns, origin, attrs or {})

    @classmethod
    def made_up(cls) -> "Cloud":
        """Return a stand-in for a cloud of which nothing is known, to check options on."""
        # One full window: no option is refused for this size that a larger cloud would allow.
        parts = [(WINDOW_ROWS, never_read)]
        return replace(cls.of(uuid.uuid4().hex, parts, 15, None, {_MADE_UP: True}), exact=False)

    @property
    def is_made_up(self) -> bool:
        """Whether a check that depends on its CRS or its extra variables must wait."""
        return _MADE_UP in self.attrs

    @property
    def has_known_place(self) -> bool:
        """False for a stand-in whose origin shows only once its positions have been read."""
        return not (self.is_made_up or _UNPLACED in self.attrs)

    def with_unknown_place(self) -> "Cloud":
        return self if self.origin else replace(self, attrs={**self.attrs, _UNPLACED: True})

    def stand_in(self, rows: Sequence[int] = (), apart: bool = False, **source: Any) -> "Cloud":
        """Return a cloud like this one's kept splats, read anew, that serves only for plans.

        With `apart` each variable is read by itself, as from a store.
        """
        rows = rows or cut(self.count, rows_per_block(splat_bytes(self.coeffs)))
        parts = [(length, never_read) for length in rows]
        like = Cloud.of(uuid.uuid4().hex, parts, self.coeffs, self.origin, self.attrs, **source)
        own: dict[str, Column] = {
            name: Source.of(at.name, parts, dtype=at.dtype, shape=at.shape, variable=name, **source)
            for name, at in like.columns.items()
            if apart
        }
        for name in self.optional + self.extras:
            at = self.columns[name]
            own[name] = replace(filled(like.rows, 0, at.dtype, at.shape), dims=at.dims)
        return replace(like.with_columns(**own), exact=self.is_counted)

    @property
    def rows(self) -> tuple[int, ...]:
        return self.columns["position"].rows

    @property
    def count(self) -> int:
        """Its rows, kept or not."""
        return sum(self.rows)

    @property
    def is_counted(self) -> bool:
        return self.exact and not self.filters

    @property
    def coeffs(self) -> int:
        """The number of higher harmonics that each colour channel has."""
        return self.columns["sh_rest"].shape[1] if "sh_rest" in self.columns else 0

    @property
    def variables(self) -> list[str]:
        """Those that decide how its splats look."""
        return [name for name in DIMS if name in self.columns] + [EXCESS] * self.has(EXCESS)

    @property
    def optional(self) -> list[str]:
        return [name for name in OPTIONAL if self.has(name)]

    @property
    def extras(self) -> list[str]:
        """The user's own variables."""
        known = {*DIMS, *self.optional}
        return [name for name in self.columns if name not in known]

    def has(self, optional: str) -> bool:
        """Whether it has this `OPTIONAL` variable, and not just another kind of that name."""
        if (column := self.columns.get(optional)) is None or column.shape:
            return False
        return bool(np.can_cast(column.dtype, OPTIONAL[optional], "same_kind"))

    @property
    def morton(self) -> MortonCounts | None:
        """The counts, if its rows, kept or not, are in Morton order already."""
        stored = self.details(StoredOrder, ["position"])
        return stored.morton if stored else None

    @property
    def inputs(self) -> list[Location]:
        sources = sources_of([*self.columns.values(), *(each.kept for each in self.filters)])
        found = [location for source in sources for location in source.inputs]
        return list(dict.fromkeys(found or self.files))

    def source(self, variables: Sequence[str]) -> Source | None:
        """Return the one source that these variables still come straight from, row for row."""
        found = {name: self.columns[name].source_of(name) for name in variables}
        return found[variables[0]] if len({s and s.name for s in found.values()}) == 1 else None

    def details(self, kind: type[Details], variables: Sequence[str]) -> Details | None:
        """Return what that source says of them, if it is of this kind."""
        source = self.source(variables)
        return source.details if source and isinstance(source.details, kind) else None

    def with_excess(self, names: Sequence[str]) -> list[str]:
        """The logit of opacity brings any excess with it."""
        return [*names, *[EXCESS] * ("opacity_logit" in names and self.has(EXCESS))]

    def blocks(self, names: Sequence[str], masks: Mapping[str, Column] | None = None) -> Column:
        """Return a column whose blocks are dictionaries of these variables, and of any masks."""
        columns = {
            **{name: self.columns[name] for name in self.with_excess(names)},
            **(masks or {}),
        }
        join = partial(_block, {name: column.shape for name, column in columns.items()})
        return mapped(join, [per_block(self.rows, self.rows), *columns.values()], object)

    def kept_blocks(self, names: Sequence[str]) -> Column:
        """Return `blocks` of these variables, with "keep" if there is any filter."""
        return self.blocks(names, {"keep": self.filters[-1].kept} if self.filters else {})

    def mapped(
        self,
        function: Callable[[Block], Any],
        names: Sequence[str],
        dtype: Any,
        shape: tuple[int, ...] = (),
    ) -> Column:
        """Return a column of `function(block)`, for blocks that hold the named variables."""
        return mapped(function, [self.blocks(names)], dtype, shape=shape)

    def with_columns(self, **columns: Column) -> "Cloud":
        """Replace variables or add some. Those replaced keep their dimensions and attributes."""
        for name in columns.keys() & self.columns.keys():
            old = self.columns[name]
            columns[name] = replace(columns[name], dims=old.dims, attrs=old.attrs)
        return replace(self, columns={**self.columns, **columns})

    def also_reading(self, *optional: str) -> "Cloud":
        """Add `OPTIONAL` variables that the blocks of its source hold too."""
        read = self.columns["opacity_logit"].operands
        columns = {
            name: mapped(itemgetter(name), read, OPTIONAL[name], dims=("splat",), variable=name)
            for name in optional
        }
        return self.with_columns(**columns)

    def without(self, variable: str) -> "Cloud":
        return replace(self, columns={n: at for n, at in self.columns.items() if n != variable})

    def narrowed(self, mask: Column, name: str, empty: Array | None = None) -> "Cloud":
        """Return the cloud with only the splats of `mask` still kept."""
        if self.filters:
            mask = mapped(np.logical_and, [self.filters[-1].kept, mask], bool)
        return replace(self, filters=(*self.filters, Filter(name, mask, empty)))

    def live_blocks(self) -> tuple[list[int], Counter[str]]:
        """Return the blocks that may hold a kept splat, and who dropped the rest."""
        live, dropped = np.array(self.rows) > 0, Counter[str]()
        for name, _, empty in self.filters:
            if empty is not None and (emptied := live & empty).any():
                dropped[name] += int(np.compress(emptied, self.rows).sum())
                live &= ~emptied
        return np.flatnonzero(live).tolist(), dropped


def never_read(*_: object) -> NoReturn:
    raise AssertionError("A stand-in was computed.")


def _block(shapes: Mapping[str, tuple[int, ...]], length: int, *parts: Any) -> Block:
    with np.errstate(over="ignore"):
        named = zip(shapes, parts, strict=True)
        block = {name: np.asarray(at, np.float32 if name in FLOATS else None) for name, at in named}
    for name, shape in shapes.items():
        # Kernels do not check bounds, and dask does not check what a user's step returns.
        if block[name].shape != (length, *shape):
            raise SplatflowError(
                f"A block of {name} has the shape {block[name].shape}, where its array promises "
                f"{(length, *shape)}. A step must keep its blocks' shapes: "
                "to drop rows, set `keep`."
            )
    return block
