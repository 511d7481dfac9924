"""VRTs against GDAL's own reading, and all that one must not reach, on servers of our own."""

from urllib.parse import unquote
from xml.sax.saxutils import escape

import numpy as np
import pytest
import rasterio
import rasterio.shutil

import splatflow as sf
from splatflow.terrain.sources import vrt
from tests.support.proxy import LoopbackServer, QuietHandler
from tests.terrain.models import UTM, assert_as_gdal, raster, rough

NO_DATA = "<NoDataValue>-9999</NoDataValue>"


def source(name, old=(0, 0, 20, 20), new=(0, 0, 20, 20), kind="SimpleSource", more="", band=1):
    rectangles = (
        '<{} xOff="{}" yOff="{}" xSize="{}" ySize="{}"/>'.format(tag, *at)
        for tag, at in (("SrcRect", old), ("DstRect", new))
    )
    return (
        f'<{kind}><SourceFilename relativeToVRT="1">{escape(str(name))}</SourceFilename>'
        f"<SourceBand>{band}</SourceBand>{''.join(rectangles)}{more}</{kind.split()[0]}>"
    )


def text_of(*parts, band="", more="", crs=UTM):
    return (
        f'<VRTDataset rasterXSize="40" rasterYSize="30"><SRS>{crs}</SRS>'
        "<GeoTransform>691000, 10, 0, 5335000, 0, -10</GeoTransform>"
        f'<VRTRasterBand dataType="Float32" band="1" {band}>{"".join(parts)}</VRTRasterBand>'
        f"{more}</VRTDataset>"
    )


def written(path, *parts, **options):
    path.write_text(text_of(*parts, **options), "utf-8")
    return path


@pytest.fixture
def folder(tmp_path):
    holed = rough((20, 20), "i2", 1)
    holed[2:9, 3:12] = -1
    raster(tmp_path / "a.tif", rough((20, 20)))
    raster(tmp_path / "b 100%é.bil", holed, driver="EHdr", nodata=-1)
    raster(tmp_path / "c.asc", rough((20, 20), seed=2), driver="AAIGrid")
    return tmp_path


class _Files(QuietHandler):
    def do_GET(self):
        self.server.asked.append(name := unquote(self.path[1:]))
        if name in self.server.redirects:
            return self.answer(302, [("Location", self.server.redirects[name])], b"")
        file = self.server.folder / name
        return (
            self.answer(200, [], file.read_bytes()) if file.is_file() else self.answer(404, [], b"")
        )

    do_HEAD = do_GET


class Site(LoopbackServer):
    def __init__(self, folder):
        super().__init__(_Files)
        self.folder, self.asked, self.redirects = folder, [], {}


@pytest.fixture
def other(folder):
    with Site(folder) as site:
        yield site


