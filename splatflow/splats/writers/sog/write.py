"""Write one SOG, zipped or as a folder. A palette or coarseness takes all splats in one task."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.sog.encode import check_count
from splatflow.formats.sog.positions import SAMPLED, box_of, displaced, log_bounds
from splatflow.formats.splat_values import EXCESS
from splatflow.splats.cloud import Cloud, splat_bytes
from splatflow.splats.coarse.steps import checked_coarseness
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.excess import by_opacity, limit_opacity
from splatflow.splats.sort.arrange import Arrangement, Sink
from splatflow.splats.sort.records import Lossless, Rows
from splatflow.splats.validity import only_valid
from splatflow.splats.writers import lossy
from splatflow.splats.writers.sog import images
from splatflow.splats.writers.sog.file import SogFile, SogStyle
from splatflow.storage.location import Location

_MOST_THREADS = 32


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
    file = SogFile(destination, style := SogStyle.of(cloud, sog_version, coarseness))
    if not (style.coeffs or coarseness):
        return images.job(cloud, file, order)
    is_tight, held = order == "tight", with_coeffs(cloud, style.coeffs)
    sink = Sink(Lossless.of(held.columns, held.variables))
    rows = Arrangement(held, "morton" if is_tight else order, sink)

    def plan(context: PlanContext) -> Plan[Written]:
        count = rows.count
        if rows.is_counted:
            check_count(count)

        def encoding_on(threads: int) -> Plan[list[tuple[lossy.WriteCounts, float]]]:
            # Beside the records: the block made of them, and the encoder's own needs.
            own = count * splat_bytes(style.coeffs) + style.task_bytes(count, threads)
            return rows.ranges("Encoding", whole_bytes=own, **file.figures(count))

        threads = file.threads(
            lambda threads: encoding_on(threads).stages()[-1].task_bytes, context, _MOST_THREADS
        )
        encoding = encoding_on(threads)

        def run(workspace: Workspace) -> Written:
            style.warn_of_losses(cloud)
            given = file, workspace.staged(destination), is_tight, threads
            ((counts, share),) = encoding.run(workspace, _encode, *given)
            file.warn_if_displaced(share)
            return lossy.written(rows, [counts], "SOG")

        return Plan([encoding], run, output_bytes=file.size(count), files=file.files)

    return rows.job(destination, plan, companions=file.companions)


def _encode(
    rows: Rows, file: SogFile, staged: Location, is_tight: bool, threads: int
) -> tuple[lossy.WriteCounts, float]:
    """Also return the share of splats that are displaced."""
    block = only_valid(rows.block())
    count = lossy.valid_count([lossy.WriteCounts(len(block["position"]))])
    with ThreadPoolExecutor(threads, "splatflow") as pool:
        file.write(staged, file.style.encode(block, None if is_tight else (), pool.map).items())
    position = block["position"]
    sample = slice(None, None, max(1, len(position) // SAMPLED))
    moved = displaced(position[sample], block["log_scale"][sample], log_bounds(box_of(position)))
    return lossy.WriteCounts(count, spared=count - len(position)), float(moved.mean())
