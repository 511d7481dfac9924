"""The job of an output whose count, harmonics and coarseness a search chooses."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from splatflow.core import progress
from splatflow.core.arguments import number_between, switch, whole_number
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import format_size, parse_size
from splatflow.core.written import Chosen, Written
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import COEFFS_BY_DEGREE
from splatflow.splats.cloud import Cloud
from splatflow.splats.levels.decimation import decimation_job
from splatflow.splats.quality.metrics import EQUAL_PSNR
from splatflow.splats.quality.scoring import SIZE, Patches, Views
from splatflow.splats.quality.search.goal import Goal, Setting
from splatflow.splats.quality.search.strategy import Search
from splatflow.splats.quality.search.trials import Format, Trials, described
from splatflow.splats.render.views import OwnCameras
from splatflow.splats.scene.survey import Scene, known_up, surveying
from splatflow.splats.validity import valid_mask
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

_NO_LIMIT = 2**62


def searching_job(
    cloud: Cloud,
    destination: Location,
    form: Format,
    coarseness: float | None,
    *,
    max_size: Any = _NO_LIMIT,
    min_psnr: float | None = None,
    cameras: PathLike | None = None,
    refit: bool = False,
) -> Job[Written]:
    """`coarseness` is None if the search is to choose it."""
    limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    least = None if min_psnr is None else number_between("min_psnr", min_psnr, 1, EQUAL_PSNR)
    refit = switch("refit", refit)
    goal, own = Goal(whole_number("max_size", limit, 1), least), OwnCameras.of(cloud, cameras)
    whole = form.write(cloud, destination, coarseness or 0, refit)

    def plan(context: PlanContext) -> Plan[Written]:
        valid = cloud.narrowed(valid_mask(cloud), "invalid")
        return surveyed(surveying(valid, context, known_up(cloud)), partial(searching, context))

    def searching(context: PlanContext, scene: Scene | None) -> Plan[Written]:
        sample, views = scene.sample if scene else None, Views.of(scene, SIZE, own)
        picturing = views.drawing(cloud, sample, context)

        def finish(workspace: Workspace, reference: Patches) -> Written:
            assert sample
            (folder := workspace.folder("trials")).remove()
            trials = Trials(cloud, sample, views, reference, form, folder, workspace)
            degree = COEFFS_BY_DEGREE.index(cloud.coeffs)
            with closing(trials):
                best = Search(goal, trials, sample.kept, degree, coarseness, refit).best()
            if best is None or trials.size(best) > goal.size:
                raise _out_of_reach(goal, trials, best)
            chosen = trials.chosen(best)
            flags = _flags(chosen, sample.kept, degree)
            progress.note(f"Chose {described(chosen, trials.size(best))}{flags}.")
            writing = form.write(trials.final_cloud(best), destination, best.coarseness, best.refit)
            return replace(workspace.execute(writing.plan(context)), chosen=chosen)

        # One trial stands for all, since each follows from the last.
        merging = decimation_job(cloud, fraction=0.5 if refit else 1, refit=refit).plan(context)
        writing = form.write(
            cloud, destination, 1 if coarseness is None else coarseness, refit
        ).plan(context)
        search = Plan([merging, picturing, views.scoring(), writing], finish, provisional=True)
        search = replace(search, output_bytes=min(0, goal.size - writing.total("output_bytes")))
        return Plan([picturing, search], lambda at: search.run(at, picturing.run(at)))

    def expected(scratch: Location) -> Cloud:
        written: Cloud = whole.expected(scratch)
        return replace(written, exact=False)

    identity = whole.identity, [*goal, coarseness, refit], own.identity
    job = replace(whole, identity=identity, sorts=False)
    return replace(job, plan=plan, expected=expected, inputs=[*whole.inputs, *own.files])


def _flags(chosen: Chosen, total: int, degree: int) -> str:
    """Return the flags that write the same file with no search."""
    flags = {
        f" --decimate {chosen.splats}": chosen.splats < total,
        " --refit": chosen.refit,
        f" --sh-degree {chosen.sh_degree}": chosen.sh_degree < degree,
        f" --coarseness {chosen.coarseness:g}": chosen.coarseness,
    }
    given = "".join(flag for flag, applies in flags.items() if applies)
    return given and f", as with{given}"


def _out_of_reach(goal: Goal, trials: Trials, best: Setting | None) -> SplatflowError:
    name = trials.format.name
    if goal.psnr is None:
        return SplatflowError(
            f"No {name} can be as small as {goal.size:,} bytes: with one splat it has "
            f"{min(trials.sizes.values()):,} bytes. Raise --max-size."
        )
    if best:
        return SplatflowError(
            f"No {name} of {format_size(goal.size)} reaches {goal.psnr:g} dB: that takes "
            f"{format_size(trials.size(best))}. Raise --max-size, or lower --min-psnr."
        )
    most = max(trials.chosen(setting).psnr for setting in trials.scores)
    return SplatflowError(
        f"No {name} reaches {goal.psnr:g} dB: the best scores {most:.2f} dB. Lower --min-psnr, or "
        "write a format that loses less, such as .ply."
    )
