"""The main job, PLY to compressed PLY, against splat-transform and gsply."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import (
    GSPLY,
    PEER,
    REFERENCE,
    SPLATFLOW,
    city,
    floor,
    measure,
    parser,
    report,
    side_by_side,
    work_folder,
)

import splatflow as sf

PARTS = ("accuracy", "start", "memory", "speed", "huge")
CAPTURES = REFERENCE / "data" / "splats"


def ours(source, output, *flags):
    return [*SPLATFLOW, "convert", source, output, "--overwrite", *flags]


def capture(folder, name):
    """Return a real capture as a standard PLY, converted by the peer."""
    source = CAPTURES / name
    path = folder / f"{name.partition('.')[0].partition('/')[0]}.ply"
    if not path.exists():
        measure([*PEER, source, path])
    return path


def thinned(path, count):
    """Return a random `count` of a capture's splats."""
    cloud = sf.open_cloud(path).compute()
    rows = np.sort(np.random.default_rng(0).choice(cloud.sizes["splat"], count, replace=False))
    smaller = path.with_stem(f"{path.stem}-{count}")
    sf.write_cloud(cloud.isel(splat=rows), smaller, overwrite=True)
    return smaller


def accuracy(folder, out, _):
    plant, playbot = capture(folder, "plant.splat"), capture(folder, "playbot/3_0/meta.json")
    inputs = {city(folder, 2_000_000): 0.6, plant: 0.85, playbot: 0.85}
    inputs |= {thinned(path, 5000): 0.85 for path in (plant, playbot)}
    for source, limit in inputs.items():
        errors = []
        for command in (ours(source, out["ours"]), [*PEER, source, out["ours"]]):
            measure(command)
            errors.append(error_of(source, out["ours"]))
        for name in ("position_mean", "position_p99", "log_scale_mean", "colour_mean", "sh_mean"):
            if name in errors[0]:
                most = {"position_mean": limit, "position_p99": None}.get(name, 1.1)
                detail = f"({errors[0][name]:.3g} against {errors[1][name]:.3g})"
                report(
                    f"{source.name} {name} / peer's",
                    errors[0][name] / errors[1][name],
                    at_most=most,
                    detail=detail,
                )


def error_of(source, compressed):
    command = [sys.executable, REFERENCE / "tools" / "ply_error.py", source, compressed]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def start(folder, out, _):
    plant = CAPTURES / "plant.splat"
    convert = ours(plant, out["ours"])
    commands = {
        "splatflow": convert,
        "peer": [*PEER, plant, out["peer"]],
        "help": [*SPLATFLOW, "--help"],
    }
    side_by_side(commands, repeats=1)  # Compiles the kernels, and fills the page cache.
    costs = side_by_side(commands, repeats=11)
    took, peer = costs["splatflow"].seconds, costs["peer"].seconds
    report(
        f"{plant.name}, whole process: time over the peer's",
        took / peer,
        at_most=1.3,
        detail=f"({took:.2f} s against {peer:.2f} s)",
    )
    report("--help, seconds", costs["help"].seconds, at_most=0.3)


def memory(folder, out, _):
    for source in (city(folder, 20_000_000), city(folder, 6_000_000, 3)):
        store = out["ours"].with_name("ours.zarr")
        for given, output in ((source, out["ours"]), (source, store), (store, out["ours"])):
            cost = measure(ours(given, output, "--memory", "512MB"))
            report(
                f"{source.name}: {given.suffix} to {output.name}, peak MB",
                cost.peak_mb,
                at_most=512,
                detail=f"({cost.seconds:.1f} s)",
            )


def speed(folder, out, chosen):
    targets = {city(folder, 20_000_000): (32, 2), city(folder, 6_000_000, 3): (40, 5)}
    for source, leads in targets.items():
        commands = {
            "splatflow": ours(source, out["ours"]),
            "floor": floor(out["floor"], out["ours"], source),
            "gsply": [*GSPLY, source, out["gsply"]],
        }
        if source == city(folder, 20_000_000):
            commands["streamed"] = ours(
                source, out["ours"].with_name("lod-meta.json"), "--levels", 4
            )
        commands["peer"] = [*PEER, source, out["peer"]]
        measure(commands["gsply"])  # It compiles kernels too.
        costs = side_by_side(commands, chosen.repeats, once=["peer"])
        for name, cost in costs.items():
            report(
                f"{source.name} {name}, seconds",
                cost.seconds,
                detail=f"(processor {cost.cpu_seconds:.1f} s, peak {cost.peak_mb:,.0f} MB) "
                + cost.stages,
            )
        for name, least in zip(("peer", "gsply"), leads, strict=True):
            report(
                f"{source.name} times as fast as {name}",
                costs[name].seconds / costs["splatflow"].seconds,
                at_least=least,
            )
        if "streamed" in costs:
            share = costs["streamed"].seconds / costs["peer"].seconds
            report("Four streamed levels: share of the peer's plain conversion", share, at_most=0.3)


def huge(folder, out, _):
    """Needs 30 GB of disk."""
    source = city(folder, 200_000_000)
    flags = "--memory", "512MB"
    try:
        large = side_by_side({"200M": ours(source, out["ours"], *flags)})["200M"]
    finally:
        source.unlink()
    out["ours"].unlink()
    small = side_by_side({"20M": ours(city(folder, 20_000_000), out["ours"], *flags)})["20M"]
    report(
        "200M, peak MB",
        large.peak_mb,
        at_most=512,
        detail=f"({large.seconds:.0f} s) {large.stages}",
    )
    detail = f"({large.cpu_seconds:.1f} s against {small.cpu_seconds:.1f} s)"
    report(
        "processor time a splat, 200M / 20M",
        large.cpu_seconds / 10 / small.cpu_seconds,
        at_most=1.5,
        detail=detail,
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--repeats", type=int, default=3, help="of speed")
    chosen = arguments.parse_args()
    with work_folder(chosen.work) as folder, TemporaryDirectory(dir=folder) as outputs:
        out = {
            name: Path(outputs, f"{name}.compressed.ply")
            for name in ("ours", "peer", "gsply", "floor")
        }
        measure(ours(city(folder, 1000, 3), out["ours"]))  # Compiles the kernels.
        for part in (accuracy, start, memory, speed, huge):
            if part.__name__ in chosen.only:
                part(folder, out, chosen)


if __name__ == "__main__":
    main()
