"""`max_size` fills its limit with what looks best, and `min_psnr` just reaches its score."""

import re

import numpy as np
import pytest

import splatflow as sf
from splatflow.core.errors import ResumableError
from splatflow.splats.quality.search import job
from splatflow.splats.quality.search.trials import Trials
from tests.splats.reference import DIMS, save_ply
from tests.splats.render.scenes import globe


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    monkeypatch.setattr(job, "SIZE", 64)


def slow(name):
    """Its search compiles the kernels of coarseness."""
    return pytest.param(name, marks=pytest.mark.slow)


def shiny(strength):
    rest = np.full((3000, 3, 3), strength, np.float32)
    return globe().assign(sh_rest=(DIMS["sh_rest"], rest))


@pytest.mark.parametrize(("strength", "keeps_harmonics"), [(0.001, False), (0.5, True)])
def test_it_keeps_what_shows(strength, keeps_harmonics, cli, tmp_path):
    scan, out = save_ply(shiny(strength), tmp_path / "scan.ply"), tmp_path / "out.compressed.ply"
    done = cli("convert", scan, out, "--max-size", "40kB")
    assert 39_900 < out.stat().st_size <= 40_000
    found = sf.compare(scan, out, size=64)
    assert found.sh_degree[1] == keeps_harmonics
    count, degree, psnr = int(found["count"][1]), int(keeps_harmonics), float(found.psnr)
    said = f"Chose {count:,} splats with harmonics of degree {degree}, 40 kB, PSNR "
    assert f"{said}{int(100 * psnr) / 100:.2f}" in done.err
    assert sorted(tmp_path.iterdir()) == [out, scan]


@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize(
    "name", ["a.splat", "a.html", "a.zarr", *map(slow, ["a.spz", "a.sog", "lod-meta.json"])]
)
def test_every_kind_of_output_fills_its_limit(name, tmp_path):
    limit = sf.write_cloud(globe(), tmp_path / "plain" / name).bytes * 2 // 3
    written = sf.write_cloud(globe(), tmp_path / "limited" / name, max_size=limit)
    size = sum(file.stat().st_size for file in (tmp_path / "limited").rglob("*") if file.is_file())
    assert 0.9 * limit < size == written.bytes <= limit


@pytest.mark.parametrize(
    ("name", "flags"), [("a.glb", []), ("tileset.json", ["--location", "11,48,500"])]
)
def test_an_output_that_turns_or_moves_the_splats_is_still_scored(name, flags, cli, tmp_path):
    scan = save_ply(globe(), tmp_path / "scan.ply")
    done = cli("convert", scan, tmp_path / "out" / name, "--max-size", "30kB", *flags)
    count, psnr = re.search(r"Chose ([\d,]+) splats.* PSNR (\S+) dB", done.err).groups()
    fewer = sf.decimate(globe(), count=int(count.replace(",", "")))
    assert float(psnr) == pytest.approx(float(sf.compare(globe(), fewer, size=64).psnr), abs=0.1)


def test_a_cloud_that_fits_is_written_as_it_is(tmp_path):
    sf.write_cloud(shiny(0), plain := tmp_path / "plain.ply")
    sf.write_cloud(shiny(0), limited := tmp_path / "limited.ply", max_size=plain.stat().st_size)
    assert limited.read_bytes() == plain.read_bytes()


