"""Routes between datums, against pyproj's own choice."""

import numpy as np
import pytest

import splatflow as sf
from splatflow.core import progress
from splatflow.place.crs import refined
from splatflow.place.route import Route
from tests.splats.geodesy import exactly, site

GAUSS_KRUEGER = "+proj=tmerc +lon_0=12 +k=1 +x_0=4500000 +ellps=bessel +units=m"


@pytest.mark.parametrize(
    ("crs", "point", "said"),
    [
        ("EPSG:27700", (530_000, 180_000), "OSGB36 to WGS 84"),
        ("EPSG:26910", (550_000, 4_180_000), "NAD83 to WGS 84"),
        ("EPSG:7856", (334_000, 6_250_000), "GDA2020 to WGS 84"),
        ("EPSG:4547", (500_000, 2_500_000), "taking China 2000 for"),
    ],
)
def test_a_published_route_is_taken_and_its_accuracy_told(crs, point, said, capsys):
    points = np.array([[*point, 10.0]])
    with progress.shown():
        found = Route.of(crs, "EPSG:4978", None, points)(points)
    np.testing.assert_allclose(found, exactly(points, crs, 4978), 0, 0.01)
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line
    assert "accurate to" in line


@pytest.mark.parametrize(
    ("crs", "origin"),
    [(GAUSS_KRUEGER, (4_468_500, 5_333_300, 0)), ("EPSG:2383", (500_000, 2_500_000, 0))],
)
def test_a_datum_with_no_known_shift_is_refused(crs, origin, tmp_path):
    cloud = site(10, origin=origin, crs=crs)
    with pytest.raises(sf.SplatflowError, match="knows no shift from the datum"):
        sf.reproject(cloud, "EPSG:4978")
    with pytest.raises(sf.SplatflowError, match="knows no shift from the datum"):
        sf.write_cloud(cloud, tmp_path / "tileset.json")


def test_within_one_datum_no_shift_is_needed():
    points, west = np.array([[4_468_500, 5_333_300, 9.0]]), GAUSS_KRUEGER.replace("=12", "=9")
    found = Route.of(GAUSS_KRUEGER, west, None, points)(points)
    np.testing.assert_allclose(found, exactly(points, GAUSS_KRUEGER, west), 0, 1e-6)


def test_depths_count_downward():
    points = np.array([[500_000, 6_200_000, 100.0]])
    assert Route.of("EPSG:32631+5715", "EPSG:4979", 40, points)(points)[0, 2] == -60


def test_a_system_of_heights_can_be_added_to_a_files_map(tmp_path):
    sf.write_cloud(site(10), tmp_path / "a.ply")
    assert sf.open_cloud(tmp_path / "a.ply", crs="32632+5773").crs == "EPSG:32632+5773"
    assert refined("EPSG:32632+5773", "EPSG:32632") == "EPSG:32632+5773"
    assert refined("EPSG:32632+5773", "EPSG:32632+3855") is None
    assert refined("EPSG:32632", "EPSG:32633+5773") is None
