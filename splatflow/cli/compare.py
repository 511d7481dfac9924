"""`splatflow compare`."""

import argparse
import json
from typing import Any

from splatflow.cli import inputs, options, viewpoint
from splatflow.core import progress
from splatflow.core.arguments import number
from splatflow.core.errors import printable
from splatflow.core.sizes import format_size
from splatflow.splats.catalog import VIEW_UP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the original: a file, store, URL or glob")
    parser.add_argument("b", metavar="B", help="the cloud to judge")
    parser.add_argument(
        "--level",
        type=int,
        metavar="N",
        help="level to read from B, if it is streamed (default: 0)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--report", metavar="FILE.html", help="write a page with the worst views side by side"
    )
    parser.add_argument(
        "--min-psnr",
        type=options.usage_checked(lambda text: number("it", float(text))),
        metavar="DB",
        help="exit with 1 if the PSNR is lower than this",
    )
    views = parser.add_argument_group("views")
    viewpoint.add_size(views, 512, "each picture's side, or its width and height (default: 512)")
    options.add_options(views, [VIEW_UP])
    options.add_resource_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from splatflow.splats.quality.compare import Side, checked_report, comparison_job
    from splatflow.splats.render.framing import checked_size

    resources, size = options.resources_from(arguments), checked_size(arguments.size)
    if report := checked_report(arguments.report):
        inputs.check_output([arguments.a, arguments.b], report, arguments.overwrite)
    a, b = Side.of(arguments.a, resources), Side.of(arguments.b, resources, level=arguments.level)
    job = comparison_job(
        a, b, size=size, report=arguments.report, **options.options_from(arguments, [VIEW_UP])
    )
    found = job.run(resources, arguments.overwrite)
    print(json.dumps(found, indent=2) if arguments.json else _text(found))
    if report:
        progress.note(f"Wrote {report}")
    if arguments.min_psnr is not None and found["psnr"] < arguments.min_psnr:
        progress.say(
            f"splatflow: the PSNR of {found['psnr']:.2f} dB is below {arguments.min_psnr:g} dB"
        )
        return 1
    return 0


def _text(found: dict[str, Any]) -> str:
    lines = [
        f"{label}     {printable(side['path'])}: {side['count']:,} splats, harmonics of degree "
        f"{side['sh_degree']}, {format_size(side['bytes'])}"
        for label, side in (("A", found["a"]), ("B", found["b"]))
    ]
    views, worst = found["views"], min(view["psnr"] for view in found["views"])
    lines.append(f"PSNR  {found['psnr']:.2f} dB over {len(views)} views; {worst:.2f} in the worst")
    return "\n".join([*lines, f"SSIM  {found['ssim']:.4f}"])
