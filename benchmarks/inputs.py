"""Converting PLY dialects and many small tiles, against one standard file; planning 10^9 splats."""

import sys

import numpy as np
from harness import SPLATFLOW, city, measure, parser, report, side_by_side, work_folder
from plyfile import PlyData

TILES = 1000
BUDGET_MB = 512
ROWS_AT_ONCE = 100_000

PLAN = """
import sys
import splatflow as sf
from splatflow.engine.budget import Budget
from splatflow.engine.plan import Setting
from splatflow.splats.datasets import from_dataset
from splatflow.splats.writers.write import cloud_job
from splatflow.storage.location import Location
scan, folder, resources = sys.argv[1], Location.of(sys.argv[2]), sf.Resources(memory="4GB")
job = cloud_job(from_dataset(sf.open_cloud(scan)), folder / "planned.compressed.ply")
job.planned(Setting(resources, Budget.local(resources), folder))
"""


def header(encoding, kind, names, count, comments=(), extra=()):
    lines = ["ply", f"format {encoding} 1.0", *(f"comment {comment}" for comment in comments)]
    lines += [f"element vertex {count}", *(f"property {kind} {name}" for name in names), *extra]
    return "\n".join([*lines, "end_header", ""]).encode()


def resave(rows, path, encoding, kind, dtype, names, lists=False):
    extra = ["property list uchar int views"] * lists
    with open(path, "wb") as file:
        file.write(header(encoding, kind, names, len(rows), extra=extra))
        for start in range(0, len(rows), ROWS_AT_ONCE):
            some = rows[start : start + ROWS_AT_ONCE]
            table = np.stack([some[name] for name in names], 1).astype(dtype)
            if encoding == "ascii":
                np.savetxt(file, table, "%.9g")
            else:
                file.write(np.pad(table.view("u1"), [(0, 0), (0, int(lists))]))
    return path


def cut(rows, folder, claimed=None):
    """Write tiles with offsets. With `claimed`, each is a sparse file of that many splats."""
    folder.mkdir(exist_ok=True)
    for index, some in enumerate(np.array_split(rows, TILES)):
        count, offsets = claimed or len(some), [f"offsetx {600_000 + index / 100}", "epsg 32651"]
        start = header("binary_little_endian", "float", rows.dtype.names, count, offsets)
        with open(folder / f"{index:04}.ply", "wb") as file:
            file.write(start + some.tobytes())
            file.truncate(len(start) + count * rows.itemsize)
    return folder / "*.ply"


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--count", type=int, default=2_000_000)
    arguments.add_argument("--repeats", type=int, default=3)
    options = arguments.parse_args()
    with work_folder(options.work) as work:
        standard = city(work, options.count)
        rows = PlyData.read(standard)["vertex"].data
        names, little = rows.dtype.names, "binary_little_endian"
        dialects = {
            "reversed properties": (little, "float", "<f4", names[::-1]),
            "big-endian doubles": ("binary_big_endian", "double", ">f8", names),
            "lists among the vertices": (little, "float", "<f4", names, True),
            "ASCII": ("ascii", "float", "<f4", names),
        }
        inputs = {
            name: resave(rows, work / f"dialect{index}.ply", *form)
            for index, (name, form) in enumerate(dialects.items())
        }
        inputs = {"standard": standard, **inputs, f"{TILES:,} tiles": cut(rows, work / "tiles")}
        flags = ["--memory", f"{BUDGET_MB}MB", "--overwrite", "--scratch", work / "scratch"]
        outputs = {name: work / f"out{index}.compressed.ply" for index, name in enumerate(inputs)}
        commands = {
            name: [*SPLATFLOW, "convert", path, outputs[name], *flags]
            for name, path in inputs.items()
        }
        measure(commands["lists among the vertices"])  # Compiles the kernels.
        costs = side_by_side(commands, options.repeats)
        plain = costs["standard"]
        for name, cost in costs.items():
            if name in dialects and outputs[name].read_bytes() != outputs["standard"].read_bytes():
                sys.exit(f"The output from {name} differs from that of the standard layout.")
            detail = f"({cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of processor)"
            report(f"{name}, time over standard", cost.seconds / plain.seconds, detail=detail)
            report(f"{name}, peak MB", cost.peak_mb, at_most=BUDGET_MB)

        sparse = cut(rows[: 100 * TILES], work / "sparse", claimed=10**9 // TILES)
        base = measure([sys.executable, "-c", PLAN, standard, work])
        cost = measure([sys.executable, "-c", PLAN, sparse, work])
        what = f"Opening and planning 10^9 splats in {TILES:,} tiles, beyond one small file"
        report(f"{what}, processor seconds", cost.cpu_seconds - base.cpu_seconds)
        report(f"{what}, MB", cost.peak_mb - base.peak_mb)


if __name__ == "__main__":
    main()
