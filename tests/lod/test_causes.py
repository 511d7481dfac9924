"""A sound tileset is quiet, and each way to spoil it is named first."""

import json
import re

import numpy as np
import pytest

import splatflow as sf
from tests.lod.assets import (
    Model,
    Quadtree,
    feature_table,
    image,
    legacy,
    one_tile,
    save,
    square,
    tile,
    tileset,
)

# East, north and up at 0° N, 45° E, on the ellipsoid.
C = 0.5**0.5
ON_EARTH = [-C, C, 0, 0, 0, 0, 1, 0, C, C, 0, 0, 6378137 * C, 6378137 * C, 0, 1]


def top_error(tree):
    tree.json["geometricError"] = 3


def empty_parent(tree):
    del tree.tiles["r2"]["content"]
    tree.tiles["r2"]["geometricError"] = 0.1


def strayed(tree):
    tree.tiles["r1"]["children"][0] = tree.branch("r10", 0, 0, 200, 1)


def loose(tree):
    for each in tree.tiles.values():
        each["boundingVolume"] = tree.tiles["r"]["boundingVolume"]


def no_error(tree):
    del tree.tiles["r3"]["geometricError"]


def no_top_error(tree):
    del tree.json["geometricError"]


def zero_error(tree):
    tree.tiles["r"]["geometricError"] = 0


def skipped(tree):
    tree.tiles["r0"]["geometricError"] = 100