def test_filters_and_invalid_splats_on_a_cluster(scheduler, tmp_path):
    cloud = globe()
    cloud.position.values[:9] = np.nan
    cloud, files = sf.keep_where(cloud, "red < 0.8"), [tmp_path / "a.ply", tmp_path / "b.ply"]
    for file, resources in zip(files, (None, sf.Resources(scheduler=scheduler)), strict=True):
        with pytest.warns(sf.SplatflowWarning, match="invalid splats"):
            assert sf.write_cloud(cloud, file, max_size="50kB", resources=resources).bytes > 49_900
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
def test_a_score_is_reached_with_the_same_bytes_on_a_cluster(scheduler, tmp_path):
    files = tmp_path / "a.sog", tmp_path / "b.sog"
    for file, resources in zip(files, (None, sf.Resources(scheduler=scheduler)), strict=True):
        sf.write_cloud(shiny(0.05), file, min_psnr=30, resources=resources)
    assert 30 <= float(sf.compare(shiny(0.05), files[1], size=64).psnr) < 31
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("name", ["a.compressed.ply", slow("a.sog")])
def test_a_limit_that_no_file_meets(name, tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"as small as 300 bytes: with one splat it has \d"):
        sf.write_cloud(shiny(0.1), tmp_path / name, max_size=300)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("error", [ResumableError("The cluster is lost."), KeyboardInterrupt()])
def test_a_search_that_was_cut_off_carries_on(error, monkeypatch, tmp_path):
    scan, trials, write = save_ply(shiny(0.5), tmp_path / "scan.ply"), [], Trials._written

    def written(self, setting):
        trials.append(setting)
        if len(trials) == stop:
            raise error
        return write(self, setting)

    def convert(name):
        trials.clear()
        sf.write_cloud(sf.open_cloud(scan), tmp_path / name, max_size="30kB", coarseness=0)
        return (tmp_path / name).read_bytes(), [*trials]

    monkeypatch.setattr(Trials, "_written", written)
    stop = 0
    expected, whole = convert("whole.spz")
    stop = len(whole)
    with pytest.raises(type(error)):
        convert("resumed.spz")
    stop = 0
    found, repeated = convert("resumed.spz")
    assert found == expected
    assert repeated[0] == whole[-1]
    assert len(repeated) <= 2 < len(whole)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize("name", ["a.sog", "a.spz", "a.compressed.ply", "a.glb", "lod-meta.json"])
def test_a_score_is_just_reached_and_its_flags_repeat_it(name, cli, tmp_path):
    scan, out = save_ply(shiny(0.05), tmp_path / "scan.ply"), tmp_path / "found" / name
    done = cli("convert", scan, out, "--min-psnr", 30)
    assert 30 <= float(sf.compare(scan, out, size=64).psnr) < 31
    flags = re.search(r"Chose .*, as with (.*)\.", done.err)[1].split()
    cli("convert", scan, again := tmp_path / "again" / name, *flags)
    assert again.read_bytes() == out.read_bytes()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize(
    ("name", "options"), [("a.sog", {}), ("a.spz", {"spz_version": 2, "up": "z"})]
)
def test_coarseness_buys_a_better_score_and_the_choice_is_returned(name, options, tmp_path):
    def written(folder, **more):
        return sf.write_cloud(globe(), tmp_path / folder / name, max_size="20kB", **options, **more)

    free, fine = written("free"), written("fine", coarseness=0)
    assert free.chosen.coarseness > fine.chosen.coarseness == 0
    assert free.chosen.psnr > fine.chosen.psnr + 0.5
    source = globe().assign_attrs(up=options["up"]) if options else globe()
    assert free.chosen.psnr == pytest.approx(float(sf.compare(source, free.path, size=64).psnr))


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({"min_psnr": 99}, r"reaches 99 dB: the best scores \d\d\.\d\d dB"),
        ({"min_psnr": 30, "max_size": "1kB"}, r"of 1 kB reaches 30 dB: that takes \d"),
        ({"min_psnr": float("nan")}, "min_psnr"),
        ({"min_psnr": 101}, "from 1 to 100"),
    ],
)
def test_a_score_that_no_file_reaches(goals, message, tmp_path):
    with pytest.raises(sf.SplatflowError, match=message):
        sf.write_cloud(globe(), tmp_path / "a.compressed.ply", **goals)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_expects_no_more_than_the_limit(cli, tmp_path):
    source = save_ply(globe(), tmp_path / "in.ply")
    planned = cli("convert", source, tmp_path / "out.ply", "--max-size", "30kB", "--dry-run")
    assert planned.out.rstrip().endswith("output 30 kB")
