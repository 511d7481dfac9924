"""The cost of a view: worked out by hand, and against CesiumJS."""

import json
from pathlib import Path

import numpy as np
import pytest

import splatflow as sf
from tests.lod.assets import DISTANCE_PER_ERROR, Quadtree, grid, image, save, tile, tileset
from tests.lod.test_causes import ON_EARTH, empty_parent, splats, strayed
from tests.lod.test_hierarchies import group, model
from tests.support.node import run_node


def seen_from(path, *cameras, **rules):
    stats = sf.lod_stats(path).compute()
    views = sf.view_costs(stats, sf.LodRules(cameras=cameras, **rules))
    return [
        (
            view,
            *(
                {name.removesuffix(".glb") for name in stats.tile_name.values[flags]}
                for flags in (view.drawn, view.loaded)
            ),
        )
        for view in views
    ]


def above(x, y, height):
    return [x, y, height, x, y, 0]


def test_what_is_drawn_loaded_and_needed_first(tmp_path):
    tree = Quadtree(images=["atlas.png"], primitives=2)
    tree.files["atlas.png"] = image(16)
    path, reach = tree.save(tmp_path), 70 * DISTANCE_PER_ERROR + 1
    far, nearer, close, gone, away = seen_from(
        path,
        above(400, 400, reach + 1),
        above(400, 400, reach - 1),
        above(100, 100, 50),
        above(400, 400, 801 * DISTANCE_PER_ERROR),
        [400, 400, 50, 400, 400, 99],
    )
    quarters = {"r0", "r1", "r2", "r3"}
    assert (far[1:], nearer[1:]) == (({"r"}, {"r"}), (quarters, {"r"} | quarters))
    assert gone[1:] == away[1:] == (set(), set())
    view, drawn, loaded = close
    assert (drawn, loaded) == ({"r00"}, {"r", "r00", "r01", "r02", "r03"} | quarters)
    shared = path.stat().st_size + len(tree.files["atlas.png"])
    assert view.cost._asdict() == {
        "drawn_tiles": 1,
        "loaded_tiles": 9,
        "requests": 11,
        "bytes": shared + sum(len(tree.files[f"{name}.glb"]) for name in loaded),
        "triangles": 128,
        "points": 0,
        "splats": 0,
        "draw_calls": 2,
        "gpu_bytes": 9 * (81 * 20 + 128 * 12) + 16 * 16 * 4,
    }
    assert view.first_picture[2:4] == (3, shared + len(tree.files["r.glb"]))


def test_add_keeps_the_parent_and_loads_only_what_is_in_view(tmp_path):
    tree = Quadtree()
    tree.tiles["r"]["refine"] = "ADD"
    ((_, drawn, loaded),) = seen_from(tree.save(tmp_path), above(100, 100, 50))
    assert drawn == loaded == {"r", "r0", "r00"}


def test_a_missing_child_keeps_its_parent_on_the_screen(tmp_path):
    tree = Quadtree()
    del tree.files["r03.glb"]
    assert seen_from(tree.save(tmp_path), above(100, 100, 50))[0][1] == {"r0"}


def test_a_geographic_camera_is_a_camera_in_earth_centred_coordinates(tmp_path, cli):
    tree = Quadtree()
    flags = ["--geographic-camera", "45.001,0.001,50,45.001,0.001,0", "--overwrite"]
    assert "placed on the Earth" in cli("lod-stats", tree.save(tmp_path), tmp_path, *flags).err
    tree.tiles["r"]["transform"] = ON_EARTH
    cli("lod-stats", tree.save(tmp_path), tmp_path, *flags)
    (view,) = json.loads((tmp_path / "stats.json").read_text())["views"]
    local = np.linalg.solve(np.reshape(ON_EARTH, (4, 4)).T, [*view["eye"], 1])
    assert local[:3] == pytest.approx([111.3, 110.6, 50], abs=0.1)
    assert (view["drawnTiles"], view["loadedTiles"]) == (1, 9)


def test_far_floaters_do_not_move_the_cameras(tmp_path):
    def eyes(*boxes):
        files = {f"{n}.glb": splats(*box) for n, box in enumerate(boxes)}
        root = tile(None, 99, *map(tile, files))
        path = save(tmp_path, {"tileset.json": tileset(root)} | files)
        return [view.eye for view in sf.view_costs(sf.lod_stats(path))]

    scene = [(1000, [x, 0, 0], [x + 10, 30, 2]) for x in (0, 10, 20)]
    sky = [-4000, -4000, -4000], [4030, 4030, 4002]
    assert eyes((20, *sky), *scene) == eyes(*scene)
    whole, _, surface = eyes((2000, *sky), *scene)
    assert np.linalg.norm(whole) > 8000 > 50 > np.linalg.norm(surface)


def test_a_cogs_asset_draws_the_lod_for_its_distance(tmp_path):
    asset = {"entities": [group([10, 50], model("fine.glb"), model("coarse.glb"))]}
    path = save(tmp_path, {"a.asset": asset, "fine.glb": grid(2), "coarse.glb": grid(1)})
    views = seen_from(path, *(above(0.5, 0.5, height) for height in (5, 30, 99)))
    assert [drawn for _, drawn, _ in views] == [{"fine"}, {"coarse"}, set()]


def test_streamed_sog_fetches_whole_files(real_data):
    folder = real_data / "splats/playbot"
    ((view, _, _),) = seen_from(folder / "lod-meta.json", [0, 0, 30])
    files = [folder / "lod-meta.json", *(folder / "2_0").iterdir()]
    assert view.cost[2:4] == (len(files), sum(file.stat().st_size for file in files))
    assert (view.cost.splats, view.first_picture.splats) == (125_000, 1873)


def assorted(folder):
    """An empty tile, a stray, an external tileset, a sphere, ADD, and a request volume."""
    tree = Quadtree(4, images=[image(16)])
    tree.tiles["r"]["transform"] = ON_EARTH
    for name, each in tree.tiles.items():
        each["geometricError"] *= 3 if len(name) > 1 else 1
    empty_parent(tree)
    strayed(tree)
    tree.files["part.json"] = tileset(tree.tiles["r0"])
    reference = tile("part.json", 15, boundingVolume=tree.tiles["r0"]["boundingVolume"])
    tree.tiles["r"]["children"][0] = reference
    tree.tiles["r03"]["boundingVolume"] = {"sphere": [300, 300, 0, 142]}
    tree.tiles["r3"]["refine"] = "ADD"
    tree.tiles["r30"]["viewerRequestVolume"] = {"sphere": [500, 500, 0, 400]}
    return tree.save(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nasa_terrain", "tileset_of_tilesets", "implicit_quadtree", None])
def test_cesium_chooses_the_same_tiles(tmp_path, real_data, chromium, name):
    path = real_data / "tilesets" / name / "tileset.json" if name else assorted(tmp_path)
    stats, rules = sf.lod_stats(path).compute(), sf.LodRules(reference_screen_size=450)
    views = sf.view_costs(stats, rules)
    cameras = [{"eye": view.eye, "target": view.target, "up": view.up} for view in views]
    context = {"width": 800, "height": 450, "fov": rules.reference_field_of_view, "views": cameras}
    script = Path(__file__).with_name("cesium_views.mjs")
    theirs = run_node(script, "cesium", chromium, path.resolve(), json.dumps(context))
    for view, seen in zip(views, theirs, strict=True):
        assert sorted(stats.tile_name.values[view.drawn]) == sorted(seen["drawn"]) != []
        assert (view.cost.requests, view.cost.bytes) == (seen["requests"], seen["bytes"])
