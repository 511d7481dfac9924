"""The one owner of a run's scratch, journal, claims and commit."""

import dataclasses
import getpass
import itertools
import math
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil

from splatflow.core import progress
from splatflow.core.errors import ResumableError, SplatflowError, warn
from splatflow.core.resources import Resources
from splatflow.core.sizes import format_size
from splatflow.core.tokens import digest, token
from splatflow.core.version import __version__
from splatflow.engine.calls import Call
from splatflow.engine.compiling.ahead import compiling_ahead
from splatflow.engine.plan import Plan, PlanContext, Result, Stage
from splatflow.engine.runner import Runner
from splatflow.engine.workspace import replace
from splatflow.engine.workspace.claim import BusyError, spare
from splatflow.engine.workspace.folders import (
    OUR_FOLDER,
    Folders,
    abandon_uploads,
    is_foreign,
    remove_if_dead,
)
from splatflow.engine.workspace.journal import Journal
from splatflow.engine.workspace.staged_output import StagedOutput
from splatflow.storage.address import redact, temporary_folder
from splatflow.storage.location import Location

# The default budget is half of what is free, which differs a little from one run to the next.
_DEFAULT_BUDGET_SLACK = 1.5
_BOOT_TIME_DRIFT_SECONDS = 60


def scratch_for(resources: Resources, beside: Location | None, on_cluster: bool) -> Location:
    """Return the folder that holds a run's scratch, given the place of its output, if any."""
    if resources.scratch:
        if (root := Location.of(resources.scratch)).is_http:
            raise SplatflowError(f"Scratch cannot be {root}: HTTP is for inputs only.")
        return root
    if beside and (beside.is_local or on_cluster):
        return beside.parent
    return Location.of(temporary_folder())


_SCRATCH_IS_GONE = (
    "It was scratch, which lasts only while the cloud that a step returned lives in its own "
    "process. Make the cloud again, and write it to a .zarr store to keep it or hand it on."
)


