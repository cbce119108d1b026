"""The exact GP's evidence and posterior (Rasmussen and Williams, 2006, sections 2.2, 2.7 and 5.4).

The covariance of y is `C = L L'`, and the trend's columns are H. With `Q R = L^-1 [H, y]`, R's last
diagonal entry is the length of the whitened residual. Let `basis = Q[:, :-1]`, `F' = R[:-1, :-1]`:

    restricted evidence = log N(y; H beta, C) - log |det F|
    d evidence = tr((A A' - C^-1) dC) / 2,      A = L^-T [basis, residual]

    explained = L^-1 k(X, x),      added = F^-1 h(x) - basis' explained
    mean = explained' residual + h(x)' beta
    variance = k(x, x) - |explained|^2 + |added|^2

A summand of the kernel has the same moments with its own k and h = 0, and the trend with k = 0. The
backend learns from the restricted evidence, in which the trend is integrated out (REML).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from scalegp._bases.fourier import PriorPaths, normal_like
from scalegp._numerics.linalg import (
    SMALLEST_PIVOT,
    Array,
    add_diagonal,
    cholesky,
    diagonal_of,
    gram_less_inverse,
    invert_lower,
    lower_product,
    mirror_lower,
    namespace,
    solve_lower,
    solve_lower_transposed,
    times_lower,
    try_cholesky,
)
from scalegp._numerics.optimize import Objective, Trace, fisher_scoring, lbfgs
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import require_matrix, spans
from scalegp._runtime.progress import Checkpoint, Tick, no_tick
from scalegp._table.rows import Batch, Rows, places_of
from scalegp._table.trend import Trend
from scalegp._validation.folds import Folds
from scalegp.backends._base import (
    Backend,
    Learned,
    Learner,
    Means,
    Paths,
    Posterior,
    State,
    log_density,
    trend_and_target,
)
from scalegp.backends._elimination import Precision, gathered
from scalegp.backends._problem import Prior, Problem
from scalegp.kernels._covariance import Covariance, Cross, Pullback

# Up to this many rows on the CPU, NumPy's cheaper calls gain more than torch's threads.
_ARRAYS_UP_TO = 400
_BAND_ROWS = {np: 160, torch: 256}
# Every part of a kernel keeps matrices of its own for its gradient. Beyond this many entries in
# all, it is evaluated a second time instead, so that memory does not grow with its parts.
_PULLBACKS_UP_TO = 10**7
# With so few rows, a new factor is quicker than extending the old one.
_REFACTORISED_UP_TO = 100
# The curvature is probed by steps of this size, on so many rows, for at most so many numbers.
_PROBE = 0.02
_PROBED_ROWS = 500
_MOST_PROBED = 40
_MOST_NEWTON_STEPS = 25
# The correlation of leave-one-out errors is measured among so many rows.
_CORRELATED_ROWS = 300


class TrendFit(NamedTuple):
    """The trend by generalised least squares. QR keeps the digits that a gram matrix loses.

    Attributes:
        projection: (n, p + 1), an orthonormal basis of `L^-1 H` and then the whitened residual.
        triangle: R, (p + 1, p + 1). Only its upper triangle has a meaning.
        log_evidence: At the best coefficients.
    """

    projection: np.ndarray
    triangle: np.ndarray
    log_evidence: float

    @classmethod
    def of(cls, factor: Array, columns: Array, trend: Trend) -> "TrendFit":
        """From L, and `[H, y]`."""
        n_rows, width = columns.shape
        # A prior on the coefficients is a row for each. The rows of zeros keep R square.
        whitened = np.zeros((n_rows + width, width), order="F")
        whitened[:n_rows] = on_host(solve_lower(factor, columns))
        if trend.has_prior:
            np.fill_diagonal(whitened[n_rows:-1], 1)
        packed, reflectors, *_ = lapack.dgeqrf(whitened)
        length = packed[width - 1, -1]
        projection = lapack.dorgqr(packed, reflectors)[0][:n_rows]
        projection[:, -1] *= length
        log_determinant = 2 * np.log(on_host(factor.diagonal())).sum()
        return cls(projection, packed[:width], log_density(length**2, log_determinant, n_rows))

    @property
    def restricted(self) -> float:
        """The log evidence with the trend integrated out."""
        return self.log_evidence - float(np.log(np.abs(self.triangle.diagonal()[:-1])).sum())


def _is_one_radial_kernel(covariance: Covariance) -> bool:
    factor = covariance.single_factor()
    return factor is not None and factor.profile.distance == "euclidean"


class ExactEvidence:
    """The algebra of some rows, at whatever values the prior's parameters have at each call."""

    def __init__(self, prior: Prior, data: Batch) -> None:
        self._prior = prior
        parts: list[Array] = [data.X, data.y, data.noise_var, data.filled("noise_share")]
        if data.X.is_cpu and len(data.y) <= _ARRAYS_UP_TO and prior.covariance.takes_arrays:
            parts = [part.numpy() for part in parts]
        self._X, y, self._known_noise, self._shares = parts
        xp = namespace(y)
        self._columns = xp.column_stack([prior.trend(self._X), y])
        self._bands = spans(len(y), _BAND_ROWS[xp])

    def _noise(self) -> float:
        return math.exp(self._prior.noise.value.item())

    def factorise(self, pullbacks: list[Pullback] | None = None) -> tuple[Array, float]:
        """L, and its jitter. The pullback of each band of K is added to any `pullbacks`."""
        X, covariance = self._X, self._prior.covariance
        matrix = namespace(X).empty((len(X), len(X)), dtype=X.dtype, device=X.device)
        for part in self._bands:
            so_far = X[: part.stop]
            if pullbacks is None:
                with torch.no_grad():
                    band = covariance.matrix(X[part] if part.start else so_far, so_far)
            else:
                band, pull_back = covariance.band(so_far, part.start)
                pullbacks.append(pull_back)
            matrix[part, : part.stop] = band
        diagonal = diagonal_of(matrix)
        diagonal += self._noise() * self._shares + self._known_noise
        return cholesky(matrix)

    def value(self) -> float:
        """The restricted log evidence."""
        factor, _ = self.factorise()
        return TrendFit.of(factor, self._columns, self._prior.trend).restricted

    def with_gradient(self, vector: ParameterVector) -> tuple[float, np.ndarray]:
        """The same, and its gradient in the entries of `vector`."""
        X, covariance = self._X, self._prior.covariance
        n_entries = covariance.n_parts * len(X) ** 2
        keeps_pullbacks = n_entries <= _PULLBACKS_UP_TO or _is_one_radial_kernel(covariance)
        kept: list[Pullback] = []
        factor, _ = self.factorise(kept if keeps_pullbacks else None)
        fit = TrendFit.of(factor, self._columns, self._prior.trend)
        projection = namespace(X).asarray(fit.projection, device=X.device)
        # An entry below the diagonal stands for its mirror image too, so it is not halved.
        by_matrix = gram_less_inverse(solve_lower_transposed(factor, projection), factor)
        del factor
        by_diagonal = diagonal_of(by_matrix)
        by_diagonal /= 2

        gradient = np.zeros(vector.size)
        pairs = [(self._prior.noise.value, self._noise() * (by_diagonal @ self._shares))]
        for place, part in enumerate(self._bands):
            by_band = by_matrix[part, : part.stop]
            if keeps_pullbacks:
                pairs += kept[place](by_band)
            else:
                _, pull_back = covariance.band(X[: part.stop], part.start)
                gradient += vector.gradient(*zip(*pull_back(by_band), strict=True))
        return fit.restricted, gradient + vector.gradient(*zip(*pairs, strict=True))


