"""What the feature maps share. Each is a map phi with `phi(x)' phi(z)` close to `k(x, z)`."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._data import arrays
from scalegp._data.rows import Rows
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime import arguments
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.threads import serial_blas
from scalegp.features._binding import bind_to_rows
from scalegp.kernels._covariance import Covariance


class FeatureMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features whose dot products approximate a kernel."""

    kernel: Any
    n_features: int
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @abstractmethod
    def _make_basis(self, covariance: Covariance, rows: Rows, seed: int) -> Basis:
        """The basis for a kernel, given the standardised training rows."""

    def _strata(self, y: Any, n_rows: int) -> np.ndarray | None:
        """The group (n,) of each row, if the map has a use for y."""
        return None

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Draw the map for inputs (n, d). Nothing is optimised."""
        arguments.check_count("n_features", self.n_features)
        seed = arguments.draw_seed(self.random_state)
        X = arrays.check_inputs(self, X, reset=True, geographic=False)
        with torch.no_grad(), serial_blas():
            strata = self._strata(y, len(X))
            bound = bind_to_rows(self, self.kernel, X, strata, seed)
            self._scaling = bound.scaling
            self._basis = self._make_basis(bound.covariance, bound.rows, seed)
        self.kernel_ = bound.covariance.describe()
        self._n_features_out = min(self._basis.size, self._most_features())
        return self

    def _most_features(self) -> int:
        return self._basis.size

    def _features(self, X: Tensor) -> Tensor:
        """The features (n, size) of standardised inputs (n, d)."""
        return self._basis.features(X)

    def _chunks(self, X: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """The features of checked inputs (n, d), a few rows at a time, and which rows."""
        for part in spans(len(X), chunk_rows(self._basis.size)):
            with torch.no_grad():
                standardised = self._scaling.encode(as_tensor(X[part]))
                features = self._features(standardised)
            yield part, features

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The features (n, size) of inputs (n, d)."""
        check_is_fitted(self, "kernel_")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        remedy = "Transform fewer rows at a time."
        require_matrix(len(X), self._n_features_out, copies=1, what="The features", remedy=remedy)
        result = np.empty((len(X), self._n_features_out), np.result_type(X, np.float32))
        for part, features in self._chunks(X):
            torch.from_numpy(result[part]).copy_(features)
        return result
