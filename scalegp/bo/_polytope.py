"""A space with linear constraints on its parameters: `low <= A x <= high`, in the user's units."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from scalegp.bo._parameters import Parameter, Real
from scalegp.bo._space import Space

# As shares of the most that a constraint's sum can vary. The second is for settings that were told.
_EXACT = 1e-11
_ROUNDING = 0.005
_MOST_SWEEPS = 200
_CORNERS = 8


class Linear(NamedTuple):
    """k constraints: `A` (k, d), `low` and `high` (k,), and each one's name in messages."""

    A: np.ndarray
    low: np.ndarray
    high: np.ndarray
    names: list[str]


class Polytope(Space):
    """It refuses constraints that no point meets."""

    def __init__(self, parameters: list[Parameter], linear: Linear) -> None:
        super().__init__(parameters)
        ranges = [one if isinstance(one, Real) else Real(0, one._count) for one in parameters]
        self._lowest = np.array([one.low for one in ranges], float)
        self._highest = np.array([one._rounded(np.array(one.high, float)) for one in ranges])
        self._spacings = np.array([one._spacing or 0 for one in ranges], float)
        self._spans = self._highest - self._lowest
        reach = np.abs(linear.A) @ self._spans
        reach = np.where(reach > 0, reach, 1)
        self._A = linear.A / reach[:, None]
        self._low, self._high = linear.low / reach, linear.high / reach
        self._is_involved = np.asarray(linear.A.any(axis=0))
        if self._corner(np.zeros(self.width)) is None:
            raise ValueError(
                f"The feasible set is empty: no point within the bounds and on the steps meets "
                f"{' and '.join(linear.names)}. Loosen a constraint, or widen a range."
            )

    def _corner(self, direction: np.ndarray) -> np.ndarray | None:
        """The numbers (d,) that lie farthest in a direction, if there are any."""
        is_stepped = self._spacings > 0
        units = np.where(is_stepped, self._spacings, np.where(self._spans > 0, self._spans, 1))
        at_lowest = self._A @ self._lowest
        sums = LinearConstraint(self._A * units, self._low - at_lowest, self._high - at_lowest)
        box = Bounds(0, self._spans / units + 1e-9)
        found = milp(direction, integrality=is_stepped, bounds=box, constraints=sums).x
        return None if found is None else self._lowest + units * found

    def _excess(self, X: np.ndarray) -> np.ndarray:
        sums = X @ self._A.T
        return sums - sums.clip(self._low, self._high)

    def _meets(self, X: np.ndarray, tolerance: float) -> np.ndarray:
        return np.abs(self._excess(X)).max(1) <= tolerance

    def holds(self, X: np.ndarray) -> np.ndarray:
        return self._meets(X, _ROUNDING)

    def meets_exactly(self, X: np.ndarray) -> np.ndarray:
        return self._meets(X, 100 * _EXACT)

    def _project(self, X: np.ndarray, is_free: np.ndarray) -> None:
        """Move the free columns of X (n, d) onto each constraint in turn, within their ranges."""
        rows = np.arange(len(X))
        for _ in range(_MOST_SWEEPS):
            before = X[rows]
            part = before.copy()
            for a, low, high in zip(self._A, self._low, self._high, strict=True):
                sums = part @ a
                pull = (sums.clip(low, high) - sums)[:, None] * a * is_free * self._spans**2
                has_room = np.where(pull > 0, part < self._highest, part > self._lowest)
                shares = has_room @ ((a * is_free * self._spans) ** 2)
                part += pull * has_room / shares.clip(1e-300)[:, None]
                part = part.clip(self._lowest, self._highest)
            X[rows] = part
            rows = rows[(part != before).any(axis=1) & ~self._meets(part, _EXACT / 1e4)]
            if not len(rows):
                return

    def snap(self, U: np.ndarray) -> np.ndarray:
        """Steps are rounded one parameter at a time, and the others make up for each."""
        X = self.decode(U)
        X[:, self._is_involved] = self._unrounded(U)[:, self._is_involved]
        X = X.clip(self._lowest, self._highest)
        is_free = self._is_involved.copy()
        self._project(X, is_free)
        for column in np.flatnonzero(self._is_involved & (self._spacings > 0)):
            X[:, column] = self.parameters[column]._rounded(X[:, column])
            is_free[column] = False
            self._project(X, is_free)
        return self.encode(X[self._meets(X, _EXACT)])

    def spread(self, count: int, seed: int | np.random.Generator) -> np.ndarray:
        """Projection leaves most points on a face, so many are then drawn towards another."""
        rng = np.random.default_rng(seed)
        points = super().spread(count, rng)
        if len(points) < count / 8:
            corners = [self._corner(rng.normal(size=self.width)) for _ in range(_CORNERS)]
            points = np.vstack([points, self.snap(self.encode(np.array(corners)))])
        X = self.decode(points)
        shares = rng.uniform(-0.2, 0.5, (len(X), 1)).clip(0) * self._is_involved
        return np.vstack([self.snap(self.encode(X + shares * (rng.permutation(X) - X))), points])

    @cached_property
    def listed(self) -> np.ndarray | None:
        X = self._combinations()
        return None if X is None else self.encode(X[self.meets_exactly(X)])

    def slacks(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = self._unrounded(U) @ self._A.T
        moves = self._A[:, self.is_fine].any(axis=1)
        is_equality = self._low == self._high
        above = (sums - self._low)[:, moves & ~is_equality & np.isfinite(self._low)]
        below = (self._high - sums)[:, moves & ~is_equality & np.isfinite(self._high)]
        return np.hstack([above, below]), (sums - self._low)[:, moves & is_equality]
