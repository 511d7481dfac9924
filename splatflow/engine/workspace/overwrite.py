"""What an output may replace: never an input, and never a folder that we did not write."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from splatflow.core.errors import SplatflowError
from splatflow.storage.location import Location
from splatflow.storage.store_names import STORE_INDEX

MARKER = ".splatflow"
_MARKER_TEXT = b"splatflow wrote this folder, and --overwrite may replace it.\n"
FEW_NAMES = 8


def check_replaceable(target: Location, inputs: Sequence[Location], overwrite: bool) -> None:
    for source in inputs:
        if _overlap(target, source):
            relation = "is also" if source.name == target.name else f"overlaps {source}, which is"
            raise SplatflowError(f"The output {target} {relation} an input. Choose another name.")
    found = target.stat()
    # Some object stores go on listing folders whose objects are gone.
    if not found or (found.is_folder and not (target.names if target.is_local else target.files)()):
        return
    if found.is_folder and not is_ours(target):
        raise SplatflowError(
            f"{target} is a folder that splatflow did not write, so it is never replaced, even "
            "with --overwrite. Choose another name, or delete it yourself."
        )
    if not overwrite:
        raise SplatflowError(f"{target} already exists. Pass --overwrite to replace it.")


def is_ours(folder: Location) -> bool:
    # Not by a store's attributes, which xarray copies into stores of its own.
    return (folder / MARKER).exists() or (folder / STORE_INDEX).exists()


def mark_folders(staging: Location, paths: Iterable[str]) -> dict[str, int]:
    """Mark the top folders of the staged `paths` as ours. Return the new files and their sizes."""
    known = set(paths)
    folders = {path.partition("/")[0] for path in known if "/" in path}
    marks = [f"{name}/{MARKER}" for name in folders if f"{name}/{STORE_INDEX}" not in known]
    return {mark: (staging / mark).write(_MARKER_TEXT) for mark in marks}


def present(folder: Location, names: Sequence[str]) -> list[str]:
    """Leave out names that are not in a remote folder, where one listing saves many requests."""
    if folder.is_local or len(names) <= FEW_NAMES:
        return list(names)
    listed = set(folder.names())
    return [name for name in names if name in listed]


def _overlap(first: Location, second: Location) -> bool:
    """Whether the two are one file, or one lies inside the other."""
    urls = [first.url, second.url]
    if first.is_local and second.is_local:
        with suppress(OSError):
            if os.path.samefile(*urls):
                return True
        urls = [os.path.realpath(url).replace(os.sep, "/") for url in urls]
    outer, inner = sorted(urls, key=len)
    return f"{inner}/".startswith(f"{outer}/")
