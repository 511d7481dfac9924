"""3D Tiles in CesiumJS and against streamed SOG; reprojection; trimming; `--each`."""

import itertools
import shutil
import sys

import numpy as np
from harness import (
    PEER,
    REFERENCE,
    ROOT,
    SPLATFLOW,
    city,
    measure,
    parser,
    report,
    side_by_side,
    work_folder,
)

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.splats import geodesy
from tests.splats.reference import rotation_matrices
from tests.splats.sources.plies import world
from tests.splats.writers.test_tileset import PLACE, leaves_on_earth
from tests.support import engine

CONVERT = [*SPLATFLOW, "convert", "--overwrite"]
CAPTURES = {"plant": "plant.splat", "playbot": "playbot", "angel": "angel.compressed.ply"}
COPIES = 200


def main():
    parts = {"time": tiles, "each": each, "trim": trim, "place": place, "pictures": pictures}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    given = arguments.parse_args()
    with work_folder(given.work) as folder:
        for name in [given.only] if given.only else parts:
            parts[name](folder)


def tiles(folder):
    source, out = city(folder, 20_000_000), folder / "web"
    located = ["--up", "z", "--location", ",".join(map(str, PLACE))]
    convert = [*CONVERT, "--memory", "1GB", source]
    ours, sog = side_by_side(
        {
            "tiles": [*convert, out / "tiles/tileset.json", *located],
            "sog": [*convert, out / "sog/lod-meta.json"],
        }
    ).values()
    report("The 20M city to 3D Tiles with --memory 1GB: peak MB", ours.peak_mb, at_most=1000)
    report(
        "Its time over that of streamed SOG",
        ours.seconds / sog.seconds,
        at_most=1,
        detail=f"{ours.seconds:.1f} s against {sog.seconds:.1f} s; {ours.stages}",
    )
    shutil.rmtree(out)


def each(folder):
    (frames := folder / "frames").mkdir(exist_ok=True)
    for number in range(COPIES):
        shutil.copy(REFERENCE / "data/splats/plant.splat", frames / f"{number}.splat")
    command = [*CONVERT, frames / "*.splat", frames / "ours/{name}.compressed.ply", "--each"]
    ours = side_by_side({"ours": command})["ours"]
    loop = (
        [*PEER, file, frames / f"{file.stem}.compressed.ply"] for file in frames.glob("*.splat")
    )
    peer_seconds = sum(measure(step).seconds for step in loop)
    report(
        f"{COPIES} plants with --each: times as fast as a loop of the peer",
        peer_seconds / ours.seconds,
        at_least=10,
        detail=f"{ours.seconds:.1f} s and {ours.peak_mb:.0f} MB against {peer_seconds:.1f} s",
    )
    shutil.rmtree(frames)


def trim(folder):
    """Each block reaches 15% of its width into its neighbours."""
    whole = sf.open_cloud(city(folder, 2_000_000)).compute()
    whole["number"] = "splat", np.arange(whole.sizes["splat"], dtype="i4")
    ground = whole.position.values[:, :2]
    low, high = np.percentile(ground, [0.1, 99.9], axis=0)
    thirds = (3 * (ground - low) / (high - low)).clip(0, 3)
    blocks = [folder / f"blocks/{number}.ply" for number in range(9)]
    for block, corner in zip(blocks, itertools.product(range(3), repeat=2), strict=True):
        inside = (np.abs(thirds - corner - 0.5) <= 0.65).all(axis=1)
        sf.write_cloud(whole.isel(splat=inside), block, extra_properties=True, overwrite=True)
    merged = folder / "blocks/site.zarr"
    measure([*CONVERT, *blocks, merged, "--trim-overlap"])
    copies = np.bincount(sf.open_cloud(merged).number.values, minlength=len(ground))
    report("Nine blocks, trimmed: % of the splats once", 100 * (copies == 1).mean(), at_least=99.5)
    report("% more than once", 100 * (copies > 1).mean(), at_most=0.5)
    shutil.rmtree(merged.parent)


def place(folder):
    from scipy.spatial import KDTree

    site, out = geodesy.site(500_000), folder / "site/tileset.json"
    sf.write_cloud(site, out, overwrite=True)
    expected = geodesy.exactly(world(site), geodesy.UTM, 4978)
    misses, _ = KDTree(leaves_on_earth(out)).query(expected)
    report("A 5 km site in UTM as tiles: mm from pyproj's place", 1e3 * misses.max(), at_most=10)
    turns = geodesy.turns_of(geodesy.derivatives(world(site), geodesy.UTM, 4978))
    angles = geodesy.degrees_between(
        sf.reproject(site, "EPSG:4978").rotation.values,
        turns @ rotation_matrices(site.rotation.values),
    )
    report("Degrees from its orientation, before quantizing", angles.max(), at_most=0.05)
    shutil.rmtree(out.parent)


def pictures(folder):
    if reason := engine.missing():
        sys.exit(reason)
    for name, capture in CAPTURES.items():
        cloud = sf.open_cloud(REFERENCE / "data/splats" / capture)
        source, out = folder / f"{name}/source.ply", folder / f"{name}/tileset.json"
        sf.write_cloud(cloud, source, overwrite=True)
        sf.write_cloud(cloud, out, location=PLACE, overwrite=True)
        eye, target = engine.views(cloud.position.values)[0]
        picture, drawn = engine.draw_tiles(out, PLACE, eye, target)
        report(
            f"{name} in CesiumJS, close up: dB",
            engine.psnr(picture, engine.draw(source, eye, target)),
            at_least=29,
            detail=f"{drawn['splats']:,} splats of degree {drawn['shDegree']}",
        )
        far = target + 10 * (eye - target)
        picture, drawn = engine.draw_tiles(out, PLACE, far, target)
        holes = engine.holes(picture, engine.draw(source, far, target))
        report(
            f"{name} from ten times as far: share of the splats drawn",
            drawn["splats"] / cloud.sizes["splat"],
            at_most=1 / 3,
            detail=f"{holes:.1%} of the pixels inside the engine's outline are empty",
        )
        shutil.rmtree(out.parent)


if __name__ == "__main__":
    main()
