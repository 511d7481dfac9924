"""A raster and its side files as GDAL reads them, through rasterio."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from threading import Lock
from typing import IO, Any, Self

import numpy as np

from splatflow.core.arrays import Flags
from splatflow.core.errors import SplatflowError, require
from splatflow.core.text import decode_text
from splatflow.formats.damage import describe_unknown
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.terrain.placement import Axis

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_MISFIT = 0.25  # of a pixel: GDAL's own limit for tie points that stand for an even grid
_PAGE = re.compile(rb"\s*<(!doctype\s+)?html", re.IGNORECASE)
_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    # Unasked, GDAL leaves out the heights' CRS of a GeoTIFF 1.0.
    "GTIFF_REPORT_COMPD_CS": "YES",
    # In one big read, what a binary grid lacks at its end would be zeros.
    "GDAL_ONE_BIG_READ": "NO",
    # To choose a type, GDAL would search the whole of an ASCII grid for a decimal point.
    "AAIGRID_DATATYPE": "Float32",
}

Content = Callable[[], IO[bytes]]

_filtering = Lock()  # The filters of warnings belong to the whole process.


@dataclass(frozen=True)
class RasterFiles:
    """A raster and its side files, each pinned to the version that was opened."""

    raster: Location
    driver: str = "GTiff"
    notes: Location | None = None
    """GDAL's .aux.xml, which may hold the place, the CRS, the unit or the no-data value."""
    mask: Location | None = None
    world: Location | None = None
    crs: str | None = None
    """That of a .prj file."""

    @classmethod
    def around(cls, raster: Location, driver: str) -> Self:
        notes, mask = (side_file(raster, raster.name, end) for end in (".aux.xml", ".msk"))
        if mask and not (start := mask.read(0, 1024)).startswith(TIFF_SIGNATURES):
            raise SplatflowError(f"{mask} {describe_unknown(start, 'is not a TIFF')}.")
        return cls(raster, driver, notes, mask)

    def with_world_file(self) -> "RasterFiles":
        stem, _, end = self.raster.name.rpartition(".")
        endings = f".{end[0]}{end[-1]}w", f".{end}w", ".wld"
        world = next(filter(None, (side_file(self.raster, stem, at) for at in endings)), None)
        if not world and (table := side_file(self.raster, stem, ".tab")):
            raise SplatflowError(
                f"{self.raster} has its place in {table.name}, which splatflow does not read. Copy "
                "it to a GeoTIFF with gdal_translate."
            )
        return replace(self, world=world)

    @property
    def all(self) -> list[Location]:
        return [file for file in (self.raster, self.notes, self.mask, self.world) if file]

    @property
    def working_bytes(self) -> int:
        """What reading holds, besides GDAL's stored blocks."""
        return 0

    def within(self, rows: range, columns: range) -> "RasterFiles":
        """Return what a task needs of these files to read one window."""
        return self

    def served(self) -> dict[str, Content]:
        """Return all that GDAL may see, by the names that it knows them by. The raster is first."""
        notes = {"raster.aux.xml": content_of(self.notes)} if self.notes else {}
        return {"raster": content_of(self.raster), **notes}

    def opened(self) -> AbstractContextManager[Any]:
        return self.opened_from(self.served())

    @contextmanager
    def showing(self, rows: range, columns: range) -> Iterator[tuple[Any, Any]]:
        """Yield a dataset that holds these samples, and rasterio's window of them in it."""
        with self.opened() as dataset:
            yield dataset, window_of(rows, columns)

    @contextmanager
    def opened_from(self, served: Mapping[str, Content]) -> Iterator[Any]:
        """GDAL sees the served files alone, by one driver, so it follows no name in them.

        It would open a mask by any driver, a VRT's included. So `masked` opens that. And never
        ask for overviews: metadata can name any file or URL for them.
        """
        rasterio = require("rasterio", "geotiff", f"Reading {self.raster}")
        failures: list[SplatflowError] = []
        first = next(iter(served))

        def opener(name: str, mode: str = "rb") -> _Served:
            if name not in served or "r" not in mode:
                raise FileNotFoundError(name)
            return _Served(served[name](), failures)

        try:
            with rasterio.Env(**_SETTINGS):
                with unwarned():
                    dataset = rasterio.open(first, driver=self.driver, opener=opener)
                with dataset:
                    yield dataset
        except SplatflowError:
            raise
        except Exception as error:  # GDAL's errors have no public base class.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            said = re.sub(rf"^.*?\b{re.escape(first)}\b[:,']", "", str(cause)).strip(" :.,'")
            failures.append(self.damaged(said))
        if failures:
            raise failures[0]

    def damaged(self, cause: str) -> SplatflowError:
        return SplatflowError(
            f"{self.raster} is damaged or cut short ({cause}). Export or copy it again."
        )

    def check_mask(self, shape: tuple[int, ...]) -> None:
        if self.mask:
            with RasterFiles(self.mask).opened() as mask:
                if mask.shape != shape:
                    raise SplatflowError(
                        f"{self.mask} has another size than {self.raster}. Remove it, or make it "
                        "again."
                    )

    def masked(self, rows: range, columns: range) -> Flags | bool:
        """Return the voids that the .msk file gives, if there is one."""
        if not self.mask:
            return False
        with RasterFiles(self.mask).opened() as mask:
            return np.asarray(mask.read(1, window=window_of(rows, columns)) == 0)


