import warnings

import numpy as np
import pytest
from plyfile import PlyData

import splatflow as sf
from tests.splats.sources.plies import (
    as_cloud,
    assert_same_cloud,
    columns_of,
    edit_header,
    opened,
    save,
    world,
)
from tests.support.web_formats import random_block

UTM = np.array([609424.34, 5678598.16, 264.02])
OFFSETS = ["offsetx 609424.34", "offsety 5678598.16", "offsetz 264.02"]


def in_doubles(block, places):
    return columns_of(block) | dict(zip("xyz", places.T, strict=True))


@pytest.mark.parametrize(
    "comments",
    [
        OFFSETS,
        [comment.replace(" ", "=") for comment in OFFSETS],
        [comment.replace(" ", " = ") for comment in OFFSETS],
        [comment.replace(".", ",") for comment in OFFSETS],
        ["Offset: 609424,34 5678598,16 264,02"],
        ["Offset: 609424.34 5678598.16 264.02"],
        ["offset (6.0942434e5, 5678598.16, +264.02)"],
    ],
)
@pytest.mark.parametrize("after", [b"1.0\n", b"vertex 200\n"])
def test_offset_comments(tmp_path, block, comments, after):
    lines = "".join(f"comment {line}\n" for line in [*comments, "epsg 32651"]).encode()
    path = save(tmp_path / "a.ply", columns_of(block))
    cloud, said = opened(edit_header(path, lambda header: header.replace(after, after + lines)))
    assert said == []
    assert cloud.origin.dtype == np.float64
    assert cloud.origin.values.tolist() == UTM.tolist()
    assert cloud.attrs == {"crs": "EPSG:32651"}
    np.testing.assert_array_equal(cloud.position, block["position"])


@pytest.mark.parametrize("name", ["b.ply", "b.compressed.ply", "b.sog", "b.zarr"])
@pytest.mark.parametrize("comment", ["epsg 32651+5773", "EPSG:32651 + EPSG:5773"])
def test_a_system_of_heights_is_kept(tmp_path, block, comment, name):
    cloud, said = opened(save(tmp_path / "a.ply", columns_of(block), comments=[comment]))
    sf.write_cloud(cloud, tmp_path / name)
    assert (sf.open_cloud(tmp_path / name).attrs["crs"], said) == ("EPSG:32651+5773", [])


def test_epsg_zero_is_no_crs_and_other_offsets_are_no_origin(tmp_path, block):
    comments = ["epsg 0", "offset 5", "offset by the scanner"]
    cloud, said = opened(save(tmp_path / "a.ply", columns_of(block), comments=comments))
    assert (cloud.attrs, list(cloud.coords), said) == ({}, [], [])


@pytest.mark.parametrize(
    ("comments", "origin"),
    [
        (["offsetx 500,000", "offsety 5,335,000"], [500_000, 5_335_000, 0]),
        (["offsetx 500,000", "offsety 12.5"], [500_000, 12.5, 0]),
        (["offsetx 500,000", "offsety 5335000,25"], [500, 5_335_000.25, 0]),
        (["offsetx 500,000.5 m"], [500_000.5, 0, 0]),
        (["Offset: 500,000 5,335,000 1,200"], [500_000, 5_335_000, 1200]),
        (["offsetx 500,000"], None),
        (["offsetx 500,000", "offsety 5,335,000", "offsetz 1,5"], None),
        (["offsetx 5e999"], None),
        (["offsetx 12 ft"], None),
    ],
)
def test_an_offset_is_read_or_refused_and_never_ignored(comments, origin, tmp_path, block):
    path = save(tmp_path / "a.ply", columns_of(block), comments=comments)
    if origin is None:
        with pytest.raises(sf.SplatflowError, match=r"a.ply gives the x of its offset .* --origin"):
            sf.open_cloud(path)
    else:
        assert sf.open_cloud(path).origin.values.tolist() == origin
    assert sf.open_cloud(path, origin=(1, 2, 3)).origin.values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("body", [{}, {"byte_order": ">"}, {"text": True}])
def test_doubles_get_an_origin_that_floaters_do_not_move(tmp_path, body):
    block = random_block(700)
    places = UTM + np.random.default_rng(0).uniform(-2000, 2000, (700, 3)) * [1, 1, 0.01]
    places[0], places[1], places[-1] = 0, np.nan, 1e9
    cloud, said = opened(save(tmp_path / "a.ply", in_doubles(block, places), **body))
    assert said == []
    assert np.abs(world(cloud) - places)[2:-1].max() < 2e-4
    assert cloud.origin[2] == 0


