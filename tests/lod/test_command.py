"""`splatflow lod-stats`, its two files, and files as people save them."""

import dataclasses
import gzip
import json
import math
import os
import re
import subprocess
import sys
import unicodedata

import pytest

import splatflow as sf
from tests.lod.assets import DISTANCE_PER_ERROR, grid, levels_of, save, tile, tileset
from tests.support.outside import absent, node_modules

OPEN_REPORT = """
const [modules, executablePath, url] = process.argv.slice(1);
(async () => {
  const browser = await require(modules + '/playwright-core').chromium.launch({
    executablePath,
    args: ['--disable-background-networking', '--host-resolver-rules=MAP * ~NOTFOUND'],
  });
  const page = await browser.newPage(), seen = { requests: [], messages: [] };
  page.on('request', (request) => seen.requests.push(request.url()));
  for (const kind of ['console', 'pageerror', 'dialog']) {
    page.on(kind, () => seen.messages.push(kind));
  }
  await page.goto(url);
  seen.text = await page.innerText('body');
  for (const query of ['script, img', 'svg .mark', 'svg .limit', '.map .fault']) {
    seen[query] = await page.locator(query).count();
  }
  console.log(JSON.stringify(seen));
  await browser.close();
})();
"""


def two_levels(first="a.glb", second="b.glb"):
    return tileset(tile(first, 4, tile(second, side=1), tile(second, side=3), side=3))


def test_stats_json(tmp_path, cli):
    flat = grid(1, rows=1, scale=[1, 0, 1])
    path = save(tmp_path, {"tileset.json": two_levels(), "a.glb": grid(2), "b.glb": flat})
    outcome = cli("lod-stats", path, tmp_path / "out", "--ignore", "BoundingVolumeTooLoose")
    (coarse, coarse_geometry), (fine, fine_geometry) = levels_of(tmp_path / "out/stats.json")
    distance = pytest.approx(4 * DISTANCE_PER_ERROR)

    def constant(value):
        return pytest.approx({"mean": value, "minValue": value, "maxValue": value})

    assert (coarse["minDistance"], coarse["maxDistance"]) == (distance, None)
    assert (fine["minDistance"], fine["maxDistance"]) == (0, distance)
    assert fine["lodNodeBounds"] == {"count": 2, "mean": 2, "minValue": 1, "maxValue": 3}
    assert fine_geometry["modelBounds"] == {"count": 2, "mean": 1, "minValue": 1, "maxValue": 1}
    assert (fine_geometry["triangleCount"], fine_geometry["degenerateTriangleCount"]) == (4, 4)
    assert coarse_geometry["triangleArea"] == constant(0.125)
    assert coarse_geometry["pixels"] == {
        "screenDistance": distance,
        "triangleArea": constant(0.125 * 4**2),
        "triangleMinEdge": constant(0.5 * 4),
        "triangleMaxEdge": constant(math.sqrt(0.5) * 4),
    }
    assert "issues" not in coarse
    assert "issues" not in fine, "the range does not apply to the coarsest transition"
    assert [(issue["id"], issue["severity"], [*issue]) for issue in coarse_geometry["issues"]] == [
        ("TriangleMeanMaxEdgeTooSmall", 0, ["id", "severity", "what"]),
        ("TooLittleTriangleIncrease", 0, ["id", "severity", "what"]),
    ]
    weights = outcome.out.split("\n\n")[-2]
    assert [line.split()[:3] for line in weights.splitlines()] == [
        ["level", "tiles", "triangles"], ["0", "1", "8"], ["1", "2", "4"],
    ]  # fmt: skip


def test_exit_status_flags_and_overwriting(tmp_path, cli):
    path = save(tmp_path, {"tileset.json": two_levels(), "a.glb": grid(2), "b.glb": grid(2)})
    assert cli("lod-stats", path, tmp_path).status == 0
    assert "--overwrite" in cli("lod-stats", path, tmp_path).err
    (tmp_path / "stats.json").unlink()
    strict = ["lod-stats", tmp_path, tmp_path, "--overwrite", "--strict"]
    assert cli(*strict).status == 1
    earlier = (tmp_path / "stats.json").read_bytes()
    loose = ["--split-point-screen-cover-min", 0, "--split-point-min-triangle-edge-length", 2]
    loose += ["--max-volume-to-content-ratio", 4]
    wrong = cli(*strict, "--reference-field-of-view", 60)
    assert (wrong.status, "--reference-field-of-view is 60" in wrong.err) == (2, True)
    assert (tmp_path / "stats.json").read_bytes() == earlier
    assert cli(*strict, *loose).status == 0
    names = ["a.glb", "b.glb", "report.html", "stats.json", "tileset.json"]
    assert sorted(entry.name for entry in tmp_path.glob("[!.]*")) == names


