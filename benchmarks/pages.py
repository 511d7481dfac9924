"""The size and the look of a page against those of the SOG, and the memory that it takes."""

import sys
from pathlib import Path

from harness import ROOT, SPLATFLOW, measure, parser, report, work_folder

import splatflow as sf

sys.path.insert(0, str(ROOT))
from tests.splats.viewer.client import unpacked_pieces


def main():
    arguments = parser(__doc__)
    arguments.add_argument("scans", nargs="+", type=Path)
    arguments.add_argument("--memory", type=int, default=320, help="for the page, in MB")
    given = arguments.parse_args()
    with work_folder(given.work) as folder:
        for scan in given.scans:
            convert = [*SPLATFLOW, "convert", "--overwrite", scan]
            sog, page = folder / "scene.sog", folder / "scene.html"
            whole = measure([*convert, sog])
            pieces = measure([*convert, page, "--memory", f"{given.memory}MB"])
            sizes = page.stat().st_size, sog.stat().st_size
            detail = "({:,} and {:,} bytes)".format(*sizes)
            report(f"{scan.name}: page over SOG", sizes[0] / sizes[1], at_most=1.4, detail=detail)
            detail = f"(SOG {whole.peak_mb:.0f})"
            report(f"{scan.name}: peak MB", pieces.peak_mb, at_most=given.memory, detail=detail)
            held = unpacked_pieces(page, folder / scan.stem)
            ours, theirs = (float(sf.compare(scan, each).psnr) for each in (held, sog))
            report(f"{scan.name}: PSNR", ours, detail=f"(SOG {theirs:.1f})")
            detail = f"(SOG {whole.cpu_seconds:.1f})"
            report(f"{scan.name}: CPU seconds", pieces.cpu_seconds, detail=detail)


if __name__ == "__main__":
    main()
