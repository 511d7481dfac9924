"""Read a VRT. Its sources are opened here, each by one driver, and GDAL composes copies of them."""

import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from splatflow.core.arrays import Array, Doubles, Flags
from splatflow.core.errors import SplatflowError, printable, require
from splatflow.core.sizes import round_up, slices
from splatflow.core.text import with_slashes
from splatflow.formats.damage import DamagedError
from splatflow.lod.sources.files import Access
from splatflow.storage.address import redact
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.terrain.catalog import VRT, input_for
from splatflow.terrain.sources import gdal
from splatflow.terrain.sources.gdal import Content, RasterFiles
from splatflow.terrain.sources.grids import raster_files
from splatflow.terrain.sources.model import BLOCK_SAMPLES, Window
from splatflow.terrain.sources.vrt_text import BAND, Rectangle, Reference, read_vrt

MOST_DEPTH, MOST_SOURCES = 8, 2**17
BLOCK_SIDE = 1024
KERNEL_RADIUS = 4  # Lanczos, GDAL's widest, reaches 3 pixels.
# GDAL holds all the copies under a block at once. This many samples are a dozen layers.
MOST_COPIED = 12 * BLOCK_SAMPLES
_SCHEMES = {"/vsicurl/": "", "/vsicurl_streaming/": "", "/vsis3/": "s3://", "/vsigs/": "gs://"}
_IN_ARCHIVE = re.compile(r"/vsi(?:zip/(.*\.hgt\.zip)/[^/]*|gzip/(.*\.hgt\.gz))", re.IGNORECASE)


