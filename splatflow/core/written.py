"""The record that every writer returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Chosen:
    """What `max_size` or `min_psnr` chose.

    Attributes:
        splats: The count that the cloud was decimated to. Coarseness may then drop some.
        sh_degree: The degree of the harmonics that were kept.
        coarseness: That of SOG and SPZ, and 0 for other formats.
        refit: Whether the merged splats were refitted.
        psnr: The output's score in dB, as by `compare`.
    """

    splats: int
    sh_degree: int
    coarseness: float
    refit: bool
    psnr: float


@dataclass(frozen=True, kw_only=True)
class Written:
    """What a writer wrote.

    Attributes:
        path: The output's path or URL, without credentials.
        count: Splats, terrain samples or pixels.
        bytes: Size of all the files.
        dropped: Splats that each filter removed, by the filter's name.
        removed: Files and folders of an earlier output that went with it.
        chosen: What a search for a size or a score chose, if there was one.
    """

    path: str
    count: int
    bytes: int
    dropped: Mapping[str, int] = field(default_factory=dict)
    removed: tuple[str, ...] = ()
    chosen: Chosen | None = None
