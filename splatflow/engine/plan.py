"""What a piece of work will take. A run executes a plan, and a dry run prints the same one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, TypeVar

from splatflow.core.resources import Resources
from splatflow.engine.budget import Budget
from splatflow.storage.location import Location

Result = TypeVar("Result")
Findings = TypeVar("Findings")


@dataclass(frozen=True)
class PlanContext:
    """All that a plan may depend on, besides the work itself."""

    resources: Resources
    budget: Budget
    scratch: Location
    """A place on the storage that holds scratch."""
    on_cluster: bool = False
    on_one_machine: bool = True
    """Whether every task must see the same disk, so that all can write into one file."""


@dataclass(frozen=True)
class Stage:
    """Tasks that can run in parallel, one for each item of `tasks`."""

    name: str
    tasks: Sequence[Any]
    task_bytes: int = 0
    """The most that one of them holds."""
    _: KW_ONLY
    held_bytes: int = 0
    """What the client holds meanwhile."""
    scratch_bytes: int = 0
    requests: int = 0
    """What all the tasks ask of object storage and web servers."""
    cpu_seconds: float = 0
    """What all the tasks take, where that is long enough for a dry run to say."""
    resumable: bool = True
    """Whether a later run may take the results of the tasks that a killed one finished."""
    gil_bound: bool = False
    """Whether the tasks are mostly Python, and stand alone, and need nothing but local files."""
    purpose: str = ""
    """Names the work, if the budget is too small for it."""
    advice: str = ""
    """Another way out than a larger budget."""

    def check(self, budget: Budget) -> None:
        budget.require(self.task_bytes, self.purpose or f"the stage {self.name}", self.advice)

    def peak_bytes(self, context: PlanContext) -> int:
        """Return the most data that the process holds, or each worker of a cluster."""
        budget, held = context.budget, 0 if context.on_cluster else self.held_bytes
        at_once = min(len(self.tasks), budget.at_once(self.task_bytes, held))
        if context.on_cluster:
            at_once = min(at_once, budget.sharers)
        return min(held + at_once * self.task_bytes, budget.most_bytes * budget.sharers)


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """Stages and further plans, and `run(workspace, ...)`, which runs them in that order.

    Its own figures leave out those of its parts.
    """

    parts: Sequence["Stage | Plan[Any]"]
    run: Callable[..., Result]
    _: KW_ONLY
    output_bytes: int = 0
    scratch_bytes: int = 0
    files: int = 0
    """Those that it puts in the staging folder."""
    folders: int = 0
    """Those that it puts beside the destination."""
    requests: int = 0
    """What the client itself asks of remote storage."""
    provisional: bool = False
    """Whether its sizes are upper bounds that earlier stages may cut, and so refuse nothing."""
    subject: str = ""
    """What it works on, where only planning tells."""

    def walk(self, *, provisional: bool = True) -> Iterator["Stage | Plan[Any]"]:
        """Yield this plan and all that it holds, but for stages with no task."""
        if provisional or not self.provisional:
            yield self
            for part in self.parts:
                if isinstance(part, Plan):
                    yield from part.walk(provisional=provisional)
                elif len(part.tasks):
                    yield part

    def stages(self, *, provisional: bool = True) -> list[Stage]:
        return [part for part in self.walk(provisional=provisional) if isinstance(part, Stage)]

    def total(self, figure: str, *, provisional: bool = True) -> int:
        return sum(getattr(part, figure, 0) for part in self.walk(provisional=provisional))

    def check(self, budget: Budget) -> None:
        """Refuse a plan that passes the budget, for its largest task."""
        for stage in sorted(self.stages(provisional=False), key=lambda stage: -stage.task_bytes):
            stage.check(budget)

    def stage_names(self) -> set[str]:
        """Those with no task too: an outline may lack the tasks that a survey finds."""
        names = (at.stage_names() if isinstance(at, Plan) else {at.name} for at in self.parts)
        return set[str]().union(*names)


def surveyed(
    survey: Plan[Findings], then: Callable[[Findings | None], Plan[Result]]
) -> Plan[Result]:
    """Plan a survey, and then the rest from what it finds. `then(None)` outlines that rest."""
    outline = replace(then(None), provisional=True)
    return Plan([survey, outline], lambda workspace: workspace.execute(then(survey.run(workspace))))
