import json
import tracemalloc

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.datasets import from_dataset, to_dataset
from splatflow.splats.levels.decimation import reducing
from splatflow.splats.levels.refit import fitting, pieces
from splatflow.splats.levels.refit.regrouping import shared_out
from splatflow.splats.levels.refit.viewing import Viewing, Views
from tests.splats.levels.scenes import block_of, cloud_of, files_under
from tests.splats.scene import places
from tests.support import traps
from tests.support.jobs import planned
from tests.support.outputs import contents, visible
from tests.support.web_formats import save_ply

slow = pytest.mark.slow


def ball(count, coeffs=0, seed=0):
    """Return a chequered ball of radius 1, whose splats overlap and shine."""
    rng = np.random.default_rng(seed)
    position = rng.normal(size=(count, 3))
    position /= np.linalg.norm(position, axis=1, keepdims=True)
    block = {
        "position": position * rng.uniform(0.97, 1, (count, 1)),
        "log_scale": np.log(2.2 / np.sqrt(count)) + rng.uniform(-0.8, 0.4, (count, 3)),
        "rotation": rng.normal(size=(count, 4)),
        "sh_dc": np.sign(np.sin(7 * position)).prod(axis=1, keepdims=True) * [1.4, 0.6, -1.2],
        "opacity_logit": rng.uniform(-1, 3, count),
    }
    block |= {"sh_rest": rng.normal(0, 0.1, (count, 3, coeffs))} if coeffs else {}
    return {name: np.float32(values) for name, values in block.items()}


def briefly(cloud, effort=0.6, resources=None, **target):
    return to_dataset(reducing(from_dataset(cloud), effort=effort, **target).run(resources))


def psnr(original, copy, size=256):
    return float(sf.compare(original, copy, size=size, up="-y").psnr)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(fitting, "_WORK_PER_SPLAT", fitting._WORK_PER_SPLAT // 2)


def test_shares_meet_the_total_within_their_limits():
    wants, limits = np.array([1e-9, 1, 3, 1000.0]), np.array([50, 50, 50, 10])
    assert shared_out(51, wants, limits).tolist() == [1, 10, 30, 10]
    assert shared_out(160, wants, limits).tolist() == limits.tolist()
    assert shared_out(4, wants, limits).tolist() == [1, 1, 1, 1]


def test_a_small_room_gets_more_views_than_its_share_of_sightlines():
    random = np.random.default_rng(0)
    lines = random.uniform(-1, 1, (500, 2, 3)) * np.array([[1, 1, 0], [5, 5, 1]])
    lines[:25] = 0.3 * lines[:25] + (40, 0, 0)
    viewing = Viewing("", np.array([[-5, -5, -1], [42, 5, 1]]), 1.0, sightlines=lines, cell=0.1)
    views = Views(viewing, lines[:, 1], np.full(500, 0.1), lines, 1e4, random)
    eyes = np.array([views.next().eye for _ in range(400)])
    inside = eyes[abs(eyes).max(axis=1) < 45]
    assert (inside[:, 0] > 30).mean() > 1.7 * 25 / 500


@pytest.mark.parametrize(
    ("name", "more"), [("out.sog", []), ("out/lod-meta.json", ["--levels", "1"])]
)
def test_it_is_refused_where_nothing_is_merged(cli, tmp_path, name, more):
    source = save_ply(ball(100), tmp_path / "ball.ply")
    code, _, err = cli("convert", source, tmp_path / name, "--refit", *more)
    assert code
    assert "nothing to refit" in err
    assert [path.name for path in tmp_path.iterdir()] == ["ball.ply"]
    assert "--refit needs --decimate" in cli("info", source, "--refit")[2]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("out.sog", ["--decimate", "25%"]),
        ("out/lod-meta.json", ["--levels", "3"]),
        ("out/tileset.json", []),
    ],
)
def test_a_dry_run_tells_the_time(cli, tmp_path, name, more):
    source = save_ply(ball(9000), tmp_path / "ball.ply")
    code, out, _ = cli("convert", source, tmp_path / name, "--refit", "--dry-run", *more)
    assert not code
    assert out.count("refitting takes about") == 1


@slow
def test_it_looks_better_from_afar_and_close_up():
    cloud = cloud_of(ball(12_000, 3))
    plain, fitted = (sf.decimate(cloud, count=3000, refit=refit) for refit in (False, True))
    assert fitted.sizes["splat"] == 3000
    for size in (256, 1024):
        assert psnr(cloud, fitted, size) > psnr(cloud, plain, size) + 2.5


