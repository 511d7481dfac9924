"""The geometry in any content of a 3D Tiles tile: glTF, b3dm, i3dm, pnts or cmpt."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.formats import damage
from splatflow.formats.damage import Bytes, DamagedError, ReadContext, natural, span
from splatflow.formats.gltf.buffers import decode_draco
from splatflow.formats.gltf.geometry import IDENTITY, Gltf, compose
from splatflow.formats.gltf.primitives import POINTS, Primitive, assemble
from splatflow.formats.lenient_json import parse_object
from splatflow.formats.sniff import looks_like_object
from splatflow.place.globe import east_north_up

MAGICS = (b"glTF", b"b3dm", b"i3dm", b"pnts", b"cmpt")
MAX_COMPOSITE_DEPTH = 32

TO_Z_UP = {
    "X": np.array([[0.0, 0, -1, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]),
    "Y": np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]),
    "Z": IDENTITY,
}

# In the two older b3dm headers, JSON or "glTF" stands where the present one has a length. Read as
# a number, any such text is at least this.
_TEXT_AS_LENGTH = 0x22000000
_INSTANCE_BYTES = 600
_POINT_ATTRIBUTE_BYTES = {
    "POSITION": 12, "POSITION_QUANTIZED": 6, "RGBA": 4, "RGB": 3, "RGB565": 2, "NORMAL": 12,
    "NORMAL_OCT16P": 2, "BATCH_ID": 2,
}  # fmt: skip


class ContentReader:
    """Reads one file, and keeps what it meets there besides geometry."""

    def __init__(self, up_axis: str) -> None:
        self._up = TO_Z_UP[up_axis]
        self.models: list[Gltf] = []
        self.point_clouds: list[int] = []
        """The bytes of attributes in each pnts, once decompressed."""

    def read(
        self, data: Bytes, around: ReadContext, transform: Array, part: int | None = None
    ) -> Iterator[Primitive]:
        """Yield what a file draws under a tile's transform. Only `SplatflowError` comes out."""
        try:
            yield from self._content(data, around, transform[None], part, depth=0)
        except damage.MALFORMED as error:
            raise damage.explained(error) from None

    def _content(
        self, data: Bytes, around: ReadContext, tile: Array, part: int | None, depth: int
    ) -> Iterator[Primitive]:
        magic = bytes(data[:4])
        if magic == b"glTF" or looks_like_object(data):
            yield from self._model(data, around, tile, part)
            return
        if magic not in MAGICS:
            raise DamagedError(damage.describe_unknown(data))
        (length,) = struct.unpack_from("<I", data, 8)
        damage.require_bytes(length, len(data))
        if magic == b"cmpt":
            for inner in _composite(data, depth):
                yield from self._content(inner, around, tile, None, depth + 1)
        elif magic == b"b3dm":
            table = _FeatureTable(data, *_b3dm_header(data))
            yield from self._model(table.rest, around, tile @ table.centring())
        elif magic == b"i3dm":
            *lengths, embedded = struct.unpack_from("<5I", data, 12)
            table = _FeatureTable(data[:length], 32, *lengths)
            model: Bytes = table.rest
            if not embedded:
                model, around = around.follow(bytes(model).decode().strip("\0 \r\n"))
            yield from self._model(model, around, tile @ _instances(table, around))
        else:
            table = _FeatureTable(data, 28, *struct.unpack_from("<4I", data, 12))
            yield from _points(table, around, tile)
            sizes = (size for name, size in _POINT_ATTRIBUTE_BYTES.items() if name in table.json)
            self.point_clouds.append(table.count("POINTS_LENGTH") * sum(sizes))

    def _model(
        self, data: Bytes, around: ReadContext, placements: Array, part: int | None = None
    ) -> Iterator[Primitive]:
        self.models.append(gltf := Gltf(data, around))
        up = self._up if (centre := gltf.centre) is None else _moved(centre) @ self._up
        return gltf.primitives(placements @ up, part)


def _composite(data: Bytes, depth: int) -> Iterator[memoryview]:
    if depth >= MAX_COMPOSITE_DEPTH:
        raise SplatflowError(
            f"its composites are nested past the limit of {MAX_COMPOSITE_DEPTH}. Flatten them."
        )
    offset = 16
    for _ in range(struct.unpack_from("<I", data, 12)[0]):
        (length,) = struct.unpack_from("<I", data, offset + 8)
        if length < 12:
            raise DamagedError(f"has an inner tile of only {length} bytes")
        yield span(data, offset, length, "an inner tile")
        offset += length


