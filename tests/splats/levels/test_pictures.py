"""One real capture in the real engine; benchmarks/publish.py has more of both."""

import splatflow as sf


def test_a_decimated_capture_streams_and_still_looks_like_its_source(tmp_path, real_data, engine):
    """One picture judges both steps. Dropping three splats in four at random gives 24 dB.

    The engine refines by one level every few frames, and where frames are slow the picture is taken
    before it has. So the limit is one that the coarsest, a sixteenth of the source, must meet.
    """
    cloud = sf.open_cloud(real_data / "splats/plant.splat")
    sf.write_cloud(cloud, tmp_path / "source.ply")
    sf.write_cloud(sf.decimate(cloud, fraction=0.25), tmp_path / "web/lod-meta.json", levels=3)
    view = engine.views(cloud.position.values)[0]
    source = engine.draw(tmp_path / "source.ply", *view)
    assert engine.covered(source) > 0.1
    assert engine.psnr(engine.draw(tmp_path / "web/lod-meta.json", *view), source) > 31
