"""The renderer against the PlayCanvas engine, `compare`, `--max-size`, and pictures of a city."""

import sys
import warnings

import numpy as np
import rasterio
from harness import (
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
from tests.splats.reference import SH_C0
from tests.support import engine

CAPTURES = {"plant": "plant.splat", "playbot": "playbot", "angel": "angel.compressed.ply"}
LIMITS = ["--memory", "512MB", "--overwrite"]


def capture(folder, name):
    """Return a capture as a PLY, which the engine can read."""
    if not (path := folder / f"{name}.ply").exists():
        sf.write_cloud(sf.open_cloud(REFERENCE / "data" / "splats" / CAPTURES[name]), path)
    return path


def fidelity(folder, _):
    for name in CAPTURES:
        cloud = sf.open_cloud(path := capture(folder, name))
        scores = []
        for eye, target in engine.views(cloud.position.values):
            view = {"eye": eye, "target": target, "up": "-y", "background": "#1a1a1a"}
            own = np.rint(255 * sf.render(cloud, size=(512, 512), **view).colour.values)
            scores.append(engine.psnr(own, engine.draw(path, eye, target)))
        detail = ", ".join(f"{score:.1f}" for score in scores)
        report(f"{name} against the engine, dB", min(scores), at_least=38, detail=detail)


def ranking(folder, _):
    for name in ("plant", "playbot"):
        cloud = sf.open_cloud(path := capture(folder, name))
        views = engine.views(cloud.position.values)
        originals = np.array([engine.draw(path, *view) for view in views])
        own, theirs = {}, {}
        for label in ("sog", "spz", 0.5, 0.25, 0.1):
            if isinstance(label, str):
                sf.write_cloud(cloud, other := folder / f"other.{label}", overwrite=True)
                changed = sf.open_cloud(other)
            else:
                changed = sf.decimate(cloud, fraction=label)
            sf.write_cloud(changed, other := folder / "other.ply", overwrite=True)
            own[label] = float(sf.compare(cloud, changed).psnr)
            pictures = np.array([engine.draw(other, *view) for view in views])
            theirs[label] = engine.psnr(pictures, originals)
            print(f"  {name}, {label}: {own[label]:.2f} dB; the engine's {theirs[label]:.2f} dB")
        swapped = sum(own[a] > own[b] and theirs[a] < theirs[b] for a in own for b in own)
        report(f"{name}: pairs that the engine ranks the other way", swapped, at_most=0)


def size_limit(folder, _):
    for name in ("plant", "playbot"):
        cloud = sf.open_cloud(capture(folder, name))
        for ending in ("compressed.ply", "sog", "spz"):
            path = folder / f"limited.{ending}"
            plain = sf.write_cloud(cloud, path, overwrite=True).bytes
            for parts in (2, 10):
                limit, what = plain // parts, f"{name}.{ending} in 1/{parts}"
                written = sf.write_cloud(cloud, path, max_size=limit, overwrite=True)
                found = sf.compare(cloud, path)
                choice = f"{written.count:,} splats of degree {int(found.sh_degree[1])}"
                share = written.bytes / limit
                report(f"{what}, of the limit", share, at_least=0.9, at_most=1, detail=choice)
                _decimate_to_fit(cloud, path, limit)
                alone = float(sf.compare(cloud, path).psnr)
                gain, detail = round(float(found.psnr) - alone, 2), f"from {alone:.2f}"
                report("  dB over decimation alone", gain, at_least=0, detail=detail)


def _decimate_to_fit(cloud, path, limit):
    """Write the most splats that fit, by bisection to a 512th of the cloud."""

    def size_of(fraction):
        return sf.write_cloud(sf.decimate(cloud, fraction=fraction), path, overwrite=True).bytes

    fitting = 0
    for step in 0.5 ** np.arange(1, 10):
        fitting += step * (size_of(fitting + step) <= limit)
    size_of(fitting)


def picture(folder, arguments):
    scan, png = city(folder, arguments.count), folder / "city.png"
    preview = [*SPLATFLOW, "preview", scan, png, "--size", "1920x1080", *LIMITS]
    commands = {
        "conversion": [*SPLATFLOW, "convert", scan, folder / "city.compressed.ply", *LIMITS],
        "orthographic": preview,
        "perspective": [*preview, "--fov", 45],
        "street level": [*preview, "--eye", "-300,-300,30", "--target", "0,0,0"],
    }
    for command in commands.values():
        measure(command)  # Compiles the kernels.
    costs = side_by_side(commands, arguments.repeats)
    plain = costs.pop("conversion").seconds
    for name, cost in costs.items():
        detail = f"{cost.seconds:.1f} s against {plain:.1f} s ({cost.stages})"
        report(f"1920x1080, {name}, in conversions", cost.seconds / plain, at_most=2, detail=detail)
        report("  peak MB", cost.peak_mb, at_most=512)


def orthophoto(folder, arguments):
    scan, marker, where = (
        city(folder, arguments.count),
        folder / "marker.ply",
        (431.27, -377.71, 90),
    )
    splat = sf.open_cloud(scan).isel(splat=[0]).compute()
    splat.position.values[:] = where
    splat.log_scale[:], splat.opacity_logit[:] = np.log(0.04), 9
    splat.sh_dc[:] = np.array([0.5, -0.5, 0.5]) / SH_C0
    sf.write_cloud(splat, marker, overwrite=True)
    grid = ["--pixel-size", 1000 / 16_384, "--bounds", "-500,-500,500,500"]
    command = [*SPLATFLOW, "convert", scan, marker]
    cost = measure([*command, first := folder / "ortho.tif", *grid, *LIMITS])
    detail = f"{cost.seconds:.1f} s ({cost.stages})"
    report("Orthophoto of 16,384 pixels a side, peak MB", cost.peak_mb, at_most=512, detail=detail)
    other = ["--memory", "2GB", "--workers", 1, "--overwrite"]
    measure([*command, second := folder / "other.tif", *grid, *other])
    with rasterio.open(first) as one, rasterio.open(second) as two:
        windows = (window for _, window in one.block_windows())
        unequal = sum((one.read(window=at) != two.read(window=at)).sum() for at in windows)
        report("  values that differ on other resources", unequal, at_most=0)
        row, column = one.index(*where[:2])
        red, green, blue, alpha = one.read(window=((row - 2, row + 3), (column - 2, column + 3)))
    found = np.unravel_index(((red / 2 + blue / 2 - green) * alpha).argmax(), red.shape)
    report(
        "  pixels from the marker to where GDAL puts it", max(abs(np.subtract(found, 2))), at_most=0
    )
    cost = measure([*command, second, *grid, "--surface", *LIMITS])
    report("Its surface model, peak MB", cost.peak_mb, at_most=512, detail=f"{cost.seconds:.1f} s")
    first.unlink()
    second.unlink()


def comparison(folder, arguments):
    scan, packed = city(folder, arguments.count), folder / "city.compressed.ply"
    plain = measure([*SPLATFLOW, "convert", scan, packed, *LIMITS])
    cost = measure([*SPLATFLOW, "compare", scan, packed, *LIMITS])
    detail = f"{cost.seconds:.1f} s, or {cost.seconds / plain.seconds:.1f} conversions"
    report("compare of the city, peak MB", cost.peak_mb, at_most=512, detail=detail)


PARTS = {f.__name__: f for f in (fidelity, ranking, size_limit, picture, orthophoto, comparison)}

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags.add_argument("--count", type=int, default=20_000_000, help="splats in the city")
    flags.add_argument("--repeats", type=int, default=3)
    given = flags.parse_args()
    warnings.simplefilter("ignore", sf.SplatflowWarning)
    with work_folder(given.work) as work:
        for part in given.only:
            PARTS[part](work, given)