def test_every_limit_has_a_flag(tmp_path, cli):
    defaults = dataclasses.asdict(sf.LodRules())
    values = {name: value * 1.25 for name, value in defaults.items() if isinstance(value, float)}
    flags = [f"--{name.replace('_', '-')}={value!r}" for name, value in values.items()]
    cli("lod-stats", save(tmp_path, {"a.glb": grid()}), tmp_path, *flags)
    stored = json.loads((tmp_path / "stats.json").read_text())["properties"]
    assert list(stored.values())[: len(values)] == list(values.values())


def test_a_fresh_process_imports_no_xarray_and_finds_accents_in_an_ascii_locale(tmp_path):
    path = save(tmp_path, {"tileset.json": tileset(tile("é.glb")), "é.glb": grid()})
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    program = (
        "import sys; from splatflow.cli import main, process; "
        "process.prepare(); main.main(); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, "lod-stats", path, tmp_path]
    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | ascii_locale)
    assert b"No findings." in done.stdout
    modules = set(done.stdout.decode().split())
    assert not modules & {"xarray", "pandas", "dask.array", "zarr", "distributed", "fsspec"}


def test_the_report_in_a_browser(tmp_path, cli, chromium):
    if not (node_modules() / "playwright-core").is_dir():
        absent("playwright-core is not installed: set SPLATFLOW_NODE_MODULES")
    script, image = "<script>alert(1)</script>.glb", "\"'><img src=x onerror=alert(2)>{{7*7}}.glb"
    root = tile(script, 4, tile(script, 2, tile(image)))
    path = save(tmp_path, {"<img src=y>.json": tileset(root), script: grid(4)})
    cli("lod-stats", path, tmp_path / "out")
    url = (tmp_path / "out/report.html").as_uri()
    command = ["node", "-e", OPEN_REPORT, node_modules().resolve(), chromium, url]
    seen = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (seen["requests"], seen["messages"], seen["script, img"]) == ([url], [], 0)
    assert min(seen["svg .mark"], seen["svg .limit"]) >= 8
    assert seen[".map .fault"] == 1
    for text in (script, image, "<img src=y>.json", "What to change", "incomplete"):
        assert text in seen["text"]


def test_a_name_cannot_drive_the_terminal(tmp_path, cli):
    path = save(tmp_path, {"tileset.json": tileset(tile("%1b[2J\ud800.glb"))})
    assert "\\x1b[2J\\ud800.glb" in cli("lod-stats", path, tmp_path / "out").out


FIRST, SECOND = "niveau élevé/a.glb", "tiles/b.glb"
CLEAN = json.dumps(two_levels(FIRST, SECOND), indent=1, ensure_ascii=False)
SAVED = {
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "backslashes": CLEAN.replace("/", "\\\\").encode(),
    "single backslashes": CLEAN.replace("/", "\\").encode(),
    "percent-encoded": CLEAN.replace("niveau élevé", "./niveau%20%C3%A9lev%C3%A9").encode(),
    "query strings": CLEAN.replace(".glb", ".glb?v=1#part").encode(),
    "the old url key": CLEAN.replace('"uri"', '"url"').encode(),
    "comments": f"// made by hand\n{CLEAN[:-2]}, /* the end */\n}}".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("variant", [*SAVED, "decomposed accents"])
def test_a_tileset_as_people_save_it(tmp_path, cli, variant):
    results = []
    for folder, text in (("clean", CLEAN.encode()), ("mes données", SAVED.get(variant))):
        first = FIRST if text else unicodedata.normalize("NFD", FIRST)
        files = {"tileset.json": text or CLEAN.encode(), first: grid(2), SECOND: grid(3)}
        cli("lod-stats", save(tmp_path / folder, files), tmp_path / folder / "out")
        # The bytes of a view include the tileset's own, which depend on how it is saved.
        stats = tmp_path / folder / "out/stats.json"
        sizes = r'(?<="bytes": )\d+|(?<="share": )[-.\d]+|[.\d]+(%| kB| bytes)'
        stats.write_text(re.sub(sizes, "0", stats.read_text()))
        results.append(levels_of(stats))
    assert [geometry["triangleCount"] for _, geometry in results[1]] == [8, 36]
    assert results[0] == results[1]
