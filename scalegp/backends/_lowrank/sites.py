"""SVGP with a likelihood that is not Gaussian (Hensman, Matthews and Ghahramani, 2015).

A natural-gradient step treats row i as a Gaussian observation with precision `r_i`, the expected
log likelihood's curvature, so the gram matrices and weights of `_weights.py` serve here too. Each
of the C latent functions has its own, and they share the kernel.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.linalg import lower_product
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import ParameterVector
from scalegp.backends._lowrank.bound import Learnable
from scalegp.backends._lowrank.natural_gradient import NaturalGradient
from scalegp.backends._lowrank.posterior import LinearModel, RowSums, WeightPosterior
from scalegp.backends._problem import Problem

# A wide prior on the trend keeps it finite when, say, every count is 0.
_TREND_PRECISION = 0.01
_MOST_PASSES = 200


class SiteBound:
    """As `BatchBound`, for weights with means (C, P) and covariances (C, P, P)."""

    def __init__(self, n_rows: int, linear: LinearModel, batch: Batch, dtype: torch.dtype) -> None:
        assert linear.prior.likelihood is not None
        self._likelihood, self._batch = linear.prior.likelihood, batch
        self._share = len(batch.y) / n_rows
        self._features = linear.basis.features(batch.X, dtype)
        self._columns = linear.columns(batch, self._features.detach())
        self._residual_variance = linear.basis.residual_variance(batch.X, self._features.detach())
        self._noise, _ = linear.noise_terms(batch, self._residual_variance)
        self._seen: Tensor | None = None

    def total(self, mean: Tensor, covariance: Tensor) -> Tensor:
        if self._seen is not mean:
            design, self._seen = self._columns[:, :-1], mean
            self._spread = design @ covariance
            self._latent = (design @ mean.to(design.dtype).T).double()
            variance = (
                torch.linalg.vecdot(self._spread, design).T
                + self._residual_variance.detach()[:, None]
            )
            moments = self._latent, variance.clamp_min(1e-12)
            self._sites = self._likelihood.sites(self._batch.y, *moments, self._noise)
        return self._sites.value.sum()

    def _grams(self, precision: Tensor, pull: Tensor) -> Tensor:
        columns, size = self._columns, self._features.shape[1]
        weighted = (columns * r[:, None] for r in precision.T.to(columns.dtype))
        grams = torch.stack([lower_product(part, columns) for part in weighted]).double()
        grams[:, -1] = pull.T.to(columns.dtype) @ columns
        grams.diagonal(dim1=1, dim2=2)[:, size:] += _TREND_PRECISION * self._share
        return grams

    def gram(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Where a natural-gradient step of full length would lead, on this batch."""
        self.total(mean, covariance)
        _, slope, curvature = self._sites
        return self._grams(curvature, slope + curvature * self._latent)

    def first_gram(self) -> Tensor:
        targets = self._likelihood.first_targets(self._batch)
        variance = self._noise.detach() - self._batch.noise_var
        precision = 1 / (variance + self._likelihood.as_gaussian(self._batch).noise_var)[:, None]
        return self._grams(precision.expand_as(targets), precision * targets)

    def gradient(self, mean: Tensor, covariance: Tensor, vector: ParameterVector) -> np.ndarray:
        total = self.total(mean, covariance)
        size, dtype = self._features.shape[1], self._features.dtype
        slope, curvature = self._sites.slope.to(dtype), self._sites.curvature.to(dtype)
        to_features = slope @ mean[:, :size].to(dtype)
        to_features.addcmul_(self._features.detach(), curvature.sum(1, keepdim=True))
        for spread, weight in zip(self._spread, curvature.T, strict=True):
            to_features.addcmul_(spread[:, :size], weight[:, None], value=-1)
        total = total - self._sites.curvature.sum(1) @ self._residual_variance / 2
        return vector.gradient([total, self._features], [torch.ones_like(total), to_features])


def with_sites(learnable: Learnable, n_rows: int) -> Learnable:
    return replace(learnable, bound=partial(SiteBound, n_rows))


@torch.no_grad()
def first_sites(
    learnable: Learnable, sample: Batch, n_rows: int, dtype: torch.dtype
) -> NaturalGradient:
    """Weights near the likelihood's rough targets, as sure as `n_rows` rows would make them."""
    linear = learnable.at(dtype)
    gram = SiteBound(n_rows, linear, sample, dtype).first_gram() * (n_rows / len(sample.y))
    return NaturalGradient(gram, linear.basis.size, dtype)


@torch.no_grad()
def _chunk_sites(
    n_rows: int, linear: LinearModel, mean: Tensor, covariance: Tensor, batch: Batch
) -> Sums:
    bound = SiteBound(n_rows, linear, batch, covariance.dtype)
    return bound.total(mean, covariance), bound.gram(mean, covariance)


def settle_sites(
    linear: LinearModel, natural: NaturalGradient, problem: Problem
) -> tuple["SitePosterior", Trace]:
    """Natural-gradient steps on all rows, shortened whenever the bound falls."""
    count, device = problem.rows.count, problem.scaling.device
    tolerance = max(1e-5, min(1e-8 * count**2, 2e-4 * count))

    def measure(weights: NaturalGradient) -> tuple[float, Tensor]:
        function = partial(_chunk_sites, count, linear, weights.mean, weights.covariance)
        with problem.progress.stage("Conditioning on all rows", count, "row") as tick:
            entry = problem.checkpoint.entry("natural-gradient pass")
            value, gram = problem.rows.map_add(function, linear.chunk, tick, entry=entry)
        return float(value) - weights.divergence(), gram.to(device)

    (bound, target), rate = measure(natural), 1.0
    trace = Trace([bound], converged=False)
    for _ in range(_MOST_PASSES):
        trial = natural.stepped(target, rate, cautious=True)
        value, gram = measure(trial)
        if gained := value > bound:
            natural, target = trial, gram
            trace.history.append(value)
        trace.converged = abs(value - bound) < tolerance * rate or rate < 1e-3
        bound, rate = (value, min(1.25 * rate, 1.0)) if gained else (bound, rate / 2)
        if trace.converged:
            break
    linear = replace(linear, prior=replace(linear.prior, likelihood=None))
    return SitePosterior(linear, natural.gram, count, bound), trace


class SitePosterior(WeightPosterior):
    """The first latent function's posterior, with any others in `latent_moments`."""

    def __init__(self, linear: LinearModel, grams: Tensor, count: int, bound: float) -> None:
        zero, self._grams = grams.new_zeros(()), grams
        sums = [RowSums(gram, zero, zero, zero + count) for gram in grams]
        super().__init__(linear, sums[0])
        self._others = [WeightPosterior(linear, part) for part in sums[1:]]
        self.log_evidence = bound

    def latent_moments(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Means and variances (q, C)."""
        features, columns = self._parts(X)
        mean, variance = zip(*(p._moments(columns) for p in (self, *self._others)), strict=True)
        residual_variance = self.linear.basis.residual_variance(X, features)
        return torch.stack(mean, -1), torch.stack(variance, -1) + residual_variance[..., None]

    def update(self, rows: Rows) -> WeightPosterior:
        raise ValueError(
            'partial_fit needs likelihood="gaussian". Call fit on all the rows instead; '
            "warm_start=True makes that quicker."
        )

    def state(self) -> dict[str, Tensor]:
        numbers = self._grams.new_tensor([self.count, self.log_evidence])
        return self.linear.basis.state() | {"grams": self._grams, "numbers": numbers}
