"""What the inputs of one `open_cloud` call share: a runner, a scratch folder and warnings."""

import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import format_size
from splatflow.engine.budget import Budget
from splatflow.engine.calls import Call
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.claim import digest
from splatflow.engine.workspace.folders import scratch_root
from splatflow.engine.workspace.stash import Stash
from splatflow.storage.location import Location, redact


class EmptyError(SplatflowError):
    """A sound file holds no splats. Tilers write such files, so a merge skips them."""


@dataclass
class _Note:
    files: list[Location] = field(default_factory=list)
    splats: int = 0
    exact: bool = True


class Opening:
    """Use as a context manager. Nothing is started until an input asks for it.

    A thousand tiles thus cost one connection to a cluster, one scratch claim and one warning.
    """

    scratch: Stash | None = None
    """A staged cloud must hold this, in its `source`, or its files are deleted."""
    works = True
    """False in a dry run, where `run` has no results to give."""

    def __init__(self, resources: Resources | None, inputs: Sequence[Location] = ()) -> None:
        self.resources, self._inputs = resources, inputs
        self._exits = ExitStack()
        self._version = ""
        self._folders: Counter[str] = Counter()
        self._notes: dict[str, _Note] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._exits.__exit__(*failure)
        if not failure[0]:
            self._say_notes()

    def turn_to(self, file: Location, version: str) -> None:
        """Name the work that follows, so that a killed run's is reused only for the same file."""
        self._version = digest(f"{redact(file.url)} {version}")

    @property
    def is_staged(self) -> bool:
        """Whether the input in turn has files in scratch."""
        return bool(self._folders[self._version])

    @property
    def runner(self) -> Runner:
        return self._stash()

    def run(self, stage: str, calls: Sequence[Call], task_bytes: int) -> list[Any]:
        return self.runner.run(stage, calls, task_bytes=task_bytes, version=self._version)

    def folder(self, file: Location, size: int) -> Location:
        """Return a new folder in scratch that every worker reaches, for `size` bytes of `file`."""
        root = self._stash().folder
        self._folders[self._version] += 1
        folder = root / f"{self._version}-{self._folders[self._version]}"
        if root.is_local and size > (free := _room_for(folder)):
            raise SplatflowError(
                f"Not enough disk space to unpack {file}: it needs {format_size(size)} in "
                f"{scratch_root(self.resources)}, where {format_size(free)} is free. Free some "
                "space, or put --scratch on another disk."
            )
        return folder

    def note(self, file: Location, what: str, splats: int = 0, *, exact: bool = True) -> None:
        """Warn at the end, once for all files. `what` is a clause; counts of splats add up."""
        note = self._notes.setdefault(what, _Note())
        note.files.append(file)
        note.splats += splats
        note.exact &= exact

    def _stash(self) -> Stash:
        if self.scratch is None:
            # HTTP has no folders, so a worker could not tell whether it sees one.
            inputs = [location for location in self._inputs if not location.is_http]
            stash = Stash(self.resources, identity="open_cloud", inputs=inputs)
            self.scratch = self._exits.enter_context(stash)
        return self.scratch

    def _say_notes(self) -> None:
        for what, note in self._notes.items():
            more = f" and {len(note.files) - 1:,} more" if len(note.files) > 1 else ""
            count = f"{note.splats:,} splat{'s' * (note.splats != 1)}"
            count = f" ({count})" if note.exact else f" (about {count}, judged by a sample)"
            warn(f"{note.files[0]}{more}: {what}{count if note.splats else ''}.")


class Staging(NamedTuple):
    """One stage of the work that opening an input takes."""

    tasks: int
    task_bytes: int
    scratch_bytes: int


class DryOpening(Opening):
    """Lists the work in `stages`, and does none. What would have been staged cannot be read."""

    works = False

    def __init__(self) -> None:
        super().__init__(None)
        self.stages: list[Staging] = []
        self._scratch_bytes = 0

    @property
    def runner(self) -> Runner:
        runner = Runner(None)
        runner.budget = Budget(slots=1, task_bytes=0, most_bytes=sys.maxsize, memory=sys.maxsize)
        return runner

    def run(self, stage: str, calls: Sequence[Call], task_bytes: int) -> list[Any]:
        self.stages.append(Staging(len(calls), task_bytes, self._scratch_bytes))
        self._scratch_bytes = 0
        return []

    def folder(self, file: Location, size: int) -> Location:
        self._scratch_bytes += size
        return Location("unstaged://")


def _room_for(folder: Location) -> int:
    """What a killed run left in the folder need not be found again."""
    return shutil.disk_usage(folder.parent.url).free + folder.total_bytes()
