"""Sort a cloud once for all the steps that need it sorted, by way of a Morton store.

Writing from such a store gives the same bytes as writing from its source. That holds only for the
very same splats, since the Morton grid follows from them, so only steps that move and drop none may
lie between the store and its readers.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from splatflow.core.tokens import digest
from splatflow.pipeline.steps import Key, StepCall, Steps, in_order
from splatflow.splats.catalog.steps import OPEN, WRITE
from splatflow.storage.location import Location

_SHARED = "(sorted)"


def with_shared_sorts(
    steps: Steps, sorters: Collection[Key], stores: Collection[Key], folder: Location
) -> Steps:
    """Return steps with the same outputs.

    `stores` are the file's own outputs that open again in Morton order. Any others go in `folder`.
    """
    groups: dict[Key, list[StepCall]] = defaultdict(list)
    for key in sorters:
        groups[_lineage(steps, steps[key])[0].key].append(steps[key])
    shared = dict(steps)
    for root, group in groups.items():
        if len(group) < 2:
            continue
        name = root[1]
        store = next(
            (step for step in group if step.key in stores and step.inputs == (root,)), None
        ) or StepCall(
            WRITE,
            (WRITE.name, name, _SHARED),
            {"destination": (folder / f"{digest(name)}.zarr").url},
            inputs=(root,),
            stands_for=root,
        )
        opened = StepCall(
            OPEN,
            (OPEN.name, name, _SHARED),
            {"paths": store.options["destination"]},
            after=(store.key,),
            stands_for=root,
        )
        shared |= {store.key: store, opened.key: opened}
        for reader in (step for step in group if step is not store):
            source = opened.key
            for edit in _lineage(steps, reader)[1:]:
                key = (*edit.key, _SHARED)
                shared[key] = replace(edit, key=key, inputs=(source,), stands_for=edit.key)
                source = key
            shared[reader.key] = replace(reader, inputs=(source,))
    return in_order(shared, [key for key, step in steps.items() if step.is_final])


def _lineage(steps: Steps, reader: StepCall) -> list[StepCall]:
    """Return the last step that changed which splats lie where, and the edits since."""
    lineage = [steps[reader.inputs[0]]]
    while lineage[0].step.keeps_positions:
        lineage.insert(0, steps[lineage[0].inputs[0]])
    return lineage
