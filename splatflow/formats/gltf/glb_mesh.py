"""Write one triangle mesh as binary glTF 2.0, with no extension."""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT, _INDEX_TYPES = 5126, {2: 5123, 4: 5125}
_VERTEX_TARGET, _INDEX_TARGET = 34962, 34963


def index_type(vertices: int) -> np.dtype[Any]:
    # The largest value of a type is reserved to restart strips.
    return np.dtype("<u2" if vertices < 2**16 else "<u4")


def encode_glb(
    positions: NDArray[np.float32],
    normals: NDArray[np.float32],
    triangles: NDArray[Any],
    *,
    translation: Sequence[float],
    colour: Sequence[float],
) -> list[Any]:
    """Return the file as buffers to write in turn. The arrays are (n, 3), y up, and contiguous."""
    indices = triangles.astype(index_type(len(positions)), copy=False)
    arrays = [positions, normals, indices]
    size = sum(array.nbytes for array in arrays)
    vectors = {"componentType": _FLOAT, "count": len(positions), "type": "VEC3"}
    # Column by column: numpy reduces along the long axis of a narrow array slowly.
    bounds = {
        "min": [float(column.min()) for column in positions.T],
        "max": [float(column.max()) for column in positions.T],
    }
    primitive = {"attributes": {"POSITION": 0, "NORMAL": 1}, "indices": 2, "material": 0}
    document = {
        "asset": {"version": "2.0", "generator": "splatflow"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": list(translation)}],
        "meshes": [{"primitives": [primitive]}],
        "materials": [
            {"pbrMetallicRoughness": {"baseColorFactor": [*colour, 1], "metallicFactor": 0}}
        ],
        "accessors": [
            {"bufferView": 0, **vectors, **bounds},
            {"bufferView": 1, **vectors},
            {
                "bufferView": 2,
                "componentType": _INDEX_TYPES[indices.itemsize],
                "count": indices.size,
                "type": "SCALAR",
            },
        ],
        "bufferViews": [
            {
                "buffer": 0,
                "byteOffset": number * positions.nbytes,
                "byteLength": array.nbytes,
                "target": _INDEX_TARGET if array is indices else _VERTEX_TARGET,
            }
            for number, array in enumerate(arrays)
        ],
        "buffers": [{"byteLength": size}],
    }
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    text += b" " * (-len(text) % 4)
    padding = bytes(-size % 4)
    size += len(padding)
    start = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON")
    return [start + text + struct.pack("<I4s", size, b"BIN\0"), *arrays, padding]
