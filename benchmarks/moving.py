"""What a frame of a turntable costs against a picture by itself, and its memory on a large scan.

Usage: python benchmarks/moving.py SCAN [--large SCAN]
"""

from harness import SPLATFLOW, measure, parser, report, work_folder

FRAMES, SIZE = 40, "1280x720"


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scan")
    arguments.add_argument("--large", help="a scan that is far larger than the budget")
    given = arguments.parse_args()
    with work_folder(given.work) as work:

        def preview(scan, name, *flags):
            flags += ("--memory", "512MB", "--overwrite")
            return measure([*SPLATFLOW, "preview", scan, work / name, *flags])

        costs = [
            preview(given.scan, "turn.mp4", "--size", SIZE, "--turntable", count)
            for count in (1, FRAMES)
        ]
        alone = preview(given.scan, "one.jpg", "--size", SIZE, "--inside").cpu_seconds
        each = (costs[1].cpu_seconds - costs[0].cpu_seconds) / (FRAMES - 1)
        report("CPU seconds for each further frame", each, detail=f"one picture: {alone:.2f}")
        report(f"peak memory of {FRAMES} frames, MB", costs[1].peak_mb, at_most=512)
        around = preview(given.scan, "around.jpg", "--panorama", "--size", 4096)
        report("CPU seconds for a panorama", around.cpu_seconds, detail=f"{around.peak_mb:.0f} MB")
        if given.large:
            cost = preview(given.large, "turn.mp4", "--size", SIZE, "--turntable", 3)
            report("peak memory for the large scan, MB", cost.peak_mb, at_most=512)


if __name__ == "__main__":
    main()
