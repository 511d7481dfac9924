"""One shard of a zarr v3 array, as bytes.

zarr's own pipeline holds the GIL for milliseconds a chunk, copies a shard several times and reads
a lost shard as zeros. A task here owns a whole shard, so it is encoded in one call.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc

from splatflow.core.arrays import Array
from splatflow.core.sizes import ceil_div, cut

Index = tuple[int, ...]

# In the main thread blosc would start threads, which store blocks in the order that they finish.
# zarr makes the same setting.
blosc.use_threads = False

_ABSENT = 2**64 - 1
_LEVELS = {"lz4": 5, "zstd": 1}


@dataclass(frozen=True)
class ArraySpec:
    """An array in a store. Shard and chunk shapes must never depend on the resources."""

    name: str
    dims: tuple[str, ...]
    shape: Index
    dtype: str
    """A numpy name of a boolean, integer or floating type."""
    shard: Index
    chunk: Index
    """Divides `shard` along every dimension."""
    compressor: str = "lz4"
    """"lz4" or "zstd"."""
    attrs: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def grid(self) -> Index:
        """The number of shards along each dimension."""
        return tuple(map(ceil_div, self.shape, self.shard))

    @property
    def lengths(self) -> tuple[Index, ...]:
        """The sides of the shards along each dimension."""
        return tuple(map(cut, self.shape, self.shard))

    def key(self, index: Index) -> str:
        return f"{self.name}/" + ".".join(["c", *map(str, index)])

    def shape_at(self, index: Index) -> Index:
        sizes = zip(index, self.shard, self.shape, strict=True)
        return tuple(min(side, total - at * side) for at, side, total in sizes)

    def metadata(self) -> dict[str, Any]:
        """Return the array's `zarr.json`."""
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        compression = {
            "typesize": np.dtype(self.dtype).itemsize,
            "cname": self.compressor,
            "clevel": _LEVELS[self.compressor],
            "shuffle": "shuffle",
            "blocksize": 0,
        }
        sharding = {
            "chunk_shape": list(self.chunk),
            "codecs": [little_endian, {"name": "blosc", "configuration": compression}],
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype,
            "dimension_names": list(self.dims),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.shard)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": np.zeros((), self.dtype).item(),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": self.attrs,
        }

    @classmethod
    def from_metadata(cls, name: str, metadata: dict[str, Any]) -> "ArraySpec":
        sharding = metadata["codecs"][0]["configuration"]
        return cls(
            name,
            tuple(metadata["dimension_names"]),
            tuple(metadata["shape"]),
            metadata["data_type"],
            tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"]),
            tuple(sharding["chunk_shape"]),
            sharding["codecs"][1]["configuration"]["cname"],
            dict(metadata["attributes"]),
        )


def checksum(data: bytes) -> int:
    return int(google_crc32c.value(data))


def encode_shard(spec: ArraySpec, values: Array) -> bytes:
    """Encode a shard's values, which stop short of its shape at the array's edge."""
    chunks, table, offset = [], [], 0
    for region in _regions(spec):
        part = values[region]
        if not part.size:
            table.append((_ABSENT, _ABSENT))
            continue
        if part.shape != spec.chunk:
            part = np.pad(
                part, [(0, full - has) for full, has in zip(spec.chunk, part.shape, strict=True)]
            )
        part = np.ascontiguousarray(part, spec.dtype)
        chunks.append(
            blosc.compress(part, spec.compressor.encode(), _LEVELS[spec.compressor], blosc.SHUFFLE)
        )
        table.append((offset, len(chunks[-1])))
        offset += len(chunks[-1])
    index = np.array(table, "<u8").tobytes()
    return b"".join([*chunks, index, checksum(index).to_bytes(4, "little")])


def decode_shard(spec: ArraySpec, data: bytes, shape: Index) -> Array:
    """Decode a shard whose checksum has been verified."""
    # The spec has no checksum, so each size is held against the data before it is allocated.
    if 16 * math.prod(map(ceil_div, spec.shard, spec.chunk)) > len(data):
        raise ValueError("it has too few chunks")
    regions, chunk_bytes = _regions(spec), math.prod(spec.chunk) * np.dtype(spec.dtype).itemsize
    table = np.frombuffer(data[-4 - 16 * len(regions) : -4], "<u8").reshape(-1, 2).tolist()
    values = np.empty(shape, spec.dtype)
    for region, (offset, size) in zip(regions, table, strict=True):
        part = values[region]
        if not part.size:
            continue
        compressed = data[offset : offset + size]
        if int.from_bytes(compressed[4:8], "little") != chunk_bytes:
            raise ValueError("a chunk has the wrong size")
        whole = part.shape == spec.chunk and part.flags.c_contiguous
        chunk = part if whole else np.empty(spec.chunk, spec.dtype)
        blosc.decompress(compressed, chunk)
        if not whole:
            part[...] = chunk[tuple(map(slice, part.shape))]
    return values


def _regions(spec: ArraySpec) -> list[tuple[slice, ...]]:
    along = [
        [slice(start, start + step) for start in range(0, side, step)]
        for side, step in zip(spec.shard, spec.chunk, strict=True)
    ]
    return list(itertools.product(*along))
