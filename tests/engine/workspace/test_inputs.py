"""No output of a run is, holds or lies inside one of its inputs."""

import json
import shutil
from pathlib import Path

import pytest

import splatflow as sf
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.references import references
from splatflow.storage.location import Location
from tests.support.outputs import contents, random_cloud

pytestmark = pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name in ("x/a.ply", "x/a/out.ply", "scans/day1.ply", "scans/day2.ply", "sog/meta.json"):
        sf.write_cloud(random_cloud(200), folder / name)
    sf.write_cloud(random_cloud(600), folder / "scene/lod-meta.json", levels=3)
    for name in ("city/tileset.json", "city/old town/tileset.json"):
        sf.write_cloud(random_cloud(200), folder / name)
    tileset = json.loads((folder / "city/tileset.json").read_text())
    root = tileset["root"]
    below = {"content": {"uri": "old%20town/tileset.json"}, "geometricError": 0}
    root["children"] = [{"boundingVolume": root["boundingVolume"], **below}]
    (folder / "city/tileset.json").write_text(json.dumps(tileset))
    sf.write_terrain(sf.heightfield(33, 33), folder / "h.png", layers=["slope"])
    return folder


@pytest.fixture(autouse=True)
def folder(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convert x/a.ply x/a/out.ply x/{name}/out.ply --each", "also an input"),
        ("convert x/**/*.ply x/{name}/out.ply --each", "also an input"),
        ("convert scene/lod-meta.json scans/0.ply scene/{name}_0/meta.json --each", "a file of"),
        ("convert scene scene/1_0/meta.json --level 2", "lies inside scene"),
        ("convert scene/lod-meta.json scene/1_0/meta.json --level 2", "a file of the input"),
        ("convert scene/1_0/meta.json scene/lod-meta.json --decimate 9", "overlaps"),
        ("convert city/tileset.json city/old_town/tiles/0/0-0.glb --level 1", "a file of"),
        ("convert sog sog/out.ply", "lies inside sog"),
        ("convert scans/day1.ply scans/day2.ply", "looks like an input"),
        ("preview scene scene/look.png", "lies inside scene"),
        ("preview h.png h_slope.png", "a file of the input"),
        ("compare x/a.ply sog --report sog/report.html", "lies inside sog"),
        ("terrain h_slope.png --from h.png", "a file of the input"),
    ],
)
def test_it_is_refused_before_any_work(command, cause, cli, no_compute):
    shutil.copy("x/a.ply", "scans/0.ply")
    before = contents(Path())
    words = [word.replace("old_town", "old town") for word in command.split()]
    outcome = cli(*words, "--overwrite")
    assert (outcome.status, contents(Path())) == (1, before)
    assert cause in outcome.err


def test_a_forgotten_output_is_not_advised_to_overwrite(cli):
    assert "--overwrite" not in cli("convert", "scans/day1.ply", "scans/day2.ply").err
    assert cli("convert", "scans/day1.ply", "scans/day3.ply").status == 0
    shutil.copy("x/a.ply", "scans/porch.ply")
    assert "If it is an input" in cli("convert", *sorted(Path("scans").iterdir())).err


@pytest.mark.parametrize(
    ("source", "level", "output"),
    [("scene", 2, "scene/1_0/meta.json"), ("city", 1, "city/old town/tileset.json")],
)
def test_python_knows_the_levels_that_it_did_not_read(source, level, output):
    with pytest.raises(sf.SplatflowError, match="a file of the input"):
        sf.write_cloud(sf.open_cloud(source, level=level), output, overwrite=True)


@pytest.mark.parametrize("manifest", ["sog/meta.json", "scene/lod-meta.json", "city/tileset.json"])
def test_an_output_may_lie_beside_a_manifest(manifest, cli):
    for _ in range(2):
        output = Path(manifest).with_name("out.ply")
        assert cli("convert", manifest, output, "--overwrite").status == 0


def test_a_string_that_is_never_closed_is_scanned_once():
    manifest = b'{"name": "' + b'\\"' * 1_000_000 + b'\n"uri": "a.glb"}'
    assert list(references(manifest)) == ["a.glb"]


@pytest.mark.parametrize(
    "second",
    [
        '[write_cloud.b]\ncloud = "a"\ndestination = "scene/1_0/meta.json"',
        '[convert_each.b]\npaths = "scans/0.ply"\ndestination = "scene/{name}_0/meta.json"',
    ],
)
def test_no_step_writes_over_the_input_of_another(second, cli, no_compute):
    shutil.copy("x/a.ply", "scans/0.ply")
    Path("job.toml").write_text(
        '[open_cloud.a]\npaths = "x/a.ply"\n[write_cloud.a]\ncloud = "a"\ndestination = "a.ply"\n'
        '[open_cloud.scene]\npaths = "scene/lod-meta.json"\nlevel = 2\n'
        f'[write_cloud.copy]\ncloud = "scene"\ndestination = "copy.ply"\n{second}\n'
    )
    before, outcome = contents(Path()), cli("run", "job.toml", "--overwrite")
    assert (outcome.status, contents(Path())) == (1, before)
    assert "a file of the input" in outcome.err


@pytest.mark.parametrize(
    ("uri", "encoding"),
    [("tiles/{level}/{x}-{y}.glb", "utf-8"), ("tiles\\0\\0-0.glb", "utf-16")],
)
def test_a_manifest_is_followed_as_people_save_it(uri, encoding):
    manifest = Path("city/tileset.json")
    manifest.write_text(f'{{ // edited\n"root": {{"content": {{"uri": "{uri}"}},}}}}', encoding)
    with pytest.raises(sf.SplatflowError, match="a file of the input"):
        Inputs([Location.of(manifest)]).refuse([Location.of("city/tiles/0/0-0.glb")])


def test_on_object_storage(s3, cli):
    for path in contents(Path("scene")):
        s3.put(f"scene/{path}", Path("scene", path).read_bytes())
    scene, flags = s3.url("scene/lod-meta.json"), ("--level", 2, "--overwrite")
    assert "a file of the input" in cli("convert", scene, s3.url("scene/1_0/meta.json"), *flags).err
    for _ in range(2):
        assert cli("convert", scene, s3.url("scene/out.ply"), *flags).status == 0
