"""Predictions from the Gaussian over the weights `w = [v, beta]` of `weights.py`.

    mean(x) = a' E[w],     variance(x) = a' Cov[w] a + t(x),     a = [phi(x), h(x)]

To leave folds out, rows are taken out of the gram matrix. Once fewer rows are pending than there
are weights, it is cheaper to go on with their precision, as in `backends/_elimination.py`
(Woodbury's identity):

    P = (I - Z Z') / sqrt(lam lam'),      P y = (y - mean) / lam,      Z = F^-1 a / sqrt(lam)

for the columns `a = [phi, h]` of each row, and the factor F of the weights' precision.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import normal_like
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import invert_lower, solve_lower, times_lower_transposed
from scalegp._runtime.memory import require_matrix, spans
from scalegp._table.rows import ArrayRows, Batch, Rows
from scalegp._validation.folds import Branch, Folds
from scalegp.backends._base import NOT_TRAINING_ROWS, Means, Paths, Posterior, State
from scalegp.backends._elimination import Precision, Predictions, gathered
from scalegp.backends._lowrank.weights import FLOAT32_ERROR, LinearModel, RowSums, Weights
from scalegp.kernels._covariance import Cross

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


class WeightPosterior(Posterior):
    """Its size does not depend on the number of rows."""

    _most_leverage = np.inf

    def __init__(self, linear: LinearModel, sums: RowSums) -> None:
        self.linear = linear
        self.sums = sums
        self.prior = linear.prior
        self.count = int(sums.n_rows)
        weights = Weights(sums.gram, linear.n_with_prior)
        self._mean = weights.mean
        self._root = invert_lower(weights.factor)  # their covariance is `root' root`
        self.coefficients = weights.mean[linear.basis.size :]
        self.log_evidence = weights.evidence(sums, restricted=False)

    @property
    def width(self) -> int:
        return len(self._mean)

    def _features_and_columns(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """`phi` and `[phi, h]`."""
        features = self.linear.basis.features(X)
        return features, torch.cat([features, self.prior.trend(X)], -1)

    def _mean_at(self, X: Tensor, columns: Tensor) -> Tensor:
        return columns @ self._mean

    def mean(self, X: Tensor) -> Tensor:
        _, columns = self._features_and_columns(X)
        return self._mean_at(X, columns)

    def _moments(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of `columns @ w`."""
        variance = times_lower_transposed(columns, self._root).square().sum(-1)
        return columns @ self._mean, variance

    def _parts(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, columns = self._features_and_columns(X)
        _, variance = self._moments(columns)
        return self._mean_at(X, columns), variance, self.linear.basis.residual_variance(X, features)

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, of_weights, residual_variance = self._parts(X)
        return mean, of_weights + residual_variance

    def _has_basis_of(self, other: "WeightPosterior") -> bool:
        ours, theirs = self.linear.basis.state(), other.linear.basis.state()
        return all(torch.equal(*map(torch.as_tensor, (ours[key], theirs[key]))) for key in ours)

    def marginals_beside(self, others: Sequence[Self], X: Tensor) -> tuple[Tensor, Tensor]:
        """If they have the same basis, they share the features."""
        if not all(map(self._has_basis_of, others)):
            return super().marginals_beside(others, X)
        features, columns = self._features_and_columns(X)
        means = torch.stack([each._mean_at(X, columns) for each in (self, *others)], -1)
        variances = torch.stack([each._moments(columns)[1] for each in (self, *others)], -1)
        return means, variances + self.linear.basis.residual_variance(X, features)[..., None]

    def parts(self, X: Tensor) -> Tensor:
        """(3, n) at many points (n, d): the mean, the weights' variance, and the residual one."""
        found = X.new_empty(3, len(X))
        for part in spans(len(X), self.linear.chunk):
            found[:, part] = torch.stack(self._parts(X[part]))
        return found

    @cached_property
    def _quick(self) -> tuple[Cross, np.ndarray] | None:
        """The kernel at the inducing points, and what whitens it."""
        basis = self.linear.basis
        if isinstance(basis, NystromBasis) and basis.points.is_cpu and basis.target.takes_arrays:
            return basis.target.against(basis.points.numpy()), basis.whitener.numpy()
        return None

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._quick is None:
            return None
        cross, whitener = self._quick
        features = cross(X) @ whitener.T
        columns = np.concatenate([features, self.prior.trend(X)], 1)
        root = columns @ self._root.numpy().T
        variance = self.prior.covariance.diagonal(X)
        residual_variance = np.maximum(variance - np.vecdot(features, features), 0)
        return columns @ self._mean.numpy(), np.vecdot(root, root) + residual_variance

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        features, columns = self._features_and_columns(X)
        root = times_lower_transposed(columns, self._root)
        covariance = root @ root.mT
        approximated = self.linear.basis.target
        if approximated is not None:
            covariance = covariance + (approximated.matrix(X, X) - features @ features.mT)
        return self._mean_at(X, columns), covariance

    def coefficient_covariance(self) -> Tensor:
        root = self._root[:, self.linear.basis.size :]
        return root.T @ root

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Each term has its own part of the columns, and of the residual variance."""
        basis = self.linear.basis
        trend = self.prior.trend(X)
        no_features = X.new_zeros(len(X), basis.size)
        trend_mean, trend_variance = self._moments(torch.cat([no_features, trend], 1))
        means = [trend_mean]
        variances = [trend_variance]
        for share in basis.shares(self.prior.covariance.summands(), X):
            mean, variance = self._moments(torch.cat([share.features, torch.zeros_like(trend)], 1))
            means.append(mean)
            variances.append(variance + share.residual_variance)
        return torch.stack(means, 1), torch.stack(variances, 1)

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """Drawn weights, plus a draw of the part of the prior that the features miss."""
        normal = normal_like(self._mean, (self.width, n_samples), rng)
        errors = self._root.T @ normal
        residual_paths = self.linear.basis.residual_paths(n_samples, rng)

        def draw(X: Tensor) -> Tensor:
            features, columns = self._features_and_columns(X)
            mean = self._mean_at(X, columns)[:, None]
            return mean + columns @ errors + residual_paths(X, features)

        return draw

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """From each row's leverage, as in linear regression."""
        assert rows is not None
        mean, of_weights, residual_variance = self.parts(rows.X)
        noise, charged = self.linear.noise_terms(rows, residual_variance)
        leverage = (of_weights / noise).clamp_max(self._most_leverage)
        if leverage.max() > 1.01 or len(rows.y) > self.count:
            raise ValueError(NOT_TRAINING_ROWS)
        shrinkage = (1 - leverage).clamp_min(1e-12)
        return rows.y - (rows.y - mean) / shrinkage, noise / shrinkage + charged

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        # Each halving of the folds keeps a gram matrix.
        require_matrix(
            self.width,
            self.width,
            copies=8 + self.count.bit_length(),
            what=f"hold_out with {self.width:,} weights",
            remedy="Use a smaller basis.",
            device=data.X.device,
        )
        weights = HeldOutWeights(self.linear, data)
        return gathered(weights.predict(folds.trunk(predicted), self.sums.gram))

    @property
    def has_finite_rank(self) -> bool:
        return self.linear.basis.target is None

    @property
    def missed_nats(self) -> float:
        """What the variance that the basis misses costs the bound, for each row."""
        return float(self.sums.residual_variance) / (2 * self.count)

    def evidence_gap(self) -> float | None:
        """From the upper bound of Titsias (2014), which adds `sum t` to every row's noise."""
        if self.has_finite_rank or self.linear.absorbs:
            return None
        size = self.linear.n_with_prior
        residual_variance = float(self.sums.residual_variance)
        misfit = Weights(self.sums.gram, size).misfit
        noisier_misfit = Weights(self.sums.gram / (1 + residual_variance), size).misfit
        return (residual_variance + misfit - noisier_misfit) / 2

    def pulls(self, rows: Batch, Y: Tensor) -> Tensor:
        """The sums (m, c) of `phi y / lam` for each column of Y (n, c): all that its mean needs."""
        basis = self.linear.basis
        pulls = Y.new_zeros(basis.size, Y.shape[1])
        for part in spans(len(Y), self.linear.chunk):
            batch = rows.take(part)
            features = basis.features(batch.X)
            noise, _ = self.linear.noise_terms(batch, basis.residual_variance(batch.X, features))
            pulls += features.T @ (Y[part] / noise[:, None])
        return pulls

    def means_of(self, pulls: Tensor) -> Means:
        weights = self._root.T @ (self._root @ pulls)
        return lambda X: self.linear.basis.features(X) @ weights

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        return self.means_of(self.pulls(rows, Y))

    def given(self, data: Batch) -> "WeightPosterior":
        return WeightPosterior(self.linear, self.linear.sums(ArrayRows.of(data), torch.float64))

    def update(self, rows: Rows) -> "WeightPosterior":
        added = self.linear.sums(rows, torch.float64)
        total = RowSums(*(old + new for old, new in zip(self.sums, added, strict=True)))
        return WeightPosterior(self.linear, total)

    def state(self) -> State:
        return self.linear.basis.state() | self.sums._asdict() | {"absorbs": self.linear.absorbs}
