"""`open_cloud`: any supported input, or several, as one lazy cloud."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from splatflow.core.arguments import switch, whole_number
from splatflow.core.errors import SplatflowError, collected_warnings, warn
from splatflow.core.records import given, load, options_of, taking_options_of
from splatflow.core.resources import Resources, checked_resources
from splatflow.engine.job import Job, finished, gathered
from splatflow.formats.sniff import describe_impostor, describe_unknown_splats, looks_like_object
from splatflow.place.crs import checked_crs, refined, same_crs
from splatflow.splats.catalog.edits import REPROJECT
from splatflow.splats.catalog.inputs import INPUTS, manifest_names
from splatflow.splats.cloud import Cloud
from splatflow.splats.datasets import from_dataset, to_dataset
from splatflow.splats.frames import labelled
from splatflow.splats.merge import merged, trimmed
from splatflow.splats.sources.probed import EmptyError, InputWarnings, ProbedFile
from splatflow.storage.address import DeniedError, PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.storage.store_names import MANIFEST

if TYPE_CHECKING:
    import xarray as xr

FIRST_BYTES = 16_384
_SIGNS_OF_A_STORE = {MANIFEST, ".zgroup", "position"}
_LOOKS_AT_ONCE = 256


@taking_options_of(INPUTS)
def open_cloud(
    paths: PathLike | Iterable[PathLike],
    *,
    resources: Resources | None = None,
    crs: str | None = None,
    to_crs: str | None = None,
    height_offset: float | None = None,
    trim_overlap: bool = False,
    **options: Any,
) -> "xr.Dataset":
    """Open splat files or stores as one lazy, chunked cloud.

    It reads PLY in any dialect, compressed PLY, `.splat`, `.ksplat`, SPZ, SOG, streamed SOG,
    glTF, 3D Tiles, `.rad`, CSV, a zip of one PLY, and zarr stores. The points of LAS, LAZ and
    plain PLY become splats that are sized from their neighbours.

    Args:
        paths: A path, URL or glob, or several. They are merged as by `merge_clouds`, in the order
            given, and a glob's matches in the order of their names. A file that is named twice is
            read once. Content decides the format.
        {options}
        crs: The CRS of the inputs that name none, such as "EPSG:32633". It may add a system of
            heights to an input's own map.
        to_crs: Move each input to this CRS, as `reproject` does with `height_offset`.
        trim_overlap: As for `merge_clouds`.
        resources: Used to trim, and by large inputs that cannot be read in pieces (text PLY, SPZ,
            SOG, CSV, points). These are unpacked now, into scratch that lives as long as the cloud.

    >>> cloud = splatflow.open_cloud("scan.ply")
    >>> cloud.position.dims
    ('splat', 'axis')
    """
    resources = checked_resources(resources)
    options |= {"crs": crs, "to_crs": to_crs, "height_offset": height_offset}
    return to_dataset(finished(opened(paths, trim_overlap=trim_overlap, **options), resources))


def opened(
    paths: PathLike | Iterable[PathLike],
    *,
    crs: str | None = None,
    to_crs: str | None = None,
    height_offset: float | None = None,
    trim_overlap: bool = False,
    **options: Any,
) -> Cloud | Job[Cloud]:
    """Return the cloud, or one job for all that must be unpacked or trimmed first."""
    options, place = checked_opening(crs, to_crs, height_offset, trim_overlap, **options)
    locations, notes = expand(paths), InputWarnings()
    inputs: list[Cloud | Job[Cloud]] = []
    names: list[str] = []
    for found in _looks(locations, notes):
        location = found.location if isinstance(found, ProbedFile) else found
        try:
            inputs.append(_open(found, options))
            names.append(str(location))
        except EmptyError:
            if len(locations) == 1:
                raise
            notes.add(location, "skipped, for holding no splats")
    if not inputs:
        raise SplatflowError(f"All {len(locations):,} inputs are empty: they hold no splats.")

    def joined(clouds: list[Cloud]) -> Cloud | Job[Cloud]:
        cloud = merged(place(clouds), names)
        notes.say()
        return trimmed(cloud, clouds) if trim_overlap else cloud

    # HTTP has no folders, so a worker could not tell whether it sees one.
    more: dict[str, Any] = {"inputs": [location for location in locations if not location.is_http]}
    if trim_overlap:
        read = [
            at.identity if isinstance(at, Job) else at.columns["position"].name for at in inputs
        ]
        more["identity"] = read, crs, to_crs, height_offset
    return gathered(inputs, joined, **more)


def checked_opening(
    crs: str | None = None,
    to_crs: str | None = None,
    height_offset: float | None = None,
    trim_overlap: bool = False,
    **options: Any,
) -> tuple[dict[str, Any], Callable[[list[Cloud]], list[Cloud]]]:
    """Return the readers' options, and the function that gives inputs their CRS and moves them."""
    switch("trim_overlap", trim_overlap)
    options = given(options, options_of(INPUTS))
    whole_number("level", options.get("level", 0), 0)
    if height_offset is not None and to_crs is None:
        raise SplatflowError("height_offset applies only to a change of CRS. Give to_crs too.")
    named = None if crs is None else checked_crs(crs)
    target = None if to_crs is None else checked_crs(to_crs, "to_crs")

    def place(clouds: list[Cloud]) -> list[Cloud]:
        if named:
            clouds = [_in_crs(cloud, named) for cloud in clouds]
            if not any(same_crs(named, cloud.attrs["crs"]) for cloud in clouds):
                own = clouds[0].attrs["crs"]
                warn(f"{named:.60} was not used: the input states its own CRS, {own!s:.60}.")
        if not target:
            return clouds
        move = partial(load(REPROJECT.function), crs=target, height_offset=height_offset)
        with collected_warnings() as said:
            clouds = [move(cloud) for cloud in clouds]
        for message in dict.fromkeys(said):
            warn(message)
        return clouds

    return options, place


