"""The store of clouds and terrain: a sharded zarr v3 group with checksums.

The root `zarr.json` is the manifest, and is written last. Beside it, an index holds a checksum of
every shard, because zarr would read a lost one as zeros.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError, warn
from splatflow.core.tokens import token
from splatflow.storage.address import DeniedError, MissingError
from splatflow.storage.location import Location
from splatflow.storage.shards import ArraySpec, Index, checksum, decode_shard, encode_shard
from splatflow.storage.store_names import MANIFEST, STORE_INDEX

FORMAT_VERSION = 1


class ForeignStoreError(SplatflowError):
    """A zarr group that another tool wrote."""


def write_shard(root: Location, spec: ArraySpec, index: Index, values: Array) -> int:
    """Write one shard and return its checksum. Only one task may own a shard."""
    if values.shape != spec.shape_at(index):
        raise SplatflowError(
            f"A block of {spec.name} has the shape {values.shape}, "
            f"where its array promises {spec.shape_at(index)}."
        )
    data = encode_shard(spec, values)
    (root / spec.key(index)).write(data)
    return checksum(data)


def finish_store(
    root: Location,
    kind: str,
    specs: Sequence[ArraySpec],
    checksums: Mapping[str, Sequence[int]],
    *,
    attrs: Mapping[Any, Any],
    details: Mapping[str, Any],
) -> None:
    """Write the metadata, once every shard is there.

    `checksums` lists each array's shards in C order. `attrs` are the user's and xarray shows them;
    `details` are ours, and stay in the index where no copy of the data takes them along.
    """
    arrays = {spec.name: spec.metadata() for spec in specs}
    for name, metadata in arrays.items():
        metadata["attributes"] = storable_attrs(metadata["attributes"])
        (root / name / MANIFEST).write(_json(metadata))
    index = {
        "checksums": {name: list(sums) for name, sums in checksums.items()},
        "details": details,
    }
    index_text = _json(_group(index), indent=None)
    (root / STORE_INDEX).write(index_text)
    ours = {"format": FORMAT_VERSION, "kind": kind, "checksum": _seal(index_text, arrays)}
    manifest = _group({**storable_attrs(attrs), "splatflow": ours})
    manifest["consolidated_metadata"] = {
        "kind": "inline",
        "must_understand": False,
        "metadata": arrays,
    }
    (root / MANIFEST).write(_json(manifest))


def storable_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the attributes that JSON can hold, and warn of the rest."""
    kept = {}
    for name, value in attrs.items():
        # xarray would turn the value that `_FillValue` names into NaN.
        if name not in ("splatflow", "_FillValue"):
            try:
                text = json.dumps(value, default=lambda item: item.tolist())
                # JSON has no NaN or infinity. zarr spells them as text too, in fill values.
                kept[str(name)] = json.loads(text, parse_constant=str)
            except (AttributeError, TypeError, ValueError):
                warn(f"The attribute {name!r} cannot be written as JSON and was left out.")
    return kept


@dataclass(frozen=True)
class Shard:
    """One shard to read. It is small, so a task can carry it."""

    root: Location
    spec: ArraySpec
    index: Index
    checksum: int

    def __call__(self) -> Array:
        key = self.spec.key(self.index)
        advice = "Copy the store again, or write it anew from its source."
        try:
            data = (self.root / key).read()
        except MissingError:
            raise SplatflowError(f"{self.root} has lost its shard {key}. {advice}") from None
        try:
            if checksum(data) != self.checksum:
                raise ValueError("its checksum is wrong")
            return decode_shard(self.spec, data, self.spec.shape_at(self.index))
        except (ValueError, RuntimeError) as error:
            raise SplatflowError(
                f"{self.root} has a damaged shard, {key}: {error}. {advice}"
            ) from None


@dataclass(frozen=True)
class Store:
    root: Location
    kind: str
    version: int
    specs: dict[str, ArraySpec]
    attrs: dict[str, Any]
    details: dict[str, Any]
    checksums: dict[str, list[int]]
    token: str
    """Changes when the content does."""

    def shard(self, name: str, index: Index) -> Shard:
        spec = self.specs[name]
        flat = int(np.ravel_multi_index(index, spec.grid)) if index else 0
        return Shard(self.root, spec, index, self.checksums[name][flat])

    def nth_shard(self, name: str, number: int) -> Shard:
        """Return an array's shard by its number in C order."""
        spec = self.specs[name]
        return self.shard(name, tuple(map(int, np.unravel_index(number, spec.grid))))

    def check_complete(self) -> None:
        """Refuse a store with a lost shard, by listing it. Damage shows when a shard is read."""
        for name, spec in self.specs.items() if not self.root.is_http else ():
            try:
                present = {f"{name}/{entry}" for entry in (self.root / name).names()}
            except DeniedError:
                return
            for index in np.ndindex(spec.grid):
                if spec.key(index) not in present:
                    self.shard(name, index)()


