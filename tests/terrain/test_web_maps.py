"""Quantized-mesh and Terrarium, against their clients, pyproj and a decoder of the test's own."""

import base64
import io
import json
import struct
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyproj
import pytest
import xarray as xr
from PIL import Image
from scipy.ndimage import map_coordinates

import splatflow as sf
from splatflow.formats.web_maps import pmtiles
from splatflow.storage.fingerprints import checksum
from splatflow.storage.location import Location
from splatflow.terrain.exports.web_maps import levels
from tests.support.grids import EGM96, geoid_installed
from tests.support.node import run_node
from tests.support.outputs import contents, random_cloud, visible

HERE, NAMES = Path(__file__).parent, ["layer.json", "land.pmtiles"]
MAP, GEOID = "EPSG:32632", "EPSG:32632+5773"
# Tiles of both formats meet at 11.25° east, and those of the mesh at 45° north.
EAST, NORTH = 677_330, 4_985_410


def hills(crs=GEOID, middle=(EAST, NORTH), step=10, shape=(121, 141), **attrs):
    """Steep and lopsided, so that a shift of half a sample shows."""
    i, j = np.indices(shape)
    heights = 900 + 3 * j - 2 * i + 30 * np.sin(i / 9) * np.cos(j / 13)
    x = middle[0] + step * (np.arange(shape[1]) - shape[1] // 2)
    y = middle[1] - step * (np.arange(shape[0]) - shape[0] // 2)
    return xr.DataArray(heights, {"y": y, "x": x}, attrs={"crs": crs, **attrs})


def degrees(field):
    crs = pyproj.CRS(field.attrs["crs"]).to_2d()
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(
        *np.meshgrid(field.x, field.y)
    )
    return (lon + 180) % 360 - 180, lat


def undulation(lon, lat):
    lift = pyproj.Transformer.from_pipeline(f"+proj=vgridshift +grids={EGM96} +multiplier=1")
    return lift.transform(lon, lat, 0 * lon)[2]


def to_earth(*place):
    return np.transpose(pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform(*place))


def mesh_at(folder, z, x, y):
    file = io.BytesIO((folder / f"terrain/{z}/{x}/{y}.terrain").read_bytes())

    def counted(each):
        count = int.from_bytes(file.read(4), "little")
        return np.frombuffer(file.read(2 * each * count), "<u2").astype(int)

    header = struct.unpack("<3d2f7d", file.read(88))
    zigzag = counted(3).reshape(3, -1)
    u, v, w = np.cumsum((zigzag >> 1) ^ -(zigzag & 1), axis=1) / 32767
    codes = counted(3)
    triangles = (np.cumsum(codes == 0) - (codes == 0) - codes).reshape(-1, 3)
    edges = [counted(1) for _ in range(4)]
    assert struct.unpack("<BI", file.read(5)) == (1, 2 * u.size)
    a, b = np.frombuffer(file.read(), np.uint8).reshape(-1, 2).T / 127.5 - 1
    c = 1 - abs(a) - abs(b)
    normals = np.where(
        c < 0, [np.copysign(1 - abs(b), a), np.copysign(1 - abs(a), b), c], [a, b, c]
    )
    return SimpleNamespace(
        header=header,
        u=u,
        v=v,
        heights=header[3] + w * (header[4] - header[3]),
        lon=(x + u) * 180 / 2**z - 180,
        lat=(y + v) * 180 / 2**z - 90,
        triangles=triangles,
        edges=edges,
        normals=(normals / np.linalg.norm(normals, axis=0)).T,
    )


def listed(folder):
    return {
        (z, x, y)
        for z, [at] in enumerate(json.loads((folder / "layer.json").read_text())["available"])
        for x in range(at["startX"], at["endX"] + 1)
        for y in range(at["startY"], at["endY"] + 1)
    }


def mesh_heights(path, lon, lat):
    layer, found = json.loads(path.read_text()), []
    z, meshes = layer["maxzoom"], {}
    for place in zip((lon + 180) / 180 * 2**z, (lat + 90) / 180 * 2**z, strict=True):
        x, y = min(int(place[0]), 2 ** (z + 1) - 1), min(int(place[1]), 2**z - 1)
        mesh = meshes[x, y] = meshes.get((x, y)) or mesh_at(path.parent, z, x, y)
        u, v = (mesh.u + x - place[0])[mesh.triangles], (mesh.v + y - place[1])[mesh.triangles]
        shares = u[:, [1, 2, 0]] * v[:, [2, 0, 1]] - u[:, [2, 0, 1]] * v[:, [1, 2, 0]]
        under = shares.min(axis=1).argmax()
        found.append(np.average(mesh.heights[mesh.triangles[under]], weights=shares[under]))
    return np.array(found), layer["height_error"]


def read_archive(path, tiles):
    return run_node(HERE / "read_pmtiles.mjs", "pmtiles", path, json.dumps(tiles))


def image_heights(path, lon, lat, zoom=None):
    zoom = path.read_bytes()[101] if zoom is None else zoom
    x, y = pyproj.Transformer.from_crs(4326, 3857, always_xy=True).transform(lon, lat)
    at = (np.array([-y, x]) / (2 * np.pi * 6378137) + 0.5) * 512 * 2**zoom - 0.5
    rows, columns = (range(int(n.min() / 512), int((n.max() + 1) / 512) + 1) for n in at)
    archive = read_archive(path, [[zoom, x, y] for y, x in product(rows, columns)])
    images = [np.array(Image.open(io.BytesIO(base64.b64decode(n)))) for n in archive["tiles"]]
    tiles = (np.array(images) @ [256, 1, 1 / 256] - 32768).reshape(len(rows), -1, 512, 512)
    whole = np.vstack([np.hstack(row) for row in tiles])
    found = map_coordinates(whole, at - [[512 * rows[0]], [512 * columns[0]]], order=1)
    return found, archive["about"]["height_error"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with geoid_installed():
        for name in NAMES:
            sf.write_terrain(hills(), folder / name)
    return folder


def sampled(folder, client, package, lon, lat):
    (folder / "places.json").write_text(json.dumps(np.column_stack([lon, lat]).tolist()))
    found = run_node(HERE / "sample_web_map.mjs", package, folder, client)
    assert found["errors"] == found["missing"] == []
    return found


@pytest.mark.slow
def test_cesium_finds_the_heights_and_splats_stand_on_them(site):
    field, cloud = hills(), random_cloud(200)
    ground = float(field.sel(x=EAST + 100, y=NORTH + 200))
    cloud.position.values[:] = np.linspace(-1, 1, 200)[:, None] * [1, 1, 0]
    cloud = cloud.assign_coords(origin=("axis", [EAST + 100, NORTH + 200, ground]))
    with geoid_installed():
        sf.write_cloud(cloud.assign_attrs(crs=GEOID), site / "splats/tileset.json")
    lon, lat = (at[::10, ::10].ravel() for at in degrees(field))
    found = sampled(site, "cesium", "cesium", lon, lat)
    error = json.loads((site / "layer.json").read_text())["height_error"]
    expected = field.values[::10, ::10].ravel() + undulation(lon, lat)
    assert np.abs(found["heights"] - expected).max() <= error < 2.5
    assert found["normals"]
    assert abs(found["splatsAboveGround"]) <= error


@pytest.mark.slow
def test_maplibre_finds_the_heights_on_both_sides_of_a_tile_edge(site):
    field = hills()[52:69, 62:79]
    lon, lat = (np.roll(at.ravel(), -(at.size // 2)) for at in degrees(field))
    assert lon.min() < 11.25 < lon.max()
    found = sampled(site, "maplibre", "maplibre-gl", lon, lat)
    error = read_archive(site / "land.pmtiles", [])["about"]["height_error"]
    expected = np.roll(field.values.ravel(), -(field.size // 2))
    assert np.abs(found["heights"] - expected).max() <= error < 1.5


@pytest.mark.slow
def test_meshes_are_as_listed_and_whole_and_meet(site):
    tiles = listed(site)
    files = site.glob("terrain/*/*/*.terrain")
    assert tiles == {tuple(map(int, path.with_suffix("").parts[-3:])) for path in files}
    assert all((z - 1, x // 2, y // 2) in tiles for z, x, y in tiles if z)
    meshes, pairs = {tile: mesh_at(site, *tile) for tile in tiles}, 0
    for (z, x, y), mesh in meshes.items():
        u, v = (np.diff(at[mesh.triangles]) for at in (mesh.u, mesh.v))
        areas = (u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0]) / 2
        assert (areas.min() > 0, areas.sum()) == (True, pytest.approx(1))
        # With a crack inside, there would be fewer triangles for as many vertices.
        assert len(areas) == 2 * mesh.u.size - 4 * 128 - 2
        points = to_earth(mesh.lon, mesh.lat, mesh.heights)
        assert np.linalg.norm(points - mesh.header[5:8], axis=1).max() <= mesh.header[8]
        # The occlusion point is above the horizon plane of the ground under every vertex.
        feet = to_earth(mesh.lon, mesh.lat, 0 * mesh.u) / [6378137, 6378137, 6356752.314245179]
        assert not z or (feet @ mesh.header[9:]).min() > 1 - 1e-9
        for side, along, other in ((2, "v", (z, x + 1, y)), (3, "u", (z, x, y + 1))):
            if other in meshes:
                ends = (mesh, mesh.edges[side]), (meshes[other], meshes[other].edges[side - 2])
                a, b = (sorted(zip(vars(m)[along][e], m.heights[e], strict=True)) for m, e in ends)
                np.testing.assert_allclose(a, b, atol=1500 / 32767)
                pairs += len(a) == 129
    assert pairs > 20


@pytest.mark.parametrize("north", [NORTH, -NORTH])
@pytest.mark.slow
def test_normals_are_those_of_the_slope(north, tmp_path):
    field = hills(MAP, (EAST, north))
    field.values = np.add.outer(0.3 * (field.y.values - north), 0.5 * (field.x.values - EAST))
    sf.write_terrain(field, tmp_path / "layer.json")
    lon, lat = degrees(field)
    a, b, c = to_earth(*(at[[60, 61, 60], [70, 70, 71]] for at in (lon, lat, field.values)))
    normal, seen = np.cross(b - a, c - a), 0
    for tile in [tile for tile in listed(tmp_path) if tile[0] == max(listed(tmp_path))[0]]:
        mesh = mesh_at(tmp_path, *tile)
        near = np.hypot(mesh.lon - lon[60, 70], mesh.lat - lat[60, 70]) < 0.004
        assert (mesh.normals[near] @ normal / np.linalg.norm(normal) > 0.9995).all()
        seen += near.sum()
    assert seen > 100


CASES = {
    "feet": (hills(MAP, units="ft"), {}, 0.3048, 0),
    "rows that run north": (hills(MAP)[::-1, ::-1], {"height_offset": 40}, 1, 40),
    "depths": (hills(MAP, positive="down"), {}, -1, 0),
    "longitudes past 180": (hills("EPSG:4326", (250, -30), 0.001), {}, 1, 0),
    "a map askew": (hills("EPSG:3413", (900_000, -1_500_000), 500), {}, 1, 0),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_samples_are_within_the_stated_error(case, tmp_path):
    field, options, scale, offset = CASES[case]
    lon, lat, heights = (at[::10, ::14].ravel() for at in (*degrees(field), field.values))
    for name, read in zip(NAMES, (mesh_heights, image_heights), strict=True):
        sf.write_terrain(field, tmp_path / name, **options)
        found, error = read(tmp_path / name, lon, lat)
        assert error / 10 < np.abs(found - (scale * heights + offset)).max() <= error < 20


@pytest.mark.slow
def test_terrarium_counts_from_sea_level_at_every_zoom(site, tmp_path):
    field = hills("EPSG:4979", (11.25, 45), 1e-4)
    with geoid_installed():
        sf.write_terrain(field, tmp_path / "a.pmtiles")
    lon, lat = (at.ravel() for at in degrees(field))
    found, error = image_heights(tmp_path / "a.pmtiles", lon, lat)
    assert np.abs(found + undulation(lon, lat) - field.values.ravel()).max() <= error < 1.5
    inner = hills()[20:-20, 20:-20]
    coarse, _ = image_heights(site / "land.pmtiles", *map(np.ravel, degrees(inner)), zoom=11)
    assert np.abs(coarse - inner.values.ravel()).max() < 2


@pytest.mark.slow
def test_the_whole_earth(tmp_path):
    lon, lat = np.linspace(-180, 180, 361), np.linspace(90, -90, 181)
    heights = 3000 * np.outer(np.cos(np.radians(lat)), np.sin(np.radians(lon + 20))) + 500
    field = xr.DataArray(heights, {"lat": lat, "lon": lon})
    places = [at[10:-10:20, 5::35].ravel() for at in (*np.meshgrid(lon, lat), heights)]
    for name, read in zip(NAMES, (mesh_heights, image_heights), strict=True):
        sf.write_terrain(field, tmp_path / name)
        found, error = read(tmp_path / name, *places[:2])
        assert np.abs(found - places[2]).max() <= error < 20


@pytest.mark.slow
def test_the_bytes_depend_on_no_resource_or_block(tmp_path, monkeypatch):
    field = hills(MAP, shape=(300, 330))
    for name in NAMES:
        sf.write_terrain(field, tmp_path / "a" / name, resources=sf.Resources(workers=1))
    monkeypatch.setattr(levels, "BLOCK_CELLS", 512)
    for name in NAMES:
        resources = sf.Resources(workers=2, memory="400MB")
        sf.write_terrain(field.chunk(70), tmp_path / "b" / name, resources=resources)
    a, b = (visible(contents(tmp_path / each)) for each in "ab")
    assert len(a) > 40
    assert a == b


@pytest.mark.slow
def test_the_receipt_of_a_large_output_holds_what_its_tiles_read_as(tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.engine.workspace.staged_output.MOST_BYTES_BY_MD5", 0)
    sf.write_terrain(hills(MAP, (EAST, NORTH))[:9, :9], tmp_path / "layer.json")
    receipt = json.loads((tmp_path / ".layer.json.splatflow-files").read_text())
    assert len(receipt) == len(listed(tmp_path))
    assert receipt == {path: checksum(Location.of(tmp_path / path), True) for path in receipt}


@pytest.mark.slow
def test_an_archive_too_large_for_one_directory(tmp_path):
    tiles = sorted(product(range(100), repeat=2), key=lambda at: pmtiles.tile_id(9, *at))
    ids, texts = [pmtiles.tile_id(9, *at) for at in tiles], [str(at).encode() for at in tiles]
    front = pmtiles.front(ids, [*map(len, texts)], 9, (-1.5, -2, 3, 4), {})
    (tmp_path / "a.pmtiles").write_bytes(b"".join([front, *texts]))
    read = read_archive(tmp_path / "a.pmtiles", [[9, *at] for at in [*tiles[::37], (100, 0)]])
    assert [n and base64.b64decode(n) for n in read["tiles"]] == [*texts[::37], None]
    assert read["header"]["leafDirectoryLength"]
    assert [read["header"][n] for n in ("minLon", "minLat", "maxLon", "maxLat")] == [-1.5, -2, 3, 4]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (hills().drop_attrs(), "has no place"),
        (hills(MAP)[:1], "at least 2x2"),
        (hills("EPSG:4326", (180, 10), 0.01), "crosses longitude 180"),
        (hills("EPSG:3413", (5, 5), 1000), "surrounds a pole"),
        (hills("EPSG:4326", (10, 10), 1e-9), "finer than"),
        (hills(MAP).where(hills().x != EAST), "--fill-voids"),
        (hills(MAP).copy(data=1e5 * hills().values), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_map_cannot_hold_is_refused(name, field, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_terrain(field, tmp_path / name)
    assert not visible(contents(tmp_path))
