"""An output replaces or deletes only the named path, and files that are still as it wrote them."""

import os
import shutil
from pathlib import Path

import pytest

import splatflow as sf
from tests.support.outputs import contents, contents_on_s3, random_cloud, visible

SIZE = "--size", "33"
PLACE = "--crs", "EPSG:32632", "--origin", "691000,5335000"
OLD_PLACE = "<PAMDataset><GeoTransform>500000,2,0,4000000,0,-2</GeoTransform></PAMDataset>"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    sf.write_cloud(random_cloud(200), tmp_path / "scan.ply")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")


def assert_refused(cli, name, *command):
    before, outcome = contents(Path()), cli(*command, "--overwrite")
    assert (outcome.status, contents(Path())) == (1, before)
    assert name in outcome.err


@pytest.mark.parametrize(
    ("command", "side_file"),
    [
        ("terrain h.png --size 33 --layers land", "h_land.png"),
        ("terrain h.tif --size 33 --layers slope", "h_slope.tif"),
        ("terrain h.r16 --size 33", "h.r16.json"),
        ("terrain h.png --size 33 --tile-size 17", "h_x1_y0.png"),
        ("terrain h.png --size 33 --tile-size 17", "h.png.json"),
        ("terrain tileset.json --size 33 --stats", "report.html"),
        ("convert ../scan.ply meta.json", "quats.webp"),
        ("convert ../scan.ply lod-meta.json", "0_0/quats.webp"),
        ("convert ../scan.ply tileset.json", "tiles/notes.txt"),
    ],
)
def test_a_file_of_the_users_or_one_that_they_changed_is_refused(command, side_file, cli):
    (file := Path(side_file)).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    assert_refused(cli, file.parts[0], *command.split())
    file.unlink()
    for _ in range(2):
        assert cli(*command.split(), "--overwrite").status == 0
    # Of the same length, so that only its content tells.
    file.write_bytes(file.read_bytes()[::-1] if file.exists() else b"mine")
    assert_refused(cli, str(file), *command.split())


def test_an_audit_replaces_only_its_own_report(cli):
    cli("terrain", "../land/tileset.json", *SIZE)
    for _ in range(2):
        assert cli("lod-stats", "../land", ".", "--overwrite").status == 0
    Path("stats.json").write_text("{}")
    assert_refused(cli, "stats.json", "lod-stats", "../land", ".")


def test_what_the_new_output_lacks_is_removed_and_named_also_in_a_copy(cli, monkeypatch):
    cli("terrain", "h.png", *SIZE, "--layers", "slope")
    monkeypatch.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copyfile))
    assert "earlier output: h_slope.png" in cli("terrain", "h.png", *SIZE, "--overwrite").err
    assert set(visible(contents(Path()))) == {"h.png", "h.png.json"}


def test_a_layer_that_was_replaced_or_that_another_output_lists_stays(cli):
    cli("terrain", "h.png", *SIZE, "--layers", "slope")
    assert_refused(cli, "h_slope.png", "terrain", "h.r16", *SIZE, "--layers", "slope")
    os.remove("h_slope.png")
    assert cli("terrain", "h.r16", *SIZE, "--layers", "slope").status == 0
    assert_refused(cli, "h.r16 lists it too", "terrain", "h.png", *SIZE)
    Path("h_slope.png").write_text("mine")
    assert_refused(cli, "h_slope.png", "terrain", "h.png", *SIZE)


def test_tiles_do_not_hide_a_single_image(cli):
    Path("h.png").write_text("mine")
    assert "h.png already exists" in cli("terrain", "h.png", *SIZE, "--tile-size", 17).err
    outcome = cli("terrain", "h.png", *SIZE, "--tile-size", 17, "--overwrite")
    assert ("earlier output: h.png" in outcome.err, os.path.exists("h.png")) == (True, False)
    assert cli("terrain", "h.png", *SIZE, "--overwrite").status == 0
    assert set(visible(contents(Path()))) == {"h.png", "h.png.json"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("terrain", "a.tif", *SIZE, *PLACE), "a.tif"),
        (("terrain", "a.png", *SIZE), "a.png"),
        (("terrain", "a.tif", *SIZE, "--layers", "slope"), "a_slope.tif"),
        (("convert", "../scan.ply", "a.tif", "--up", "z", "--pixel-size", 4), "a.tif"),
    ],
)
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_gdals_side_files_go_with_their_raster(command, name, cli):
    rasterio = pytest.importorskip("rasterio")
    cli(*command)
    with rasterio.open(name) as raster:
        own = raster.transform
    Path("b.tfw").write_text("another raster's")
    before, (stem, ending) = contents(Path()), name.split(".")
    Path(f"{name}.aux.xml").write_text(OLD_PLACE)
    for side in (f"{name}.ovr", f"{name}.msk", f"{name}w", f"{stem}.WLD"):
        Path(side).write_text("2\n0\n0\n-2\n7\n7\n")
    Path(f"{stem}.{ending[0]}{ending[-1]}w").write_text("2\n0\n0\n-2\n7\n7\n")
    assert f"{name}.aux.xml" in cli(*command, "--overwrite").err
    assert contents(Path()) == before
    with rasterio.open(name) as raster:
        assert raster.transform == own


def test_a_side_file_stays_if_its_raster_is_gone_or_may_be_another(cli):
    Path("a.tif.aux.xml").write_text(OLD_PLACE)
    assert_refused(cli, "a.tif.aux.xml", "terrain", "a.tif", *SIZE)
    for name in ("b.tif", "b.jpg", "b.wld"):
        Path(name).write_text("mine")
    assert cli("terrain", "b.tif", *SIZE, "--overwrite").status == 0
    assert os.path.exists("b.wld")


def test_on_object_storage(s3, cli):
    def written(name, *flags):
        return cli("terrain", s3.url(f"out/{name}"), *SIZE, "--overwrite", *flags)

    for name, flags in (("h.png", ("--layers", "slope")), ("tileset.json", ("--stats",))):
        cli("terrain", name, *SIZE, *flags)
        assert [written(name, *flags).status for _ in range(2)] == [0, 0]
    assert contents_on_s3(s3, "out") == contents(Path())
    s3.put("out/h.png.aux.xml", OLD_PLACE.encode())
    assert written("h.png", "--tile-size", 17).status == 0
    assert not {"h.png", "h_slope.png", "h.png.aux.xml"} & {*contents_on_s3(s3, "out")}
    for name, side_file in (("h.png", "h_x0_y0.png"), ("tileset.json", "tiles/notes.txt")):
        s3.put(f"out/{side_file}", b"mine")
        before = contents_on_s3(s3, "out")
        assert side_file in written(name).err
        assert contents_on_s3(s3, "out") == before
