"""Terrain: generation, memory of exports, fluvial worlds, elevation models and compact tiles.

`speed` needs `pip install pyfastnoiselite`, `memory` 30 GB of disk for the full-size tileset, and
`tiles` Chromium and $SPLATFLOW_NODE_MODULES.
"""

import itertools
import json
import shutil
import statistics
import sys
import time
import timeit
import zipfile

import dask
import numpy as np
import rasterio
import rasterio.warp
from harness import ROOT, SPLATFLOW, floor, measure, parser, report, side_by_side, work_folder
from PIL import Image

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.terrain import drainage, placed

DOMAIN = sf.Domain(-7500, 1000, step=1)
SIDE, OCTAVES, WAVELENGTH = 2048, 6, 256
REPEATS = 9
BUDGET_MB = 512

seeds = itertools.count()  # A new seed each time, so that no run finds its calibration cached.


def peer():
    from pyfastnoiselite.pyfastnoiselite import FastNoiseLite, FractalType, NoiseType

    generator = FastNoiseLite(7)
    generator.noise_type = NoiseType.NoiseType_OpenSimplex2
    generator.fractal_type = FractalType.FractalType_FBm
    generator.fractal_octaves, generator.frequency = OCTAVES, 1 / WAVELENGTH
    # Made ahead, so that the peer is timed on its noise alone.
    points = np.mgrid[:SIDE, :SIDE][::-1].reshape(2, -1).astype(np.float32)
    return lambda: generator.gen_from_coords(points)


def field(**options):
    recipe = {"octaves": OCTAVES, "wavelength": WAVELENGTH, "domain": DOMAIN, **options}
    return lambda: sf.heightfield(SIDE, SIDE, seed=next(seeds), **recipe).values


