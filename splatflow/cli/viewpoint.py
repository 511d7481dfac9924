"""The `--size` of the commands that draw."""

import argparse
import re
from typing import Any


def add_size(group: Any, default: int, description: str) -> None:
    group.add_argument("--size", type=_size, default=default, metavar="N|WxH", help=description)


def _size(text: str) -> int | tuple[int, int]:
    sides = [side.strip().replace("_", "") for side in re.split("[xX×]", text)]
    if len(sides) > 2 or not all(side.isdecimal() and side.strip("0") for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a size such as 1024 or 1920x1080")
    return (int(sides[0]), int(sides[1])) if sides[1:] else int(sides[0])
