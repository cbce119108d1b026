"""Vecchia's predictions: each point from its nearest training rows, and from nothing else."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.prior_paths import PriorPaths, normal_like
from scalegp._data.rows import Batch, Rows
from scalegp._data.samples import places_of
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.backends._base import Paths, Posterior
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia.kriging import Estimate, Kriging, weighted_sums
from scalegp.backends._vecchia.likelihood import Evidence, evidence_of
from scalegp.backends._vecchia.neighbours import Neighbourhood

EVIDENCE_TERMS = 50_000
_FEW_ROWS = 2000


@dataclass(frozen=True)
class Counts:
    """The numbers of neighbours asked for, which later rows may come to allow."""

    likelihood: int
    prediction: int
    in_gaps: int


def require_blocks(n_rows: int, k: int) -> None:
    """Refuse blocks that would not fit."""
    k, what = min(k, n_rows), f"Vecchia with {k:,} neighbours"
    require_matrix(k, k, copies=24 * torch.get_num_threads(), what=what, remedy="Ask for fewer.")
    require_matrix(min(n_rows, EVIDENCE_TERMS), k, copies=8, what=what, remedy="Ask for fewer.")


def whole_evidence(prior: Prior, rows: Neighbourhood, k: int) -> Evidence:
    terms = rows.terms(min(k, rows.count - 1), EVIDENCE_TERMS)
    evidence = evidence_of(prior, terms)
    if len(terms.weights) == rows.count or not prior.trend.size:
        return evidence
    # Weights would make the trend's estimate both noisier and surer than the sample warrants.
    unweighted = evidence_of(prior, terms._replace(weights=np.ones_like(terms.weights)))
    return replace(unweighted, log_evidence=evidence.log_evidence)


class VecchiaPosterior(Posterior):
    """It keeps the training rows and a search tree."""

    def __init__(self, prior: Prior, rows: Neighbourhood, evidence: Evidence, k: Counts) -> None:
        self.prior, self.rows, self.counts, self.count = prior, rows, k, rows.count
        self.coefficients, self.log_evidence = evidence.coefficients, evidence.log_evidence
        self.jitter = evidence.jitter
        self.kriging = Kriging(prior, rows.data, evidence)

    @property
    def width(self) -> int:
        return min(self.counts.in_gaps, self.count)

    @property
    def _near(self) -> int:
        return min(self.counts.prediction, self.count)

    def settings(self) -> dict[str, int]:
        return {
            "n_neighbors": min(self.counts.likelihood, max(self.count - 1, 1)),
            "n_predict_neighbors": self._near,
            "n_gap_neighbors": self.width,
        }

    def _estimate(self, X: Tensor) -> tuple[Estimate, np.ndarray]:
        """Predictions at X (q, d), and the neighbours that their weights belong to."""
        points = self.rows.locate(X)
        neighbours = self.rows.tree.nearest(points, self._near)
        estimate, more = self.kriging.at(X, neighbours), self.width - self._near
        if not more or not len(far := np.flatnonzero(self.rows.in_gap(points, neighbours))):
            return estimate, neighbours
        neighbours = np.pad(neighbours, ((0, 0), (0, more)), constant_values=-1)
        neighbours[far] = self.rows.tree.nearest(points[far], self.width)
        padded = estimate._replace(weights=torch.nn.functional.pad(estimate.weights, (0, more)))
        pairs = zip(padded, self.kriging.at(X[far], neighbours[far]), strict=True)
        index = torch.from_numpy(far).to(X.device)
        return Estimate(*(old.index_copy(0, index, new) for old, new in pairs)), neighbours

    @torch.no_grad()
    def from_earlier(self, slots: np.ndarray, before: int) -> Tensor:
        """The mean at training rows, given only those ranked below `before`."""
        neighbours = self.rows.tree.nearest(self.rows.points[slots], self._near, before)
        return self.kriging.at(self.rows.data.X[slots], neighbours).mean

    @property
    def training_rows(self) -> Batch:
        return self.rows.data

    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """Each row from its nearest others, with its share taken out of the trend's estimate."""
        slots = np.arange(self.count) if rows is None else places_of(rows, self.rows.data)
        k, results = min(self._near, self.count - 1), []
        for part in spans(len(slots), chunk_rows(k)):
            held = self.rows.data.take(slots[part])
            estimate = self.kriging.at(held.X, self.rows.outside(slots[part], k))
            of_trend = estimate.trend_root.square().sum(1)
            variance = (estimate.variance - of_trend).clamp_min(0) + self.prior.noise_of(held)
            variance += self.jitter
            rest = (1 - of_trend / variance).nan_to_num(1).clamp_min(1e-9)
            results.append((held.y - (held.y - estimate.mean) / rest, variance / rest))
        mean, variance = (torch.cat(parts) for parts in zip(*results, strict=True))
        return mean, variance

    def mean(self, X: Tensor) -> Tensor:
        return self.marginals(X)[0]

    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        estimate, _ = self._estimate(X.reshape(-1, X.shape[-1]))
        return estimate.mean.reshape(X.shape[:-1]), estimate.variance.reshape(X.shape[:-1])

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The covariance of the prediction errors, which keeps the marginals and is valid."""
        shape, sets = X.shape[:-1], X.reshape(-1, *X.shape[-2:])
        estimate, neighbours = self._estimate(sets.flatten(0, 1))
        if shape[-1] == 1:
            return estimate.mean.reshape(shape), estimate.variance.reshape(*shape, 1)
        weights = estimate.weights.unflatten(0, sets.shape[:2])
        neighbours = neighbours.reshape(weights.shape)
        # Few rows give every set much the same neighbours, so many sets can share the work.
        together = chunk_rows(self.count) // shape[-1] if self.count <= _FEW_ROWS else 1
        parts = spans(len(sets), max(together, 1))
        covariance = torch.cat([self._errors(sets[p], neighbours[p], weights[p]) for p in parts])
        root = estimate.trend_root.unflatten(0, shape)
        return estimate.mean.reshape(shape), covariance.reshape(*shape, -1) + root @ root.mT

    def _errors(self, X: Tensor, neighbours: np.ndarray, weights: Tensor) -> Tensor:
        """`K(X, X) - W K(N, X) - K(X, N) W' + W C W'` for sets X (b, q, d), with neighbours N."""
        union, local = np.unique(neighbours.clip(0), return_inverse=True)
        local, size = local.reshape(-1, weights.shape[-1]), X.shape[1]
        what, remedy = f"The covariance of {size:,} points", "Pass fewer, or use sample_paths."
        require_matrix(len(union), len(local), copies=6, what=what, remedy=remedy)
        rows, matrix = self.rows.data.take(union), self.prior.covariance.matrix
        noise, spread = self.prior.noise_of(rows) + self.jitter, []
        for part in spans(len(union), chunk_rows(len(union))):
            tile = matrix(rows.X, rows.X[part])
            tile[part].diagonal().add_(noise[part])
            spread.append(weighted_sums(tile, local, weights.flatten(0, 1)))
        index = torch.from_numpy(local).to(X.device).view(weights.shape)
        W = weights.new_zeros(len(X), size, len(union)).scatter_add(2, index, weights)
        cross = matrix(X.flatten(0, 1), rows.X).view(W.shape)
        half = (torch.cat(spread, 1).view(W.shape) / 2 - cross) @ W.mT
        return matrix(X, X) + half + half.mT

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        unconditioned, data = (
            PriorPaths(self.prior.covariance, self.rows.data.X, n_samples, rng),
            self.rows.data,
        )
        observed = unconditioned.observed(data.X, self.prior.noise_of(data) + self.jitter, rng)
        trend = normal_like(data.X, (self.prior.trend.size, n_samples), rng)

        def draw(X: Tensor) -> Tensor:
            estimate, neighbours = self._estimate(X)
            error = unconditioned(X) - weighted_sums(observed, neighbours, estimate.weights)
            return estimate.mean[:, None] + error + estimate.trend_root @ trend

        return draw

    def _given_rows(self) -> Batch:
        return self.rows.data.take(self.rows.in_given_order())

    def update(self, rows: Rows) -> "VecchiaPosterior":
        require_blocks(self.count + rows.count, max(self.counts.likelihood, self.counts.in_gaps))
        data = self._given_rows().join(rows.load())
        joined = Neighbourhood(self.prior.covariance, data, self.rows.seed)
        evidence = whole_evidence(self.prior, joined, self.counts.likelihood)
        return VecchiaPosterior(self.prior, joined, evidence, self.counts)

    def state(self) -> dict[str, Tensor]:
        evidence, counts = self.kriging.evidence, self.counts
        numbers = [self.log_evidence, self.jitter, self.rows.seed, *vars(counts).values()]
        return self._given_rows()._asdict() | {
            "trend_factor": evidence.trend_factor,
            "coefficients": evidence.coefficients,
            "numbers": evidence.coefficients.new_tensor(numbers),
        }

    @classmethod
    def restore(cls, prior: Prior, state: dict[str, Tensor]) -> "VecchiaPosterior":
        log_evidence, jitter, seed, *counts = state["numbers"].tolist()
        data = Batch(*(state[name] for name in Batch._fields))
        evidence = Evidence(state["trend_factor"], state["coefficients"], log_evidence, jitter)
        rows = Neighbourhood(prior.covariance, data, int(seed))
        return cls(prior, rows, evidence, Counts(*map(int, counts)))
