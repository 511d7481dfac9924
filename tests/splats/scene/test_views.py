"""Pictures, scores and pages of a place are taken from inside it, or through the user's cameras."""

import json

import numpy as np
import pytest
from PIL import Image

import splatflow as sf
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe
from tests.splats.scene.places import FURNITURE, HEIGHT, flat
from tests.splats.viewer import client

EYES = [(1, 3.5, 1.5), (8, 0.5, 1.5)]


@pytest.fixture
def cameras(tmp_path):
    """3DGS's cameras.json, for level cameras that look along x and against it."""
    entries = [
        {"id": n, "img_name": f"{n}.jpg", "width": 600, "height": 400, "fx": 300, "fy": 300}
        | {"position": eye, "rotation": [[0, 0, way], [-way, 0, 0], [0, -1, 0]]}
        for n, (eye, way) in enumerate(zip(EYES, (1, -1), strict=True))
    ]
    (path := tmp_path / "cameras.json").write_text(json.dumps(entries))
    return path


def is_indoors(points):
    return ((np.asarray(points) > 0) & (np.asarray(points) < (9, 4, HEIGHT))).all()


@pytest.mark.parametrize("piece", ["bed", "stool"])
def test_the_loss_of_a_piece_of_furniture_shows_in_the_score(piece):
    low, high = np.array(FURNITURE[piece]) + np.array([(-0.02, -0.02, 0.02), (0.02, 0.02, 0.02)])
    without = sf.crop(flat(), box=(low, high), outside=True)
    found = sf.compare(flat(), without, size=32)
    assert found.psnr < 45
    assert is_indoors(found.eye)


def test_inside_is_the_surveys_best_view_and_a_sheet_begins_with_it():
    best = sf.info(flat())["scene"]["viewpoints"][0]
    inside = sf.render(flat(), size=(48, 32), inside=True)
    np.testing.assert_allclose(
        inside.colour, sf.render(flat(), size=(48, 32), fov=75, **best).colour, atol=0.01
    )
    # Larger, since viewers skip the far walls' splats where they are far under a pixel.
    assert (sf.render(flat(), size=(144, 96), inside=True).alpha > 0.5).mean() > 0.95
    sheet = sf.render(flat(), size=(148, 66), grid=True).colour.values
    tiles = [sheet[y : y + 32, x : x + 48] for y in (0, 34) for x in (0, 50, 100)]
    np.testing.assert_array_equal(tiles[0], inside.colour)
    assert len({tile.tobytes() for tile in tiles}) == 6


def test_a_sheet_of_an_object_circles_it(tmp_path):
    sf.write_cloud(globe(), tmp_path / "sheet.png", size=148, grid=True)
    pixels = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)
    assert pixels.shape == (74, 148, 3)
    assert (abs(pixels[18::38, 24::50] - pixels[0, 0]).max(axis=2) > 20).all()


def test_a_users_cameras_give_the_views(cameras, cli, tmp_path):
    fov = np.degrees(2 * np.arctan(200 / 300))
    same = sf.render(flat(), size=(48, 32), eye=EYES[0], target=(2, 3.5, 1.5), fov=fov, up="z")
    np.testing.assert_allclose(
        sf.render(flat(), size=48, cameras=cameras).colour, same.colour, atol=0.01
    )
    path = save_ply(flat(), tmp_path / "flat.ply")
    found = json.loads(cli("compare", path, path, "--size", 48, "--cameras", cameras, "--json").out)
    assert [tuple(view["eye"]) for view in found["views"]] == EYES
    assert (found["size"], found["fov"]) == ([48, 32], pytest.approx(fov))
    refused = cli("convert", path, tmp_path / "out.ply", "--cameras", cameras)
    assert "only give the views of a max_size" in refused.err


def test_a_page_opens_inside(cameras, tmp_path):
    def first_view(**options):
        sf.write_cloud(flat(), page := tmp_path / "flat.html", overwrite=True, **options)
        view = client.first_view(page)
        x, y, z = view["eye"]  # The page has y up.
        return (x, -z, y), view["mode"]

    eye, mode = first_view()
    assert is_indoors(eye)
    assert mode == "fly"
    np.testing.assert_allclose(first_view(cameras=cameras)[0], EYES[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inside": True}, "no place to stand in this scan: it is an object"),
        ({"inside": True, "eye": (1, 2, 3)}, "either inside or eye"),
        ({"grid": True, "azimuth": 4}, "either grid or azimuth"),
        ({"inside": "no"}, "True or False"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.render(globe(), **options)
