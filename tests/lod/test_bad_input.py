"""Damaged tiles become findings; what cannot be audited at all is refused."""

import gzip
import json
import os
import random
import struct
import sys
import zlib

import numpy as np
import pytest

import splatflow as sf
from splatflow.formats import damage
from splatflow.lod.measure.survey import survey
from splatflow.lod.sources.files import Access
from tests.lod.assets import (
    Model,
    composite,
    feature_table,
    grid,
    grid_arrays,
    legacy,
    levels_of,
    save,
    tile,
    tileset,
)
from tests.lod.test_hierarchies import ALL, group, implicit, model, subtree


def edited(key, **fields):
    mesh = Model().mesh(*grid_arrays())
    mesh.json[key][0] |= fields
    return mesh


def sparse_at(row):
    mesh = Model().mesh(*grid_arrays())
    indices = {"bufferView": mesh.view(bytes([row])), "componentType": 5121}
    mesh.json["accessors"][0]["sparse"] = {
        "count": 1,
        "indices": indices,
        "values": {"bufferView": 0},
    }
    return mesh


def compressed(extension):
    mesh = Model().mesh(*grid_arrays())
    packing = {"bufferView": 0, "attributes": {"POSITION": 0}}
    mesh.json["meshes"][0]["primitives"][0]["extensions"] = {extension: packing}
    del mesh.json["accessors"][0]["bufferView"]
    return mesh


def meshopt_of(count):
    packing = {
        "buffer": 0,
        "byteLength": 48,
        "count": count,
        "byteStride": 12,
        "mode": "ATTRIBUTES",
    }
    return edited("bufferViews", extensions={"EXT_meshopt_compression": packing})


