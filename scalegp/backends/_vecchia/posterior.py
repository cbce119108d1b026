"""Vecchia's predictions: each point from its nearest training rows N, and from nothing else.

    mean(x) = w' y_N + (h(x) - H_N' w)' beta,     w = C_NN^-1 k(N, x)

The trend's coefficients beta come from the likelihood, and so from all over the data.
"""

import copy
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.fourier import PriorPaths, normal_like
from scalegp._numerics.search import NEVER
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.rows import Batch, Rows, places_of
from scalegp._validation.folds import Folds
from scalegp.backends._base import Means, Paths, Posterior, State, TrendEstimate, from_gram
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia import kriging
from scalegp.backends._vecchia.held_out import kriged_outside
from scalegp.backends._vecchia.kriging import (
    Estimate,
    Kriging,
    joint_moments,
    kriged_terms,
    weighted_sums,
)
from scalegp.backends._vecchia.likelihood import Evidence, evidence_of
from scalegp.backends._vecchia.neighbours import Neighbourhood, OwnExclusions

EVIDENCE_CONDITIONALS = 50_000
# So many show how large a row's error is, at a small part of the cost of a prediction.
_ROUGH_NEIGHBOURS = 7


class NeighbourCounts(NamedTuple):
    """The numbers of neighbours asked for, which later rows may come to allow."""

    likelihood: int
    prediction: int
    in_gaps: int


def require_neighbours(n_rows: int, k: int, device: torch.device) -> None:
    """Refuse so many neighbours that their matrices would not fit."""
    k = min(k, n_rows)
    what = f"Vecchia with {k:,} neighbours"
    remedy = "Ask for fewer."
    require_matrix(
        k, k, copies=24 * torch.get_num_threads(), what=what, remedy=remedy, device=device
    )
    require_matrix(min(n_rows, EVIDENCE_CONDITIONALS), k, copies=20, what=what, remedy=remedy)


def _trend_from_every_row(prior: Prior, rows: Neighbourhood, k: int) -> TrendEstimate:
    """A sample of conditionals could miss the few rows that fix a slope."""
    grams = []
    for part in spans(rows.count, EVIDENCE_CONDITIONALS):
        slots = np.arange(part.start, part.stop)
        gram = evidence_of(prior, rows.conditionals_at(slots, np.ones(len(slots)), k)).gram
        assert gram is not None
        grams.append(gram)
    return from_gram(prior.trend, torch.stack(grams).sum(0), 0.0, rows.count)


def whole_evidence(prior: Prior, rows: Neighbourhood, k: int, size: int | None = None) -> Evidence:
    """The evidence of all the rows, and the trend, from about `size` conditionals."""
    k = min(k, rows.count - 1)
    conditionals = rows.conditionals(k, size or EVIDENCE_CONDITIONALS)
    evidence = evidence_of(prior, conditionals)
    if len(conditionals.weights) == rows.count or not prior.trend.size:
        return evidence
    if prior.trend.size > 1:
        trend = _trend_from_every_row(prior, rows, k)
    else:
        # Every row speaks of a constant, so the sample will do. Its weights would make the
        # estimate both noisier and surer than the sample warrants.
        unweighted = conditionals._replace(weights=np.ones_like(conditionals.weights))
        trend = evidence_of(prior, unweighted)
    return replace(evidence, trend_factor=trend.trend_factor, coefficients=trend.coefficients)


