"""`straighten` undoes any pose, and refuses what it cannot tell."""

import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatflow as sf
from tests.splats.edits.scenes import georeferenced
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe, lawn
from tests.splats.scene.places import empty_room, flat, street


def turn_between(before, after):
    points = (cloud.position[::50].values.astype(float) for cloud in (after, before))
    return Rotation.align_vectors(*points)[0].as_matrix()


def degrees_from_up(direction):
    return np.degrees(np.arccos(min(-direction[1], 1)))


@pytest.mark.parametrize("seed", range(4))
def test_a_flat_in_any_pose_comes_out_level_and_square(seed):
    angles = Rotation.random(random_state=seed).as_euler("xyz", degrees=True)
    level = sf.straighten(sf.transform(flat(), rotate=angles, scale=30.0 ** (seed - 2)))
    turn = turn_between(flat(), level)
    assert level.attrs["up"] == "-y"
    assert degrees_from_up(turn[:, 2]) < 0.1
    assert abs(turn[:, 0]).max() > np.cos(np.radians(0.4))


def test_a_sloping_street_keeps_its_houses_upright():
    hill = street(slope=0.15, walked=False)
    turn = turn_between(hill, sf.straighten(sf.transform(hill, rotate=(140, 20, 70))))
    assert degrees_from_up(turn[:, 2]) < 1.5


def test_a_level_scan_is_turned_no_more_than_it_must_be():
    for place in (flat(), lawn()):
        upright = sf.transform(place, rotate=(90, 0, 0))
        turn = turn_between(upright, sf.straighten(upright, up="-y"))
        np.testing.assert_allclose(turn, np.eye(3), atol=0.01)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (globe, "it has no floor, as no level surface"),
        (empty_room, r"(above from below|each be the floor)\. Give the axis nearest to up as --up"),
        (lambda: georeferenced(flat()), "level already"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.straighten(make())


def test_the_printed_rotation_repeats_it_and_up_describes_the_input(cli, tmp_path):
    tilted = sf.transform(empty_room(), rotate=(170, 12, 25)).compute()
    source, first, second = (
        save_ply(tilted, tmp_path / "in.ply"),
        *(tmp_path / f"{n}.ply" for n in "ab"),
    )
    done = cli("convert", source, first, "--straighten", "--up", "-z")
    angles = re.search(r"--rotate (\S+)\. Up is -y, with walls", done.err)[1]
    assert cli("convert", source, second, "--rotate", angles, "--up", "-y").status == 0
    assert first.read_bytes() == second.read_bytes()
    level = sf.open_cloud(first)
    assert level.attrs["up"] == "-y"
    assert degrees_from_up(turn_between(empty_room(), level)[:, 2]) < 0.1
