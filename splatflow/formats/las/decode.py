"""Read LAS 1.0 to 1.4 and LAZ in pieces: the header, the chunks, and the fields of the records."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from splatflow.formats.damage import MALFORMED, DamagedError, explained, require_bytes
from splatflow.formats.las.encode import DEGREES_PER_STEP, laspy, lazrs
from splatflow.formats.splat_values import Array, Block

WITHHELD = 0b100
"""Among the `flags`."""
NOISE_CLASSES = 7, 18

_MOST_HEADER_BYTES, _MOST_RECORDS, _MOST_CHUNKS = 2**24, 10_000, 2**22
_SHORTEST_HEADER, _RECORD_HEADER = 227, 54
_EXTENDED_RECORD = struct.Struct("<2x16sHQ32x")
# By the kinds of item that a LAZ lists. Each extra byte is a layer too.
_LAYERS, _EXTRA_ITEM = {10: 9, 11: 1, 12: 2, 13: 1}, 14
_PROJECTION = "LASF_Projection"
# A LAZ of equal points takes about a byte for 30 of them.
_MOST_POINTS_PER_BYTE = 1000

# It logs what it skips, which Python would print for want of a handler.
logging.getLogger("laspy").addHandler(logging.NullHandler())


class ExtraBytes(NamedTuple):
    field: str
    part: int | None
    scale: float | None
    offset: float


@dataclass(frozen=True)
class LasFile:
    count: int
    start: int
    """Where its points begin."""
    dtype: np.dtype[np.void]
    scales: Array
    offsets: Array
    bounds: Array
    extras: dict[str, ExtraBytes]
    compression: bytes | None
    projection: dict[int, bytes]
    """The records that tell its CRS, by their numbers."""

    @classmethod
    def read(cls, file: IO[bytes], size: int) -> "LasFile":
        require_bytes(_SHORTEST_HEADER, size, "signature")
        file.seek(96)
        start, records = struct.unpack("<II", file.read(8))
        require_bytes(start, size)
        if start > _MOST_HEADER_BYTES or records > min(start // _RECORD_HEADER, _MOST_RECORDS):
            raise DamagedError(f"is damaged: its header has {start:,} bytes in {records:,} records")
        file.seek(0)
        with _as_damage():
            header = laspy().LasHeader.read_from(file)
            dtype, compression = header.point_format.dtype(), None
            if header.are_points_compressed:
                compression = bytes(header.vlrs.get("LasZipVlr")[0].record_data)
                if lazrs().LazVlr(compression).item_size() != dtype.itemsize:
                    raise DamagedError("is damaged: it gives its points two sizes")
            own = header.vlrs.get_by_id(_PROJECTION)
            projection = {at.record_id: bytes(at.record_data_bytes()) for at in own}
            projection |= _extended_projection(file, size, header)
            extras = _extras(header.point_format)
        count, scales, offsets = header.point_count, header.scales, header.offsets
        if not compression:
            require_bytes(start + count * dtype.itemsize, size)
        elif count > _MOST_POINTS_PER_BYTE * size:
            raise DamagedError(f"is cut short: {size:,} bytes cannot hold {count:,} points")
        if not (scales.all() and (abs(np.array([scales, offsets])) < 1e20).all()):
            raise DamagedError(f"is damaged: it has the scales {scales} and offsets {offsets}")
        bounds = np.array([header.mins, header.maxs])
        return cls(count, start, dtype, scales, offsets, bounds, extras, compression, projection)

    def chunks(self, file: IO[bytes], size: int) -> list[tuple[int, int]]:
        """Return the points and the bytes of each chunk of a LAZ. They follow one another."""
        with _as_damage():
            file.seek(self.start)
            if (table := int.from_bytes(file.read(8), "little", signed=True)) == -1:
                file.seek(size - 8)  # A writer that could not seek has put it last.
                table = int.from_bytes(file.read(8), "little")
            require_bytes(table + 8, size, "table of chunks")
            file.seek(max(table, 0))
            count = struct.unpack("<4xI", file.read(8))[0]
            if table <= self.start or count > min(_MOST_CHUNKS, size // 8):
                raise DamagedError("is damaged or unfinished: it has no table of chunks")
            file.seek(table)
            codec = lazrs().LazVlr(self.compression)
            listed = lazrs().read_chunk_table_only(file, codec)
        found, left = [], self.count
        for points, length in listed:
            points = min(points if codec.uses_variable_size_chunks() else codec.chunk_size(), left)
            found.append((points, length))
            left -= points
        if left or self.start + 8 + sum(length for _, length in found) > table:
            raise DamagedError(f"is damaged: its chunks do not hold its {self.count:,} points")
        return found

    def unpacked(self, chunk: bytes, count: int, step: int) -> Iterator[Array]:
        """Yield the first `count` records of one chunk, at most `step` at a time."""
        with _as_damage():
            self._check_layers(chunk)
            # A decompressor wants a whole file, with the place of a table before the points.
            file = io.BytesIO()
            file.write((8 + len(chunk)).to_bytes(8, "little") + chunk)
            lazrs().write_chunk_table(file, [(count, len(chunk))], lazrs().LazVlr(self.compression))
            file.seek(0)
            decompressor = lazrs().LasZipDecompressor(file, self.compression)
            for first in range(0, count, step):
                records = np.empty(min(step, count - first), self.dtype)
                decompressor.decompress_many(records.view(np.uint8))
                yield records

    def _check_layers(self, chunk: bytes) -> None:
        """lazrs allocates what a chunk of LAS 1.4 gives as its layers' sizes, be it gigabytes."""
        assert self.compression
        (count,) = struct.unpack_from("<H", self.compression, 32)
        items = struct.iter_unpack("<HH2x", self.compression[34 : 34 + 6 * count])
        layers = sum(size if kind == _EXTRA_ITEM else _LAYERS.get(kind, 0) for kind, size in items)
        # They follow the first point, which is not packed, and the count.
        sizes = struct.unpack_from(f"<{layers}I", chunk, self.dtype.itemsize + 4 * bool(layers))
        require_bytes(sum(sizes), len(chunk), "chunk")

    def world(self, records: Array) -> Array:
        steps = np.column_stack([records[axis] for axis in "XYZ"])
        return np.asarray(steps * self.scales + self.offsets)

    def colour(self, records: Array) -> Array | None:
        if "red" not in (self.dtype.names or ()):
            return None
        return np.stack([records[at] for at in ("red", "green", "blue")], axis=1, dtype=np.float32)

    def fields(self, records: Array) -> Block:
        """Return the variables, with those of older point formats as the newer ones have them."""
        names, bits = self.dtype.names or (), records["bit_fields"]
        if "classification_flags" in names:
            kind, flags = records["classification"], records["classification_flags"]
            number, returns = bits & 15, bits >> 4
            angle = records["scan_angle"] * np.float32(DEGREES_PER_STEP)
        else:
            mixed = records["raw_classification"]
            kind, flags = mixed & 31, mixed >> 5 | bits & 0b1100_0000
            number, returns = bits & 7, bits >> 3 & 7
            angle = records["scan_angle_rank"].astype(np.float32)
        found = {"classification": kind, "intensity": records["intensity"]}
        found |= {"return_number": number, "number_of_returns": returns}
        found |= {"flags": flags, "scan_angle": angle}
        plain = "user_data", "point_source_id", "gps_time", "nir"
        found |= {name: records[name] for name in plain if name in names}
        for name, (field, index, scale, offset) in self.extras.items():
            values = records[field] if index is None else records[field][:, index]
            found.setdefault(name, values if scale is None else values * np.float64(scale) + offset)
        return found


