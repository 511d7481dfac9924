"""The sketch of a `lod_stats` step."""

from splatflow.engine.runner import Runner
from splatflow.lod.measure.survey import LEAST_ROOM, access_to, find_root, survey
from splatflow.lod.names import REPORT_NAME
from splatflow.pipeline.costs import Cost, Setting
from splatflow.pipeline.sketch import Scene, Sketch
from splatflow.pipeline.steps import Step


def sketch(step: Step, scene: Scene) -> Sketch:
    scene.check_writers(
        lambda writer: writer.destination.name.lower() in ("tileset.json", "lod-meta.json"),
        "a tileset.json or a lod-meta.json",
    )
    targets = [step.destination, step.destination.parent / REPORT_NAME]
    if scene.writers:
        note = f"its tiles are known once [{scene.writers[0][0].title}] has run"
    elif step.options.get("allow_hosts") and not scene.contact:
        note = "it may refer to other hosts, which were not contacted"
    else:
        note = scene.why_unreadable(step.reads)
    if note:
        return Sketch(known=False, targets=targets, note=note)
    hosts, files = step.options.get("allow_hosts", ()), step.options.get("allow_local_files", False)
    access = access_to(find_root(step.reads[0]), hosts, files)
    if scene.inputs_must_exist:
        # The run is about to read the hierarchy, which can take a while.
        return Sketch(known=False, targets=targets)
    with Runner(None) as runner:
        found = survey(access, runner)
    tiles = len(found.hierarchy.tiles)
    tasks = len({key for part in (found.levels, *found.blocks) for key in part.dask})

    def cost(setting: Setting) -> Cost:
        # Tasks draw on whatever memory there is, as the tiles need it.
        task_bytes = setting.budget.require(LEAST_ROOM, "an audit")
        requests = 0 if access.root.is_local else tiles
        return Cost({"Measuring": tasks}, task_bytes, requests=requests)

    return Sketch(size=f"{tiles:,} tiles", targets=targets, cost=cost)
