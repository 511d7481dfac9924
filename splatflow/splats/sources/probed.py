"""What a reader is given: a file that has been looked at, and a place for its warnings."""

from dataclasses import dataclass, field

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.tokens import token
from splatflow.storage.address import Stat
from splatflow.storage.location import Location


class EmptyError(SplatflowError):
    """A sound file holds no splats. Tilers write such files, so a merge skips them."""


@dataclass
class _Note:
    files: list[Location] = field(default_factory=list)
    splats: int = 0
    exact: bool = True


class Notes:
    """The warnings of one `open_cloud`, so that a thousand tiles give each once."""

    def __init__(self) -> None:
        self._notes: dict[str, _Note] = {}

    def add(self, file: Location, what: str, splats: int = 0, exact: bool = True) -> None:
        note = self._notes.setdefault(what, _Note())
        note.files.append(file)
        note.splats += splats
        note.exact &= exact

    def say(self) -> None:
        for what, note in self._notes.items():
            more = f" and {len(note.files) - 1:,} more" if len(note.files) > 1 else ""
            count = f"{note.splats:,} splat{'s' * (note.splats != 1)}"
            count = f" ({count})" if note.exact else f" (about {count}, judged by a sample)"
            warn(f"{note.files[0]}{more}: {what}{count if note.splats else ''}.")


@dataclass(frozen=True)
class ProbedFile:
    location: Location
    stat: Stat
    start: bytes
    """The file's first bytes."""
    notes: Notes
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

    def note(self, what: str, splats: int = 0, *, exact: bool = True) -> None:
        """Warn once all inputs are open. `what` is a clause; counts of splats add up."""
        self.notes.add(self.location, what, splats, exact)

    def empty(self) -> EmptyError:
        return EmptyError(f"{self.location} is empty: it holds no splats.")
