"""`compare` gives scores that can be worked out, from views that suit the scene."""

import base64
import io
import json
import re

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import splatflow as sf
from splatflow.splats.quality.metrics import Score
from tests.splats.edits.scenes import UTM, georeferenced
from tests.splats.reference import SH_C0, save_ply
from tests.splats.render.scenes import globe, lawn


def brighter(cloud, step):
    return cloud.assign(sh_dc=cloud.sh_dc + np.float32(step / SH_C0))


@pytest.mark.parametrize("size", [64, (400, 64)])
def test_empty_background_does_not_flatter_the_score(size):
    # An error of 0.05 in every pixel is 26.02 dB. The rim, which is half clear, has less.
    assert 26 < sf.compare(globe(), brighter(globe(), 0.05), size=size).psnr < 27


def test_ssim_is_that_of_scikit_image():
    metrics = pytest.importorskip("skimage.metrics")
    random = np.random.default_rng(0)
    a = random.uniform(size=(3, 10, 12)).repeat(4, 1).repeat(4, 2).astype(np.float32)
    b = (a + random.normal(0, 0.1, a.shape)).astype(np.float32)
    paper = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    expected = metrics.structural_similarity(a, b, channel_axis=0, **paper)
    inner = np.pad(np.ones((30, 38), bool), 5)
    assert Score.of(a, b, inner).ssim == pytest.approx(expected, abs=1e-4)


def test_fewer_splats_score_lower_on_any_resources(scheduler):
    cloud = globe()
    others = [sf.decimate(cloud, fraction=share).compute() for share in (0.5, 0.25, 0.1)]
    found = xr.concat([sf.compare(cloud, other, size=64) for other in others], "share")
    assert (found.psnr.diff("share") < -1).all()
    assert (found.ssim.diff("share") < 0).all()
    assert found["count"][2].values.tolist() == [3000, 300]
    again = sf.compare(
        cloud.chunk(splat=700), others[0], size=64, resources=sf.Resources(scheduler=scheduler)
    )
    xr.testing.assert_equal(again, found.isel(share=0))


def test_an_object_is_circled_and_a_site_is_seen_from_near_too():
    around = sf.compare(globe(), globe(), size=32)
    assert (around.psnr, around.ssim) == (100, 1)
    assert len({tuple(signs) for signs in np.sign(around.eye.values[:, ::2])}) == 4
    site = georeferenced(lawn(150))
    over = sf.compare(site, site, size=64)
    distances = np.linalg.norm(over.eye - over.target, axis=1)
    assert distances.max() > 3.9 * distances.min()
    assert (np.ptp(over.target.values[4:, :2], axis=0) > 10).all()
    assert (over.eye[:, 2] > UTM[2]).all()


def test_origins_are_honoured_and_clouds_apart_are_refused():
    cloud = georeferenced(globe())
    same = sf.transform(cloud, translate=(8, 0, 0)).assign_coords(origin=cloud.origin - [8, 0, 0])
    assert sf.compare(cloud, same, size=32).psnr > 60
    with pytest.warns(sf.SplatflowWarning, match="no origin in the second cloud"):
        assert sf.compare(cloud, globe(), size=32).psnr == 100
    with pytest.raises(sf.SplatflowError, match=r"do not overlap.*\(-1\.\d+, .*\(48\.\d+, "):
        sf.compare(globe(), sf.transform(globe(), translate=(50, 0, 0)))
    with pytest.raises(sf.SplatflowError, match="EPSG:32651 and EPSG:2056"):
        sf.compare(cloud, cloud.assign_attrs(crs="EPSG:2056"))
    placed = globe().assign_coords(origin=("axis", [4e6, 3e6, 4e6])).assign_attrs(crs="EPSG:4978")
    with pytest.raises(sf.SplatflowError, match="stands on the globe, in EPSG:4978"):
        sf.compare(globe(), placed)


def test_the_command_its_status_and_its_report(cli, tmp_path):
    a = save_ply(globe(), tmp_path / "a.ply")
    b = save_ply(brighter(globe(), 0.05), tmp_path / "b&amp;'.ply")
    report, both = tmp_path / "report.html", ("compare", a, b, "--size", 48)
    done = cli(*both, "--json", "--report", report, "--min-psnr", 25)
    found = json.loads(done.out)
    assert (done.status, found["a"]["count"], found["b"]["bytes"]) == (0, 3000, b.stat().st_size)
    failed = cli(*both, "--min-psnr", 30)
    assert failed.status == 1
    assert f"{found['psnr']:.2f} dB is below 30 dB" in failed.err
    assert "already exists" in cli(*both, "--report", report).err

    page = report.read_text(encoding="utf-8")
    assert "b&amp;amp;&#39;.ply" in page
    worst = min(view["psnr"] for view in found["views"])
    assert re.search(r"<h3>View \d+: (\S+) dB", page)[1] == f"{worst:.2f}"
    first, second, difference = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), int)
        for text in re.findall(r'base64,([^"]+)', page)[:3]
    )
    assert difference.max() == 51
    np.testing.assert_allclose(difference, 4 * abs(first - second), atol=4)
