"""What `view` serves for a path: a streamed output as it is, or any other cloud converted."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from splatflow.core.arguments import Triple
from splatflow.core.errors import SplatflowError
from splatflow.core.records import load, output_for
from splatflow.engine.job import Job
from splatflow.engine.nested import nested
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.rad.container import CHUNK_ROWS, RadHeader, read_header
from splatflow.formats.sog.json_fields import check_json_size
from splatflow.formats.sog.streamed import LodMeta, parse_lod_meta
from splatflow.formats.splat_values import Array
from splatflow.splats.catalog.outputs import OUTPUTS
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.framing import origin_of
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.sources.gltf_tables import naming
from splatflow.splats.sources.open import FIRST_BYTES, expand
from splatflow.splats.sources.rad import coarsest
from splatflow.splats.viewer.embedded import viewable
from splatflow.splats.viewer.files import Files
from splatflow.splats.viewer.first_view import FirstView
from splatflow.splats.viewer.packages import CESIUM, SPARK, SUPERSPLAT, THREE, Links, Package
from splatflow.splats.viewer.pages import page
from splatflow.splats.viewer.server import SCENE_URL, VIEWER_URL, Site
from splatflow.splats.viewer.tilesets import tileset_view
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

MOST_UNSTREAMED = 5_000_000
"""A larger cloud gets levels of detail, which a browser needs to draw it."""

_CONVERTED, _STREAMED, _TILESET = "scene.compressed.ply", "lod-meta.json", "tileset.json"


def streamed_output(paths: Sequence[str]) -> Location | None:
    """Return the first file of the one streamed SOG, .rad or tileset that the paths name."""
    first, *others = expand(paths)
    return None if others else _manifest(first)


def is_streamed_sog(manifest: Location) -> bool:
    return manifest.name == _STREAMED


def is_rad(manifest: Location) -> bool:
    return manifest.name.lower().endswith(".rad")


def tileset_job(
    manifest: Location,
    title: str,
    up: str | None = None,
    eye: Triple | None = None,
    target: Triple | None = None,
    viewer: PathLike | None = None,
) -> Job[Site]:
    view = tileset_view(manifest, up, eye, target)
    site = _Viewer.of([CESIUM], viewer).site("tileset", title, manifest, view=view)
    return Job(lambda _: Plan([], lambda _: site, subject="a tileset, served as it is"))


def rad_job(
    manifest: Location,
    title: str,
    up: str | None = None,
    viewer: PathLike | None = None,
    **start: Any,
) -> Job[Site]:
    """The first view is chosen from the first chunk, so no other is read."""
    header, cloud = _rad_header(manifest), coarsest(manifest)
    upward, shown_by = known_up(cloud, up), _Viewer.of([SPARK, THREE], viewer)
    first = FirstView.of(cloud, _shift(cloud, header.comments, manifest), **start)
    more = {"chunks": len(header.chunks), "antialiased": cloud.attrs.get("render_mode") == "mip"}

    def serving(context: PlanContext, found: Scene | None) -> Plan[Site]:
        opening = first.plan(found, context)

        def run(workspace: Workspace) -> Site:
            return shown_by.site("rad", title, manifest, view=opening.run(workspace).view | more)

        return Plan([opening], run)

    def plan(context: PlanContext) -> Plan[Site]:
        survey = surveyed(surveying(viewable(cloud), context, upward), partial(serving, context))
        return replace(survey, subject=f"{header.count:,} nodes, served as they are")

    return Job(plan, inputs=cloud.inputs)


def streamed_scene(manifest: Location) -> LodMeta:
    check_json_size(manifest.existing().size, str(manifest))
    return parse_lod_meta(manifest.read(), str(manifest))


def site_job(
    cloud: Cloud,
    title: str,
    manifest: Location | None = None,
    up: str | None = None,
    viewer: PathLike | None = None,
    **start: Any,
) -> Job[Site]:
    """Convert the cloud into scratch, unless it is a level of the streamed scene at `manifest`."""
    upward, shown_by, shift = known_up(cloud, up), _Viewer.of([SUPERSPLAT], viewer), np.zeros(3)
    if manifest:
        shift = _shift(cloud, streamed_scene(manifest).comments, manifest)
    cloud = cloud if manifest else viewable(cloud)
    first = FirstView.of(cloud, shift, **start)

    def converting(context: PlanContext, found: Scene | None) -> Plan[Site]:
        count, opening = found.dense.kept if found else cloud.count, first.plan(found, context)
        name = _CONVERTED if count <= MOST_UNSTREAMED else _STREAMED
        write = load(output_for(OUTPUTS, name, name, {})[0].function)
        writing = [] if manifest else [nested(lambda folder: write(cloud, folder / name), context)]

        def run(workspace: Workspace) -> Site:
            view, voxels = opening.run(workspace)
            scene = manifest or workspace.folder("scene") / name
            for plan in writing:
                plan.run(workspace, scene.parent)
            site = shown_by.site("cloud", title, scene, view=view, name=scene.name)
            others = {f"/{name}": file for name, file in voxels.items()}
            return site._replace(keeps=workspace.folders, others={**site.others, **others})

        return Plan([opening, *writing], run, provisional=True)

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(converting, context)),
        identity=("view", cloud.kept_blocks(cloud.variables).name, first.identity, repr(upward)),
        inputs=cloud.inputs,
    )


def _shift(cloud: Cloud, comments: Sequence[str], manifest: Location) -> Array:
    """Opening gives an origin to positions that lie far out. A viewer takes them as they are."""
    return origin_of(cloud) - (parse_comments(comments, manifest)[0] or 0)


def _rad_header(file: Location) -> RadHeader:
    with naming(file):
        return read_header(file.read, file.existing().size)


def _manifest(path: Location) -> Location | None:
    """Return the first file of a streamed output, if the path is that or its folder."""
    if path.name == _STREAMED:
        return path
    if is_rad(path):
        header = _rad_header(path)
        # Spark streams no other kind.
        is_paged = len(header.chunks) == 1 or header.chunk_rows == CHUNK_ROWS
        return path if header.has_tree and is_paged else None
    if path.name.lower().endswith(".json"):
        start = path.read(0, FIRST_BYTES)
        return path if path.name == _TILESET or b'"geometricError"' in start else None
    for name in (_STREAMED, _TILESET):
        with suppress(SplatflowError):
            if (path / name).read(0, FIRST_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return path / name
    return None


class _Viewer(NamedTuple):
    """Where a page gets its viewer, and what of that the server gives."""

    links: Links
    folder: Location | None = None
    files: Mapping[str, Location] = {}

    @classmethod
    def of(cls, packages: Sequence[Package], folder: PathLike | None) -> "_Viewer":
        if folder is None:
            return cls({name: at for each in packages for name, at in each.cdn_links().items()})
        copies = [package.copy_in(folder) for package in packages]
        links = {name: at for copy in copies for name, at in copy.links(VIEWER_URL).items()}
        files = {VIEWER_URL + name: file for copy in copies for name, file in copy.files.items()}
        return cls(links, copies[0].folder, files)

    def site(self, template: str, title: str, manifest: Location, **values: Any) -> Site:
        text = page(template, title, self.links, url=SCENE_URL + quote(manifest.name), **values)
        return Site(text, Files(manifest.parent, manifest.name), self.folder, others=self.files)
