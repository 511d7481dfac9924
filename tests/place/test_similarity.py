"""The least-squares similarity, against made-up motions and against any nearby one."""

import numpy as np
import pytest

from splatflow.place.similarity import Similarity

POINTS = np.random.default_rng(0).normal(size=(9, 3))
TURN = np.array([[2, -1, 2], [2, 2, -1], [-1, 2, 2]]) / 3
SHIFT = np.array([691_000.0, 5_335_000.0, 520.0])


@pytest.mark.parametrize("count", [3, 9])
@pytest.mark.parametrize("hand", [1, -1])
def test_exact_points_give_their_motion_back(count, hand):
    target = 2.5 * POINTS[:count] @ (hand * TURN).T + SHIFT
    fit = Similarity.fit(POINTS[:count], target, mirrored=hand < 0)
    np.testing.assert_allclose(fit.turn, hand * TURN, atol=1e-8)
    np.testing.assert_allclose(fit.matrix @ [*POINTS[0], 1], [*target[0], 1], atol=1e-7, rtol=0)
    assert fit.scale == pytest.approx(2.5)


def test_a_mirror_image_still_gets_a_rotation():
    assert np.linalg.det(Similarity.fit(POINTS, -POINTS).turn) == pytest.approx(1)


def test_a_point_without_weight_has_no_say_and_a_scale_can_be_held():
    target = 2 * POINTS @ TURN.T
    target[0] += 100
    fit = Similarity.fit(POINTS, target, np.arange(9.0), scale=1)
    np.testing.assert_allclose(fit.turn, TURN, atol=1e-12)
    assert fit.scale == 1


def test_no_nearby_scale_or_shift_fits_noisy_points_better():
    target = 2 * POINTS @ TURN.T + np.random.default_rng(1).normal(size=(9, 3))
    fit = Similarity.fit(POINTS, target)
    others = [fit._replace(scale=fit.scale + step) for step in (-1e-3, 1e-3)]
    others += [fit._replace(shift=fit.shift + step) for step in 1e-3 * np.eye(3)]
    least, *errors = (((each(POINTS) - target) ** 2).sum() for each in [fit, *others])
    assert least < min(errors)
