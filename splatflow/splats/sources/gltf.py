"""Open the splats of a `.glb` or `.gltf`. Attributes are read where they lie, a block at a time."""

import io
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches
from splatflow.core.tokens import token
from splatflow.engine.job import Job, gathered
from splatflow.formats.damage import MALFORMED, DamagedError, entry, explained, inflated, natural
from splatflow.formats.gltf import splats
from splatflow.formats.gltf.buffers import COMPONENT_TYPES
from splatflow.formats.gltf.geometry import Gltf
from splatflow.formats.sniff import GZIP_MAGIC
from splatflow.formats.splat_values import Array, Block
from splatflow.lod.sources.files import Access, File
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.edits.motion import read_through
from splatflow.splats.frames import NEEDS_AN_ORIGIN, frame_in, upright
from splatflow.splats.limits import box_around, with_limits
from splatflow.splats.merge import merged_as
from splatflow.splats.sources.far import centred
from splatflow.splats.sources.found import Found
from splatflow.splats.sources.spz import unpacked_spz
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import requests_to_read

MOST_JSON_BYTES = 64 * MB
ALLOWANCE = Allowance(1000 * MB, 1000 * MB)
MOST_PRIMITIVES = 100_000

_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class _Bytes:
    """A stretch of a file, or of data that came inside the JSON."""

    home: Location | bytes
    start: int
    size: int
    is_gzipped: bool = False

    def part(self, offset: Any, length: Any, what: str) -> "_Bytes":
        offset, length = natural(offset, "an offset"), natural(length, "a length")
        if offset + length > self.size:
            raise DamagedError(
                f"is cut short or has an offset out of range: {what} needs bytes {offset:,} to "
                f"{offset + length:,} of {self.size:,}"
            )
        if isinstance(self.home, bytes):
            return _Bytes(self.home[offset : offset + length], 0, length)
        return replace(self, start=self.start + offset, size=length)

    def read(self) -> bytes:
        if isinstance(self.home, bytes):
            return self.home
        if self.is_gzipped:
            return _inflated(self.home)[self.start : self.start + self.size]
        return self.home.read(self.start, self.start + self.size)

    def open(self, **options: int) -> IO[bytes]:
        if isinstance(self.home, bytes) or self.is_gzipped:
            return io.BytesIO(self.read())
        return as_file(self.home, self.size, self.start, **options)


class _Table(NamedTuple):
    data: _Bytes
    dtype: np.dtype[Any]
    width: int
    stride: int
    is_normalized: bool

    def rows(self, rows: range) -> "_Table":
        size = (len(rows) - 1) * self.stride + self.width * self.dtype.itemsize
        return self._replace(data=self.data.part(rows.start * self.stride, size, "an accessor"))

    def read(self) -> Array:
        shape = (self.data.size - 1) // self.stride + 1, self.width
        strides = self.stride, self.dtype.itemsize
        values: Array = np.ndarray(shape, self.dtype, self.data.read(), strides=strides)
        if self.is_normalized and self.dtype.kind != "f":
            return np.maximum(values / np.float32(np.iinfo(self.dtype).max), -1, dtype=np.float32)
        return values.astype(np.float32)


class Piece(NamedTuple):
    """A primitive's splats, and the 4x4 matrix that places them."""

    cloud: Cloud | Job[Cloud]
    matrix: Array


