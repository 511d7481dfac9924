"""What `view` serves for a path: a streamed output as it is, or any other cloud converted."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.records import load, output_for
from splatflow.engine.job import Job
from splatflow.engine.nested import nested
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.sog.json_fields import check_json_size
from splatflow.formats.sog.streamed import LodMeta, parse_lod_meta
from splatflow.splats.catalog import OUTPUTS
from splatflow.splats.cloud import Cloud
from splatflow.splats.render.framing import origin_of
from splatflow.splats.render.views import OwnCameras
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.sources.open import FIRST_BYTES, expand
from splatflow.splats.viewer.embedded import SCENE, viewable
from splatflow.splats.viewer.files import Files
from splatflow.splats.viewer.packages import CESIUM, SUPERSPLAT, Package
from splatflow.splats.viewer.pages import first_view, page
from splatflow.splats.viewer.server import SCENE_URL, VIEWER_URL, Site
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

MOST_UNSTREAMED = 5_000_000
"""A larger cloud gets levels of detail, which a browser needs to draw it."""

_STREAMED, _TILESET = "lod-meta.json", "tileset.json"


def streamed_output(paths: Sequence[str]) -> Location | None:
    """Return the first file of the one streamed SOG or tileset that the paths name."""
    first, *others = expand(paths)
    return None if others else _manifest(first)


def is_tileset(manifest: Location) -> bool:
    return manifest.name != _STREAMED


def tileset_site(manifest: Location, title: str, viewer: PathLike | None = None) -> Site:
    return _site("tileset", title, manifest, CESIUM, _copy_of(CESIUM, viewer))


def streamed_scene(manifest: Location) -> LodMeta:
    check_json_size(manifest.existing().size, str(manifest))
    return parse_lod_meta(manifest.read(), str(manifest))


def site_job(
    cloud: Cloud,
    title: str,
    manifest: Location | None = None,
    up: str | None = None,
    cameras: PathLike | None = None,
    viewer: PathLike | None = None,
) -> Job[Site]:
    """Convert the cloud into scratch, unless it is a level of the streamed scene at `manifest`."""
    upward, local, shift = known_up(cloud, up), _copy_of(SUPERSPLAT, viewer), np.zeros(3)
    if manifest:
        # Opening gives an origin to positions that lie far out. The viewer takes them as they are.
        stated = parse_comments(streamed_scene(manifest).comments, manifest)[0]
        shift = origin_of(cloud) - (stated or 0)
    own, cloud = OwnCameras.of(cloud, cameras), cloud if manifest else viewable(cloud)

    def converting(context: PlanContext, found: Scene | None) -> Plan[Site]:
        name = (
            SCENE if (found.dense.kept if found else cloud.count) <= MOST_UNSTREAMED else _STREAMED
        )
        write = load(output_for(OUTPUTS, name, name, {})[0].function)
        writing = [] if manifest else [nested(lambda folder: write(cloud, folder / name), context)]

        def run(workspace: Workspace) -> Site:
            assert found
            scene = manifest or workspace.folder("scene") / name
            view = first_view(found, own.photos, shift)
            for plan in writing:
                plan.run(workspace, scene.parent)
            site = _site("cloud", title, scene, SUPERSPLAT, local, view=view, name=scene.name)
            return site._replace(keeps=workspace.folders)

        return Plan(writing, run, provisional=True)

    return Job(
        lambda context: surveyed(surveying(cloud, context, upward), partial(converting, context)),
        identity=("view", cloud.kept_blocks(cloud.variables).name),
        inputs=cloud.inputs,
    )


def _copy_of(package: Package, viewer: PathLike | None) -> Location | None:
    return None if viewer is None else package.copy_in(viewer)


def _manifest(path: Location) -> Location | None:
    """Return the first file of a streamed output, if the path is that or its folder."""
    if path.name == _STREAMED:
        return path
    if path.name.lower().endswith(".json"):
        start = path.read(0, FIRST_BYTES)
        return path if path.name == _TILESET or b'"geometricError"' in start else None
    for name in (_STREAMED, _TILESET):
        with suppress(SplatflowError):
            if (path / name).read(0, FIRST_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return path / name
    return None


def _site(
    template: str,
    title: str,
    manifest: Location,
    package: Package,
    local: Location | None,
    **values: Any,
) -> Site:
    links = package.own_links(lambda name: VIEWER_URL + name) if local else package.cdn_links()
    text = page(template, title, links, url=SCENE_URL + quote(manifest.name), **values)
    return Site(text, Files(manifest.parent, manifest.name), local)
