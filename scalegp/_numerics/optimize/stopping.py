"""How an optimisation ended, and telling a stalled search from a finished one."""

from dataclasses import dataclass, field

import numpy as np

from scalegp._numerics.parameters import ParameterVector

# A search is as good as finished if changing any one number by 1% promises under a nat.
SMALL_STEP = 0.01
_NEGLIGIBLE_GAIN = 1.0


@dataclass
class Trace:
    """How an optimisation went.

    Attributes:
        history: The objective after each iteration.
        converged: Whether it levelled off.
        stalled: Whether it stopped because no step gained, though the gradient promised a gain.
    """

    history: list[float] = field(default_factory=list)
    converged: bool = True
    stalled: bool = False


def promises_gain(gradient: np.ndarray, vector: ParameterVector, tolerance: float) -> bool:
    """Whether a small step within the bounds should gain more than rounding could explain."""
    point = vector.get()
    uphill = SMALL_STEP * np.sign(gradient) * vector.per_entry("step")
    allowed = np.clip(point + uphill, vector.lower, vector.upper) - point
    largest_gain = float((allowed * gradient).max())
    return largest_gain > max(tolerance, _NEGLIGIBLE_GAIN)
