"""An output: staged in a hidden folder beside its destination, it appears whole or not at all."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.wording import listed_paths
from splatflow.engine.runner import Runner
from splatflow.engine.workspace import overwrite, replace
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.receipt import Receipt, entries_of, hidden_name
from splatflow.storage.address import PathLike
from splatflow.storage.fingerprints import MOST_BYTES_BY_MD5, checksum, fingerprints
from splatflow.storage.location import Location


class _Earlier(NamedTuple):
    """What lies in an output's folder, and would go if the output were put in place."""

    names: list[str]
    listed: dict[str, str] | None
    """The receipt of the output that was there."""
    gdal_files: dict[str, str]


class StagedOutput:
    staging: Location
    """Stands in for the destination's folder: each entry in it is moved there by `commit`."""

    def __init__(
        self,
        destination: PathLike | Location,
        replaces: bool = False,
        companions: Sequence[str] = (),
        named: str | None = None,
    ) -> None:
        self._given = self.destination = given = Location.of(destination)
        is_link = given.is_local and os.path.islink(given.url)
        if is_link and not (companions or overwrite.gdal_side_files(given.parent, [given.name])):
            self.destination = Location(os.path.realpath(given.url), given.label)
        self.folder, name = self.destination.parent, self.destination.name
        self.home = self.folder / hidden_name(name, ".splatflow")
        self._named = name if named is None else named
        self._replaces = replaces
        self._names = [each for each in dict.fromkeys([self._named, name, *companions]) if each]
        self._receipt = Receipt(
            self.folder, self._named or name, "" if self._named else "this output"
        )
        self._inputs: Inputs | None = None
        self.uploads = {name: ""}
        """The id of each upload, by its path from `folder`. The claim on `home` keeps a copy."""
        self.finish: Callable[[], None] = lambda: None
        """Makes the destination appear, if it is an upload. It then needs no staged copy."""
        self.unstaged_bytes = 0
        self.crcs: dict[str, str] = {}
        """Fingerprints that tasks took as they wrote, by path, which spare reading the files."""
        self.removed: list[str] = []
        """What `commit` took away with the earlier output, and put nothing in the place of."""

    def path_of(self, target: Location) -> str:
        """Return the path from `folder` to the destination, or to a file beside or below it."""
        if target == self._given:
            return self.destination.name
        return target.url.removeprefix(self._given.parent.url).lstrip("/\\")

    def targets(self) -> list[Location]:
        """Return all that it is known to write, and all that it would remove."""
        earlier = self._earlier(self._names).names if self._replaces else []
        return [self._at(name) for name in dict.fromkeys([*self._names, *earlier])]

    def check_early(self, inputs: Inputs) -> None:
        """`check`, for a caller that has not claimed `home` and so cannot undo a stopped commit."""
        overwrite.check_name(self._given)
        if replace.Replacement.found_in(self.home):
            inputs.refuse([self._at(name) for name in self._names])
        else:
            self._checked(inputs, self._names)

    def check(self, inputs: Sequence[Location], names: Sequence[str] = ()) -> _Earlier:
        """Refuse to touch an input, or anything but the named path and the output's own files."""
        overwrite.check_name(self._given)
        self._inputs = self._inputs or Inputs(inputs)
        # A run that was stopped as it put its files in place knows best which of them are its own.
        if replace.is_half_done(self.home):
            return _Earlier([], None, {})
        return self._checked(self._inputs, names or self._names)

    def commit(self, runner: Runner) -> int:
        """Move all that is staged into place, the destination last, and return its size."""
        files, receipt, last = self.staging.files(), self._receipt, self.destination.name
        files.pop(receipt.name, None)
        files |= overwrite.mark_folder(self.staging, self._named, files)
        staged = entries_of(files)
        earlier = self.check(runner.inputs, [*filter(None, [self._named, last]), *staged])
        self.removed = [str(self._at(name)) for name in sorted({*earlier.names} - {*staged, last})]
        beside = [name for name in staged if name != self._named]
        gone = [*earlier.names, *[receipt.name] * (bool(beside) or earlier.listed is not None)]
        size = sum(files.values()) + self.unstaged_bytes
        if self.destination.is_local:
            if beside:
                by_crc = size > MOST_BYTES_BY_MD5
                listed = fingerprints(self.staging, beside, by_crc, crcs=self.crcs)
                size += receipt.write(listed, self.staging)
                staged.append(receipt.name)
            replace.swap_in(self.home, replace.Replacement.of(self.staging, last, staged, gone))
        else:

            def record() -> None:
                """A store's tag may change with a copy, so it is read from the published file."""
                nonlocal size
                if beside:
                    own = {last: checksum(self.staging / last)} if last in beside else {}
                    others = fingerprints(self.folder, [name for name in beside if name != last])
                    size += receipt.write(own | others)

            plan = replace.Replacement.of(self.staging, last, staged, gone)
            replace.copy_in(self.home, plan, list(files), runner, record, self.finish)
        note_removed(self.removed)
        return size

    def _at(self, name: str) -> Location:
        return self.destination if name == self.destination.name else self.folder / name

    def _earlier(self, names: Sequence[str]) -> _Earlier:
        listed = self._receipt.read()
        taken = overwrite.occupied(
            self.folder, [*dict.fromkeys([*names, *entries_of(listed or ())])]
        )
        gdal_files = overwrite.gdal_side_files(self.folder, [*names, *taken])
        return _Earlier([*taken, *gdal_files], listed, gdal_files)

    def _checked(self, inputs: Inputs, names: Sequence[str]) -> _Earlier:
        taken, listed, gdal_files = earlier = self._earlier(names)
        inputs.refuse([*map(self._at, dict.fromkeys([*names, *taken]))], [*map(self._at, taken)])
        beside = [name for name in taken if name != self._named and name not in gdal_files]
        # Without --overwrite nothing goes, so nothing need be read.
        if self._replaces or not set(entries_of(listed or ())).issuperset(beside):
            self._receipt.check(beside, listed or {})
        for name, raster in gdal_files.items():
            if raster not in taken:
                raise SplatflowError(
                    f"{self._at(name)} describes a raster that is gone, and GDAL would take it for "
                    f"that of the new {self._at(raster)}. Move or delete it."
                )
        if self._named in taken:
            overwrite.check_replaceable(self._at(self._named), self._replaces)
        if taken and not self._replaces:
            raise overwrite.already_exists(self._at(taken[0]))
        return earlier


def note_removed(paths: Sequence[str]) -> None:
    if paths:
        progress.note(f"Removed with the earlier output: {listed_paths(paths)}")
