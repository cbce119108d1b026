"""The points that a search may propose. Each is a row of units, one for each parameter."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.stats import qmc

from scalegp.bo._parameters import Categorical, Parameter

_MOST_LISTED = 20_000
_FEW_STEPS = 20
_USUAL_INITIAL = 10
_MOST_INITIAL = 15
_COLUMNS_MOVED = 20  # with many inputs, moving them all would seldom improve on a leader


def sobol(width: int, count: int, seed: int | np.random.Generator) -> np.ndarray:
    """`count` points, rounded up to a power of two, at which the sequence is balanced."""
    return qmc.Sobol(width, seed=seed).random_base2((count - 1).bit_length())


class Space:
    """Every combination of the parameters' values.

    Attributes:
        is_category: Marks the categories (d,).
        is_continuous: Marks the parameters (d,) that take any value in a range.
        is_fine: Marks those and the ranges of many steps, along which a gradient can be followed.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        self.width = len(parameters)
        self.is_category = np.array([isinstance(one, Categorical) for one in parameters])
        self._counts = np.array([one._count for one in parameters], float)
        self.is_continuous = np.isinf(self._counts)
        self.is_fine = ~self.is_category & (self._counts > _FEW_STEPS)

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

    def _unrounded(self, U: np.ndarray) -> np.ndarray:
        pairs = zip(self.parameters, U.T, strict=True)
        return np.column_stack([parameter._from_unit(shares) for parameter, shares in pairs])

    def decode(self, U: np.ndarray) -> np.ndarray:
        """The numbers (n, d) that are allowed, and nearest to U (n, d)."""
        pairs = zip(self.parameters, self._unrounded(U).T, strict=True)
        return np.column_stack([parameter._rounded(values) for parameter, values in pairs])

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
        if math.prod(self._counts.tolist()) > _MOST_LISTED:
            return None
        values = [one._values(np.arange(one._count)) for one in self.parameters]
        return np.stack(np.meshgrid(*values, indexing="ij"), -1).reshape(-1, self.width)

    @cached_property
    def listed(self) -> np.ndarray | None:
        """All its points, if it has few enough to score each one."""
        X = self._combinations()
        return None if X is None else self.encode(X)

    def slacks(self, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a local search from (n, d): what must be at least 0, and what must be 0; (n, k)."""
        return U[:, :0], U[:, :0]
