"""The points that a search may propose. Each is a row of units, one for each parameter."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.spatial import KDTree
from scipy.stats import qmc

from scalegp._numerics.grid import label_rows
from scalegp.bo._parameters import Categorical, Fidelity, Parameter, Real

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


def sobol(width: int, count: int, seed: int | np.random.Generator) -> np.ndarray:
    """`count` points, rounded up to a power of two, at which the sequence is balanced."""
    return qmc.Sobol(width, seed=seed).random_base2((count - 1).bit_length())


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
        self._counts = np.array([one._count for one in parameters], float)
        self.is_continuous = np.isinf(self._counts)
        self.is_fine = ~self.is_category & (self._counts > _FEW_STEPS)
        places = [place for place, one in enumerate(parameters) if isinstance(one, Fidelity)]
        self.fidelity = places[0] if places else None
        self.n_fidelities = int(self._counts[places[0]]) if places else 1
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
        """(n,), over that of a real run."""
        fidelity: Any = self.parameters[self.fidelity or 0]
        costs = [1.0] if self.fidelity is None else list(fidelity.costs.values())[::-1]
        return np.log(np.divide(costs, costs[0]))[self.sources(U).astype(int)]

    def as_real(self, U: np.ndarray) -> np.ndarray:
        """The same points (n, d), at the real fidelity."""
        return U + np.outer(self.sources(U), np.arange(self.width) == self.fidelity)

    @property
    def n_initial(self) -> int:
        """How many runs to spread evenly before a model leads, unless the user says.

        Few parameters need fewer than the usual number. A level that is not tried now may never
        be, so the largest category can ask for more.
        """
        n_levels = int(self._counts[self.is_category].max(initial=0))
        return max(min(2 * self.width + 2, _USUAL_INITIAL), min(n_levels, _MOST_INITIAL))

    def encode(self, X: np.ndarray) -> np.ndarray:
        """The units (n, d) of numbers (n, d)."""
        pairs = zip(self.parameters, X.T, strict=True)
        return np.column_stack([parameter._to_unit(values) for parameter, values in pairs])

    def unrounded(self, U: np.ndarray) -> np.ndarray:
        pairs = zip(self.parameters, U.T, strict=True)
        return np.column_stack([parameter._from_unit(shares) for parameter, shares in pairs])

    def decode(self, U: np.ndarray) -> np.ndarray:
        """The numbers (n, d) that are allowed, and nearest to U (n, d)."""
        pairs = zip(self.parameters, self.unrounded(U).T, strict=True)
        X = np.column_stack([parameter._rounded(values) for parameter, values in pairs])
        X[:, list(self.held)] = list(self.held.values())
        return X

    def snap(self, U: np.ndarray) -> np.ndarray:
        """A point of the space near each of U (n, d). Those that have none are dropped."""
        return self.encode(self.decode(U))

    def holds(self, X: np.ndarray) -> np.ndarray:
        """Whether numbers (n, d) meet its constraints, give or take a rounding."""
        return np.ones(len(X), bool)

    def from_cube(self, shares: np.ndarray) -> np.ndarray:
        """Units for points (n, d) of the unit cube, in which each level has an equal share."""
        U = shares.copy()
        U[:, self.is_category] = np.floor(U[:, self.is_category] * self._counts[self.is_category])
        return U

    def spread(self, count: int, seed: int | np.random.Generator) -> np.ndarray:
        """About so many points, of which any first few are evenly spread."""
        return self.snap(self.from_cube(sobol(self.width, count, seed)))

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

    def _combinations(self) -> np.ndarray | None:
        """As numbers, if they are few."""
        counts = [1 if place in self.held else count for place, count in enumerate(self._counts)]
        if math.prod(map(float, counts)) > _MOST_LISTED:
            return None
        values = [
            [self.held[place]] if place in self.held else one._values(np.arange(one._count))
            for place, one in enumerate(self.parameters)
        ]
        return np.stack(np.meshgrid(*values, indexing="ij"), -1).reshape(-1, self.width)

    @cached_property
    def listed(self) -> np.ndarray | None:
        """All its points, if it has few enough to score each one."""
        X = self._combinations()
        return None if X is None else self.encode(X)

    def slacks(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a local search from (n, d): what must be at least 0, and what must be 0; (n, k)."""
        return U[:, :0], U[:, :0]


class Linear(NamedTuple):
    """k constraints: `A` (k, d), `low` and `high` (k,), and each one's name in messages."""

    A: np.ndarray
    low: np.ndarray
    high: np.ndarray
    names: list[str]


class Polytope(Space):
    """The points with `low <= A x <= high`, in the user's units. There must be some."""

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
        self._names = " and ".join(linear.names)
        if self._corner(np.zeros(self.width)) is None:
            raise ValueError(
                f"The feasible set is empty: no point within the bounds and on the steps meets "
                f"{self._names}. Loosen a constraint, or widen a range."
            )

    def holding(self, held: dict[int, float]) -> Self:
        part = super().holding(held)
        is_held, numbers = np.isin(range(self.width), list(held)), np.zeros(self.width)
        numbers[list(held)] = list(held.values())
        part._lowest = np.where(is_held, numbers, self._lowest)
        part._highest = np.where(is_held, numbers, self._highest)
        part._spans, part._spacings = self._spans * ~is_held, self._spacings * ~is_held
        if part._corner(np.zeros(self.width)) is None:
            raise ValueError(f"With these settings fixed, no point meets {self._names}.")
        return part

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
        X[:, self._is_involved] = self.unrounded(U)[:, self._is_involved]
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
        sums = self.unrounded(U) @ self._A.T
        moves = self._A[:, self.is_fine].any(axis=1)
        is_equality = self._low == self._high
        above = (sums - self._low)[:, moves & ~is_equality & np.isfinite(self._low)]
        below = (self._high - sums)[:, moves & ~is_equality & np.isfinite(self._high)]
        return np.hstack([above, below]), (sums - self._low)[:, moves & is_equality]


class Pool(Space):
    """The only points allowed: the distinct X (n, d) that meet the constraints of `whole`."""

    def __init__(self, whole: Space, X: np.ndarray) -> None:
        super().__init__(whole.parameters)
        self._whole = whole
        if isinstance(whole, Polytope):
            X = X[whole.meets_exactly(X)]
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
        assert self.listed is not None
        found = nearest_within(self.listed, U)
        rows = np.full(len(U), -1)
        rows[found[found >= 0]] = np.flatnonzero(found >= 0)
        # Of several equal points, the search reports just one.
        return rows[nearest_within(U, U)]

    def decode(self, U: np.ndarray) -> np.ndarray:
        """Exactly as they were given."""
        return self.X[self.rows_of(U)]

    def holds(self, X: np.ndarray) -> np.ndarray:
        return self._whole.holds(X)

    def spread(self, count: int, seed: int | np.random.Generator) -> np.ndarray:
        assert self.listed is not None
        return self.listed[np.random.default_rng(seed).permutation(len(self.X))[:count]]
