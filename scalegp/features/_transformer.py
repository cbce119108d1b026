"""Any scikit-learn transformer as a feature map, which then takes the place of the kernel."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from torch import Tensor

from scalegp._runtime.memory import chunk_rows, spans
from scalegp.kernels._mapped import transformed


class Transformer(BaseEstimator):
    """A fitted copy of `transformer`, which is `transformer_`."""

    kernel_ = None

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(self, X: Any, y: Any = None) -> Self:
        self._names = list(X.columns) if isinstance(X, pd.DataFrame) else None
        inputs = np.asarray(X, float)
        self.transformer_ = clone(self.transformer).fit(self._named(inputs), y)
        self._n_features_out = self.transform(inputs[:2]).shape[1]
        return self

    def _named(self, X: np.ndarray) -> Any:
        return X if self._names is None else pd.DataFrame(X, columns=self._names)

    def transform(self, X: Any) -> np.ndarray:
        return transformed(self.transformer_, self._named(np.asarray(X, float))).numpy()

    def _chunks(self, X: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """As for a `FeatureMap`."""
        for part in spans(len(X), chunk_rows(self._n_features_out)):
            yield part, transformed(self.transformer_, self._named(X[part]))
