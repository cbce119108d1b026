"""Kernel PCA (Schölkopf, Smola and Müller, 1998), on features Phi (n, M) whose mean row is m.

Phi' Phi - n m m' = V diag(eigenvalues) V',   and the scores of x are   V' (phi(x) - m).
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch.nn.functional import pad

from scalegp._data import arrays
from scalegp._runtime import arguments
from scalegp.features._choice import fitted_map
from scalegp.features._gram import leading_eigenpairs, lower_gram


class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Principal components in a kernel's feature space.

    Args:
        kernel: As for `KernelRidge`.
        n_components: How many to keep.
        features: As for `KernelRidge`.
        random_state: Seeds the landmarks of `"auto"`.

    Attributes:
        eigenvalues_: Of the centred kernel matrix, largest first.
        features_: The fitted feature map.
    """

    def __init__(
        self,
        kernel: Any = None,
        n_components: int = 2,
        *,
        features: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.features = features
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Find the components of inputs (n, d), in one pass."""
        count = arguments.check_count("n_components", self.n_components)
        inputs = arrays.check_inputs(self, X, reset=True, geographic=False)
        n_rows = len(inputs)
        self.features_ = fitted_map(self, X, y, n_rows)

        # With a column of ones, the gram matrix's last row holds the sums of the features.
        chunks = self.features_._chunks(inputs)
        gram = lower_gram(pad(values, (0, 1), value=1) for _, values in chunks)
        self._centre = gram[-1, :-1] / n_rows
        centred_gram = gram[:-1, :-1] - n_rows * self._centre.outer(self._centre)

        eigenvalues, self._axes = leading_eigenpairs(centred_gram, count, "n_components")
        self.eigenvalues_ = eigenvalues.numpy()
        self._n_features_out = count
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The scores (n, n_components) of inputs (n, d)."""
        check_is_fitted(self, "eigenvalues_")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        scores = np.empty((len(X), self._n_features_out))
        for part, values in self.features_._chunks(X):
            scores[part] = ((values - self._centre) @ self._axes).numpy()
        return scores