class Model:
    """One file's JSON, and the way to its buffers."""

    def __init__(self, found: Found, access: Access) -> None:
        self._found, whole = found, _Bytes(found.location, 0, found.stat.size)
        self._place = File(access, found.location.url, Ledger(ALLOWANCE))
        self._buffers: dict[int, _Bytes] = {}
        start = found.start
        if start.startswith(GZIP_MAGIC):
            start = _inflated(found.location)
            whole = replace(whole, size=len(start), is_gzipped=True)
        text, self._body = _chunks(whole, start) if start.startswith(b"glTF") else (whole, None)
        if text.size > MOST_JSON_BYTES:
            raise DamagedError(f"has JSON past the limit of {MOST_JSON_BYTES:,} bytes: save a .glb")
        held = start[text.start : text.start + text.size]
        self.gltf = Gltf(held if len(held) == text.size else text.read(), self._place)

    def pieces(self) -> list[Piece]:
        """Return the splats that its scene draws, in glTF's axes."""
        pieces: list[Piece] = []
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
                pieces += [Piece(cloud, matrix) for matrix in placed if cloud]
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
        settings = primitive.get("extensions", {}).get(splats.EXTENSION, {})
        if str(settings.get("colorSpace")).startswith("lin"):
            found.note("its colours are linear, and were read as if they were sRGB")
        position = primitive["attributes"].get("POSITION")
        if (view := splats.spz_view(primitive)) is not None:
            data = self._view(view)
            # Other writers' bounds may be in other axes than their SPZ's.
            is_ours = json.get("asset", {}).get("generator") == "splatflow"
            box = self._box(position) if is_ours else None
            packed = unpacked_spz(found, data.open, data.size, name, self._inputs([data]))[1]
            return gathered([packed], lambda clouds: _within(clouds[0], box))
        if not (accessors := splats.splat_accessors(primitive)):
            return None
        tables = {name: self._table(name, index) for name, index in accessors.items()}
        counts = {entry(json, "accessors", index)["count"] for index in accessors.values()}
        if len(counts) > 1:
            raise DamagedError("has attributes of different lengths")
        if not (count := natural(counts.pop(), "a count")):
            return None
        coeffs, inputs = (
            splats.coeffs_among(tables),
            self._inputs([t.data for t in tables.values()]),
        )
        # Some drafts of the extension held logarithms.
        has_logs = bool(
            (tables["SCALE"].rows(range(min(count, _SAMPLE_ROWS))).read() < 0).mean() > 0.5
        )
        parts = [
            (len(rows), partial(_read, {n: at.rows(rows) for n, at in tables.items()}, has_logs))
            for rows in batches(count, rows_per_block(splat_bytes(coeffs)))
        ]
        name = token(name, [at.pin and at.pin.stat.version for at in inputs])
        requests = len(tables) * requests_to_read(found.location)
        cloud = Cloud.of(name, parts, coeffs, inputs=inputs, requests=requests)
        return _within(cloud, None if tables["POSITION"].is_normalized else self._box(position))

    def _box(self, index: Any) -> Array | None:
        accessor = entry(self.gltf.json, "accessors", index)
        if "min" not in accessor or "max" not in accessor:
            return None
        return box_around(np.array([accessor["min"], accessor["max"]], float).reshape(2, 3))

    def _inputs(self, stretches: list[_Bytes]) -> list[Location]:
        files = (at.home for at in stretches if isinstance(at.home, Location))
        return list(dict.fromkeys([self._found.location, *files]))

    def _table(self, name: str, index: Any) -> _Table:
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
        return _Table(data.part(offset, size, name), dtype, width, stride, normalized)

    def _view(self, index: Any) -> _Bytes:
        view = entry(self.gltf.json, "bufferViews", index)
        if any("meshopt" in name for name in view.get("extensions", ())):
            raise DamagedError("is compressed with meshopt: save it plain, or with SPZ")
        uri = entry(self.gltf.json, "buffers", number := view["buffer"]).get("uri")
        if number not in self._buffers:
            if uri is None and self._body:
                self._buffers[number] = self._body
            elif str(uri).startswith("data:"):
                data = self._place.follow(uri)[0]
                self._buffers[number] = _Bytes(data, 0, len(data))
            else:
                file, stat = self._place.locate(uri or "")
                self._buffers[number] = _Bytes(file.pinned(stat), 0, stat.size)
        return self._buffers[number].part(view.get("byteOffset", 0), view["byteLength"], "a view")


def open_gltf(found: Found) -> Cloud | Job[Cloud]:
    with naming(found.location):
        model = Model(found, Access(found.location))
        return assembled(found, model.pieces(), *frame_in(model.gltf.json))


def assembled(
    found: Found, pieces: list[Piece], frame: Cloud, up: str | None
) -> Cloud | Job[Cloud]:
    """Join pieces that are in glTF's axes, in the axes and with the attributes of `frame`."""
    if not pieces:
        raise found.empty()
    matrices = upright(frame, up).T @ np.array([piece.matrix[:3] for piece in pieces])
    sizes = np.linalg.svd(matrices[:, :, :3])[1] if np.abs(matrices).max() < 1e30 else np.zeros(1)
    if not sizes.min() > 1e-30:
        raise DamagedError("has a transform that flattens its splats, or that is not finite")
    middle = np.median(matrices[:, :, 3], axis=0)
    shift = np.where(np.abs(middle) > NEEDS_AN_ORIGIN, middle.round(), 0)
    matrices[:, :, 3] -= shift
    origin = tuple((shift + (frame.origin or 0)).tolist()) if shift.any() else frame.origin

    def joined(clouds: list[Cloud]) -> Cloud:
        moved = [*map(read_through, clouds, matrices)]
        cloud = merged_as(moved, [str(found.location)] * len(moved))
        cloud = replace(cloud, origin=origin, attrs={**cloud.attrs, **frame.attrs})
        limits = cloud.columns["position"].limits
        return centred(found, cloud, limits().reshape(-1, 3)) if limits else cloud

    return gathered([piece.cloud for piece in pieces], joined)


@contextmanager
def naming(file: Location) -> Iterator[None]:
    """Put a file's name before what is wrong with it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MALFORMED as error:
        if isinstance(ours := explained(error), DamagedError):
            raise SplatflowError(f"{file} {ours}.") from None
        raise


def _chunks(whole: _Bytes, start: bytes) -> tuple[_Bytes, _Bytes | None]:
    version, length, text_bytes = struct.unpack_from("<III", start, 4)
    if version != 2:
        raise DamagedError(f"is GLB version {version}, and splats need version 2")
    if whole.size >= 2**32:
        raise DamagedError("is over 4 GiB, which a GLB cannot describe: export it as PLY")
    if length > whole.size:
        raise DamagedError(f"is cut short: it holds {whole.size:,} of its {length:,} bytes")
    text, end = whole.part(20, text_bytes, "its JSON"), 28 + text_bytes
    return text, whole.part(end, length - end, "its buffer") if length >= end else None


def _inflated(file: Location) -> bytes:
    with naming(file):
        return inflated(file.read(), lambda _: None)


def _within(cloud: Cloud, box: Array | None) -> Cloud:
    return with_limits(cloud, None if box is None else np.tile(box, (len(cloud.rows), 1, 1)))


def _read(tables: Mapping[str, _Table], has_log_scales: bool) -> Block:
    return splats.decode_tables({name: at.read() for name, at in tables.items()}, has_log_scales)
