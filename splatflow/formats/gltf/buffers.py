"""The numbers in a glTF file: buffers, views and accessors, with Draco and meshopt undone."""

from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import require
from splatflow.formats import damage
from splatflow.formats.damage import Bytes, DamagedError, ReadContext, entry, natural, span

COMPONENT_TYPES = {
    code: np.dtype(name)
    for code, name in {
        5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5124: "<i4", 5125: "<u4", 5126: "<f4",
    }.items()
}  # fmt: skip
_ELEMENT_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}
_MESHOPT = ("EXT_meshopt_compression", "KHR_meshopt_compression")


class Buffers:
    """Reads accessors on demand, so that textures and normals are never fetched or decoded."""

    def __init__(self, gltf: dict[str, Any], body: Bytes | None, around: ReadContext) -> None:
        self.gltf, self.body, self.around = gltf, body, around
        self._buffers: dict[int, Bytes] = {}
        self._views: dict[int, Bytes] = {}

    def accessor(self, index: Any, width: int) -> Array:
        """Return the values as stored, in the shape (count, width)."""
        accessor = entry(self.gltf, "accessors", index)
        if accessor["type"] != _ELEMENT_TYPES[width]:
            raise DamagedError(
                f"has {accessor['type']!r:.20} in accessor {index}, "
                f"where {_ELEMENT_TYPES[width]} is needed"
            )
        dtype = COMPONENT_TYPES[accessor["componentType"]]
        count = natural(accessor["count"], "an accessor's count")
        if "bufferView" in accessor:
            values = self._rows(accessor, count, width, dtype, index)
        else:
            damage.check_decompressed_size(count * width * dtype.itemsize, "sparse")
            self.around.claim(count * width * dtype.itemsize)
            values = np.zeros((count, width), dtype)
        if "sparse" in accessor:
            self.around.claim(values.nbytes)
            values = self._substituted(values.copy(), accessor["sparse"], index)
        return values

    def floats(self, index: Any, width: int) -> Array:
        """Return an accessor in float64, with normalized integers scaled."""
        stored = self.accessor(index, width)
        self.around.claim(stored.size * 16)
        values, unit = self.normalization(index, stored)
        return np.asarray(values.astype(np.float64) * unit)

    def normalization(self, index: Any, values: Array) -> tuple[Array, float]:
        """Return the values and what one step of them is worth."""
        if values.dtype.kind == "f" or not entry(self.gltf, "accessors", index).get("normalized"):
            return values, 1.0
        largest = np.iinfo(values.dtype).max
        return np.maximum(values, -largest) if values.dtype.kind == "i" else values, 1 / largest

    def view(self, index: Any) -> Bytes:
        view = entry(self.gltf, "bufferViews", index)
        if index not in self._views:
            extensions = view.get("extensions", ())
            packed = [extensions[name] for name in _MESHOPT if name in extensions]
            stored = self._slice(packed[0] if packed else view, index)
            self._views[index] = self._meshopt(stored, packed[0]) if packed else stored
        return self._views[index]

    def _slice(self, view: dict[str, Any], view_index: int) -> memoryview:
        index = view["buffer"]
        buffer = entry(self.gltf, "buffers", index)
        if index not in self._buffers:
            if "uri" in buffer:
                self._buffers[index] = self.around.follow(buffer["uri"])[0]
            elif self.body is None:
                raise DamagedError(f"has no data for buffer {index}")
            else:
                self._buffers[index] = self.body
        offset, length = view.get("byteOffset", 0), view["byteLength"]
        return span(self._buffers[index], offset, length, f"buffer view {view_index}")

    def _rows(
        self, place: dict[str, Any], count: int, width: int, dtype: np.dtype[Any], index: int
    ) -> Array:
        data = self.view(place["bufferView"])
        if not count:
            return np.empty((0, width), dtype)
        row = width * dtype.itemsize
        view = entry(self.gltf, "bufferViews", place["bufferView"])
        # glTF 1.0 keeps the stride in the accessor.
        stride = natural(view.get("byteStride") or place.get("byteStride") or row, "a stride")
        if stride < row:
            raise DamagedError(f"has a stride of {stride} for the {row} bytes of accessor {index}")
        length = (count - 1) * stride + row
        rows = span(data, place.get("byteOffset", 0), length, f"accessor {index}")
        return np.ndarray((count, width), dtype, rows, strides=(stride, dtype.itemsize))

    def _substituted(self, values: Array, sparse: dict[str, Any], index: int) -> Array:
        count = natural(sparse["count"], "a sparse count")
        dtype = COMPONENT_TYPES[sparse["indices"]["componentType"]]
        rows = self._rows(sparse["indices"], count, 1, dtype, index)[:, 0]
        if count and not 0 <= rows.min() <= rows.max() < len(values):
            raise DamagedError(
                f"has a sparse index out of range in accessor {index}: "
                f"{rows.max():,} of {len(values):,}"
            )
        values[rows] = self._rows(sparse["values"], count, values.shape[1], values.dtype, index)
        return values

    def _meshopt(self, data: memoryview, packing: dict[str, Any]) -> memoryview:
        meshopt = require("meshopt", "meshes", "reading meshopt compression")
        count = natural(packing["count"], "a count")
        stride = natural(packing["byteStride"], "a stride")
        damage.check_decompressed_size(count * stride, "meshopt")
        self.around.claim(count * stride, kept=True)
        mode, rounding = packing["mode"], packing.get("filter")
        try:
            decoded = meshopt.decode_gltf_buffer(bytes(data), count, stride, mode, rounding)
        except (ValueError, RuntimeError) as error:
            raise DamagedError(f"has damaged meshopt data ({error})") from None
        return memoryview(np.ascontiguousarray(decoded).reshape(-1).view(np.uint8).data)


def decode_draco(
    data: Bytes, position_id: Any, promised_rows: int, around: ReadContext
) -> tuple[Array, Array | None]:
    """Return positions, and the corners of the triangles unless it is a point cloud."""
    draco = require("DracoPy", "meshes", "reading Draco compression")
    damage.check_decompressed_size(promised_rows * 12, "Draco")
    # The decoder holds its connectivity tables and every attribute, not only positions.
    around.claim(promised_rows * 100)
    try:
        decoded = draco.decode(bytes(data))
    except Exception as error:  # The bindings raise several types, C++'s included.
        raise DamagedError(f"has damaged Draco data ({error})") from None
    found = [each["data"] for each in decoded.attributes if each["unique_id"] == position_id]
    positions = np.asarray(found[0] if found else decoded.points)
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise DamagedError("has Draco data without positions")
    faces = getattr(decoded, "faces", None)
    return positions, None if faces is None else np.asarray(faces, np.uint32).reshape(-1)