def fan_out(tree):
    del tree.tiles["r"]["content"]
    tree.tiles["r"]["geometricError"] = 200
    tree.tiles["r"]["children"] = [
        tree.branch(f"b{index}", index % 11 * 70, index // 11 * 70, 70, 1) for index in range(121)
    ]


def leaf_of(content):
    return lambda tree: tree.files.update({"r00.glb": content})


def points(count):
    positions = np.random.default_rng(0).integers(0, 2**16, (count, 3), "u2")
    table = feature_table(
        POINTS_LENGTH=count,
        POSITION_QUANTIZED=positions,
        QUANTIZED_VOLUME_OFFSET=[0, 0, 0],
        QUANTIZED_VOLUME_SCALE=[200, 200, 1],
    )
    return legacy(b"pnts", *table)


def splats(count, low, high, **node):
    """In a compression that is not known, so that the accessor's box stands for them."""
    model = Model()
    accessor = {"componentType": 5126, "count": count, "type": "VEC3", "min": low, "max": high}
    model.mesh(model.append("accessors", accessor), mode=0, **node)
    packing = {"EXT_gaussian_splatting_new": {"bufferView": model.view(b"new")}}
    extensions = {"KHR_gaussian_splatting": {"extensions": packing}}
    model.json["meshes"][0]["primitives"][0]["extensions"] = extensions
    return model.glb()


def same_texture(tree):
    picture = image(256, noisy=True)
    tree.files["r0.glb"] = square(0, 0, 400, images=[picture])
    tree.files["fine.glb"] = square(0, 0, 400, 16, [picture])
    tree.tiles["r0"]["children"] = [tile("fine.glb", side=400)]


# The rule, whether it is a fault, the tile to name, and words that its finding must have.
SPOILED = [
    (top_error, "TilesetErrorTooSmall", True, "r.glb", "an error of 3,"),
    (empty_parent, "EmptyTileErrorTooSmall", True, "tileset.json#root/2", "an error of 0.1,"),
    (strayed, "ContentOutsideAncestorVolume", True, "r10.glb", "by 400 outside r1.glb"),
    (no_error, "GeometricErrorAbsent", True, "r3.glb", "the tile has none"),
    (no_top_error, "GeometricErrorAbsent", True, "r.glb", "at the top level"),
    (zero_error, "ZeroGeometricErrorWithChildren", True, "r.glb", "requests from 2 to"),
    (skipped, "GeometricErrorNotDecreasing", True, "r0.glb", "100 against 20"),
    (leaf_of(square(0, 0, 200, images=["gone.png"])), "MissingContent", True, "r00.glb", "gone"),
    (leaf_of(square(0, 0, 200, images=[b"?" * 99])), "DamagedTexture", True, "r00.glb", "not PNG"),
    (loose, "BoundingVolumeTooLoose", False, "r00.glb", "up to 4 times as wide"),
    (fan_out, "TooManyChildren", False, "tileset.json#root", "121 children"),
    (leaf_of(points(500_001)), "TooManyPointsInTile", False, "r00.glb", "500,001"),
    (
        leaf_of(splats(500_001, [0, 0, 0], [200, 200, 1])),
        "TooManySplatsInTile",
        False,
        "r00.glb",
        "500,001",
    ),
    (leaf_of(square(0, 0, 200, primitives=51)), "TooManyDrawCallsInTile", False, "r00.glb", "(51)"),
    (
        leaf_of(square(0, 0, 200, images=[image(4096)])),
        "TexturesTooLarge",
        False,
        "r00.glb",
        "67.1 MB",
    ),
    (same_texture, "TexturesNotReduced", False, "r0.glb", "are textures"),
]


def audit(cli, tree, folder, *flags):
    outcome = cli("lod-stats", tree.save(folder), folder / "out", "--overwrite", *flags)
    return outcome, json.loads((folder / "out/stats.json").read_text())


@pytest.mark.parametrize("transform", [None, ON_EARTH])
def test_a_sound_tileset_has_no_finding(tmp_path, cli, transform):
    tree = Quadtree(4, images=[image(64)])
    tree.tiles["r"]["transform"] = transform
    outcome, stats = audit(cli, tree, tmp_path / "quay", "--fail-on", "any")
    assert (outcome.status, stats["causes"]) == (0, [])
    assert outcome.out.startswith("quay/tileset.json: No findings.")
    assert "<h1>LOD audit of quay/tileset.json" in (tmp_path / "quay/out/report.html").read_text()


@pytest.mark.parametrize(
    ("spoil", "rule", "fault", "name", "words"), SPOILED, ids=[row[1] for row in SPOILED]
)
def test_the_cause_comes_first(tmp_path, cli, spoil, rule, fault, name, words):
    tree = Quadtree()
    # An error that draws advice of its own, on the Earth, where no box follows the world's axes.
    tree.tiles["r"] |= {"geometricError": 20, "transform": ON_EARTH}
    spoil(tree)
    outcome, stats = audit(cli, tree, tmp_path, "--fail-on", "faults")
    first, *others = stats["causes"]
    assert (first["ids"], first["fault"], outcome.status) == ([rule], fault, fault)
    assert not any(cause["fault"] for cause in others)
    assert first["worst"][0].startswith(name)
    assert words in " ".join([first["summary"], *first["worst"], first["advice"]])
    assert outcome.out.splitlines()[2].startswith(f"1. {'Fault' if fault else 'Advice'}: {rule}")
    marks = re.findall(
        r'class="(fault|advice)" d="[^"]+"><title>([^:]*): (\w+)',
        (tmp_path / "out/report.html").read_text(),
    )
    assert ("fault" if fault else "advice", name, rule) in marks


@pytest.mark.parametrize(
    ("spoil", "failing"),
    [
        (top_error, ["faults", "strict", "any"]),
        (lambda tree: tree.tiles["r"].update(geometricError=20), ["strict", "any"]),
        (leaf_of(square(0, 0, 200, primitives=51)), ["strict", "any"]),
    ],
)
def test_what_fails_and_what_is_ignored(tmp_path, cli, spoil, failing):
    spoil(tree := Quadtree())
    stats = sf.lod_stats(tree.save(tmp_path)).compute()
    for fail_on in ("never", "faults", "strict", "any"):
        (finding,) = sf.check_lod(stats, sf.LodRules(fail_on=fail_on))
        assert finding.fails == (fail_on in failing)
    assert audit(cli, tree, tmp_path, "--strict")[0].status == ("strict" in failing)
    outcome, written = audit(cli, tree, tmp_path, "--fail-on", "any", "--ignore", finding.id)
    assert (outcome.status, written["causes"]) == (0, [])
    assert sf.check_lod(stats, sf.LodRules(ignore=finding.id)) == []


@pytest.mark.parametrize(
    ("rules", "flags", "status"),
    [
        ("", [], 0),
        ("", ["--fail-on", "faults"], 1),
        ('fail_on = "faults", cameras = [[0, 0, 90.5]]', [], 1),
        ('fail_on = "faults", ignore = ["TilesetErrorTooSmall"]', ["--strict"], 1),
        ('ignore = ["TilesetErrorTooSmall"]', ["--fail-on", "any"], 1),
    ],
)
def test_a_pipeline_fails_by_its_file_or_its_flags(tmp_path, cli, rules, flags, status):
    top_error(tree := Quadtree(2, primitives=51))
    step = f'[lod_stats.a]\nsource = "{tree.save(tmp_path).name}"\ndestination = "out"\n'
    (tmp_path / "job.toml").write_text(f"{step}rules = {{ {rules} }}")
    assert cli("run", tmp_path / "job.toml", *flags).status == status
    views = json.loads((tmp_path / "out/stats.json").read_text())["views"]
    assert (views[0]["eye"] == [0, 0, 90.5]) == ("cameras" in rules)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ignore", "MissingContent,texturestoolarge"], "Did you mean 'TexturesTooLarge'"),
        (["--camera", "1,2"], "--camera has (1.0, 2.0). A camera is 3"),
        (["--camera", "1,2,nan"], "finite"),
        (["--camera", "1;2;3"], "not numbers"),
        (["--camera", "1,2,3,1,2,3"], "eye is at its target"),
        (
            ["--geographic-camera", "47,122,300"],
            "--geographic-camera has (47.0, 122.0, 300.0), with",
        ),
    ],
)
def test_a_bad_flag_is_refused_by_name(tmp_path, cli, flags, message):
    outcome = cli("lod-stats", tmp_path, tmp_path, *flags)
    assert (outcome.status, message in outcome.err) == (2, True)


