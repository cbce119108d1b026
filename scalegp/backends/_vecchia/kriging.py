"""Universal kriging from given neighbours, with one trend for all of them (Cressie, 1993, 3.4).

With the weights w of simple kriging on the neighbours N, and the trend's estimate beta and F:

    missed = h(x) - H_N' w
    mean = w'y_N + missed' beta,      variance = that of simple kriging + |F^-1 missed|^2

A summand k of the kernel is kriged alone with the neighbours' whole covariance C (Matheron):

    w = C^-1 k(N, x),      mean = w'(y_N - H_N beta)
    variance = k(x, x) - w' k(N, x) + |F^-1 H_N' w|^2

Deep in a gap the nearest rows all lie on one shore, and change to another all at once. So a point
blends the results from the neighbours of each corner a of its triangle in a fixed lattice:

    mean(x) = sum_a w_a(x) mean(x | N_a),      and likewise the variance

The weights w are barycentric, and fall to 0 where a corner is dropped. The lattice's spacing grows
with the distance from the rows, in powers of two, between which the result is blended too. Points
that share a corner share its factorisation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from scalegp._numerics.grid import label_rows
from scalegp._numerics.linalg import SMALLEST_PIVOT, solve_lower, with_jitter
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.rows import Batch
from scalegp.backends._base import trend_and_target
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia import likelihood
from scalegp.backends._vecchia.likelihood import Evidence
from scalegp.backends._vecchia.neighbours import Neighbourhood

# The compiled route hands over a few factors at a time, which pays only if they are this large.
_COMPILED_FACTORS_FROM = 64
# Up to this many rows, sets of points have much the same neighbours and can share their work.
_FEW_ROWS = 2000
MOST_AXES = 3
# A point is deep in a gap if its nearest neighbour is over this share of the way to its farthest.
# Beside a straight shore, that is some five rows' spacings out, and seams show from ten.
DEEP_RATIO = 0.65
# The spacing, as a share of the distance to that farthest neighbour. On satellite temperatures and
# on made-up holes, anything from 0.25 to 1 leaves the error as it is without blending.
_SPACING = 0.7
_CORNERS_AT_ONCE = 16
_POINTS_AT_ONCE = 256


def weighted_sums(table: Tensor, neighbours: np.ndarray, weights: Tensor) -> Tensor:
    """`sum_j weights[i, j] * table[neighbours[i, j]]`, (q, c)."""
    rows = torch.from_numpy(neighbours).to(table.device).clamp_min(0)
    if weights.requires_grad:
        # Torch 2.4 cannot differentiate `embedding_bag` in its weights alone.
        return (weights[:, None] @ table[rows])[:, 0]
    return embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


class Estimate(NamedTuple):
    """Predictions at q points, in internal units.

    Attributes:
        mean: (q,).
        variance: (q,), of the latent function, with the trend's share.
        weights: (q, k), of simple kriging.
        trend_root: (q, p), a root of the covariance that the trend adds.
    """

    mean: Tensor
    variance: Tensor
    weights: Tensor
    trend_root: Tensor


class Kriging:
    """Predicts from the rows `data`, at the prior's present parameters."""

    def __init__(self, prior: Prior, data: Batch, evidence: Evidence) -> None:
        self.prior = prior
        self.data = data
        self.evidence = evidence
        self._columns = trend_and_target(prior, data)
        self._typical_variance = likelihood.typical_variance(prior, data)
        self._in_torch = likelihood.TorchSolver(prior, data)
        self._quickest: likelihood.TorchSolver | likelihood.CompiledSolver = self._in_torch
        if likelihood.is_compiled(prior, data):
            self._quickest = likelihood.CompiledSolver(prior, data)

    def _with_jitter(self, solve: Callable[[Any, float], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The results of `solve(points, jitter)`, of which the last is each point's `min_pivot`.

        Only the points that need more jitter than the evidence's get it.
        """
        found = solve(slice(None), self.evidence.jitter)

        def attempt(more_jitter: float) -> Sequence[Tensor] | None:
            nonlocal found
            if more_jitter:
                (singular,) = torch.where(found[-1] <= SMALLEST_PIVOT)
                again = solve(singular.cpu().numpy(), self.evidence.jitter + more_jitter)
                pairs = zip(found, again, strict=True)
                found = [old.index_copy(0, singular, new) for old, new in pairs]
            return found if (found[-1] > SMALLEST_PIVOT).all() else None

        return with_jitter(attempt, self._typical_variance)[0]

    def _solve(self, X: Tensor, neighbours: np.ndarray) -> Sequence[Tensor]:
        """The `Solution` of simple kriging."""
        needs_gradient = X.requires_grad and torch.is_grad_enabled()
        solver = self._in_torch if needs_gradient else self._quickest
        return self._with_jitter(lambda at, jitter: solver.solve(X[at], neighbours[at], jitter))

    def whitened(self, neighbours: np.ndarray) -> tuple[Tensor, Tensor]:
        """The factor L (q, k, k) of each point's C, and `L^-1 [H, y]` (q, k, p + 1).

        C has the jitter that the point's whole prediction gets.
        """
        is_large = neighbours.shape[1] >= _COMPILED_FACTORS_FROM
        solver = self._quickest if is_large else self._in_torch
        factors, _ = self._with_jitter(lambda at, jitter: solver.factors(neighbours[at], jitter))
        return factors, solve_lower(factors, self._columns[neighbours])

    def at(self, X: Tensor, neighbours: np.ndarray) -> Estimate:
        """At points X (q, d), from the rows `neighbours` (q, k)."""
        return self._estimate(X, neighbours, *self._solve(X, neighbours)[:2])

    def beside(self, others: Sequence["Kriging"]) -> Callable[[Tensor, np.ndarray], list[Estimate]]:
        """`at`, for itself and for others that differ only in their rows' targets and noises."""
        every, solver = [self, *others], self._quickest
        if not (others and isinstance(solver, likelihood.CompiledSolver)):
            return lambda X, neighbours: [one.at(X, neighbours) for one in every]
        noises = torch.stack(
            [one.prior.noise_of(one.data) + one.evidence.jitter for one in every], 1
        )

        def at_each(X: Tensor, neighbours: np.ndarray) -> list[Estimate]:
            solved = zip(every, *solver.solve_each(X, neighbours, noises.numpy()), strict=True)
            return [
                one._estimate(X, neighbours, weights, variance)
                if (min_pivot > SMALLEST_PIVOT).all()
                else one.at(X, neighbours)
                for one, weights, variance, min_pivot in solved
            ]

        return at_each

    def _estimate(
        self, X: Tensor, neighbours: np.ndarray, weights: Tensor, variance: Tensor
    ) -> Estimate:
        kriged = weighted_sums(self._columns, neighbours, weights)
        missed = self.prior.trend(X) - kriged[:, :-1]
        mean = kriged[:, -1] + missed @ self.evidence.coefficients
        trend_root = solve_lower(self.evidence.trend_factor, missed.T).T
        return Estimate(mean, variance + trend_root.square().sum(1), weights, trend_root)


def _error_covariance(
    kriging: Kriging, X: Tensor, neighbours: np.ndarray, weights: Tensor
) -> Tensor:
    """`K(X, X) - W K(N, X) - K(X, N) W' + W C W'` for sets X (b, q, d).

    N are the rows among their `neighbours` (b, q, k), and C is their covariance with noise.
    """
    n_sets, set_size, k = weights.shape
    slots, places = np.unique(neighbours.clip(0), return_inverse=True)
    places = places.reshape(-1, k)
    require_matrix(
        len(slots),
        len(places),
        copies=6,
        what=f"The covariance of {set_size:,} points",
        remedy="Pass fewer, or use sample_paths.",
    )
    rows = kriging.data.take(slots)
    matrix = kriging.prior.covariance.matrix
    noise = kriging.prior.noise_of(rows) + kriging.evidence.jitter
    # C is formed a few columns at a time, and W is applied to it as a sparse matrix.
    columns_of_WC = []
    for part in spans(len(slots), chunk_rows(len(slots))):
        columns = matrix(rows.X, rows.X[part])
        columns[part].diagonal().add_(noise[part])
        columns_of_WC.append(weighted_sums(columns, places, weights.flatten(0, 1)))
    index = torch.from_numpy(places).to(X.device).view(weights.shape)
    W = weights.new_zeros(n_sets, set_size, len(slots)).scatter_add(2, index, weights)
    WC = torch.cat(columns_of_WC, 1).view(W.shape)
    cross = matrix(X.flatten(0, 1), rows.X).view(W.shape)
    half = (WC / 2 - cross) @ W.mT
    return matrix(X, X) + half + half.mT


def joint_moments(
    kriging: Kriging, X: Tensor, estimate: Estimate, neighbours: np.ndarray
) -> tuple[Tensor, Tensor]:
    """As `Posterior.joint`, from the `estimate` at all the points of X (..., q, d) in one row."""
    shape = X.shape[:-1]
    sets = X.reshape(-1, *X.shape[-2:])
    n_sets, set_size = sets.shape[:2]
    mean = estimate.mean.reshape(shape)
    if set_size == 1:
        return mean, estimate.variance.reshape(*shape, 1)

    weights = estimate.weights.unflatten(0, (n_sets, set_size))
    neighbours = neighbours.reshape(weights.shape)
    n_rows = len(kriging.data.y)
    at_once = max(chunk_rows(n_rows) // set_size, 1) if n_rows <= _FEW_ROWS else 1
    of_errors = [
        _error_covariance(kriging, sets[part], neighbours[part], weights[part])
        for part in spans(n_sets, at_once)
    ]
    trend_root = estimate.trend_root.unflatten(0, shape)
    return mean, torch.cat(of_errors).reshape(*shape, -1) + trend_root @ trend_root.mT


def _of_summands(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> tuple[Tensor, Tensor]:
    """The means and variances (q, t)."""
    near = kriging.data.take(neighbours)
    summands = kriging.prior.covariance.summands()
    factors, whitened = kriging.whitened(neighbours)
    cross = torch.cat([summand.matrix(near.X, X[:, None]) for summand in summands], -1)
    explained = solve_lower(factors, cross)
    kriged = explained.mT @ whitened
    kriged_trend = kriged[..., :-1]
    means = kriged[..., -1] - kriged_trend @ kriging.evidence.coefficients
    of_trend = solve_lower(kriging.evidence.trend_factor, kriged_trend.mT).square().sum(1)
    unconditioned = torch.stack([summand.diagonal(X) for summand in summands], 1)
    return means, unconditioned - explained.square().sum(1) + of_trend


def kriged_terms(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> tuple[Tensor, Tensor]:
    """As `Posterior.terms`, at X (q, d) from the rows `neighbours` (q, k), which may end in -1."""
    trend = kriging.prior.trend(X)
    means = X.new_empty(len(X), 1 + len(kriging.prior.covariance.summands()))
    variances = torch.empty_like(means)
    means[:, 0] = trend @ kriging.evidence.coefficients
    variances[:, 0] = solve_lower(kriging.evidence.trend_factor, trend.T).square().sum(0)
    # Points in gaps have more neighbours, and the others need not pay for matrices of that size.
    counts = (neighbours >= 0).sum(1)
    for count in np.unique(counts):
        alike = np.flatnonzero(counts == count)
        for part in likelihood.block_spans(neighbours[alike, :count], X.device):
            points = alike[part]
            moments = _of_summands(kriging, X[points], neighbours[points, :count])
            means[points, 1:], variances[points, 1:] = moments
    return means, variances


def _simplex(points: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """The corners (q, d + 1, d) around points (q, d) in Kuhn's triangulation, and their weights."""
    scaled = points / spacing[:, None]
    origin = scaled.detach().floor()
    fractions, axes = (scaled - origin).sort(dim=1, descending=True)
    steps = torch.nn.functional.one_hot(axes, points.shape[1]).cumsum(1)
    corners = origin[:, None] + torch.nn.functional.pad(steps, (0, 0, 1, 0))
    ones = fractions.new_ones(len(points), 1)
    return corners * spacing[:, None, None], -fractions.diff(prepend=ones, append=0 * ones)


def _corners(points: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Those of two lattices, for points whose farthest neighbours are `reach` (q,) away."""
    level = torch.log2(_SPACING * reach)
    finer = level.detach().floor()
    coarser_share = (level - finer)[:, None]
    fine, fine_weights = _simplex(points, 2**finer)
    coarse, coarse_weights = _simplex(points, 2 ** (finer + 1))
    weights = [(1 - coarser_share) * fine_weights, coarser_share * coarse_weights]
    return torch.cat([fine, coarse], 1), torch.cat(weights, 1)


def _from_shared(kriging: Kriging, X: Tensor, neighbours: np.ndarray) -> Tensor:
    """The mean and the variance (b, p, 2) at points X (b, p, d), from neighbours (b, k)."""
    prior, evidence = kriging.prior, kriging.evidence
    with torch.no_grad():
        factors, whitened = kriging.whitened(neighbours)
    moments = []
    for part in spans(X.shape[1], _POINTS_AT_ONCE):
        points = X[:, part]
        explained = solve_lower(
            factors, prior.covariance.matrix(kriging.data.X[neighbours], points)
        )
        kriged = explained.mT @ whitened
        missed = prior.trend(points) - kriged[..., :-1]
        of_trend = solve_lower(evidence.trend_factor, missed.mT).square().sum(1)
        variance = prior.covariance.diagonal(points) - explained.square().sum(1) + of_trend
        moments.append(
            torch.stack([kriged[..., -1] + missed @ evidence.coefficients, variance], -1)
        )
    return torch.cat(moments, 1)


def blended(
    kriging: Kriging, rows: Neighbourhood, X: Tensor, near: np.ndarray, k: int, multiscale: bool
) -> tuple[Tensor, Tensor]:
    """The mean and variance (q,) at X (q, d), whose usual neighbours are `near`. A corner has k."""
    points = rows.metric(X)
    reach = (points.new_tensor(rows.points[near]) - points[:, None]).norm(dim=2).amax(1)
    corners, weights = _corners(points, reach)
    places = corners.flatten(0, 1).cpu().numpy()
    labels = label_rows(places + 0.0)
    # Each use is one corner of one point. They are listed corner by corner.
    uses = labels.argsort(kind="stable")
    counts = np.bincount(labels)
    starts = counts.cumsum() - counts
    neighbours = rows.nearest(places[uses[starts]], k, multiscale=multiscale)

    results, done = [], []
    # Corners with as many uses go together, so that little is padded.
    by_count = counts.argsort(kind="stable")
    for part in spans(len(counts), _CORNERS_AT_ONCE):
        batch = by_count[part]
        turns = np.arange(counts[batch].max())
        is_real = turns < counts[batch, None]
        padded = uses[starts[batch, None] + turns * is_real]
        moments = _from_shared(kriging, X[padded // weights.shape[1]], neighbours[batch])
        results.append(moments.flatten(0, 1)[np.flatnonzero(is_real)])
        done.append(padded[is_real])
    moments = torch.cat(results)[np.concatenate(done).argsort()].unflatten(0, weights.shape)
    mean, variance = (weights[..., None] * moments).sum(1).unbind(1)
    return mean, variance