class _Raster(NamedTuple):
    """A source whose header has been read."""

    files: RasterFiles
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    no_data: tuple[float | None, ...]
    band_rows: int
    """Read at a time, since GDAL keeps whole strips of the file until it is closed."""
    working_bytes: int

    @classmethod
    def of(cls, files: RasterFiles) -> "_Raster":
        with files.opened() as dataset:
            (down, across), shape, dtypes = dataset.block_shapes[0], dataset.shape, dataset.dtypes
            no_data = dataset.nodatavals
        files.check_mask(shape)
        if any("complex" in dtype for dtype in dtypes):
            raise SplatflowError(f"{files.raster} holds complex numbers, which are no heights.")
        width = min(round_up(BLOCK_SIDE, across) + across, round_up(shape[1], across))
        rows = round_up(max(2 * BLOCK_SAMPLES // width, 1), down)
        stored = min(rows + down, shape[0]) * width * sum(np.dtype(at).itemsize for at in dtypes)
        return cls(files, shape, dtypes, no_data, rows, stored + files.working_bytes)

    def read(self, band: int, rows: range, columns: range) -> tuple[Array, Flags]:
        """Return stored values, and which of them are valid."""
        values = np.empty((len(rows), len(columns)), self.dtypes[band - 1])
        valid = np.empty(values.shape, bool)
        for some in slices(rows, self.band_rows):
            part = slice(some.start - rows.start, some.stop - rows.start)
            with self.files.showing(some, columns) as (dataset, window):
                found = dataset.read(band, window=window, masked=True)
            values[part] = found.data
            valid[part] = ~(np.ma.getmaskarray(found) | self.files.masked(some, columns))
        return values, valid


class _Source(NamedTuple):
    reference: Reference
    raster: _Raster

    @property
    def stride(self) -> float:
        """The most samples of any file along one of the VRT's."""
        old, new, files = self.reference.source, self.reference.target, self.raster.files
        inner = files.stride if isinstance(files, VirtualFiles) else 1
        return inner * max(old.xSize / new.xSize, old.ySize / new.ySize, 1)

    def needs(self, rows: range, columns: range) -> Window:
        """Return the part of the raster under a window of the VRT, with a margin to resample."""
        old, new, spans = self.reference.source, self.reference.target, []
        for axis, span, count in zip((1, 0), (rows, columns), self.raster.shape, strict=True):
            step = old[axis + 2] / new[axis + 2]
            inside = np.clip([span.start - new[axis], span.stop - new[axis]], 0, new[axis + 2])
            first, last = old[axis] + step * inside
            margin = KERNEL_RADIUS * max(step, 1)
            spans.append(
                range(count)[max(int(first - margin), 0) : max(math.ceil(last + margin), 0)]
            )
        return spans[0], spans[1]


@dataclass(frozen=True)
class VirtualFiles(RasterFiles):
    bare: bytes = b""
    """The VRT without its sources."""
    sources: tuple[_Source, ...] = field(default=(), repr=False)

    @cached_property
    def all(self) -> list[Location]:
        rasters = {id(at.raster): at.raster for at in self.sources}.values()
        return [*dict.fromkeys([self.raster, *(file for at in rasters for file in at.files.all)])]

    @cached_property
    def stride(self) -> float:
        return max((source.stride for source in self.sources), default=1)

    @cached_property
    def count(self) -> int:
        """Its sources, and theirs."""
        inner = (source.raster.files for source in self.sources)
        return sum(1 + (at.count if isinstance(at, VirtualFiles) else 0) for at in inner)

    @property
    def block_side(self) -> int:
        return max(round(BLOCK_SIDE / self.stride), 1)

    @cached_property
    def working_bytes(self) -> int:
        rasters = [source.raster for source in self.sources]
        itemsize = max((np.dtype(at).itemsize for each in rasters for at in each.dtypes), default=0)
        # One more of each is on its way into memory, with its mask.
        copied = min(len(rasters) * BLOCK_SAMPLES, MOST_COPIED) + 3 * BLOCK_SAMPLES
        return copied * itemsize + max((each.working_bytes for each in rasters), default=0)

    @cached_property
    def _targets(self) -> Doubles:
        return np.reshape([source.reference.target for source in self.sources], (-1, 4)).T

    def within(self, rows: range, columns: range) -> "VirtualFiles":
        left, top, width, height = self._targets
        touches = (left < columns.stop) & (left + width > columns.start)
        touches &= (top < rows.stop) & (top + height > rows.start)
        sources = []
        for source in (self.sources[at] for at in np.flatnonzero(touches)):
            if all(window := source.needs(rows, columns)):
                raster = source.raster._replace(files=source.raster.files.within(*window))
                sources.append(source._replace(raster=raster))
        return replace(self, sources=tuple(sources))

    def served(self) -> dict[str, Content]:
        return {"raster": partial(io.BytesIO, self.bare)}

    @contextmanager
    def showing(self, rows: range, columns: range) -> Iterator[tuple[Any, Any]]:
        rasterio = require("rasterio", "geotiff", f"Reading {self.raster}")
        root, sources = ElementTree.fromstring(self.bare), self.within(rows, columns).sources
        bands, windows = list(root.iter(BAND)), [at.needs(rows, columns) for at in sources]
        if sum(len(down) * len(across) for down, across in windows) > MOST_COPIED:
            raise SplatflowError(
                f"{self.raster} lays too many sources on one another, or shrinks them too far, to "
                "be read in parts. Give its files themselves, or convert it with gdal_translate."
            )
        with ExitStack() as copies:
            for source, window in zip(sources, windows, strict=True):
                # GDAL keeps sources open by their names, and rasterio never gives one twice.
                copy = copies.enter_context(rasterio.MemoryFile(ext=".tif"))
                bands[source.reference.holder].append(_copied(source, window, copy))
            with self.opened_from({"raster": partial(io.BytesIO, _text(root))}) as dataset:
                yield dataset, gdal.window_of(rows, columns)


def _copied(source: _Source, window: Window, copy: Any) -> Element:
    """Write a window of a source to `copy`, and return the element that paints it from there."""
    (reference, raster), (rows, columns) = source, window
    element = ElementTree.fromstring(reference.element)
    values, valid = raster.read(reference.band, rows, columns)
    no_data = raster.no_data[reference.band - 1]
    if reference.is_mask:
        values, no_data = valid * np.uint8(255), None
    with gdal.unwarned():
        file = copy.open("GTiff", len(columns), len(rows), 1, dtype=values.dtype, nodata=no_data)
    with file:
        file.write(values, 1)
        if element.find("UseMaskBand") is not None:
            file.write_mask(valid)
    SubElement(element, "SourceFilename", shared="0").text = copy.name
    old = reference.source
    moved = old._replace(xOff=old.xOff - columns.start, yOff=old.yOff - rows.start)
    for tag, rectangle in ("SrcRect", moved), ("DstRect", reference.target):
        SubElement(element, tag, dict(zip(Rectangle._fields, map(str, rectangle), strict=True)))
    return element


def _text(root: Element) -> bytes:
    return ElementTree.tostring(root, "unicode").encode()


def virtual_files(location: Location, allow_hosts: Sequence[str]) -> VirtualFiles:
    files = _virtual(location, Access.to(location, allow_hosts), {}, MOST_DEPTH)
    # Where no source lies, GDAL gives a band that has no no-data value the height 0.
    root = ElementTree.fromstring(files.bare)
    for band in root.iterfind(BAND):
        is_alpha = band.findtext("ColorInterp", "").lower() == "alpha"
        if band.find("NoDataValue") is None and not is_alpha:
            is_wide = band.get("dataType", "").endswith(("Int32", "64"))
            band.set("dataType", "Float64" if is_wide else "Float32")
            SubElement(band, "NoDataValue").text = "nan"
    return replace(files, bare=_text(root))


def _virtual(
    location: Location, access: Access, opened: dict[str, _Raster], depth: int
) -> VirtualFiles:
    """`opened` has the rasters that have been met, by their addresses."""
    file = gdal.pinned_file(location, "a VRT")
    if not depth:
        raise SplatflowError(f"{file} refers to itself, or lies under {MOST_DEPTH} other VRTs.")
    bare, references = read_vrt(file)
    places = [_located(file, at, access) for at in references]

    def open_one(place: Location) -> None:
        try:
            if place.url not in opened:
                inner = partial(_virtual, access=access, opened=opened, depth=depth - 1)
                opened[place.url] = _Raster.of((inner if _is_vrt(place) else raster_files)(place))
        except SplatflowError as error:
            moved = re.search(r"redirects to another origin, (.*)\.$", str(error))
            advice = f" To follow it, pass --allow-host {moved[1]}" if moved else ""
            said = "" if _is_vrt(place) else f"{file} has a source that cannot be read. "
            raise SplatflowError(f"{said}{error}{advice}") from None

    map_in_threads(open_one, [*{at: 0 for at in places if not (at.is_local or _is_vrt(at))}])
    for place, reference in zip(places, references, strict=True):
        open_one(place)
        if not 0 < reference.band <= len(opened[place.url].dtypes):
            raise SplatflowError(f"{file} takes band {reference.band} of {place}, which has none.")
    sources = tuple(map(_Source, references, (opened[at.url] for at in places)))
    files = VirtualFiles(file, "VRT", bare=_text(bare), sources=sources)
    if files.count > MOST_SOURCES:
        raise SplatflowError(f"{file} has over {MOST_SOURCES:,} sources. Make one of fewer tiles.")
    return files


def _is_vrt(place: Location) -> bool:
    return (format := input_for(place.name)) is not None and format.title == VRT


def _located(file: Location, reference: Reference, access: Access) -> Location:
    """Return where a name leads, or refuse it, without asking anything there."""
    name = reference.name
    if archive := _IN_ARCHIVE.fullmatch(name):
        name = archive[1] or archive[2]
    for prefix, scheme in _SCHEMES.items():
        name = scheme + name.removeprefix(prefix) if name.startswith(prefix) else name
    try:
        if (name := with_slashes(name)).lower().startswith(("/vsi", "file:")):
            raise DamagedError("is in a file system of GDAL's that is not followed")
        if re.match(r"[\w+.-]{2,}:(?!//)|<", name):
            raise DamagedError("is for a driver of GDAL's that is not used")
        is_url = "://" in name
        place = next(access.candidates(file.url, name if is_url else quote(name, "/:")))
    except DamagedError as error:
        shown = printable(redact(reference.name))
        raise SplatflowError(f"{file} refers to {shown:.200}, which {error}.") from None
    # GDAL takes such a name from the working folder, where it may no longer be.
    if place.is_local and not (reference.is_relative or is_url) and os.path.exists(name):
        return Location(os.path.abspath(name))
    return place
