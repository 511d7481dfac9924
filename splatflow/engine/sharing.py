"""Run a user's dask graph within the budget, though its blocks share work.

A step that few blocks need is recomputed for each. One that many need is computed first, in a
stage of its own, and its result is kept: in memory if it is small, as a mean is, and otherwise in
scratch. The slices that other blocks take of it are kept apart, so a neighbourhood reads only its
halo. Every task then holds one block's steps and no more.
"""

import io
import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import DataNode

from splatflow.core.errors import SplatflowError, warn
from splatflow.core.sizes import MB, format_size
from splatflow.engine import dask_internals as internals
from splatflow.engine.calls import Apply, BlockStream, Call, Graph, Steps, Values, last_uses
from splatflow.engine.columns import Column
from splatflow.engine.dask_arrays import to_dask
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.reading import Reading
from splatflow.storage.location import Location

if TYPE_CHECKING:
    from splatflow.engine.workspace.workspace import Workspace

# A step is recomputed for this many blocks at most, and this many times with reductions counted.
_MOST_BLOCKS, _MOST_REPEATS = 2, 4
# A reduction is cut into tasks of about this many reads.
_READS_PER_TASK = 16
# All the results that wait in memory, and any one of them.
_KEPT_BYTES, _LARGEST_KEPT_BYTES = 16 * MB, MB
_BYTES_PER_NODE = 700


