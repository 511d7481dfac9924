"""Accept the one pose that the evidence bears out, or refuse and say what to do."""

from collections.abc import Callable, Sequence

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array
from splatflow.place.similarity import Similarity
from splatflow.splats.registration.evidence import Evidence
from splatflow.splats.registration.poses import SAME, Fit, Registration, polished
from splatflow.splats.registration.pyramid import PATCH, Level, Pyramid

_LEAST_OVERLAP, _LEAST_HOLD = 0.1, 0.25
# Of the scan's width.
_MOST_UNCERTAINTY, _REACH_OF_A_START = 0.001, 0.25
# A rival has this share of the best pose's likeness, and of its overlap.
_AS_LIKE, _AS_LARGE = 0.85, 0.3
_CLEARLY_MIRRORED, _WHOLE = 1.05, 0.93
_OTHER_SCALE = 0.003
_WITHOUT = "Place it with --control-points or --matrix, without --align-to"
_BY_HAND = "Give a rough start with --control-points or --matrix"


def registered(
    moving: list[Array],
    fixed: list[Array],
    start: Similarity | None,
    scale: float | None,
    flag_for: Callable[[Similarity], str],
) -> tuple[Fit, tuple[float, float]]:
    """Return the fit of two samples' halves, and the share of each scan that lies on the other.

    A `scale` is held. `flag_for` gives the words with which a user can ask for a pose.
    """
    poses = Registration.of(moving, fixed, scale)
    found = _from_start(poses, start, flag_for) if start else _from_anywhere(poses, flag_for)
    if found.hold < _LEAST_HOLD:
        raise _too_plain()
    radius = PATCH * poses.moving.searched.cell(found.level)
    del poses
    # Evening costs more than it gains in patches this small.
    wholes = Pyramid(np.vstack(moving), Level), Pyramid(np.vstack(fixed), Level)
    fit = polished(*wholes, found.pose, radius, 6 if scale else 7)
    if not (share := fit.uncertainty / (wholes[0].width * fit.pose.scale)) <= _MOST_UNCERTAINTY:
        advice = f"They need more overlap{', or --keep-scale if their scales agree' * (not scale)}."
        raise _refusal(
            f"what they share fixes the scan's outer parts only to {share:.2%} of its width, and "
            f"{_MOST_UNCERTAINTY:.1%} is the limit. {doubt_of_scale(fit) or advice} To take this "
            f"fit as it is, give {flag_for(fit.pose)} in place of --align-to."
        )
    return fit, found.overlaps


def doubt_of_scale(fit: Fit) -> str:
    """Return what to say of a held scale that the scans do not bear out. No uncertainty has it."""
    if abs(change := fit.free_scale / fit.pose.scale - 1) < _OTHER_SCALE:
        return ""
    return (
        f"The scan would fit better {abs(change):.1%} {'larger' if change > 0 else 'smaller'}. "
        "Leave out --keep-scale, unless both sizes are known to be true."
    )


def _from_anywhere(poses: Registration, flag_for: Callable[[Similarity], str]) -> Evidence:
    if not (good := _searched(poses, tried := list[Evidence]())):
        raise _no_match(tried, poses.scale, is_started=False)
    best = good[0]
    # A near miss is a rival too. So is a mirror image, unless the best leaves nothing unexplained.
    for other in tried:
        is_rival = _rivals(other, best) and (not _is_mirrored(other) or _likeness(best) < _WHOLE)
        if is_rival and (apart := poses.apart(best.pose, other.pose)) > SAME:
            if max(best.hold, other.hold) < _LEAST_HOLD:
                raise _too_plain()
            raise _refusal(
                f"it is ambiguous. It fits about as well in two poses that are {apart:.0%} of its "
                f"width apart, as where a scene is symmetric or repeats itself. {_BY_HAND}, such "
                f"as one of these:\n  {flag_for(best.pose)}\n  {flag_for(other.pose)}"
            )
    return best


