"""Tell whether a PLY holds plain sizes and opacities where logs and logits belong."""

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.splat_values import Array, Block

LINEAR = {
    "none": (False, False),
    "sizes": (True, False),
    "opacity": (False, True),
    "both": (True, True),
}
"""Whether sizes and opacities are linear, by the choices of the option."""

_FEWEST_TELLING = 32
_FEWEST_DISTINCT = 9


def rules_out_linear(rows: Block, has_logits: bool) -> bool:
    """Return whether these few rows alone show that `judge_linear` would find nothing."""
    opacity = rows["opacity_logit"]
    with np.errstate(invalid="ignore"):
        past_ends = not has_logits or ((opacity < 0) | (opacity > 1)).any()
        return bool(past_ends and (rows["log_scale"] < 0).any())


def judge_linear(sample: Block, has_logits: bool, name: str) -> str:
    """Return the key of `LINEAR` that a sample of the raw columns proves, or refuse the file.

    Without `has_logits` the file names its opacities as linear, and only its sizes are in doubt.
    """
    usable = np.isfinite(sample["log_scale"]).all(axis=1) & np.isfinite(sample["position"]).all(1)
    sizes, opacity = sample["log_scale"][usable], sample["opacity_logit"][:, 0]
    opacity = opacity[~np.isnan(opacity)]
    is_telling = len(sizes) >= _FEWEST_TELLING
    may_be_sizes = _lie_within(sample["log_scale"], np.inf) and len(sizes) > 0
    may_be_shares = has_logits and _lie_within(opacity, 1)

    # As logs, no axis would be under one unit. That is right for a scene in millimetres, but not
    # if most then lie just above one, or if a tenth of the splats dwarf the whole scene.
    sizes_are_odd = sizes_are_sure = False
    if may_be_sizes and is_telling:
        middle, across = np.median(sizes), np.ptp(sample["position"][usable], axis=0).max()
        dwarfs = across > 0 and np.quantile(sizes.max(axis=1), 0.9) > np.log(across)
        sizes_are_odd = middle < 0.5 or (dwarfs and _vary(sizes))
        sizes_are_sure = _vary(sizes) and (middle < 0.1 or (dwarfs and may_be_shares))
    # As logits, all would lie from 0.5 to 0.73. No trainer stops just at both of those ends.
    shares_are_odd = may_be_shares and is_telling and _vary(opacity)
    shares_are_sure = shares_are_odd and opacity.min() < 0.2 and opacity.max() > 0.95

    if may_be_sizes and may_be_shares:
        found, is_sure = "both", sizes_are_sure or (sizes_are_odd and shares_are_sure)
    elif sizes_are_odd:
        found, is_sure = "sizes", sizes_are_sure
    elif shares_are_odd:
        found, is_sure = "opacity", shares_are_sure
    else:
        return "none"
    if not is_sure:
        signs = ["no scale is negative", "every opacity lies from 0 to 1"]
        shown = " and ".join(sign for sign, on in zip(signs, LINEAR[found], strict=True) if on)
        raise SplatflowError(
            f"{name} may hold linear values where a PLY has logs and logits: {shown}. Pass "
            f"--linear {found} if its exporter wrote them so, or --linear none if it did not."
        )
    return found


def _lie_within(values: Array, high: float) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((values > 0).any() and not ((values < 0) | (values > high)).any())


def _vary(values: Array) -> bool:
    return len(np.unique(values)) >= _FEWEST_DISTINCT
