"""A reader's argument: a file's location, size and first bytes, and its warnings."""

from dataclasses import dataclass

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.tokens import token
from splatflow.storage.address import Stat
from splatflow.storage.location import Location


class EmptyError(SplatflowError):
    """A sound file holds no splats. Tilers write such files, so a merge skips them."""


class InputWarnings:
    """The warnings of one `open_cloud`, so that a thousand tiles give each once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[Location, None]] = {}

    def add(self, file: Location, what: str) -> None:
        self._files.setdefault(what, {})[file] = None

    def say(self) -> None:
        for what, (first, *others) in self._files.items():
            warn(f"{first}{f' and {len(others):,} more' if others else ''}: {what}.")


@dataclass(frozen=True)
class ProbedFile:
    location: Location
    stat: Stat
    start: bytes
    """The file's first bytes."""
    notes: InputWarnings
    archive: "ProbedFile | None" = None
    """The file from which this one was unpacked."""
    keeps: object = None
    """The scratch that it was unpacked into."""

    @property
    def token(self) -> str:
        """Changes when the file does."""
        return token((self.archive or self).location.url, self.stat.version)

    @property
    def inputs(self) -> list[Location]:
        return [*(self.archive.inputs if self.archive else ()), self.location]

    def note(self, what: str) -> None:
        """Warn once all inputs are open. `what` is a clause."""
        self.notes.add(self.location, what)

    def empty(self) -> EmptyError:
        return EmptyError(f"{self.location} is empty: it holds no splats.")
