"""What the benchmarks share: timing whole processes, and printing figures beside their targets."""

import argparse
import compileall
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SPLATFLOW = [sys.executable, "-m", "splatflow"]
NODE_MODULES = Path(os.environ.get("SPLATFLOW_NODE_MODULES", ROOT / ".peers" / "node_modules"))
PEER = [str(NODE_MODULES / ".bin" / "splat-transform"), "-g", "cpu", "-w"]
GSPLY = [
    sys.executable,
    "-c",
    "import gsply, sys; gsply.plywrite(sys.argv[2], gsply.plyread(sys.argv[1]), compressed=True)",
]
# It writes version 3 of SPZ.
GAUSSFORGE = [
    sys.executable,
    "-c",
    """
import gaussforge, pathlib, sys
source, output = map(pathlib.Path, sys.argv[1:])
made = gaussforge.GaussForge().convert(source.read_bytes(), "ply", output.name.partition(".")[2])
output.write_bytes(made["data"])
""",
]
# Holds `tools/` (the scan generator, the independent decoder, the renderer) and `data/`.
REFERENCE = Path(os.environ.get("SPLATFLOW_REFERENCE", ROOT.parent / "shared"))

# A child's peak memory starts at its parent's, so a small process stands between them.
_METER = """
import os, sys
pid = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
_, status, usage = os.wait4(pid, 0)
open(sys.argv[1], "w").write(f"{usage.ru_utime + usage.ru_stime} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""
# What no program can avoid: read the input, and write as many bytes as the output has.
_FLOOR = """
import os, sys
def files(path):
    below = (os.path.join(at, name) for at, _, names in os.walk(path) for name in names)
    return below if os.path.isdir(path) else [path]
part = bytearray(2**23)
for path in sys.argv[3:]:
    for file in files(path):
        with open(file, "rb", buffering=0) as source:
            while source.readinto(part): pass
with open(sys.argv[1], "wb", buffering=0) as target:
    for left in range(sum(map(os.path.getsize, files(sys.argv[2]))), 0, -len(part)):
        target.write(memoryview(part)[:left])
"""
_OTHER_VERSION = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("splatflow", run_name="__main__")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stages: str
    """Where the time went, by the progress lines of a splatflow command."""


def measure(command, **options):
    """Run a command to its end and return what it cost."""
    with tempfile.NamedTemporaryFile("r") as usage:
        metered = [sys.executable, "-S", "-c", _METER, usage.name, *map(str, command)]
        started = time.perf_counter()
        done = subprocess.run(metered, capture_output=True, text=True, check=False, **options)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
        cpu_seconds, peak = map(float, usage.read().split())
    peak_mb = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
    stages = re.findall(r"^(.+): done in (.+)$", done.stderr, re.MULTILINE)
    return Cost(seconds, cpu_seconds, peak_mb, ", ".join(map(" ".join, stages)))


def other_version(checkout):
    """Return what stands for `SPLATFLOW`, to run the version in another checkout."""
    return [sys.executable, "-c", _OTHER_VERSION, checkout]


def floor(copy, output, *inputs):
    """Return a command that reads `inputs`, and fills `copy` with as many bytes as `output` has."""
    return [sys.executable, "-c", _FLOOR, copy, output, *inputs]


def side_by_side(commands, repeats=3, before=lambda name: None, once=()):
    """Run the named commands in turn, `repeats` times; return median times and the highest peak.

    Those named in `once` take minutes, and run only in the middle turn.
    """
    runs = {name: [] for name in commands}
    for turn in range(repeats):
        for name, command in commands.items():
            if name in once and turn != repeats // 2:
                continue
            before(name)
            os.sync()  # Or one command pays for writing back the output of the one before.
            runs[name].append(measure(command))
    return {
        name: Cost(
            statistics.median(cost.seconds for cost in costs),
            statistics.median(cost.cpu_seconds for cost in costs),
            max(cost.peak_mb for cost in costs),
            sorted(costs)[len(costs) // 2].stages,
        )
        for name, costs in runs.items()
    }


def report(what, value, *, at_least=None, at_most=None, detail=""):
    limits = {"at least": at_least, "at most": at_most}
    wanted = ", ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    verdict = f"[{wanted}: {'met' if met else 'MISSED'}]" if wanted else ""
    print(f"{what}: {value:.4g} {verdict} {detail}".rstrip(), flush=True)


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--work", type=Path, help="keep inputs in this folder, and reuse them")
    return arguments


def byte_compile():
    """Do what pip did for the peers. An editable install may otherwise compile on every run."""
    compileall.compile_dir(ROOT / "splatflow", quiet=1)


@contextmanager
def work_folder(kept):
    """Yield `kept`, or a temporary folder that is deleted afterwards."""
    byte_compile()
    folder = (kept or Path(tempfile.mkdtemp(prefix="benchmark-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        if not kept:
            shutil.rmtree(folder)


def city(folder, count, degree=0):
    """Return a synthetic city scan, made on first use."""
    size = f"{count // 10**6}m" if count % 10**6 == 0 else str(count)
    path = folder / f"city{size}{degree or ''}.ply"
    if not path.exists():
        maker = REFERENCE / "tools" / "make_scan.py"
        measure([sys.executable, maker, path, "--count", count, "--sh", degree])
    return path


def as_ply(folder, scene, level):
    """Return a level of a streamed SOG as a standard PLY, made on first use."""
    if not (path := folder / f"{scene.name}{level}.ply").exists():
        measure([*SPLATFLOW, "convert", scene, path, "--level", level])
    return path
