"""Predictions of the linear model in `weights.py` with whole folds of its rows left out.

Rows are taken out of the gram matrix. Once fewer rows are pending than there are weights, it is
cheaper to go on with their precision, as in `backends/_elimination.py` (Woodbury's identity):

    P = (I - Z Z') / sqrt(lam lam'),      P y = (y - mean) / lam,      Z = F^-1 a / sqrt(lam)

for the columns `a = [phi, h]` of each row, and the factor F of the weights' precision.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._evaluation.folds import Branch
from scalegp._numerics.linalg import solve_lower
from scalegp._runtime.memory import spans
from scalegp.backends._elimination import Precision, Predictions
from scalegp.backends._lowrank.precision import FLOAT32_ERROR
from scalegp.backends._lowrank.weights import LinearModel, RowSums, Weights

# So many rows go by their precision even with few weights, as small steps cost mostly overhead.
_FEW_ROWS = 256


class _Seen(NamedTuple):
    """Some rows under one posterior of the weights.

    Attributes:
        mean: (q,).
        root: (q, m), a root of the covariance that the weights give them.
        noise: (q,), `lam`.
        residual_variance: (q,), `t`.
    """

    mean: Tensor
    root: Tensor
    noise: Tensor
    residual_variance: Tensor


class HeldOutWeights:
    """For a model whose training rows are all in `data`."""

    def __init__(self, linear: LinearModel, data: Batch) -> None:
        self._linear = linear
        self._data = data

    def predict(self, trunk: Branch, fitted_gram: Tensor) -> Iterator[Predictions]:
        """The latent function at the predicted rows. `fitted_gram` is that of the model's sums."""
        # Those sums may hold the rounding of float32, which a subtraction would lay bare.
        gram = self._gram(np.arange(len(self._data.y)))
        if (gram - fitted_gram).norm() > FLOAT32_ERROR * gram.norm():
            raise ValueError(
                "These are not the training rows, with the noise_var that they were fitted with, "
                "so they cannot be left out. For held-out rows, use evaluate."
            )
        return self._descend(trunk, gram)

    def _gram(self, rows: np.ndarray) -> Tensor:
        size = self._linear.basis.size + self._linear.prior.trend.size + 1
        gram = self._data.y.new_zeros(size, size)
        for part in spans(len(rows), self._linear.chunk):
            sums = self._linear.chunk_sums(torch.float64, self._data.take(rows[part]))
            gram += RowSums(*sums).gram
        return gram

    def _descend(self, branch: Branch, gram: Tensor) -> Iterator[Predictions]:
        """`gram` still holds the branch's dropped rows."""
        gram = gram - self._gram(branch.dropped)
        if len(branch.pending) <= max(len(gram), _FEW_ROWS):
            yield from self._by_precision(branch, gram)
        elif branch.is_one_fold:
            yield from self._by_weights(branch.predicted, gram - self._gram(branch.predicted))
        else:
            for half in branch.halves():
                yield from self._descend(half, gram)

    def _seen(self, rows: np.ndarray, weights: Weights) -> _Seen:
        batch = self._data.take(rows)
        features = self._linear.basis.features(batch.X)
        columns = self._linear.columns(batch, features)[:, :-1]
        residual_variance = self._linear.basis.residual_variance(batch.X, features)
        noise, _ = self._linear.noise_terms(batch, residual_variance)
        root = solve_lower(weights.factor, columns.T).T
        return _Seen(columns @ weights.mean, root, noise, residual_variance)

    def _by_weights(self, rows: np.ndarray, gram: Tensor) -> Iterator[Predictions]:
        """At `rows`, which `gram` does not hold."""
        weights = Weights(gram, self._linear.n_with_prior)
        for part in spans(len(rows), self._linear.chunk):
            seen = self._seen(rows[part], weights)
            variance = seen.root.square().sum(1) + seen.residual_variance
            yield Predictions(rows[part], seen.mean, variance)

    def _by_precision(self, branch: Branch, gram: Tensor) -> Iterator[Predictions]:
        """`gram` holds the branch's pending rows."""
        seen = self._seen(branch.pending, Weights(gram, self._linear.n_with_prior))
        scaled_root = seen.root / seen.noise[:, None]
        matrix = torch.diag(1 / seen.noise) - scaled_root @ scaled_root.T
        weights = (self._data.y[branch.pending] - seen.mean) / seen.noise
        precision = Precision.of(branch.pending, matrix, weights[:, None])
        to_latent = seen.residual_variance - seen.noise
        for rows, mean, variance in precision.predict(branch, self._data.y):
            yield Predictions(rows, mean, variance + to_latent[branch.pending.searchsorted(rows)])