class Workspace(Runner):
    """A runner with claimed folders: one beside the output, and one for scratch if that is apart.

    An error or Ctrl-C removes them. A killed process or a lost cluster leaves them, and the next
    run with the same `identity` skips the finished tasks and gets the earlier `budget`, if that
    still fits. So plans must follow from those two.

    With an identity and no output, the result is in scratch, which lasts as long as `folders`
    does. With neither, scratch is claimed only if it is used.
    """

    def __init__(
        self,
        resources: Resources | None,
        *,
        identity: object = None,
        inputs: Sequence[Location] = (),
        output: StagedOutput | None = None,
    ) -> None:
        super().__init__(resources, inputs=inputs)
        self.output, self.folders, self.resumed = output, Folders(), False
        self._identity = None if identity is None else token(__version__, identity)
        self.outlasts_interrupt = False
        """Whether the work so far is worth keeping after Ctrl-C."""
        self._attempt, self._names = "", Counter[str]()
        self._earlier_is_useful = self._committed = False
        self._planned: set[str] = set()
        self.others: dict[Location, Workspace] = {}
        """Those that hold a job's further outputs."""

    @property
    def context(self) -> PlanContext:
        beside, on_cluster = self.output.destination if self.output else None, bool(self.cluster)
        scratch = scratch_for(self.resources, beside, on_cluster)
        return PlanContext(self.resources, self.budget, scratch, on_cluster, self.on_one_machine)

    @property
    def scratch(self) -> Location:
        """A folder for temporary files that every task can reach."""
        if not self.folders.claims:
            self._claim_for_inputs()
        return self.folders.claims[-1].folder / self._attempt / "scratch"

    def folder(self, name: str) -> Location:
        """Return a folder in scratch that no other part of the plan has, the same in a rerun."""
        self._names[name] += 1
        folder = self.scratch / f"{name}-{self._names[name]}"
        return dataclasses.replace(folder, if_missing=_SCRATCH_IS_GONE)

    def staged(self, target: Location) -> Location:
        """Return where to write what `commit` will put at `target`."""
        if other := self.others.get(target):
            return other.staged(target)
        assert self.output
        return self.output.staging / self.output.path_of(target)

    def execute(self, plan: Plan[Result]) -> Result:
        """Run a plan, unless the budget or a local disk cannot hold it."""
        plan.check(self.budget)
        needs: Counter[int] = Counter()
        for place, figure in ((0, "output_bytes"), (-1, "scratch_bytes")):
            size = plan.total(figure, provisional=False)
            if size and not self.resumed and self.scratch:
                self._need_space(self.folders.claims[place].folder, size, needs)
        self._planned |= plan.stage_names()
        with compiling_ahead(plan, self.context):
            return plan.run(self)

    def run(
        self, stage: Stage, call_for: Callable[[Any], Call] | None = None, *, version: str = ""
    ) -> list[Any]:
        assert stage.name in self._planned, f"The stage {stage.name} is in no plan."
        return super().run(stage, call_for, version=version)

    def remembered(self, name: str, work: Callable[[], Result]) -> Result:
        """Do work on the client, unless an earlier run has. Its result is as a task's may be."""
        if not self._journal:
            return work()
        entry = self._journal.stage(name, 1)
        if not (results := entry.finished()):
            entry.recorder(0)(results.setdefault(0, work()))
        found: Result = results[0]
        return found

    def commit(self) -> int:
        """Put the output in place and return its size."""
        assert self.output
        for claim in self.folders.claims:
            claim.check()
        self._planned |= replace.COMMIT_STAGES
        size, self._committed = self.output.commit(self), True
        return size

    def _open(self) -> None:
        if (output := self.output) and (output.home.is_http or not output.home.exists()):
            output.check(self.inputs)
        super()._open()
        self._exits.push(self._release)
        if output:
            self._claim_for_output(output)
        elif self._identity:
            self._claim_for_inputs()

    def _claim_for_output(self, output: StagedOutput) -> None:
        purpose, resumable = f"writing {output.destination}", self._identity is not None
        earlier = self.folders.claim(output.home, purpose, resumable).inherited
        # A rerun that is refused, for want of --overwrite say, must not cost the finished work.
        self._earlier_is_useful = "attempt" in earlier
        apart = f"splatflow-{digest(redact(output.destination.url))}"
        if self.resources.scratch or self.context.scratch != output.folder:
            self.folders.claim(self.context.scratch / apart, purpose, resumable)
        resumed = self._can_resume()
        if not (resumed and replace.is_half_done(output.home)) and not replace.undo(output.home):
            resumed = self._earlier_is_useful = False
        output.check(self.inputs)
        if resumed:
            output.uploads = dict(earlier["uploads"])
        else:
            abandon_uploads(output.home, earlier)
            with suppress(SplatflowError, KeyError):
                if (old_scratch := Location(earlier["setting"][-1])).name == apart:
                    remove_if_dead(old_scratch, -math.inf)
        self._earlier_is_useful = False
        self._begin(resumed, "an output and a --scratch", uploads=dict(output.uploads))
        staging = output.home / self._attempt / "output"
        output.staging = Location(staging.url, output.folder.label)

    def _claim_for_inputs(self) -> None:
        root = self.context.scratch
        self.folders.remove_when_dropped(root)
        # Named for the inputs alone, so that a run with other options clears the old work away.
        sources = [redact(at.url) for at in self.inputs if not OUR_FOLDER.search(at.url)]
        for rank in itertools.count():
            name = repr((_user(), sources, rank)) if self._identity else uuid.uuid4().hex
            if not is_foreign(folder := root / f"splatflow-{digest(name)}"):
                with suppress(BusyError):
                    self.folders.claim(folder, "using the same inputs", self._identity is not None)
                    break
        self._begin(self._can_resume(), "a --scratch")
        # So that a later run's workers can see the folder, on object storage too.
        (self.scratch / "result").write(b"result")

    def _can_resume(self) -> bool:
        claims = self.folders.claims
        earlier = claims[0].inherited
        if self._identity is None or earlier.get("setting") != self._described():
            return False
        # After a power cut, a task's record may have reached the disk without its data.
        at_risk = self.on_one_machine and any(claim.folder.is_local for claim in claims)
        rebooted = abs(psutil.boot_time() - earlier["boot"]) > _BOOT_TIME_DRIFT_SECONDS
        return bool(
            earlier["attempt"] == claims[-1].inherited.get("attempt")
            and earlier["budget"]["task_bytes"] <= self._room_for(earlier["budget"])
            and not (at_risk and rebooted)
        )

    def _begin(self, resumed: bool, places: str, **state: Any) -> None:
        """Take up the earlier attempt, or clear it away. `places` names the folders to a user."""
        claims, self.resumed = self.folders.claims, resumed
        earlier = claims[0].inherited
        if resumed:
            progress.note_once("Carrying on from an earlier run.")
            room = self._room_for(earlier["budget"])
            self._actual_budget = dataclasses.replace(self.budget, most_bytes=room)
            # No more room than before, or the sort would leave scratch for memory and be redone.
            saved = {**earlier["budget"], "most_bytes": min(room, earlier["budget"]["most_bytes"])}
            self.budget = dataclasses.replace(self.budget, **saved)
        # Each attempt has its own folder, since a dead client's tasks may still be writing.
        self._attempt = earlier["attempt"] if resumed else uuid.uuid4().hex[:8]
        budget = {key: getattr(self.budget, key) for key in ("slots", "task_bytes", "most_bytes")}
        state |= {"setting": self._described(), "boot": psutil.boot_time(), "budget": budget}
        # Saved first, so that an attempt that is half cleared away is never resumed.
        for claim in claims:
            claim.save(attempt=self._attempt, **state)
        for claim in () if resumed else claims:
            claim.folder.abort_uploads()
            claim.clear()
        self._journal = Journal(self.scratch.parent / "done", resumed) if self._identity else None
        if self.cluster:
            # Workers may have folders of their own under our folders' names.
            signs = [claim.folder / self._attempt / "shared" for claim in claims]
            for sign in signs:
                sign.write(b"shared")
            advice = f"Give {places} that every worker reaches by the same name."
            self.cluster.check_shared(signs, advice, [claim.folder.parent for claim in claims])

    def _release(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        output, lost = self.output, isinstance(error, ResumableError)
        if isinstance(error, KeyboardInterrupt) and self.outlasts_interrupt and self._identity:
            progress.note_once("The work so far is kept. Run the same command again to carry on.")
            lost = True
        spare(self.inputs, lost)
        if self._identity and not output and error is None:
            return
        try:
            if not self._earlier_is_useful:
                if output and self.folders.claims and not self._committed:
                    self.folders.claims[0].check()
                    abandon_uploads(output.home, {"uploads": output.uploads})
                    replace.undo(output.home)
                if not lost:
                    self.folders.remove()
        except BusyError:
            self.folders.remove()
        except SplatflowError:
            warn(
                f"Could not clear up after the failure, so {self.folders.claims[0].folder} is "
                "kept, with any earlier output that was set aside. Run the same command again to "
                "finish."
            )
        finally:
            self.folders.keep()

    def _need_space(self, folder: Location, size: int, needs: Counter[int]) -> None:
        if folder.is_local:
            needs[device := os.stat(folder.url).st_dev] += size
            if needs[device] > (free := shutil.disk_usage(folder.url).free):
                work = f"for {self.output.destination}" if self.output else "for scratch"
                raise SplatflowError(
                    f"Not enough disk space {work}: it needs {format_size(needs[device])} in "
                    f"{folder.parent.url}, where {format_size(free)} is free. Free some space, or "
                    "put the output or --scratch on another disk."
                )

    def _described(self) -> list[object]:
        return [self._identity, self.on_one_machine, redact(self.folders.claims[-1].folder.url)]

    def _room_for(self, saved: dict[str, int]) -> int:
        room = self.budget.most_bytes
        if self.resources.memory is None and not self.cluster:
            return max(room, min(saved["most_bytes"], int(room * _DEFAULT_BUDGET_SLACK)))
        return room


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return ""