def window(side):
    """Read a window of the default recipe that straddles four blocks: the worst case."""
    part = slice(side // 2 - 200, side // 2 + 312)
    return lambda: sf.heightfield(side, side, seed=next(seeds), domain=DOMAIN)[part, part].values


def median_seconds(jobs):
    runs = {name: [] for name in jobs}
    for _ in range(1 + REPEATS):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            runs[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in runs.items()}


def speed():
    jobs = {"peer": peer(), "default": field(), "fbm": field(kind="fbm"), "warp": field(warp=40)}
    jobs |= {"narrow": window(4096), "wide": window(2**20)}
    with dask.config.set(scheduler="synchronous"):
        took = median_seconds(jobs)

    def compare(what, first, second, **target):
        detail = f"({took[first] * 1e3:.0f} ms and {took[second] * 1e3:.0f} ms)"
        report(what, took[first] / took[second], detail=detail, **target)

    compare("2048² in 6 octaves, times as fast as pyfastnoiselite", "peer", "default", at_least=7)
    compare("  as plain fBm", "peer", "fbm", at_least=7)
    compare("  with domain warp, against the peer without", "peer", "warp", at_least=5)
    compare("512² window, cost in a 2^20 world over a 4096 world", "wide", "narrow", at_most=3)
    compare("  over the 2048² field", "wide", "default", at_most=1)


def overviews(folder):
    """Each overview is 512² samples, against a window of as many, in CPU time on one thread."""

    def seconds(field):
        return min(timeit.repeat(lambda: field.values, timer=time.process_time, number=1, repeat=7))

    for kind, most, more in ("eroded", 2, {}), ("eroded", 2, {"warp": 40}), ("fluvial", 4, {}):
        world = sf.heightfield(2**20, 2**20, seed=7, kind=kind, land_fraction=0.6, **more)
        one, four = (slice(2**18, 2**18 + side) for side in (512, 1024))
        corner, ratios, errors = world[four, four], {}, {}
        with dask.config.set(scheduler="synchronous"):
            plain, exact = seconds(world[one, one]), corner.values
            for step in (2**n for n in range(1, 12)):
                first = min(2**18 // step, 2**20 // step - 512) // 512 * 512
                small = sf.overview(world, step)[first : first + 512, first : first + 512]
                ratios[step] = seconds(small) / plain
            for step in 2, 8, 32, 128:
                near, true = sf.overview(corner, step).values, exact[::step, ::step]
                errors[step] = np.sqrt(np.mean((near - true.astype(float))[true > 0] ** 2))
        detail = " ".join(f"{step}: {ratio:.1f}" for step, ratio in ratios.items())
        what = f"Overview of {kind} {more or ''}, worst time over a plain window"
        report(what, max(ratios.values()), at_most=most, detail=f"({detail})")
        detail = " ".join(f"{step}: {error:.0f}" for step, error in errors.items())
        report(
            "  RMS from the slice, on land up to 1000", max(errors.values()), detail=f"({detail})"
        )
        if not more:
            flags = "--size", 2**20, "--kind", kind, "--preview", 1024, "--overwrite"
            cost = measure([*SPLATFLOW, "terrain", folder / "map.png", *flags])
            report("  CPU seconds for a map of the whole world", cost.cpu_seconds, at_most=10)


def memory(folder, side):
    def run(what, *arguments):
        cost = measure([*SPLATFLOW, *arguments, "--memory", f"{BUDGET_MB}MB"])
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        least = measure(floor(copy := folder.with_name("floor"), folder)).seconds
        copy.unlink()
        detail = f"({cost.seconds:.1f} s, floor {least:.1f} s, {size / 1e6:,.0f} MB) {cost.stages}"
        report(f"{what}, peak MB", cost.peak_mb, at_most=BUDGET_MB, detail=detail)

    exports = [
        (2 * side, "land.zarr"),
        (side, "land.tif"),
        (side, "land.png"),
        (side, "land.r16"),
        (side + 1, "land.png", "--tile-size", side // 4 + 1),
        (side, "tileset.json"),
    ]
    for samples, name, *flags in exports:
        what = " ".join(map(str, [f"{samples}² to {name}", *flags]))
        run(what, "terrain", folder / name, "--size", samples, "--seed", 7, *flags)
        if name == "land.zarr":
            run("  its preview", "preview", folder / name, folder / "preview.png")
        shutil.rmtree(folder)


def rivers():
    for seed in (1, 2, 3):
        world = sf.heightfield(2049, 2049, seed=seed, kind="fluvial")
        heights, flow = world.values, sf.terrain_layer(world, "flow").values
        eroded = drainage.closed_share(sf.heightfield(2049, 2049, seed=seed).values)
        closed, detail = drainage.closed_share(heights), f"(eroded: {eroded:.1%})"
        report(f"Seed {seed}, share of land in closed basins", closed, at_most=0, detail=detail)
        largest, whole = drainage.largest_rivers(heights, flow)
        report("  rivers that end inland", np.sum(~whole), at_most=0, detail=f"of {whole.size}")
        near = drainage.share_near_peer(heights, flow, largest)
        report("  share of the largest within 2 samples of pyflwdir's", near, at_least=0.9)

    def cut(side, first, count, seed):
        part = slice(first, first + count)
        return sf.heightfield(side, side, seed=seed, kind="fluvial")[part, part].values

    # Each world is new, so nothing of it is cached. The window touches four blocks.
    jobs = {"whole": lambda: cut(513, 0, 513, next(seeds))}
    jobs["window"] = lambda: cut(2**20, 300_000, 513, next(seeds))
    with dask.config.set(scheduler="synchronous"):
        took = median_seconds(jobs)
    ratio = took["window"] / took["whole"]
    detail = f"({took['window'] * 1e3:.0f} ms and {took['whole'] * 1e3:.0f} ms)"
    report("513² window of 2^20, time over a whole 513² world", ratio, at_most=10, detail=detail)
    window = cut(2**20, 300_000, 513, 1)
    wider = sf.heightfield(2**20, 2**20, seed=1, kind="fluvial", chunks=1500)
    around = wider[299_500:301_000, 299_500:301_000].values[500:1013, 500:1013]
    detail = f"({np.mean(window > 0):.0%} land)"
    report("  samples unlike a larger window's", np.sum(window != around), at_most=0, detail=detail)


def fluvial(folder, side):
    flags = "--size", side, "--seed", 7, "--memory", f"{BUDGET_MB}MB", "--overwrite"
    command = [*SPLATFLOW, "terrain", folder / "land.zarr", *flags, "--kind"]
    costs = side_by_side({kind: [*command, kind] for kind in ("eroded", "fluvial")}, repeats=1)
    ours, eroded = costs["fluvial"], costs["eroded"]
    detail = f"({ours.seconds:.1f} s and {eroded.seconds:.1f} s; CPU {ours.cpu_seconds:.1f} s and "
    detail += f"{eroded.cpu_seconds:.1f} s)"
    ratio = ours.seconds / eroded.seconds
    report(f"{side}² fluvial to zarr, time over eroded", ratio, at_most=15, detail=detail)
    report("  peak MB", ours.peak_mb, at_most=BUDGET_MB)
    shutil.rmtree(folder)


def models(folder, side):
    """Resample a tile like SRTM's, and then read large exports back."""
    folder.mkdir()
    values = sf.heightfield(3601, 3601, kind="fluvial", domain=sf.Domain(200, 3000)).values
    values = values.astype("i2")
    values[900:1100, 2000:2300] = -32768
    grid = rasterio.Affine(1 / 3600, 0, 8, 0, -1 / 3600, 47)
    profile = 3601, 3601, 1, "EPSG:4326", grid, "int16", -32768
    with rasterio.open(folder / "dem.tif", "w", "GTiff", *profile) as file:
        file.write(values, 1)
    flags = "--from", folder / "dem.tif", "--size", 1009, "--fill-voids"
    cost = measure([*SPLATFLOW, "terrain", folder / "map.png", *flags])
    about, expected = json.loads((folder / "map.png.json").read_text()), np.empty((1009, 1009))
    rasterio.warp.reproject(
        np.where(values < 0, np.nan, values), expected, grid, src_crs="EPSG:4326",
        src_nodata=np.nan, dst_transform=grid * grid.scale(3601 / 1009), dst_crs="EPSG:4326",
        dst_nodata=np.nan, resampling=rasterio.enums.Resampling.bilinear,
    )  # fmt: skip
    heights = about["offset"] + about["scale"] * np.array(Image.open(folder / "map.png"))
    known = sf.open_terrain(folder / "dem.tif", size=(1009, 1009)).notnull().values
    worst = np.nanmax(np.abs(heights - expected)[known]) / about["scale"]
    detail = f"(of {about['scale']:.3f} m, {cost.seconds:.1f} s)"
    report("3601² with a void to 1009², 16-bit steps from GDAL", worst, at_most=0.51, detail=detail)
    for name in ("land.tif", "land.png"):
        measure([*SPLATFLOW, "terrain", folder / name, "--size", side])
        flags = "--from", folder / name, "--memory", f"{BUDGET_MB}MB", "--overwrite"
        for more in [], ["--size", 4033]:
            cost = measure([*SPLATFLOW, "terrain", folder / "out.zarr", *flags, *more])
            what = f"{side}² {name} to zarr{' at 4033²' * bool(more)}, peak MB"
            report(what, cost.peak_mb, at_most=BUDGET_MB, detail=f"({cost.seconds:.1f} s)")
        (folder / name).unlink()
    shutil.rmtree(folder)


def mosaic(folder):
    """Join 16 tiles like SRTM's, as they are and zipped, and reproject them."""
    folder.mkdir()
    world = sf.heightfield(14401, 14401, domain=sf.Domain(200, 3000))
    for i, j in itertools.product(range(4), repeat=2):
        tile = folder / f"N{47 - i}E{7 + j:03}.hgt"
        world[3600 * i :, 3600 * j :][:3601, :3601].values.astype(">i2").tofile(tile)
        with zipfile.ZipFile(f"{tile}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(tile, tile.name)
    for pattern, *more in ["*.hgt"], ["*.zip"], ["*.hgt", "--to-crs", "EPSG:32632"]:
        flags = "--from", folder / pattern, *more, "--memory", f"{BUDGET_MB}MB"
        cost = measure([*SPLATFLOW, "terrain", folder / "out.tif", *flags])
        what = f"16 tiles of 3601², {' '.join([pattern, *more])}, to a GeoTIFF, peak MB"
        detail = f"({cost.seconds:.1f} s, CPU {cost.cpu_seconds:.1f} s)"
        report(what, cost.peak_mb, at_most=BUDGET_MB, detail=detail)
        if not more:
            with rasterio.open(folder / "out.tif") as file:
                found = file.read(1, window=((7000, 7400), (0, 14401)))
            report(
                "  samples unlike the tiles'", np.sum(found != world[7000:7400].values), at_most=0
            )
        (folder / "out.tif").unlink()
    shutil.rmtree(folder)


def tiles(folder):
    side, crs, (east, north) = 6668, "EPSG:32633", (400_000, 5_200_000)  # 200 km
    flags = "--size", side, "--seed", 7, "--crs", crs, "--origin", f"{east},{north}", "--compact"
    path = folder / "tileset.json"
    cost = measure([*SPLATFLOW, "terrain", path, *flags, "--stats", "--memory", f"{BUDGET_MB}MB"])
    size = path.stat().st_size + sum(each.stat().st_size for each in folder.rglob("*.glb"))
    report("200 km of compact tiles, bytes per sample", size / side**2, at_most=8)
    report("  peak MB", cost.peak_mb, at_most=BUDGET_MB, detail=cost.stages)
    audit = (folder / "stats.json").read_text()
    report("  faults in the audit", sum(map(audit.count, placed.FAULTS)), at_most=0)
    world = sf.heightfield(side, side, seed=7)
    survey = placed.Survey(world.values, east + world.x.values, north - world.y.values, crs)
    shares = (survey.vertex_error(at) / at.entry["geometricError"] for at in placed.tiles_of(path))
    report("  furthest vertex from pyproj's place, over its tile's error", max(shares), at_most=1)
    views = [[0, 0, 4000, 0, -35], [-80e3, -80e3, 2000, 45, -30], [0, -60e3, 45e3, 0, -55]]
    cracks, levels = placed.cracks_in_cesium(folder, views)
    report("  pixels of cracks in CesiumJS", cracks, at_most=0, detail=f"(levels drawn: {levels})")


def main():
    parts = "speed", "overviews", "memory", "rivers", "fluvial", "models", "mosaic", "tiles"
    arguments = parser(__doc__)
    arguments.add_argument("--side", type=int, default=16384, help="of exports; zarr's is twice it")
    arguments.add_argument("--only", choices=parts)
    options = arguments.parse_args()
    with work_folder(options.work) as work:
        folder, side = work / "terrain-output", options.side
        runs = {
            "speed": speed,
            "overviews": lambda: overviews(folder),
            "memory": lambda: memory(folder, side),
            "rivers": rivers,
            "fluvial": lambda: fluvial(folder, side),
            "models": lambda: models(folder, side),
            "mosaic": lambda: mosaic(folder),
            "tiles": lambda: tiles(folder),
        }
        for part in [options.only] if options.only else parts:
            shutil.rmtree(folder, ignore_errors=True)
            runs[part]()


if __name__ == "__main__":
    main()
