"""An opacity logit as a byte, without `exp`, which is slow and differs between maths libraries."""

import numpy as np

from splatflow.core.jit import inline

# A table step is narrower than any code, so one comparison with its upper edge makes it exact.
_STEPS_PER_LOGIT, _LOGIT_REACH = 128, 8
_MIDPOINTS = (np.arange(255) + 0.5) / 255
_ALPHA_EDGES = np.append(np.log(_MIDPOINTS / (1 - _MIDPOINTS)).round(13), np.nan)
_ALPHA_AT_STEP = np.searchsorted(
    _ALPHA_EDGES,
    np.arange(2 * _LOGIT_REACH * _STEPS_PER_LOGIT + 1) / _STEPS_PER_LOGIT - _LOGIT_REACH,
).astype(np.uint8)


@inline
def alpha_byte(logit: float) -> int:
    held = min(logit, float(_LOGIT_REACH)) if logit > -_LOGIT_REACH else -float(_LOGIT_REACH)
    code = _ALPHA_AT_STEP[np.uint32((held + _LOGIT_REACH) * _STEPS_PER_LOGIT)]
    return int(code + (held >= _ALPHA_EDGES[code]))