def _extras(format: Any) -> dict[str, ExtraBytes]:
    found = {}
    for extra in format.extra_dimensions:
        # Bytes that no record describes have no meaning to keep.
        for at in range(extra.num_elements if extra.name not in ("", "ExtraBytes") else 0):
            is_plain = extra.scales is None and extra.offsets is None
            scale = 1.0 if extra.scales is None else float(extra.scales[at])
            offset = 0.0 if extra.offsets is None else float(extra.offsets[at])
            index = at if extra.num_elements > 1 else None
            name = "_".join(extra.name.split()) + ("" if index is None else f"_{at}")
            found[name] = ExtraBytes(extra.name, index, None if is_plain else scale, offset)
    return found


def _extended_projection(file: IO[bytes], size: int, header: Any) -> dict[int, bytes]:
    """Walk the records after the points. laspy would read all, and waveforms fill gigabytes."""
    found, at = {}, header.start_of_first_evlr
    for _ in range(min(header.number_of_evlrs, _MOST_RECORDS)):
        require_bytes(at + _EXTENDED_RECORD.size, size)
        file.seek(at)
        owner, number, length = _EXTENDED_RECORD.unpack(file.read(_EXTENDED_RECORD.size))
        require_bytes(at := at + _EXTENDED_RECORD.size + length, size)
        if owner.startswith(_PROJECTION.encode()) and length <= _MOST_HEADER_BYTES:
            found[number] = file.read(length)
    return found


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise explained(error) from None
    except BaseException as error:
        # lazrs has no class to catch for a panic of its Rust.
        kinds = laspy().LaspyException, lazrs().LazrsError
        if not isinstance(error, kinds) and type(error).__name__ != "PanicException":
            raise
        raise DamagedError(f"is damaged or cut short ({error!s:.120})") from None