class GraphReading(Reading):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__(columns)
        arrays = to_dask(columns)
        self._graph: Graph = {}
        self._blocks: list[list[Hashable]] = []
        self._sizes: dict[str, int] = {}
        self._annotations = [_annotations(array) for array in arrays]
        for array in arrays:
            graph, keys = internals.graph_of(array)
            self._graph |= graph
            self._blocks.append(keys)
            self._sizes |= internals.block_sizes(array)
        if any(map(internals.is_shuffling, self._graph)):
            raise SplatflowError(
                "A step rechunks peer to peer, which cannot keep to a memory budget. Give it "
                'method="tasks", or set dask\'s array.rechunk.method to "tasks".'
            )
        self._shared, self._sent = _shared_steps(self._graph, self._blocks)
        self._producer = {
            key: number for number, keys in enumerate(self._shared.values()) for key in keys
        }
        self._kept: Values = {}
        self.held_bytes = _BYTES_PER_NODE * len(self._graph)
        self.block_bytes = max(self.block_bytes, *map(self._peak, chain(*self._blocks)))

    def plan(self, context: PlanContext, task_bytes: int) -> Plan[None]:
        # A result is copied once on its way to scratch.
        sharing = max((self._peak(key, key) + self._size(key) for key in self._shared), default=0)
        budget, needed = context.budget, max(sharing, self.block_bytes + task_bytes)
        limit = min(_LARGEST_KEPT_BYTES, _KEPT_BYTES // max(1, len(self._producer)))
        stage = Stage(
            "Sharing",
            list(enumerate(self._shared)),
            min(sharing, budget.most_bytes),
            held_bytes=self.held_bytes,
            scratch_bytes=sum(size for size in map(self._size, self._shared) if size > limit),
            resumable=False,
        )

        def run(workspace: "Workspace") -> None:
            held = 0 if context.on_cluster else self.held_bytes
            if needed + held > budget.most_bytes:
                warn(
                    f"These lazy steps need about {format_size(budget.needed_for(needed + held))} "
                    f"of memory, which passes the budget of {format_size(budget.memory)}: their "
                    f"largest block is {format_size(max(map(self._size, self._graph)))}, in a "
                    f"graph of {len(self._graph):,} tasks. Use other chunks, or raise the budget."
                )
            if self._shared:
                call_for = partial(self._call, workspace.folder("shared"), limit)
                for kept in workspace.run(stage, call_for):
                    self._kept |= kept

        return Plan([stage], run)

    def stream(self, which: int, blocks: Iterable[int]) -> BlockStream:
        recipes = [self._recipe(self._blocks[which][index]) for index in blocks]
        return self._stream(recipes, self._annotations[which])

    def _call(self, folder: Location, limit: int, task: tuple[int, Hashable]) -> Call:
        number, key = task
        asked = {name: value for some in self._annotations for name, value in some.items()}
        slices = {other: self._graph[other] for other in self._shared[key] if other != key}
        whole = key in self._shared[key]
        blocks = self._stream([self._recipe(key, key)], asked)
        return Call(_share, key, whole, slices, limit, folder / str(number), blocks=blocks)

    def _stream(self, recipes: list[Steps], annotations: dict[str, Any]) -> BlockStream:
        needs = {need for recipe in recipes for need in last_uses(recipe)}
        needs -= {key for recipe in recipes for key, _ in recipe}
        earlier = sorted(need for need in needs if isinstance(need, int))
        outside = {need: self._graph.get(need) for need in needs if not isinstance(need, int)}
        return BlockStream(recipes, outside, earlier, annotations)

    def _recipe(self, wanted: Hashable, computing: Hashable = None) -> Steps:
        """Return the steps that lead to a key, from the results that are kept."""

        def is_kept(key: Hashable) -> bool:
            return key in self._producer and key != computing

        if wanted in self._sent or wanted not in self._graph:
            return [(None, Apply(_unchanged, (wanted,)))]
        recipe: Steps = []
        for key in _in_order(self._graph, [wanted], is_kept):
            if is_kept(key) and self._kept:
                recipe.append((key, Apply(partial(_load, self._kept[key]))))
            elif is_kept(key):
                recipe.append((key, Apply(partial(_load_from, key), (self._producer[key],))))
            elif key not in self._sent:
                recipe.append((key, self._graph[key]))
        return recipe

    def _size(self, key: Hashable) -> int:
        """Return a bound on a result's bytes. That of a slice or an alias is its input's."""
        while (size := self._sizes.get(internals.name_of(key))) is None:
            if key not in self._graph or not self._graph[key].dependencies:
                return 0
            key = min(self._graph[key].dependencies, key=str)
        return size

    def _peak(self, key: Hashable, computing: Hashable = None) -> int:
        """Return about the most that a recipe holds, with one temporary for each step."""
        recipe = self._recipe(key, computing)
        last, held, peak = last_uses(recipe), dict[Hashable, int](), 0
        for step, (made, node) in enumerate(recipe):
            user = recipe[last.get(made, step)][0]
            inputs = [held[need] for need in node.dependencies if need in held]
            if internals.is_windows(made):
                size = sum(inputs) + (0 if internals.copies_nothing(user) else self._size(made))
            elif (
                made in self._producer
                and made != computing
                and internals.is_slicing(self._graph[made])
            ):
                size = 0  # Slices add up to the block that joins them, which is counted.
            else:
                size = self._size(user if internals.is_reducing(user) else made)
            peak = max(peak, sum(held.values()) + size + max(size, *inputs, 0) * bool(inputs))
            held[made] = size
            for need in node.dependencies:
                if last[need] == step:
                    held.pop(need, None)
        return peak


def _annotations(array: Any) -> dict[str, Any]:
    """A task runs all of a block's steps, so it takes the most that any of them asks for."""
    asked: dict[str, Any] = {}
    for step, annotations in internals.annotations_of(array):
        for name, value in annotations.items():
            value = value((step, *[0] * array.ndim)) if callable(value) else value
            if name == "resources":
                value = dict(Counter(asked.get(name)) | Counter(value))
            asked[name] = value
    return asked


def _in_order(graph: Graph, wanted: Sequence[Hashable], is_end: Any = None) -> Iterator[Hashable]:
    """Yield what `wanted` need, depth first, so that a result is used soon after it is made."""
    seen: set[Hashable] = set()
    pending = [(key, False) for key in reversed(wanted)]
    while pending:
        key, is_ready = pending.pop()
        if is_ready:
            yield key
        elif key not in seen and key in graph:
            seen.add(key)
            needs = () if is_end and is_end(key) else graph[key].dependencies
            pending += [(key, True), *((need, False) for need in sorted(needs, key=str))]


def _shared_steps(
    graph: Graph, blocks: Sequence[Sequence[Hashable]]
) -> tuple[dict[Hashable, list[Hashable]], set[Hashable]]:
    """Return the steps to compute first with what to keep of each, and the data to send once."""
    order = list(_in_order(graph, [key for keys in blocks for key in keys]))
    users: dict[Hashable, list[Hashable]] = defaultdict(list)
    # Who would compute a step: blocks by their number, and shared steps by their key.
    owners: dict[Hashable, frozenset[Hashable]] = defaultdict(frozenset)
    for keys in blocks:
        for index, key in enumerate(keys):
            owners[key] |= {index}
    wanted, shared, sent = set(owners), set(), set()
    for key in reversed(order):
        own = owners[key]
        if isinstance(graph[key], DataNode):
            sent |= {key} if len(own) > _MOST_BLOCKS else set()
        elif len(own) > _MOST_REPEATS or _count_blocks(own) > _MOST_BLOCKS:
            shared.add(key)
            own = frozenset([(key,)])
        for need in graph[key].dependencies:
            users[need].append(key)
            if len(owners[need]) <= _MOST_REPEATS:
                owners[need] = owners[need] | own if owners[need] else own

    # The blocks that each step is the first to combine, to cut a reduction where they are enough.
    reads: dict[Hashable, tuple[Hashable, ...]] = {}
    for key in order:
        if key not in shared and not isinstance(graph[key], DataNode):
            found = {read for need in graph[key].dependencies for read in reads.get(need, ())}
            if len(found) < _READS_PER_TASK:
                reads[key] = tuple(found) or (key,)
            elif internals.is_reducing(key) or not _count_blocks(owners[key]):
                shared.add(key)
    kept = {}
    for key in filter(shared.__contains__, order):
        slices = [u for u in users[key] if u not in shared and internals.is_slicing(graph[u])]
        kept[key] = slices + [key] * (key in wanted or len(slices) < len(users[key]))
    return kept, sent


def _count_blocks(owners: Collection[Hashable]) -> int:
    return sum(isinstance(owner, int) for owner in owners)


class _Spilled(NamedTuple):
    """A result whose arrays are in scratch. The pickle stays here, where nobody can change it."""

    pickled: bytes
    file: Location
    start: int
    sizes: list[int]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # numpy hands over its memory only for plain, contiguous arrays.
        if isinstance(value, np.ma.MaskedArray):
            return partial(np.ma.MaskedArray, fill_value=value.fill_value), (value.data, value.mask)
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            return np.ascontiguousarray(value).__reduce_ex__(5)
        return super().reducer_override(value)


def _share(
    blocks: Iterator[Any], key: Hashable, whole: bool, slices: Graph, limit: int, file: Location
) -> Values:
    value, kept, start = next(blocks), {}, 0
    buffers: list[pickle.PickleBuffer] = []
    results = {other: node({key: value}) for other, node in slices.items()}
    for name, result in (results | ({key: value} if whole else {})).items():
        if sizeof(result) <= limit:
            # A view would keep its whole block alive.
            kept[name] = result.copy() if isinstance(result, np.ndarray) else result
            continue
        earlier, pickled = len(buffers), io.BytesIO()
        _Pickler(pickled, 5, buffer_callback=buffers.append).dump(result)
        sizes = [buffer.raw().nbytes for buffer in buffers[earlier:]]
        kept[name] = _Spilled(pickled.getvalue(), file, start, sizes)
        start += sum(sizes)
    if buffers:
        file.write(*(buffer.raw() for buffer in buffers))
    return kept


def _load(kept: Any) -> Any:
    if not isinstance(kept, _Spilled):
        return kept
    buffers, start = [np.empty(size, np.uint8) for size in kept.sizes], kept.start
    for buffer in filter(len, buffers):
        kept.file.read_into(buffer, start)
        start += len(buffer)
    return pickle.loads(kept.pickled, buffers=buffers)


def _load_from(key: Hashable, kept: Values) -> Any:
    return _load(kept[key])


def _unchanged(value: Any) -> Any:
    return value
