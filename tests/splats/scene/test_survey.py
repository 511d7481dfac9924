"""`info` tells what a scene is, where its floor lies, and where one can stand in it."""

import json

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.scene import sample
from tests.splats.edits.scenes import UTM, ball, cloud_at, georeferenced
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe, lawn
from tests.splats.scene.places import FURNITURE, HEIGHT, box, coloured, flat, street


def survey(cloud, **options):
    return sf.info(cloud, **options)["scene"]


def test_a_flat_has_its_floor_its_ceiling_and_places_in_both_rooms():
    sky = cloud_at(300 * ball(1000), 5)
    found = survey(georeferenced(sf.merge_clouds([flat(), sky])))
    assert (found["kind"], found["up"], found["up_is_guessed"]) == ("interior", "z", False)
    assert found["floor"]["point"][2] == pytest.approx(UTM[2], abs=0.01)
    assert found["floor"]["tilt"] < 0.1
    assert found["floor"]["ceiling"] == pytest.approx(HEIGHT, rel=0.06)
    np.testing.assert_allclose(found["subject"]["min"] - UTM, 0, atol=0.4)
    np.testing.assert_allclose(found["subject"]["max"] - UTM, (9, 4, HEIGHT), atol=0.4)
    share = 1000 / (1000 + flat().sizes["splat"])
    assert found["background_share"] == pytest.approx(share, rel=0.2)

    eyes = np.array([view["eye"] for view in found["viewpoints"]]) - UTM
    assert ((eyes > (0.3, 0.3, 1.2)) & (eyes < (8.7, 3.7, 1.9))).all()
    assert (eyes[:, 0] < 5).sum() >= 3 <= (eyes[:, 0] > 5).sum()
    for low, high in FURNITURE.values():
        assert not ((eyes > low) & (eyes < high))[:, :2].all(axis=1).any()


@pytest.mark.parametrize("junk", ["sky", "floaters", "reflection"])
def test_much_junk_does_not_hide_the_floor(junk):
    points = {
        "sky": 200 * ball(22_000),
        "floaters": np.random.default_rng(0).uniform((-6, -6, -5), (15, 10, 8), (9000, 3)),
        "reflection": flat().position.values[::6] * (1, 1, -1),
    }[junk]
    found = survey(sf.merge_clouds([flat(), cloud_at(points, 0.05)]))
    assert (found["kind"], found["up"]) == ("interior", "z")
    assert abs(found["floor"]["point"][2]) < 0.01
    assert 1.2 < found["viewpoints"][0]["eye"][2] < 1.9


def test_each_storey_of_a_house_has_places():
    storeys = [sf.transform(flat(), translate=(0, 0, 3 * level)) for level in range(3)]
    found = survey(sf.merge_clouds(storeys))
    assert (found["kind"], found["up"]) == ("interior", "z")
    assert {view["eye"][2] // 3 for view in found["viewpoints"]} == {0, 1, 2}


def statue():
    floor = np.random.default_rng(0).uniform((-3, -3, 0), (3, 3, 0), (6000, 3))
    return coloured([floor, ball(4000) * (0.6, 0.6, 1.2) + (0, 0, 1.2)])


@pytest.mark.parametrize(
    ("make", "kind", "walked", "has_floor"),
    [
        (globe, "object", False, False),
        (statue, "object", False, True),
        (lambda: coloured([box((0, 0, 0), (6, 4, 1))]), "object", False, True),
        (lawn, "site", False, True),
        (lambda: street(walked=False), "site", False, True),
        (street, "site", True, True),
    ],
    ids=["ball", "statue", "closed box", "lawn", "from the air", "on foot"],
)
def test_what_a_scene_is(make, kind, walked, has_floor):
    found = survey(make())
    assert (found["kind"], found["walked"], bool(found["floor"])) == (kind, walked, has_floor)
    assert bool(found["viewpoints"]) == walked


@pytest.mark.parametrize(
    ("rotate", "up"),
    [
        ((0, 0, 0), "z"),
        ((100, 0, 15), "-y"),
        ((-90, 0, 0), "y"),
        ((180, 0, 0), "-z"),
        ((0, 90, 0), "x"),
    ],
)
def test_up_is_guessed_from_the_floor(rotate, up):
    for place in (flat(), street()):
        assert survey(sf.transform(place, rotate=rotate))["up"] == up


def test_real_objects_are_objects(real_data):
    for name, up in (("plant.splat", "-y"), ("angel.compressed.ply", "y"), ("playbot", "-y")):
        found = survey(real_data / "splats" / name)
        assert (found["kind"], found["up"]) == ("object", up)


def test_order_blocks_filters_and_resources_change_nothing(monkeypatch, scheduler):
    cloud = sf.merge_clouds([flat(), flat().assign(position=flat().position + 0.001)]).compute()
    padded = sf.keep_where(sf.merge_clouds([cloud_at(ball(9000) - 50), cloud]), "x > -20")
    assert survey(padded, resources=sf.Resources(scheduler=scheduler)) == survey(cloud)
    # As for a cloud so large that its dense sample is at its limit.
    monkeypatch.setattr(sample, "_SAMPLED", 1000)
    monkeypatch.setattr(sample, "_MOST_DENSE", 6000)
    shuffled = cloud.isel(splat=np.random.default_rng(0).permutation(cloud.sizes["splat"]))
    assert survey(shuffled.chunk(splat=3001)) == survey(cloud) == survey(padded)


def test_the_command_prints_what_python_returns(cli, tmp_path):
    path = save_ply(sf.transform(flat(), rotate=(7, 0, 0)).compute(), tmp_path / "flat.ply")
    assert json.loads(cli("info", path, "--json").out) == sf.info(path)
    text = cli("info", path).out
    assert "an interior; z is up, by a guess" in text
    assert "7.0 degrees off level" in text
    assert "guess" not in cli("info", path, "--up", "z").out


@pytest.mark.parametrize(
    "position",
    [np.zeros((2000, 3)), np.arange(2000)[:, None] * (1, 0, 0), 1e30 * ball(2000), ball(3)],
    ids=["one place", "a line", "vast", "three"],
)
@pytest.mark.filterwarnings("error")
def test_odd_clouds_are_surveyed(position):
    assert not survey(cloud_at(position))["viewpoints"]