@slow
@pytest.mark.parametrize("kind", ["tiny", "far", "background", "excess", "mip", "2dgs"])
def test_odd_clouds_gain_too(kind):
    block = ball(6000)
    if kind == "tiny":
        block["position"] *= 1e-6
        block["log_scale"] += np.log(1e-6)
    elif kind == "far":
        block["position"] += np.float32([4000, -3000, 500])
    elif kind == "background":
        block["position"][:200] *= 1e4
        block["log_scale"][:200] += np.log(1e4)
    elif kind == "2dgs":
        block["log_scale"][:, 2] = -np.inf
    cloud = cloud_of(block).assign_attrs({"render_mode": kind} if kind in ("mip", "2dgs") else {})
    if kind == "excess":
        cloud["opacity_logit"][::3] = np.inf
        cloud["opacity_excess"] = "splat", np.float32(np.arange(6000) % 3 == 0) * 0.4
    fitted = briefly(cloud, count=1500)
    assert psnr(cloud, fitted) > psnr(cloud, sf.decimate(cloud, count=1500)) + 1.5
    assert sf.info(fitted)["invalid"] == 0
    assert (fitted.log_scale[:, 2] == -np.inf).all() == (kind == "2dgs")


@slow
@pytest.mark.parametrize("kind", ["one", "one place", "clear", "huge"])
def test_clouds_with_nothing_to_fit_stay_valid(kind):
    block = ball(2 if kind == "one" else 300)
    if kind == "one place":
        block["position"][:] = 0
    elif kind == "clear":
        block["opacity_logit"][:] = -np.inf
    elif kind == "huge":
        block["log_scale"][::7], block["position"][::11], block["sh_dc"][::13] = 80, 3e38, 1e30
    fitted = block_of(briefly(cloud_of(block), 0.1, fraction=0.5))
    assert len(fitted["position"]) == len(block["position"]) // 2
    assert not any(np.isnan(values).any() for values in fitted.values())


@slow
def test_a_piece_that_cannot_gain_keeps_its_values():
    block = ball(500)
    assert fitting.refit(block, block, Viewing.around(block), effort=0.1) is block


@slow
def test_a_place_is_fitted_from_inside_and_not_from_the_views_that_score_it(monkeypatch):
    cloud, pose, eyes = places.flat().assign_attrs(up="z"), Views._pose, []

    def noted(views):
        eye, aim, focal = pose(views)
        # From the piece's units back to the cloud's.
        low, high = views.viewing.body
        eyes.append((eye - low) / (high - low) * (9, 4, places.HEIGHT))
        return eye, aim, focal

    monkeypatch.setattr(Views, "_pose", noted)
    ours, plain = (
        sf.compare(cloud, copy, size=96)
        for copy in (briefly(cloud, count=6000), sf.decimate(cloud, count=6000))
    )
    assert ours.psnr > plain.psnr + 1.5
    is_inside = ((np.array(eyes) > 0) & (np.array(eyes) < (9, 4, places.HEIGHT))).all(axis=1)
    assert 0.7 < is_inside.mean() < 0.95
    nearest = np.linalg.norm(np.array(eyes)[:, None] - ours.eye.values, axis=2).min(axis=1)
    assert np.median(nearest[is_inside]) > 0.3


@slow
def test_the_views_take_up_from_a_flag_or_a_pipeline_file(cli, quick, monkeypatch, tmp_path):
    ups, work = [], pieces.Refitter._refit

    def noted(refitter, cells, around, viewing, file):
        ups.append(viewing.above.tolist())
        return work(refitter, cells, around, viewing, file)

    monkeypatch.setattr(pieces.Refitter, "_refit", noted)
    monkeypatch.chdir(tmp_path)
    save_ply(ball(2000), tmp_path / "ball.ply")
    flags = "--decimate", "500", "--refit", "--up", "x"
    assert not cli("convert", "ball.ply", "flags.ply", *flags)[0]
    (tmp_path / "job.toml").write_text(
        'open_cloud.scan = { paths = "ball.ply" }\n'
        'decimate.few = { cloud = "scan", count = 500, refit = true, up = "x" }\n'
        'write_cloud.out = { cloud = "few", destination = "file.ply", up = "x" }\n'
    )
    assert not cli("run", "job.toml")[0]
    assert ups == [[1, 0, 0]] * 2
    assert (tmp_path / "flags.ply").read_bytes() == (tmp_path / "file.ply").read_bytes()