@pytest.mark.parametrize(("reach", "chosen"), [(8191.0, False), (8193.0, True), (-8193.0, True)])
def test_an_origin_is_chosen_only_past_8192(tmp_path, block, reach, chosen):
    cloud, _ = opened(save(tmp_path / "a.ply", in_doubles(block, np.full((200, 3), reach))))
    assert ("origin" in cloud) == chosen
    assert (world(cloud) == reach).all()


def test_doubles_and_an_offset_add_up(tmp_path, block):
    places = block["position"].astype(float) + 20_000
    cloud, _ = opened(save(tmp_path / "a.ply", in_doubles(block, places), comments=OFFSETS))
    assert np.abs(world(cloud) - (places + UTM)).max() < 1e-6


def test_doubles_too_spread_for_a_millimetre(tmp_path, block):
    _, (said,) = opened(save(tmp_path / "a.ply", in_doubles(block, block["position"] * 1e4 + UTM)))
    assert "no longer holds a millimetre" in said


@pytest.mark.parametrize("route", ["together", "reversed", "merge_clouds", "stores", "command"])
def test_utm_tiles_in_offsets_and_in_doubles_merge_to_a_millimetre(tmp_path, cli, route):
    first, second = random_block(300, 0, seed=1), random_block(400, 8, seed=2)
    first["position"] *= 100
    places = UTM + [3000.123, -7000.456, 11] + second["position"].astype(float) * 100
    a = save(tmp_path / "a.ply", columns_of(first), comments=[*OFFSETS, "epsg 32651"])
    b = save(tmp_path / "b.ply", in_doubles(second, places))
    expected, out = [first["position"] + UTM, places], tmp_path / "out.ply"
    if route == "command":
        assert cli("convert", tmp_path / "?.ply", out).status == 0
    elif route == "merge_clouds":
        sf.write_cloud(sf.merge_clouds([sf.open_cloud(a).compute(), sf.open_cloud(b)]), out)
    elif route == "stores":
        for path in (a, b):
            sf.write_cloud(sf.open_cloud(path), path.with_suffix(".zarr"), order="keep")
        sf.write_cloud(sf.open_cloud(tmp_path / "*.zarr"), out)
    else:
        step = -1 if route == "reversed" else 1
        sf.write_cloud(sf.open_cloud([a, b][::step]), out)
        expected = expected[::step]

    written = PlyData.read(out)
    comments = dict(comment.split() for comment in written.comments)
    found = [written["vertex"][axis] + np.float64(comments[f"offset{axis}"]) for axis in "xyz"]
    assert np.abs(np.stack(found, 1) - np.concatenate(expected)).max() < 0.0005
    assert comments["epsg"] == "32651"


def test_tiles_in_different_systems_are_refused(tmp_path, block, cli):
    for name, code in (("a.ply", 32651), ("b.ply", 32652)):
        save(tmp_path / name, columns_of(block), comments=[*OFFSETS, f"epsg {code}"])
    outcome = cli("convert", tmp_path / "*.ply", tmp_path / "out.zarr")
    assert outcome.status == 1
    assert "a.ply is in EPSG:32651" in outcome.err
    assert "b.ply in EPSG:32652" in outcome.err
    assert len(list(tmp_path.iterdir())) == 2


def far_site(count=3000):
    block = random_block(count)
    block["position"] = (20 * block["position"] + (500_000, 5_400_000, 200)).astype(np.float32)
    return block


@pytest.mark.parametrize("name", ["a.ply", "a.compressed.ply", "a.splat", "a.spz", "a.sog"])
def test_map_coordinates_in_float_get_an_origin(name, tmp_path):
    block = far_site()
    block["log_scale"][:] = 1
    with warnings.catch_warnings(action="ignore"):
        sf.write_cloud(as_cloud(block), tmp_path / name, order="keep")
    cloud, said = opened(tmp_path / name)
    assert len(said) == 1
    assert f"in steps of { {'a.spz': 1, 'a.sog': 8}.get(name, 0.5) }" in said[0]
    assert np.abs(cloud.position).max() < 400
    np.testing.assert_allclose(world(cloud), block["position"], 0, 0 if name == "a.ply" else 1)
    assert np.abs(world(sf.transform(cloud, rotate=(0, 0, 1))) - world(cloud)).max() < 3


def test_a_wide_scene_about_zero_gets_no_origin(tmp_path):
    block = random_block(3000)
    block["position"] = np.sort(block["position"] * 1e5, axis=0)
    assert_same_cloud(save(tmp_path / "wide.ply", columns_of(block)), block)


def test_a_shift_back_to_zero_with_keep_origin_leaves_none(tmp_path):
    block = far_site()
    cloud = opened(save(tmp_path / "site.ply", columns_of(block)))[0]
    back = sf.transform(cloud, translate=(-500_000, -5_400_000, 0), keep_origin=True)
    assert "origin" not in back
    np.testing.assert_array_equal(back.position, block["position"] - (500_000, 5_400_000, 0))
