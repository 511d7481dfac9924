"""Real peaks of memory: users' own steps, the first run, many threads, and a dry run's figure."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import REFERENCE, SPLATFLOW, city, measure, parser, report, work_folder

from splatflow.core.sizes import parse_size

PARTS = ("steps", "commands", "plans")
BUDGET_MB = 512

# The peak is counted from what the process holds once it has imported and built its lazy value.
CALL = """
import sys, warnings
import numpy as np, psutil, splatflow as sf
warnings.simplefilter("error", sf.SplatflowWarning)
def blurred(block):
    return sum(np.roll(block, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) / 9
x = {source}
value, write = {step}, sf.{write}
before = psutil.Process().memory_info().rss
write(value, sys.argv[1], resources=sf.Resources(memory="512MB"), overwrite=True)
open(sys.argv[2], "w").write(str(before))
"""
TERRAIN_STEPS = {
    "map_overlap": 'x.copy(data=x.data.astype("f4").map_overlap(blurred, 1, boundary="nearest"))',
    "a rolling mean": "x.rolling(x=5, y=5, center=True, min_periods=1).mean()",
    "x - x.mean()": "x - x.mean()",
}


def steps(folder, out):
    scan = f"sf.open_cloud({str(city(folder, 20_000_000))!r})"
    centred = 'x.assign(position=x.position - x.position.mean("splat"))'
    calls = {"20M city, centred": (scan, centred, "write_cloud", "a.compressed.ply")}
    for name, step in TERRAIN_STEPS.items():
        land = "sf.heightfield(16384, 16384)"
        calls[f"16384² terrain, {name}"] = land, step, "write_terrain", "a.zarr"
    for name, (source, step, write, output) in calls.items():
        code = CALL.format(source=source, step=step, write=write)
        cost = measure([sys.executable, "-c", code, out / output, out / "before"])
        added = cost.peak_mb - int((out / "before").read_text()) / 1e6
        report(f"{name}: MB added", added, at_most=BUDGET_MB, detail=f"({cost.seconds:.1f} s)")


def commands(folder, out):
    def convert(source, name, memory, *flags):
        return [
            *SPLATFLOW,
            "convert",
            source,
            out / name,
            "--memory",
            memory,
            "--overwrite",
            *flags,
        ]

    with TemporaryDirectory() as empty_cache:
        command = convert(city(folder, 2_000_000), "lod-meta.json", "400MB")
        cost = measure(command, env={**os.environ, "NUMBA_CACHE_DIR": empty_cache})
    report("Streamed SOG while it compiles, peak MB", cost.peak_mb, at_most=400)
    scan = city(folder, 1_000_000, 3)
    refusal = subprocess.run(convert(scan, "a.sog", "400MB"), capture_output=True, text=True)
    advised = int(re.search(r"at least (\d+)MB", refusal.stderr)[1])
    cost = measure(convert(scan, "a.sog", f"{advised}MB", "--workers", "16"))
    report("One SOG of 1M at degree 3 with 16 threads, peak MB", cost.peak_mb, at_most=advised)


def plans(folder, out):
    scans = {
        REFERENCE / "data/splats/plant.splat": "512MB",
        city(folder, 1_000_000, 3): "2GB",
        city(folder, 2_000_000): "800MB",
        city(folder, 20_000_000): "512MB",
    }
    clouds = [
        "a.compressed.ply",
        "a.ply",
        "a.zarr",
        "a.splat",
        "a.spz",
        "a.sog",
        "meta.json",
        "lod-meta.json",
    ]
    for scan, memory in scans.items():
        for name in clouds:
            # One SOG of 20M splats needs more than this budget.
            if "20m" not in scan.name or name not in ("a.sog", "meta.json"):
                text = f'[open_cloud.it]\npaths = "{scan}"\n[write_cloud.it]\ncloud = "it"\n'
                against_plan(f"{scan.name} to {name}", text, name, memory, out)
    for side in (1025, 8193):
        for name in ("a.zarr", "a.tif", "a.png", "a.r16", "tileset.json"):
            text = f"[heightfield.it]\nwidth = {side}\nheight = {side}\n"
            text += '[write_terrain.it]\nfield = "it"\n'
            against_plan(f"{side}² to {name}", text, name, "512MB", out)
    (out / "written").rename(out / "tiles")
    against_plan("Its audit", '[lod_stats.it]\nsource = "tiles"\n', "audit", "512MB", out)


def against_plan(title, text, name, memory, out):
    shutil.rmtree(out / "written", ignore_errors=True)
    (out / "job.toml").write_text(f'{text}destination = "written/{name}"\n')
    command = [*SPLATFLOW, "run", out / "job.toml", "--memory", memory]
    plan = subprocess.run([*command, "--dry-run"], capture_output=True, text=True, check=True)
    planned = parse_size(re.search(r"In all: .*?memory ([\d.]+ \w+)", plan.stdout)[1]) / 1e6
    real = measure(command).peak_mb
    detail = f"({planned:.0f} MB against {real:.0f})"
    report(f"{title}: planned peak / real", planned / real, at_least=1, at_most=1.5, detail=detail)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    chosen = arguments.parse_args()
    with work_folder(chosen.work) as folder:
        for part in (steps, commands, plans):
            if part.__name__ in chosen.only:
                with TemporaryDirectory(dir=folder) as outputs:
                    part(folder.resolve(), Path(outputs))


if __name__ == "__main__":
    main()
