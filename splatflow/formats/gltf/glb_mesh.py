"""Write one triangle mesh as binary glTF 2.0, plain or compressed with Draco."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatflow.core.arrays import Array, Floats
from splatflow.core.errors import require
from splatflow.formats.gltf.container import glb_frame

_DRACO, _UNLIT = "KHR_draco_mesh_compression", "KHR_materials_unlit"
_DRACO_LEVEL = 7  # 10 saves 8% more, in twice the time.
_BYTE, _FLOAT, _INDEX_TYPES = 5121, 5126, {2: 5123, 4: 5125}
_VERTEX_TARGET, _INDEX_TARGET = 34962, 34963


def index_type(vertices: int) -> np.dtype[Any]:
    # The largest value of a type is reserved to restart strips.
    return np.dtype("<u2" if vertices < 2**16 else "<u4")


def encode_glb(
    positions: Floats,
    normals: Floats,
    triangles: Array,
    *,
    translation: Sequence[float],
    colour: Sequence[float],
) -> list[Any]:
    """Return the file as buffers to write in turn. The arrays are (n, 3), y up, and contiguous."""
    indices = triangles.astype(index_type(len(positions)), copy=False)
    arrays = [positions, normals, indices]
    vectors = {"componentType": _FLOAT, "count": len(positions), "type": "VEC3"}
    primitive = {"attributes": {"POSITION": 0, "NORMAL": 1}, "indices": 2, "material": 0}
    document = {
        "materials": [
            {"pbrMetallicRoughness": {"baseColorFactor": [*colour, 1], "metallicFactor": 0}}
        ],
        "accessors": [
            {"bufferView": 0, **vectors, **_bounds(positions)},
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
    }
    return _glb(primitive, translation, document, arrays)


def bare_mesh_head(vertices: int, triangles: int, bounds: Array, node: dict[str, Any]) -> bytes:
    """Return what goes before float32 positions and uint32 indices, for a mesh with no normals."""
    sizes = 12 * vertices, 12 * triangles
    vectors = {"componentType": _FLOAT, "count": vertices, "type": "VEC3"}
    indices = {"componentType": _INDEX_TYPES[4], "count": 3 * triangles, "type": "SCALAR"}
    document = {
        "accessors": [
            {"bufferView": 0, **vectors, **_bounds(bounds)},
            {"bufferView": 1, **indices},
        ],
        "bufferViews": [
            {"buffer": 0, "byteLength": sizes[0], "target": _VERTEX_TARGET},
            {"buffer": 0, "byteOffset": sizes[0], "byteLength": sizes[1], "target": _INDEX_TARGET},
        ],
    }
    return glb_frame({"attributes": {"POSITION": 0}, "indices": 1}, node, document, sum(sizes))[0]


def encode_draco_glb(
    positions: Floats,
    colours: NDArray[np.uint8],
    triangles: Array,
    *,
    translation: Sequence[float],
    step: float,
) -> list[Any]:
    """Return an unlit mesh with linear colours, whose positions are rounded to at most `step`."""
    draco = require("DracoPy", "meshes", "Draco compression")
    extent = max(float(np.ptp(column)) for column in positions.T)
    data = draco.encode(
        positions,
        np.ascontiguousarray(triangles, np.uint32),
        quantization_bits=min(math.ceil(extent / step + 1).bit_length(), 30),
        compression_level=_DRACO_LEVEL,
        colors=colours,
    )
    # Accessors describe what comes out, and Draco may merge vertices and drop empty triangles.
    decoded = draco.decode(data)
    ids = {each["attribute_type"]: each["unique_id"] for each in decoded.attributes}
    points, kinds = np.asarray(decoded.points), draco.AttributeType
    vectors = {"count": len(points), "type": "VEC3"}
    packed = {"POSITION": ids[kinds.POSITION], "COLOR_0": ids[kinds.COLOR]}
    primitive = {
        "attributes": {"POSITION": 0, "COLOR_0": 1},
        "indices": 2,
        "material": 0,
        "extensions": {_DRACO: {"bufferView": 0, "attributes": packed}},
    }
    indices = {"componentType": _INDEX_TYPES[index_type(len(points)).itemsize], "type": "SCALAR"}
    document = {
        "extensionsUsed": [_DRACO, _UNLIT],
        "extensionsRequired": [_DRACO],
        "materials": [{"pbrMetallicRoughness": {"metallicFactor": 0}, "extensions": {_UNLIT: {}}}],
        "accessors": [
            {"componentType": _FLOAT, **vectors, **_bounds(points)},
            {"componentType": _BYTE, "normalized": True, **vectors},
            {**indices, "count": np.size(decoded.faces)},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": len(data)}],
    }
    return _glb(primitive, translation, document, [np.frombuffer(data, np.uint8)])


def _bounds(positions: Array) -> dict[str, Any]:
    # Column by column: numpy reduces along the long axis of a narrow array slowly.
    return {
        "min": [float(column.min()) for column in positions.T],
        "max": [float(column.max()) for column in positions.T],
    }


def _glb(
    primitive: Any, translation: Sequence[float], rest: dict[str, Any], arrays: list[Any]
) -> list[Any]:
    size = sum(array.nbytes for array in arrays)
    head, tail = glb_frame(primitive, {"translation": list(translation)}, rest, size)
    return [head, *arrays, tail]