def test_a_finding_that_follows_from_another_is_filed_under_it(tmp_path):
    zero_error(tree := Quadtree())
    cause, consequence = sf.check_lod(sf.lod_stats(tree.save(tmp_path)))
    assert (consequence.id, consequence.fault) == ("GeometricErrorNotDecreasing", False)
    assert (cause.rank, consequence.rank) == (1, 1)
    assert cause.id in consequence.advice


def test_causes_are_ranked_by_their_share_of_a_view(tmp_path):
    for calls, side, first in (
        (128, 4096, "TooManyDrawCallsInTile"),
        (51, 8192, "TexturesTooLarge"),
    ):
        path = Quadtree(2, primitives=calls, images=[image(side)]).save(tmp_path)
        assert {f.id for f in sf.check_lod(sf.lod_stats(path)) if f.rank == 1} == {first}


def test_following_the_advice_ends_the_findings_at_the_stated_cost(tmp_path, cli):
    tree = Quadtree(4)
    for name, each in tree.tiles.items():
        each["geometricError"] *= 3 * (1 < len(name) < 4) or 1
    (cause,) = audit(cli, tree, tmp_path)[1]["causes"]
    factors = dict(re.findall(r"level (\d)'s(?: geometric error)? by ([.\d]+)", cause["advice"]))
    assert (cause["advice"].split()[0], list(factors)) == ("Divide", ["1", "2"])
    for name, each in tree.tiles.items():
        each["geometricError"] /= float(factors.get(str(len(name) - 1), 1))
    view, requests = re.search(
        r"'(.*?)' that takes requests from \d+ to (\d+)", cause["advice"].partition("view")[2]
    ).groups()
    stats = sf.lod_stats(tree.save(tmp_path)).compute()
    assert sf.check_lod(stats) == []
    assert {each.name: each.cost.requests for each in sf.view_costs(stats)}[view] == int(requests)


