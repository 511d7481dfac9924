"""Decode text files in the usual encodings, and read Windows paths."""

import math
from typing import Any

# Given every code page, the detector takes a lone "ü" for another alphabet. Latin-1 has a letter
# for each byte, so a model still opens when its materials are named in some other encoding.
_ENCODINGS = [
    "ascii",
    "utf_8",
    "cp1252",
    "latin_1",
    *(f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")),
]
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


def with_slashes(path: str) -> str:
    r"""Return a path with forward slashes, also where JSON took the `\t` of `a\tiles` for a tab."""
    return path.translate(_SEPARATORS) if "\\" in path or not path.isprintable() else path


def decode_text(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    if data.isascii() and b"\0" not in data:
        return data.decode()
    from charset_normalizer import from_bytes

    # JSON is no prose: the best reading is wanted, however odd it looks.
    lenient: dict[str, Any] = {"steps": 1, "threshold": math.inf, "preemptive_behaviour": False}
    return str(from_bytes(data, cp_isolation=_ENCODINGS, **lenient).best())
