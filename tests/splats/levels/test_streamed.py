import json
import tracemalloc

import numpy as np
import pytest

import splatflow as sf
from splatflow.formats.sog.streamed import MAX_DEPTH, LodNode
from splatflow.splats.datasets import from_dataset
from splatflow.splats.levels.leaves import _spill_window, level_count
from splatflow.splats.levels.table import SplatTable
from splatflow.splats.levels.tree import LEAF_ROWS, cut_into_leaves, join_leaves
from splatflow.splats.writers import streamed_sog
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location
from tests.splats.levels.scenes import block_of, cloud_of, files_under, floor
from tests.support.jobs import planned
from tests.support.web_formats import load_ply, random_block, save_ply

COUNT, FLOATERS = 140_000, 40


def build(cloud, folder, **options):
    sf.write_cloud(cloud, folder / "lod-meta.json", **options)
    return json.loads((folder / "lod-meta.json").read_text())


def nodes_of(node):
    yield node
    for child in node.get("children", ()):
        yield from nodes_of(child)


def leaves_of(meta):
    return [node for node in nodes_of(meta["tree"]) if "lods" in node]


def holds(node, points):
    return ((points >= node["bound"]["min"]) & (points <= node["bound"]["max"])).all()


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """Three windows of splats far smaller than SOG's steps out here, and some floaters."""
    folder = tmp_path_factory.mktemp("town")
    block = random_block(COUNT)
    block["position"] = block["position"] * np.float32([100, 100, 2]) + np.float32([900, 0, 0])
    block["position"][:FLOATERS] = np.random.default_rng(1).normal(0, 5e4, (FLOATERS, 3))
    source = save_ply(block, folder / "town.ply")
    return source, folder / "web", build(sf.open_cloud(source), folder / "web", levels=4)


