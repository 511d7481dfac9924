"""Open the splats of a `.glb` or `.gltf`, by ranged reads of their attributes."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches
from splatflow.core.tokens import token
from splatflow.engine.job import Job, gathered
from splatflow.formats.colour_space import from_linear
from splatflow.formats.damage import DamagedError, entry, natural
from splatflow.formats.gltf import splats
from splatflow.formats.gltf.buffers import COMPONENT_TYPES
from splatflow.formats.gltf.extras import Restored, restored
from splatflow.formats.gltf.geometry import Gltf
from splatflow.formats.sniff import GZIP_MAGIC
from splatflow.formats.splat_values import Array, Block
from splatflow.lod.sources.files import Access, File
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.edits.motion import read_edited, read_through
from splatflow.splats.frames import NEEDS_AN_ORIGIN
from splatflow.splats.limits import box_around, with_limits
from splatflow.splats.merge import merged
from splatflow.splats.sources.far import centred, shifted_origin
from splatflow.splats.sources.gltf_tables import Accessor, ByteRange, naming, unzipped
from splatflow.splats.sources.probed import ProbedFile
from splatflow.splats.sources.spz import unpacked_spz
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

MOST_JSON_BYTES = 64 * MB
ALLOWANCE = Allowance(1000 * MB, 1000 * MB)
MOST_PRIMITIVES = 100_000

# Positions are relative to their node, so they are this exact wherever that lies.
_STEP_NEAR_A_NODE = 1e-6


class PlacedSplats(NamedTuple):
    """A primitive's splats, and the 4x4 matrix that places them."""

    cloud: Cloud | Job[Cloud]
    matrix: Array


class GltfFile:
    """One glTF's JSON and buffers."""

    def __init__(self, found: ProbedFile, access: Access) -> None:
        self._found, whole = found, ByteRange(found.location, 0, found.stat.size)
        self._place = File(access, found.location.url, Ledger(ALLOWANCE))
        self._root = access.root
        self._buffers: dict[int, ByteRange] = {}
        start = found.start
        if start.startswith(GZIP_MAGIC):
            start = unzipped(found.location)
            whole = replace(whole, size=len(start), is_gzipped=True)
        text, self._body = _chunks(whole, start) if start.startswith(b"glTF") else (whole, None)
        if text.size > MOST_JSON_BYTES:
            raise DamagedError(f"has JSON past the limit of {MOST_JSON_BYTES:,} bytes: save a .glb")
        held = start[text.start : text.start + text.size]
        self.gltf = Gltf(held if len(held) == text.size else text.read(), self._place)

    def pieces(self) -> list[PlacedSplats]:
        """Return the splats that its scene draws, in glTF's axes."""
        pieces: list[PlacedSplats] = []
        meshes = 0
        for index, matrices in self.gltf.meshes().items():
            for number, primitive in enumerate(
                entry(self.gltf.json, "meshes", index)["primitives"]
            ):
                cloud = self._cloud(primitive, token(self._found.token, index, number))
                meshes += cloud is None
                placed = () if cloud is None else np.concatenate(matrices)
                if len(pieces) + len(placed) > MOST_PRIMITIVES:
                    raise DamagedError(f"draws over the limit of {MOST_PRIMITIVES:,} primitives")
                pieces += [PlacedSplats(cloud, matrix) for matrix in placed if cloud]
        if meshes and not pieces:
            raise SplatflowError(
                f"{self._found.location} holds meshes or points, and no Gaussian splats. "
                "`splatflow lod-stats` measures those."
            )
        if meshes:
            self._found.note("left out what is not splats")
        return pieces

    def _cloud(self, primitive: Mapping[str, Any], name: str) -> Cloud | Job[Cloud] | None:
        found, json = self._found, self.gltf.json
        if kernel := splats.unknown_kernel(primitive, json.get("extensionsRequired", ())):
            found.note(f"read splats of the kernel {kernel} as ellipses, as the file allows")
        position, is_linear = primitive["attributes"].get("POSITION"), splats.is_linear(primitive)

        def finished(cloud: Cloud, box: Array | None) -> Cloud:
            cloud = read_edited(cloud, from_linear, "sRGB") if is_linear else cloud
            return with_limits(
                cloud, None if box is None else np.tile(box, (len(cloud.rows), 1, 1))
            )

        if (view := splats.spz_view(primitive)) is not None:
            if "indices" in primitive:
                raise DamagedError("has indices into splats that are compressed: save it plain")
            data = self._view(view)
            # Other writers' bounds may be in other axes than their SPZ's.
            is_ours = json.get("asset", {}).get("generator") == "splatflow"
            box = self._box(position) if is_ours else None
            packed = unpacked_spz(found, data.open, data.size, name, self._inputs([data]))[1]
            return gathered([packed], lambda clouds: finished(clouds[0], box))
        if not (accessors := splats.splat_accessors(primitive)):
            return None
        tables = {name: self._table(name, index) for name, index in accessors.items()}
        if len({table.count for table in tables.values()}) > 1:
            raise DamagedError("has attributes of different lengths")
        indices = self._table("indices", primitive["indices"]) if "indices" in primitive else None
        if indices and indices.dtype.kind != "u":
            raise DamagedError("has indices that are not unsigned integers")
        if not (tables["POSITION"].count and (count := (indices or tables["POSITION"]).count)):
            return None
        coeffs = splats.coeffs_among(tables)
        inputs = self._inputs([table.data for table in (*tables.values(), indices) if table])
        opacities = tables["OPACITY"].sample() if "OPACITY" in tables else np.ones(1)
        drafts = splats.DraftUnits.of(tables["SCALE"].sample(), opacities)
        parts = [
            (len(rows), partial(_read, found.location, tables, indices, rows, drafts))
            for rows in batches(count, rows_per_block(splat_bytes(coeffs)))
        ]
        name = token(name, [at.pin and at.pin.stat.version for at in inputs])
        requests = len(tables) * requests_to_read(found.location)
        cloud = Cloud.of(name, parts, coeffs, inputs=inputs, requests=requests)
        return finished(cloud, None if tables["POSITION"].is_normalized else self._box(position))

    def _box(self, index: Any) -> Array | None:
        accessor = entry(self.gltf.json, "accessors", index)
        if "min" not in accessor or "max" not in accessor:
            return None
        return box_around(np.array([accessor["min"], accessor["max"]], float).reshape(2, 3))

    def _inputs(self, stretches: list[ByteRange]) -> list[Location]:
        files = (at.home for at in stretches if isinstance(at.home, Location))
        return list(dict.fromkeys([self._root, self._found.location, *files]))

    def _table(self, name: str, index: Any) -> Accessor:
        accessor = entry(self.gltf.json, "accessors", index)
        if "sparse" in accessor or "bufferView" not in accessor:
            raise DamagedError(f"has a sparse or compressed {name}: save it plain, or with SPZ")
        width, dtype = splats.width_of(name, accessor), COMPONENT_TYPES[accessor["componentType"]]
        view = entry(self.gltf.json, "bufferViews", accessor["bufferView"])
        stride = natural(view.get("byteStride") or width * dtype.itemsize, "a stride")
        if not width * dtype.itemsize <= stride <= 1024:
            raise DamagedError(f"has a stride of {stride:,} for {name}")
        data, offset = self._view(accessor["bufferView"]), accessor.get("byteOffset", 0)
        size = max(0, (natural(accessor["count"], "a count") - 1) * stride + width * dtype.itemsize)
        normalized = bool(accessor.get("normalized") or name == "COLOR_0")
        return Accessor(data.part(offset, size, name), dtype, width, stride, normalized)

    def _view(self, index: Any) -> ByteRange:
        view = entry(self.gltf.json, "bufferViews", index)
        if any("meshopt" in name for name in view.get("extensions", ())):
            raise DamagedError("is compressed with meshopt: save it plain, or with SPZ")
        uri = entry(self.gltf.json, "buffers", number := view["buffer"]).get("uri")
        if number not in self._buffers:
            if uri is None and self._body:
                self._buffers[number] = self._body
            elif str(uri).startswith("data:"):
                data = self._place.follow(uri)[0]
                self._buffers[number] = ByteRange(data, 0, len(data))
            else:
                file, stat = self._place.locate(uri or "")
                self._buffers[number] = ByteRange(file.pinned(stat), 0, stat.size)
        return self._buffers[number].part(view.get("byteOffset", 0), view["byteLength"], "a view")


