"""Facts as lines of a label and a text, as `info` prints them."""

from collections.abc import Iterable

Line = tuple[str, str]


def as_text(lines: Iterable[Line]) -> str:
    # Names and attributes come from a file, and could hold a terminal's escapes.
    return "\n".join(f"{label:<12}{at if at.isprintable() else ascii(at)}" for label, at in lines)


def coordinates(values: Iterable[float], digits: int = 15) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in values)
