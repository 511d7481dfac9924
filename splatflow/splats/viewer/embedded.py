"""Write one page that has the scene inside it."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, ceil_div, format_size
from splatflow.core.written import Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.joining import joining
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.sort.arrange import Arrangement
from splatflow.splats.validity import valid_mask
from splatflow.splats.viewer import pieces
from splatflow.splats.viewer.first_view import FirstView
from splatflow.splats.viewer.inlining import inlined, inlining_files
from splatflow.splats.viewer.packages import SUPERSPLAT
from splatflow.splats.viewer.pages import page
from splatflow.splats.writers.labels import warn_of_extras
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.pieces import Piece, size_of

LARGEST_PAGE = 500 * MB

# A search for a size limit plans many pages with the same viewer.
_inlined_once = lru_cache(len(SUPERSPLAT.entries))(inlined)


def write(
    cloud: Cloud, destination: Location, viewer: PathLike | None = None, **start: Any
) -> Job[Written]:
    upward, cloud = known_up(cloud), viewable(cloud)
    first, links, tail = FirstView.of(cloud, **start), SUPERSPLAT.cdn_links(), b""
    if viewer is not None:
        local = SUPERSPLAT.copy_in(viewer)
        links = {name: {"url": f"/{name}"} for name in SUPERSPLAT.entries}
        tail = b"".join(_inlined_once(name, local.files[name].read()) for name in links)
    title = destination.name.rpartition(".")[0]

    def head(view: object) -> bytes:
        return page("cloud", title, links, view=view, name=pieces.MANIFEST, url=None) + tail

    def check_size(count: int, size: int) -> None:
        if size > LARGEST_PAGE:
            raise SplatflowError(
                f"A page with these {count:,} splats would have {format_size(size)}, and the "
                f"limit is {format_size(LARGEST_PAGE)}. Give --max-size, or write lod-meta.json "
                "and open that with `splatflow view`."
            )

    def writing(rows: Arrangement, scene: Scene | None, context: PlanContext) -> Plan[Written]:
        opening, encoding = first.plan(scene, context), pieces.encoding(rows, context)
        voxels = [inlining_files(context)] if first.walk else []
        size = len(head(None)) + pieces.expected_size(rows.count, cloud.coeffs)
        spans = ceil_div(rows.count, pieces.PIECE_ROWS) + (cloud.coeffs > 0) + 2 * len(voxels)
        join = joining(destination, size, spans, context)

        def run(workspace: Workspace) -> Written:
            warn_of_extras(cloud)
            view, files = opening.run(workspace)
            text: list[Piece] = [head(view)]
            text += [span for plan in voxels for span in plan.run(workspace, files)]
            # The manifest is last, so a page that has it is whole.
            text += encoding.run(workspace, scene and scene.dense)
            check_size(rows.count, sum(map(size_of, text)))
            join.run(workspace, text)
            written = rows.written()
            return replace(written, dropped={why: n for why, n in written.dropped.items() if n})

        return Plan([opening, *voxels, encoding, join], run)

    def paging(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        if scene:
            check_size(scene.dense.kept, pieces.expected_size(scene.dense.kept, cloud.coeffs))
        rows = pieces.arrangement(cloud, scene.dense.kept if scene else cloud.count)
        return rows.plan(context, partial(writing, rows, scene))

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(paging, context)),
        identity=(pieces.arrangement(cloud, cloud.count).identity, first.identity),
        inputs=[*cloud.inputs, *first.cameras.files],
        destination=destination,
        expected=lambda _: cloud,
    )


def viewable(cloud: Cloud) -> Cloud:
    """Return the splats and the harmonics that the viewer can draw."""
    return with_coeffs(cloud.narrowed(valid_mask(cloud), "invalid"), COEFFS_BY_DEGREE[3])
