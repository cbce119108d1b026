"""The points that a search may propose.

A point is a row of *numbers* X, which are the values of the ranges and the positions of the levels;
or a row of *units* U, which run from 0 to 1 for a range and stay as they are for a category.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.spatial import KDTree
from scipy.stats import qmc

from scalegp._numerics.grid import label_rows
from scalegp.bo._parameters import Categorical, Fidelity, Integer, Parameter, Real

_SAME_POINT = 1e-9
_MOST_LISTED = 20_000
_FEW_STEPS = 20
_USUAL_INITIAL = 10
_MOST_INITIAL = 15
_COLUMNS_MOVED = 20  # with many inputs, moving them all would seldom improve on a leader
# As shares of the most that a constraint's sum can vary. The second is for settings that were told.
_EXACT = 1e-11
_ROUNDING = 0.005
_MOST_SWEEPS = 200
_CORNERS = 8
_DIGITS = 12  # of a value on a step
_FLOAT32_ROUNDING = 1e-7


def visits(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How many times (m,) each of `points` (m, d) stands `among` those (n, d)."""
    return KDTree(among).query_ball_point(points, _SAME_POINT, return_length=True)


def nearest_within(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where (m,) each of `points` (m, d) stands `among` those (n, d), or else -1."""
    distances, rows = KDTree(among).query(points, distance_upper_bound=_SAME_POINT)
    return np.where(np.isfinite(distances), rows, -1)


def without(candidates: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    return candidates[nearest_within(candidates, excluded) < 0] if len(excluded) else candidates


def distinct(points: np.ndarray) -> np.ndarray:
    """In the order of their first rows."""
    if not len(points):
        return points
    _, first_rows = np.unique(label_rows(points + 0.0), return_index=True)
    return points[np.sort(first_rows)]


class Space:
    """Every combination of the parameters' values.

    Attributes:
        counts: How many values (d,) each parameter has.
        is_category: Marks the categories (d,).
        is_continuous: Marks the parameters (d,) that take any value in a range.
        is_fine: Marks those and the ranges of many steps, along which a gradient can be followed.
        fidelity: The place of any such parameter.
        held: The numbers of those that are held, by their places.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        self.width = len(parameters)
        self.is_category = np.array([isinstance(one, Categorical) for one in parameters])
        ranges = [
            one if isinstance(one, Real) else Integer(0, len(one.levels) - 1) for one in parameters
        ]
        self._low, self._high, self._spacings, self.counts = np.array(
            [(one.low, one.high, one._spacing, one._count) for one in ranges], float
        ).T
        self._is_log = np.array([one.log for one in ranges], bool)
        self.is_continuous = np.isinf(self.counts)
        self.is_fine = ~self.is_category & (self.counts > _FEW_STEPS)

        # What maps to 0 and 1. Steps reach half a step further, so that all get equal shares.
        first = self._low - self._spacings / 2
        length = np.where(self.is_continuous, 0, self.counts) * self._spacings
        last = np.where(length > 0, first + length, self._high)
        first = np.where(self._is_log, np.maximum(first, self._low / 2), first)
        self._origin, end = np.where(self.is_category, [[0], [1]], self._warped([first, last]))
        self._extent = end - self._origin

        places = [place for place, one in enumerate(parameters) if isinstance(one, Fidelity)]
        self.fidelity = places[0] if places else None
        self.n_fidelities = int(self.counts[places[0]]) if places else 1
        self.held: dict[int, float] = {}

    def holding(self, held: dict[int, float]) -> Self:
        """The part of it in which some parameters, by their places, have these numbers."""
        part = copy.copy(self)
        vars(part).pop("listed", None)
        part.held = held
        part.is_fine = self.is_fine & ~np.isin(range(self.width), list(held))
        return part

    def sources(self, U: np.ndarray) -> np.ndarray:
        """(n,): 0 for a real run, and from 1 up for the other fidelities."""
        if self.fidelity is None:
            return np.zeros(len(U))
        return self.n_fidelities - 1 - U[:, self.fidelity]

    def log_costs(self, U: np.ndarray) -> np.ndarray:
        """(n,), over that of a real run. There must be a fidelity."""
        fidelity: Any = self.parameters[self.fidelity or 0]
        costs = np.array(list(fidelity.costs.values()))
        return np.log(costs / costs[-1])[U[:, self.fidelity].astype(int)]

    def as_real(self, U: np.ndarray) -> np.ndarray:
        """The same points (n, d), at the real fidelity."""
        return U + np.outer(self.sources(U), np.arange(self.width) == self.fidelity)

    @property
    def n_initial(self) -> int:
        """How many runs to spread evenly before a model leads, unless the user says.

        Few parameters need fewer than the usual number. A level that is not tried now may never
        be, so the largest category can ask for more.
        """
        n_levels = int(self.counts[self.is_category].max(initial=0))
        return max(min(2 * self.width + 2, _USUAL_INITIAL), min(n_levels, _MOST_INITIAL))

    def _warped(self, X: Any) -> np.ndarray:
        return np.log(X, out=np.array(X, float), where=self._is_log)

    def encode(self, X: np.ndarray) -> np.ndarray:
        """The units (n, d) of numbers (n, d)."""
        return (self._warped(X) - self._origin) / np.where(self._extent > 0, self._extent, 1)

    def unrounded(self, U: np.ndarray) -> np.ndarray:
        """The inverse of `encode`."""
        X = self._origin + U * self._extent
        return np.exp(X, out=X, where=self._is_log)

    def _rounded(self, X: np.ndarray) -> np.ndarray:
        """The nearest numbers (n, d) that lie in the ranges, on the steps and where held."""
        is_stepped = self._spacings > 0
        steps = np.rint((X - self._low) / np.where(is_stepped, self._spacings, 1))
        on_steps = self._low + steps.clip(0, self.counts - 1) * self._spacings
        # Without the last digit's error, so that three steps of 0.1 are 0.3.
        size = np.maximum(abs(self._low), abs(self._high)).clip(1e-280)
        shift = 10 ** (_DIGITS - np.ceil(np.log10(size))).clip(0)
        X = np.where(is_stepped, np.rint(on_steps * shift) / shift, X).clip(self._low, self._high)
        X[:, list(self.held)] = list(self.held.values())
        return X

    def decode(self, U: np.ndarray) -> np.ndarray:
        """The numbers (n, d) that are allowed, and nearest to U (n, d)."""
        return self._rounded(self.unrounded(U))

    def snap(self, U: np.ndarray) -> np.ndarray:
        """A point of the space near each of U (n, d). Those that have none are dropped."""
        return self.encode(self.decode(U))

    def are_within(self, X: np.ndarray) -> np.ndarray:
        """Whether each number (n, d) lies within its range."""
        slack = _FLOAT32_ROUNDING * np.abs(X)
        return (X + slack >= self._low) & (X - slack <= self._high)

    def holds(self, X: np.ndarray, tolerance: float = _ROUNDING) -> np.ndarray:
        """Whether numbers (n, d) meet its constraints, by default give or take a rounding."""
        return np.ones(len(X), bool)

    def from_cube(self, shares: np.ndarray) -> np.ndarray:
        """Units for points (n, d) of the unit cube, in which each level has an equal share."""
        return np.where(self.is_category, np.floor(shares * (self._high + 1)), shares)

    def spread(self, count: int, seed: int | np.random.Generator) -> np.ndarray:
        """About so many points, of which any first few are evenly spread."""
        # The sequence is balanced at a power of two.
        shares = qmc.Sobol(self.width, seed=seed).random_base2((count - 1).bit_length())
        return self.snap(self.from_cube(shares))

    def around(self, leaders: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """About so many points, at several distances from the `leaders` (m, d)."""
        near = leaders[rng.integers(len(leaders), size=count)]
        is_moved = rng.random(near.shape) < max(_COLUMNS_MOVED / self.width, 0.1)
        steps = np.where(is_moved, rng.standard_normal(near.shape), 0)
        moved = (near + steps * 10 ** rng.uniform(-3.5, -0.5, (count, 1))).clip(0, 1)
        # A step that small would never change a level, or a parameter of a few values.
        is_redrawn = (rng.random(near.shape) < 1 / (self.width + 1)) & ~self.is_fine
        redrawn = self.from_cube(rng.random(near.shape))
        return self.snap(np.where(is_redrawn, redrawn, np.where(self.is_category, near, moved)))

    @cached_property
    def listed(self) -> np.ndarray | None:
        """All its points, if it has few enough to score each one."""
        counts = np.where(np.isin(range(self.width), list(self.held)), 1, self.counts)
        if (size := math.prod(counts.tolist())) > _MOST_LISTED:
            return None
        # A point's place in the list is a numeral, with a digit for each parameter.
        steps = np.arange(size)[:, None] // (size / counts.cumprod()) % counts
        X = self._rounded(self._low + steps * self._spacings)
        return self.encode(X[self.holds(X, 100 * _EXACT)])

    def slacks(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a local search from (n, d): what must be at least 0, and what must be 0; (n, k)."""
        return U[:, :0], U[:, :0]


class Polytope(Space):
    """The points at which each sum `A x` (k,) lies within its `limits` (k, 2). There must be some.

    `names` stands for those constraints in messages.
    """

    def __init__(
        self, parameters: list[Parameter], A: np.ndarray, limits: np.ndarray, names: str
    ) -> None:
        super().__init__(parameters)
        self._lowest, self._highest = self._low, self._rounded(self._high[None])[0]
        reach = np.abs(A) @ self._spans
        reach = np.where(reach > 0, reach, 1)
        self._A, (self._least, self._most) = A / reach[:, None], limits.T / reach
        self._is_involved, self._names = np.asarray(A.any(axis=0)), names
        if self._corner(np.zeros(self.width)) is None:
            raise ValueError(
                f"The feasible set is empty: no point within the bounds and on the steps meets "
                f"{names}. Loosen a constraint, or widen a range."
            )

    def holding(self, held: dict[int, float]) -> Self:
        part = super().holding(held)
        part._lowest, part._highest = part._rounded(np.array([self._low, self._high]))
        if part._corner(np.zeros(self.width)) is None:
            raise ValueError(f"With these settings fixed, no point meets {self._names}.")
        return part

    @property
    def _spans(self) -> np.ndarray:
        return self._highest - self._lowest

    @property
    def _is_stepped(self) -> np.ndarray:
        return (self._spacings > 0) & ~self.is_category & (self._spans > 0)

    def _corner(self, direction: np.ndarray) -> np.ndarray | None:
        """The numbers (d,) that lie farthest in a direction, if there are any."""
        is_stepped, spans = self._is_stepped, self._spans
        units = np.where(is_stepped, self._spacings, np.where(spans > 0, spans, 1))
        at_lowest = self._A @ self._lowest
        sums = LinearConstraint(self._A * units, self._least - at_lowest, self._most - at_lowest)
        box = Bounds(0, spans / units + 1e-9)
        found = milp(direction, integrality=is_stepped, bounds=box, constraints=sums).x
        return None if found is None else self._lowest + units * found

    def holds(self, X: np.ndarray, tolerance: float = _ROUNDING) -> np.ndarray:
        sums = X @ self._A.T
        return np.abs(sums - sums.clip(self._least, self._most)).max(1) <= tolerance

    def _project(self, X: np.ndarray, is_free: np.ndarray) -> None:
        """Move the free columns of X (n, d) onto each constraint in turn, within their ranges."""
        rows, spans = np.arange(len(X)), self._spans
        for _ in range(_MOST_SWEEPS):
            before = X[rows]
            part = before.copy()
            for a, low, high in zip(self._A, self._least, self._most, strict=True):
                sums = part @ a
                pull = (sums.clip(low, high) - sums)[:, None] * a * is_free * spans**2
                has_room = np.where(pull > 0, part < self._highest, part > self._lowest)
                shares = has_room @ ((a * is_free * spans) ** 2)
                part += pull * has_room / shares.clip(1e-300)[:, None]
                part = part.clip(self._lowest, self._highest)
            X[rows] = part
            rows = rows[(part != before).any(axis=1) & ~self.holds(part, _EXACT / 1e4)]
            if not len(rows):
                return

    def snap(self, U: np.ndarray) -> np.ndarray:
        """Steps are rounded one parameter at a time, and the others make up for each."""
        X = np.where(self._is_involved, self.unrounded(U), self.decode(U))
        X = X.clip(self._lowest, self._highest)
        is_free = self._is_involved.copy()
        self._project(X, is_free)
        for column in np.flatnonzero(self._is_involved & self._is_stepped):
            X[:, column] = self._rounded(X)[:, column]
            is_free[column] = False
            self._project(X, is_free)
        return self.encode(X[self.holds(X, _EXACT)])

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

    def slacks(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = self.unrounded(U) @ self._A.T
        moves = self._A[:, self.is_fine].any(axis=1)
        is_equality = self._least == self._most
        above = (sums - self._least)[:, moves & ~is_equality & np.isfinite(self._least)]
        below = (self._most - sums)[:, moves & ~is_equality & np.isfinite(self._most)]
        return np.hstack([above, below]), (sums - self._least)[:, moves & is_equality]


class Pool(Space):
    """The only points allowed: the distinct X (n, d) that lie within `whole`."""

    listed: np.ndarray

    def __init__(self, whole: Space, X: np.ndarray) -> None:
        super().__init__(whole.parameters)
        self._whole = whole
        X = X[whole.are_within(X).all(axis=1) & whole.holds(X, 100 * _EXACT)]
        if not len(X):
            raise ValueError(
                "The feasible set is empty: none of the candidates lies within the ranges and "
                "meets the constraints."
            )
        self.X = distinct(X)
        self.listed = self.encode(self.X)

    def holding(self, held: dict[int, float]) -> Self:
        part = super().holding(held)
        part.X = self.X[np.isclose(self.X[:, list(held)], list(held.values()), 1e-9, 0).all(1)]
        if not len(part.X):
            raise ValueError("None of the candidates has these fixed settings.")
        part.listed = self.encode(part.X)
        return part

    def rows_of(self, U: np.ndarray) -> np.ndarray:
        """The position (n,) of each of some points among the candidates, or else -1."""
        found = nearest_within(self.listed, U)
        rows = np.full(len(U), -1)
        rows[found[found >= 0]] = np.flatnonzero(found >= 0)
        # Of several equal points, the search reports just one.
        return rows[nearest_within(U, U)]

    def decode(self, U: np.ndarray) -> np.ndarray:
        """Exactly as they were given."""
        return self.X[self.rows_of(U)]

    def holds(self, X: np.ndarray, tolerance: float = _ROUNDING) -> np.ndarray:
        return self._whole.holds(X, tolerance)

    def spread(self, count: int, seed: int | np.random.Generator) -> np.ndarray:
        return self.listed[np.random.default_rng(seed).permutation(len(self.X))[:count]]