def require_dense(n_rows: int, device: torch.device, copies: int) -> None:
    """Refuse an exact GP if `copies` of its matrix would not fit."""
    require_matrix(
        n_rows,
        n_rows,
        copies=copies,
        what=f"The exact backend on {n_rows:,} rows",
        remedy='Use backend="auto", or one that scales: "vecchia", "svgp", "vfe" or "rff".',
        device=device,
    )


def _diagonal(inverse: Tensor, of_trend: Tensor) -> Tensor:
    """Of the precision, from its roots."""
    parts = spans(len(inverse), _BAND_ROWS[torch])
    return sum((inverse[part].square().sum(0) for part in parts), -of_trend.square().sum(0))


class DensePosterior(Posterior):
    """The exact posterior. It keeps the training rows and their n x n factor."""

    def __init__(self, prior: Prior, data: Batch, factor: Tensor, jitter: float) -> None:
        self.prior = prior
        self.data = data
        self.factor = factor
        self.jitter = jitter
        self.count = len(data.y)
        fit = TrendFit.of(factor, trend_and_target(prior, data), prior.trend)
        # A flat prior has no scale, so it cannot be integrated out.
        self.log_evidence = fit.restricted if prior.trend.has_prior else fit.log_evidence
        triangle = torch.from_numpy(np.triu(fit.triangle)).to(factor)
        self._trend_factor = triangle[:-1, :-1].T
        self.coefficients = solve_lower_transposed(self._trend_factor, triangle[:-1, -1:])[:, 0]
        projection = torch.from_numpy(fit.projection).to(factor)
        self._basis, self._residual = projection[:, :-1], projection[:, -1]
        # `C^-1 (y - H beta)`, which weighs the training rows' covariances in the mean.
        self.weights = solve_lower_transposed(factor, self._residual[:, None])[:, 0]

    @classmethod
    def condition(cls, prior: Prior, data: Batch) -> "DensePosterior":
        require_dense(len(data.y), data.X.device, copies=3)
        factor, jitter = ExactEvidence(prior, data).factorise()
        return cls(prior, data, torch.as_tensor(factor), jitter)

    @property
    def width(self) -> int:
        return self.count

    def mean(self, X: Tensor) -> Tensor:
        return self._mean(X, self.prior.covariance.matrix(X, self.data.X))

    def _mean(self, X: Tensor, cross: Tensor) -> Tensor:
        return cross @ self.weights + self.prior.trend(X) @ self.coefficients

    def _parts(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean (..., q), and `explained` (..., q, n) and `added` (..., q, p) at each point."""
        shape = X.shape[:-1]
        flat = X.reshape(-1, X.shape[-1])
        cross = self.prior.covariance.matrix(flat, self.data.X)
        explained = solve_lower(self.factor, cross.T).T
        trend = solve_lower(self._trend_factor, self.prior.trend(flat).T).T
        added = trend - explained @ self._basis
        mean = self._mean(flat, cross)
        return mean.reshape(shape), explained.unflatten(0, shape), added.unflatten(0, shape)

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, explained, added = self._parts(X)
        unconditioned = self.prior.covariance.diagonal(X)
        return mean, unconditioned - explained.square().sum(-1) + added.square().sum(-1)

    @cached_property
    def _arrays(self) -> tuple[Cross, tuple[np.ndarray, ...]] | None:
        """The kernel at the training rows, and what `_parts` reads, if NumPy can take them."""
        covariance = self.prior.covariance
        if not (self.factor.is_cpu and covariance.takes_arrays):
            return None
        trend_root = invert_lower(self._trend_factor)
        parts = self.weights, self.coefficients, trend_root, self._basis
        return covariance.against(self.data.X.numpy()), tuple(part.numpy() for part in parts)

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._arrays is None:
            return None
        to_rows, (weights, coefficients, trend_root, basis) = self._arrays
        cross, trend = to_rows(X), self.prior.trend(X)
        explained = solve_lower(self.factor.numpy(), cross.T).T
        added = trend @ trend_root.T - explained @ basis
        variance = self.prior.covariance.diagonal(X) - np.vecdot(explained, explained)
        return cross @ weights + trend @ coefficients, variance + np.vecdot(added, added)

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, explained, added = self._parts(X)
        unconditioned = self.prior.covariance.matrix(X, X)
        return mean, unconditioned - explained @ explained.mT + added @ added.mT

    def coefficient_covariance(self) -> Tensor:
        return torch.cholesky_inverse(self._trend_factor)

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        trend = self.prior.trend(X)
        means = [trend @ self.coefficients]
        variances = [solve_lower(self._trend_factor, trend.T).square().sum(0)]
        for summand in self.prior.covariance.summands():
            cross = summand.matrix(X, self.data.X)
            explained = solve_lower(self.factor, cross.T)
            added = self._basis.T @ explained
            means.append(cross @ self.weights)
            variances.append(
                summand.diagonal(X) - explained.square().sum(0) + added.square().sum(0)
            )
        return torch.stack(means, 1), torch.stack(variances, 1)

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """A prior draw, plus the posterior mean given the rows less that draw (Matheron's rule)."""
        prior = self.prior
        data = self.data
        unconditioned = PriorPaths(prior.covariance, data.X, n_samples, rng)
        observed = unconditioned.observed(data.X, prior.noise_of(data) + self.jitter, rng)
        # The error in the trend's coefficients, whitened.
        trend_error = normal_like(data.X, (prior.trend.size, n_samples), rng)
        coefficients = solve_lower_transposed(self._trend_factor, trend_error)
        coefficients += self.coefficients[:, None]
        residual = self._residual[:, None] - solve_lower(self.factor, observed)
        weights = solve_lower_transposed(self.factor, residual - self._basis @ trend_error)

        def draw(X: Tensor) -> Tensor:
            update = prior.covariance.matrix(X, data.X) @ weights
            return unconditioned(X) + update + prior.trend(X) @ coefficients

        return draw

    @property
    def training_rows(self) -> Batch:
        return self.data

    def precision_roots(self, places: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """A and B, at these rows or at all, with `A'A - B'B` as in `_precision`."""
        if places is None:
            require_dense(self.count, self.factor.device, copies=2)
            inverse = invert_lower(self.factor)
        else:
            require_dense(self.count, self.factor.device, copies=3)
            units = np.zeros((self.count, len(places)))
            units[places, np.arange(len(places))] = 1
            inverse = solve_lower(self.factor, torch.from_numpy(units).to(self.factor))
        return inverse, self._basis.T @ inverse

    @cached_property
    def _own_precisions(self) -> Tensor:
        return _diagonal(*self.precision_roots())

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """From the diagonal of `C^-1`, less what estimating the trend takes (Dubrule, 1983)."""
        if rows is None:
            return self.data.y - self.weights / self._own_precisions, 1 / self._own_precisions
        places = places_of(rows, self.data)
        variance = 1 / _diagonal(*self.precision_roots(places))
        return self.data.y[places] - self.weights[places] * variance, variance

    def without(self, folds: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        """By Schur complements of one precision matrix, as in `_elimination.py`."""
        inverse, of_trend = self.precision_roots()
        own = vars(self)["_own_precisions"] = _diagonal(inverse, of_trend)
        noise = self.prior.noise_of(self.data) + self.jitter
        found = []
        for held in map(np.flatnonzero, folds):
            band = times_lower(inverse[:, held].T, inverse) - of_trend[:, held].T @ of_trend
            root = invert_lower(cholesky(band[:, held])[0])
            side, whitened = root @ band, root @ self.weights[held]
            variance = 1 / (own - side.square().sum(0)).clamp_min(SMALLEST_PIVOT * own)
            errors = (self.weights - whitened @ side) * variance
            errors[held], variance[held] = whitened @ root, root.square().sum(0)
            found.append((self.data.y - errors, variance - noise))
        return found

    def n_independent_errors(self) -> float:
        """`n^2 / |R|^2` (Satterthwaite, 1946). Their correlations R are those of the precision."""
        places = np.random.default_rng(0).permutation(self.count)[:_CORRELATED_ROWS]
        inverse, of_trend = self.precision_roots(places)
        precision = inverse.T @ inverse - of_trend.T @ of_trend
        squares = precision.square() / precision.diagonal().outer(precision.diagonal())
        pairs = squares[tuple(np.triu_indices(len(places), 1))].nan_to_num().clamp(0, 1)
        return self.count / (1 + (self.count - 1) * float(pairs.mean().nan_to_num()))

    def _precision(self) -> Precision:
        """`C^-1` less what estimating the trend takes, so that every fold estimates its own."""
        inverse, of_trend = self.precision_roots()
        matrix = mirror_lower(lower_product(inverse, inverse))
        matrix.addmm_(of_trend.T, of_trend, alpha=-1)
        return Precision.of(np.arange(self.count), matrix, self.weights[:, None])

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        require_dense(self.count, self.factor.device, copies=5)
        trunk = folds.trunk(predicted)
        mean, variance = gathered(self._precision().within(trunk).predict(trunk, data.y))
        return mean, variance - self.prior.noise_of(data.take(predicted)) - self.jitter

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        weights = solve_lower_transposed(self.factor, solve_lower(self.factor, Y))
        return lambda X: self.prior.covariance.matrix(X, self.data.X) @ weights

    def given(self, data: Batch) -> "DensePosterior":
        return self.condition(self.prior, data)

    def update(self, rows: Rows) -> "DensePosterior":
        """Extends the factor in O(n^2) a row, unless the new rows need more jitter."""
        n_rows = self.count + rows.count
        require_dense(n_rows, self.factor.device, copies=3)
        new = rows.load()
        data = self.data.join(new)
        if n_rows <= _REFACTORISED_UP_TO:
            return self.given(data)
        # The factor becomes [[L, 0], [side, corner]].
        band = self.prior.covariance.matrix(new.X, data.X)
        side = solve_lower(self.factor, band[:, : self.count].T).T
        noise = self.prior.noise_of(new) + self.jitter
        unconditioned = add_diagonal(band[:, self.count :], noise)
        corner = try_cholesky(unconditioned - side @ side.T, scale=unconditioned.diagonal())
        if corner is None:
            return self.condition(self.prior, data)
        # Column-major, as LAPACK's own factors are, so that solves need no copy.
        factor = self.factor.new_zeros(n_rows, n_rows).T
        factor[: self.count, : self.count] = self.factor
        factor[self.count :, : self.count] = side
        factor[self.count :, self.count :] = corner
        return DensePosterior(self.prior, data, factor, self.jitter)

    def state(self) -> dict[str, Tensor]:
        return self.data.tensors()


def _tolerance(n_rows: int) -> float:
    """In nats. Small problems are cheap to solve precisely; on large ones a nat is nothing."""
    return max(1e-4, min(1e-7 * n_rows**2, 1e-4 * n_rows))


def _objective(
    prior: Prior, data: Batch, vector: ParameterVector, checkpoint: Checkpoint
) -> Objective:
    evidence = partial(ExactEvidence(prior, data).with_gradient, vector)
    return checkpoint.remembering("exact evidence", prior.with_hyperprior(vector, evidence))


def maximise_exact(
    prior: Prior,
    data: Batch,
    checkpoint: Checkpoint,
    *,
    max_iter: int,
    tolerance: float | None = None,
    tick: Tick = no_tick,
) -> Trace:
    """Maximise the evidence of `data` from the prior's current values, to `tolerance` nats."""
    vector = prior.vector(len(data.y))
    if not vector.size:
        return Trace()
    objective = _objective(prior, data, vector, checkpoint)
    tolerance = tolerance or _tolerance(len(data.y))
    return lbfgs(objective, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


def _guessed_curvature(
    prior: Prior, rows: Batch, vector: ParameterVector, n_rows: int
) -> np.ndarray:
    """Minus the second derivatives (p, p) of the objective of `n_rows`, from those of a few."""
    evidence = partial(ExactEvidence(prior, rows).with_gradient, vector)
    point = vector.get()
    _, gradient = evidence()
    falls = []
    for unit in np.eye(vector.size):
        step = _PROBE * (1 if (point + _PROBE * unit <= vector.upper).all() else -1)
        vector.set(point + step * unit)
        falls.append((gradient - evidence()[1]) / step)
    vector.set(point)
    values, vectors = np.linalg.eigh(np.add(falls, np.transpose(falls)) / 2)
    of_all_rows = (vectors * np.abs(values)) @ vectors.T * n_rows / len(rows.y)
    return of_all_rows + prior.hyperprior_information(vector)


class ExactLearner(Learner):
    is_exact = True

    def __init__(self, backend: Backend, max_iter: int, problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend
        self._max_iter = max_iter

    def is_slow(self, prior: Prior) -> bool:
        return self.problem.rows.count > self.problem.tuning.exact_is_quick_up_to

    def start_score(self, prior: Prior) -> Callable[[], float]:
        return ExactEvidence(prior, self.problem.data).value

    def _by_newton(self, prior: Prior) -> Trace | None:
        """L-BFGS spends most of its steps on learning a curvature that a few rows give cheaply.

        None if that does not apply, or has not converged in a few steps.
        """
        problem = self.problem
        n_rows = problem.rows.count
        vector = prior.vector(n_rows)
        if not self.is_slow(prior) or not 0 < vector.size <= _MOST_PROBED:
            return None
        few = problem.sample.take(slice(_PROBED_ROWS))
        curvature = _guessed_curvature(prior, few, vector, n_rows)
        objective = _objective(prior, problem.data, vector, problem.checkpoint)
        trace = fisher_scoring(
            lambda: (vector.get(), *objective(), curvature),
            vector,
            max_iter=min(self._max_iter, _MOST_NEWTON_STEPS),
            tolerance=_tolerance(n_rows) / 2,
            tick=self.tick,
            is_guess=True,
        )
        return trace if trace.converged else None

    def learn(self, prior: Prior) -> Learned:
        problem = self.problem
        loose = problem.harmless_loss * problem.rows.count
        if not loose and (trace := self._by_newton(prior)):
            return Learned(prior, self._backend, trace)
        trace = maximise_exact(
            prior,
            problem.data,
            problem.checkpoint,
            max_iter=self._max_iter,
            tolerance=loose,
            tick=self.tick,
        )
        return Learned(prior, self._backend, trace)


@dataclass(kw_only=True, eq=False, repr=False)
class Exact(Backend):
    """The exact GP, by Cholesky factorisation and L-BFGS. O(n^3) time and O(n^2) memory.

    Rows with equal inputs are pooled, which changes no result; n counts the distinct ones.

    Args:
        max_iter: The most L-BFGS iterations.
        error_bars: `"local"` if a fit chose those, so that its `backend_` reproduces it. The
            model's own `error_bars=` overrides this.
        stretch: The factor on every std, by which a fit allowed for its hyperparameters' own
            uncertainty. Its kernel and noise include it, and local error bars keep it.
    """

    name = "exact"
    _keeps_rows = True

    max_iter: int = 200

    @property
    def _pooling(self) -> str:
        return "equal"

    def _check(self, problem: Problem) -> None:
        self._require_counts("max_iter")
        learns = problem.optimize or problem.noise is None
        require_dense(problem.rows.count, problem.scaling.device, copies=6 if learns else 3)

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        return ExactLearner(self, self.max_iter, problem, tick)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        return DensePosterior.condition(learned.prior.frozen(), problem.data)

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return DensePosterior.condition(prior, Batch(**state))