DAMAGED = {
    "is empty": b"",
    "cut short: its GLB header promises": grid()[:-5],
    "cut short inside a header": b"glTF\2\0",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "an HTML page": b"<!DOCTYPE html><h1>Not found</h1>",
    "gzip data breaks off": gzip.compress(grid())[:-20],
    "index out of range: 4, in a primitive of 4": Model().mesh(np.eye(4, 3), [0, 1, 4] * 2).glb(),
    "index out of range: 4,294,967,295": Model().mesh(np.eye(4, 3), [0, 1, 2**32 - 1]).glb(),
    "accessor 0 needs bytes 0 to 12,000,000,000": edited("accessors", count=10**9).glb(),
    "accessor 0 needs bytes 4 to 52 of 48": edited("accessors", byteOffset=4).glb(),
    "has -12 as an offset": edited("bufferViews", byteOffset=-12).glb(),
    "a stride of 4": edited("bufferViews", byteStride=4).glb(),
    "has -1 as an index into meshes": edited("nodes", mesh=-1).glb(),
    "refers to bufferViews[9]": edited("accessors", bufferView=9).glb(),
    "cycle among its nodes": edited("nodes", children=[0]).glb(),
    "sparse index out of range": sparse_at(4).glb(),
    "positions or transforms that are not finite": Model().mesh([[0, 0, np.nan]] * 3).glb(),
    "not finite": edited("nodes", translation=[1e308, 0, 0]).glb(),
    "damaged Draco": compressed("KHR_draco_mesh_compression").glb(),
    "cannot be read (VENDOR_squeeze)": compressed("VENDOR_squeeze").glb(),
    "damaged meshopt": meshopt_of(4).glb(),
    "needs gone.bin, which does not exist": json.dumps(edited("nodes").gltf("gone.bin")).encode(),
    "POSITION needs bytes": legacy(b"pnts", *feature_table(POINTS_LENGTH=9, POSITION=np.zeros(3))),
    "inner tile of only 0 bytes": composite(b"b3dm" + bytes(12)),
    # The first part is sound, and must not be counted either.
    "an inner tile needs bytes": composite(legacy(b"b3dm", {}, rest=grid()), grid()[:-4]),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_tile_is_named_and_the_rest_is_measured(tmp_path, cause):
    root = tile(None, 1, tile("good.glb"), tile("bad.glb"), tile("good.glb"))
    files = {"tileset.json": tileset(root), "good.glb": grid(2), "bad.glb": DAMAGED[cause]}
    stats = sf.lod_stats(save(tmp_path, files), tiles_per_task=9).compute()
    (finding,) = sf.check_lod(stats)
    assert (finding.id, finding.count) == ("MissingContent", 1)
    assert finding.worst[0].detail.startswith("bad.glb ")
    assert cause in finding.what
    assert (stats.triangle_count, stats.triangle_area_mean) == (16, 0.125)


def test_every_output_says_that_it_is_incomplete(tmp_path, cli):
    os.mkfifo(tmp_path / "pipe.glb")
    lost = [tile(name) for name in ("gone.json", "broken.json", "odd.json", "pipe.glb")]
    files = {
        "tileset.json": tileset(tile("a.glb", 1, *lost, tile("a.glb"))),
        "a.glb": grid(),
        "broken.json": b'{"root": {',
        "odd.json": tileset(tile("a.glb", boundingVolume={"box": [1]})),
    }
    outcome = cli("lod-stats", save(tmp_path, files), tmp_path / "out")
    assert outcome.status == 0
    for text in (outcome.out, (tmp_path / "out/report.html").read_text()):
        assert "incomplete: 4 files could not be measured" in text
    (root, _), (_, fine) = levels_of(tmp_path / "out/stats.json")
    assert root["complete"] is False
    assert fine["triangleCount"] == 2
    assert sorted(root["missing"]) == [
        "broken.json is not valid JSON: Missing a name for object member at line 1, column 11",
        "gone.json does not exist",
        "odd.json has [1] as a box, which must be 12 finite numbers, in the tile root",
        "pipe.glb is a folder, a pipe or a device, and not a file",
    ]


def nested(wrap, inner, times):
    for _ in range(times):
        inner = wrap(inner)
    return inner


def holding(content):
    return {"tileset.json": tileset(tile("a.glb")), "a.glb": content}


def many_instances():
    table = feature_table(INSTANCES_LENGTH=50_000, POSITION=np.zeros((50_000, 3), "f4"))
    return legacy(b"i3dm", *table, grid(150), 1)


def doubling_nodes():
    mesh = Model()
    mesh.json["nodes"] = [{"children": [1] * 1500}, {"children": [2] * 1500}, {}]
    mesh.json["scenes"][0]["nodes"] = [0]
    return mesh.glb()


REFUSED = {
    "tileset.json is empty": lambda: {"tileset.json": b""},
    "line 2, column 10": lambda: {"tileset.json": b'{\n "root": oops}'},
    "none of the keys": lambda: {"other.json": {"name": "x"}},
    "is a batch file": lambda: {"batch.json": {"post": []}},
    "has 'N/A' as a geometricError, which must be 0 or more, in the tile root/1": lambda: {
        "tileset.json": tileset(tile("a.glb", 1, tile(), tile("a.glb", "N/A")))
    },
    "model.glb is cut short": lambda: {"model.glb": grid()[:-8]},
    "b.json refers to a.json": lambda: {
        "a.json": tileset(tile("sub/b.json")),
        "sub/b.json": tileset(tile("./../a.json?v=2")),
    },
    "has a cycle: a.asset": lambda: {"a.asset": {"entities": [{"asset": {"source": "a.asset"}}]}},
    "part.cogsbin is a .cogsbin": lambda: {
        "a.asset": {"entities": [group([1], model("part.cogsbin", part=0))]}
    },
    "root.cogsbin is a .cogsbin": lambda: {"root.cogsbin": b"\0\1"},
    "2 lods and the errors []": lambda: {"a.asset": {"entities": [group([], {}, {})]}},
    "limit of 200 tiles deep": lambda: {
        "tileset.json": tileset(nested(lambda inner: tile(None, 1, inner), tile(), 201))
    },
    "nested deeper than": lambda: {"tileset.json": b'{"root":' + b"[" * 100_000},
    "a.glb: its composites are nested past the limit of 32": lambda: holding(
        nested(composite, grid(), 33)
    ),
    "a.glb: its meshopt data expands past": lambda: holding(meshopt_of(10**9).glb()),
    "past the limit of 2,000,000,000": lambda: holding(many_instances()),
    "limit of 1,000,000 nodes": lambda: holding(doubling_nodes()),
    "past the limit of 5,000,000": lambda: {
        "tileset.json": tileset(implicit(subtree_levels=20, levels=40)),
        "0_0_0.subtree": subtree(children=ALL),
    },
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_leave_nothing_behind(tmp_path, cli, cause):
    outcome = cli("lod-stats", save(tmp_path, REFUSED[cause]()), tmp_path / "out", "--quiet")
    assert outcome.status == 1
    assert cause in outcome.err
    assert outcome.err.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_an_absent_root_and_a_folder_without_one(tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"gone\.json does not exist"):
        sf.lod_stats(tmp_path / "gone.json")
    with pytest.raises(sf.SplatflowError, match=r"folder with no tileset\.json"):
        sf.lod_stats(tmp_path)


def test_gzip_is_measured_before_it_is_held(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(damage, "MAX_DECOMPRESSED_BYTES", 10_000_000)
    # The trailer claims a small file.
    bomb = zlib.compress(bytes(20_000_000), 1, wbits=31)[:-4] + struct.pack("<I", 100)
    outcome = cli("lod-stats", save(tmp_path, holding(bomb)), tmp_path / "out")
    assert outcome.status == 1
    assert "a.glb: its gzip data expands past the limit of 10,000,000 bytes" in outcome.err


@pytest.mark.parametrize("suffix", ["json", "asset"])
def test_files_that_multiply_one_another_are_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("splatflow.lod.sources.hierarchy.MAX_REPEATED_TILES", 500)

    def naming(other):
        if suffix == "asset":
            return {"entities": [{"asset": {"source": other}}] * 10}
        return tileset(tile(None, 1, *[tile(other)] * 10))

    files = {f"{index}.{suffix}": naming(f"{index + 1}.{suffix}") for index in range(12)}
    with pytest.raises(sf.SplatflowError, match="same files again and again"):
        sf.lod_stats(save(tmp_path, files))


def test_a_missing_codec_is_a_refusal_and_no_fault_of_the_tile(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    stats = sf.lod_stats(save(tmp_path, holding(DAMAGED["damaged Draco"])))
    with pytest.raises(sf.SplatflowError, match=r"pip install \"splatflow\[meshes\]\""):
        stats.compute()


ODD_VALUES = [
    None,
    -1,
    0,
    1,
    2.5,
    10**30,
    10**400,
    1e308,
    float("nan"),
    True,
    "",
    "x",
    [],
    {},
    [[]],
]


def mutated(value, chance):
    """Return JSON with one part, at any depth, replaced or removed."""
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value) if isinstance(value, list) else 0)
    )
    if not keys or chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    value, key = value.copy(), chance.choice(keys)
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], chance)
    return value