def test_each_level_and_each_node_halves(town):
    meta = town[2]
    assert (meta["version"], meta["lodLevels"]) == (1, 4)
    assert meta["counts"] == [COUNT, COUNT // 2, COUNT // 4, COUNT // 8]
    assert meta["count"] == sum(meta["counts"])
    for leaf in leaves_of(meta):
        counts = [leaf["lods"][str(level)]["count"] for level in range(4)]
        assert counts[0] <= LEAF_ROWS
        assert counts == pytest.approx(counts[0] / 2 ** np.arange(4), abs=1)


def test_runs_tile_their_files_and_bounds_hold_their_splats(town):
    _, folder, meta = town
    positions = [sf.open_cloud(folder / name).position.values for name in meta["filenames"]]
    done = [0] * len(positions)
    for leaf in leaves_of(meta):
        for run in leaf["lods"].values():
            assert run["offset"] == done[run["file"]]
            done[run["file"]] += run["count"]
            assert holds(leaf, positions[run["file"]][run["offset"] : done[run["file"]]])
    assert done == list(map(len, positions))
    for node in nodes_of(meta["tree"]):
        assert ("lods" in node) != (len(node.get("children", ())) == 2)
        for child in node.get("children", ()):
            assert holds(node, np.array(list(child["bound"].values())))


def test_leaves_are_compact_and_floaters_get_their_own_files(town):
    _, folder, meta = town
    sides = [np.subtract(leaf["bound"]["max"], leaf["bound"]["min"]) for leaf in leaves_of(meta)]
    assert sum(x * y for x, y, _ in sides if x < 2000) < 1.5 * 800**2
    assert sf.open_cloud(folder / "0_1/meta.json").sizes["splat"] == FLOATERS


def test_the_finest_level_is_the_source(town):
    source, folder, _ = town
    found = np.sort(sf.open_cloud(folder / "0_0/meta.json").position.values, axis=0)
    expected = np.sort(load_ply(source)["position"][FLOATERS:], axis=0)
    np.testing.assert_allclose(found, expected, atol=0.05)


def test_resources_never_change_the_bytes(town, tmp_path, scheduler):
    source, folder, _ = town
    cloud = sf.open_cloud(source)
    sf.write_cloud(cloud, tmp_path / "town.zarr")
    for name, given, resources in [
        ("small", cloud.chunk(splat=30_011), sf.Resources(memory="100MB", workers=1)),
        ("store", sf.open_cloud(tmp_path / "town.zarr"), sf.Resources(workers=3)),
        ("cluster", cloud, sf.Resources(scheduler=scheduler)),
    ]:
        build(given, tmp_path / name, levels=4, resources=resources)
        assert files_under(tmp_path / name) == files_under(folder)


@pytest.mark.parametrize("version", [2, 3])
def test_the_peer_reads_every_level(tmp_path, peer, monkeypatch, version):
    monkeypatch.setattr(streamed_sog, "FILE_ROWS", 9000)
    cloud = cloud_of(random_block(20_000, coeffs=3 * (version == 3)))
    meta = build(cloud, tmp_path, levels=2, level_ratio=0.3, sog_version=version)
    assert meta["counts"] == [20_000, 6000]
    assert "0_1/meta.json" in meta["filenames"]
    for level in range(2):
        peer(tmp_path / "lod-meta.json", "-L", level, tmp_path / "level.ply")
        theirs = load_ply(tmp_path / "level.ply")
        ours = block_of(sf.open_cloud(tmp_path / "lod-meta.json", level=level))
        assert len(theirs["position"]) == meta["counts"][level]
        for name in ours.keys() - {"rotation", "opacity_logit"}:
            np.testing.assert_allclose(theirs[name], ours[name], atol=1e-4)


def test_the_place_and_the_render_mode_are_carried(tmp_path):
    cloud = cloud_of(floor(100)).assign_coords(origin=("axis", [609424.34, 5678598.16, 0.0]))
    meta = build(cloud.assign_attrs(crs="EPSG:32651", render_mode="mip"), tmp_path)
    back = sf.open_cloud(tmp_path / "lod-meta.json")
    assert meta["model"] == "antialiased"
    assert back.origin.values.tolist() == [609424.34, 5678598.16, 0.0]
    assert back.attrs["crs"] == "EPSG:32651"


def test_version_2_says_that_it_drops_a_fourth_band(tmp_path):
    with pytest.warns(sf.SplatflowWarning, match="fourth band"):
        build(cloud_of(random_block(50, coeffs=24)), tmp_path, levels=2)
    assert sf.open_cloud(tmp_path / "lod-meta.json").sizes["coeff"] == 15


@pytest.mark.parametrize(
    ("splats", "levels"), [(1, 1), (65_536, 1), (65_537, 2), (20_000_000, 10), (10**9, 11)]
)
def test_the_default_has_enough_levels_for_the_size(splats, levels):
    assert level_count(splats, None, 0.5) == levels


def test_identical_points_fill_the_deepest_level(tmp_path):
    block = floor(40_000)
    block["position"][:] = 7
    counts = build(cloud_of(block), tmp_path, levels=14)["counts"]
    assert counts == [round(40_000 / 2**level) for level in range(14)]


def test_no_scene_makes_a_tree_too_deep_to_read():
    ever_farther = 1.5 ** np.arange(200)
    tree = join_leaves([LodNode((x, 0, 0), (x, 1, 1)) for x in ever_farther])

    def depth(node):
        return 1 + max(map(depth, node.children), default=0)

    assert depth(tree) < MAX_DEPTH / 2
    assert len(cut_into_leaves(np.repeat(ever_farther, 300)[:, None] * np.ones(3))) < 100


def test_invalid_splats_are_dropped_and_counted(tmp_path):
    block = random_block(1003)
    block["position"][0] = block["sh_dc"][1] = np.nan
    block["rotation"][2] = 0
    with pytest.warns(sf.SplatflowWarning, match="Dropped 3 invalid"):
        written = sf.write_cloud(cloud_of(block), tmp_path / "lod-meta.json", levels=2)
    assert (written.count, written.dropped) == (1000, {"invalid": 3})
    coarse = block_of(sf.open_cloud(tmp_path / "lod-meta.json", level=1))
    assert len(coarse["position"]) == 500
    assert np.abs(coarse["sh_dc"]).max() <= 1.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 0}, "from 1 to 64"),
        ({"levels": 2.5}, "whole number"),
        ({"levels": 8}, "100 splats can fill at most 7 levels.*single .sog"),
        ({"levels": 7}, "50 splats can fill at most 6 levels"),
        ({"level_ratio": 1}, "below 1"),
        ({"level_ratio": float("nan")}, "below 1"),
        ({"sog_version": 1}, "Choose from: 2, 3"),
        ({"statistics": "yes"}, "LodRules"),
        ({"resources": sf.Resources(memory="5MB")}, "budget"),
    ],
)
def test_bad_options_leave_nothing(tmp_path, options, message):
    cloud = cloud_of(floor(100)).assign(keep=("splat", np.arange(100) < 50))
    with pytest.raises(sf.SplatflowError, match=message):
        build(cloud, tmp_path / "web", **options)
    assert not list(tmp_path.iterdir())


