"""3D Tiles of splats: decoded by plain means, read back, audited, and drawn by CesiumJS."""

import gzip
import json
import struct

import numpy as np
import pyproj
import pytest

import splatflow as sf
from splatflow.storage.fingerprints import checksum
from splatflow.storage.location import Location
from tests.splats.geodesy import UTM, degrees_between, derivatives, exactly, site, turns_of
from tests.splats.reference import random_cloud, rotation_matrices
from tests.splats.sources.plies import opened, world
from tests.support.outputs import contents, visible

pytestmark = pytest.mark.filterwarnings("ignore:Splats were clamped")

COUNT = 140_000
PLACE = 11.5755, 48.1374, 562


def walk(tile, above=()):
    yield tile, above
    for child in tile.get("children", ()):
        yield from walk(child, (*above, tile))


def local_positions(folder, tile):
    """Return a tile's splats east, north and up of the root, as the specifications say."""
    data = (folder / tile["content"]["uri"]).read_bytes()
    (size,) = struct.unpack_from("<I", data, 12)
    document = json.loads(data[20 : 20 + size])
    spz = gzip.decompress(data[28 + size :][: document["bufferViews"][0]["byteLength"]])
    count, bits = struct.unpack_from("<IxB", spz, 8)
    low, middle, high = np.frombuffer(spz, "u1", 9 * count, 16).reshape(-1, 3).T.astype(int)
    fixed = (low + 256 * middle + 65536 * high.astype("i1").astype(int)).reshape(-1, 3) / 2**bits
    accessor = document["accessors"][0]
    assert [accessor[key] for key in ("count", "min", "max")] == [
        count,
        [*fixed.min(0)],
        [*fixed.max(0)],
    ]
    x, y, z = (fixed + document["nodes"][0].get("matrix", [0] * 16)[12:15]).T
    return np.column_stack([x, -z, y])


def leaves_on_earth(path):
    root = json.loads(path.read_text())["root"]
    leaves = [tile for tile, _ in walk(root) if "children" not in tile]
    matrix = np.reshape(root["transform"], (4, 4)).T
    local = np.vstack([local_positions(path.parent, tile) for tile in leaves])
    return local @ matrix[:3, :3].T + matrix[:3, 3]


def matching(points, expected):
    """Return the nearest row of `expected` for each point."""
    offsets = [at - expected.mean(axis=0) for at in (points, expected)]
    return np.argmin((offsets[1] ** 2).sum(axis=1) - 2 * offsets[0] @ offsets[1].T, axis=1)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, cloud = tmp_path_factory.mktemp("site"), site(COUNT, 3)
    cloud.rotation[0] = 0
    sf.write_cloud(cloud, folder / "in.zarr")
    with pytest.warns(sf.SplatflowWarning, match="1 invalid|clamped"):
        written = sf.write_cloud(cloud, folder / "out/tileset.json")
    assert written.count == COUNT - 1
    return cloud.isel(splat=slice(1, None)), folder / "out/tileset.json"


def test_a_wide_site_far_from_its_meridian_lands_where_pyproj_puts_it(built):
    cloud, path = built
    expected, found = exactly(world(cloud), UTM, 4978), leaves_on_earth(path)
    back = sf.open_cloud(path).compute()
    assert (back.attrs, len(found)) == ({"crs": "EPSG:4978", "heading": 0}, COUNT - 1)
    np.testing.assert_allclose(world(back), found, 0, 0.001)
    sample = np.arange(0, len(found), 1000)
    rows = matching(found[sample], expected)
    assert np.linalg.norm(found[sample] - expected[rows], axis=1).max() < 0.002
    turns = turns_of(derivatives(world(cloud)[rows], UTM, 4978))
    turned = turns @ rotation_matrices(cloud.rotation.values[rows])
    assert degrees_between(back.rotation.values[sample], turned).max() < 0.3


def test_volumes_hold_all_below_them_and_errors_shrink(built):
    _, path = built
    document = json.loads(path.read_text())
    assert document["root"]["refine"] == "REPLACE"
    for tile, above in walk(document["root"]):
        positions = local_positions(path.parent, tile)
        for holder in (tile, *above):
            centre, *halves = np.reshape(holder["boundingVolume"]["box"], (4, 3))
            assert (np.abs(positions - centre) <= np.diag(halves)).all()
        assert tile["geometricError"] < (above[-1] if above else document)["geometricError"]
        assert (tile["geometricError"] > 0) == ("children" in tile)


def test_each_level_has_a_quarter_of_the_splats(built):
    _, path = built
    counts = [sf.open_cloud(path.parent, level=level).sizes["splat"] for level in range(5)]
    np.testing.assert_allclose(counts[:4], COUNT / 4 ** np.arange(4), 0.01)
    # In the last, those that are too wide for CesiumJS are saved in pieces of the widest size.
    widths = np.exp(sf.open_cloud(path, level=4).log_scale.values).max(axis=1)
    assert (widths < 120).sum() < COUNT / 4**4 < counts[4] < 1.3 * COUNT / 4**4
    with pytest.raises(sf.SplatflowError, match="levels 0 to 4"):
        sf.open_cloud(path, level=5)


def test_the_same_bytes_from_a_store_in_little_memory_and_on_a_cluster(
    built, scheduler, cli, tmp_path
):
    _, path = built
    for name, flags in (("small", ["--memory", "390MB"]), ("cluster", ["--scheduler", scheduler])):
        outcome = cli("convert", path.parents[1] / "in.zarr", tmp_path / name / path.name, *flags)
        assert "--height-offset" in outcome.err
        assert contents(tmp_path / name) == contents(path.parent)


