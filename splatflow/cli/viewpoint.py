"""The flags that the commands which draw share."""

import argparse
import re
from typing import Any


def add_up(parser: argparse.ArgumentParser, group: Any) -> None:
    group.add_argument(
        "--up",
        type=lambda text: text.lower().removeprefix("+"),
        choices=("x", "y", "z", "-x", "-y", "-z"),
        metavar="AXIS",
        help="the axis of a cloud that points up: x, y, z, -x, -y or -z (default: the cloud's own, "
        "z if it has a CRS or is flat along z, else -y unless it then stands on its head)",
    )
    # So that `--up -y` is a value and not a flag.
    negative = parser._negative_number_matcher
    parser._negative_number_matcher = re.compile(rf"{negative.pattern}|-[xyzXYZ]$")


def add_size(group: Any, default: int, description: str) -> None:
    group.add_argument("--size", type=_size, default=default, metavar="N|WxH", help=description)


def _size(text: str) -> int | tuple[int, int]:
    sides = [side.strip().replace("_", "") for side in re.split("[xX×]", text)]
    if len(sides) > 2 or not all(side.isdecimal() and side.strip("0") for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a size such as 1024 or 1920x1080")
    return (int(sides[0]), int(sides[1])) if sides[1:] else int(sides[0])