@pytest.mark.parametrize("seed", range(6))
def test_no_level_is_told_both_to_multiply_and_to_divide(tmp_path, seed):
    random = np.random.default_rng(seed)
    tree = Quadtree(4, cells=int(random.choice([2, 8, 30])))
    by_level = np.exp(random.uniform(-1.5, 1.5, 5))
    for name, each in tree.tiles.items():
        each["geometricError"] *= by_level[len(name)] * np.exp(random.normal(0, 0.2 * seed))
    found = sf.check_lod(sf.lod_stats(tree.save(tmp_path)))
    orders = {
        (f.level, verb) for f in found for verb in re.findall("multiply|divide", f.advice.lower())
    }
    assert found
    assert len(orders) == len(dict(orders))


def test_sparse_content_and_slivers_are_no_faults(tmp_path):
    """Four huts far apart under an empty root, and a cell at the rim that holds little."""
    tree = Quadtree(2)
    tree.files["r3.glb"] = square(400, 400, 20)
    assert sf.check_lod(sf.lod_stats(tree.save(tmp_path))) == []
    huts = [tree.branch(f"h{index}", 260 * index, 260 * index, 10, 1) for index in range(4)]
    tree.json["root"] = tile(None, 2, *huts, side=800, refine="ADD")
    assert sf.check_lod(sf.lod_stats(tree.save(tmp_path))) == []


def test_a_tileset_of_splats_is_counted_as_splats(tmp_path, cli):
    def node(name, x, side, *children):
        half = side / 2
        files[name] = splats(
            1000, [-half, -5, -half], [half, 5, half], translation=[x + half, 0, -half]
        )
        volume = {"box": [x + half, half, 0, half, 0, 0, 0, half, 0, 0, 0, 5]}
        return tile(name, 10 * bool(children), *children, boundingVolume=volume)

    files = {}
    root = node("r.glb", 0, 100, node("a.glb", 0, 50), node("b.glb", 50, 50))
    path = save(
        tmp_path, {"tileset.json": tileset(root | {"transform": ON_EARTH}, up=None)} | files
    )
    outcome = cli("lod-stats", path, tmp_path / "out", "--fail-on", "any")
    whole = json.loads((tmp_path / "out/stats.json").read_text())["views"][0]
    assert (outcome.status, whole["splats"], whole["points"]) == (0, 2000, 0)
    assert "points" not in outcome.out


def test_splats_that_declare_no_box_are_still_counted(tmp_path):
    stats = one_tile(tmp_path, splats(7, 0, 0).replace(b'"min"', b'"low"'))
    assert (stats.splat_count[0], sf.check_lod(stats)) == (7, [])


def test_our_own_outputs_have_no_fault(tmp_path, cli):
    for name, flags in (
        ("wide", ["--size", "700x130"]),
        ("flat", ["--size", "300x300", "--max", 1]),
    ):
        path = tmp_path / name / "tileset.json"
        assert (
            cli("terrain", path, "--seed", 1, "--min", 0, "--max", 900, "--step", 1, *flags).status
            == 0
        )
        assert cli("lod-stats", path, tmp_path / name / "out", "--fail-on", "faults").status == 0


def test_statistics_that_lack_a_column_must_be_measured_again(tmp_path):
    stats = sf.lod_stats(Quadtree(1).save(tmp_path)).compute()
    for name in ("tile_implicit", "tile_aligned_low"):
        with pytest.raises(sf.SplatflowError, match=f"needs {name}, .* Measure the asset again"):
            sf.check_lod(stats.drop_vars(name))
