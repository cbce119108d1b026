"""A space that is a list of the only points allowed."""

import numpy as np

from scalegp.bo._history import distinct, nearest_within
from scalegp.bo._polytope import Polytope
from scalegp.bo._space import Space


class Pool(Space):
    """The distinct ones among the numbers X (n, d) that meet the constraints of `whole`."""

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