def scrambled(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
    return bytes(data)


def fuzzed_contents(chance):
    mesh = sparse_at(1)
    instances = {"attributes": {"SCALE": 0}}
    mesh.mesh(0, extensions={"EXT_mesh_gpu_instancing": instances}, rotation=[0, 0, 0, 1], mode=5)
    features, binary = feature_table(
        INSTANCES_LENGTH=2, POINTS_LENGTH=2, RTC_CENTER=[1, 2, 3], POSITION=np.ones((2, 3), "f4")
    )
    yield scrambled(composite(legacy(b"i3dm", features, binary, mesh.glb(), 1)), chance)
    yield legacy(b"i3dm", mutated(features, chance), binary, mesh.glb(), 1)
    yield legacy(b"pnts", mutated(features, chance), binary)
    for _ in range(4):
        changed = Model()
        changed.body, changed.json = mesh.body, mutated(mesh.json, chance)
        if isinstance(changed.json, dict):
            yield changed.glb()


ROUNDS = int(os.environ.get("SPLATFLOW_FUZZ_ROUNDS", 40))


@pytest.mark.filterwarnings("error")
def test_fuzzed_contents_give_figures_a_finding_or_a_refusal(tmp_path):
    from splatflow.engine.workspace.workspace import Workspace
    from splatflow.storage.location import Location

    chance, sound = random.Random(1), []
    path = save(tmp_path, holding(b""))
    with Workspace(sf.Resources(memory="200MB")) as runner:
        (measure,) = survey(Access.to(Location.of(path)), runner.context).batches
    for _ in range(ROUNDS):
        for content in fuzzed_contents(chance):
            save(tmp_path, {"a.glb": content})
            try:
                sound.append(not measure().parcel.rows["problem"][0])
            except sf.SplatflowError as error:
                assert "limit" in str(error) or "--memory" in str(error)  # noqa: PT017
    assert 0.1 < np.mean(sound) < 0.9


@pytest.mark.filterwarnings("error")
def test_fuzzed_hierarchies_give_a_report_or_a_refusal(tmp_path, cli):
    region = {"region": [0, 0, 1, 1, 0, 1]}
    root = tile("a.glb", 4, tile("b.json", 2), implicit(levels=2, boundingVolume=region))
    files = {
        "tileset.json": tileset(root | {"transform": np.eye(4).ravel().tolist()}),
        "b.json": tileset(tile("a.glb", 1, tile("a.glb", boundingVolume={"sphere": [0, 0, 0, 1]}))),
        "0_0_0.subtree": {"tileAvailability": ALL, "childSubtreeAvailability": ALL},
        "a.asset": {"entities": [group([1, 2], {"asset": {"source": "b.asset"}}, model("a.glb"))]},
        "b.asset": {"entities": [group([1], model("a.glb", part=0))]},
    }
    chance, statuses = random.Random(2), set()
    for index in range(ROUNDS):
        name = list(files)[index % len(files)]
        save(tmp_path, files | {name: mutated(files[name], chance), "a.glb": grid()})
        root = tmp_path / ("a.asset" if name.endswith("asset") else "tileset.json")
        statuses.add(cli("lod-stats", root, tmp_path / "out", "--overwrite").status)
    assert statuses == {0, 1}
