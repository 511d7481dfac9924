"""What a workspace adds to a plan: publishing its files, and its own requests to remote storage.

The counts are held against a real server by `tests/pipeline/test_dry_run.py`.
"""

from collections.abc import Sequence

from splatflow.engine.plan import Plan, PlanContext, Result
from splatflow.engine.workspace.overwrite import FEW_NAMES, is_raster
from splatflow.engine.workspace.replace import copying
from splatflow.storage.location import Location

# To sweep around a folder, claim it, clear it and remove it.
REQUESTS_PER_CLAIM = 19
# To look for an earlier output and an unfinished commit, and to list what is staged.
_REQUESTS_PER_OUTPUT = 9
# To write, and later remove, the list of what a commit of several files replaces.
_REQUESTS_PER_REPLACEMENT = 2
# To look for an earlier one that goes, and to write it.
_REQUESTS_PER_RECEIPT = 4
_KEYS_PER_LISTING = 1000


def requests_to_check(names: int) -> int:
    """To see that none of so many names is taken."""
    return 2 * names if names <= FEW_NAMES else 2


def with_commit_costs(
    plan: Plan[Result],
    context: PlanContext,
    destination: Location | None,
    names: Sequence[str],
    journaled: bool,
) -> Plan[Result]:
    """`names` are those that the output is known to put in the destination's folder."""
    stages, scratch, requests = [], context.scratch, 0
    if destination and not destination.is_local:
        files = plan.total("files")
        is_upload = any(stage.name == "Uploading" for stage in plan.stages())
        stages.append(copying("Publishing", files - (not is_upload)))
        requests += REQUESTS_PER_CLAIM + _REQUESTS_PER_OUTPUT + 2 * requests_to_check(len(names))
        entries = max(min(len(names), files), plan.total("folders") + 1)
        requests += requests_to_check(entries)
        # Each of the three checks looks for a receipt, and lists the folder of a raster.
        requests += 3 * (1 + any(map(is_raster, names)))
        if len(names) > 1:  # A receipt takes the tag of each file, and a listing of each folder.
            requests += entries + 2 * plan.total("folders") + files // _KEYS_PER_LISTING
            requests += _REQUESTS_PER_RECEIPT
        # A copy asks for its file's size first.
        requests += 2 * files + 3 * (files // _KEYS_PER_LISTING)
        requests += bool(stages[0].tasks) * (_REQUESTS_PER_REPLACEMENT + requests_to_check(entries))
    whole: Plan[Result] = Plan([plan, *stages], plan.run)
    if not scratch.is_local:
        is_apart = context.resources.scratch or not destination
        requests += REQUESTS_PER_CLAIM * bool(is_apart)
        # Each worker looks twice at a sign in each folder, and at an input.
        requests += context.on_cluster * (1 + 2 * context.budget.slots) * (2 + bool(is_apart))
        requests += journaled * sum(len(at.tasks) for at in whole.stages() if at.resumable)
    return Plan([whole], plan.run, requests=requests, subject=plan.subject)
