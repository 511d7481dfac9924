"""The one executor: it runs a plan's steps in turn, and notes each finished output."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from splatflow.core import progress
from splatflow.core.errors import ResumableError, SplatflowError
from splatflow.core.written import Written
from splatflow.engine.job import Job, finished
from splatflow.engine.workspace.folders import Folders, is_foreign
from splatflow.pipeline.planning import PipelinePlan
from splatflow.pipeline.steps import Key, StepCall

Reporter = Callable[[StepCall, Any], object]
# What a later run needs of a result: to count dropped splats, and to fail as this one would.
_FACTS = "fails", "would_fail_on", "failure"


def execute(plan: PipelinePlan, report: Reporter = lambda *_: None) -> Any:
    """Run each remaining final step, and `report` its result. Return the last result.

    Once all have run, no trace of the run is left. After an error only the list of finished
    outputs stays; after a kill or a lost cluster, shared sorts do too.
    """
    with _claims(plan):
        return _Execution(plan).run(report)


@contextmanager
def _claims(plan: PipelinePlan) -> Iterator[None]:
    purpose, folders, record = f"running {plan.pipeline.name}", Folders(), Folders()
    stores = [call for call in plan.steps.values() if call.is_output and call.is_added]
    try:
        if plan.record:
            record.claim(plan.record.folder, purpose)
        if stores and plan.record and plan.stores and plan.stores != plan.record.folder:
            if is_foreign(plan.stores):
                raise SplatflowError(f"{plan.stores} is another user's. Give another --scratch.")
            folders.claim(plan.stores, purpose)
        yield
    except ResumableError:
        folders.keep()
        record.keep()
        raise
    except BaseException:
        with suppress(SplatflowError):
            for call in stores if record.claims else ():
                _discard(plan, call)
        if plan.record and not plan.record.is_empty:
            record.keep()
        raise
    finally:
        folders.remove()
        record.remove()


def _discard(plan: PipelinePlan, store: StepCall) -> None:
    assert plan.record
    plan.record.abandon(store.destination)
    store.destination.remove()


class _Execution:
    def __init__(self, plan: PipelinePlan) -> None:
        self._plan, self._steps = plan, plan.remaining()
        self._values: dict[Key, Any] = {}
        self._users = Counter(need for call in self._steps.values() for need in call.needs)

    def run(self, report: Reporter) -> Any:
        plan, result = self._plan, None
        for call in (plan.steps[key] for key in plan.finished):
            if not call.is_added:
                progress.note(f"[{call.title}] was finished by an earlier run.")
            self._check_gate(call)
        for key, call in self._steps.items():
            if plan.pipeline.is_file and (plan.estimates[key].job or call.is_final):
                progress.note(f"[{call.title}]")
            if not call.is_final:
                with self._naming(call):
                    self._values[key] = self._evaluate(call)
                continue
            with self._naming(call):
                result = self._finish(call)
            if not call.is_added:
                report(call, result)
            self._check_gate(call)
            self._release(call)
        return result

    @contextmanager
    def _naming(self, call: StepCall) -> Iterator[None]:
        """Put the step's line and name before an error."""
        try:
            yield
        except SplatflowError as error:
            if not (pipeline := self._plan.pipeline).is_file:
                raise
            kind = ResumableError if isinstance(error, ResumableError) else SplatflowError
            where = f"{pipeline.name}:{pipeline.line_of(call.key_in_file)}"
            raise kind(f"{where}: [{call.title}] {error}") from error

    def _check_gate(self, call: StepCall) -> None:
        with self._naming(call):
            if failure := self._plan.finished[call.key].get("failure"):
                raise SplatflowError(failure)

    def _call(self, call: StepCall) -> Any:
        if (estimate := self._plan.estimates[call.key]).is_real:
            return estimate.job or estimate.value
        return call.call([self._values[key] for key in call.inputs], self._plan.resources)

    def _evaluate(self, call: StepCall) -> Any:
        value = finished(self._call(call), self._plan.staging)
        if call.is_added and call.after:
            return replace(value, dropped=self._plan.finished[call.after[0]]["dropped"])
        return value

    def _finish(self, call: StepCall) -> Any:
        plan, is_ours = self._plan, False
        if record := plan.record if call.is_output else None:
            target, identity = plan.targets(call)[0], plan.identities[call.key]
            is_ours = call.is_added or record.may_replace(target, identity)
            is_ours &= len(call.output_keys) == 1  # The record knows nothing of a second.
            record.begin(target, identity, is_ours=is_ours)
        try:
            if isinstance(result := self._call(call), Job):
                result = result.run(plan.resources, plan.overwrite or is_ours)
        except BaseException:
            if record:
                with suppress(SplatflowError):
                    record.abandon_if_unchanged(target)
            raise
        facts = {name: getattr(result, name) for name in _FACTS if hasattr(result, name)}
        facts |= {"dropped": dict(result.dropped)} if isinstance(result, Written) else {}
        if record:
            record.finish(target, identity, **facts)
        plan.finished[call.key] = facts
        return result

    def _release(self, call: StepCall) -> None:
        """Let go of what only this step still needed, and so of its scratch."""
        pending = [call]
        while pending:
            for need in pending.pop().needs:
                self._users[need] -= 1
                source = self._plan.steps[need]
                if self._users[need]:
                    continue
                if not source.is_final:
                    del self._values[need]
                    pending.append(source)
                elif source.is_added:
                    _discard(self._plan, source)
