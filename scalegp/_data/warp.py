"""`transform=`: the map from a positive or bounded y to a scale on which it is a GP."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from scalegp._data.rows import Batch, Rows, Sums

# The square of its exponential is still finite.
_LARGEST_LOG = 300.0


@dataclass(frozen=True)
class Warp:
    """`kind` is "log", "logit", "sqrt", or a power above 0 and at most 1.

    A power's inverse takes all that is negative to 0, so that 0 has a chance of its own.
    """

    kind: str | float

    @property
    def power(self) -> float | None:
        if isinstance(self.kind, str):
            return 0.5 if self.kind == "sqrt" else None
        return self.kind

    @property
    def is_exponential(self) -> bool:
        return self.kind == "log"

    @property
    def highest(self) -> float:
        return 1.0 if self.kind == "logit" else np.inf

    def forward(self, y: np.ndarray) -> np.ndarray:
        if self.power is not None:
            return y**self.power
        return np.log(y) if self.is_exponential else special.logit(y)

    def inverse(self, g: np.ndarray) -> np.ndarray:
        if self.power is not None:
            return g.clip(0) ** (1 / self.power)
        return np.exp(g.clip(max=_LARGEST_LOG)) if self.is_exponential else special.expit(g)

    def log_slope(self, y: np.ndarray) -> np.ndarray:
        """Of `forward`, for y strictly inside its range."""
        if self.power is not None:
            return np.log(self.power) + (self.power - 1) * np.log(y)
        return -np.log(y) if self.is_exponential else -np.log(y) - np.log1p(-y)

    def check(self, y: np.ndarray) -> None:
        if self.power is not None:
            is_wrong, needs, remedy = y < 0, "values from 0", 'transform="auto" or None'
        elif self.is_exponential:
            is_wrong, needs, remedy = y <= 0, "values above 0", 'transform="sqrt" if y has zeros'
        else:
            is_wrong, needs = (y <= 0) | (y >= 1), "shares strictly between 0 and 1"
            remedy = 'likelihood="binomial" for counts of successes, or divide percentages by 100'
        if is_wrong.any():
            raise ValueError(
                f"transform={self.kind!r} needs {needs}, but y holds {y[is_wrong][0]:g}. "
                f"Use {remedy}."
            )

    def __call__(self, rows: Batch) -> Batch:
        """Raw rows with their targets transformed. Under a power, a 0 is censored."""
        y = rows.y.numpy()
        self.check(y)
        if not y.all():
            rows = rows._replace(censored=rows.filled("censored").where(rows.y > 0, -1.0))
        return rows._replace(y=torch.from_numpy(self.forward(y)))

    def _totals(self, rows: Batch) -> Sums:
        y = rows.y.numpy()
        self.check(y)
        is_exact = (y > 0) & (rows.filled("censored").numpy() == 0)
        log_jacobian = self.log_slope(y[is_exact]).sum()
        return (torch.from_numpy(np.array([log_jacobian, np.sum(y == 0)])),)

    def survey(self, rows: Rows) -> tuple[float, int]:
        """Check the rows. Returns the summed `log_slope` of exact ones, and how many are 0."""
        (totals,) = rows.map_add(self._totals, 2**15)
        return float(totals[0]), int(totals[1])
