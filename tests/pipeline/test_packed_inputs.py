"""A streamed SOG that only becomes a PLY is decoded file by file, with no scratch."""

import json

import numpy as np
import pytest

import splatflow as sf
from splatflow.formats.sog.encode import encode_sog
from splatflow.formats.sog.streamed import LeafRows, LodMeta, LodNode, dump_lod_meta
from splatflow.splats.sources import sog
from splatflow.splats.writers import standard_ply
from tests.pipeline.scans import leftovers, tasks_planned, tasks_run
from tests.support.web_formats import load_ply, random_block

pytestmark = pytest.mark.slow

SCENE = "scene/lod-meta.json"
OPEN = f'[open_cloud.scan]\npaths = "{SCENE}"\n'


@pytest.fixture(scope="module")
def files():
    """Of unlike degrees and versions. The last is the environment."""
    kinds = [(0, 2), (3, 2), (8, 3), (0, 3), (0, 2)]
    return [
        encode_sog(random_block(300, coeffs, seed), version=version)
        for seed, (coeffs, version) in enumerate(kinds)
    ]


@pytest.fixture(autouse=True)
def scene(files, folder, monkeypatch):
    monkeypatch.setattr(sog, "rows_per_block", lambda _: 200)
    monkeypatch.setattr(standard_ply, "_DECODED_ROWS", 128)
    for number, own in enumerate(files):
        (folder / f"scene/{number}").mkdir(parents=True)
        for name, data in own.items():
            (folder / f"scene/{number}/{name}").write_bytes(data)
    box, runs = ((-3, -3, -3), (5, 5, 5)), [(0, 0, 300), (1, 9, 40), (1, 60, 240), (2, 0, 300)]
    leaves = tuple(LodNode(*box, lods={0: LeafRows(*run)}) for run in [*runs, (3, 0, 299)])
    *names, sky = (f"{number}/meta.json" for number in range(5))
    (folder / SCENE).write_bytes(dump_lod_meta(LodMeta(1, names, LodNode(*box, leaves), sky)))


def test_each_file_is_a_task_and_the_bytes_are_those_that_scratch_gives(cli, folder):
    plan, done = cli("convert", SCENE, "a.ply", "--dry-run").out, cli("convert", SCENE, "a.ply")
    assert tasks_planned(plan) == tasks_run(done.err) == {"Writing": 5}
    assert "no scratch" in plan.splitlines()[-1]
    sf.write_cloud(sf.open_cloud(SCENE), "b.ply")
    assert (folder / "a.ply").read_bytes() == (folder / "b.ply").read_bytes()
    second = sf.open_cloud("scene/1").sh_rest.values
    np.testing.assert_array_equal(load_ply("a.ply")["sh_rest"][300:340, :, :3], second[9:49])


@pytest.mark.parametrize(
    "rest",
    [
        'order = "morton"',
        "two_scales = true",
        '[write_cloud.other]\ncloud = "scan"\ndestination = "b.ply"',
    ],
)
def test_any_other_use_unpacks_first(rest, run):
    text = f'{OPEN}[write_cloud.out]\ncloud = "scan"\ndestination = "a.ply"\n{rest}'
    plan, done = run(text, "--dry-run").out, run(text)
    assert tasks_planned(plan) == tasks_run(done.err)
    assert tasks_run(done.err)["Unpacking"] == 29


def test_a_scene_that_is_given_an_origin_is_unpacked_first(cli, folder):
    for path in folder.glob("scene/*/meta.json"):
        meta = json.loads(path.read_bytes())
        meta["means"] |= {"mins": [13] * 3, "maxs": [13.001] * 3}
        path.write_text(json.dumps(meta))
    log = cli("convert", SCENE, "a.ply").err
    assert "given an origin" in log
    assert "Unpacking" in tasks_run(log)


def test_a_damaged_image_is_named_and_nothing_is_left(cli, folder):
    image = folder / "scene/3/quats.webp"
    image.write_bytes(image.read_bytes()[:-9])
    status, _, log = cli("convert", SCENE, "a.ply")
    assert status == 1
    assert "quats.webp of " in log
    assert "is cut short" in log
    assert not (folder / "a.ply").exists()
    assert not leftovers(folder)