def open_store(root: Location, kind: str | None = None) -> Store:
    """Read a store's metadata, and refuse it if it is unfinished, newer or not of this `kind`."""
    try:
        manifest_text = (root / MANIFEST).read()
    except SplatflowError:
        if not root.existing().is_folder:
            raise SplatflowError(f"{root} is a file, but a store is a folder.") from None
        if (root / ".zgroup").exists():
            raise ForeignStoreError(
                f"{root} is a zarr group that splatflow did not write."
            ) from None
        if (root / MANIFEST).exists():
            raise
        raise SplatflowError(
            f"{root} is an unfinished store: it has no {MANIFEST}, which is written last. "
            "Write or copy it again."
        ) from None
    if root.is_http:
        manifest = root / MANIFEST
        root = manifest.beside(manifest.existing(), STORE_INDEX).parent.parent
    try:
        store = _parse(root, manifest_text)
    except SplatflowError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SplatflowError(
            f"{root} is damaged: its manifest cannot be read ({error}). Write or copy it again."
        ) from None
    if kind is not None and store.kind != kind:
        raise SplatflowError(f"{root} is a {store.kind} store, where a {kind} is needed.")
    store.check_complete()
    return store


def _parse(root: Location, manifest_text: bytes) -> Store:
    manifest = json.loads(manifest_text)
    attrs = dict(manifest.get("attributes") or {})
    ours = attrs.pop("splatflow", None)
    if ours is None:
        raise ForeignStoreError(f"{root} is a zarr group that splatflow did not write.")
    if ours["format"] > FORMAT_VERSION:
        raise SplatflowError(
            f"{root} has store format {ours['format']}, which is newer than this splatflow reads "
            f"({FORMAT_VERSION}). Upgrade splatflow."
        )
    try:
        index_text = (root / STORE_INDEX).read()
    except MissingError:
        raise SplatflowError(
            f"{root} has lost its index, {STORE_INDEX}, so its shards cannot be verified. If "
            "xarray saved it, open it with xarray.open_zarr; otherwise copy it again."
        ) from None
    index = json.loads(index_text)["attributes"]
    arrays = manifest["consolidated_metadata"]["metadata"]
    if _seal(index_text, {name: arrays[name] for name in index["checksums"]}) != ours["checksum"]:
        raise ValueError("its checksum is wrong")
    specs = {name: ArraySpec.from_metadata(name, arrays[name]) for name in index["checksums"]}
    for name, spec in specs.items():
        sides = (*spec.shape, *spec.shard, *spec.chunk)
        sound = (
            all(type(side) is int and side > 0 for side in sides)
            and all(isinstance(dim, str) for dim in spec.dims)
            and len(spec.dims) == len(spec.shape) == len(spec.shard) == len(spec.chunk)
            and np.dtype(spec.dtype).kind in "biuf"
            and math.prod(spec.grid) == len(index["checksums"][name])
        )
        if not sound:
            raise ValueError(f"the shape or type of {name} does not match its shards")
    for name in arrays.keys() - specs.keys():
        if arrays[name].get("node_type") == "array":
            warn(f"{root}: ignored the array {name!r}, which another tool added.")
    return Store(
        root,
        ours["kind"],
        ours["format"],
        specs,
        attrs,
        index["details"],
        index["checksums"],
        token(root.url, manifest_text, index_text),
    )


def _seal(index_text: bytes, arrays: Mapping[str, Any]) -> int:
    """Return a checksum of the index and the arrays' shapes. Attributes stay free to edit."""
    shapes = [[name, arrays[name]["shape"], arrays[name]["data_type"]] for name in sorted(arrays)]
    return checksum(index_text + _json(shapes, indent=None))


def _group(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _json(document: Any, indent: int | None = 1) -> bytes:
    return json.dumps(document, indent=indent).encode()
