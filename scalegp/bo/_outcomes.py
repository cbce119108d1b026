"""A model of one outcome, on a scale that suits a GP."""

from dataclasses import dataclass, replace

import numpy as np

from scalegp.bo._space import Space
from scalegp.bo._surrogate import Surrogate

# A loss is a penalty if it is the worst, and lies this many times the others' range beyond them.
_PENALTY_GAP = 8
_FEWEST_VALID = 3
# A logarithm is tried if the worst loss is this many times as far from the best as the median is.
_HEAVY_TAIL = 10


def are_penalties(losses: np.ndarray) -> np.ndarray:
    """Marks the losses (n,) that only stand for "this did not work", such as 1e9."""
    distinct = np.unique(losses[~np.isnan(losses)])
    if len(distinct) <= _FEWEST_VALID:
        return np.zeros(len(losses), bool)
    best, *_, worst_valid, worst = distinct
    return (losses == worst) & (worst - worst_valid > _PENALTY_GAP * (worst_valid - best))


@dataclass(frozen=True)
class Scale:
    """Takes losses to *gains*, which are standardised, and of which more is better.

    With an `origin`, a gain follows the logarithm of the loss's distance from there.
    """

    origin: float | None
    centre: float = 0.0
    unit: float = 1.0

    @classmethod
    def of(cls, losses: np.ndarray, origin: float | None) -> "Scale":
        warped = cls(origin).gains(losses)
        size = float(np.abs(warped).max()) or 1.0  # whose square might overflow
        return cls(origin, size * (warped / size).mean(), size * (warped / size).std() or size)

    def gains(self, losses: np.ndarray) -> np.ndarray:
        warped = losses if self.origin is None else np.log(losses - self.origin)
        return (-warped - self.centre) / self.unit

    def losses(self, gains: np.ndarray) -> np.ndarray:
        warped = -(gains * self.unit + self.centre)
        return warped if self.origin is None else np.exp(warped) + self.origin

    def log_jacobian(self, losses: np.ndarray) -> float:
        of_warp = 0.0 if self.origin is None else np.log(losses - self.origin).sum()
        return float(-of_warp - len(losses) * np.log(self.unit))


def _origins(losses: np.ndarray) -> list[float | None]:
    best, quartile, median, worst = np.quantile(np.unique(losses), [0, 0.25, 0.5, 1])
    if not worst - best > _HEAVY_TAIL * (median - best) or best - (quartile - best) >= best:
        return [None]
    # A positive loss that spans decades has its natural origin at 0.
    return [None, 0.0 if 0 < best < quartile / 2 else best - (quartile - best)]


@dataclass(frozen=True)
class Outcome:
    """A surrogate of its gains."""

    surrogate: Surrogate
    scale: Scale

    @classmethod
    def fit(cls, space: Space, U: np.ndarray, losses: np.ndarray, *, may_warp: bool) -> "Outcome":
        """To the losses (n,) that are not NaN, on whichever scale makes them most probable."""
        is_known = ~np.isnan(losses)
        U, losses = U[is_known], losses[is_known]
        scales = [Scale.of(losses, origin) for origin in (_origins(losses) if may_warp else [None])]
        fits = [cls(Surrogate.fit(space, U, scale.gains(losses)), scale) for scale in scales]
        return max(fits, key=lambda fit: fit.surrogate.score + fit.scale.log_jacobian(losses))

    def believing(self, U: np.ndarray) -> "Outcome":
        return replace(self, surrogate=self.surrogate.believing(U))

    def predicted(self, U: np.ndarray) -> np.ndarray:
        """The median loss (q,)."""
        return self.scale.losses(self.surrogate.moments(U)[0])
