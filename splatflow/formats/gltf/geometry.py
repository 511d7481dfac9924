"""The geometry that a glTF or GLB file draws: each primitive, with every place it is drawn at."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.formats import damage
from splatflow.formats.damage import Bytes, DamagedError, ReadContext, entry, natural
from splatflow.formats.gltf import primitives
from splatflow.formats.gltf.buffers import Buffers, decode_draco
from splatflow.formats.gltf.primitives import FAN, POINTS, TRIANGLES, Primitive, assemble
from splatflow.formats.gltf.splats import spz_view
from splatflow.formats.lenient_json import parse_object_quickly

MAX_NODE_VISITS = 1_000_000
IDENTITY = np.eye(4)
IDENTITY.flags.writeable = False

_PLACEMENT_BYTES = 3 * 128
_RESTART_EXTENSION = "KHR_mesh_primitive_restart"


class Gltf:
    """One parsed file."""

    def __init__(self, data: Bytes, around: ReadContext) -> None:
        text, body = _split_glb(data) if data[:4] == b"glTF" else (data, None)
        around.claim(len(text) * 4, kept=True)
        self.json, self.around = parse_object_quickly(text), around
        if self.json.keys().isdisjoint(("meshes", "nodes", "scenes", "asset")):
            raise DamagedError("is JSON, but not glTF")
        if "root" in self.json:
            raise DamagedError("is a tileset under a model's name (rename it to .json)")
        if isinstance(self.json.get("nodes"), dict):
            _number_version_1(self.json)
        self.buffers = Buffers(self.json, body, around)
        self.drawn: list[dict[str, Any]] = []
        """The JSON of each primitive that `primitives` has met."""
        self.draw_calls = self.splats = 0

    @property
    def centre(self) -> Array | None:
        """The offset of the CESIUM_RTC extension, which applies after the turn to z up."""
        extension = self.json.get("extensions", {}).get("CESIUM_RTC")
        return None if extension is None else np.array(extension["center"], np.float64).reshape(3)

    def primitives(self, placements: Array, part: int | None = None) -> Iterator[Primitive]:
        """Yield what the default scene draws, or only its root node number `part`."""
        for index, matrices in self.meshes(part).items():
            self.around.claim(len(placements) * sum(map(len, matrices)) * _PLACEMENT_BYTES)
            local = matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
            world = (placements[:, None] @ local).reshape(-1, 4, 4)
            for primitive in entry(self.json, "meshes", index)["primitives"]:
                if "POSITION" in primitive["attributes"]:
                    self.drawn.append(primitive)
                    self.draw_calls += len(matrices)
                    holds_splats = "extensions" in primitive and _holds_splats(primitive)
                    for piece in self._primitive(primitive, world):
                        self.splats += piece.points * len(world) * holds_splats
                        yield piece

    def _roots(self, part: int | None) -> list[Any]:
        if self.json.get("scenes"):
            roots = list(entry(self.json, "scenes", self.json.get("scene", 0)).get("nodes", ()))
        else:
            nodes = self.json.get("nodes", ())
            children = {child for node in nodes for child in node.get("children", ())}
            roots = [index for index in range(len(nodes)) if index not in children]
        if part is not None and part >= len(roots):
            raise DamagedError(f"has no part {part}: its scene has {len(roots)} root nodes")
        return roots if part is None else [roots[part]]

    def meshes(self, part: int | None = None) -> dict[int, list[Array]]:
        """Return the matrices at which each mesh is drawn."""
        meshes: dict[int, list[Array]] = {}
        waiting = [(index, IDENTITY, 1) for index in reversed(self._roots(part))]
        visits = len(waiting)
        while waiting:
            index, above, depth = waiting.pop()
            node = entry(self.json, "nodes", index)
            if depth > len(self.json["nodes"]):
                raise DamagedError(f"has a cycle among its nodes, through node {index}")
            matrix = _below(above, node)
            for mesh in (node["mesh"],) if "mesh" in node else node.get("meshes", ()):
                instances = node.get("extensions", {}).get("EXT_mesh_gpu_instancing")
                placed = matrix[None] if instances is None else matrix @ self._instances(instances)
                meshes.setdefault(mesh, []).append(placed)
            children = node.get("children", ())
            visits += len(children)
            if visits > MAX_NODE_VISITS:
                raise SplatflowError(
                    f"its scene passes the limit of {MAX_NODE_VISITS:,} nodes. Split it into tiles."
                )
            waiting += [(child, matrix, depth + 1) for child in reversed(children)]
        return meshes

    def _instances(self, extension: dict[str, Any]) -> Array:
        attributes = extension["attributes"]
        counts = {entry(self.json, "accessors", index)["count"] for index in attributes.values()}
        if len(counts) != 1:
            raise DamagedError("has instance attributes of different lengths")
        count = natural(counts.pop(), "a count of instances")
        self.around.claim(count * _PLACEMENT_BYTES, kept=True)

        def column(name: str, *default: float) -> Array:
            if name in attributes:
                return self.buffers.floats(attributes[name], len(default))
            return np.tile(np.array(default, np.float64), (count, 1))

        return compose(
            column("TRANSLATION", 0, 0, 0),
            _rotation(*column("ROTATION", 0, 0, 0, 1).T).transpose(2, 0, 1),
            column("SCALE", 1, 1, 1),
        )

    def _primitive(self, primitive: dict[str, Any], placements: Array) -> Iterable[Primitive]:
        index, mode = primitive["attributes"]["POSITION"], primitive.get("mode", TRIANGLES)
        if natural(mode, "a primitive's mode") > FAN:
            raise DamagedError(f"has the unknown primitive mode {mode}")
        accessor, extensions = entry(self.json, "accessors", index), primitive.get("extensions", ())
        corners = restart = None
        if "extensions" in primitive and (view := spz_view(primitive)) is not None:
            return primitives.spz_points(self.buffers.view(view), placements, self.around)
        if "KHR_draco_mesh_compression" in extensions:
            draco = extensions["KHR_draco_mesh_compression"]
            positions, corners = decode_draco(
                self.buffers.view(draco["bufferView"]),
                draco["attributes"]["POSITION"],
                natural(accessor["count"], "an accessor's count"),
                self.around,
            )
            mode = POINTS if corners is None or mode == POINTS else TRIANGLES
            corners = None if mode == POINTS else corners
        elif extensions and "bufferView" not in accessor and "sparse" not in accessor:
            return [primitives.undecoded(accessor, mode, extensions, placements)]
        elif "WEB3D_quantized_attributes" in accessor.get("extensions", ()):
            decoding = accessor["extensions"]["WEB3D_quantized_attributes"]["decodeMatrix"]
            positions = self.buffers.accessor(index, 3)
            placements = placements @ column_major(decoding)
        else:
            positions = self.buffers.accessor(index, 3)
        if "indices" in primitive and "KHR_draco_mesh_compression" not in extensions:
            corners = self.buffers.accessor(primitive["indices"], 1)[:, 0]
            if corners.dtype.kind == "f":
                raise DamagedError("has indices that are not integers")
            if mode in primitives.RESTARTABLE and self._uses(_RESTART_EXTENSION):
                restart = np.iinfo(corners.dtype).max
        positions, unit = self.buffers.normalization(index, positions)
        if unit != 1:
            # Integers are exact in float32, and their scaled values would not be.
            placements = placements * (unit, unit, unit, 1)
        return assemble(positions, corners, mode, placements, self.around, restart)

    def _uses(self, extension: str) -> bool:
        lists = "extensionsUsed", "extensionsRequired"
        return any(extension in self.json.get(key, ()) for key in lists)


def compose(translation: Array, rotation: Array, scale: Array) -> Array:
    """Return (count, 4, 4) matrices that scale, then rotate, then move."""
    matrices = np.zeros((len(translation), 4, 4))
    matrices[:, :3, :3] = rotation * scale[:, None, :]
    matrices[:, :3, 3] = translation
    matrices[:, 3, 3] = 1
    return matrices


def column_major(numbers: Any) -> Array:
    return np.array(numbers, np.float64).reshape(4, 4).T


def _holds_splats(primitive: dict[str, Any]) -> bool:
    return any("gaussian_splat" in name for name in primitive["extensions"])


def _below(above: Array, node: dict[str, Any]) -> Array:
    if "matrix" in node:
        return np.asarray(above @ column_major(node["matrix"]))
    if not ("translation" in node or "rotation" in node or "scale" in node):
        return above
    local = IDENTITY.copy()
    if "rotation" in node:
        local[:3, :3] = _rotation(*node["rotation"])
    if "scale" in node:
        local[:3, :3] *= np.array(node["scale"], np.float64).reshape(3)
    if "translation" in node:
        local[:3, 3] = np.array(node["translation"], np.float64).reshape(3)
    return local if above is IDENTITY else np.asarray(above @ local)


def _rotation(x: Any, y: Any, z: Any, w: Any) -> Array:
    """As viewers do, this takes the quaternion to be of unit length."""
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ],
        np.float64,
    )


def _split_glb(data: Bytes) -> tuple[Bytes, Bytes | None]:
    version, length, json_length = struct.unpack_from("<III", data, 4)
    if version not in (1, 2):
        raise DamagedError(f"is GLB version {version}, and only versions 1 and 2 are known")
    damage.require_bytes(length, len(data), "GLB header")
    text, offset = damage.json_chunk(data, 20, json_length), 20 + json_length
    if version == 1:
        return text, memoryview(data)[offset:length]
    while offset + 8 <= length:
        size, kind = struct.unpack_from("<I4s", data, offset)
        if kind == b"BIN\0":
            return text, damage.span(data, offset + 8, size, "the binary chunk")
        offset += 8 + size if size else length
    return text, None


def _number_version_1(gltf: dict[str, Any]) -> None:
    """Turn glTF 1.0, which names its objects and fills the oldest tilesets, into numbered lists."""
    for name in ("binary_glTF", "KHR_binary_glTF"):
        gltf.get("buffers", {}).get(name, {}).pop("uri", None)
    number = {}
    for key in ("scenes", "nodes", "meshes", "accessors", "bufferViews", "buffers"):
        number[key] = {name: index for index, name in enumerate(gltf.get(key, {}))}
        gltf[key] = list(gltf.get(key, {}).values())

    def renumber(owners: list[Any], field: str, key: str) -> None:
        for owner in owners:
            if isinstance(names := owner.get(field), list):
                owner[field] = [number[key][name] for name in names]
            elif field in owner:
                owner[field] = number[key][names]

    drawn = [primitive for mesh in gltf["meshes"] for primitive in mesh["primitives"]]
    renumber([gltf], "scene", "scenes")
    renumber(gltf["scenes"], "nodes", "nodes")
    renumber(gltf["nodes"], "children", "nodes")
    renumber(gltf["nodes"], "meshes", "meshes")
    renumber(drawn, "indices", "accessors")
    renumber([primitive["attributes"] for primitive in drawn], "POSITION", "accessors")
    renumber(gltf["accessors"], "bufferView", "bufferViews")
    renumber(gltf["bufferViews"], "buffer", "buffers")
    for image in gltf.get("images", {}).values():
        if packed := image.get("extensions", {}).get("KHR_binary_glTF"):
            image["bufferView"] = number["bufferViews"].get(packed.get("bufferView"))
