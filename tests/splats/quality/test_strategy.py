"""The search against made-up scenes whose best setting is known, with curves unlike its model's."""

import numpy as np
import pytest

from splatflow.splats.quality.search.goal import Goal, Judged
from splatflow.splats.quality.search.strategy import Search

TOTAL = 200_000


class Scene:
    def __init__(self, merging, power, rounding, shine):
        self._figures, self.drawn, self.refitted = (merging, power, rounding, shine), set(), set()

    def figures(self, degree, splats, coarseness, refit):
        merging, power, rounding, shine = self._figures
        lost = merging * ((TOTAL / splats) ** power - 1) / (1 + 2 * refit) + shine * (2 - degree)
        size = 3000 + splats * (13 + 2 * degree) * 0.88**coarseness
        return size, lost, lost + 1e-6 + rounding * (2.3**coarseness - 1)

    def planned_size(self, degree, splats):
        return splats * (14 + 3 * degree)

    def size(self, setting):
        self.refitted |= {setting.splats} if setting.refit else set()
        return int(self.figures(*setting)[0])

    def judged(self, setting):
        self.drawn.add(setting)
        return Judged(self.figures(*setting)[2], setting.degree, True)

    def merging_error(self, setting):
        self.drawn.add((setting.degree, setting.splats, setting.refit))
        self.size(setting)
        return self.figures(*setting)[1]


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize(
    "goal", [Goal(2**62, 30), Goal(2**62, 42), Goal(300_000, None), Goal(1_500_000, None)]
)
@pytest.mark.parametrize(
    "figures", [(2e-4, 1, 3e-7, 1e-6), (3e-3, 0.4, 3e-6, 2e-4), (2e-5, 1.5, 3e-8, 1e-5)]
)
def test_it_comes_near_the_best_setting_in_few_trials(figures, goal, refit):
    scene = Scene(*figures)
    best = Search(goal, scene, TOTAL, 2, None, refit).best()
    size, _, error = scene.figures(*best)
    assert goal.is_met(excess := goal.excess(int(size), error))
    assert abs(excess) < (1 if goal.psnr else 0.03)
    counts = np.geomspace(100, TOTAL, 500)[:, None]
    levels = np.linspace(0, 10, 201)
    least = min(goal.cost(*scene.figures(at, counts, levels, refit)[::2]).min() for at in range(3))
    assert goal.cost(size, error) < least + 0.12
    assert len(scene.drawn) <= 16
    assert len(scene.refitted) <= 3 * refit
