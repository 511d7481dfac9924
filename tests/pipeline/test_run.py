"""A pipeline writes what the same calls write from Python, and sorts no cloud twice."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import splatflow as sf
from splatflow.pipeline.vocabulary import NOT_IN_FILES, functions, parameters_of
from tests.pipeline.scans import contents, leftovers, scan

OPEN = '[open_cloud.scan]\npaths = "scan.ply"\n'


def writes(cloud, *names):
    return "".join(
        f'[write_cloud."{name}"]\ncloud = "{cloud}"\ndestination = "out/{name}"\n' for name in names
    )


def test_every_step_but_those_that_only_describe_is_a_public_function():
    assert set(functions()) - set(sf.__all__) == {"terrain_info", "render_terrain"}


def test_every_edit_gives_the_bytes_of_its_function(run):
    sf.write_cloud(scan(1000, seed=1, coeffs=0), "other.spz")
    status, _, err = run("""
        [write_cloud.out]
        cloud = "fewer"
        destination = "out/a.ply"
        order = "morton"
        [open_cloud.scan]
        paths = ["scan.ply"]
        [open_cloud.other]
        paths = "*.spz"
        [transform.moved]
        cloud = "other"
        scale = 2
        rotate = [0, 0, 90]
        translate = [1.5, 0, 0]
        [merge_clouds.both]
        clouds = ["scan", "moved"]
        [crop.holed]
        cloud = "both"
        sphere = [[20, 20, 0], 5]
        outside = true
        [keep_where.solid]
        cloud = "holed"
        condition = "opacity > 0.1"
        [drop_invalid.sound]
        cloud = "solid"
        [drop_floaters.clean]
        cloud = "sound"
        strength = 2
        [limit_sh_degree.matte]
        cloud = "clean"
        degree = 0
        [decimate.fewer]
        cloud = "matte"
        fraction = 0.5
    """)
    assert status == 0, err
    moved = sf.transform(
        sf.open_cloud("other.spz"), scale=2, rotate=(0, 0, 90), translate=(1.5, 0, 0)
    )
    cloud = sf.merge_clouds([sf.open_cloud("scan.ply"), moved])
    cloud = sf.keep_where(sf.crop(cloud, sphere=((20, 20, 0), 5), outside=True), "opacity > 0.1")
    cloud = sf.limit_sh_degree(sf.drop_floaters(sf.drop_invalid(cloud), strength=2), 0)
    sf.write_cloud(sf.decimate(cloud, fraction=0.5), "python/a.ply", order="morton")
    assert contents("out") == contents("python")


def test_terrain_steps_give_the_bytes_of_their_functions(run):
    status, _, err = run("""
        [open_terrain.stored]
        path = "out/land.zarr"
        [write_terrain.part]
        field = "stored"
        destination = "out/part.r16"
        window = [2, 3, 33, 33]
        tile_size = 17
        [noise.waves]
        x = { start = 0, stop = 4, num = 65 }
        y = { start = -1, stop = 1, num = 40 }
        seed = 3
        [quantize.land]
        values = "waves"
        domain = { min = -50, max = 50, step = 5 }
        method = "nearest"
        [write_terrain.land]
        field = "land"
        destination = "out/land.zarr"
    """)
    assert status == 0, err
    waves = sf.noise(np.linspace(0, 4, 65), np.linspace(-1, 1, 40), seed=3)
    sf.write_terrain(
        sf.quantize(waves, sf.Domain(-50, 50, step=5), method="nearest"), "python/land.zarr"
    )
    stored = sf.open_terrain("python/land.zarr")
    sf.write_terrain(stored, "python/part.r16", window=(2, 3, 33, 33), tile_size=17)
    assert contents("out") == contents("python")


@pytest.mark.parametrize("with_store", [False, True])
def test_outputs_share_one_sort_and_keep_their_bytes(with_store, run, folder):
    # Equal positions make the order of ties matter.
    source = scan(3000)
    source["position"][1000:1600] = source["position"][0]
    sf.write_cloud(source, "scan.ply", overwrite=True)
    names = ["a.compressed.ply", "web/lod-meta.json", "unsorted.ply", *["a.zarr"] * with_store]
    status, _, err = run(
        OPEN
        + '[keep_where.solid]\ncloud = "scan"\ncondition = "opacity > 0.3"\n'
        + '[limit_sh_degree.matte]\ncloud = "solid"\ndegree = 0\n'
        + '[decimate.fewer]\ncloud = "solid"\ncount = 500\n'
        + writes("solid", *names)
        + writes("matte", "matte.sog")
        + writes("fewer", "fewer.splat")
    )
    assert status == 0, err
    assert err.count("Sorting: done") == 1, err

    solid = sf.keep_where(sf.open_cloud("scan.ply"), "opacity > 0.3")
    for name in names:
        dropped = sf.write_cloud(solid, f"python/{name}").dropped["where"]
    sf.write_cloud(sf.limit_sh_degree(solid, 0), "python/matte.sog")
    sf.write_cloud(sf.decimate(solid, count=500), "python/fewer.splat")
    assert contents("out") == contents("python")
    assert err.count(f"dropped {dropped:,} by where") == len(names) + 2
    assert not leftovers(folder)


def test_a_filter_after_the_fork_gets_its_own_sort(run):
    crop = '[crop.part]\ncloud = "scan"\nbox = [[0, 0, 0], [9, 9, 9]]\n'
    outputs = writes("scan", "all.zarr") + writes("part", "part.compressed.ply")
    assert run(OPEN + crop + outputs).status == 0
    part = sf.crop(sf.open_cloud("scan.ply"), box=((0, 0, 0), (9, 9, 9)))
    sf.write_cloud(part, "part.compressed.ply")
    assert Path("out/part.compressed.ply").read_bytes() == Path("part.compressed.ply").read_bytes()


def test_a_step_that_computes_runs_once_for_all_its_outputs(run):
    fewer = '[decimate.fewer]\ncloud = "scan"\ncount = 500\n'
    status, _, err = run(OPEN + fewer + writes("fewer", "a.ply", "a.spz"))
    assert (status, err.count("Merging: done")) == (0, 1)


def test_a_glob_takes_in_the_outputs_that_it_will_match(run):
    sf.write_cloud(scan(100), "out/there.ply")
    joined = '[open_cloud.all]\npaths = "out/*.ply"\n' + writes("all", "all.zarr")
    text = joined + OPEN + writes("scan", "a.ply", "b.ply")
    assert "[write_cloud.all.zarr] 6,100 splats" in run(text, "--dry-run").out
    assert run(text).status == 0
    assert sf.open_cloud("out/all.zarr").sizes["splat"] == 6100


def test_paths_are_relative_to_the_file(cli, folder):
    home = folder / "scans [2026]"
    sf.write_cloud(scan(100), home / "tiles/a.ply")
    resources = '[resources]\nscratch = "temp"\n'
    text = resources + OPEN.replace("scan.ply", "tiles/*.ply") + writes("scan", "a.ply")
    (home / "job.toml").write_text(text)
    assert (
        f"Scratch is in {Path(home.name, 'temp')}"
        in cli("run", f"{home.name}/job.toml", "--dry-run").out
    )
    assert cli("run", home / "job.toml").status == 0
    assert sorted(contents(home)) == ["job.toml", "out/a.ply", "tiles/a.ply"]


def test_flags_override_the_resources_table(run):
    table = '[resources]\nmemory = "1MB"\nscheduler = "nonsense://"\n'
    text = table + OPEN + writes("scan", "a.ply")
    assert "too small" in run(text, "--scheduler", "").err
    assert run(text, "--scheduler", "", "--memory", "1GB").status == 0


def test_a_cluster_writes_the_same_bytes(run, scheduler, folder):
    text = OPEN + writes("scan", "a.compressed.ply", "b.sog")
    assert run(text).status == 0
    local = contents("out")
    status, _, err = run(text, "--scheduler", scheduler, "--overwrite")
    assert (status, err.count("Sorting: done")) == (0, 1), err
    assert contents("out") == local
    plan = run(text, "--scheduler", scheduler, "--dry-run", "--connect").out
    assert "the cluster's 2 threads, and 1.6 GB per worker" in plan
    assert not leftovers(folder)


def test_strict_fails_on_a_finding_after_all_is_written(run):
    text = """
        [heightfield.land]
        width = 65
        height = 65
        [write_terrain.land]
        field = "land"
        destination = "land/tileset.json"
        [lod_stats.land]
        source = "land"
        destination = "audit"
        rules = { max_triangles_per_tile = 10 }
    """
    assert run(text, "--strict").status == 1
    assert "TooManyTriangles" in json.dumps(json.loads(Path("audit/stats.json").read_text()))
    assert run(text, "--overwrite").status == 0


def test_the_manual_lists_exactly_what_a_file_may_hold():
    """The format follows from signatures, so this is what notices when one of them changes it."""
    manual = (Path(__file__).parents[2] / "docs/pipelines.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (`[^|]+)\|([^|]*)\|$", manual, re.MULTILINE)
    listed = {name: [re.findall(r"\w+", cell) for cell in cells] for name, *cells in rows}
    actual = {name: [[], []] for name in functions()}
    for name, columns in actual.items():
        for option, parameter in parameters_of(functions()[name]).items():
            if option not in NOT_IN_FILES:
                columns[parameter.default is not parameter.empty].append(option)
    assert listed["convert_each"][1][-4:] == ["and", "those", "of", "write_cloud"]
    listed["convert_each"][1][-4:] = listed["write_cloud"][1]
    assert listed == actual