def _from_start(
    poses: Registration, start: Similarity, flag_for: Callable[[Similarity], str]
) -> Evidence:
    """Return the pose that the start leads to, or else the one that is clearly nearest to it."""
    tried = []
    for found in poses.near(start):
        # In a thin scan, fine patches may be too noisy to hold a pose that coarser ones do.
        if _is_borne_out(found, is_started=True) and found.hold >= _LEAST_HOLD:
            return found
        tried.append(found)
    if any(_is_plain(each) or _is_borne_out(each, is_started=True) for each in tried):
        raise _too_plain()
    if not (good := _searched(poses, searched := list[Evidence]())):
        # Lidar may be coloured by height or by class. The start then has to vouch for the pose.
        shapes = (each._replace(colour=None) for each in tried)
        if not (good := [each for each in shapes if _is_borne_out(each, is_started=True)]):
            raise _no_match(tried + searched, poses.scale, is_started=True)
    best, *others = good
    alike = [best, *(other for other in others if _rivals(other, best))]
    nearest = min(alike, key=lambda each: poses.apart(start, each.pose))
    apart = poses.apart(start, nearest.pose)
    if apart > _REACH_OF_A_START or any(
        poses.apart(nearest.pose, each.pose) > SAME and poses.apart(start, each.pose) < 2 * apart
        for each in alike
    ):
        far = f"{apart:.0%} of its width" if apart < 2 else f"{apart:,.0f} times its width"
        raise _refusal(
            f"it does not fit where it starts. It does fit {far} from there"
            f"{', among other places' * (len(alike) > 1)}. If that is right, start from "
            f"{flag_for(nearest.pose)}"
        )
    return nearest


def _searched(poses: Registration, tried: list[Evidence]) -> list[Evidence]:
    """Return the poses that are borne out, from the best, and add all judged to `tried`."""
    for by_colour in (True, False)[not poses.has_colour :]:
        tried += poses.anywhere(by_colour)
        if good := [each for each in tried if _is_borne_out(each)]:
            good.sort(key=lambda each: -_likeness(each))
            # A scrap of one scan fits a scrap of another far more easily than the whole does.
            largest = max(max(each.overlaps) for each in good)
            good = [each for each in good if max(each.overlaps) >= _AS_LARGE * largest]
            proper = [each for each in good if not _is_mirrored(each)]
            if proper and _CLEARLY_MIRRORED * _likeness(proper[0]) >= _likeness(good[0]):
                return proper
            if good[0].hold < _LEAST_HOLD:
                raise _too_plain()
            raise _refusal(
                "it fits as its mirror image, and no turn does as well. If it was exported with "
                "an axis flipped, flip it back first: --matrix -1,0,0,0,0,1,0,0,0,0,1,0. "
                f"Otherwise the scene is symmetric. {_BY_HAND}."
            )
    return []


def _is_borne_out(found: Evidence, is_started: bool = False) -> bool:
    """Rooms are much alike in shape. So shape alone must be near perfect, or follow a start."""
    colour, shape = found.colour or 0.0, found.shape or 0.0
    if found.agreement < 0.7 or max(found.overlaps) < _LEAST_OVERLAP:
        return False
    if colour >= 0.75 or (colour >= 0.45 and shape >= 0.72):
        return True
    is_unopposed = found.colour is None or colour >= 0.25
    return is_unopposed and shape >= (0.7 if is_started else 0.88)


def _is_plain(found: Evidence) -> bool:
    is_bare = found.colour is None and (found.shape is None or found.hold < _LEAST_HOLD)
    return is_bare and found.agreement >= 0.9


def _likeness(found: Evidence) -> float:
    known = [each for each in (found.colour, found.shape) if each is not None]
    return found.agreement * sum(known) / max(len(known), 1)


def _rivals(other: Evidence, best: Evidence) -> bool:
    is_large = max(other.overlaps) >= _AS_LARGE * max(best.overlaps)
    return is_large and _likeness(other) >= _AS_LIKE * _likeness(best)


def _is_mirrored(found: Evidence) -> bool:
    return bool(np.linalg.det(found.pose.turn) < 0)


def _too_plain() -> SplatflowError:
    return _refusal(
        "what they share is too plain to fix a pose. It can slide, turn or grow, as a bare floor "
        f"or a corridor can. {_WITHOUT}, or include more of the scene."
    )


def _no_match(tried: Sequence[Evidence], scale: float | None, is_started: bool) -> SplatflowError:
    if any(map(_is_plain, tried)):
        return _too_plain()
    closest = ""
    if tried:
        best = max(tried, key=_likeness)
        details = {"shape": best.shape, "colour": best.colour}
        figures = [f"{max(at, 0):.0%} of {name}" for name, at in details.items() if at is not None]
        closest = f" In the best, only {best.agreement:.0%} of nearby surfaces meet"
        closest += f", and their detail agrees in {' and '.join(figures)}." if figures else "."
    return _refusal(
        f"no pose was found in which they show the same thing{', at that scale' * bool(scale)}."
        f"{closest} They may be of different places, share too little, or be too plain. "
        f"{_WITHOUT if is_started else _BY_HAND}."
    )


def _refusal(reason: str) -> SplatflowError:
    return SplatflowError(f"Cannot align the scan to the reference: {reason}")
