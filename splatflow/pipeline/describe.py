"""A plan in words, for `--dry-run`."""

from collections.abc import Iterator

from splatflow.core.sizes import format_size
from splatflow.pipeline.costs import Cost
from splatflow.pipeline.planning import Plan
from splatflow.pipeline.steps import Step
from splatflow.storage.location import redact


def describe(plan: Plan, *, connected: bool) -> str:
    remaining = plan.remaining()
    lines = [f"{plan.document.file} is valid.", _resources(plan, connected), ""]
    for place, step in plan.steps.items():
        if place in plan.finished:
            lines.append(f"[{step.title}] was finished by an earlier run")
        elif place in remaining and (step.is_output or not step.is_added):
            first, *details = _step(plan, step)
            lines += [first, *(f"    {detail}" for detail in details)]
    unknown = [
        place
        for place, step in remaining.items()
        if step.is_output and not step.is_added and not plan.sketches[place].known
    ]
    if plan.costs:
        lines += ["", f"In all: {_total(plan)}"]
    if unknown:
        names = ", ".join(f"[{plan.steps[place].title}]" for place in unknown)
        lines += [*([] if plan.costs else [""]), f"Checked, but with no figures: {names}."]
    return redact("\n".join(lines))


def _resources(plan: Plan, connected: bool) -> str:
    budget, scratch = plan.setting.budget, plan.setting.scratch
    memory, threads = format_size(budget.memory), _counted(budget.slots, "thread")
    where = f" Scratch is in {scratch}." if scratch else ""
    if not plan.setting.on_cluster:
        return f"Planned for {threads} and {memory} on this machine.{where}"
    if connected:
        return f"Planned for the cluster's {threads}, and {memory} a worker.{where}"
    return (
        f"Planned for {_counted(budget.slots, 'worker')} of one thread and {memory}, as "
        f"{plan.resources.scheduler} was not contacted.{where}"
    )


def _step(plan: Plan, step: Step) -> Iterator[str]:
    sketch = plan.sketches[step.place]
    target = f" -> {step.options['destination']}" if step.is_output and not step.is_added else ""
    yield f"[{step.title}] {sketch.size or 'size unknown'}{target}"
    if sketch.note:
        yield sketch.note
    if step.place in plan.in_the_way:
        yield plan.in_the_way[step.place]
    if step.inputs and (source := plan.steps[step.inputs[0]]).is_added:
        while not source.after:
            source = plan.steps[source.inputs[0]]
        yield f"reads the sorted splats of [{plan.steps[source.after[0]].title}]"
    if cost := plan.costs.get(step.place):
        stages = ", ".join(f"{name} {tasks:,}" for name, tasks in cost.stages.items())
        yield f"tasks: {stages}"
        kept = (0, cost.output_bytes) if not step.is_added else (cost.output_bytes, 0)
        peak = cost.peak_bytes(plan.setting)
        yield _figures(plan, peak, cost.scratch_bytes + kept[0], kept[1], cost.requests)


def _total(plan: Plan) -> str:
    lasting, passing, output = 0, [0], 0
    for place, cost in plan.costs.items():
        step = plan.steps[place]
        # A job's scratch goes when it ends, but a result in scratch may outlast several jobs.
        if not step.is_output:
            lasting += cost.scratch_bytes
        elif step.is_added:
            lasting += cost.output_bytes
        else:
            output += cost.output_bytes
        passing.append(cost.scratch_bytes * step.is_output)
    costs: list[Cost] = list(plan.costs.values())
    peak = max(cost.peak_bytes(plan.setting) for cost in costs)
    requests = sum(cost.requests for cost in costs)
    figures = _figures(plan, peak, lasting + max(passing), output, requests)
    return f"{_counted(sum(cost.tasks for cost in costs), 'task')}, {figures}"


def _figures(plan: Plan, peak: int, scratch: int, output: int, requests: int) -> str:
    parts = [f"peak memory {format_size(peak)}{' a worker' * plan.setting.on_cluster}"]
    parts.append(f"scratch {format_size(scratch)}" if scratch else "no scratch")
    parts += [f"output {format_size(output)}"] if output else []
    parts += [f"about {requests:,} storage requests"] if requests else []
    return ", ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
