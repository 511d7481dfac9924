"""`lod-stats --repair`: a second audit, which measures everything again, is the judge."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import splatflow as sf
from tests.lod import test_causes as spoil
from tests.lod.assets import Quadtree, findings, grid, save, tile, tileset
from tests.lod.test_causes import ON_EARTH
from tests.lod.test_remote import serving
from tests.support.node import run_node

MENDED = {
    "ContentOutsideBoundingVolume", "ContentOutsideAncestorVolume", "BoundingVolumeTooLoose",
    "TilesetErrorTooSmall", "EmptyTileErrorTooSmall", "GeometricErrorAbsent",
    "ZeroGeometricErrorWithChildren", "GeometricErrorNotDecreasing",
}  # fmt: skip


def mendable(path, **rules):
    return {rule for rule, _ in findings(path, **rules)} & MENDED


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def differences(before, after, path=""):
    if isinstance(before, list) and path.endswith("children"):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if not isinstance(before, dict) or path.endswith("boundingVolume"):
        return [path] * (before != after)
    keys = {*before, *after}
    return [
        at for key in keys for at in differences(before.get(key), after.get(key), f"{path}/{key}")
    ]


def shapes(tree):
    """A sphere, a region and a content's own volume, each too small."""
    tree.tiles["r00"]["boundingVolume"] = {"sphere": [100, 100, 0, 90]}
    tree.tiles["r1"]["boundingVolume"] = {"region": [np.pi / 4, 0, np.pi / 4 + 1e-4, 7e-5, -1, 1]}
    tree.tiles["r22"]["content"]["boundingVolume"] = tree.tiles["r23"]["boundingVolume"]


def moved(tree):
    """Turned, stretched and shifted out of every ancestor, under a volume that stays behind."""
    tree.tiles["r3"]["transform"] = [1.2, 1.6, 0, 0, -0.8, 0.6, 0, 0, 0, 0, 1, 0, 900, 0, 70, 1]
    tree.tiles["r33"]["boundingVolume"] = tree.tiles["r30"]["boundingVolume"]
    del tree.tiles["r3"]["geometricError"]


def every_error(value):
    def apply(tree):
        for each in (tree.json, *tree.tiles.values()):
            each.pop("geometricError")
            each |= {} if value is None else {"geometricError": value}

    return apply


def external(tree):
    """Faults two files down, in another folder, and a sound external tileset beside them."""
    for name, file in (("r00", "in/b.json"), ("r0", "a b.json"), ("r1", "c.json")):
        part = tree.tiles[name]
        tree.files[file] = tileset(part)
        reference = tile(file, 50, boundingVolume=part["boundingVolume"])
        tree.tiles[name[:-1]]["children"][int(name[-1])] = reference
    tree.files["in/b.json"] = {"asset": tree.json["asset"], "root": tile("../r00.glb", side=20)}


def everything(tree):
    for each in (spoil.strayed, spoil.zero_error, spoil.top_error, spoil.empty_parent, external):
        each(tree)


SPOILERS = {
    **{each.__name__: each for each in (
        spoil.top_error, spoil.empty_parent, spoil.strayed, spoil.loose, spoil.no_error,
        spoil.no_top_error, spoil.zero_error, spoil.skipped, shapes, moved, external, everything,
    )},
    **{f"all errors {value}": every_error(value) for value in (None, 0, 5)},
}  # fmt: skip


def spoiled(folder, change):
    tree = Quadtree(cells=2)
    tree.tiles["r"]["transform"] = ON_EARTH
    change(tree)
    return tree.save(folder)


@pytest.mark.parametrize("name", SPOILERS)
def test_a_second_audit_has_none_of_those_findings(tmp_path, cli, name):
    source, out = spoiled(tmp_path / "the site", SPOILERS[name]), tmp_path / "out/new.json"
    before = files_in(source.parent)

    def audit(path, folder, *flags):
        outcome = cli("lod-stats", path, tmp_path / folder, *flags)
        stats = json.loads((tmp_path / folder / "stats.json").read_text())
        return outcome, stats, {rule for cause in stats["causes"] for rule in cause["ids"]} & MENDED

    outcome, _, first = audit(source, "1", "--repair", out)
    assert first
    assert all(f"({rule})" in outcome.out for rule in first - {"ContentOutsideAncestorVolume"})
    assert outcome.err.count("Measuring: done") == 1
    assert files_in(source.parent) == before
    _, stats, second = audit(out, "2", "--repair", out.with_name("again.json"))
    assert (second, stats["complete"]) == (set(), True)
    assert out.with_name("again.json").read_bytes() == out.read_bytes()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (spoil.strayed, {"/root/children/1/boundingVolume"}),
        (spoil.skipped, {"/root/children/0/geometricError"}),
        (lambda tree: tree.tiles["r"].update(geometricError=1), {"/root/geometricError"}),
        (shapes, {"/root/children/0/children/0/boundingVolume", "/root/children/1/boundingVolume",
                  "/root/children/2/children/2/content/boundingVolume"}),
    ],
)  # fmt: skip
def test_only_what_is_wrong_changes_and_each_change_is_listed(tmp_path, change, expected):
    source, out = spoiled(tmp_path, change), tmp_path / "new.json"
    repair = sf.repair_tileset(source, out)
    assert {*differences(json.loads(source.read_text()), json.loads(out.read_text()))} == expected
    assert len(repair.changes) == len(expected)


