"""The record that every writer returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Written:
    """What a writer wrote.

    Attributes:
        path: The output's path or URL, without credentials.
        count: Splats, terrain samples or pixels.
        bytes: Size of all the files.
        dropped: Splats that each filter removed, by the filter's name.
        removed: Files and folders of an earlier output that went with it.
    """

    path: str
    count: int
    bytes: int
    dropped: Mapping[str, int] = field(default_factory=dict)
    removed: tuple[str, ...] = ()
