"""Write LAS 1.4 in pieces: records, LAZ chunks that stand alone, and what goes around them."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError, require
from splatflow.core.version import __version__
from splatflow.formats.splat_values import Array, Block

CHUNK_ROWS = 50_000
"""Every LAZ chunk but the last has so many, as in LASzip."""
DEGREES_PER_STEP = 0.006
"""Of a scan angle."""
FIELDS = {
    "intensity": (0, 65_535),
    "return_number": (0, 15),
    "number_of_returns": (0, 15),
    "classification": (0, 255),
    "flags": (0, 255),
    "scan_angle": (-180, 180),
    "user_data": (0, 255),
    "point_source_id": (0, 65_535),
    "gps_time": (-math.inf, math.inf),
    "nir": (0, 65_535),
}
"""The variables that have a field of their own, and what it holds."""

_FRACTIONAL = "scan_angle", "gps_time"
_WIDENED = {"b1": "u1", "f2": "f4"}
# A record that describes extra bytes has 65,535 bytes at most, and takes 192 for each.
_MOST_EXTRAS, _LONGEST_NAME, _LONGEST_RECORD = 341, 32, 65_535
_HAS_MIN_AND_MAX, _DATE = 0b110, slice(90, 94)
_WEEK = 604_800


def laspy() -> Any:
    return require("laspy", "las", "LAS")


def lazrs() -> Any:
    return require("lazrs", "las", "LAZ")


class ChunkTally(NamedTuple):
    """What the header says of some records."""

    low: Array
    high: Array
    by_return: Array
    has_standard_time: bool

    @classmethod
    def of(cls, records: Array) -> "ChunkTally":
        axes, times = [records[axis] for axis in "XYZ"], records["gps_time"]
        return cls(
            np.array([axis.min() for axis in axes]),
            np.array([axis.max() for axis in axes]),
            np.bincount(records["bit_fields"] & 15, minlength=16)[1:],
            bool(((times < 0) | (times > _WEEK)).any()),
        )


@dataclass(frozen=True)
class LasLayout:
    """Point format 7, or 8 with near infrared, and extra bytes."""

    format: int
    dtype: np.dtype[np.void]
    fields: Mapping[str, str]
    """By the name of each column, its key in `FIELDS` or the name of its extra bytes."""

    @classmethod
    def of(cls, columns: Mapping[str, np.dtype[Any]]) -> "LasLayout":
        plain = laspy().PointFormat(8)
        taken = {name.lower() for name in (*plain.dimension_names, *plain.dtype().names, *FIELDS)}
        fields: dict[str, str] = {}
        extras = []
        for name, dtype in columns.items():
            # Other programs have intensities from 0 to 1, or in decibels.
            is_scaled = name.lower() == "intensity" and dtype.kind == "f"
            if name.lower() in FIELDS.keys() - fields.values() and not is_scaled:
                fields[name] = name.lower()
                continue
            fields[name] = own = f"extra_{name}" if name.lower() in taken else name
            if own.lower() in taken or len(own.encode()) > _LONGEST_NAME or not own.isprintable():
                raise SplatflowError(
                    f"LAS cannot have a variable {name!r:.60}: names must differ, and take at most "
                    f"{_LONGEST_NAME} bytes. Rename it."
                )
            taken.add(own.lower())
            extras.append((own, "<" + _WIDENED.get(dtype.str[1:], dtype.str[1:])))
        if len(extras) > _MOST_EXTRAS:
            raise SplatflowError(f"LAS holds {_MOST_EXTRAS} extra values, not {len(extras):,}.")
        format = 8 if "nir" in fields.values() else 7
        return cls(format, np.dtype(laspy().PointFormat(format).dtype().descr + extras), fields)

    def records(self, steps: Array, colour: Array, columns: Block) -> Array:
        """Take positions in steps from the offset, and colours from 0 to 1."""
        records = np.zeros(len(steps), self.dtype)
        levels = np.rint(colour.clip(0, 1) * np.float32(65_535))
        for index, (axis, channel) in enumerate(zip("XYZ", ("red", "green", "blue"), strict=True)):
            records[axis], records[channel] = np.rint(steps[:, index]), levels[:, index]
        values = {self.fields[name]: column for name, column in columns.items()}
        values |= {name: _fitted(name, values[name]) for name in values.keys() & FIELDS.keys()}
        number = values.pop("return_number", 1)
        records["bit_fields"] = number + 16 * values.pop("number_of_returns", number)
        records["classification_flags"] = values.pop("flags", 0)
        for name, column in values.items():
            records[name] = column
        return records

    def chunk(self, records: Array) -> bytes:
        """Compress up to `CHUNK_ROWS` records, without the table that would follow a whole file."""
        packed = lazrs().compress_points(self._compression(), records.view(np.uint8), False)
        return bytes(packed[8 : int.from_bytes(packed[:8], "little")])

    def around(
        self,
        count: int,
        tallies: Sequence[ChunkTally],
        step: float,
        offset: Array,
        wkt: str | None,
        chunk_sizes: Sequence[int] = (),
    ) -> tuple[bytes, bytes]:
        """Return what precedes the records, or their chunks in LAZ, and what follows them."""
        library = laspy()
        header = library.LasHeader(version="1.4", point_format=self.format)
        extras = [name for name in self.fields.values() if name not in FIELDS]
        header.add_extra_dims([library.ExtraBytesParams(at, self.dtype[at]) for at in extras])
        for record in header.vlrs.get("ExtraBytesVlr"):
            for extra in record.extra_bytes_structs:
                extra.options &= ~_HAS_MIN_AND_MAX
        header.system_identifier, header.generating_software = "OTHER", f"splatflow {__version__}"
        header.point_count, header.scales, header.offsets = count, np.full(3, step), offset
        lows, highs, by_return, has_standard_time = zip(*tallies, strict=True)
        header.mins = np.min(lows, axis=0) * step + offset
        header.maxs = np.max(highs, axis=0) * step + offset
        header.number_of_points_by_return = np.sum(by_return, axis=0)
        header.global_encoding.gps_time_type = int(any(has_standard_time))
        header.global_encoding.wkt = True
        if wkt and len(wkt.encode()) >= _LONGEST_RECORD:
            raise SplatflowError("The CRS's text is too long for LAS. Name it by a code.")
        if wkt:
            header.vlrs.append(library.vlrs.known.WktCoordinateSystemVlr(wkt))
        before, after = io.BytesIO(), io.BytesIO()
        if chunk_sizes:
            header.are_points_compressed = True
            header.vlrs.append(library.vlrs.known.LasZipVlr(self._compression().record_data()))
        header.write_to(before)
        before.getbuffer()[_DATE] = bytes(4)  # Today's would give other bytes tomorrow.
        if chunk_sizes:
            before.write((before.tell() + 8 + sum(chunk_sizes)).to_bytes(8, "little"))
            table = [(CHUNK_ROWS, size) for size in chunk_sizes]
            lazrs().write_chunk_table(after, table, self._compression())
        return before.getvalue(), after.getvalue()

    def _compression(self) -> Any:
        extra = sum(self.dtype[at].itemsize for at in self.fields.values() if at not in FIELDS)
        return lazrs().LazVlr.new_for_compression(self.format, extra)


def _fitted(name: str, values: Array) -> Array:
    """Return the values as their field holds them. A NaN, which a merge leaves, becomes 0."""
    (low, high), values = FIELDS[name], np.nan_to_num(values.astype(np.float64))
    is_odd = (values < low) | (values > high)
    if name not in _FRACTIONAL:
        is_odd |= values != np.rint(values)
    if is_odd.any():
        raise SplatflowError(
            f"LAS holds {name} as {'whole ' * (name not in _FRACTIONAL)}numbers from {low:,} to "
            f"{high:,}, but the cloud has {values[is_odd][0]:g}. Rename or change it."
        )
    return np.rint(values / DEGREES_PER_STEP) if name == "scan_angle" else values
