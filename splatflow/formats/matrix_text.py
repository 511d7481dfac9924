"""A matrix as text: rows of four numbers as CloudCompare saves them, or all on one line."""

import re

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import DamagedError

_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r"(?:#|//).*")
_BETWEEN = re.compile(r"""[\s;\[\]"']+""")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


def parse_matrix(text: str) -> list[list[float]]:
    """Return three or four rows of four. Comments, and titles above the first row, are skipped."""
    lines = [_COMMENT.sub("", line) for line in text.replace("−", "-").splitlines()]
    words: dict[int, list[str]] = {}
    for number, line in enumerate(lines, 1):
        found = [word for each in _BETWEEN.split(line) if (word := each.strip(","))]
        is_title = not words and len(_NUMBER.findall(line)) < 3
        if found and not (is_title and found[0][0].isalpha()):
            words[number] = found
    has_decimal_commas = _has_decimal_commas([word for line in words.values() for word in line])
    values = []
    for number, found in words.items():
        joined = " ".join(found).replace(",", "." if has_decimal_commas else " ")
        if odd := [word for word in joined.split() if not _NUMBER.fullmatch(word)]:
            raise DamagedError(f"has {odd[0]!r:.40} in line {number}, which is no number")
        values.append([float(word) for word in joined.split()])
    flat = [value for row in values for value in row]
    if len(flat) not in (12, 16):
        raise DamagedError(f"has {len(flat):,} numbers, and not the 16 of four rows of four")
    if (lengths := {len(row) for row in values}) not in ({1}, {4}, {len(flat)}):
        raise DamagedError(f"has a row of {min(lengths - {4})} numbers, and not of four")
    return [flat[start : start + 4] for start in range(0, len(flat), 4)]


def parse_matrix_or_path(text: str) -> list[list[float]] | str:
    """Return the rows that a flag spells out, or else its text, which names a file."""
    if not re.fullmatch(r"[-+−.,;\[\]0-9eE\s]+", text) or not re.search(r"[,;\s]", text):
        return text
    try:
        return parse_matrix(text)
    except DamagedError as error:
        raise SplatflowError(f"{text!r:.80} {error}") from None


def _has_decimal_commas(words: list[str]) -> bool:
    """They do if the numbers are all there without them, and none has a point."""
    if len(words) not in (12, 16) or any("." in word for word in words):
        return False
    with_commas = [word for word in words if "," in word]
    if with_commas and all(map(_MAYBE_THOUSANDS.fullmatch, with_commas)):
        raise DamagedError(
            f"has {with_commas[0]!r}, whose comma may mark thousands or decimals. Use a point for "
            "decimals, and nothing for thousands"
        )
    return True
