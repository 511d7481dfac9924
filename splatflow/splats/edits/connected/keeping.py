"""`keep_connected`: drop the clumps that hang in the air, out of core.

One pass samples the cloud, for its subject and its scale. Another thins it to a bounded table of
cells, which one task then joins into parts. The mask looks each splat's cell up, block by block.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from splatflow.core.arguments import switch, whole_number
from splatflow.core.resources import Resources
from splatflow.core.tokens import token
from splatflow.engine.calls import Call
from splatflow.engine.columns import filled
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.cloud import ENVIRONMENT, Cloud
from splatflow.splats.datasets import on_datasets
from splatflow.splats.edits.connected.clumps import BYTES_PER_CELL, ClumpRule, detached
from splatflow.splats.edits.connected.thinning import (
    CELL_BYTES,
    COLUMNS,
    TABLE_BYTES_PER_CELL,
    CellTable,
    Lattice,
    Thinned,
)
from splatflow.splats.edits.gate import gated
from splatflow.splats.edits.overlap.voxels import among
from splatflow.splats.scan import Scan
from splatflow.splats.scene.sample import Sample, sampling
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

NAME = "clumps"

_MOST_CELLS = 1 << 19
_CELL_SPLATS = 2.0
"""The side of the finest cell, in the usual splat or in the usual distance between two."""
_PROBES, _SPACING_RANK = 128, 4
_HASH_BITS = 18
_PURPOSE = "finding what hangs together"

_Saved = tuple[str, int, int]
"""The file of a thinned cloud, with its finest level and its cells."""


@on_datasets
def keep_connected(
    cloud: Cloud,
    *,
    largest_clump: int | None = None,
    drop_background: bool = False,
    min_kept: float | None = None,
    resources: Resources | None = None,
) -> Cloud | Job[Cloud]:
    """Keep what hangs together with the subject, and drop the clumps that are detached from it.

    Gaps are judged by the size of the splats around them, so no length need be given. A large
    separate part, such as a second building, stays. The cloud is read twice by this call.

    Args:
        largest_clump: A detached part with more splats stays. By default that follows from the
            size of the cloud, and a wide part stays too.
        drop_background: Also drop the environment, and all that lies far around the subject.
        min_kept: Fail unless it keeps this share of the splats that it is given.
        resources: The memory, workers and scratch to use. They never change the result.

    >>> clean = splatflow.keep_connected(splatflow.open_cloud("scan.ply"))
    >>> float(clean.keep.mean()) > 0.9
    True
    """
    drop_background = switch("drop_background", drop_background)
    if largest_clump is not None:
        largest_clump = whole_number("largest_clump", largest_clump, 1)
    environment = [ENVIRONMENT] * cloud.has(ENVIRONMENT)
    scan = Scan(cloud, [*COLUMNS, *environment])
    most = min(max(scan.rows, 8), _MOST_CELLS)

    def plan(context: PlanContext) -> Plan[Cloud]:
        surveying, tasks = sampling(cloud, context), context.budget.slots
        thinning = scan.plan("Thinning", tasks, context, TABLE_BYTES_PER_CELL * most, _PURPOSE)
        size = CELL_BYTES * min(most, scan.rows // tasks + 1)
        requests = requests_to_write(context.scratch, size) + 2 * requests_to_read(context.scratch)
        joining = Stage(
            "Connecting",
            range(1),
            BYTES_PER_CELL * most,
            scratch_bytes=tasks * size,
            requests=tasks * requests,
            purpose=_PURPOSE,
        )

        def run(workspace: Workspace) -> Cloud:
            sample, folder = surveying.run(workspace), workspace.folder("cells")
            lattice, radius = _measured(sample.subject)
            rule = ClumpRule(sample.fence, radius, largest_clump, drop_background)
            saved = thinning.run(workspace, _thin, lattice, most, folder)
            call = Call(_connect, folder, saved, lattice, most, rule)
            [(finest, gone)] = workspace.run(joining, lambda _: call)
            folder.remove()
            stays = partial(_stays, replace(lattice, finest=finest), gone, rule)
            mask = cloud.mapped(stays, ["position", "log_scale", *environment], bool)
            return cloud.narrowed(mask, NAME)

        return Plan([surveying, thinning, joining], run)

    stand_in = cloud.narrowed(filled(cloud.rows, True, bool), NAME)
    identity = token(NAME, scan.name, largest_clump, drop_background)
    job = Job(plan, identity=identity, inputs=cloud.inputs, expected=lambda _: stand_in)
    return gated(job, min_kept)


def _measured(subject: Sample) -> tuple[Lattice, float]:
    """Return a lattice that suits the subject, and its radius."""
    position, middle = subject.position, np.median(subject.position, axis=0)
    radius = float(np.median(np.linalg.norm(position - middle, axis=1)))
    rank = min(_SPACING_RANK, len(position) - 1)
    along = np.ascontiguousarray(position.T)
    squares = [
        np.partition(((along - probe[:, None]) ** 2).sum(axis=0), rank)[rank]
        for probe in position[:_PROBES]
    ]
    # On a surface, distances shrink with the square root of the count.
    spacing = np.sqrt(np.median(squares) * len(position) / max(subject.kept, 1))
    unit = _CELL_SPLATS * float(max(np.median(subject.longest), spacing)) or 1.0
    return Lattice(tuple(middle.tolist()), unit), radius


def _thin(
    blocks: Iterable[Block], firsts: Sequence[int], lattice: Lattice, most: int, folder: Location
) -> _Saved:
    table = CellTable(lattice, most)
    for block in blocks:
        wanted = block.get("keep", np.ones(len(block["position"]), bool))
        table.add(block, wanted & ~block[ENVIRONMENT] if ENVIRONMENT in block else wanted)
        del block  # Or it is held while the next is read.
    cells, file = table.thinned, folder / str(firsts[0])
    if len(cells.keys):
        file.write(*cells)
    return file.name, table.lattice.finest, len(cells.keys)


def _connect(
    folder: Location, saved: list[_Saved], lattice: Lattice, most: int, rule: ClumpRule
) -> tuple[int, Array]:
    """Return the finest level of the whole table, and the keys of the cells that go."""
    table = CellTable(replace(lattice, finest=max(finest for _, finest, _ in saved)), most)
    for name, _, count in saved:
        if count:
            table.merge(_read(folder / name, count))
    cells, lattice = table.thinned, table.lattice
    del table
    return lattice.finest, detached(cells, lattice, rule)


def _read(file: Location, count: int) -> Thinned:
    cells = Thinned.empty(count)
    for number, column in enumerate(cells):
        file.read_into(column, 8 * number * count)
    return cells


def _stays(lattice: Lattice, gone: Array, rule: ClumpRule, block: Block) -> Array:
    keys, _ = lattice.locate(block)
    # Few go, so a table of hashes spares most splats the search.
    is_suspect = np.zeros(1 << _HASH_BITS, bool)
    is_suspect[_hashes(gone)] = True
    stays = ~is_suspect[_hashes(keys)]
    stays[~stays] = ~among(keys[~stays], gone)
    if rule.drop_background:
        stays &= rule.within(block["position"])
    if ENVIRONMENT in block:
        stays[block[ENVIRONMENT]] = not rule.drop_background
    return stays


def _hashes(keys: Array) -> Array:
    return np.asarray(keys * 0x1E3779B97F4A7C15 >> 64 - _HASH_BITS)
