"""Implicit tiling, the Cogs hierarchy and streamed SOG."""

import json
import struct

import numpy as np
import pytest

import splatflow as sf
from splatflow.formats.sog.encode import encode_sog
from tests.lod.assets import (
    Model,
    findings,
    grid,
    grid_arrays,
    levels_of,
    padded,
    save,
    tile,
    tileset,
    triangles,
)

ALL, NONE = {"constant": 1}, {"constant": 0}


def subtree(tiles=ALL, contents=(ALL,), children=NONE, columns=()):
    """A binary subtree. Each availability is a constant or the list of the indices that are set."""
    holder = Model()

    def availability(given):
        if isinstance(given, dict):
            return given
        return {"bitstream": holder.view(sum(1 << bit for bit in given).to_bytes(16, "little"))}

    document = {
        "tileAvailability": availability(tiles),
        "contentAvailability": [availability(each) for each in contents],
        "childSubtreeAvailability": availability(children),
    }
    if columns:
        properties = {
            k: {"values": holder.view(np.float64(v).tobytes())} for k, v in columns.items()
        }
        table = {"class": "tile", "count": len(tiles), "properties": properties}
        document |= {"tileMetadata": 0, "propertyTables": [table]}
    document |= {"buffers": [{}], "bufferViews": holder.json["bufferViews"]}
    text = padded(json.dumps(document))
    return struct.pack("<4sIQQ", b"subt", 1, len(text), len(holder.body)) + text + holder.body


def implicit(scheme="QUADTREE", subtree_levels=2, levels=4, **fields):
    name = "{level}_{x}_{y}" + "_{z}" * (scheme == "OCTREE")
    tiling = {
        "subdivisionScheme": scheme,
        "subtreeLevels": subtree_levels,
        "availableLevels": levels,
        "subtrees": {"uri": f"{name}.subtree"},
    }
    return tile(f"{name}.glb", 8, implicitTiling=tiling, **fields)


def test_an_octree_across_subtrees(tmp_path):
    def dot(*position):
        return Model().mesh([position], mode=0).glb()

    cube = {"box": [4, 4, 4, 4, 0, 0, 0, 4, 0, 0, 0, 4]}
    # Child 6 is (0, 1, 1), and its child 5 is (1, 2, 3).
    files = {
        "tileset.json": tileset(implicit("OCTREE", boundingVolume=cube)),
        "0_0_0_0.subtree": subtree([0, 1 + 6], [[0]], [8 * 6 + 5]),
        "2_1_2_3.subtree": subtree([0, 1 + 1]),
        "0_0_0_0.glb": dot(1, 1, 1),
        "2_1_2_3.glb": dot(3, 5, 7),
        "3_3_4_6.glb": dot(3.5, 4.5, 7.25),
    }
    stats = sf.lod_stats(save(tmp_path, files)).compute()
    assert stats.tile_depth.values.tolist() == [0, 1, 2, 3]
    assert stats.tile_level.values.tolist() == [0, 1, 1, 2]
    assert stats.tile_geometric_error.values.tolist() == [8, 4, 2, 1]
    assert stats.node_size_mean.values.tolist() == [8, 2, 1]
    assert stats.tile_outside.values[[0, 2, 3]] == pytest.approx([0, 0, 0.25])
    assert stats.missing_count.sum() == 0


def test_metadata_outranks_subdivision(tmp_path):
    semantics = {"top": "TILE_MAXIMUM_HEIGHT", "error": "TILE_GEOMETRIC_ERROR"}
    kinds = {
        key: {"semantic": value, "componentType": "FLOAT64"} for key, value in semantics.items()
    }
    region = {"region": [0, 0, 1e-6, 1e-6, 0, 9000]}
    files = {
        "tileset.json": tileset(implicit(levels=2, boundingVolume=region), schemaUri="schema.json"),
        "schema.json": {"classes": {"tile": {"properties": kinds}}},
        "0_0_0.subtree": subtree([0, 2, 4], columns={"top": [700, 600, 0], "error": [9, 3, 2]}),
    }
    stats = sf.lod_stats(save(tmp_path, files)).compute()
    assert stats.tile_name.values.tolist() == ["0_0_0.glb", "1_1_0.glb", "1_1_1.glb"]
    assert stats.tile_geometric_error.values.tolist() == [9, 3, 2]
    assert stats.tile_node_size.values == pytest.approx([700, 600, 6378137 * 0.5e-6])