@slow
def test_a_killed_job_keeps_its_finished_pieces(tmp_path):
    source = save_ply(ball(3000), tmp_path / "ball.ply")
    command = ["convert", source, "--levels", "3", "--up", "y", "--refit"]
    command.insert(2, tmp_path / "resumed/lod-meta.json")
    passing = ["surveying", "sorting", "merging"]
    assert traps.attempt(command, tmp_path, traps.stop_in_stage, passing).stopped_in == "refitting"
    again = traps.attempt(command, tmp_path)
    assert (again.submitted["merging"], again.submitted["refitting"]) == (0, 1)
    whole = tmp_path / "whole/lod-meta.json"
    sf.write_cloud(sf.open_cloud(source), whole, levels=3, up="y", refit=True)
    assert visible(contents(tmp_path / "resumed")) == visible(contents(whole.parent))


@slow
def test_pieces_leave_no_seam(monkeypatch):
    monkeypatch.setattr(pieces.Refitter, "_most_rows", 65_536)
    block = ball(100_000)
    block["log_scale"] += 0.5
    cloud, view = cloud_of(block), {"size": 512, "eye": (2, 1, 2.5), "up": "-y"}
    job = reducing(from_dataset(cloud), count=20_000, effort=0.6)
    assert [len(at.tasks) for at in planned(job).stages() if at.name == "Refitting"] == [2]
    fitted, whole = to_dataset(job.run()), sf.render(cloud, **view).colour.values
    ours, plain = (
        ((sf.render(each, **view).colour.values - whole) ** 2).sum(axis=2)
        for each in (fitted, sf.decimate(cloud, count=20_000))
    )
    # With a colour for each piece, the seam is where both show.
    first = np.arange(20_000) < 65_536 // 5
    marked = fitted.assign(sh_dc=fitted.sh_dc * 0 + np.float32(np.where(first, 1.7, -1.7))[:, None])
    marks = sf.render(marked, **view)
    seam = ((abs(marks.colour[..., 0] - 0.5) < 0.35) & (marks.alpha > 0.9)).values
    assert seam.sum() > 500
    assert ours.sum() < 0.7 * plain.sum()
    assert ours[seam].sum() < 0.9 * plain[seam].sum()


@slow
@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_resources_change_nothing(scheduler, tmp_path):
    cloud = cloud_of(ball(140_000, 8))
    fitted = briefly(cloud, 0.25, count=9000)
    cramped = sf.Resources(memory="200MB", workers=1)
    assert briefly(cloud.chunk(splat=30_000), 0.25, cramped, count=9000).equals(fitted)
    remote = sf.Resources(scheduler=scheduler, scratch=tmp_path)
    assert briefly(cloud, 0.25, remote, count=9000).equals(fitted)
    assert not fitted.sh_rest.equals(sf.decimate(cloud, count=9000).sh_rest)


@slow
@pytest.mark.parametrize("coeffs", [0, 24])
def test_a_piece_keeps_to_its_plan(monkeypatch, coeffs):
    cloud, work, peaks = cloud_of(ball(60_000, coeffs)), pieces.Refitter._refit, []

    def traced(*args):
        tracemalloc.start()
        cells = work(*args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return cells

    briefly(cloud_of(ball(100, coeffs)), 0.01, count=50)
    monkeypatch.setattr(pieces.Refitter, "_refit", traced)
    job = reducing(from_dataset(cloud), fraction=0.25, effort=0.02)
    job.run()
    (stage,) = (at for at in planned(job).stages() if at.name == "Refitting")
    pictures = fitting._PICTURE_BYTES_PER_SPLAT * 15_000
    assert 0.5 * stage.task_bytes < peaks[0] + pictures < stage.task_bytes


@slow
@pytest.mark.filterwarnings("ignore:The cloud has no place on Earth")
@pytest.mark.parametrize(
    ("name", "options"), [("lod-meta.json", {"levels": 4}), ("tileset.json", {})]
)
def test_coarser_levels_gain_and_stay_in_their_boxes(quick, tmp_path, name, options):
    cloud, scores = cloud_of(ball(18_000)), []
    for refit in (False, True):
        path = tmp_path / str(refit) / name
        sf.write_cloud(cloud, path, up="y", refit=refit, statistics=True, **options)
        finest = sf.open_cloud(path)
        scores.append([psnr(finest, sf.open_cloud(path, level=level)) for level in (1, 2)])
    assert (np.diff(scores, axis=0) > 1).all(), scores
    before, after = (files_under(tmp_path / str(refit)) for refit in (False, True))
    finest = [file for file in before if file.startswith(("0_0/", "tiles/0/"))]
    assert finest
    assert all(before[file] == after[file] for file in finest)
    assert json.loads(after["stats.json"])["causes"] == []
