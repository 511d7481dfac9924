"""Rows of a grey PNG or a 16-bit RAW file."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from threading import Lock

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import SplatflowError
from splatflow.formats import png_rows
from splatflow.formats.damage import DamagedError, describe_unknown
from splatflow.formats.png16 import SIGNATURE
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.terrain.sources.model import band_shape, check_size

MOST_CURSORS = 64
READ_AHEAD = 2**20
PROBES, PROBED_SAMPLES, LEAST_PROBED = 8, 2**15, 64
SMOOTHER = 2

# A PNG can only be read from its start. So that bands cost no more than one pass, each process
# remembers where its last ones ended, and decodes one at a time.
_cursors: OrderedDict[tuple["ImageFile", int], png_rows.Cursor] = OrderedDict()
_decoding = Lock()


@dataclass(frozen=True)
class ImageFile:
    file: Location
    version: str
    shape: tuple[int, int]
    bits: int
    png: bool
    void: int | None = None
    big_endian: bool = False
    """Of a RAW file."""

    def read(self, rows: range) -> Array:
        if not self.png:
            values = np.empty((len(rows), self.shape[1]), ">u2" if self.big_endian else "<u2")
            self.file.read_into(values, rows.start * values[0].nbytes)
            return values
        try:
            with _decoding:
                return self._decoded(rows)
        except DamagedError as error:
            raise SplatflowError(f"{self.file} {error}. Export or copy it again.") from None

    def _decoded(self, rows: range) -> Array:
        assert self.file.pin
        self.file.check_unchanged()
        file = as_file(self.file, self.file.pin.stat.size, buffer=READ_AHEAD)
        row = max((at for image, at in _cursors if image == self and at <= rows.start), default=0)
        cursor = _cursors[self, row] if row else png_rows.Cursor.first(self.shape[1], self.bits)
        skipped = range(row, rows.start, band_shape(self.shape[1])[0])
        for stop in (*skipped[1:], *([rows.start] if skipped else []), rows.stop):
            values, cursor = png_rows.read_rows(file, cursor, stop - row, self.bits)
            _cursors[self, row := stop] = cursor
            if len(_cursors) > MOST_CURSORS:
                _cursors.popitem(last=False)
        return values


def open_image(location: Location, shape: tuple[int, int] | None) -> ImageFile:
    """Open an image, which must have this `shape` if one is known."""
    if (found := location.existing()).is_folder:
        raise SplatflowError(f"{location} is a folder, not a heightmap.")
    file, bits, void = location.pinned(found), 16, None
    if is_png := file.name.lower().endswith(".png"):
        if not (start := file.read(0, 1024)).startswith(SIGNATURE):
            raise SplatflowError(f"{file} {describe_unknown(start, 'is not a PNG')}.")
        try:
            own, bits = png_rows.read_header(start)
            png_rows.check_length(found.size, own, bits)
            void = png_rows.transparent_value(as_file(file, found.size))
        except DamagedError as error:
            raise SplatflowError(f"{file} {error}.") from None
        if shape not in (None, own):
            raise SplatflowError(
                f"{file} has {own[1]:,}x{own[0]:,} samples, which is not the size in its JSON "
                "file. Correct the width and height there."
            )
    else:
        own = shape or (math.isqrt(found.size // 2),) * 2
        if not found.size or 2 * own[0] * own[1] != found.size:
            raise SplatflowError(
                f"{file} has {found.size:,} bytes, which is not "
                + (f"{own[1]:,}x{own[0]:,} samples" if shape else "a square of samples")
                + f' of 16 bits. Copy it again, or give its "width" and "height" in '
                f"{file.name}.json."
            )
    check_size(file, own)
    return ImageFile(file, found.version, own, bits, is_png, void)


def is_big_endian(raw: ImageFile) -> bool:
    """Whether a RAW file is far smoother with its high bytes first, in bands from all over it."""
    rows, columns = raw.shape
    tall = max(PROBED_SAMPLES // columns, 2)
    starts = np.unique(np.linspace(0, max(rows - tall, 0), PROBES).astype(int)).tolist()
    bands = [raw.read(range(rows)[at : at + tall])[:, :PROBED_SAMPLES] for at in starts]
    little = np.array(bands)
    is_smoother = SMOOTHER * _roughness(little.byteswap()) < _roughness(little)
    return rows * columns >= LEAST_PROBED and is_smoother


def _roughness(bands: Array) -> float:
    """Return the squared steps between neighbours, over the variance, so that no scale matters."""
    values = bands.astype(np.float64)
    steps = sum(float(np.square(np.diff(values, axis=axis)).sum()) for axis in (1, 2))
    return steps / (float(values.var()) or 1)
