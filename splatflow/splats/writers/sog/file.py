"""What the ways of writing SOG share: a cloud's style, and the output of one file."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.errors import warn
from splatflow.engine.plan import PlanContext
from splatflow.formats.ply.comments import format_comments
from splatflow.formats.sog.archive import zip_pieces
from splatflow.formats.sog.decode import META_NAME, MODELS, USUAL_FILES
from splatflow.formats.sog.encode import MAX_COEFFS, MAX_PALETTE, encode_bytes, encode_sog
from splatflow.formats.sog.noisy_webp import Encoded
from splatflow.formats.sog.palette import Map
from splatflow.formats.splat_values import Block
from splatflow.splats.cloud import WINDOW_ROWS, Cloud
from splatflow.splats.coarse.steps import WINDOW_BYTES, coarsened
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write

_NOTICEABLE_SHARE = 0.05
_COARSE_ROW_BYTES = 140


class SogStyle(NamedTuple):
    """What all the SOG files of one cloud have in common."""

    version: int
    coeffs: int
    model: str | None
    comments: tuple[str, ...]
    coarseness: float

    @classmethod
    def of(cls, cloud: Cloud, version: int, coarseness: float = 0) -> "SogStyle":
        model = MODELS.get(str(cloud.attrs.get("render_mode")))
        coeffs = min(cloud.coeffs, MAX_COEFFS[version])
        comments = tuple(format_comments(cloud.origin, cloud.attrs))
        return cls(version, coeffs, model, comments, coarseness)

    @property
    def files(self) -> int:
        return 1 + sum(self.coeffs > 0 or not name.startswith("shN") for name in USUAL_FILES)

    def warn_of_losses(self, cloud: Cloud) -> None:
        warn_of_extras(cloud)
        if self.coeffs < cloud.coeffs:
            warn("Dropped the fourth band of harmonics, which needs --sog-version 3.")

    def task_bytes(self, count: int, threads: int = 1) -> int:
        """Return what `encode` adds to its block."""
        own = encode_bytes(count, self.coeffs, threads)
        if not self.coarseness:
            return own
        windows = WINDOW_BYTES * min(threads, count / WINDOW_ROWS + 0.4)
        return int(windows) + max(own, 12 * self.coeffs * count) + _COARSE_ROW_BYTES * count

    def encode(
        self, block: Block, runs: Sequence[int] | None = None, each: Map = map
    ) -> dict[str, bytes]:
        """Splats move only between two of the `runs`. With None, coarseness may also drop some."""
        steps, edges = None, np.array((0, len(block["position"])) if runs is None else runs)
        if self.coarseness:
            steps, edges = coarsened(block, self.coarseness, runs or (), each)
        encode = partial(encode_sog, version=self.version, model=self.model, comments=self.comments)
        return encode(block, runs=edges, steps=steps, each=each)


class SogFile(NamedTuple):
    """One SOG, zipped or as a folder. One task finishes it, on the threads of its process."""

    destination: Location
    style: SogStyle

    @property
    def is_zipped(self) -> bool:
        return self.destination.name.lower() != META_NAME

    @property
    def files(self) -> int:
        return 1 if self.is_zipped else self.style.files

    @property
    def companions(self) -> Sequence[str]:
        return () if self.is_zipped else USUAL_FILES

    def size(self, count: int) -> int:
        coeffs = self.style.coeffs
        return int(count * 12.7) + (2 * count + 3 * coeffs * min(count, MAX_PALETTE)) * (coeffs > 0)

    @staticmethod
    def threads(task_bytes: Callable[[int], int], context: PlanContext, most: int) -> int:
        """Each thread adds to the need, so a budget that a refusal advises may hold only some."""
        budget = context.budget
        most = min(budget.sharers if context.on_cluster else budget.slots, most)
        return next((at for at in range(most, 1, -1) if task_bytes(at) <= budget.most_bytes), 1)

    def figures(self, count: int, reads: int = 0) -> dict[str, Any]:
        """Return those of the last stage."""
        writes = self.files * requests_to_write(self.destination, self.size(count) // self.files)
        return {
            "requests": reads + writes,
            "purpose": f"one SOG file of {count:,} splats",
            "advice": "Or write streamed SOG (lod-meta.json) or SPZ, which are made in pieces.",
        }

    def write(self, staged: Location, files: Iterable[tuple[str, Encoded]]) -> None:
        if self.is_zipped:
            staged.write(*zip_pieces(files))
        else:
            for name, data in files:
                (staged if name == META_NAME else staged.parent / name).write(data)

    @staticmethod
    def warn_if_displaced(share: float) -> None:
        if share > _NOTICEABLE_SHARE:
            warn(
                f"SOG has 16 bits per axis, which moves {share:.0%} of these splats by more than "
                "their own size. Crop far splats, or write .compressed.ply or streamed SOG."
            )
