"""Refuse an output that is, holds or lies inside an input, or a file that an input lists."""

import os
import posixpath
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import compress
from stat import S_ISREG

from splatflow.core.errors import SplatflowError
from splatflow.core.heap import owns_process
from splatflow.engine.workspace.references import MANIFEST_ENDINGS, MAX_MANIFEST_BYTES, references
from splatflow.storage.address import Stat
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads


class Inputs:
    """All that a run reads, indexed, so that thousands of outputs are checked in linear time."""

    def __init__(self, locations: Iterable[Location]) -> None:
        self._locations = [at for at in dict.fromkeys(locations) if not at.is_http]
        self._listed: dict[str, _Index] = {}

    def refuse(
        self, targets: Sequence[Location], existing: Sequence[Location] | None = None
    ) -> None:
        """Raise an error if writing or removing any of these would touch an input.

        `existing` are those among them that are there now, if the caller knows.
        """
        for target in targets:
            self._named.refuse(target)
        # Manifests are read only if there is a file that could be one of theirs.
        stores = {at.protocol for at in self._locations if _is_manifest(at)}
        nearby = [at for at in (targets if existing is None else existing) if at.protocol in stores]
        if existing is None:
            nearby = list(compress(nearby, map_in_threads(Location.exists, nearby)))
        for target in nearby:
            self._files_listed_on(target.protocol).refuse(target)

    @cached_property
    def _named(self) -> "_Index":
        return _Index((location, location) for location in self._locations)

    def _files_listed_on(self, protocol: str) -> "_Index":
        if protocol not in self._listed:
            roots = [at for at in self._locations if at.protocol == protocol and _is_manifest(at)]
            if protocol or not owns_process():
                self._listed[protocol] = _Index(_with_their_files(roots))
            else:
                self._listed[protocol] = _remembered(*((root, root.stat()) for root in roots))
        return self._listed[protocol]


class _Index:
    """Files, each with the input that it is or belongs to, under every name that they have."""

    def __init__(self, files: Iterable[tuple[Location, Location]]) -> None:
        self._folders: dict[str, list[Hashable]] = {}
        self._files: dict[Hashable, tuple[Location, Location]] = {}
        self._holders: dict[Hashable, Location] = {}
        places: set[str] = set()
        for file, source in files:
            key, is_link = _identity(file)
            self._files.setdefault(key, (file, source))
            # A tileset lists thousands of files in a few folders, but each link leads elsewhere.
            place = (
                file.url if is_link else file.url.rpartition(os.sep if file.is_local else "/")[0]
            )
            if place not in places:
                places.add(place)
                for key in self._above(file):
                    self._holders.setdefault(key, source)

    def refuse(self, target: Location) -> None:
        way_out = "Choose another name."
        if (key := _key(target)) in self._files:
            file, source = self._files[key]
            what = "also an input" if file is source else f"a file of the input {source}"
            raise SplatflowError(f"The output {target} is {what}. {way_out}")
        if key in self._holders:
            raise SplatflowError(
                f"The output {target} overlaps {self._holders[key]}, which is an input. {way_out}"
            )
        for key in self._above(target):
            if key in self._files:
                raise SplatflowError(
                    f"The output {target} lies inside {self._files[key][1]}, which is an input. "
                    "Choose a place outside it."
                )

    def _above(self, file: Location) -> list[Hashable]:
        """Return the keys of all the folders that hold a file, or the file that it links to."""
        if file.is_local and os.path.islink(file.url):
            return self._around(file.parent) + self._around(_real(file).parent)
        return self._around(file.parent)

    def _around(self, folder: Location) -> list[Hashable]:
        if folder.url not in self._folders:
            real = _real(folder)
            outer = [] if real.parent == real else self._around(real.parent)
            self._folders[folder.url] = [_key(real), *outer]
        return self._folders[folder.url]


@lru_cache(maxsize=1)
def _remembered(*roots: tuple[Location, Stat | None]) -> _Index:
    """A command checks as it plans and again as it runs, and a large tileset is slow to index."""
    return _Index(_with_their_files([root for root, _ in roots]))


def _real(location: Location) -> Location:
    return Location(os.path.realpath(location.url)) if location.is_local else location


def _key(location: Location) -> Hashable:
    """Links, and disks that ignore letter case, give one file several paths."""
    if not location.is_local:
        return location.url.replace("s3a://", "s3://", 1)
    with suppress(OSError, ValueError):
        if (found := os.stat(location.url)).st_ino:
            return found.st_dev, found.st_ino
    return _real(location).url


def _identity(file: Location) -> tuple[Hashable, bool]:
    """Return a file's key and whether it is a link: for a plain file, by one system call."""
    with suppress(OSError, ValueError):
        if file.is_local and S_ISREG((found := os.lstat(file.url)).st_mode) and found.st_ino:
            return (found.st_dev, found.st_ino), False
    return _key(file), os.path.islink(file.url)


def _is_manifest(location: Location) -> bool:
    return location.url.lower().endswith(MANIFEST_ENDINGS)


def listed_files(location: Location) -> list[Location]:
    """Return every file that a manifest leads to, in a fixed order. Other files list none."""
    roots = [location] if _is_manifest(location) and not location.is_http else []
    return sorted({file for file, _ in _with_their_files(roots)}, key=lambda file: file.url)


def _with_their_files(roots: Sequence[Location]) -> Iterator[tuple[Location, Location]]:
    """Yield every file that these manifests lead to, with the one that it belongs to."""
    seen = set(map(_key, roots))
    pending = [(root, root) for root in roots]
    while pending:
        manifests, pending = pending, []
        listed = map_in_threads(_files_of, [manifest for manifest, _ in manifests])
        for (_, root), files in zip(manifests, listed, strict=True):
            for file in files:
                yield file, root
                if _is_manifest(file) and (key := _key(file)) not in seen:
                    seen.add(key)
                    pending.append((file, root))


def _files_of(manifest: Location) -> list[Location]:
    files: list[Location] = []
    # What is wrong with an input is for its reader to say.
    with suppress(SplatflowError):
        folder = manifest.parent
        for path in set(references(manifest.read(0, MAX_MANIFEST_BYTES))) - {""}:
            if "*" not in (file := _beside(folder, path)).url:
                files.append(file)
                continue
            with suppress(SplatflowError):
                files += file.matches()
    return files


def _beside(folder: Location, path: str) -> Location:
    if folder.is_local:
        return Location(os.path.normpath(os.path.join(folder.url, path)))
    scheme, _, key = folder.url.partition("://")
    return Location(f"{scheme}://{posixpath.normpath(f'{key}/{path}')}")