def test_the_extensions_that_preceded_version_1_1_and_json_subtrees(tmp_path):
    root = implicit()
    tiling = root.pop("implicitTiling")
    tiling["maximumLevel"] = tiling.pop("availableLevels") - 3
    several = {"content": [root.pop("content"), {"uri": "extra{level}.glb"}]}
    root["extensions"] = {"3DTILES_implicit_tiling": tiling, "3DTILES_multiple_contents": several}
    contents = {"contentAvailability": [{"bufferView": 0}, ALL]}
    files = {
        "tileset.json": tileset(root),
        "0_0_0.subtree": {
            "buffers": [{"uri": "bits.bin"}],
            "bufferViews": [{"buffer": 0, "byteLength": 1}],
            "tileAvailability": ALL,
            "childSubtreeAvailability": ALL,
            "extensions": {"3DTILES_multiple_contents": contents},
        },
        "bits.bin": b"\1",
        "0_0_0.glb": triangles(10),
        "extra0.glb": triangles(2),
        "extra1.glb": triangles(4),
    }
    stats = sf.lod_stats(save(tmp_path, files))
    assert stats.triangle_count.values.tolist() == [12, 16]
    assert stats.model_count.values.tolist() == [2, 4]


def test_a_missing_subtree_is_a_finding(tmp_path):
    files = {
        "tileset.json": tileset(implicit(subtree_levels=1)),
        "0_0_0.subtree": subtree(children=[1, 2]),
        "1_1_0.subtree": subtree(),
        **dict.fromkeys(["0_0_0.glb", "1_1_0.glb"], grid()),
    }
    path = save(tmp_path, files)
    assert "1_0_1.subtree does not exist" in findings(path)["MissingContent", 1].what
    assert sf.lod_stats(path).triangle_count.values.tolist() == [2, 2]


def group(errors, *lods, side=1):
    properties = {"bbox": [0, 0, 0, side, side, 0], "errors": errors}
    return {"type": "LodGroup", "properties": properties, "lods": list(lods)}


def model(source, **fields):
    return {"model": {"source": source, **fields}}


def test_a_cogs_hierarchy(tmp_path, cli):
    parts = Model().mesh(*grid_arrays(2)).mesh(*grid_arrays(1)).glb()
    finer = {"type": "Asset", "asset": {"source": "sub\\finer.asset"}}
    halves = [group([2, 99], model("8.glb"), model("../4.glb"), side=side) for side in (1, 3)]
    files = {
        "root.asset": {
            "entities": [
                group([5, 20, 80], finer, model("parts.glb", part=0), model("parts.glb", part=1))
            ]
        },
        "sub/finer.asset": {"entities": [{"children": halves}]},
        "parts.glb": parts,
        "4.glb": grid(4),
        "sub/8.glb": grid(8),
    }
    assert cli("lod-stats", save(tmp_path, files), tmp_path / "out").status == 0
    nodes, geometries = zip(*levels_of(tmp_path / "out/stats.json"), strict=True)
    assert [each["triangleCount"] for each in geometries] == [2, 8, 64, 256]
    spans = [(node["minDistance"], node["maxDistance"]) for node in nodes]
    assert spans == [(20, 80), (5, 20), (2, 5), (0, 2)]
    assert nodes[2]["lodNodeBounds"] == {"count": 2, "mean": 2, "minValue": 1, "maxValue": 3}
    assert geometries[1]["pixels"]["triangleMinEdge"]["mean"] == pytest.approx(241.4213562 / 2)
    cover = findings(tmp_path / "root.asset")["NearScreenCoverOutOfRange", 1].worst[0]
    assert (cover.name, cover.value) == ("parts.glb (part 0)", pytest.approx(0.2414213562))


