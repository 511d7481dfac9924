"""Run a plan's steps in turn, noting each finished output."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from splatflow.core import progress
from splatflow.core.errors import ResumableError, SplatflowError
from splatflow.core.written import Written
from splatflow.engine.job import finished
from splatflow.engine.workspace.folders import Folders, is_foreign
from splatflow.pipeline.document import Place
from splatflow.pipeline.planning import PipelinePlan
from splatflow.pipeline.steps import Table
from splatflow.splats.each import Batch


@contextmanager
def running(
    plan: PipelinePlan, *, overwrite: bool = False
) -> Iterator[Iterator[tuple[Table, Any]]]:
    """Yield an iterator that writes each remaining output, and gives it with its writer's result.

    Once all are written, no trace of the run is left. After an error only the list of finished
    outputs stays; after a kill or a lost cluster, shared sorts do too.
    """
    purpose = f"running {plan.document.file}"
    folders, record = Folders(), Folders()
    stores = [step for step in plan.steps.values() if step.is_output and step.is_added]
    try:
        record.claim(plan.record.folder, purpose)
        if stores and plan.stores != plan.record.folder:
            if is_foreign(plan.stores):
                raise SplatflowError(f"{plan.stores} is another user's. Give another --scratch.")
            folders.claim(plan.stores, purpose)
        yield _Execution(plan, overwrite).outputs()
    except ResumableError:
        folders.keep()
        record.keep()
        raise
    except BaseException:
        with suppress(SplatflowError):
            for step in stores if record.claims else ():
                _discard(plan, step)
        if not plan.record.is_empty:
            record.keep()
        raise
    finally:
        folders.remove()
        record.remove()


def _discard(plan: PipelinePlan, store: Table) -> None:
    plan.record.abandon(store.destination)
    store.destination.remove()


class _Execution:
    def __init__(self, plan: PipelinePlan, overwrite: bool) -> None:
        self._plan, self._overwrite = plan, overwrite
        self._steps = plan.remaining()
        self._values: dict[Place, Any] = {}
        self._users = Counter(need for step in self._steps.values() for need in step.needs)

    def outputs(self) -> Iterator[tuple[Table, Any]]:
        plan = self._plan
        for place, step in self._steps.items():
            if plan.outlooks[place].job or step.is_output:
                progress.note(f"[{step.title}]")
            try:
                result = self._write(step) if step.is_output else self._evaluate(step)
            except SplatflowError as error:
                where = f"{plan.document.file}:{plan.document.line_of(step.place_in_file)}"
                kind = ResumableError if isinstance(error, ResumableError) else SplatflowError
                raise kind(f"{where}: [{step.title}] {error}") from error
            if not step.is_output:
                self._values[place] = result
                continue
            if not step.is_added:
                yield step, result
            self._release(step)

    def _call(self, step: Table) -> Any:
        return step.call([self._values[place] for place in step.inputs])

    def _evaluate(self, step: Table) -> Any:
        value = finished(self._call(step), self._plan.resources)
        if step.is_added and step.after:
            return replace(value, dropped=self._plan.finished[step.after[0]]["dropped"])
        return value

    def _write(self, step: Table) -> Any:
        record, identity = self._plan.record, self._plan.identities[step.place]
        target = self._plan.targets(step)[0]
        is_ours = step.is_added or record.appeared_unrecorded(target, identity)
        record.begin(target, identity, is_ours=is_ours)
        try:
            job = self._call(step)
            if isinstance(job, Batch) and step.after:  # Its outputs were not known until now.
                job.check(self._overwrite, self._plan.files_read)
            result = job.run(self._plan.resources, self._overwrite or is_ours)
        except BaseException:
            with suppress(SplatflowError):
                record.abandon_if_unchanged(target)
            raise
        if isinstance(result, Written):
            facts: dict[str, object] = {"dropped": dict(result.dropped)}
        else:
            # A run that carries on from here may be given another --fail-on.
            facts = {"fails": result.fails, "would_fail_on": result.would_fail_on}
        record.finish(target, identity, **facts)
        self._plan.finished[step.place] = facts
        return result

    def _release(self, step: Table) -> None:
        """Let go of what only this output still needed, and so of its scratch."""
        pending = [step]
        while pending:
            for need in pending.pop().needs:
                self._users[need] -= 1
                source = self._plan.steps[need]
                if self._users[need]:
                    continue
                if not source.is_output:
                    del self._values[need]
                    pending.append(source)
                elif source.is_added:
                    _discard(self._plan, source)
