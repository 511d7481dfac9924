"""`max_size` fills the limit with whichever looks better: more splats, or more harmonics."""

import re

import numpy as np
import pytest

import splatflow as sf
from splatflow.core.errors import ResumableError
from splatflow.splats.quality import size_limit
from tests.splats.reference import DIMS, save_ply
from tests.splats.render.scenes import globe


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    monkeypatch.setattr(size_limit, "SIZE", 64)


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
    assert (
        f"Chose {count:,} splats with harmonics of degree {degree}, 40 kB, PSNR {psnr:.2f}"
        in done.err
    )
    assert sorted(tmp_path.iterdir()) == [out, scan]


@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize("name", ["a.spz", "a.sog", "a.splat", "a.html", "a.zarr", "lod-meta.json"])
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


@pytest.mark.parametrize("name", ["a.compressed.ply", "a.sog"])
def test_a_limit_that_no_file_meets(name, tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"as small as 300 bytes: with one splat it has \d"):
        sf.write_cloud(shiny(0.1), tmp_path / name, max_size=300)
    assert not list(tmp_path.iterdir())


def test_a_search_that_was_cut_off_carries_on(monkeypatch, tmp_path):
    scan, trials, write = (
        save_ply(shiny(0.5), tmp_path / "scan.ply"),
        [],
        size_limit._Trials._written,
    )

    def written(self, degree, splats):
        trials.append((degree, splats))
        if len(trials) == stop:
            raise ResumableError("The cluster is lost.")
        return write(self, degree, splats)

    def convert(name):
        trials.clear()
        sf.write_cloud(sf.open_cloud(scan), tmp_path / name, max_size="30kB")
        return (tmp_path / name).read_bytes(), [*trials]

    monkeypatch.setattr(size_limit._Trials, "_written", written)
    stop = 0
    expected, whole = convert("whole.spz")
    stop = len(whole)
    with pytest.raises(ResumableError):
        convert("resumed.spz")
    stop = 0
    found, repeated = convert("resumed.spz")
    assert found == expected
    assert repeated[0] == whole[-1]
    assert len(repeated) <= 2 < len(whole)


def test_a_dry_run_expects_no_more_than_the_limit(cli, tmp_path):
    source = save_ply(globe(), tmp_path / "in.ply")
    planned = cli("convert", source, tmp_path / "out.ply", "--max-size", "30kB", "--dry-run")
    assert planned.out.rstrip().endswith("output 30 kB")