def test_a_missing_asset_or_part_is_a_finding(tmp_path):
    lods = {"asset": {"source": "gone.asset"}}, model("a.glb", part=1), model("a.glb")
    files = {"root.asset": {"entities": [group([1, 2, 3], *lods)]}, "a.glb": grid()}
    found = findings(save(tmp_path, files))
    assert "has no part 1" in found["MissingContent", 1].what
    assert "gone.asset does not exist" in found["MissingContent", 2].what


@pytest.fixture
def streamed(tmp_path):
    """Two nodes of 2 m, with splats of 1 cm at the finest level and 4 cm at the coarsest."""
    files, random = {}, np.random.default_rng(1)
    for lod, count in enumerate([400, 200, 150]):
        block = {
            "position": random.uniform(0, 2, (count, 3)),
            "log_scale": np.log(np.tile([0.001, 0.01 * 2**lod, 0.002], (count, 1))),
            "rotation": random.normal(size=(count, 4)),
            "sh_dc": random.normal(size=(count, 3)),
            "opacity_logit": np.ones(count),
        }
        encoded = encode_sog({name: values.astype("f4") for name, values in block.items()})
        files |= {f"{lod} é/{name}": data for name, data in encoded.items()}
    runs = [[(0, 200), (0, 100), (0, 50)], [(200, 200), (100, 100), (50, 100)]]
    bound = {"min": [0, 0, 0], "max": [2, 2, 2]}
    leaves = [
        {
            "bound": bound,
            "lods": {k: {"file": k, "offset": a, "count": n} for k, (a, n) in enumerate(run)},
        }
        for run in runs
    ]
    names = [f"{lod} é/meta.json" for lod in range(3)]
    meta = {"lodLevels": 3, "filenames": names, "tree": {"bound": bound, "children": leaves}}
    return save(tmp_path, {"lod-meta.json": meta} | files)


def test_streamed_sog_takes_its_distances_from_the_options(streamed, tmp_path, cli):
    cli("lod-stats", streamed, tmp_path / "out")
    nodes, geometries = zip(*levels_of(tmp_path / "out/stats.json"), strict=True)
    assert [node["lod"] for node in nodes] == [2, 1, 0]
    assert [each["splatCount"] for each in geometries] == [150, 200, 400]
    assert [node["minDistance"] for node in nodes] == pytest.approx([15, 5, 0])
    assert geometries[1]["pixels"]["splatSize"]["mean"] == pytest.approx(0.02 * 241.42, rel=1e-3)

    cli("lod-stats", streamed, tmp_path / "near", "--lod-base-distance=2", "--lod-multiplier=4")
    nodes = [node for node, _ in levels_of(tmp_path / "near/stats.json")]
    assert [node["minDistance"] for node in nodes] == pytest.approx([8, 2, 0])
    (growth,) = findings(streamed).values()
    assert (growth.id, growth.count, growth.worst[0].value) == ("TooLittleTriangleIncrease", 1, 1)


def test_faults_in_streamed_sog(streamed, tmp_path):
    (tmp_path / "1 é/sh0.webp").unlink()
    meta = json.loads(streamed.read_text())
    first, second = meta["tree"]["children"]
    first["bound"]["max"][0], second["lods"]["0"]["count"] = 1, 201
    found = findings(save(tmp_path, {"lod-meta.json": meta}))
    assert "1 é/meta.json needs sh0.webp, which does not exist" in found["MissingContent", 1].what
    assert "needs splats 200 to 401 of 400" in found["MissingContent", 2].what
    assert found["ContentOutsideBoundingVolume", 2].worst[0].value == pytest.approx(1, abs=0.05)
