"""Decimation and streamed SOG: pictures in the real engine and time against the peer; memory."""

import shutil
import sys

import numpy as np
from harness import (
    PEER,
    REFERENCE,
    ROOT,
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

sys.path.insert(0, str(ROOT))
from tests.support import engine

CONVERT = [*SPLATFLOW, "convert", "--overwrite"]
CAPTURES = {"plant": "plant.splat", "playbot": "playbot/0_0/meta.json"}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=("pictures", "time", "memory"))
    arguments.add_argument("--views", type=int, choices=(1, 2, 3), default=3)
    arguments.add_argument("--timed", type=int, default=500_000, help="splats in the timed city")
    arguments.add_argument("--large", type=int, default=20_000_000, help="splats in the large city")
    given = arguments.parse_args()
    with work_folder(given.work) as folder:
        if given.only in (None, "time"):
            time_against_peer(folder, given.timed)
        if given.only in (None, "memory"):
            memory_and_scaling(folder, given.large)
        if given.only in (None, "pictures"):
            if reason := engine.missing():
                sys.exit(reason)
            for name in CAPTURES:
                pictures(folder, name, given.views)


def pictures(folder, name, views):
    source, ours, theirs = (folder / f"{name}-{part}.ply" for part in ("full", "ours", "peer"))
    streamed = folder / f"{name}-web/lod-meta.json"
    measure([*PEER, REFERENCE / "data/splats" / CAPTURES[name], source])
    peer_cost = measure([*PEER, "--ply-logit-opacity", source, "--decimate", "25%", theirs])
    our_cost = measure([*CONVERT, source, ours, "--decimate", "25%"])
    measure([*CONVERT, source, streamed, "--levels", 3])
    report(f"{name}: decimation, times as fast as the peer", peer_cost.seconds / our_cost.seconds)

    scores = []
    for view in engine.views(sf.open_cloud(source).position.values)[:views]:
        original = engine.draw(source, *view)
        if engine.covered(original) < 0.05:
            sys.exit(f"The engine drew almost nothing of {source}.")
        drawn = (engine.draw(path, *view) for path in (ours, theirs, streamed))
        scores.append([engine.psnr(picture, original) for picture in drawn])
    ours_db, peer_db, streamed_db = np.round(scores, 2).T
    report(
        f"{name} at 25%: dB above the peer in the worst view",
        (ours_db - peer_db).min(),
        at_least=-1,
        detail=f"ours {ours_db}, the peer's {peer_db}",
    )
    report(
        f"{name} in three streamed levels: dB in the worst view",
        streamed_db.min(),
        at_least=28,
        detail=str(streamed_db),
    )
    shutil.rmtree(streamed.parent)


def time_against_peer(folder, count):
    levels = [city(folder, count), *(folder / f"peer-level{level}.ply" for level in (1, 2, 3))]
    build = [*CONVERT, levels[0], folder / "ours/lod-meta.json", "--levels", 4]
    measure(build)  # Compiles the kernels, if this machine has not yet.
    ours = side_by_side({"ours": build})["ours"]
    steps = [[*PEER, levels[i], "--decimate", "50%", levels[i + 1]] for i in range(3)]
    tagged = [word for level, path in enumerate(levels) for word in (path, "--tag-lod", level)]
    steps.append([*PEER, *tagged, folder / "peer/lod-meta.json"])
    peer_seconds = sum(measure(step).seconds for step in steps)
    report(
        f"Four levels of {count:,} splats: times as fast as the peer",
        peer_seconds / ours.seconds,
        at_least=8,
        detail=f"{ours.seconds:.2f} s against {peer_seconds:.1f} s",
    )
    for path in levels[1:]:
        path.unlink()
    for name in ("ours", "peer"):
        shutil.rmtree(folder / name)


def memory_and_scaling(folder, count):
    output = folder / "large/lod-meta.json"
    small, large = (
        measure([*CONVERT, city(folder, splats), output, "--levels", 4, "--memory", "1GB"])
        for splats in (count // 10, count)
    )
    least = measure(floor(copy := folder / "floor", output.parent, city(folder, count))).seconds
    copy.unlink()
    report(
        f"Four levels of {count:,} splats with --memory 1GB: peak MB",
        large.peak_mb,
        at_most=1000,
        detail=f"in {large.seconds:.1f} s, floor {least:.1f} s; {large.stages}",
    )
    report(
        "Processor time a splat, over that of a city a tenth the size",
        large.cpu_seconds / small.cpu_seconds / 10,
        at_most=1.5,
        detail=f"{large.cpu_seconds:.1f} s against {small.cpu_seconds:.1f} s",
    )
    shutil.rmtree(output.parent)


if __name__ == "__main__":
    main()
