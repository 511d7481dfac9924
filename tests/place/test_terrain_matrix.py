"""One lopsided model with a peak, through every terrain format, against GDAL and pyproj.

The formats come from the catalog. A new one fails here until it has a maker or a checker.
"""

import json
from itertools import product
from typing import NamedTuple

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.terrain.catalog import INPUTS, OUTPUTS
from tests.support.grids import EGM96, geoid_installed
from tests.terrain.models import raster
from tests.terrain.placed import tiles_of

pytestmark = pytest.mark.filterwarnings("ignore:.*does not take a heightmap")

STEP, FIRST, MAP, GEOID = 10, (691_005, 5_334_995), "EPSG:32632", "EPSG:32632+5773"
HEIGHTS = np.add.outer(7 * np.arange(6), 1000 + 3 * np.arange(9)).astype("u2")
HEIGHTS[1, 6] = 1400


class Facts(NamedTuple):
    origin: tuple | None
    crs: str | None
    unit: str | None

    @property
    def metres(self):
        return 0.3048 if self.unit else 1

    def grid(self):
        east, north = self.origin or (0, 0)
        return np.meshgrid(east + STEP * np.arange(9), north - STEP * np.arange(6))

    def __str__(self):
        return "-".join(map(str, [self.origin and "origin", *self[1:]]))


EVERY = [Facts(*each) for each in product([None, FIRST], [None, MAP, GEOID], [None, "ft"])]


@pytest.fixture(scope="module", autouse=True)
def _geoid():
    with geoid_installed():
        yield


def make_tiff(path, facts):
    x, y = (at[0, 0] for at in facts.grid())
    corner = x - STEP / 2, y + STEP / 2
    raster(path, HEIGHTS, facts.crs, corner, STEP, then={"units": [facts.unit or ""]})


def make_png(path, facts):
    x, y = (at[0, 0] for at in facts.grid())
    Image.fromarray(HEIGHTS).save(path)
    path.with_suffix(".pgw").write_text(f"{STEP}\n0\n0\n-{STEP}\n{x}\n{y}\n")
    crs = f"<SRS>{pyproj.CRS(facts.crs).to_wkt()}</SRS>" if facts.crs else ""
    band = f'<PAMRasterBand band="1"><UnitType>{facts.unit or ""}</UnitType></PAMRasterBand>'
    path.with_suffix(".png.aux.xml").write_text(f"<PAMDataset>{crs}{band}</PAMDataset>")


def make_grid(path, facts):
    """Only GDAL's notes can give such a grid a unit."""
    make_png(path.with_suffix(".png"), facts)
    path.with_suffix(".png.aux.xml").rename(f"{path}.aux.xml")
    x, y = (at[-1, 0] for at in facts.grid())
    header = f"ncols 9\nnrows 6\nxllcenter {x}\nyllcenter {y}\ncellsize {STEP}\n"
    if path.suffix == ".asc":
        path.with_suffix(".prj").write_text(pyproj.CRS(facts.crs).to_wkt() if facts.crs else "")
        np.savetxt(path, HEIGHTS, "%d", header=header.strip(), comments="")
    else:
        HEIGHTS.astype("<u2").tofile(path)
        path.with_suffix(".hdr").write_text(f"{header}nbits 16\nbyteorder I\n")


def make_vrt(path, facts):
    make_tiff(path.with_suffix(".tif"), facts)
    rasterio.shutil.copy(path.with_suffix(".tif"), path, driver="VRT")


def make_raw(path, facts):
    HEIGHTS.astype("<u2").tofile(path)
    about = {"width": 9, "height": 6, "spacing": STEP, "first_sample": facts.origin}
    about |= {"crs": facts.crs, "units": facts.unit}
    path.with_name(f"{path.name}.json").write_text(json.dumps(about))


def make_store(path, facts):
    """Where it has a place, its rows run north and its columns west."""
    x, y = facts.grid()
    attrs = {name: value for name, value in (("crs", facts.crs), ("units", facts.unit)) if value}
    field = xr.DataArray(HEIGHTS, {"y": y[:, 0], "x": x[0]}, attrs=attrs)
    sf.write_terrain(field[::-1, ::-1] if facts.origin else field, path)


def assert_grid(facts, x, y, heights, crs, unit):
    """The samples may come in any order, as long as each is at its own place."""
    order = np.lexsort((x.ravel(), -y.ravel()))
    found = [np.ravel(each)[order] for each in (x, y, heights)]
    np.testing.assert_allclose(found, np.reshape([*facts.grid(), HEIGHTS], (3, -1)), atol=1e-6)
    assert (crs and pyproj.CRS(crs)) == (facts.crs and pyproj.CRS(facts.crs))
    assert unit == facts.unit or (unit, facts.unit, facts.crs) == ("metre", None, GEOID)


def check_tiff(path, facts):
    with rasterio.open(path) as file:
        x, y = map(np.asarray, file.xy(*np.indices(file.shape).reshape(2, -1)))
        assert_grid(facts, x, y, file.read(1), file.crs and file.crs.to_wkt(), file.units[0])


def check_field(field, facts):
    east, north = field.attrs.get("world_origin", (0, 0))
    x, y = np.meshgrid(field.x + east, field.y + north)
    assert_grid(facts, x, y, field.values, field.attrs.get("crs"), field.attrs.get("units"))


def check_store(path, facts):
    check_field(xr.open_zarr(path)["height"], facts)


