"""Phrases that many messages share, and the lines of a label and a text that `info` prints."""

from collections.abc import Iterable, Sequence

Line = tuple[str, str]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 12, longest: int | None = 60) -> str:
    """Join the first few names, so that those from a file neither flood a terminal nor steer it."""
    shown = [name if name.isprintable() else repr(name) for name in names[:most]]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:longest] for name in shown) + more


def as_text(lines: Iterable[Line]) -> str:
    # Names and attributes come from a file, and could hold a terminal's escapes.
    return "\n".join(f"{label:<12}{at if at.isprintable() else ascii(at)}" for label, at in lines)


def coordinates(values: Iterable[float], digits: int = 15) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in values)


def listed_paths(paths: Sequence[object]) -> str:
    return listed(list(map(str, paths)), 8, None)