def _b3dm_header(data: Bytes) -> tuple[int, int, int, int, int]:
    """Return the lengths of the header and of its four tables."""
    first, second, third, fourth = struct.unpack_from("<4I", data, 12)
    if third >= _TEXT_AS_LENGTH:
        return 20, 0, 0, second, 0
    if fourth >= _TEXT_AS_LENGTH:
        return 24, 0, 0, first, second
    return 28, first, second, third, fourth


class _FeatureTable:
    def __init__(self, data: Bytes, header: int, *lengths: int) -> None:
        text = damage.json_chunk(data, header, lengths[0], "the feature table")
        self.json = parse_object(text) if text else {}
        self.binary = span(data, header + lengths[0], lengths[1], "the feature table's body")
        end = header + len(span(data, header, sum(lengths), "the batch table"))
        self.rest = memoryview(data)[end:]

    def rows(self, name: str, count: int, width: int, dtype: str) -> Array:
        value = self.json[name]
        if not isinstance(value, dict):
            return np.array(value, np.float64).reshape(count, width)
        length = count * width * np.dtype(dtype).itemsize
        data = span(self.binary, value["byteOffset"], length, name)
        return np.frombuffer(data, dtype).reshape(count, width)

    def floats(self, name: str, count: int, width: int, dtype: str = "<f4") -> Array:
        return self.rows(name, count, width, dtype).astype(np.float64)

    def count(self, name: str) -> int:
        return natural(self.rows(name, 1, 1, "<u4").item(), name)

    def centring(self) -> Array:
        return _moved(self.floats("RTC_CENTER", 1, 3)[0]) if "RTC_CENTER" in self.json else IDENTITY

    def positions(self, count: int) -> tuple[Array, Array]:
        """Return positions as stored, and the matrix that takes them to the tile's space."""
        if "POSITION" in self.json or "POSITION_QUANTIZED" not in self.json:
            return self.rows("POSITION", count, 3, "<f4"), self.centring()
        offset = self.floats("QUANTIZED_VOLUME_OFFSET", 1, 3)
        step = self.floats("QUANTIZED_VOLUME_SCALE", 1, 3) / 65535
        decoding = compose(offset, np.eye(3), step)[0]
        return self.rows("POSITION_QUANTIZED", count, 3, "<u2"), self.centring() @ decoding


def _points(table: _FeatureTable, around: ReadContext, tile: Array) -> Iterator[Primitive]:
    count = table.count("POINTS_LENGTH")
    draco = table.json.get("extensions", {}).get("3DTILES_draco_point_compression")
    if draco and "POSITION" in draco["properties"]:
        data = span(table.binary, draco["byteOffset"], draco["byteLength"], "the Draco data")
        positions, _ = decode_draco(data, draco["properties"]["POSITION"], count, around)
        decoding = table.centring()
    else:
        positions, decoding = table.positions(count)
    return assemble(positions, None, POINTS, tile @ decoding, around)


def _instances(table: _FeatureTable, around: ReadContext) -> Array:
    count = table.count("INSTANCES_LENGTH")
    stored, decoding = table.positions(count)
    around.claim(count * _INSTANCE_BYTES, kept=True)
    position = stored @ decoding[:3, :3].T + decoding[:3, 3]
    scale = np.ones((count, 3))
    if "SCALE" in table.json:
        scale *= table.floats("SCALE", count, 1)
    if "SCALE_NON_UNIFORM" in table.json:
        scale *= table.floats("SCALE_NON_UNIFORM", count, 3)
    if "NORMAL_UP" in table.json:
        right, up = (table.floats(f"NORMAL_{side}", count, 3) for side in ("RIGHT", "UP"))
    elif "NORMAL_UP_OCT32P" in table.json:
        right, up = (
            _from_octahedron(table.floats(f"NORMAL_{side}_OCT32P", count, 2, "<u2"))
            for side in ("RIGHT", "UP")
        )
    elif table.json.get("EAST_NORTH_UP"):
        return compose(position, east_north_up(position), scale)
    else:
        return compose(position, np.eye(3), scale)
    return compose(position, np.stack([right, up, np.cross(right, up)], axis=2), scale)


def _from_octahedron(codes: Array) -> Array:
    flat = codes / 65535 * 2 - 1
    z = 1 - np.abs(flat).sum(axis=1, keepdims=True)
    folded = (1 - np.abs(flat[:, ::-1])) * np.where(flat < 0, -1, 1)
    vectors = np.hstack([np.where(z < 0, folded, flat), z])
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _moved(offset: Any) -> Array:
    matrix = IDENTITY.copy()
    matrix[:3, 3] = offset
    return matrix