@dataclass(eq=False, repr=False)
class VecchiaPosterior(Posterior):
    """It keeps the training rows and search trees.

    `multiscale` and `blend` are as for `Vecchia`, and a point whose `gap_ratios` exceed `gap_ratio`
    lies in a gap.
    """

    prior: Prior
    rows: Neighbourhood
    evidence: InitVar[Evidence]
    counts: NeighbourCounts
    multiscale: bool
    blend: bool
    gap_ratio: float

    def __post_init__(self, evidence: Evidence) -> None:
        self.count = self.rows.count
        self.coefficients = evidence.coefficients
        self.log_evidence = evidence.reported(self.prior.trend)
        self.jitter = evidence.jitter
        self.kriging = Kriging(self.prior, self.rows.data, evidence)

    @classmethod
    def condition(
        cls,
        prior: Prior,
        data: Batch,
        counts: NeighbourCounts,
        *,
        multiscale: bool | None,
        blend: bool,
        gap_ratio: float,
        seed: int,
    ) -> "VecchiaPosterior":
        by_term = multiscale is None or bool(multiscale)
        rows = Neighbourhood(prior.covariance, data, seed, by_term)
        evidence = whole_evidence(prior, rows, counts.likelihood)
        multiscale = rows.is_shared or bool(multiscale)
        return cls(prior, rows, evidence, counts, multiscale, blend, gap_ratio)

    def predicting_from(
        self, prediction: int, in_gaps: int, multiscale: bool, blend: bool
    ) -> "VecchiaPosterior":
        """The same with other neighbours."""
        changed = copy.copy(self)
        changed.counts = self.counts._replace(prediction=prediction, in_gaps=in_gaps)
        changed.multiscale = multiscale
        changed.blend = blend
        return changed

    def with_targets(self, prior: Prior, data: Batch, size: int) -> Self:
        """Given rows with the same inputs, which keep their neighbours under this `prior`.

        `size` is as for `whole_evidence`.
        """
        rows = self.rows.with_targets(data)
        evidence = whole_evidence(prior, rows, self.counts.likelihood, size)
        return replace(self, prior=prior, rows=rows, evidence=evidence)

    def remembering(self) -> Self:
        """A copy that searches just once for its rows' neighbours, whatever their targets."""
        changed = copy.copy(self)
        changed.rows = self.rows.remembering()
        return changed

    @property
    def width(self) -> int:
        return min(self.counts.in_gaps, self.count)

    @property
    def _n_neighbours(self) -> int:
        return min(self.counts.prediction, self.count)

    @property
    def _has_more_for_gaps(self) -> bool:
        return self.width > self._n_neighbours or (self.multiscale and not self.rows.is_shared)

    def settings(self) -> dict[str, int]:
        return {
            "n_neighbors": min(self.counts.likelihood, max(self.count - 1, 1)),
            "n_predict_neighbors": self._n_neighbours,
            "n_gap_neighbors": self.width,
            "multiscale": self.multiscale,
            "blend": self.blend,
        }

    def _estimate(
        self,
        X: Tensor,
        before: int = NEVER,
        excluded: OwnExclusions | None = None,
        near: np.ndarray | None = None,
        ratios: np.ndarray | None = None,
    ) -> tuple[Estimate, np.ndarray]:
        """Predictions at X (q, d), and the neighbours that their weights belong to.

        Rows ranked from `before` on, or else those that each point has `excluded`, are passed over.
        `near` are the usual neighbours and `ratios` their `gap_ratios`, if they are at hand.
        """
        rows = self.rows
        if near is None:
            near = rows.nearest(
                X, self._n_neighbours, multiscale=rows.is_shared, before=before, excluded=excluded
            )
        if not self._has_more_for_gaps:
            return self.kriging.at(X, near), near
        if ratios is None:
            points = rows.locate(X)
            closest = (
                rows.closest(points, self._n_neighbours, before, excluded)
                if rows.is_shared
                else near
            )
            ratios = rows.gap_ratios(points, closest)
        is_in_gap = ratios > self.gap_ratio
        if not is_in_gap.any():
            return self.kriging.at(X, near), near

        counts = np.full(len(X), self.width)
        if self._blends:
            # Near the edge of a gap, half the neighbours do as well in an eighth of the time.
            counts[ratios <= kriging.DEEP_RATIO] = max(self.width // 2, self._n_neighbours)
        groups = [np.flatnonzero(is_in_gap & (counts == k)) for k in np.unique(counts[is_in_gap])]
        neighbours = np.pad(
            near, ((0, 0), (0, self.width - self._n_neighbours)), constant_values=-1
        )
        for group in groups:
            k, exclusions = counts[group[0]], None if excluded is None else excluded.take(group)
            neighbours[group, :k] = rows.nearest(
                X[group], k, multiscale=self.multiscale, before=before, excluded=exclusions
            )
        if not is_in_gap.all():
            counts[~is_in_gap] = self._n_neighbours
            groups.append(np.flatnonzero(~is_in_gap))

        estimates = []
        for group in groups:
            k = counts[group[0]]
            estimate = self.kriging.at(X[group], neighbours[group, :k])
            weights = torch.nn.functional.pad(estimate.weights, (0, self.width - k))
            estimates.append(estimate._replace(weights=weights))
        places = np.concatenate(groups).argsort()
        merged = (torch.cat(parts)[places] for parts in zip(*estimates, strict=True))
        return Estimate(*merged), neighbours

    @torch.no_grad()
    def from_earlier(self, slots: np.ndarray, before: int) -> Tensor:
        """The mean at training rows, given only those ranked below `before`."""
        estimate, _ = self._estimate(self.rows.data.X[slots], before)
        return estimate.mean

    @property
    def training_rows(self) -> Batch:
        return self.rows.data.take(self.rows.in_given_order())

    def some_rows(self, count: int) -> Batch:
        return self.rows.data.spread(count)

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        if rows is not None:
            mean, variance = self.without_own([], places_of(rows, self.rows.data))[..., 0]
            return mean, variance
        # By slot, one row's neighbours are mostly the last one's, and so are still in the cache.
        mean, variance = self.without_own([], np.arange(self.count))[..., 0]
        slots = self.rows.in_given_order()
        return mean[slots], variance[slots]

    def without_own(self, others: Sequence[Self], slots: np.ndarray) -> Tensor:
        """`leave_one_out` at some slots (q,), beside others as in `marginals_beside`: (2, q, C).

        A row is predicted from its nearest others, with its share taken out of the trend.
        """
        k = min(self._n_neighbours, self.count - 1)
        at_each, every = self.kriging.beside([one.kriging for one in others]), [self, *others]
        moments = []
        for part in spans(len(slots), chunk_rows(k * len(every), self.prior.scaling.device)):
            some = slots[part]
            neighbours = self.rows.outside(some, k, multiscale=self.rows.is_shared)
            each = zip(every, at_each(self.rows.data.X[some], neighbours), strict=True)
            moments.append(torch.stack([one._observed(some, found) for one, found in each], -1))
        return torch.cat(moments, 1)

    def _observed(self, slots: np.ndarray, estimate: Estimate) -> Tensor:
        held = self.rows.data.take(slots)
        of_trend = estimate.trend_root.square().sum(1)
        given_trend = (estimate.variance - of_trend).clamp_min(0)
        variance = given_trend + self.prior.noise_of(held) + self.jitter
        # As in regression, where `of_trend / variance` is the row's leverage.
        shrinkage = (1 - of_trend / variance).nan_to_num(1).clamp_min(1e-9)
        return torch.stack([held.y - (held.y - estimate.mean) / shrinkage, variance / shrinkage])

    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        def estimator(X: Tensor, excluded: OwnExclusions) -> Estimate:
            return self._estimate(X, excluded=excluded)[0]

        slots, order = np.unique(self.rows.in_given_order()[predicted], return_inverse=True)
        by_slot = folds.among(self.rows.order)
        mean, variance = kriged_outside(estimator, self.kriging, by_slot, slots, self.width)
        return mean[order], variance[order]

    def without(self, folds: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        return [self._without(is_held) for is_held in folds]

    def _without(self, is_held: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = self.rows
        is_held = is_held[rows.order]
        mean, variance = rows.data.y.clone(), rows.data.y.clone()
        kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        tree = rows.tree.excluding(is_held)
        k = min(_ROUGH_NEIGHBOURS, self._n_neighbours, len(kept) - 1)
        for part in spans(len(kept), chunk_rows(k, self.prior.scaling.device)):
            slots = kept[part]
            neighbours = tree.nearest(rows.points[slots], k, skip=(slots, slots + 1))
            mean[slots], variance[slots], *_ = self.kriging.at(rows.data.X[slots], neighbours)
        for part in spans(len(held), chunk_rows(self._n_neighbours, self.prior.scaling.device)):
            slots = held[part]
            X = rows.data.X[slots]
            neighbours = rows.nearest(
                X, self._n_neighbours, multiscale=rows.is_shared, excluded=is_held
            )
            mean[slots], variance[slots], *_ = self.kriging.at(X, neighbours)
        slots = rows.in_given_order()
        return mean[slots], variance[slots]

    def coefficient_covariance(self) -> Tensor:
        return torch.cholesky_inverse(self.kriging.evidence.trend_factor)

    @property
    def _blends(self) -> bool:
        rows = self.rows
        has_a_lattice = not rows.is_shared and rows.points.shape[1] <= kriging.MOST_AXES
        return self.blend and has_a_lattice and self.width < self.count

    def _moments(self, X: Tensor, own: Estimate | None = None) -> tuple[Tensor, Tensor]:
        """At X (q, d). `own` is the estimate from each point's own neighbours, if it is at hand."""
        if not self._blends:
            return (own or self._estimate(X)[0])[:2]
        points = self.rows.locate(X)
        near = self.rows.closest(points, self._n_neighbours)
        ratios = self.rows.gap_ratios(points, near)
        is_deep = ratios > kriging.DEEP_RATIO
        if not is_deep.any():
            return (own or self._estimate(X, near=near, ratios=ratios)[0])[:2]
        deep, others = np.flatnonzero(is_deep), np.flatnonzero(~is_deep)
        mean, variance = X.new_empty(len(X)), X.new_empty(len(X))
        mean[deep], variance[deep] = kriging.blended(
            self.kriging, self.rows, X[deep], near[deep], self.width, self.multiscale
        )
        if own is not None:
            mean[others], variance[others] = own.mean[others], own.variance[others]
        elif len(others):
            estimate, _ = self._estimate(X[others], near=near[others], ratios=ratios[others])
            mean[others], variance[others] = estimate[:2]
        return mean, variance

    def _about_the_blend(self, X: Tensor, own: Estimate) -> tuple[Tensor, Tensor]:
        """The mean (q,), and factors (q,) that give the errors of `own` the blend's variance."""
        mean, variance = self._moments(X, own)
        is_changed = (variance != own.variance) & (own.variance > 0) & (variance > 0)
        return mean, (variance.where(is_changed, 1) / own.variance.where(is_changed, 1)).sqrt()

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        own, neighbours = self._estimate(X)
        means, variances = kriged_terms(self.kriging, X, neighbours)
        # A kernel that blends has just one term that varies.
        varying = 1 + variances[:, 1:].argmax(1, keepdim=True)
        mean, _ = self._moments(X, own)
        return means.scatter_add(1, varying, (mean - own.mean)[:, None]), variances

    def mean(self, X: Tensor) -> Tensor:
        return self.marginals(X)[0]

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._moments(X.reshape(-1, X.shape[-1]))
        return mean.reshape(X.shape[:-1]), variance.reshape(X.shape[:-1])

    def marginals_beside(self, others: Sequence[Self], X: Tensor) -> tuple[Tensor, Tensor]:
        """They have the same inputs, and so share the neighbours and the kernel's values."""
        if not others or self._has_more_for_gaps or self._blends or X.requires_grad:
            return super().marginals_beside(others, X)
        at_each, k = self.kriging.beside([one.kriging for one in others]), self._n_neighbours
        moments = []
        for part in spans(len(X), chunk_rows(k * len(others), X.device)):
            neighbours = self.rows.nearest(X[part], k, multiscale=self.rows.is_shared)
            each = at_each(X[part], neighbours)
            moments.append(torch.stack([torch.stack(one[:2]) for one in each], -1))
        mean, variance = torch.cat(moments, 1)
        return mean, variance.clamp_min(0)

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        points = X.reshape(-1, X.shape[-1])
        own, neighbours = self._estimate(points)
        _, covariance = joint_moments(self.kriging, X, own, neighbours)
        mean, factors = (part.reshape(X.shape[:-1]) for part in self._about_the_blend(points, own))
        return mean, covariance.mul(factors[..., None]).mul(factors[..., None, :])

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        by_slot = Y[self.rows.order]

        def means(X: Tensor) -> Tensor:
            estimate, neighbours = self._estimate(X)
            return weighted_sums(by_slot, neighbours, estimate.weights)

        return means

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        """The mean, plus the error that kriging makes on a draw from the prior."""
        data = self.rows.data
        unconditioned = PriorPaths(self.prior.covariance, data.X, n_samples, rng)
        observed = unconditioned.observed(data.X, self.prior.noise_of(data) + self.jitter, rng)
        trend_draws = normal_like(data.X, (self.prior.trend.size, n_samples), rng)

        def draw(X: Tensor) -> Tensor:
            estimate, neighbours = self._estimate(X)
            error = unconditioned(X) - weighted_sums(observed, neighbours, estimate.weights)
            mean, factors = self._about_the_blend(X, estimate)
            return mean[:, None] + factors[:, None] * (error + estimate.trend_root @ trend_draws)

        return draw

    def given(self, data: Batch) -> "VecchiaPosterior":
        require_neighbours(len(data.y), max(self.counts), data.X.device)
        return VecchiaPosterior.condition(
            self.prior,
            data,
            self.counts,
            multiscale=self.multiscale,
            blend=self.blend,
            gap_ratio=self.gap_ratio,
            seed=self.rows.seed,
        )

    def update(self, rows: Rows) -> "VecchiaPosterior":
        return self.given(self.training_rows.join(rows.load()))

    def state(self) -> State:
        return self.training_rows._asdict() | {
            "trend_factor": self.kriging.evidence.trend_factor,
            "coefficients": self.coefficients,
            "log_evidence": self.kriging.evidence.log_evidence,
            "jitter": self.jitter,
            "seed": self.rows.seed,
            "neighbours": self.counts._asdict(),
            "multiscale": self.multiscale,
            "blend": self.blend,
            "gap_ratio": self.gap_ratio,
        }

    @classmethod
    def restore(cls, prior: Prior, state: State) -> "VecchiaPosterior":
        data = Batch(state["X"], state["y"], state["noise_var"], state["noise_share"])
        rows = Neighbourhood(prior.covariance, data, state["seed"], by_term=state["multiscale"])
        evidence = Evidence(
            state["trend_factor"], state["coefficients"], state["log_evidence"], state["jitter"]
        )
        counts = NeighbourCounts(**state["neighbours"])
        return cls(
            prior, rows, evidence, counts, state["multiscale"], state["blend"], state["gap_ratio"]
        )
