"""Edits, `info` and `preview` against a plain conversion, and what a crop of a store reads."""

import subprocess
import sys

from harness import ROOT, SPLATFLOW, city, measure, parser, report, side_by_side, work_folder

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.splats.sort.test_order import under_a_sky

# They keep nine splats in ten, so that a shorter output does not pay for the edits.
EDITS = [
    *("--crop-box", "-495,-495,-50,495,495,100"),
    *("--where", "opacity > 0.02 and scale < 1"),
    *("--rotate", "10,20,30"),
]
# Squares of 100 m on the city's 1 km², the first across the Morton order's widest seam.
CROPS = [(-50, -50), (100, 200), (-400, 250), (330, -470), (-220, -310)]

# Counts the bytes that the operating system hands over, whatever asked for them. The first run
# imports the modules and loads the kernels.
_READ_BY_A_COMMAND = """
import sys, psutil
from splatflow.cli.main import main
assert main(sys.argv[1:]) == 0
before = psutil.Process().io_counters().read_chars
assert main(sys.argv[1:]) == 0
print(psutil.Process().io_counters().read_chars - before)
"""


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--count", type=int, default=20_000_000, help="splats in the city")
    arguments.add_argument("--repeats", type=int, default=3)
    settings = arguments.parse_args()
    with work_folder(settings.work) as folder, work_folder(None) as outputs:
        compare_commands(city(folder, 100_000), outputs, repeats=1, show=False)  # Compiles.
        scan = city(folder, settings.count)
        compare_commands(scan, outputs, settings.repeats)
        crop_a_store(scan, outputs)
        floaters_under_a_sky(outputs, settings.repeats)


def compare_commands(scan, outputs, repeats, show=True):
    limits = ["--memory", "512MB", "--quiet"]
    convert = [*SPLATFLOW, "convert", scan, outputs / "city.compressed.ply", "--overwrite", *limits]
    commands = {
        "convert": convert,
        "edits": [*convert, *EDITS],
        "grade": [*convert, "--exposure", "0.5", "--white-balance", "4500", "--saturation", "1.1"],
        "preview": [*SPLATFLOW, "preview", scan, outputs / "city.png", "--overwrite", *limits],
        "info": [*SPLATFLOW, "info", scan, *limits],
        "floaters": [*convert, "--drop-floaters"],
    }
    costs = side_by_side(commands, repeats)
    plain = costs["convert"]
    for name, cost in costs.items() if show else ():
        report(
            f"{name}: time against the plain conversion",
            cost.seconds / plain.seconds,
            at_most={"edits": 1.5, "preview": 1}.get(name),
            detail=f"{cost.seconds:.2f} s; {cost.cpu_seconds:.2f} s of processor time",
        )
        report(f"{name}: peak MB", cost.peak_mb, at_most=512)


def floaters_under_a_sky(outputs, repeats):
    commands = {}
    for radius in (None, 1e3, 1e6, 1e9):
        cloud, subject = under_a_sky(radius or 1, 2_000_000)
        scan = outputs / f"sky-{radius}.ply"
        sf.write_cloud(cloud if radius else cloud.isel(splat=subject), scan)
        convert = [*SPLATFLOW, "convert", scan, outputs / "sky.compressed.ply", "--overwrite"]
        commands[radius] = [*convert, "--drop-floaters"]
    costs = side_by_side(commands, repeats)
    usual = costs.pop(None).seconds
    for radius, cost in costs.items():
        what = f"--drop-floaters with 5% of 2M splats {radius:g} m out: time over that with no sky"
        report(what, cost.seconds / usual, at_most=3)


def crop_a_store(scan, outputs):
    store = outputs / "city.zarr"
    measure([*SPLATFLOW, "convert", scan, store])
    size = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    shares = []
    for x, y in CROPS:
        box = f"{x},{y},-inf,{x + 100},{y + 100},inf"
        crop = ["convert", store, outputs / "crop.compressed.ply", "--overwrite", "--crop-box", box]
        command = [sys.executable, "-c", _READ_BY_A_COMMAND, *map(str, crop)]
        shares.append(
            100 * int(subprocess.run(command, capture_output=True, check=True).stdout) / size
        )
    report(
        f"crop of 1% of the ground: % of the store read, worst of {len(CROPS)}",
        max(shares),
        at_most=10,
        detail=", ".join(f"{share:.1f}" for share in shares),
    )


if __name__ == "__main__":
    main()
