"""Write one SOG, zipped or as a folder. Images and codebooks span the cloud, so it is one task.

That task has all the threads of its process or worker.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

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
from splatflow.splats.cloud import Cloud, splat_bytes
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


def write(
    cloud: Cloud, destination: Location, order: str = "morton", sog_version: int | None = None
) -> Job[Written]:
    return by_version(cloud, sog_version, partial(_job, destination, order))


def by_version(
    cloud: Cloud, version: int | None, job: Callable[[Cloud, int], Job[Written]]
) -> Job[Written]:
    """Return the job for a version. By default that is 2, unless only 3 holds the opacities."""
    if version is None and cloud.has(EXCESS):
        note = "SOG version 3, which holds them. For older viewers, pass --sog-version 2"
        return by_opacity(cloud, job(cloud, 3), job(cloud.without(EXCESS), 2), note)
    return job(cloud, 3) if version == 3 else job(limit_opacity(cloud), 2)


def _job(destination: Location, order: str, cloud: Cloud, sog_version: int) -> Job[Written]:
    style, zipped = SogStyle.of(cloud, sog_version), destination.name.lower() != META_NAME
    held = with_coeffs(cloud, style.coeffs)
    rows = Arrangement(held, order, Sink(Lossless.of(held.columns, held.variables)))

    def plan(context: PlanContext) -> Plan[Written]:
        count, coeffs = rows.count, style.coeffs
        if rows.is_counted:
            check_count(count)
        size = int(count * 13.5) + (2 * count + 3 * coeffs * min(count, MAX_PALETTE)) * (coeffs > 0)
        files = 1 if zipped else style.files
        budget = context.budget
        most = min(budget.sharers if context.on_cluster else budget.slots, _MOST_THREADS)
        # Each thread adds to the need, so a budget that a refusal advises may hold only some.
        for threads in range(most, 0, -1):
            encoding = rows.ranges(
                "Encoding",
                # Beside the records: the block made of them, and the encoder's own needs.
                whole_bytes=count * splat_bytes(coeffs) + encode_bytes(count, coeffs, threads),
                requests=files * requests_to_write(destination, size // files),
                purpose=f"one SOG file of {count:,} splats",
                advice="Or write streamed SOG (lod-meta.json) or SPZ, which are made in pieces.",
            )
            if encoding.stages()[-1].task_bytes <= budget.most_bytes:
                break

        def run(workspace: Workspace) -> Written:
            style.warn_of_losses(cloud)
            staged = workspace.staged(destination)
            ((tally, displaced),) = encoding.run(workspace, _encode, style, staged, zipped, threads)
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

    @classmethod
    def of(cls, cloud: Cloud, version: int) -> "SogStyle":
        model = MODELS.get(str(cloud.attrs.get("render_mode")))
        coeffs = min(cloud.coeffs, MAX_COEFFS[version])
        return cls(version, coeffs, model, tuple(format_comments(cloud.origin, cloud.attrs)))

    @property
    def files(self) -> int:
        return 1 + sum(self.coeffs > 0 or not name.startswith("shN") for name in USUAL_FILES)

    def warn_of_losses(self, cloud: Cloud) -> None:
        warn_of_extras(cloud)
        if self.coeffs < cloud.coeffs:
            warn("Dropped the fourth band of harmonics, which needs --sog-version 3.")

    def encode(self, block: Block, each: Map = map) -> dict[str, bytes]:
        return encode_sog(
            block, version=self.version, model=self.model, comments=self.comments, each=each
        )


def _encode(
    rows: Rows, style: SogStyle, target: Location, zipped: bool, threads: int
) -> tuple[lossy.WriteCounts, float]:
    block = only_valid(rows.block())
    tally = lossy.WriteCounts(len(block["position"]))
    lossy.valid_count([tally])
    with ThreadPoolExecutor(threads, "splatflow") as pool:
        files = style.encode(block, pool.map)
    if zipped:
        target.write(zip_files(files))
    else:
        for name, data in files.items():
            (target if name == META_NAME else target.parent / name).write(data)
    return tally, displaced_share(block)