def window_of(rows: range, columns: range) -> tuple[tuple[int, int], tuple[int, int]]:
    return (rows.start, rows.stop), (columns.start, columns.stop)


def content_of(file: Location) -> Content:
    assert file.pin
    return partial(as_file, file, file.pin.stat.size)


def pinned_file(location: Location, kind: str) -> Location:
    if (found := location.existing()).is_folder:
        raise SplatflowError(f"{location} is a folder, not {kind}.")
    return location.pinned(found)


@contextmanager
def unwarned() -> Iterator[None]:
    """rasterio warns of each raster that has no place."""
    with _filtering, warnings.catch_warnings(action="ignore"):
        yield


def side_file(raster: Location, stem: str, ending: str) -> Location | None:
    """Find a file beside a raster. A server is asked only in the case of the raster's ending."""
    cases = [ending.lower(), ending.upper()]
    if raster.name[-1].isupper() and stem != raster.name:
        cases.reverse()
    for name in cases if raster.is_local else cases[:1]:
        file = raster.parent / f"{stem}{name}"
        try:
            if (found := file.stat()) is None or found.is_folder:
                continue
        except SplatflowError as error:
            from splatflow.storage.connection import RefusedError

            # A signed link opens no other file, and a bucket may deny what it lacks.
            if raster.is_local or not isinstance(error.__context__, RefusedError | PermissionError):
                raise
            continue
        file = file.pinned(found)
        # Some servers answer every name with one page.
        if not (file.is_http and _PAGE.match(file.read(0, 1024))):
            return file
    return None


def stated_crs(crs: Any) -> str | None:
    """Return the code of one of rasterio's CRSs, or else its WKT."""
    return _named(crs.to_wkt(version="WKT2_2019")) if crs else None


@lru_cache(maxsize=64)
def _named(wkt: str) -> str:
    """Finding the code of a .prj takes far longer than opening its tile."""
    crs = require("rasterio", "geotiff", "A CRS").CRS.from_wkt(wkt)
    if code := crs.to_authority(confidence_threshold=100):
        return ":".join(code)
    parts = [part.get("id", {}) for part in crs.to_dict(projjson=True).get("components", ())]
    if [part.get("authority") for part in parts] == ["EPSG", "EPSG"]:
        return "EPSG:{}+{}".format(*(part["code"] for part in parts))
    return wkt


def stated_attributes(dataset: Any, band: int) -> dict[str, Any]:
    """Return the CRS, and the unit and direction of the heights, as far as they are stated."""
    tags = dataset.tags(band)
    found = {
        "crs": stated_crs(dataset.crs or dataset.gcps[1]),
        "units": dataset.units[band - 1] or tags.get("units"),
        "positive": tags.get("positive"),
    }
    return {name: value for name, value in found.items() if value}


def is_placed(dataset: Any) -> bool:
    return not dataset.transform.is_identity or bool(dataset.gcps[0])


def stated_axes(dataset: Any, files: RasterFiles) -> tuple[Axis, Axis] | None:
    """Return None for a raster that has no place. A sample is the middle of its pixel."""
    if not (grid := dataset.transform).is_identity:
        x, y = grid.c + grid.a / 2, grid.f + grid.e / 2
        numbers = [grid.a, grid.d, grid.b, grid.e, x, y]
    elif files.world:
        words = decode_text(files.world.read(0, 4096)).replace(",", ".").split()
        try:
            numbers = np.array(words, float).reshape(6).tolist()
        except ValueError:
            raise SplatflowError(f"{files.world} must hold the six numbers of a place.") from None
    elif points := dataset.gcps[0]:
        x, y = (_fitted(files.raster, points, *names) for names in (("col", "x"), ("row", "y")))
        return x, y
    elif dataset.tags(ns="RPC") or dataset.crs:
        raise SplatflowError(
            f"{files.raster} has a CRS or a camera model, but does not say where its grid lies. "
            "Put its world file beside it, or place it with gdalwarp or gdal_translate -a_ullr."
        )
    else:
        return None
    across, *turn, down, east, north = numbers
    if any(turn) or not (across and down and np.isfinite(numbers).all()):
        raise _askew(files.raster)
    return Axis(east, across), Axis(north, down)


def _fitted(file: Location, points: list[Any], pixel: str, place: str) -> Axis:
    """Return the axis of tie points that lie on an even, upright grid."""
    pixels, places = np.array([(getattr(at, pixel), getattr(at, place)) for at in points]).T
    if np.isfinite([pixels, places]).all() and np.ptp(pixels) and np.ptp(places):
        across, along = pixels - pixels.mean(), places - places.mean()
        step = float((across * along).sum() / (across * across).sum())
        if np.abs(along - step * across).max() <= MOST_MISFIT * abs(step):
            return Axis(float(places.mean() + step * (0.5 - pixels.mean())), step)
    raise _askew(file)


def _askew(file: Location) -> SplatflowError:
    return SplatflowError(
        f"The rows of {file} do not run evenly along the axes of its CRS. Straighten it with "
        "gdalwarp."
    )


class _Served(io.RawIOBase):
    """A file that keeps its errors for later, since none can pass through GDAL."""

    def __init__(self, file: IO[bytes], failures: list[SplatflowError]) -> None:
        self._file, self._failures = file, failures

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(min(offset, 2**62), whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except SplatflowError as error:
            self._failures.append(error)
            return b""


def versions(files: list[Location]) -> list[tuple[str, str | None]]:
    return [(each.url, each.pin and each.pin.stat.version) for each in files]
