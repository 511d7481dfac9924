"""One real capture in the real engine; benchmarks/publish.py has more of both."""

import json

import pytest

import splatflow as sf


def keep_finest_level(path):
    """Rewrite an index so that it leaves the engine no other level to draw."""
    meta = json.loads(path.read_text())
    nodes = [meta["tree"]]
    for node in nodes:
        nodes += node.get("children", [])
        if "lods" in node:
            node["lods"] = {level: rows for level, rows in node["lods"].items() if level == "0"}
    meta |= {"lodLevels": 1, "counts": meta["counts"][:1], "count": meta["counts"][0]}
    path.write_text(json.dumps(meta))


@pytest.mark.slow
def test_a_decimated_capture_streams_and_still_looks_like_its_source(tmp_path, real_data, engine):
    """The engine refines by one level every few frames, so on a slow machine the picture of the
    whole scene may be of any level. The finest is therefore drawn alone, where time plays no part.
    """
    cloud = sf.open_cloud(real_data / "splats/plant.splat")
    index = tmp_path / "web/lod-meta.json"
    sf.write_cloud(cloud, tmp_path / "source.ply")
    sf.write_cloud(sf.decimate(cloud, fraction=0.25), index, levels=3)
    view = engine.views(cloud.position.values)[0]
    source = engine.draw(tmp_path / "source.ply", *view)
    assert engine.covered(source) > 0.1
    # Dropping three splats in four at random gives 24 dB.
    assert engine.psnr(engine.draw(index, *view), source) > 31
    keep_finest_level(index)
    # The finest level gives 39 dB, and the next 35.
    assert engine.psnr(engine.draw(index, *view), source) > 37.5
