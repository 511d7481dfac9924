"""Sort a cloud once for all the steps that need it sorted, by way of a Morton store.

Writing from such a store gives the same bytes as writing from its source. That holds only for the
very same splats, since the Morton grid follows from them, so only steps that move and drop none may
lie between the store and its readers.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from splatflow.core.tokens import digest
from splatflow.pipeline.document import Place
from splatflow.pipeline.steps import Steps, Table, in_order
from splatflow.storage.location import Location

_SHARED = "(sorted)"


def with_shared_sorts(
    steps: Steps, sorters: Collection[Place], stores: Collection[Place], folder: Location
) -> Steps:
    """Return steps with the same outputs.

    `stores` are the file's own outputs that open again in Morton order. Any others go in `folder`.
    """
    groups: dict[Place, list[Table]] = defaultdict(list)
    for place in sorters:
        groups[_lineage(steps, steps[place])[0].place].append(steps[place])
    shared = dict(steps)
    for root, group in groups.items():
        if len(group) < 2:
            continue
        name = root[1]
        store = next(
            (step for step in group if step.place in stores and step.inputs == (root,)), None
        ) or Table(
            ("write_cloud", name, _SHARED),
            {"destination": (folder / f"{digest(name)}.zarr").url},
            inputs=(root,),
            stands_for=root,
        )
        opened = Table(
            ("open_cloud", name, _SHARED),
            {"paths": store.options["destination"]},
            after=(store.place,),
            stands_for=root,
        )
        shared |= {store.place: store, opened.place: opened}
        for reader in (step for step in group if step is not store):
            source = opened.place
            for edit in _lineage(steps, reader)[1:]:
                place = (*edit.place, _SHARED)
                shared[place] = replace(edit, place=place, inputs=(source,), stands_for=edit.place)
                source = place
            shared[reader.place] = replace(reader, inputs=(source,))
    return in_order(shared, [place for place, step in steps.items() if step.is_output])


def _lineage(steps: Steps, reader: Table) -> list[Table]:
    """Return the last step that changed which splats lie where, and the edits since."""
    lineage = [steps[reader.inputs[0]]]
    while lineage[0].step.keeps_positions:
        lineage.insert(0, steps[lineage[0].inputs[0]])
    return lineage
