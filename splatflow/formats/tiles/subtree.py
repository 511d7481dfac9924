"""A subtree of implicit tiling: which tiles, contents and further subtrees exist."""

import struct
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.formats.damage import DamagedError, ReadContext, entry, json_chunk, natural, span
from splatflow.formats.gltf.buffers import Buffers
from splatflow.formats.lenient_json import parse_object

_NUMBERS_IN = {
    "TILE_BOUNDING_BOX": 12,
    "TILE_BOUNDING_REGION": 6,
    "TILE_BOUNDING_SPHERE": 4,
    "TILE_MINIMUM_HEIGHT": 1,
    "TILE_MAXIMUM_HEIGHT": 1,
    "TILE_GEOMETRIC_ERROR": 1,
}
_FLOATS = {"FLOAT32": "<f4", "FLOAT64": "<f8"}


class Availability:
    """One bit for each of `length` elements, or a constant for them all."""

    def __init__(self, field: dict[str, Any], length: int, buffers: Buffers) -> None:
        self.bits: memoryview | None = None
        if "constant" in field:
            self.count = length if field["constant"] else 0
            return
        # "bufferView" is the key of the extension that preceded 3D Tiles 1.1.
        view = buffers.view(field["bitstream"] if "bitstream" in field else field["bufferView"])
        self.bits = span(view, 0, -(-length // 8), "an availability bitstream")
        self.count = (int.from_bytes(self.bits, "little") & ((1 << length) - 1)).bit_count()

    def __contains__(self, index: int) -> bool:
        if self.bits is None:
            return bool(self.count)
        return bool(self.bits[index >> 3] >> (index & 7) & 1)

    def ranks(self) -> Array:
        """Return, for each element, how many available ones come before it."""
        if self.bits is None:
            return np.arange(self.count)
        return np.cumsum(np.unpackbits(np.frombuffer(self.bits, np.uint8), bitorder="little")) - 1


class Subtree:
    """A binary or JSON subtree file. Tiles are numbered level by level, each in Morton order."""

    def __init__(self, data: bytes, around: ReadContext, branches: int, levels: int) -> None:
        text, body = data, None
        if data[:4] == b"subt":
            json_length, binary_length = struct.unpack_from("<QQ", data, 8)
            text = json_chunk(data, 24, json_length)
            body = span(data, 24 + json_length, binary_length, "the binary chunk")
        self.json = parse_object(text)
        self._buffers = Buffers(self.json, body, around)
        tiles = (branches**levels - 1) // (branches - 1)
        contents = self.json.get("contentAvailability", [])
        older = self.json.get("extensions", {}).get("3DTILES_multiple_contents")
        contents = older["contentAvailability"] if older else contents
        self.tiles = Availability(self.json["tileAvailability"], tiles, self._buffers)
        self.contents = [
            Availability(field, tiles, self._buffers)
            for field in (contents if isinstance(contents, list) else [contents])
        ]
        self.children = Availability(
            self.json["childSubtreeAvailability"], branches**levels, self._buffers
        )

    def overrides(self, schema: dict[str, Any]) -> dict[str, Array]:
        """Return the volumes and errors that metadata gives: a row for each available tile."""
        reference = self.json.get("tileMetadata")
        if reference is None:
            return {}
        inline = isinstance(reference, dict)
        table = reference if inline else entry(self.json, "propertyTables", reference)
        declared = schema.get("classes", {}).get(table["class"], {}).get("properties", {})
        columns = {}
        for name, column in table.get("properties", {}).items():
            kind = declared.get(name, {})
            width = _NUMBERS_IN.get(kind.get("semantic"))
            dtype = _FLOATS.get(kind.get("componentType") or kind.get("type"))
            if width and dtype:
                view = self._buffers.view(column.get("values", column.get("bufferView")))
                count = natural(table.get("count", self.tiles.count), "a count of tiles")
                if count < self.tiles.count:
                    raise DamagedError(f"has metadata for {count:,} of {self.tiles.count:,} tiles")
                data = span(view, 0, count * width * np.dtype(dtype).itemsize, name)
                values = np.frombuffer(data, dtype).reshape(count, width).astype(np.float64)
                scale = column.get("scale", kind.get("scale", 1))
                offset = column.get("offset", kind.get("offset", 0))
                columns[kind["semantic"]] = values * scale + offset
        return columns
