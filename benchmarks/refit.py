"""Refitting on real captures: its gain over plain decimation, in the engine too, and its cost."""

import sys
from pathlib import Path

import numpy as np
from harness import ROOT, SPLATFLOW, measure, parser, report, work_folder
from scenes import INSIDE

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.support import engine

# The engine takes -y for up.
UPRIGHT = {"-y": (0, 0, 0), "y": (180, 0, 0), "z": (90, 0, 0)}


def engine_pictures(folder, path, up, views):
    turned = sf.transform(sf.open_cloud(path), rotate=UPRIGHT[up])
    sf.write_cloud(turned, upright := folder / "upright.ply", overwrite=True)
    return np.array([engine.draw(upright, *view) for view in views])


def gains(folder, source, is_flat, arguments):
    plain, fitted = (folder / f"{source.stem}-{kind}.ply" for kind in ("plain", "fitted"))
    flags = ["--decimate", arguments.share, "--memory", "512MB", "--overwrite"]
    before = measure([*SPLATFLOW, "convert", source, plain, *flags])
    after = measure([*SPLATFLOW, "convert", source, fitted, *flags, "--refit"])
    millions, least = sf.open_cloud(fitted).sizes["splat"] / 1e6, 2.5 if is_flat else 4
    cost, detail = after.cpu_seconds - before.cpu_seconds, f"peak {after.peak_mb:.0f} MB"
    report(f"{source.stem}: CPU s per million kept", cost / millions, at_most=200, detail=detail)

    def gain(what, scores, **limit):
        detail = f"from {scores[0]:.2f} to {scores[1]:.2f} dB"
        report(f"  {what}", scores[1] - scores[0], detail=detail, **limit)

    scores = [sf.compare(source, copy) for copy in (plain, fitted)]
    gain("dB gained", [float(score.psnr) for score in scores], at_least=least)
    if not is_flat:
        large = [float(sf.compare(source, copy, size=1536).psnr) for copy in (plain, fitted)]
        gain("at three times the size", large, at_least=0)
    if not arguments.no_engine:
        up = scores[0].attrs["up"]
        position = sf.transform(sf.open_cloud(source), rotate=UPRIGHT[up]).position.values
        inside = [[(x, -z, y) for x, y, z in view] for view in INSIDE]
        views = inside if is_flat else engine.views(position)
        whole, *copies = (engine_pictures(folder, at, up, views) for at in (source, plain, fitted))
        gain("in the engine", [engine.psnr(copy, whole) for copy in copies], at_least=least)


def main():
    options = parser(__doc__)
    options.add_argument("objects", type=Path, nargs="*", help="captures of objects")
    options.add_argument("--flat", type=Path, help="a PLY of level 2 of the flat of scenes.py")
    options.add_argument("--share", default="25%")
    options.add_argument("--no-engine", action="store_true")
    arguments = options.parse_args()
    with work_folder(arguments.work) as folder:
        sources = [*arguments.objects, *filter(None, [arguments.flat])]
        for source in sources[:1]:  # Compile the kernels.
            warming = [source, folder / "few.ply", "--decimate", "500", "--refit", "--overwrite"]
            measure([*SPLATFLOW, "convert", *warming])
        for source in sources:
            gains(folder, source, source == arguments.flat, arguments)


if __name__ == "__main__":
    main()
