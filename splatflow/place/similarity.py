"""The similarity that best lays one set of points on another, by Umeyama's closed form."""

from typing import NamedTuple

import numpy as np

from splatflow.core.arrays import Doubles


class Similarity(NamedTuple):
    """Takes a point p to `scale * turn @ p + shift`."""

    turn: Doubles
    scale: float
    shift: Doubles

    @classmethod
    def fit(
        cls,
        source: Doubles,
        target: Doubles,
        weights: Doubles | None = None,
        *,
        scale: float | None = None,
        mirrored: bool = False,
    ) -> "Similarity":
        """Return the least-squares fit of (n, 3) points to their partners, which may lie far out.

        A given `scale` is held. The turn is a rotation, or with `mirrored` a reflection. Points in
        a line leave the turn about that line to chance, and equal ones give a scale of 0.
        """
        source, target = np.asarray(source, np.float64), np.asarray(target, np.float64)
        shares = np.ones(len(source)) if weights is None else np.asarray(weights, np.float64)
        shares = shares / shares.sum()
        start, end = shares @ source, shares @ target
        before, after = source - start, target - end
        left, sizes, right = np.linalg.svd(after.T * shares @ before)
        signs = np.array([1, 1, np.sign(np.linalg.det(left @ right)) * (-1 if mirrored else 1)])
        turn = left * signs @ right
        if scale is None:
            spread = float(shares @ (before * before).sum(axis=1))
            scale = float(sizes @ signs) / spread if spread else 0.0
        return cls(turn, scale, end - scale * turn @ start)

    def __call__(self, points: Doubles) -> Doubles:
        return np.asarray(self.scale * np.asarray(points, np.float64) @ self.turn.T + self.shift)

    @property
    def matrix(self) -> Doubles:
        """Four rows of four, as `apply_matrix` takes them."""
        return np.vstack([np.column_stack([self.scale * self.turn, self.shift]), [0, 0, 0, 1]])