def check_image(path, facts):
    about = json.loads(path.with_name(f"{path.name}.json").read_text())
    is_png = path.suffix == ".png"
    values = np.array(Image.open(path)) if is_png else np.fromfile(path, "<u2").reshape(6, 9)
    (east, north), (across, down) = about["first_sample"], about["spacing"]
    x, y = np.meshgrid(east + across * np.arange(9), north - down * np.arange(6))
    heights = about["offset"] + about["scale"] * values
    assert_grid(facts, x, y, heights, about["crs"], about["units"])
    # Unreal takes row 0 for north, centimetres, and 128 values to one unit of its Z scale.
    (*quad, z), level = about["unreal"]["scale"], about["unreal"]["location_z"]
    in_unreal = (level + (values - 32768.0) * z / 128) / 100
    np.testing.assert_allclose(in_unreal, HEIGHTS * facts.metres, atol=1e-6)
    assert quad == pytest.approx([100 * STEP] * 2, rel=0.004)
    check_field(sf.open_terrain(path), facts)


def check_tileset(path, facts):
    x, y, z = *facts.grid(), HEIGHTS * facts.metres
    if facts.crs:
        x, y = pyproj.Transformer.from_crs(MAP, 4326, always_xy=True).transform(x, y)
        if facts.crs == GEOID:
            lift = f"+proj=vgridshift +grids={EGM96} +multiplier=1"
            lifted = pyproj.Transformer.from_pipeline(lift).transform(x, y, z)[2]
            assert 15 < (lifted - z).min() < 50
            z = lifted
        x, y, z = pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform(x, y, z)
    [tile] = tiles_of(path)
    expected = np.reshape([x, y, z], (3, -1)).T
    assert np.linalg.norm(expected[:, None] - tile.earth, axis=2).min(axis=1).max() < 0.002


MAKERS = {".tif": make_tiff, ".tiff": make_tiff, ".png": make_png, ".zarr": make_store}
MAKERS |= {
    ".r16": make_raw,
    ".raw": make_raw,
    ".asc": make_grid,
    ".bil": make_grid,
    ".vrt": make_vrt,
}
CHECKERS = {".tif": check_tiff, ".tiff": check_tiff, ".zarr": check_store}
CHECKERS |= dict.fromkeys((".png", ".r16", ".raw"), check_image) | {"tileset.json": check_tileset}

# An SRTM tile can state no other place or unit, and the other binary grids are read as .bil is.
# tests/terrain/test_grids.py compares those with GDAL.
UNMADE = (".json", ".hgt", ".hgt.zip", ".hgt.gz", ".bip", ".bsq", ".flt")
READ = [".zarr", *(name for each in INPUTS for name in each.names if not name.endswith(UNMADE))]
# A GeoJSON holds only rivers. Web maps are resampled: tests/terrain/test_web_maps.py places those.
UNGRIDDED = (".geojson", "layer.json", ".pmtiles")
WRITTEN = [each.name for each in OUTPUTS if each.name not in UNGRIDDED]
OTHER_SPELLINGS = (".tiff", ".raw")


def made(folder, name, facts):
    MAKERS[name](path := folder / f"in{name}", facts)
    return path


def output(folder, name):
    return folder / "out" / (f"a{name}" if name.startswith(".") else name)


@pytest.mark.parametrize("name", READ)
def test_every_input_opens_with_what_it_states(name, tmp_path):
    for number, facts in enumerate(EVERY):
        (folder := tmp_path / str(number)).mkdir()
        check_field(sf.open_terrain(made(folder, name, facts)), facts)


@pytest.mark.parametrize("facts", EVERY, ids=str)
def test_every_output_keeps_what_is_stated(facts, tmp_path):
    field = sf.open_terrain(made(tmp_path, ".tif", facts))
    for name in WRITTEN:
        sf.write_terrain(field, output(tmp_path, name))
        CHECKERS[name](output(tmp_path, name), facts)


@pytest.mark.parametrize("source", [name for name in READ if name in WRITTEN])
@pytest.mark.parametrize("by_flags", [False, True])
def test_every_input_reaches_every_output(source, by_flags, cli, tmp_path):
    facts, flags = Facts(FIRST, GEOID, "ft"), []
    if by_flags:
        flags = ["--crs", GEOID, "--origin", "{},{}".format(*FIRST)]
    path = made(tmp_path, source, Facts(None, None, "ft") if by_flags else facts)
    for name in [each for each in WRITTEN if each not in OTHER_SPELLINGS or each == source]:
        outcome = cli("terrain", output(tmp_path, name), "--from", path, *flags)
        assert outcome.status == 0, outcome.err
        CHECKERS[name](output(tmp_path, name), facts)


@pytest.mark.parametrize("source", READ)
def test_a_flag_adds_a_height_datum_and_changes_nothing_that_is_stated(source, cli, tmp_path):
    path, target = made(tmp_path, source, Facts(FIRST, MAP, None)), tmp_path / "out/tileset.json"
    for flags, cause in [
        (["--crs", "EPSG:32633"], "is in EPSG:32632, not EPSG:32633"),
        (["--origin", "500000,6000000"], "already has its place"),
    ]:
        outcome = cli("terrain", target, "--from", path, *flags)
        assert (outcome.status, cause in outcome.err) == (1, True), outcome.err
    assert cli("terrain", target, "--from", path, "--crs", GEOID).status == 0
    check_tileset(target, Facts(FIRST, GEOID, None))
