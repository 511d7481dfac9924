"""Choose among the rotations of the same ellipsoid the one that an SPZ holds best."""

from splatflow.formats.rounding.ellipsoids import AS_GIVEN, SAME_SCALES, Lattice, least_turned
from splatflow.formats.splat_values import Block
from splatflow.formats.spz.attributes import ROTATION_STEPS

_LATTICE = Lattice(ROTATION_STEPS, 0.0, True, SAME_SCALES)
_LATTICE_V2 = Lattice(127.5, 0.5, False, AS_GIVEN)


def with_least_turns(block: Block, version: int, ways: int) -> Block:
    """Return the splats as `least_turned`, but for what would round a rotation a second time.

    An invalid splat stays invalid.
    """
    lattice = _LATTICE_V2 if version == 2 else _LATTICE
    rotation, log_scale = least_turned(block["rotation"], block["log_scale"], ways, lattice)
    return block | {"rotation": rotation, "log_scale": log_scale}
