"""Audit an asset and write its two files. This path imports neither xarray nor dask.array."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from splatflow.core.errors import printable
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.lod.judge.verdict import judge, viewer_of
from splatflow.lod.measure.survey import (
    LEAST_ROOM,
    AssetSurvey,
    find_root,
    merged_levels,
    mesh_batches,
    survey,
)
from splatflow.lod.measure.tables import Tables, declared_columns, level_columns, measured_columns
from splatflow.lod.report.html import report_html
from splatflow.lod.report.result import Audit
from splatflow.lod.report.stats_json import stats_json
from splatflow.lod.rules import REPORT_NAME, STATS_NAME, LodRules, rules_or_default
from splatflow.lod.sources.files import Access
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

# Its description and three images, and the sizes of five.
_READS_PER_SOG = 9
_READS_WORTH_FORKS = 256
_COMMON_NAMES = ("tileset", "lod-meta", "root", "scene", "model", "index")


def audit_job(
    source: PathLike | Location,
    destination: PathLike | Location,
    *,
    rules: LodRules | None = None,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
) -> Job[Audit]:
    """Write both files into the folder `destination`, and leave what else it holds alone."""
    access = Access.to(find_root(source), allow_hosts, allow_local_files)
    folder = Location.of(destination)
    plan = partial(_plan, access, _title(access.root), folder, rules_or_default(rules))
    stats = folder / STATS_NAME
    return Job(plan, inputs=[access.root], destination=stats, companions=[REPORT_NAME], named="")


def audit_plan(
    root: Location, rules: LodRules, tasks: int | None, reads: int, context: PlanContext
) -> Plan[Audit]:
    """Plan the audit of what a builder will have staged, with both files beside its `root`.

    Without a number of `tasks`, it is a tileset, which takes one of the `reads` per tile.
    """

    def run(workspace: Workspace) -> Audit:
        access = Access.to(workspace.staged(root))
        return _plan(access, _title(root), root.parent, rules, context).run(workspace)

    stage = _measuring(
        range(tasks) if tasks else mesh_batches(reads), 0, reads * requests_to_read(root)
    )
    return Plan([stage], run, files=2, requests=3 * requests_to_write(root))


def _measuring(tasks: Sequence[Any], held: int, requests: int) -> Stage:
    """A task takes more room, and its turn, only for a tile that needs it."""
    return Stage(
        "Measuring",
        tasks,
        LEAST_ROOM,
        held_bytes=held,
        requests=requests,
        resumable=False,
        purpose="an audit",
    )


def _title(root: Location) -> str:
    """Add the folder's name to one that most assets share."""
    is_common = root.name.lower().partition(".")[0] in _COMMON_NAMES
    return printable(f"{root.parent.name or root.parent}/{root.name}" if is_common else root.name)


def judging(found: AssetSurvey, access: Access, rules: LodRules, title: str = "") -> Plan[Audit]:
    """Plan to measure and judge an asset, and to write nothing."""
    hierarchy, kind = found.hierarchy, found.hierarchy.kind
    reads = int(hierarchy.tiles["content_count"].sum())
    reads = len(found.batches) * _READS_PER_SOG if kind == "streamed SOG" else reads
    stage = _measuring(found.batches, hierarchy.held_bytes, reads * requests_to_read(access.root))
    if access.root.is_local and not access.hosts and reads >= _READS_WORTH_FORKS:
        stage = replace(stage, gil_bound=kind != "streamed SOG")

    def run(workspace: Workspace) -> Audit:
        parcels, tallies = zip(*workspace.run(stage, Call), strict=True)
        measured = measured_columns(kind, np.concatenate([each.rows for each in parcels]))
        del parcels
        tiles = declared_columns(hierarchy) | measured
        levels = level_columns(kind, merged_levels(hierarchy.levels, tallies))
        viewer = viewer_of(Tables(kind, hierarchy.name, levels, tiles), rules)
        return Audit(title, viewer, judge(viewer))

    return Plan([stage], run)


def _plan(
    access: Access, title: str, folder: Location, rules: LodRules, context: PlanContext
) -> Plan[Audit]:
    found = survey(access, context)
    measuring = judging(found, access, rules, title)

    def run(workspace: Workspace) -> Audit:
        audit = measuring.run(workspace)
        workspace.staged(folder / REPORT_NAME).write(report_html(audit))
        workspace.staged(folder / STATS_NAME).write(stats_json(audit))
        return audit

    requests = requests_to_read(access.root) + 2 * requests_to_write(folder)
    subject = f"{len(found.hierarchy.tiles):,} tiles"
    return Plan([measuring], run, files=2, requests=requests, subject=subject)
