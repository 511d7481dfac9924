"""The options that `noise` and `heightfield` share."""

from splatflow.core.arguments import whole_number
from splatflow.core.errors import SplatflowError


def seed_number(seed: object) -> int:
    """Accept any 64-bit seed, signed or not."""
    return whole_number("seed", seed, -(2**63), 2**64 - 1)


def block_shape(chunks: object, dims: int) -> tuple[int, ...]:
    sides = tuple(chunks) if isinstance(chunks, tuple | list) else (chunks,) * dims
    if len(sides) != dims:
        raise SplatflowError(f"chunks must be one number, or {dims} of them, not {chunks!r}.")
    return tuple(whole_number("chunks", side, 1, 2**31) for side in sides)
