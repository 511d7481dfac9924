"""A plan in words, for `--dry-run`."""

import math
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import psutil

from splatflow.core.sizes import MB, format_size
from splatflow.core.wording import counted
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.pipeline.planning import PipelinePlan
from splatflow.pipeline.steps import StepCall
from splatflow.storage.address import redact

# The kernels, and what numba touches as it loads them.
_KERNEL_BYTES = 60 * MB


def describe(plan: PipelinePlan) -> str:
    remaining = plan.remaining()
    lines = [f"{plan.pipeline.name} is valid.", _resources(plan), ""]
    for key, step in plan.steps.items():
        if key in plan.finished:
            lines.append(f"[{step.title}] was finished by an earlier run")
        elif key in remaining and (step.is_final or not step.is_added):
            first, *details = _step(plan, step)
            lines += [first, *(f"    {detail}" for detail in details)]
    unknown = [
        key
        for key, step in remaining.items()
        if step.is_final and not step.is_added and not plan.estimates[key].known
    ]
    if plan.plans:
        lines += ["", f"In all: {_total(plan)}"]
    if unknown:
        names = ", ".join(f"[{plan.steps[key].title}]" for key in unknown)
        lines += [*([] if plan.plans else [""]), f"Checked, but with no figures: {names}."]
    return redact("\n".join(lines))


def _resources(plan: PipelinePlan) -> str:
    budget, scratch = plan.context.budget, plan.resources.scratch and plan.context.scratch
    memory, threads = format_size(budget.memory), counted(budget.slots, "thread")
    where = f" Scratch is in {scratch}." if scratch else ""
    if not plan.context.on_cluster:
        return f"Planned for {threads} and {memory} on this machine.{where}"
    if plan.contact:
        return f"Planned for the cluster's {threads}, and {memory} per worker.{where}"
    return (
        f"Planned for {counted(budget.slots, 'worker')} of one thread and {memory}, as "
        f"{plan.resources.scheduler} was not contacted.{where}"
    )


def _step(plan: PipelinePlan, step: StepCall) -> Iterator[str]:
    estimate, work = plan.estimates[step.key], plan.plans.get(step.key)
    target = f" -> {step.given_destination}" if step.is_output and not step.is_added else ""
    size = estimate.size or (work and work.subject)
    if step.is_final and step.inputs:
        size = size or plan.estimates[step.inputs[-1]].size
    yield f"[{step.title}] {size or 'size unknown'}{target}"
    if estimate.note:
        yield estimate.note
    if step.key in plan.in_the_way:
        yield plan.in_the_way[step.key]
    if step.inputs and (source := plan.steps[step.inputs[0]]).is_added:
        while not source.after:
            source = plan.steps[source.inputs[0]]
        yield f"reads the sorted splats of [{plan.steps[source.after[0]].title}]"
    if work:
        tasks: Counter[str] = Counter()
        for stage in work.stages():
            tasks[stage.name] += len(stage.tasks)
        listed = ", ".join(f"{name} {count:,}" for name, count in tasks.items())
        yield f"tasks: {listed or 'none'}"
        yield from (_time(stage, plan.context) for stage in work.stages() if stage.cpu_seconds)
        scratch, output = work.total("scratch_bytes"), work.total("output_bytes")
        yield _figures(plan, [work], scratch + output * step.is_added, output * (not step.is_added))


def _time(stage: Stage, context: PlanContext) -> str:
    budget = context.budget
    at_once = budget.slots if context.on_cluster else budget.at_once(stage.task_bytes)
    seconds = stage.cpu_seconds / min(at_once, len(stage.tasks))
    time = (
        counted(math.ceil(seconds), "second") if seconds < 120 else f"{seconds / 60:,.0f} minutes"
    )
    return f"{stage.name.lower()} takes about {time}"


def _total(plan: PipelinePlan) -> str:
    lasting, passing, output = 0, [0], 0
    for key, work in plan.plans.items():
        step, scratch = plan.steps[key], work.total("scratch_bytes")
        # A job's scratch goes when it ends, but a result in scratch may outlast several jobs.
        if not step.is_final:
            lasting += scratch
        elif step.is_added:
            lasting += work.total("output_bytes")
        else:
            output += work.total("output_bytes")
        passing.append(scratch * step.is_final)
    plans = list(plan.plans.values())
    tasks = sum(len(stage.tasks) for work in plans for stage in work.stages())
    figures = _figures(plan, plans, lasting + max(passing), output, plan.requests)
    return f"{counted(tasks, 'task')}, {figures}"


def _figures(
    plan: PipelinePlan, plans: list[Plan[Any]], scratch: int, output: int, requests: int = 0
) -> str:
    stages = [stage for work in plans for stage in work.stages()]
    data = max((stage.peak_bytes(plan.context) for stage in stages), default=0)
    peak = base_bytes(plan.context) + data
    requests += sum(work.total("requests") for work in plans)
    parts = [f"peak memory {format_size(peak)}{' per worker' * plan.context.on_cluster}"]
    parts.append(f"scratch {format_size(scratch)}" if scratch else "no scratch")
    parts += [f"output {format_size(output)}"] if output else []
    parts += [f"about {requests:,} storage requests"] if requests else []
    return ", ".join(parts)


def base_bytes(context: PlanContext) -> int:
    """Return what a process holds besides data. This one has loaded all but the kernels."""
    if context.on_cluster:
        return context.budget.overhead
    import_module("splatflow.core.kernels.compiler")  # A first run imports numba later.
    return int(psutil.Process().memory_info().rss) + _KERNEL_BYTES
