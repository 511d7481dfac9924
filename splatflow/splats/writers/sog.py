"""Write one SOG, zipped or as a folder. Images and codebooks span the cloud, so it is one task.

That task has all the threads of its process or worker.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import warn
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import format_comments
from splatflow.formats.sog.archive import zip_files
from splatflow.formats.sog.decode import META_NAME, MODELS, USUAL_FILES
from splatflow.formats.sog.encode import (
    MAX_COEFFS,
    MAX_PALETTE,
    check_count,
    displaced_share,
    encode_bytes,
    encode_sog,
)
from splatflow.formats.sog.palette import Map
from splatflow.formats.splat_values import EXCESS, Block
from splatflow.splats.cloud import WINDOW_ROWS, Cloud, splat_bytes
from splatflow.splats.coarse.steps import WINDOW_BYTES, checked_coarseness, coarsened
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.excess import by_opacity, limit_opacity
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import only_valid
from splatflow.splats.writers import lossy
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_write

_NOTICEABLE_SHARE = 0.05
_MOST_THREADS = 32
_COARSE_ROW_BYTES = 140


def write(
    cloud: Cloud,
    destination: Location,
    order: str = "tight",
    sog_version: int | None = None,
    coarseness: float = 0,
) -> Job[Written]:
    coarseness = checked_coarseness(coarseness, order)
    return by_version(cloud, sog_version, partial(_job, destination, order, coarseness))


def by_version(
    cloud: Cloud, version: int | None, job: Callable[[Cloud, int], Job[Written]]
) -> Job[Written]:
    """Return the job for a version. By default that is 2, unless only 3 holds the opacities."""
    if version is None and cloud.has(EXCESS):
        note = "SOG version 3, which holds them. For older viewers, pass --sog-version 2"
        return by_opacity(cloud, job(cloud, 3), job(cloud.without(EXCESS), 2), note)
    return job(cloud, 3) if version == 3 else job(limit_opacity(cloud), 2)


def _job(
    destination: Location, order: str, coarseness: float, cloud: Cloud, sog_version: int
) -> Job[Written]:
    style, zipped = (
        SogStyle.of(cloud, sog_version, coarseness),
        destination.name.lower() != META_NAME,
    )
    is_tight = order == "tight"
    held = with_coeffs(cloud, style.coeffs)
    rows = Arrangement(
        held, "morton" if is_tight else order, Sink(Lossless.of(held.columns, held.variables))
    )

    def plan(context: PlanContext) -> Plan[Written]:
        count, coeffs = rows.count, style.coeffs
        if rows.is_counted:
            check_count(count)
        size = int(count * 12.7) + (2 * count + 3 * coeffs * min(count, MAX_PALETTE)) * (coeffs > 0)
        files = 1 if zipped else style.files
        budget = context.budget
        most = min(budget.sharers if context.on_cluster else budget.slots, _MOST_THREADS)
        # Each thread adds to the need, so a budget that a refusal advises may hold only some.
        for threads in range(most, 0, -1):
            encoding = rows.ranges(
                "Encoding",
                # Beside the records: the block made of them, and the encoder's own needs.
                whole_bytes=count * splat_bytes(coeffs) + style.task_bytes(count, threads),
                requests=files * requests_to_write(destination, size // files),
                purpose=f"one SOG file of {count:,} splats",
                advice="Or write streamed SOG (lod-meta.json) or SPZ, which are made in pieces.",
            )
            if encoding.stages()[-1].task_bytes <= budget.most_bytes:
                break

        def run(workspace: Workspace) -> Written:
            style.warn_of_losses(cloud)
            staged = workspace.staged(destination)
            given = style, staged, zipped, is_tight, threads
            ((tally, displaced),) = encoding.run(workspace, _encode, *given)
            if displaced > _NOTICEABLE_SHARE:
                warn(
                    f"SOG has 16 bits per axis, which moves {displaced:.0%} of these splats by "
                    "more than their own size. Crop far splats, or write .compressed.ply or "
                    "streamed SOG."
                )
            return lossy.written(rows, [tally], "SOG")

        return Plan([encoding], run, output_bytes=size, files=files)

    images = () if zipped else USUAL_FILES
    return rows.job(destination, plan, companions=images)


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


def _encode(
    rows: Rows, style: SogStyle, target: Location, zipped: bool, is_tight: bool, threads: int
) -> tuple[lossy.WriteCounts, float]:
    block = only_valid(rows.block())
    count = lossy.valid_count([lossy.WriteCounts(len(block["position"]))])
    with ThreadPoolExecutor(threads, "splatflow") as pool:
        files = style.encode(block, None if is_tight else (), pool.map)
    if zipped:
        target.write(zip_files(files))
    else:
        for name, data in files.items():
            (target if name == META_NAME else target.parent / name).write(data)
    return lossy.WriteCounts(count, spared=count - len(block["position"])), displaced_share(block)
