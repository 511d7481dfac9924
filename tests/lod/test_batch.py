"""AssetStats batch files."""

import json

import pytest

import splatflow as sf
from splatflow.pipeline.batch import read_batch
from tests.lod.assets import grid, levels_of, save
from tests.lod.test_hierarchies import group, model

BATCH = """{
  // Audit the plant. "Quotes" and /* other marks */ are fine here.
  "source": "../modèles 3D/root.asset",
  "destination": "résultats/today",
  "batch": [ ],
  "post": [
    {
      "type": "AssetStats",
      "properties": {
        "referenceScreenSize": 2000,
        "splitPointScreenCoverFurthesSplitMax": 0.1 // spelled so
      }
    },
    { "type": "Exit" }
  ]
}"""
SAVED = {
    "clean": BATCH.encode(),
    "byte-order mark and CRLF": BATCH.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": BATCH.encode("utf-16"),
    "backslashes": BATCH.replace("s/t", "s\\\\t").replace("D/r", "D\\\\r").encode(),
    "single backslashes": BATCH.replace("s/t", "s\\t").replace("./m", ".\\m").encode(),
    "the usual spelling": BATCH.replace("FurthesSplit", "FurthestSplit").encode(),
    "a trailing comma": BATCH.replace("0.1 ", "0.1,").encode(),
}


@pytest.mark.parametrize("variant", SAVED)
def test_a_batch_file_runs_as_written(tmp_path, cli, variant):
    files = {
        "jobs/batch.json": SAVED[variant],
        "modèles 3D/root.asset": {"entities": [group([10, 50], model("b.glb"), model("a.glb"))]},
        "modèles 3D/a.glb": grid(1),
        "modèles 3D/b.glb": grid(2),
    }
    assert cli("run", save(tmp_path, files)).status == 0
    (coarse, geometry), _ = levels_of(tmp_path / "jobs/résultats/today/stats.json")
    assert geometry["pixels"]["triangleMinEdge"]["mean"] == pytest.approx(241.4213562)
    assert [issue["id"] for issue in coarse["issues"]] == ["NearScreenCoverAtCoarsestLodTooBig"]


def batch(*post, **fields):
    return {"source": "a.glb", "destination": "out", "batch": [], "post": list(post)} | fields


def audit(**properties):
    return {"type": "AssetStats", "properties": properties}


def test_urls_keep_their_slashes_and_exit_ends_the_batch(tmp_path, cli):
    text = json.dumps(batch({"type": "Exit"}, audit(), source="s3://bucket/a.json")) + "// end"
    parsed = read_batch(save(tmp_path, {"batch.json": text.encode()}))
    assert (parsed.source, parsed.rules) == ("s3://bucket/a.json", None)
    assert "nothing to do" in cli("run", tmp_path / "batch.json").err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (batch({"type": "BuildOctree"}), "unknown command 'BuildOctree'"),
        (batch({"type": "Exit"}, {"type": "Assetstats"}), "Did you mean 'AssetStats'"),
        (batch({"type": "ASSETSTATS"}), "Did you mean 'AssetStats'"),
        (b"```json\n{}", "is not JSON"),
        (batch(batch=[{"type": "Export"}]), "unknown command 'Export'"),
        (batch(batch=[audit()]), "Move it to 'post'"),
        (batch(audit(referenceScreenSise=1)), "'referenceScreenSise'. Did you mean 'referenceScr"),
        (batch(audit(referenceFieldOfView=45)), "referenceFieldOfView is 45, but it is in radians"),
        (
            batch(audit(splitPointScreenCoverFurthesSplitMax="1")),
            "FurthesSplitMax must be a finite number, not '1'",
        ),
        (batch(audit(failOn="fault")), "Unknown failOn 'fault'. Did you mean 'faults'"),
        (batch(audit(), audit()), "2 AssetStats commands"),
        (batch(audit(), sauce="x"), "unknown key 'sauce'. Did you mean 'source'"),
        (batch(audit(), destination=3), "'destination' is 3"),
        (batch(audit(), source="C:\\data\\a.glb"), "Windows drive"),
        (batch("AssetStats"), "'post' must be a list"),
        ({"root": {}}, "is an asset, not a batch file"),
        (b'{\n  "source": "a" // no comma\n  "post": []}', "line 3, column 3"),
    ],
)
def test_a_mistake_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(sf.SplatflowError, match=r"batch\.json") as refusal:
        read_batch(save(tmp_path, {"batch.json": content}))
    assert message in str(refusal.value)