def test_the_values_that_it_chooses(tmp_path):
    path = save(tmp_path, {"t.json": tileset(tile("a.glb", 0, tile("a.glb", side=50), side=2))})
    save(tmp_path, {"a.glb": grid(1, 50)})
    volume, error = sf.repair_tileset(path, tmp_path / "new.json").changes
    assert volume.after["box"] == pytest.approx([25, 25, 0, 25, 0, 0, 0, 25, 0, 0, 0, 0], abs=0.01)
    assert (error.name, error.before, error.after) == ("a.glb", 0, 50 * 16 / 1000)
    rules = sf.LodRules(ignore=["ContentOutsideBoundingVolume", "ContentOutsideAncestorVolume"])
    again = sf.repair_tileset(path, tmp_path / "new.json", rules=rules, overwrite=True)
    assert again.changes == [error]


def test_only_changed_external_tilesets_are_copied(tmp_path):
    sf.repair_tileset(spoiled(tmp_path, external), out := tmp_path / "new.json")
    assert sorted(os.listdir(tmp_path / "new.parts")) == ["1.json", "2.json"]
    assert json.loads(out.read_text())["root"]["children"][1]["content"] == {"uri": "c.json"}
    sf.repair_tileset(Quadtree(1).save(tmp_path), out, overwrite=True)
    assert not (tmp_path / "new.parts").exists()


def test_what_cannot_be_mended_is_listed_and_a_missing_file_keeps_its_volume(tmp_path):
    def change(tree):
        del tree.files["r13.glb"]
        spoil.strayed(tree)

    repair = sf.repair_tileset(spoiled(tmp_path, change), tmp_path / "new.json")
    assert repair.unmended[0][:3] == (("MissingContent",), True, ("r13.glb",))
    assert "Not mended (fault): MissingContent, in r13.glb" in repair.text()
    assert repair.changes[0].after["box"][3] == pytest.approx(400, abs=0.1)


def test_an_implicit_tree_gets_an_error_but_no_volume(tmp_path, real_data):
    folder = real_data / "tilesets/implicit_quadtree"
    files = {path.relative_to(folder): data for path, data in files_in(folder).items()}
    document = json.loads(files.pop(Path("tileset.json")))
    del document["root"]["geometricError"], document["geometricError"]
    document["root"]["boundingVolume"]["box"][2] += 5
    source = save(tmp_path / "in", {"tileset.json": document} | files)
    repair = sf.repair_tileset(source, tmp_path / "new.json")
    assert {change.key for change in repair.changes} == {"geometricError"}
    left = {rule for each in repair.unmended for rule in each.rules} & MENDED
    assert "ContentOutsideBoundingVolume" in left == mendable(tmp_path / "new.json")


@pytest.mark.parametrize("name", ["nasa_terrain", "bbox_yup", "tileset_of_tilesets"])
def test_real_tilesets(tmp_path, real_data, name):
    sf.repair_tileset(real_data / "tilesets" / name, tmp_path / "new.json")
    assert not {rule for rule, _ in findings(tmp_path / "new.json")} & {"MissingContent", *MENDED}


def test_a_sound_tileset_is_unchanged_in_a_pipeline_too(tmp_path, cli):
    source = Quadtree(2).save(tmp_path)
    source.write_text(json.dumps(json.loads(source.read_text()), indent=3))
    job = b'[repair_tileset.site]\nsource = "tileset.json"\ndestination = "new.json"'
    assert "No change." in cli("run", save(tmp_path, {"job.toml": job})).out
    assert (tmp_path / "new.json").read_bytes() == source.read_bytes()
    assert "No change." in cli("lod-stats", "--repair", tmp_path / "alone.json", source).out
    assert (tmp_path / "alone.json").read_bytes() == source.read_bytes()


def test_a_remote_tileset_is_referred_to_by_url_without_its_token(tmp_path):
    spoiled(tmp_path / "the site", external)
    with serving(tmp_path) as server:
        sf.repair_tileset(f"{server.url}/the%20site/tileset.json?key=secret", tmp_path / "new.json")
        found = sf.check_lod(sf.lod_stats(tmp_path / "new.json", allow_hosts=[server.host]))
    assert not {finding.id for finding in found} & {"MissingContent", *MENDED}
    assert not any(b"secret" in data for data in files_in(tmp_path).values())


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("tileset.json", "tileset.json", "is also an input"),
        ("tileset.json", "in/b.json", "is a file of the input"),
        ("tileset.json", "out/stats.json", "also written"),
        ("tileset.json", "new", "must end in .json"),
        ("r.glb", "new.json", "not a 3D Tiles tileset"),
    ],
)
def test_refusals_write_nothing(tmp_path, cli, source, name, message):
    spoiled(tmp_path, external)
    before, flags = files_in(tmp_path), ["--repair", tmp_path / name, "--overwrite"]
    assert message in cli("lod-stats", tmp_path / source, tmp_path / "out", *flags).err
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_cesium_draws_what_it_left_out_before(tmp_path, chromium):
    def change(tree):
        for each in tree.tiles.values():
            each["geometricError"] *= 20  # So that one view shows every leaf.
        everything(tree)

    source, out = spoiled(tmp_path / "site", change), tmp_path / "new.json"
    sf.repair_tileset(source, out)
    to_earth = np.reshape(ON_EARTH, (4, 4)).T
    eye, target, up = ([400, 400, 900, 1], [400, 400, 0, 1], [0, 1, 0, 0]) @ to_earth[:3].T
    view = {"eye": [*eye], "target": [*target], "up": [*up]}
    setting = json.dumps({"width": 400, "height": 400, "fov": 1, "views": [view]})
    script = Path(__file__).with_name("cesium_views.mjs")
    (seen,) = run_node(script, "cesium", chromium, out, setting)
    leaves = [f"site/r{parent}{child}.glb" for parent in range(4) for child in range(4)]
    assert sorted(seen["drawn"]) == leaves