def test_a_cloud_of_invalid_splats_is_refused(tmp_path):
    block = floor(10)
    block["log_scale"][:] = np.nan
    with pytest.raises(sf.SplatflowError, match="Every splat is invalid"):
        build(cloud_of(block), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failure_while_encoding_leaves_the_earlier_scene(tmp_path):
    build(cloud_of(floor(100)), tmp_path, levels=2)
    before = files_under(tmp_path)
    block = random_block(100, coeffs=3)
    block["sh_rest"][0] = 1e30
    with pytest.raises(sf.SplatflowError, match="harmonic"):
        build(cloud_of(block), tmp_path, levels=3, overwrite=True)
    assert files_under(tmp_path) == before


def test_overwriting_removes_the_old_scene_and_nothing_else(tmp_path):
    cloud = cloud_of(floor(100))
    build(cloud, tmp_path, levels=3, statistics=True)
    (tmp_path / "2024_05").mkdir()
    (tmp_path / "2024_05/notes.txt").write_text("mine")
    with pytest.raises(sf.SplatflowError, match="already exists"):
        build(cloud, tmp_path)
    build(cloud, tmp_path, levels=1, overwrite=True)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"0_0", "2024_05", "lod-meta.json"}


def test_a_folder_of_another_tool_is_never_replaced(tmp_path):
    (tmp_path / "1_0").mkdir()
    (tmp_path / "1_0/meta.json").write_text("{}")
    with pytest.raises(sf.SplatflowError, match="1_0 is in the way"):
        build(cloud_of(floor(100)), tmp_path, levels=2, overwrite=True)
    assert files_under(tmp_path) == {"1_0/meta.json": b"{}"}


def test_the_command_builds_and_audits(tmp_path, cli):
    source = save_ply(random_block(20_000), tmp_path / "in.ply")
    run = cli("convert", source, tmp_path / "web/lod-meta.json", "--levels", 3, "--stats")
    assert run.status == 0, run.err
    assert cli("lod-stats", tmp_path / "web/lod-meta.json", tmp_path / "again").status == 0
    stats = (tmp_path / "web/stats.json").read_text()
    assert stats == (tmp_path / "again/stats.json").read_text()
    assert "TooLittleTriangleIncrease" not in stats
    assert (tmp_path / "web/report.html").exists()


@pytest.mark.parametrize("coeffs", [0, 3])
def test_the_plan_counts_the_files(tmp_path, coeffs):
    cloud = cloud_of(random_block(200, coeffs))
    job = cloud_job(from_dataset(cloud), tmp_path / "lod-meta.json", levels=3)
    plan = planned(job)
    assert len(build(cloud, tmp_path, levels=3)["filenames"]) == len(plan.stages()[-1].tasks)
    assert sum("/." not in f"/{name}" for name in files_under(tmp_path)) == plan.total("files")


def test_a_scene_on_object_storage_has_the_same_bytes(tmp_path, s3):
    cloud = cloud_of(random_block(500))
    build(cloud, tmp_path, levels=2)
    sf.write_cloud(cloud, s3.url("web/lod-meta.json"), levels=3)
    sf.write_cloud(cloud, s3.url("web/lod-meta.json"), levels=2, overwrite=True)
    assert {name.removeprefix("web/"): s3.get(name) for name in s3.names()} == files_under(tmp_path)


def test_many_long_levels_are_held_once(tmp_path):
    window, folder = SplatTable.of(random_block(4000, 15, 0)), Location.of(tmp_path)
    _spill_window(window, 2, 0.9, folder, 0)  # Loads the kernels.
    tracemalloc.start()
    try:
        _spill_window(window, 16, 0.9, folder, 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (file,) = tmp_path.iterdir()
    assert peak < 1.3 * file.stat().st_size
