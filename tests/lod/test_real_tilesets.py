"""Tilesets made by others, against figures decoded with 3d-tiles-tools and glTF-Transform."""

import json

import numpy as np
import pytest

import splatflow as sf

COUNTS = {
    "contents": "model_count",
    "triangles": "triangle_count",
    "zeroAreaTriangles": "degenerate_triangle_count",
    "points": "point_count",
}
SUMMARIES = {"area": "area", "minEdge": "min_edge", "maxEdge": "max_edge"}
INSTANCED = ("i3dm", "cmpt", "tree_billboards")


def test_every_expected_entry_by_depth(real_data):
    entries = json.loads((real_data / "tilesets/expected.json").read_text())
    del entries["_conventions"]
    assert len(entries) >= 26
    for path, depths in entries.items():
        stats = sf.lod_stats(real_data / "tilesets" / path).compute()
        tiles = {name[5:]: stats[name].values for name in stats if name.startswith("tile_")}
        assert tiles["depth"].max() == len(depths) - 1, path
        for expected in depths:
            here = {name: rows[tiles["depth"] == expected["depth"]] for name, rows in tiles.items()}
            where = f"{path} at depth {expected['depth']}"
            check_geometry(here, expected, 1e-5 if path.startswith(INSTANCED) else 1e-6, where)
            if path.endswith(".json"):
                check_hierarchy(here, expected, where)


def check_geometry(here, expected, tolerance, where):
    assert {key: here[name].sum() for key, name in COUNTS.items()} == {
        key: expected[key] for key in COUNTS
    }, where
    assert list(here["name"][here["missing_count"] > 0]) == expected["missing"], where
    for key, name in SUMMARIES.items():
        mean, low, high = (here[f"triangle_{name}_{part}"] for part in ("mean", "min", "max"))
        if expected[key] is None:
            assert np.isnan(mean).all(), where
            continue
        mean = np.nansum(mean * here["triangle_count"]) / expected["triangles"]
        found = {"mean": mean, "min": np.nanmin(low), "max": np.nanmax(high)}
        assert found == pytest.approx(expected[key], rel=tolerance), f"{key} of {where}"
    # The expected bounds leave points out.
    if expected["worldAabb"] and not expected["points"]:
        box = np.array([np.nanmin(here["low"], axis=0), np.nanmax(here["high"], axis=0)])
        slack = tolerance * np.ptp(box, axis=0).max()
        np.testing.assert_allclose(box, expected["worldAabb"], rtol=0, atol=slack, err_msg=where)


def check_hierarchy(here, expected, where):
    assert len(here["name"]) == expected["tiles"], where
    assert here["external_count"].sum() == expected["externalRefs"], where
    assert sorted(set(here["refine"])) == expected["refine"], where
    error = here["geometric_error"]
    found = {"mean": error.mean(), "min": error.min(), "max": error.max()}
    assert found == pytest.approx(expected["geometricErrorScaled"], rel=1e-12), where


@pytest.mark.parametrize(
    ("name", "triangles"),
    [("tileset_of_tilesets", [120, 480]), ("implicit_quadtree", [64])],
)
def test_empty_tiles_and_external_tilesets_add_depth_but_no_level(real_data, name, triangles):
    stats = sf.lod_stats(real_data / "tilesets" / name)
    assert stats.triangle_count.values.tolist() == triangles


def test_the_dragon_lacks_its_finest_model(real_data):
    findings = sf.check_lod(sf.lod_stats(real_data / "tilesets/dragon_discrete_lod"))
    (missing,) = [finding for finding in findings if finding.id == "MissingContent"]
    assert missing.level == 2
    assert "dragon_high.b3dm does not exist" in missing.what
    assert "TooLittleTriangleIncrease" not in {finding.id for finding in findings}


def test_streamed_sog_by_level(real_data):
    folder = real_data / "splats/playbot"
    stats = sf.lod_stats(folder / "lod-meta.json").compute()
    lods = [f"{lod}_0" for lod in reversed(range(7))]
    counts = [json.loads((folder / lod / "meta.json").read_text())["count"] for lod in lods]
    sizes = [sum(file.stat().st_size for file in (folder / lod).iterdir()) for lod in lods]
    assert stats.splat_count.values.tolist() == counts
    assert stats.byte_count.values.tolist() == sizes
    assert stats.node_count.values.tolist() == [2] * 7
    assert stats.node_size_max[0] == pytest.approx(1.034186 + 1.033496)

    from PIL import Image

    codebook = np.array(json.loads((folder / "3_0/meta.json").read_text())["scales"]["codebook"])
    codes = np.asarray(Image.open(folder / "3_0/scales.webp").convert("RGB")).reshape(-1, 3)
    largest = np.exp(codebook.astype(float)[codes[: counts[3]]].max(axis=1))
    assert stats.splat_size_mean[3] == pytest.approx(largest.mean(), rel=1e-6)

    def slow_growth(limit):
        findings = sf.check_lod(stats, sf.LodRules(per_level_min_triangle_increase=limit))
        return [(f.level, f.count) for f in findings if f.id == "TooLittleTriangleIncrease"]

    # The least growth of any node is from 951 splats to 1,499.
    assert slow_growth(1499 / 951 - 1e-6) == []
    assert slow_growth(1499 / 951 + 1e-6) == [(0, 1)]


def test_only_two_of_the_tilesets_have_a_fault(real_data):
    """The dragon lacks a file. The other is y-up under a `gltfUpAxis` of Z, and so on edge."""
    faults = {
        (path.parent.name, finding.id)
        for path in real_data.glob("tilesets/*/tileset.json")
        for finding in sf.check_lod(sf.lod_stats(path))
        if finding.fault
    }
    assert faults == {
        ("dragon_discrete_lod", "MissingContent"),
        ("z_up", "ContentOutsideBoundingVolume"),
    }