def open_gltf(found: ProbedFile) -> Cloud | Job[Cloud]:
    with naming(found.location):
        model = GltfFile(found, Access(found.location))
        return assembled(found, model.pieces(), restored(model.gltf.json, "-y"))


def assembled(found: ProbedFile, pieces: list[PlacedSplats], frame: Restored) -> Cloud | Job[Cloud]:
    """Join pieces that are in glTF's axes, in the cloud's own frame."""
    if not pieces:
        raise found.empty()
    matrices = frame.from_gltf @ np.array([piece.matrix[:3] for piece in pieces])
    sizes = np.linalg.svd(matrices[:, :, :3])[1] if np.abs(matrices).max() < 1e30 else np.zeros(1)
    if not sizes.min() > 1e-30:
        raise DamagedError("has a transform that flattens its splats, or that is not finite")
    middle = np.median(matrices[:, :, 3], axis=0)
    shift = np.where(np.abs(middle) > NEEDS_AN_ORIGIN, middle.round(), 0)
    matrices[:, :, 3] -= shift

    def joined(clouds: list[Cloud]) -> Cloud:
        moved = [*map(read_through, clouds, matrices)]
        cloud = merged(moved, [str(found.location)] * len(moved))
        cloud = replace(cloud, origin=frame.origin, attrs={**cloud.attrs, **frame.attrs})
        if shift.any():
            cloud = shifted_origin(cloud, tuple(shift.tolist()), _STEP_NEAR_A_NODE)
        limits = cloud.columns["position"].limits
        return centred(found, cloud, limits().reshape(-1, 3)) if limits else cloud

    return gathered([piece.cloud for piece in pieces], joined)


def _chunks(whole: ByteRange, start: bytes) -> tuple[ByteRange, ByteRange | None]:
    version, length, text_bytes = struct.unpack_from("<III", start, 4)
    if version != 2:
        raise DamagedError(f"is GLB version {version}, and splats need version 2")
    if whole.size >= 2**32:
        raise DamagedError("is over 4 GiB, which a GLB cannot describe: export it as PLY")
    if length > whole.size:
        raise DamagedError(f"is cut short: it holds {whole.size:,} of its {length:,} bytes")
    text, end = whole.part(20, text_bytes, "its JSON"), 28 + text_bytes
    return text, whole.part(end, length - end, "its buffer") if length >= end else None


def _read(
    file: Location,
    tables: Mapping[str, Accessor],
    indices: Accessor | None,
    rows: range,
    drafts: splats.DraftUnits,
) -> Block:
    with naming(file):
        if indices is None:
            values = {name: table.rows(rows).read() for name, table in tables.items()}
        else:
            wanted = indices.rows(rows).stored()[:, 0].astype(np.int64)
            values = {name: table.taken(wanted) for name, table in tables.items()}
        return splats.decode_tables(values, drafts)
