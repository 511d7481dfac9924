"""Check an output's name, and find the existing files that it would replace."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from splatflow.core.errors import SplatflowError
from splatflow.storage.address import DeniedError
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.storage.store_names import STORE_INDEX

MARKER = ".splatflow"
_MARKER_TEXT = b"splatflow wrote this folder, and --overwrite may replace it.\n"
FEW_NAMES = 8

_WORLD_FILES = {".tif": ".tfw", ".tiff": ".tfw", ".png": ".pgw"}
_AFTER_A_RASTERS_NAME = re.compile(r"w|(\.(aux\.xml|aux|ovr|msk))+")
_OTHER_RASTERS = {*_WORLD_FILES, ".jpg", ".jpeg", ".jp2", ".gif", ".bmp", ".webp", ".bil"}


def check_name(target: Location) -> None:
    if target.is_http:
        raise SplatflowError(f"Cannot write {target}: HTTP is for inputs only.")
    new = target.url
    if target.is_local:  # A folder that exists may have any name.
        folder = target.parent
        while folder != folder.parent and not os.path.isdir(folder.url):
            folder = folder.parent
        new = new.removeprefix(folder.url)
    if found := re.search(r"\{name\}|\*", new):
        raise SplatflowError(
            f"{target} would be one output, with {found[0]} in its name. To convert each input by "
            "itself, give --each (convert_each in Python and pipeline files), and {name} where "
            "the input's name goes."
        )


def check_replaceable(target: Location, overwrite: bool) -> None:
    """Refuse a path that the user named, if it is a folder of somebody else's or is not to go."""
    if not (found := target.stat()):
        return
    if found.is_folder and not is_ours(target):
        raise SplatflowError(
            f"{target} is a folder that splatflow did not write, so it is never replaced, even "
            "with --overwrite. Choose another name, or delete it yourself."
        )
    if not overwrite:
        raise already_exists(target)


def already_exists(target: Location) -> SplatflowError:
    return SplatflowError(f"{target} already exists. Pass --overwrite to replace it.")


def is_ours(folder: Location) -> bool:
    # Not by a store's attributes, which xarray copies into stores of its own.
    return (folder / MARKER).exists() or (folder / STORE_INDEX).exists()


def mark_folder(staging: Location, name: str, paths: Collection[str]) -> dict[str, int]:
    """Mark a staged folder that the user named as ours. Return any new file, and its size."""
    if f"{name}/{STORE_INDEX}" in paths or not any(path.startswith(f"{name}/") for path in paths):
        return {}
    return {f"{name}/{MARKER}": (staging / name / MARKER).write(_MARKER_TEXT)}


def present(folder: Location, names: Sequence[str]) -> list[str]:
    """Leave out names that are not in a remote folder, where one listing saves many requests."""
    if folder.is_local or len(names) <= FEW_NAMES:
        return list(names)
    listed = set(folder.names())
    return [name for name in names if name in listed]


def occupied(folder: Location, names: Sequence[str]) -> list[str]:
    """Return those of the names under which there is a file, or a folder that holds something."""

    def holds_anything(name: str) -> bool:
        found = (at := folder / name).stat()
        # Some object stores go on listing folders whose objects are gone.
        return bool(found and (not found.is_folder or (at.names if at.is_local else at.files)()))

    names = present(folder, names)
    taken = map(holds_anything, names) if folder.is_local else map_in_threads(holds_anything, names)
    return [name for name, is_taken in zip(names, taken, strict=True) if is_taken]


def is_raster(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _WORLD_FILES


def gdal_side_files(folder: Location, names: Sequence[str]) -> dict[str, str]:
    """Return the files that GDAL would read with the rasters among `names`, and the raster of each.

    They override a raster's place, mask and overviews, so they must not outlive it.
    """
    rasters = set(filter(is_raster, names))
    listed: list[str] = []
    with suppress(DeniedError):
        listed = folder.names() if rasters else []
    by_stem: dict[str, list[str]] = {}
    for name in {*listed, *rasters}:
        stem, ending = os.path.splitext(name)
        if ending.lower() in _OTHER_RASTERS:
            by_stem.setdefault(stem, []).append(name)
    found = {}
    for name in listed:
        for end in (match.end() for match in re.finditer(r"\.(tif(?=\.|w)|tiff|png)", name, re.I)):
            if name[:end] in rasters and _AFTER_A_RASTERS_NAME.fullmatch(name[end:].lower()):
                found[name] = name[:end]
        stem, ending = os.path.splitext(name)
        described = [
            raster
            for raster in by_stem.get(stem, ())
            if ending.lower() in (".wld", _WORLD_FILES.get(os.path.splitext(raster)[1].lower()))
        ]
        # A world file that may be another raster's stays.
        if described and rasters.issuperset(described):
            found[name] = described[0]
    return {name: at for name, at in found.items() if not os.path.isdir((folder / name).url)}
