"""Carry on from the finished tasks of a run that was killed or lost its cluster."""

import dataclasses
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from dask.tokenize import tokenize

from splatflow.core import progress
from splatflow.core.version import __version__
from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.claim import Claim
from splatflow.engine.workspace.folders import discard, sweep
from splatflow.engine.workspace.journal import Journal
from splatflow.storage.location import Location, redact

# The default budget is half of what is free, which differs a little from one run to the next.
_DEFAULT_BUDGET_SLACK = 1.5
_BOOT_TIME_DRIFT_SECONDS = 60


class ResumableRunner(Runner):
    """A runner with claimed folders. The last of them holds scratch and the finished tasks.

    A run with the `identity` of a dead one skips its finished tasks and gets its `budget`, if that
    still fits. So plans must follow from those two. With an identity of None, nothing is resumed.
    """

    scratch: Location
    """A folder for temporary files that every task can reach."""

    def __init__(
        self, resources: Resources | None, *, identity: object, inputs: Sequence[Location] = ()
    ) -> None:
        super().__init__(resources, inputs=inputs)
        self.resumed = False
        self._identity = None if identity is None else tokenize(__version__, identity)
        self._claims: list[Claim] = []
        self._new_folders: list[Location] = []
        self._attempt = ""

    @property
    def on_one_machine(self) -> bool:
        return not self.cluster or self.cluster.on_this_machine

    def _claim(self, folder: Location, purpose: str) -> None:
        above = folder.parent
        while above.is_local and not above.exists():
            self._new_folders.append(above)
            above = above.parent
        folder.check_bucket()
        sweep(folder.parent, sparing=folder)
        self._claims.append(Claim(folder, purpose, resumable=self._identity is not None))

    def _can_resume(self) -> bool:
        earlier, last = self._claims[0].inherited, self._claims[-1]
        if self._identity is None or earlier.get("setting") != self._setting():
            return False
        # After a power cut, a task's record may have reached the disk without its data.
        at_risk = self.on_one_machine and any(claim.folder.is_local for claim in self._claims)
        rebooted = abs(psutil.boot_time() - earlier["boot"]) > _BOOT_TIME_DRIFT_SECONDS
        return bool(
            earlier["attempt"] == last.inherited.get("attempt")
            and earlier["budget"]["task_bytes"] <= self._room_for(earlier["budget"])
            and not (at_risk and rebooted)
        )

    def _begin(self, resumed: bool, **state: Any) -> None:
        """Take up the earlier attempt, or clear it away."""
        earlier, self.resumed = self._claims[0].inherited, resumed
        if resumed:
            progress.note_once("Carrying on from an earlier run.")
            room = self._room_for(earlier["budget"])
            self._actual_budget = dataclasses.replace(self.budget, most_bytes=room)
            # No more room than before, or the sort would leave scratch for memory and be redone.
            most_bytes = min(room, earlier["budget"]["most_bytes"])
            self.budget = dataclasses.replace(
                self.budget, **{**earlier["budget"], "most_bytes": most_bytes}
            )
        # Each attempt has its own folder, since a dead client's tasks may still be writing.
        self._attempt = earlier["attempt"] if resumed else uuid.uuid4().hex[:8]
        budget = {
            name: getattr(self.budget, name) for name in ("slots", "task_bytes", "most_bytes")
        }
        state |= {"setting": self._setting(), "boot": psutil.boot_time(), "budget": budget}
        # Saved first, so that an attempt that is half cleared away is never resumed.
        for claim in self._claims:
            claim.save(attempt=self._attempt, **state)
        for claim in () if resumed else self._claims:
            claim.folder.abort_uploads()
            claim.clear()
        folder = self._claims[-1].folder / self._attempt
        self.scratch = folder / "scratch"
        self._journal = Journal(folder / "done", resumed) if self._identity else None

    def _check_shared(self, advice: str) -> None:
        """Refuse a cluster whose workers have folders of their own under our folders' names."""
        if self.cluster:
            signs = [claim.folder / self._attempt / "shared" for claim in self._claims]
            for sign in signs:
                sign.write(b"shared")
            names = [claim.folder.parent for claim in self._claims]
            self.cluster.check_shared(signs, advice, names)

    def _keep_folders(self) -> None:
        for claim in self._claims:
            claim.keep()

    def _remove_folders(self) -> None:
        remove_folders(self._claims, self._new_folders)

    def _setting(self) -> list[object]:
        return [self._identity, self.on_one_machine, redact(self._claims[-1].folder.url)]

    def _room_for(self, saved: dict[str, int]) -> int:
        room = self.budget.most_bytes
        if self.resources.memory is None and not self.cluster:
            return max(room, min(saved["most_bytes"], int(room * _DEFAULT_BUDGET_SLACK)))
        return room


def remove_folders(claims: Sequence[Claim], new_folders: Sequence[Location]) -> None:
    """Remove claimed folders, and those that were made to hold them if nothing else is there."""
    for claim in claims:
        discard(claim)
    for folder in sorted(new_folders, key=lambda folder: -len(folder.url)):
        with suppress(OSError):
            os.rmdir(folder.url)
