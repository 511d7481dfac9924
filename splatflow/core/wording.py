"""Phrases that many messages share."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 12, longest: int | None = 60) -> str:
    """Join the first few names, so that those from a file neither flood a terminal nor steer it."""
    shown = [name if name.isprintable() else repr(name) for name in names[:most]]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:longest] for name in shown) + more
