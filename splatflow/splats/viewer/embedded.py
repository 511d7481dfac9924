"""Write one page that has the scene inside it, as a compressed PLY in base64."""

import base64
from dataclasses import replace
from functools import partial

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MB, batches, ceil_div, format_size
from splatflow.core.written import Written
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.nested import nested
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.joining import filling
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.edits.transforms import with_coeffs
from splatflow.splats.render.views import OwnCameras
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.validity import valid_mask
from splatflow.splats.viewer.packages import SUPERSPLAT
from splatflow.splats.viewer.pages import first_view, page
from splatflow.splats.writers import compressed_ply
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.pieces import Assembler
from splatflow.storage.requests import requests_to_read

SCENE = "scene.compressed.ply"
LARGEST_PAGE = 500 * MB

# The scene is cut into elements, since a browser limits the length of a string and of a URL.
_PART_BYTES = 3 * 2**20
_OPENING, _CLOSING = b'<script type="text/plain" class="scene">', b"</script>\n"


def write(
    cloud: Cloud,
    destination: Location,
    viewer: PathLike | None = None,
    cameras: PathLike | None = None,
) -> Job[Written]:
    upward, own, cloud = known_up(cloud), OwnCameras.of(cloud, cameras), viewable(cloud)
    links = SUPERSPLAT.cdn_links()
    if viewer is not None:
        local = SUPERSPLAT.copy_in(viewer)
        links = SUPERSPLAT.own_links(lambda name: _data_url(local / name))

    def text(view: object) -> bytes:
        title = destination.name.rpartition(".")[0]
        return page("cloud", title, links, view=view, name=SCENE, url=None)

    def scene_job(folder: Location) -> Job[Written]:
        return compressed_ply.write(cloud, folder / SCENE)

    def embedding(head: bytes, size: int, context: PlanContext) -> Plan[None]:
        parts = batches(size, _PART_BYTES)
        lengths = [_length(len(part)) for part in parts]
        file = filling(destination, len(head) + sum(lengths), lengths, context)
        reads = len(parts) * requests_to_read(context.scratch)
        stage = Stage("Embedding", range(len(parts)), 3 * _PART_BYTES, requests=reads)

        def run(workspace: Workspace, scene: Location) -> None:
            with file.run(workspace) as output:
                output.write(0, head)
                starts = range(len(head), output.size, lengths[0])
                workspace.run(stage, lambda at: Call(_embed, scene, parts[at], output, starts[at]))

        return Plan([stage, file], run)

    def paging(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        sample = scene.dense if scene else None
        packing = nested(scene_job, context)
        size = scene_job(context.scratch).plan(context).total("output_bytes")
        if sample and (expected := _length(size * sample.kept // cloud.count)) > LARGEST_PAGE:
            raise SplatflowError(
                f"A page with these {sample.kept:,} splats would have {format_size(expected)}, "
                f"and the limit is {format_size(LARGEST_PAGE)}. Give --max-size, or write "
                "lod-meta.json and open that with `splatflow view`."
            )
        head = text(scene and first_view(scene, own.photos))

        def run(workspace: Workspace) -> Written:
            written = packing.run(workspace, folder := workspace.folder("scene"))
            embedding(head, written.bytes, context).run(workspace, folder / SCENE)
            return replace(written, dropped={why: n for why, n in written.dropped.items() if n})

        return Plan([packing, embedding(head, size, context)], run, provisional=True)

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(paging, context)),
        identity=(cloud.kept_blocks(cloud.variables).name, own.identity),
        inputs=[*cloud.inputs, *own.files],
        destination=destination,
        expected=lambda _: cloud,
    )


def viewable(cloud: Cloud) -> Cloud:
    """Return the splats and the harmonics that the viewer can draw."""
    return with_coeffs(cloud.narrowed(valid_mask(cloud), "invalid"), COEFFS_BY_DEGREE[3])


def _length(size: int) -> int:
    return len(_OPENING) + 4 * ceil_div(size, 3) + len(_CLOSING)


def _embed(scene: Location, part: range, output: Assembler, start: int) -> None:
    output.write(start, _OPENING, base64.b64encode(scene.read(part.start, part.stop)), _CLOSING)


def _data_url(file: Location) -> str:
    kind = "text/css" if file.name.endswith(".css") else "text/javascript"
    return f"data:{kind};base64,{base64.b64encode(file.read()).decode()}"
