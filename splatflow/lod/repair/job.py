"""Audit a tileset, and write a repaired one that refers to the same content."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.resources import Resources
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.engine.workspace.workspace import Workspace
from splatflow.lod.audit import judging
from splatflow.lod.measure.survey import find_root, survey
from splatflow.lod.repair.changes import Mender, Repair
from splatflow.lod.repair.documents import is_plain_json, parts_folder, prefix_to, tileset_files
from splatflow.lod.report.result import Audit
from splatflow.lod.rules import LodRules, rules_or_default
from splatflow.lod.sources.files import Access
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read, requests_to_write

_OTHER_ASSETS = (".glb", ".gltf", ".asset", "lod-meta.json")


def repair_tileset(
    source: PathLike,
    destination: PathLike,
    *,
    rules: LodRules | None = None,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
    resources: Resources | None = None,
    overwrite: bool = False,
) -> Repair:
    """Write a copy of a 3D Tiles tileset with its bounding volumes and geometric errors mended.

    The copy refers to the same content, and the source is never changed. The result has `changes`,
    each with `name`, `key`, `before`, `after` and `rule`, and `unmended`, each with `rules`,
    `fault`, `tiles` and `advice`.

    Args:
        source: Path or URL of the tileset.
        destination: The new JSON file. Mended external tilesets go in ``NAME.parts`` beside it.
        rules: The limits to meet. What their `ignore` names is left as it is.
        allow_hosts: Other hosts that the tileset may refer to, or ``"*"`` for any.
        allow_local_files: Whether a remote tileset may refer to files on this machine.
        resources: The memory and workers for measuring it.
        overwrite: Whether to replace an earlier output.

    >>> import json, pathlib, tempfile, splatflow as sf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "tileset.json")
    ...     _ = sf.write_terrain(sf.heightfield(65, 65, seed=1), path)
    ...     _ = path.write_text(json.dumps(json.loads(path.read_text()) | {"geometricError": 0}))
    ...     repair = sf.repair_tileset(path, f"{folder}/repaired.json")
    >>> [(change.key, change.rule) for change in repair.changes]
    [('geometricError', 'TilesetErrorTooSmall')]
    """
    access: dict[str, Any] = {"allow_hosts": allow_hosts, "allow_local_files": allow_local_files}
    return repair_job(source, destination, rules=rules, **access).run(resources, overwrite)


def repair_job(
    source: PathLike | Location,
    destination: PathLike | Location,
    *,
    rules: LodRules | None = None,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
) -> Job[Repair]:
    return repair_after_audit(None, source, destination, rules, allow_hosts, allow_local_files)


def repair_after_audit(
    audits: Sequence[Audit] | None,
    source: PathLike | Location,
    destination: PathLike | Location,
    rules: LodRules | None,
    allow_hosts: Iterable[str] = (),
    allow_local_files: bool = False,
) -> Job[Repair]:
    """Given `audits`, which will hold this tileset's by the time the job runs, measure nothing."""
    access = Access.to(find_root(source), allow_hosts, allow_local_files)
    target = Location.of(destination)
    if access.root.name.lower().endswith(_OTHER_ASSETS):
        raise _no_tileset(access.root)
    if not target.name.lower().endswith(".json"):
        raise SplatflowError(f"The name of the repaired tileset, {target}, must end in .json.")
    if access.root.is_local:  # Refuse a place from which no URI leads back.
        prefix_to(access.root, target.parent, access)
    plan = partial(_plan, access, target, rules_or_default(rules), audits)
    return Job(plan, inputs=[access.root], destination=target, companions=[parts_folder(target)])


def _no_tileset(root: Location) -> SplatflowError:
    return SplatflowError(f"{root} is not a 3D Tiles tileset, and only those can be repaired.")


def _plan(
    access: Access,
    destination: Location,
    rules: LodRules,
    audits: Sequence[Audit] | None,
    context: PlanContext,
) -> Plan[Repair]:
    found = survey(access, context, keeps_json=True)
    hierarchy = found.hierarchy
    if hierarchy.kind != "3D Tiles":
        raise _no_tileset(access.root)
    measuring = judging(found, access, rules)

    def run(workspace: Workspace) -> Repair:
        audit = audits[0] if audits else measuring.run(workspace)
        if hierarchy.tiles["name"].tolist() != audit.tables.tiles["name"].tolist():
            raise SplatflowError(f"{access.root} changed while it was audited. Run this again.")
        mender, root = Mender(audit, hierarchy), hierarchy.root_file
        assert root
        is_beside = not prefix_to(access.root, destination.parent, access)
        if is_beside and not mender.changes and is_plain_json(data := access.root.read()):
            workspace.staged(destination).write(data)
        else:
            for target, data in tileset_files(root, mender.files, destination, access):
                workspace.staged(target).write(data)
        return Repair(str(destination), mender.changes, list(mender.unmended()))

    requests = 2 * requests_to_read(access.root) + requests_to_write(destination)
    subject = f"{len(hierarchy.tiles):,} tiles"
    return Plan([measuring] * (audits is None), run, files=1, requests=requests, subject=subject)
