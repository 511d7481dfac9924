"""A task as a function call, with the steps that make its blocks of data.

Whatever one block needs is computed inside the task that uses it, a block at a time. That keeps
memory at what the plan counted, block data off the network, and the scheduler's tasks few.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Values = dict[Hashable, Any]


class GraphNode(Protocol):
    """One step of a task graph. dask's own tasks are such steps."""

    @property
    def dependencies(self) -> Collection[Hashable]: ...

    def __call__(self, values: Values, /) -> Any: ...


class Apply(NamedTuple):
    function: Callable[..., Any]
    dependencies: tuple[Hashable, ...] = ()

    def __call__(self, values: Values) -> Any:
        return self.function(*(values[key] for key in self.dependencies))


Graph = dict[Hashable, GraphNode]
Steps = list[tuple[Hashable, GraphNode]]
"""The steps that make one block, each after those that it depends on."""


@dataclass(frozen=True)
class BlockStream:
    recipes: Sequence[Steps]
    outside: Mapping[Hashable, Any] = field(default_factory=dict)
    """What the scheduler supplies: data to send once, or None for what the cluster holds."""
    earlier: Sequence[int] = ()
    """Other tasks of the stage, whose results the recipes find under these numbers."""
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """What the user's steps ask of the scheduler, through `dask.annotate`."""


class Call:
    """`function(*args)`, to be run as one task. It must be safe to repeat.

    With `blocks`, the function's first argument is an iterator that makes each block on demand.
    """

    def __init__(
        self, function: Callable[..., Any], *args: Any, blocks: BlockStream | None = None
    ) -> None:
        self.function, self.args, self.blocks = function, args, blocks


@dataclass(frozen=True, repr=False, eq=False)  # A worker logs the repr of a task that fails.
class _Task:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    recipes: Sequence[Steps] | None
    dependencies: Mapping[Hashable, Hashable]
    """Keys in the stage's graph, and what the recipes call each."""
    record: Callable[[Any], None] | None

    def __call__(self, values: Values) -> Any:
        given = {own: values[key] for key, own in self.dependencies.items()}
        blocks = () if self.recipes is None else (_made(self.recipes, given),)
        result = self.function(*blocks, *self.args)
        if self.record:
            self.record(result)
        return result


def add_task(
    graph: Graph, key: tuple[str, int], call: Call, record: Callable[[Any], None] | None
) -> None:
    """Put a call in a stage's graph. `record` gets its result, inside the task."""
    blocks = call.blocks or BlockStream(())
    needs: Values = {(key[0], number): number for number in blocks.earlier}
    needs |= {outside: outside for outside in blocks.outside}
    graph.update({key: data for key, data in blocks.outside.items() if data is not None})
    recipes = blocks.recipes if call.blocks else None
    graph[key] = _Task(call.function, call.args, recipes, needs, record)


def last_uses(recipe: Steps) -> dict[Hashable, int]:
    return {key: step for step, (_, node) in enumerate(recipe) for key in node.dependencies}


def _made(recipes: Sequence[Steps], given: Values) -> Iterator[Any]:
    for recipe in recipes:
        yield _make(recipe, dict(given))


def _make(recipe: Steps, values: Values) -> Any:
    last = last_uses(recipe)
    for step, (key, node) in enumerate(recipe):
        values[key] = node(values)
        for used in node.dependencies:
            if last[used] == step:
                values.pop(used, None)
    return values[recipe[-1][0]]
