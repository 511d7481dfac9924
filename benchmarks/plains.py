"""How much of an island `plains` makes flat, whether it still drains, and what it costs.

Run `python -m benchmarks.plains`.
"""

import time

import numpy as np

import splatflow as sf
from tests.terrain.drainage import closed_share

SIDE, SEEDS, SHARES = 1009, range(5), (0, 0.25, 0.5, 0.75, 1)
ISLAND = {
    "kind": "fluvial",
    "island": True,
    "cell_size": 2,
    "domain": sf.Domain(-30, 100, step=0.002),
}


def measured(seed: int, share: float) -> tuple[float, float, float, float]:
    start = time.process_time()
    world = sf.heightfield(SIDE, SIDE, seed=seed, plains=share, **ISLAND).compute()
    seconds = time.process_time() - start
    heights, slopes = world.values, sf.terrain_layer(world, "slope").values
    return np.mean(slopes[heights > 0] < 3), closed_share(heights), heights.max(), seconds


def main() -> None:
    measured(len(SEEDS), 0.5)  # Loads the kernels.
    runs = np.array([[measured(seed, share) for share in SHARES] for seed in SEEDS])
    print("| `--plains` | Land flatter than 3° | In closed basins | Summit | CPU time |")
    print("|---|---|---|---|---|")
    for share, (flat, closed, top, seconds) in zip(SHARES, runs.transpose(1, 2, 0), strict=True):
        print(
            f"| {share} | {flat.min():.1%} to {flat.max():.1%} | {100 * closed.max():.2g}% | "
            f"{top.min():.0f} to {top.max():.0f} | {np.median(seconds / runs[:, 0, 3]):.2f}× |"
        )


if __name__ == "__main__":
    main()
