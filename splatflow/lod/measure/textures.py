"""Count the images that tiles draw with, reading only their headers."""

import json
from array import array
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import printable
from splatflow.formats.damage import MALFORMED, DamagedError, entry, explained
from splatflow.formats.gltf.geometry import Gltf
from splatflow.formats.gltf.resources import ImageUse, image_of, textures_used
from splatflow.formats.image_headers import ImageHeader, OtherImageError, Read, image_header
from splatflow.lod.sources.files import File, name_of

TEXTURE_COUNTS = (
    "texture_count", "texture_byte_count", "texture_pixel_count", "texture_gpu_bytes",
    "texture_file_count", "texture_file_bytes",
)  # fmt: skip
Figures = tuple[int, ...]
"""One image's share of each of `TEXTURE_COUNTS`."""

_MOST_CAUSES_PER_TILE = 3


class _AbsentError(DamagedError):
    """The file that holds an image cannot be had."""


Probed = dict[tuple[str, str], tuple[str, int, ImageHeader | DamagedError]]
"""The name, size and header of each image file that a batch of tiles has met."""


class TileTextures:
    """The images of one tile, each once."""

    def __init__(self, probed: Probed) -> None:
        self._probed = probed
        self._own: dict[tuple[int, int | str], Figures] = {}
        self._shared: dict[str, Figures] = {}
        self._models = 0
        self.largest = (0, 0)
        self.missing: dict[str, None] = {}
        self.damaged: dict[str, None] = {}
        self.unknown: dict[str, None] = {}

    def add(self, gltf: Gltf, label: str, tile_file: File) -> None:
        self._models += 1
        try:
            textures = textures_used(gltf)
        except MALFORMED as error:
            textures = []
            self.damaged[f"{label} {explained(error)}"] = None
        for texture in textures:
            try:
                use = image_of(gltf, texture)
            except MALFORMED as error:
                self.damaged[f"{label} has a texture that {explained(error)}"] = None
                continue
            if use:
                self._add_image(gltf, use, label, tile_file)

    @property
    def totals(self) -> list[int]:
        images = [*self._own.values(), *self._shared.values()]
        return [sum(image[at] for image in images) for at in range(len(TEXTURE_COUNTS))]

    @property
    def shared(self) -> str:
        """The images that other tiles may use too, as text, which any file format can store."""
        return json.dumps(self._shared) if self._shared else ""

    def _add_image(self, gltf: Gltf, use: ImageUse, label: str, tile_file: File) -> None:
        file = gltf.around
        assert isinstance(file, File)
        before = file.ledger.files_read, file.ledger.bytes_read
        is_file = use.uri is not None and not use.uri.startswith("data:")
        if is_file:
            subject = f"{label} needs {name_of('', str(use.uri))}, which"
            key, size, header = self._probe(file, str(use.uri))
            fetched = (1, size)
        else:
            subject = f"{label} has an image ({use.number!s:.40}) that"
            size, header = _embedded(gltf, file, use)
            # The model of an i3dm is a file that other tiles may name.
            key = "" if file is tile_file else f"{file.access.key_of(file.address)}#{use.number}"
            fetched = (file.ledger.files_read - before[0], file.ledger.bytes_read - before[1])
        pixels = gpu = 0
        if isinstance(header, _AbsentError):
            self.missing[f"{subject} {header}"] = None
            return
        if isinstance(header, DamagedError):
            causes = self.unknown if isinstance(header, OtherImageError) else self.damaged
            causes[f"{subject} {header}"] = None
        else:
            pixels, gpu = header.width * header.height, header.gpu_bytes(use.mipmapped)
            if pixels > self.largest[0] * self.largest[1]:
                self.largest = header.width, header.height
        if key:
            self._shared.setdefault(key, (1, size, pixels, gpu, *fetched))
        else:
            self._own.setdefault((self._models, use.number), (1, size, pixels, gpu, *fetched))

    def _probe(self, file: File, uri: str) -> tuple[str, int, ImageHeader | DamagedError]:
        key = file.address.rpartition("/")[0] or file.address, uri
        if key not in self._probed:
            try:
                address, size, stored, read = file.peek(uri)
                self._probed[key] = file.access.key_of(address), stored, _header(read, size)
            except DamagedError as error:
                self._probed[key] = "", 0, _AbsentError(str(error))
        return self._probed[key]


class TextureSums:
    """Adds up the textures of any set of tiles, with each shared image once."""

    def __init__(self, tiles: Mapping[str, Array]) -> None:
        self._textured = np.flatnonzero(tiles.get("texture_count", ()))
        columns = [tiles[name][self._textured] for name in TEXTURE_COUNTS if name in tiles]
        self._own = np.array(columns, np.int64).reshape(len(TEXTURE_COUNTS), -1).T
        numbers: dict[str, int] = {}
        uses = array("q")
        for place, row in enumerate(self._textured.tolist()):
            for key, figures in shared_textures(tiles["shared_textures"][row]).items():
                uses.extend((place, numbers.setdefault(key, len(numbers)), *figures))
        table = np.array(uses, np.int64).reshape(-1, 2 + len(TEXTURE_COUNTS))
        self._users, self._images = self._textured[table[:, 0]], table[:, 1].copy()
        self._shared = np.zeros((len(numbers), len(TEXTURE_COUNTS)), np.int64)
        np.maximum.at(self._shared, self._images, table[:, 2:])
        np.subtract.at(self._own, table[:, 0], table[:, 2:])

    def by_group(self, groups: Array, count: int) -> dict[str, Array]:
        """Return each figure for `count` groups, given each tile's group or -1."""
        images = max(len(self._shared), 1)
        pairs = np.sort(groups[self._users] * images + self._images)
        users, used = np.divmod(pairs[np.diff(pairs, prepend=pairs[:1] - 1) > 0], images)
        owners = np.concatenate([groups[self._textured], users]) + 1
        figures = np.concatenate([self._own, self._shared[used]])
        return {
            name.removeprefix("texture_"): np.bincount(owners, column, count + 1)[1:]
            for name, column in zip(TEXTURE_COUNTS, figures.T, strict=True)
        }

    def total(self, chosen: Array) -> dict[str, int]:
        return {name: int(sums[0]) for name, sums in self.by_group(chosen - 1, 1).items()}


def causes_in_words(causes: Iterable[str]) -> str:
    listed = list(causes)
    more = len(listed) - _MOST_CAUSES_PER_TILE
    return printable("; ".join(listed[:_MOST_CAUSES_PER_TILE]) + f"; {more} more" * (more > 0))


def shared_textures(text: str) -> dict[str, Figures]:
    return json.loads(text) if text else {}


def _embedded(gltf: Gltf, file: File, use: ImageUse) -> tuple[int, ImageHeader | DamagedError]:
    kind = DamagedError
    try:
        if use.uri is None:
            view = entry(gltf.json, "bufferViews", use.view)
            if entry(gltf.json, "buffers", view["buffer"]).get("uri", "data:")[:5] != "data:":
                kind = _AbsentError
        data = gltf.buffers.view(use.view) if use.uri is None else file.open(use.uri)[0]
    except MALFORMED as error:
        if not isinstance(ours := explained(error), DamagedError):
            raise
        return 0, kind(str(ours))
    return len(data), _header(partial(_slice, memoryview(data)), len(data))


def _slice(data: memoryview, offset: int, length: int) -> bytes:
    return bytes(data[offset : offset + length])


def _header(read: Read, size: int) -> ImageHeader | DamagedError:
    try:
        return image_header(read, size)
    except DamagedError as error:
        # Its traceback would keep the tile's bytes alive.
        return type(error)(str(error))
