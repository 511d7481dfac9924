"""`open_cloud`: any supported input, or several, as one lazy cloud."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import xarray as xr

from splatflow.core.errors import SplatflowError
from splatflow.engine.calls import map_in_threads
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.overwrite import MANIFEST
from splatflow.formats.lenient_json import looks_like_object
from splatflow.formats.ply.header import is_ply
from splatflow.formats.sniff import describe_impostor, describe_stranger
from splatflow.splats.merge import merge_named
from splatflow.splats.parts import Parts
from splatflow.splats.sources.opening import DryOpening, EmptyError, Opening, Staging
from splatflow.splats.sources.ply.open import open_ply
from splatflow.storage.location import Location, PathLike, Stat

FIRST_BYTES = 16_384

_FILE_ENDINGS = (".ply", ".splat", ".spz", ".sog", ".json")
_MANIFESTS = ("lod-meta.json", "meta.json")
_SIGNS_OF_A_STORE = {MANIFEST, ".zgroup", "position"}
_LOOKS_AT_ONCE = 256


class _Look(NamedTuple):
    """A file and its first bytes. A store has only its location."""

    location: Location
    found: Stat | None = None
    start: bytes = b""


def open_cloud(
    paths: PathLike | Iterable[PathLike],
    *,
    level: int | None = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """Open splat files or stores as one lazy, chunked cloud.

    It reads PLY in any dialect, compressed PLY, `.splat`, SPZ, SOG, streamed SOG and zarr stores.

    Args:
        paths: A path, URL or glob, or several. They are merged as by `merge_clouds`, in the order
            given, and a glob's matches in the order of their names. Content decides the format.
        level: The level of a streamed SOG to open; by default 0, the finest.
        resources: Used only by large inputs that cannot be read in pieces (text PLY, SPZ, SOG).
            These are unpacked now, into scratch that lives as long as the cloud.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> cloud.position.dims
    ('splat', 'axis')
    """
    if resources is not None and not isinstance(resources, Resources):
        raise SplatflowError(f"resources must be a splatflow.Resources, not {resources!r:.80}.")
    locations = expand(paths)
    with Opening(resources, locations) as opening:
        return _open_all(locations, level, opening)


def sketch_cloud(
    paths: PathLike | Iterable[PathLike], *, level: int | None = None
) -> tuple[xr.Dataset, list[Staging]]:
    """Open for a dry run. Return a cloud that is not to be computed, and the work left undone."""
    with DryOpening() as opening:
        return _open_all(expand(paths), level, opening), opening.stages


def expand(paths: PathLike | Iterable[PathLike]) -> list[Location]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    given = list(paths) if several else [paths]  # type: ignore[arg-type]
    if not given:
        raise SplatflowError("No input was given.")
    return [match for path in given for match in Location.of(path).matches()]  # type: ignore[arg-type]


def _open_all(locations: Sequence[Location], level: int | None, opening: Opening) -> xr.Dataset:
    if level is not None and (not isinstance(level, Integral) or isinstance(level, bool)):
        raise SplatflowError(f"level must be a whole number, 0 for the finest, not {level!r:.40}.")
    clouds, names = [], []
    for look in _looks(locations):
        opening.turn_to(look.location, f"{look.found and look.found.version} {level}")
        try:
            cloud = _open(look, level, opening)
        except EmptyError:
            if len(locations) == 1:
                raise
            opening.note(look.location, "skipped, for holding no splats")
            continue
        # A lone cloud stays as it is, so that writers can still tell where it came from.
        if isinstance(cloud, xr.Dataset) and (len(locations) > 1 or opening.is_staged):
            cloud = Parts.of(cloud) or cloud
        if isinstance(cloud, Parts) and opening.is_staged and opening.scratch:
            cloud = replace(cloud, inputs=[*cloud.inputs, opening.scratch.folder])
        clouds.append(cloud)
        names.append(str(look.location))
    if not clouds:
        raise SplatflowError(f"All {len(locations):,} inputs are empty: they hold no splats.")
    return merge_named(clouds, names)


def _looks(locations: Sequence[Location]) -> Iterator[_Look]:
    """Look at each input. Remote ones wait on the network, so several go at once."""
    for first in range(0, len(locations), _LOOKS_AT_ONCE):
        batch = locations[first : first + _LOOKS_AT_ONCE]
        is_local = all(location.is_local for location in batch)
        yield from map(_look, batch) if is_local else map_in_threads(_look, batch)


def _look(location: Location) -> _Look:
    if location.is_http and (inside := _look_in_web_folder(location)):
        return inside
    found = location.existing()
    if not found.is_folder:
        return _Look(location, found, location.read(0, min(FIRST_BYTES, found.size)))
    entries = location.names()
    for name in _MANIFESTS:
        if name in entries and not (location / name).existing().is_folder:
            return _look(location / name)
    if location.name.lower().endswith(".zarr") or _SIGNS_OF_A_STORE & set(entries):
        return _Look(location)
    example = next((name for name in entries if name.lower().endswith(_FILE_ENDINGS[:-1])), ".ply")
    raise SplatflowError(
        f"{location} is a folder that holds neither a store nor a SOG scene. To merge the files "
        f"in it, give a pattern such as '{location / '*'}.{example.rpartition('.')[2]}'."
    )


def _look_in_web_folder(location: Location) -> _Look | None:
    """HTTP cannot tell a folder from a file, and some servers answer any path with a page."""
    name = location.name.lower()
    if name.endswith(".zarr"):
        return _Look(location)
    if name.endswith(_FILE_ENDINGS):
        return None
    with suppress(SplatflowError):
        start = location.read(0, FIRST_BYTES)
        if start and not describe_impostor(start):
            return _Look(location, location.existing(), start)
    for manifest in (*_MANIFESTS, MANIFEST):
        with suppress(SplatflowError):
            if looks_like_object((location / manifest).read(0, FIRST_BYTES)):
                return _Look(location) if manifest == MANIFEST else _look(location / manifest)
    return None


def _open(look: _Look, level: int | None, opening: Opening) -> xr.Dataset | Parts:
    # Each reader is imported when its format is met: zarr, Pillow and zstd are not free to load.
    location, found, start = look
    if found is None:
        from splatflow.splats.sources.store import open_stored_cloud

        _refuse_level(location, level)
        return open_stored_cloud(location)
    if is_ply(start):
        _refuse_level(location, level)
        return open_ply(location, found, start, opening)
    if impostor := describe_impostor(start):
        raise SplatflowError(f"{location} {impostor}.")

    from splatflow.splats.sources import dot_splat, sog, spz

    name = location.name.lower()
    if name == MANIFEST:
        raise SplatflowError(f"{location} is part of a store. Give its folder, {location.parent}.")
    # `.splat` has no signature, and its first float can begin as JSON does.
    is_json = looks_like_object(start) and (start.isascii() or not name.endswith(".splat"))
    if is_json and (name == _MANIFESTS[0] or b'"lodLevels"' in start):
        return sog.open_streamed_sog(location, found, opening, level)
    _refuse_level(location, level)
    if spz.is_spz(start) or (name.endswith(".spz") and start.startswith(b"\x1f\x8b")):
        return spz.open_spz(location, found, opening)
    if is_json or start.startswith(b"PK\x03\x04"):
        return sog.open_sog(location, found, opening)
    if name.endswith(".splat"):
        return dot_splat.open_dot_splat(location, found, opening)
    raise SplatflowError(f"{location} {describe_stranger(start)}.")


def _refuse_level(location: Location, level: int | None) -> None:
    if level:
        raise SplatflowError(f"{location} has no level {level}: only a streamed SOG has levels.")
