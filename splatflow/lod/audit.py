"""Audit an asset and write its two files. This path imports neither xarray nor dask.array."""

from collections.abc import Iterable

import numpy as np

from splatflow.engine.resources import Resources
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.workspace import Job
from splatflow.lod.findings import findings_of
from splatflow.lod.measure.survey import access_to, find_root, survey
from splatflow.lod.measure.tables import Tables, declared_columns, level_columns, measured_columns
from splatflow.lod.names import AUDIT_FILES, REPORT_NAME, STATS_NAME
from splatflow.lod.report.html import report_html
from splatflow.lod.report.result import Audit as Audit
from splatflow.lod.report.stats_json import stats_json
from splatflow.lod.rules import LodRules, rules_or_default
from splatflow.lod.sources.files import Access
from splatflow.lod.view import view_of
from splatflow.storage.location import Location, PathLike


def write_audit(
    source: PathLike | Location,
    destination: PathLike | Location,
    *,
    rules: LodRules | None = None,
    resources: Resources | None = None,
    overwrite: bool = False,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
) -> Audit:
    """Write both files into the folder `destination`, and leave what else it holds alone."""
    rules = rules_or_default(rules)
    access = access_to(find_root(source), allow_hosts, allow_local_files)
    with Job(
        Location.of(destination) / STATS_NAME,
        resources,
        overwrite=overwrite,
        identity=None,
        inputs=[access.root],
        companions=[REPORT_NAME],
    ) as job:
        audit = _audit_into(job.staging, access, job, rules)
        job.commit()
    return audit


def audit_beside(job: Job, rules: LodRules, mark: str) -> Audit:
    """Audit what a builder has staged, and stage both files beside its root file.

    `mark` is a path inside the asset, which tells whoever replaces it that those files go too.
    """
    audit = _audit_into(job.staging, access_to(job.staged), job, rules)
    (job.staging / mark).write("\n".join([*AUDIT_FILES, ""]).encode())
    return audit


def _audit_into(folder: Location, access: Access, runner: Runner, rules: LodRules) -> Audit:
    plan = survey(access, runner)
    hierarchy = plan.hierarchy
    levels, *blocks = runner.compute("Measuring", (plan.levels, *plan.blocks))
    rows = np.concatenate(blocks)
    del blocks
    tiles = declared_columns(hierarchy) | measured_columns(hierarchy.kind, rows)
    tables = Tables(hierarchy.kind, hierarchy.name, level_columns(hierarchy.kind, levels), tiles)
    view = view_of(tables, rules)
    audit = Audit(tables, view, rules, findings_of(tables, view, rules))
    (folder / REPORT_NAME).write(report_html(audit))
    (folder / STATS_NAME).write(stats_json(audit))
    return audit
