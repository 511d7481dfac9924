"""What a writer or a staging step returns: work that is checked, and ready to plan or to run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Generic

from splatflow.core.arguments import switch
from splatflow.core.errors import collected_warnings
from splatflow.core.resources import Resources
from splatflow.core.written import Written
from splatflow.engine.plan import Plan, PlanContext, Result
from splatflow.engine.workspace.commit_costs import with_commit_costs
from splatflow.engine.workspace.inputs import Inputs
from splatflow.engine.workspace.staged_output import StagedOutput
from splatflow.engine.workspace.workspace import Workspace, scratch_for
from splatflow.storage.location import Location


@dataclass(frozen=True)
class Job(Generic[Result]):
    """Making one computes nothing. Its plan stages files, so another job's plan can hold it."""

    plan: Callable[[PlanContext], Plan[Result]]
    _: KW_ONLY
    identity: object = None
    """All that decides the result. With None nothing resumes, and scratch ends with the run."""
    inputs: Sequence[Location] = ()
    """Files that every worker must see, and that the output must not replace."""
    destination: Location | None = None
    companions: Sequence[str] = ()
    """Names that are written beside the destination, to refuse them early."""
    others: Sequence[Location] = ()
    """Further outputs, in any folder. Each is put in place by itself, before the destination."""
    named: str | None = None
    """The name that the user gave, if not the destination's, or "" if that was its folder's."""
    expected: Callable[[Location], Any] = lambda scratch: None
    """Gives a stand-in for the result, or for the output as it opens again, to plan later steps."""
    sorts: bool = False
    """Whether it puts whole splats in Morton order, which a pipeline may do once for several."""
    packed: Callable[[], Any] | None = None
    """Gives its result with nothing unpacked, which only a job that `unpacks` should get."""
    unpacks: bool = False
    """Whether it could decode its input's files itself, each once."""

    def planned(self, context: PlanContext) -> Plan[Result]:
        """Return the plan that `run` would execute, with the workspace's own part."""
        scratch = scratch_for(context.resources, self.destination, context.on_cluster)
        context = replace(context, scratch=scratch)
        last = self.destination.name if self.destination else ""
        names = [name for name in dict.fromkeys([self.named, last, *self.companions]) if name]
        journaled = self.identity is not None
        return with_commit_costs(self.plan(context), context, self.destination, names, journaled)

    def staged_output(self, overwrite: bool) -> StagedOutput:
        assert self.destination
        return StagedOutput(self.destination, overwrite, self.companions, self.named)

    def targets(self, overwrite: bool) -> list[Location]:
        """Return all that it would write or remove."""
        return self.staged_output(overwrite).targets()

    def check(self, overwrite: bool, others: Sequence[Location] = ()) -> None:
        """Refuse an output that is in the way, or that touches an input or one of `others`."""
        self.staged_output(overwrite).check_early(Inputs([*others, *self.inputs]))
        for other in self.others:
            StagedOutput(other, overwrite).check_early(Inputs([*others, *self.inputs]))

    def run(self, resources: Resources | None = None, overwrite: bool = False) -> Result:
        overwrite = switch("overwrite", overwrite)
        output = self.staged_output(overwrite) if self.destination else None
        opened = partial(Workspace, resources, inputs=self.inputs)
        with opened(identity=self.identity, output=output) as workspace, ExitStack() as stack:
            for other in self.others:
                own = StagedOutput(other, overwrite)
                workspace.others[other] = stack.enter_context(opened(output=own))
            result = workspace.execute(self.plan(workspace.context))
            for source in self.inputs:  # Workers on other hosts have compared only its size.
                source.check_unchanged()
            for each in workspace.others.values():
                each.commit()
            if output:
                size = workspace.commit()
                if isinstance(result, Written):
                    path, removed = str(output.destination), tuple(output.removed)
                    return replace(result, path=path, bytes=size, removed=removed)
            return result


def finished(value: "Result | Job[Result]", resources: Resources | None = None) -> Result:
    """Return what a step gave, once any work that it has is done."""
    return value.run(resources) if isinstance(value, Job) else value


def gathered(
    values: Sequence[Any], then: Callable[[list[Any]], "Result | Job[Result]"], **more: Any
) -> "Result | Job[Result]":
    """Return `then(values)`, or one job that first finishes those of them that are jobs."""
    if not (jobs := [value for value in values if isinstance(value, Job)]):
        return then(list(values))

    def after(result_of: Callable[[Job[Any]], Any]) -> "Result | Job[Result]":
        return then([result_of(value) if isinstance(value, Job) else value for value in values])

    def foreseen(scratch: Location) -> "Result | Job[Result]":
        return after(lambda job: job.expected(scratch))

    def plan(context: PlanContext) -> Plan[Result]:
        plans = {id(job): job.plan(context) for job in jobs}

        def run(workspace: Workspace) -> Result:
            last = after(lambda job: plans[id(job)].run(workspace))
            return workspace.execute(last.plan(context)) if isinstance(last, Job) else last

        with collected_warnings():
            last = foreseen(context.scratch)
        return Plan(
            [*plans.values(), *([last.plan(context)] if isinstance(last, Job) else [])], run
        )

    def expected(scratch: Location) -> Any:
        return last.expected(scratch) if isinstance(last := foreseen(scratch), Job) else last

    if not values[1:] and (packed := jobs[0].packed):
        more["packed"] = lambda: then([packed()])
    return Job(plan, expected=expected, **{"identity": [job.identity for job in jobs], **more})
