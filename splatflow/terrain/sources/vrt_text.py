"""Read a VRT's XML, and write it anew with only what is known to be harmless.

A VRT can run code, and open any file or URL by any of GDAL's drivers. So GDAL never sees its own
text, or a name from it. What is not listed here is refused.
"""

import math
import re
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB
from splatflow.core.text import decode_text
from splatflow.formats.damage import describe_unknown
from splatflow.place.crs import parsed
from splatflow.storage.location import Location

MOST_BYTES = 32 * MB
BAND = "VRTRasterBand"

_SOURCES = ("SimpleSource", "ComplexSource", "AveragedSource")
_OF_SOURCE = "NODATA ScaleOffset ScaleRatio LUT Exponent SrcMin SrcMax DstMin DstMax UseMaskBand"
_OF_BAND = "NoDataValue HideNoDataValue UnitType Offset Scale ColorInterp"
_KEPT = {
    "VRTDataset": ["SRS", "GeoTransform", "MaskBand", BAND],
    "MaskBand": [BAND],
    BAND: [*_OF_BAND.split(), "MaskBand"],
    **{source: _OF_SOURCE.split() for source in _SOURCES},
}
_KEPT_ATTRIBUTES = ("rasterXSize", "rasterYSize", "dataType", "resampling")
# They have no effect on the values, or are read apart.
_LEFT_OUT = {
    *("Metadata", "Description", "Histograms", "CategoryNames", "GDALRasterAttributeTable"),
    *("Overview", "OverviewList", "SourceProperties"),
    *("SourceFilename", "SourceBand", "SrcRect", "DstRect"),
}


class Rectangle(NamedTuple):
    """In pixels, which need not be whole."""

    xOff: float
    yOff: float
    xSize: float
    ySize: float


class Reference(NamedTuple):
    """Paints the rectangle `source` of another raster on the rectangle `target` of a band."""

    name: str
    is_relative: bool
    band: int
    is_mask: bool
    source: Rectangle
    target: Rectangle
    holder: int
    """Which of the VRT's bands it paints, in the order of the text and counting masks."""
    element: bytes
    """How it paints."""


def read_vrt(file: Location) -> tuple[Element, list[Reference]]:
    """Return a VRT without its sources, and those."""
    if len(data := file.read(0, MOST_BYTES + 1)) > MOST_BYTES:
        raise SplatflowError(f"{file} is over {MOST_BYTES // MB} MB. Make one of fewer tiles.")
    text = decode_text(data).lstrip("\ufeff \t\r\n")
    if "<VRTDataset" not in text or re.search("<!(DOCTYPE|ENTITY)", text):
        raise SplatflowError(f"{file} {describe_unknown(data[:1024], 'is not a plain VRT')}.")
    try:
        root, sources = ElementTree.fromstring(text), dict[Element, list[Element]]()
        if root.tag != "VRTDataset":
            raise ValueError("it is no VRTDataset")
        bare = _copied(file, root, sources)
        whole = Rectangle(0, 0, int(root.attrib["rasterXSize"]), int(root.attrib["rasterYSize"]))
        return bare, [
            _reference(file, source, holder, whole)
            for holder, band in enumerate(bare.iter(BAND))
            for source in sources.get(band, ())
        ]
    except SplatflowError:
        raise
    except (ElementTree.ParseError, ValueError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.120}"
        raise SplatflowError(f"{file} is damaged ({cause}). Make it again.") from None


def _copied(file: Location, old: Element, sources: dict[Element, list[Element]]) -> Element:
    """Copy what is listed, and gather the sources of each new band in `sources`."""
    for name, value in old.attrib.items():
        if name.lower() == "subclass" and value != "VRTSourcedRasterBand":
            raise _unread(file, value)
    new = Element(old.tag, {at: old.attrib[at] for at in _KEPT_ATTRIBUTES if at in old.attrib})
    if old.tag not in _KEPT and (text := (old.text or "").strip()):
        # GDAL would look for a CRS at a URL too.
        new.text = parsed(text, f"SRS of {file},").to_wkt() if old.tag == "SRS" else text
    for child in old:
        if child.tag in _KEPT.get(old.tag, ()):
            new.append(_copied(file, child, sources))
        elif child.tag in _SOURCES and old.tag == BAND:
            sources.setdefault(new, []).append(child)
        elif child.tag not in _LEFT_OUT:
            raise _unread(file, child.tag)
    for item in old.iterfind("Metadata/MDI") if old.tag == BAND else ():
        if (key := item.get("key")) in ("units", "positive"):
            SubElement(SubElement(new, "Metadata"), "MDI", key=key).text = item.text
    return new


def _reference(file: Location, source: Element, holder: int, whole: Rectangle) -> Reference:
    named = source.find("SourceFilename")
    if named is None or not (name := (named.text or "").strip()):
        raise KeyError("SourceFilename")
    is_relative = any(k.lower() == "relativetovrt" and v != "0" for k, v in named.attrib.items())
    band = source.findtext("SourceBand", "1").strip()
    number = int(band.removeprefix("mask").lstrip(",") or 1)
    given = [source.find(tag) for tag in ("SrcRect", "DstRect")]
    if given.count(None) == 1:
        raise ValueError("a source has only one of SrcRect and DstRect")
    old, new = (whole if at is None else _rectangle(at) for at in given)
    element = ElementTree.tostring(_copied(file, source, {}))
    return Reference(name, is_relative, number, band.startswith("mask"), old, new, holder, element)


def _rectangle(element: Element) -> Rectangle:
    found = Rectangle(*(float(element.attrib[name]) for name in Rectangle._fields))
    if not all(math.isfinite(at) and abs(at) < 2**31 for at in found) or min(found[2:]) < 1e-6:
        raise ValueError(f"a {element.tag} is empty or too large")
    return found


def _unread(file: Location, what: str) -> SplatflowError:
    advice = "If you trust it, convert it to a GeoTIFF with gdal_translate."
    return SplatflowError(f"{file} uses {what:.60}, which splatflow does not run. {advice}")