def _in_crs(cloud: Cloud, named: str) -> Cloud:
    """A file's own CRS stands, but may be given a system of heights."""
    own = cloud.attrs.get("crs")
    return labelled(cloud, crs=(refined(own, named) or own) if own else named)


def as_list(paths: Any) -> list[Any]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    return list(paths) if several else [paths]


def expand(paths: PathLike | Iterable[PathLike]) -> list[Location]:
    if not (listed := as_list(paths)):
        raise SplatflowError("No input was given.")
    found = [match for path in listed for match in Location.of(path).matches()]
    firsts = {_identity(location): location for location in reversed(found)}
    return [firsts[key] for key in dict.fromkeys(map(_identity, found))]


def _identity(location: Location) -> str:
    """Return what two names of one file have in common. A folder stands for its manifest."""
    location = location.parent if location.name in manifest_names() else location
    return os.path.realpath(location.url) if location.is_local else location.url


def _endings() -> tuple[str, ...]:
    return tuple(name for format in INPUTS for name in format.names if name[0] == ".")


def _looks(locations: Sequence[Location], notes: InputWarnings) -> Iterator[ProbedFile | Location]:
    """Look at each input. Remote ones wait on the network, so several go at once."""
    look = partial(_look, notes)
    for first in range(0, len(locations), _LOOKS_AT_ONCE):
        batch = locations[first : first + _LOOKS_AT_ONCE]
        is_local = all(location.is_local for location in batch)
        yield from map(look, batch) if is_local else map_in_threads(look, batch)


def _look(notes: InputWarnings, location: Location) -> ProbedFile | Location:
    """Return a file with its first bytes, or the folder of a store."""
    if location.is_http and (inside := _look_in_web_folder(notes, location)):
        return inside
    try:
        stat = location.existing()
    except DeniedError:
        # A bucket that denies listing tells no more of its folders than a web server does.
        if location.is_local or not (inside := _look_in_web_folder(notes, location)):
            raise
        return inside
    if not stat.is_folder:
        file = location.pinned(stat)
        return ProbedFile(file, stat, file.read(0, min(FIRST_BYTES, stat.size)), notes)
    entries = location.names()
    for name in manifest_names():
        if name in entries and not (location / name).existing().is_folder:
            return _look(notes, location / name)
    if location.name.lower().endswith(".zarr") or _SIGNS_OF_A_STORE & set(entries):
        return location
    example = next((n for n in entries if n.lower().endswith(_endings())), ".ply")
    raise SplatflowError(
        f"{location} is a folder that holds neither a store nor a scene. To merge the files "
        f"in it, give a pattern such as '{location / '*'}.{example.rpartition('.')[2]}'."
    )


def _look_in_web_folder(notes: InputWarnings, location: Location) -> ProbedFile | Location | None:
    """HTTP cannot tell a folder from a file, and some servers answer any path with a page."""
    name = location.name.lower()
    if name.endswith(".zarr"):
        return location
    if name.endswith((*_endings(), ".json")):
        return None
    with suppress(SplatflowError):
        start = location.read(0, FIRST_BYTES)
        if start and not describe_impostor(start):
            return ProbedFile(location.pinned(stat := location.existing()), stat, start, notes)
    for manifest in (*manifest_names(), MANIFEST):
        with suppress(SplatflowError):
            if looks_like_object((location / manifest).read(0, FIRST_BYTES)):
                return location if manifest == MANIFEST else _look(notes, location / manifest)
    return None


def _open(found: ProbedFile | Location, options: dict[str, Any]) -> Cloud | Job[Cloud]:
    # A reader is imported when its format is met: blosc, Pillow and zstd are not free to load.
    if isinstance(found, Location):
        location, function, takes = found, ".splats.sources.store:open_stored_cloud", []
    else:
        location, name = found.location, found.location.name.lower()
        if impostor := describe_impostor(found.start):
            raise SplatflowError(f"{location} {impostor}.")
        if name.endswith(".lcc"):
            raise SplatflowError(
                f"{location} is an LCC scene, which splatflow does not read. Export it as PLY "
                "from the program that made it."
            )
        if name == MANIFEST:
            raise SplatflowError(
                f"{location} is part of a store. Give its folder, {location.parent}."
            )
        for format in INPUTS:
            if (
                format.recognises(name, found.start)
                if format.recognises
                else name.endswith(format.names)
            ):
                break
        else:
            known = f"{', '.join(format.title for format in INPUTS)} and zarr stores can be read"
            raise SplatflowError(f"{location} {describe_unknown_splats(found.start, known)}.")
        function, takes = format.function, [option.name for option in format.options]
    for name, value in options.items():
        if value and name not in takes:
            takers = " or ".join(f.title for f in INPUTS if name in [o.name for o in f.options])
            raise SplatflowError(f"{location} has no {name} {value}: that is only for {takers}.")
    cloud: Cloud | Job[Cloud] = load(function)(
        found, **{n: options[n] for n in takes if n in options}
    )
    return cloud


def cloud_of(given: "xr.Dataset | PathLike", resources: Resources | None) -> Cloud:
    """Take a public function's argument, which is a cloud or its path."""
    if isinstance(given, str | os.PathLike):
        return finished(opened(given), resources)
    return from_dataset(given)
