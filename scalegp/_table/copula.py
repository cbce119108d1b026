"""How a table's columns go together: a Gaussian copula, with each column's own values."""

import numpy as np
from scipy.special import ndtr, ndtri

# In standard errors. A smaller correlation is taken for chance.
_CLEAR = 3.0
_LEAST_VARIANCE = 1e-4
_GROUP_ROWS = 8


class Copula:
    """Of complete features X (n, D). `owners` (D,) are their columns, which the first d stand for.

    Attributes:
        scores: (n, d), the normal scores of the ranks, with ties in random order.
        correlation: (d, d), of those.
    """

    def __init__(self, X: np.ndarray, owners: np.ndarray, rng: np.random.Generator) -> None:
        values = X[:, : owners.max() + 1]
        order = np.lexsort([rng.random(values.shape), values], axis=0)
        self._sorted = np.take_along_axis(X, order[:, owners], 0)
        self._owners = owners
        self.scores = ndtri((order.argsort(0) + 0.5) / len(X))
        products = self.scores.T @ self.scores / (np.square(self.scores[:, 0]).sum() or 1)
        products[abs(products) < _CLEAR / np.sqrt(len(X))] = 0
        np.fill_diagonal(products, 1)
        variances, axes = np.linalg.eigh(products)
        self.correlation = axes * variances.clip(_LEAST_VARIANCE) @ axes.T

    def features(self, scores: np.ndarray) -> np.ndarray:
        """(m, D) at scores (m, d). The features of one column all come from one row."""
        count = len(self._sorted)
        ranks = (count * ndtr(scores)).astype(int).clip(max=count - 1)
        return np.take_along_axis(self._sorted, ranks[:, self._owners], 0)

    def draws(self, count: int, amounts: list[int], rng: np.random.Generator) -> np.ndarray:
        """Made-up rows (count, D), whose values are evenly spread over each column's own.

        Among the features `amounts`, a value that few rows share is the mean of several.
        """
        root = np.linalg.cholesky(self.correlation)
        ranks = (rng.standard_normal((count, len(root))) @ root.T).argsort(0).argsort(0)
        rows = self.features(ndtri((ranks + 0.5) / count))
        for feature in amounts:
            own = np.sort(self._sorted[:, feature])
            first, last = (own.searchsorted(rows[:, feature], side) for side in ("left", "right"))
            groups = np.arange(len(own)) * max(len(own) // _GROUP_ROWS, 1) // len(own)
            means = np.bincount(groups, own) / np.bincount(groups)
            is_rare = last - first < _GROUP_ROWS
            rows[is_rare, feature] = means[groups[first[is_rare]]]
        return rows
