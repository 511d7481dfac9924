"""An output: staged in a hidden folder beside its destination, it appears whole or not at all."""

import os
from collections.abc import Callable, Sequence

from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import digest
from splatflow.engine.runner import Runner
from splatflow.engine.workspace import overwrite, replace
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

# A name may have 255 bytes, and the folder beside the output adds some.
_LONGEST_NAME_BYTES = 200


class Delivery:
    staging: Location
    """Stands in for the destination's folder: each entry in it is moved there by `commit`."""

    def __init__(
        self,
        destination: PathLike | Location,
        replaces: bool = False,
        companions: Sequence[str] = (),
    ) -> None:
        self._given = self.destination = Location.of(destination)
        if self.destination.is_local and os.path.islink(self.destination.url) and not companions:
            self.destination = Location(os.path.realpath(self._given.url), self._given.label)
        self.folder, name = self.destination.parent, self.destination.name
        short = name if len(os.fsencode(name)) <= _LONGEST_NAME_BYTES else digest(name)
        self.home = self.folder / f".{short}.splatflow"
        self._replaces, self._names = replaces, [name, *companions]
        self.uploads = {name: ""}
        """The id of each upload, by its path from `folder`. The claim on `home` keeps a copy."""
        self.finish: Callable[[], None] = lambda: None
        """Makes the destination appear, if it is an upload. It then needs no staged copy."""
        self.unstaged_bytes = 0

    def path_of(self, target: Location) -> str:
        """Return the path from `folder` to the destination, or to a file beside or below it."""
        if target == self._given:
            return self.destination.name
        return target.url.removeprefix(self._given.parent.url).lstrip("/\\")

    def check(self, inputs: Sequence[Location], names: Sequence[str] | None = None) -> None:
        """Refuse to replace an input, a folder of somebody else's, or anything unasked."""
        if self.destination.is_http:
            raise SplatflowError(f"Cannot write {self.destination}: HTTP is for inputs only.")
        # A run that was stopped as it put its files in place knows best which of them are its own.
        if not replace.is_half_done(self.home):
            for name in overwrite.present(self.folder, names or self._names):
                target = self.destination if name == self.destination.name else self.folder / name
                overwrite.check_replaceable(target, inputs, self._replaces)

    def commit(self, runner: Runner, obsolete: Sequence[str]) -> int:
        """Move all that is staged into place, the destination last, and return its size."""
        files = self.staging.files()
        files |= overwrite.mark_folders(self.staging, files)
        names = sorted({path.partition("/")[0] for path in files})
        obsolete = obsolete if self._replaces else ()
        replacement = replace.Replacement.of(self.staging, self.destination.name, names, obsolete)
        self.check(runner.inputs, replacement.entries)
        if self.destination.is_local:
            replace.swap_in(self.home, replacement)
        else:
            replace.copy_in(self.home, replacement, list(files), runner, self.finish)
        return sum(files.values()) + self.unstaged_bytes