LAYOUTS = {
    "overlaps": [
        source("a.tif"),
        source("b 100%é.bil", new=(9, 1, 20, 20), kind="ComplexSource", more="<NODATA>-1</NODATA>"),
        source("c.asc", (5, 2, 15, 18), (30, 20, 15, 18)),
    ],
    "scaled": [source("a.tif", kind="ComplexSource", more="<ScaleRatio>0.5</ScaleRatio>")],
    "table": [source("a.tif", kind="ComplexSource", more="<LUT>0:0,500:10,900:99</LUT>")],
    "enlarged": [source("a.tif", new=(0, 0, 40, 40), kind='SimpleSource resampling="bilinear"')],
    "shrunk": [source("a.tif", new=(12, 11, 10, 10), kind="AveragedSource")],
    "masked": [
        source("a.tif"),
        source("b 100%é.bil", kind="ComplexSource", more="<UseMaskBand>true</UseMaskBand>"),
    ],
    "packed": [source("a.tif"), "<Scale>0.25</Scale><Offset>-3</Offset>"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_vrt_and_one_that_holds_it_read_as_in_gdal(layout, folder, monkeypatch):
    monkeypatch.setattr(vrt, "BLOCK_SIDE", 22)
    path = written(folder / "in.vrt", NO_DATA, *LAYOUTS[layout])
    assert_as_gdal(field := sf.open_terrain(path), path, 1e-4)
    assert (field.data.npartitions > 1, field.attrs["crs"]) == (True, UTM)
    outer = written(folder / "out.VRT", NO_DATA, source("in.vrt", (3, 4, 30, 20), (1, 2, 30, 20)))
    assert_as_gdal(sf.open_terrain(outer), outer, 1e-4)


def test_what_gdal_writes_of_a_masked_file(folder):
    with rasterio.open(folder / "a.tif", "r+") as file:
        file.write_mask(np.tri(20, dtype=bool))
    rasterio.shutil.copy(folder / "a.tif", folder / "a.vrt", driver="VRT")
    assert_as_gdal(field := sf.open_terrain(folder / "a.vrt"), folder / "a.tif")
    assert field.isnull().sum() == 190


def test_a_gap_is_no_height_and_a_source_is_an_input(folder, cli):
    path = written(folder / "a.vrt", source("a.tif"))
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-16")
    assert sf.open_terrain(path).notnull().sum() == 400
    outcome = cli("terrain", folder / "a.tif", "--from", path, "--overwrite")
    assert "is a file of the input" in outcome.err


def test_a_host_is_asked_only_if_it_is_allowed(folder, other, cli):
    for name in (f"{other.url}/a.tif", f"/vsicurl/{other.url}/a.tif"):
        written(folder / "in.vrt", source(name))
        path = written(folder / "out.vrt", source("in.vrt"))
        for flags in [], ["--allow-host", "127.0.0.1:1"]:
            outcome = cli("info", path, *flags)
            assert f"only with --allow-host {other.url[7:]}" in outcome.err
    flags = "--from", path, "--allow-host", other.url[7:]
    assert cli("terrain", folder / "b.tif", *flags, "--dry-run").status == 0
    assert not other.asked
    assert cli("terrain", folder / "b.tif", *flags).status == 0
    assert (sf.open_terrain(folder / "b.tif")[:20, :20] == rough((20, 20))).all()


def test_a_remote_vrt_stays_on_its_server(folder, other):
    written(folder / "near.vrt", source("a.tif"))
    written(folder / "moved.vrt", source("moved.tif"))
    written(folder / "disk.vrt", source(folder / "a.tif").replace('VRT="1"', 'VRT="0"'))
    written(folder / "url.vrt", source((folder / "a.tif").as_uri()))
    with Site(folder) as own:
        own.redirects["moved.tif"] = f"{other.url}/a.tif"
        assert sf.open_terrain(f"{own.url}/near.vrt").notnull().sum() == 400
        with pytest.raises(sf.SplatflowError, match="pass --allow-host"):
            sf.open_terrain(f"{own.url}/moved.vrt")
        with pytest.raises(sf.SplatflowError, match="is not followed"):
            sf.open_terrain(f"{own.url}/url.vrt")
        own.redirects[(folder / "a.tif").as_posix()[1:]] = f"{own.url}/none"
        with pytest.raises(sf.SplatflowError, match=r"does not exist|not a valid address"):
            sf.open_terrain(f"{own.url}/disk.vrt")
    assert not other.asked


def test_no_way_around_the_guard(folder, other, monkeypatch):
    monkeypatch.setenv("GDAL_VRT_ENABLE_PYTHON", "YES")
    url, mark = f"{other.url}/a.tif", folder / "ran"
    remote = text_of(source(f"/vsicurl/{url}"))
    (folder / "fake.tif").write_text(remote)
    (folder / "service.xml").write_text(f"<WCS_GDAL><ServiceURL>{url}</ServiceURL></WCS_GDAL>")
    names = [
        *(f"/vsizip//vsicurl/{url}/a.tif", f"/vsicurl?url={url}", f"/vsisubfile/0,/vsicurl/{url}"),
        *(f"/vsizip//vsicurl/{other.url}/N01E001.hgt.zip/N01E001.hgt", "/vsimem/a.tif"),
        *(f"vrt://{url}", f"WMS:{url}", f"GTIFF_DIR:1:/vsicurl/{url}", f"zip::{url}", url[5:]),
        *(remote, "fake.tif", "service.xml", "bad.vrt"),
    ]
    code = (
        "<PixelFunctionType>f</PixelFunctionType><PixelFunctionLanguage>Python"
        f"</PixelFunctionLanguage><PixelFunctionCode>open({str(mark)!r}, 'w')</PixelFunctionCode>"
    )
    texts = [
        *(text_of(source(name)) for name in names),
        text_of(code, source("a.tif"), band='subClass="VRTDerivedRasterBand"'),
        text_of("<subClass>VRTDerivedRasterBand</subClass>", code),
        text_of(f"<SourceFilename>{url}</SourceFilename>", band='SUBCLASS="VRTRawRasterBand"'),
        text_of(source("a.tif", more=f'<OpenOptions><OOI key="A">{url}</OOI></OpenOptions>')),
        text_of(source(url).replace("SourceFilename", "sourcefilename")),
        text_of(more=f"<MaskBand><VRTRasterBand>{source(url)}</VRTRasterBand></MaskBand>"),
        text_of(more=f"<GDALWarpOptions><SourceDataset>{url}</SourceDataset></GDALWarpOptions>"),
        text_of(source("a.tif"), crs=url),
        f'<!DOCTYPE a [<!ENTITY b SYSTEM "{url}">]>{text_of("<UnitType>&b;</UnitType>")}',
    ]
    for text in texts:
        (folder / "bad.vrt").write_text(text)
        with pytest.raises(sf.SplatflowError):
            sf.open_terrain(folder / "bad.vrt").compute()
    assert (other.asked, mark.exists()) == ([], False)


def test_names_that_gdal_would_follow_by_itself_are_not(folder, other):
    url = f"/vsicurl/{other.url}/a.tif"
    with rasterio.open(folder / "a.tif", "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=url)
    # Any bytes are heights in a binary grid, though GDAL would take these for a VRT.
    (folder / "b 100%é.bil").write_text(text_of(source(url)).ljust(800))
    overview = f"<Overview><SourceFilename>{url}</SourceFilename></Overview>"
    parts = source("a.tif", new=(0, 0, 5, 5)), source("b 100%é.bil", new=(20, 0, 20, 20))
    assert sf.open_terrain(written(folder / "a.vrt", overview, *parts)).notnull().sum() == 425
    assert not other.asked


def test_vrts_that_multiply_or_are_damaged(folder):
    for level in range(7):
        written(folder / f"{level}.vrt", source(f"{level - 1}.vrt" if level else "a.tif") * 9)
    with pytest.raises(sf.SplatflowError, match="over 131,072 sources"):
        sf.open_terrain(folder / "6.vrt")
    for text, cause in [
        (text_of(source("gone.tif")), r"gone\.tif does not exist"),
        (text_of(source("a.tif", band=2)), "takes band 2"),
        (text_of(source("a.tif", new=(0, 0, 0, "nan"))), "DstRect is empty"),
        (text_of(source("a.tif"))[:-9], "is damaged"),
    ]:
        (folder / "bad.vrt").write_text(text)
        with pytest.raises(sf.SplatflowError, match=cause):
            sf.open_terrain(folder / "bad.vrt")