def test_its_audit_finds_no_fault(built, cli, tmp_path):
    assert cli("lod-stats", built[1], tmp_path, "--fail-on", "faults").status == 0


@pytest.mark.parametrize(
    ("flags", "east_north_up"),
    [
        (["--up", "z"], (1, 2, 3)),
        (["--up", "z", "--heading", "90"], (2, -1, 3)),
        (["--up", "y", "--height-offset", "10"], (1, -3, 12)),
        (["--up", "-y"], (-1, -3, -2)),
        ([], (-1, -3, -2)),
    ],
)
def test_a_location_an_up_axis_and_a_heading(flags, east_north_up, cli, tmp_path):
    cloud = random_cloud(1)
    cloud.position[0] = [1, 2, 3]
    sf.write_cloud(cloud, tmp_path / "in.ply")
    lon, lat, height = -70.5, -33.4, 500
    place = f"{lon},{lat},{height}"
    assert (
        cli(
            "convert", tmp_path / "in.ply", tmp_path / "tileset.json", "--location", place, *flags
        ).status
        == 0
    )
    local = f"+proj=topocentric +ellps=WGS84 +lon_0={lon} +lat_0={lat} +h_0={height}"
    (on_earth,) = leaves_on_earth(tmp_path / "tileset.json")
    found = pyproj.Transformer.from_pipeline(local).transform(*on_earth)
    np.testing.assert_allclose(found, east_north_up, 0, 0.001)


def test_a_cloud_with_no_place_is_written_with_a_warning_and_comes_back(tmp_path):
    cloud = random_cloud(200).assign_coords(origin=("axis", [9000.0, 0, 0]))
    with pytest.warns(sf.SplatflowWarning, match="a globe will not show it|clamped") as said:
        sf.write_cloud(cloud, tmp_path / "tileset.json")
    assert "--location" in str(said[0].message)
    root = json.loads((tmp_path / "tileset.json").read_text())["root"]
    assert np.abs(root["transform"][12:]).tolist() == [9000, 0, 0, 1]
    found = world(sf.open_cloud(tmp_path))
    np.testing.assert_allclose(found, world(cloud)[matching(found, world(cloud))], 0, 0.001)


def test_a_tileset_that_adds_detail_and_names_another(built, tmp_path):
    _, path = built
    inner = json.loads(path.read_text())
    inner["root"]["refine"] = "ADD"
    (path.parents[1] / "adding.json").write_text(json.dumps(inner).replace("tiles/", "out/tiles/"))
    root = {"boundingVolume": {"sphere": [0, 0, 0, 7e6]}, "content": {"uri": "adding.json"}}
    (outer := path.parents[1] / "outer.json").write_text(
        json.dumps({"geometricError": 9, "root": root})
    )
    counts = [sf.open_cloud(path, level=level).sizes["splat"] for level in range(5)]
    cloud, said = opened(outer)
    assert (cloud.sizes["splat"], said) == (sum(counts), [])


def test_overwriting_leaves_no_old_tile_and_a_lost_one_is_named(cli, tmp_path):
    out = tmp_path / "out/tileset.json"
    sf.write_cloud(site(40_000), out, statistics=True)
    sf.write_cloud(site(9), out, overwrite=True)
    assert sorted(visible(contents(out.parent))) == ["tiles/0/0-0.glb", "tileset.json"]
    (out.parent / "tiles/0/0-0.glb").unlink()
    assert "tiles/0/0-0.glb, which does not exist" in cli("info", out).err


@pytest.mark.parametrize(
    ("cloud", "options", "cause"),
    [
        (site(9), {"location": PLACE}, "Leave out --location"),
        (random_cloud(9), {"location": (48, 139, 0)}, "latitude"),
        (random_cloud(9), {"heading": 5}, "--location"),
        (random_cloud(9), {"up": "top"}, "up must be"),
    ],
)
def test_options_that_cannot_hold_are_refused(cloud, options, cause, tmp_path):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(cloud, tmp_path / "tileset.json", **options)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "level", "degree"), [("plant.splat", 0, 0), ("playbot", 2, 2)])
def test_cesium_draws_what_the_engine_does(name, level, degree, engine, real_data, tmp_path):
    cloud = sf.open_cloud(real_data / "splats" / name, level=level)
    sf.write_cloud(cloud, tmp_path / "in.ply")
    sf.write_cloud(cloud, tmp_path / "tileset.json", location=PLACE)
    eye, target = engine.views(cloud.position.values)[0]
    picture, report = engine.draw_tiles(tmp_path / "tileset.json", PLACE, eye, target)
    assert report["shDegree"] == degree
    assert engine.psnr(picture, engine.draw(tmp_path / "in.ply", eye, target)) >= 29
    far = target + 10 * (eye - target)
    picture, report = engine.draw_tiles(tmp_path / "tileset.json", PLACE, far, target)
    assert report["splats"] <= cloud.sizes["splat"] / 3
    assert engine.holes(picture, engine.draw(tmp_path / "in.ply", far, target)) < 0.02


@pytest.mark.filterwarnings("ignore:The cloud has no place")
@pytest.mark.parametrize("name", ["tileset.json", "lod-meta.json"])
def test_tasks_hand_the_receipt_what_their_files_read_as(tmp_path, monkeypatch, name):
    monkeypatch.setattr("splatflow.engine.workspace.staged_output.MOST_BYTES_BY_MD5", 0)
    sf.write_cloud(random_cloud(3000), tmp_path / name)
    receipt = json.loads((tmp_path / f".{name}.splatflow-files").read_text())
    assert len(receipt) > 1
    assert receipt == {path: checksum(Location.of(tmp_path / path), True) for path in receipt}
