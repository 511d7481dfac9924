"""What `view` serves for a path: a streamed output as it is, or any other cloud converted."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from splatflow.core.errors import SplatflowError
from splatflow.core.records import load, output_for
from splatflow.engine.job import finished
from splatflow.engine.nested import run_inside
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.sog.json_fields import check_json_size
from splatflow.formats.sog.streamed import parse_lod_meta
from splatflow.splats.catalog import OUTPUTS
from splatflow.splats.render.framing import known_up, origin_of
from splatflow.splats.render.sample import sampling
from splatflow.splats.sources.open import FIRST_BYTES, expand, opened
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


def site_of(
    paths: Sequence[str],
    workspace: Workspace,
    up: str | None = None,
    viewer: PathLike | None = None,
    **reading: Any,
) -> Site:
    """A converted cloud lasts as long as the workspace."""
    first, *others = expand(paths)
    manifest = None if others else _manifest(first)
    package = CESIUM if manifest and manifest.name != _STREAMED else SUPERSPLAT
    local = None if viewer is None else package.copy_in(viewer)
    title, resources = str(first), workspace.resources
    if manifest and package is CESIUM:
        if up or reading:
            raise SplatflowError(f"{manifest} is a tileset, which takes no --up and no --level.")
        return _site("tileset", title, manifest, package, local)

    if manifest and not reading:
        check_json_size(manifest.existing().size, str(manifest))
        scene = parse_lod_meta(manifest.read(), str(manifest))
        coarsest = max((level for level, count in enumerate(scene.counts) if count), default=0)
        cloud = finished(opened(manifest.url, level=coarsest), resources)
        sample = workspace.execute(sampling(cloud, workspace.setting))
        # Opening gives an origin to positions that lie far out. The viewer takes them as they are.
        shift = origin_of(cloud) - (parse_comments(scene.comments, manifest)[0] or 0)
        view = first_view(sample, known_up(cloud, up), shift)
    else:
        cloud, folder = viewable(finished(opened(paths, **reading), resources)), workspace.scratch
        sample = workspace.execute(sampling(cloud, workspace.setting))
        manifest = folder / "scene" / (SCENE if sample.kept <= MOST_UNSTREAMED else _STREAMED)
        write = load(output_for(OUTPUTS, manifest.name, manifest, {})[0].function)
        run_inside(workspace, write(cloud, manifest), folder)
        view = first_view(sample, known_up(cloud, up))
    return _site("cloud", title, manifest, package, local, view=view, name=manifest.name)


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
