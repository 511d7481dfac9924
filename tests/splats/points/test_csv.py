"""CSV keeps every bit, and means to splat-transform what it means to us."""

import csv

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.sources.ply import csv as reader
from tests.splats.geodesy import site
from tests.splats.points.lidar import world
from tests.splats.reference import random_cloud, save_ply

NAMES = "x;y;z;f_dc_0;f_dc_1;f_dc_2;opacity;scale_0;scale_1;scale_2;rot_0;rot_1;rot_2;rot_3"
ROW = "1,5;-2;1234,25;0;0;0;0,5;-3;-3;-3;1;0;0;0"


def unusual(count, coeffs=3):
    cloud = random_cloud(count, coeffs)
    cloud.opacity_logit[:2], cloud.log_scale[2, 2] = [np.inf, -np.inf], -np.inf
    cloud.sh_dc[3] = [np.nan, 1e-30, 3e38]
    return cloud


def assert_same(found, cloud, by_peer=False):
    """The peer takes each logit to an opacity and back."""
    for name in cloud.data_vars:
        if by_peer and name == "opacity_logit":
            np.testing.assert_allclose(sf.opacity(found), sf.opacity(cloud), 0, 1e-6)
        else:
            np.testing.assert_array_equal(found[name], cloud[name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_bit_comes_back_from_any_pieces(encoding, tmp_path, monkeypatch):
    cloud = unusual(40).assign(label=("splat", np.arange(40)), wet=("splat", np.arange(40) < 9))
    sf.write_cloud(cloud, path := tmp_path / "a.csv")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(sf.open_cloud(path), cloud)
    monkeypatch.setattr(reader, "_PIECE_BYTES", 4096)
    assert_same(sf.open_cloud(path), cloud)


def test_a_placed_scan_is_written_in_world_coordinates(tmp_path):
    with pytest.warns(sf.SplatflowWarning, match="no place for the CRS"):
        sf.write_cloud(site(20), tmp_path / "a.csv")
    np.testing.assert_allclose(world(sf.open_cloud(tmp_path / "a.csv")), world(site(20)), 0, 0.0003)


def test_a_site_grid_is_not_turned(tmp_path):
    cloud = random_cloud(5).assign_attrs(up="z")
    sf.write_cloud(cloud, tmp_path / "a.csv")
    table = np.loadtxt(tmp_path / "a.csv", np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table[:, :3], cloud.position)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "corner", "up"),
    [
        ("a.csv", (0, 0, 0), "z"),
        ("a.csv", (4_177_000, 855_000, 4_727_000), None),  # The Earth's axes.
        ("a.ply", (691_000, 5_335_000, 520), "z"),
        ("a.ply", (0, 0, 0), None),
    ],
)
def test_surveyed_points_have_z_up_however_steep(name, corner, up, tmp_path):
    axes = "".join(f"property double {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\nelement vertex 50\n{axes}end_header"
    points = np.random.default_rng(0).uniform(0, 100, (50, 3)) + corner
    np.savetxt(tmp_path / name, points, header=header if "ply" in name else "x y z", comments="")
    assert sf.open_cloud(tmp_path / name).attrs.get("up") == up


def test_the_names_of_columns_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@a", "-b", 'c,"=d"', "e\n=f"]
    sf.write_cloud(
        random_cloud(2).assign(dict.fromkeys(names, ("splat", [1, 2]))), tmp_path / "a.csv"
    )
    with (tmp_path / "a.csv").open(newline="") as file:
        assert next(csv.reader(file))[14:] == ["'=1+1", "'@a", "'-b", *names[3:]]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffsep=;\r\n{NAMES}\r\n{ROW}\r\n;;;;;;;;;;;;;\r\n",
        f"My scan\n\n{NAMES.upper()}\n{ROW.replace('1234', '1.234')}\n".replace(";", "\t"),
        f'{NAMES}\n"{ROW}"'.replace(";", '","', 26).replace("x", '"x', 1).replace("\n", '"\n'),
    ],
)
def test_as_a_spreadsheet_saves_it(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert sf.open_cloud(tmp_path / "a.csv").position.values.tolist() == [[1.5, -2, 1234.25]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{NAMES}\n{ROW}\n{ROW[:15]}", "has 4 of 14 values"),
        (f"{NAMES}\n{ROW}\n{ROW};7", "15 values in line 3"),
        (f"{NAMES}\n{ROW}\n{ROW.replace('-2', 'two')}", "'two' as y"),
        ("x;y;z\n1,234;2;3", "may be 1.234 or 1234"),
        ("1,2,3\n4,5,6", "no columns named x, y and z"),
        (NAMES, "holds no splats"),
        (f"{NAMES[:-6]}\n{ROW[:-2]}", "lacks the splat property rot_3"),
    ],
)
def test_what_is_wrong_is_named(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.open_cloud(tmp_path / "a.csv")


@pytest.mark.slow
def test_the_peer_reads_ours_and_we_read_its(peer, tmp_path):
    sf.write_cloud(cloud := unusual(300, 15), tmp_path / "ours.csv")
    peer(tmp_path / "ours.csv", tmp_path / "back.ply")
    assert_same(sf.open_cloud(tmp_path / "back.ply"), cloud, by_peer=True)
    peer(save_ply(cloud, tmp_path / "a.ply"), tmp_path / "its.csv")
    assert_same(sf.open_cloud(tmp_path / "its.csv"), cloud, by_peer=True)
