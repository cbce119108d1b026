"""Vecchia's predictions: each point from its nearest training rows, and from nothing else."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalegp._bases.prior_paths import PriorPaths, normal_like
from scalegp._data.rows import Batch, Rows
from scalegp._numerics.linalg import spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp.backends._backend import Paths, Posterior
from scalegp.backends._nearest.kriging import Estimate, Kriging, weighted_sums
from scalegp.backends._nearest.likelihood import Evidence, evidence_of
from scalegp.backends._nearest.neighbours import Neighbourhood
from scalegp.backends._problem import Model

EVIDENCE_TERMS = 50_000


@dataclass(frozen=True)
class Counts:
    """The numbers of neighbours asked for, which later rows may come to allow."""

    likelihood: int
    prediction: int


def require_blocks(n_rows: int, k: int) -> None:
    """Refuse blocks that would not fit."""
    k, what = min(k, n_rows), f"Vecchia with {k:,} neighbours"
    require_matrix(k, k, copies=24 * torch.get_num_threads(), what=what, remedy="Ask for fewer.")
    require_matrix(min(n_rows, EVIDENCE_TERMS), k, copies=8, what=what, remedy="Ask for fewer.")


def whole_evidence(model: Model, rows: Neighbourhood, k: int) -> Evidence:
    return evidence_of(model, rows.terms(min(k, rows.count - 1), EVIDENCE_TERMS))


class VecchiaPosterior(Posterior):
    """It keeps the training rows and a search tree."""

    def __init__(self, model: Model, rows: Neighbourhood, evidence: Evidence, k: Counts) -> None:
        self.model, self.rows, self.counts, self.count = model, rows, k, rows.count
        self.coefficients, self.log_evidence = evidence.coefficients, evidence.log_evidence
        self.jitter = evidence.jitter
        self.kriging = Kriging(model, rows.data, evidence)

    @property
    def width(self) -> int:
        return min(self.counts.prediction, self.count)

    def settings(self) -> dict[str, int]:
        capped = min(self.counts.likelihood, max(self.count - 1, 1))
        return {"n_neighbors": capped, "n_predict_neighbors": self.width}

    def _estimate(self, X: Tensor) -> tuple[Estimate, np.ndarray]:
        neighbours = self.rows.around(X, self.width)
        return self.kriging.at(X, neighbours), neighbours

    @torch.no_grad()
    def from_earlier(self, slots: np.ndarray, before: int) -> Tensor:
        """The mean at training rows, given only those ranked below `before`."""
        neighbours = self.rows.tree.nearest(self.rows.points[slots], self.width, before)
        return self.kriging.at(self.rows.data.X[slots], neighbours).mean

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
        parts = zip(sets, neighbours.reshape(weights.shape), weights, strict=True)
        covariance = torch.stack([self._errors(*part) for part in parts]).reshape(*shape, -1)
        root = estimate.trend_root.unflatten(0, shape)
        return estimate.mean.reshape(shape), covariance + root @ root.mT

    def _errors(self, X: Tensor, neighbours: np.ndarray, weights: Tensor) -> Tensor:
        """`K(X, X) - W K(N, X) - K(X, N) W' + W C W'`, over the union N of the neighbours."""
        union, local = np.unique(neighbours.clip(0), return_inverse=True)
        what, remedy = f"The covariance of {len(X):,} points", "Pass fewer, or use sample_paths."
        require_matrix(len(union), len(X), copies=5, what=what, remedy=remedy)
        rows, matrix = self.rows.data.take(union), self.model.covariance.matrix
        noise, spread = self.model.noise_of(rows) + self.jitter, []
        for part in spans(len(union), chunk_rows(len(union))):
            tile = matrix(rows.X, rows.X[part])
            tile[part].diagonal().add_(noise[part])
            spread.append(weighted_sums(tile, local, weights).T)
        cross = matrix(rows.X, X)
        excess = weighted_sums(torch.cat(spread) - cross, local, weights)
        return matrix(X, X) - weighted_sums(cross, local, weights).T + excess

    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths:
        prior, data = PriorPaths(self.model.covariance, self.rows.data.X, n_samples, rng), self.rows.data
        observed = prior.observed(data.X, self.model.noise_of(data) + self.jitter, rng)
        trend = normal_like(data.X, (self.model.trend.size, n_samples), rng)

        def draw(X: Tensor) -> Tensor:
            estimate, neighbours = self._estimate(X)
            error = prior(X) - weighted_sums(observed, neighbours, estimate.weights)
            return estimate.mean[:, None] + error + estimate.trend_root @ trend

        return draw

    def _given_rows(self) -> Batch:
        return self.rows.data.take(self.rows.in_given_order())

    def update(self, rows: Rows) -> "VecchiaPosterior":
        require_blocks(self.count + rows.count, max(self.counts.likelihood, self.counts.prediction))
        data = self._given_rows().join(rows.load())
        joined = Neighbourhood(self.model.covariance, data, self.rows.seed)
        evidence = whole_evidence(self.model, joined, self.counts.likelihood)
        return VecchiaPosterior(self.model, joined, evidence, self.counts)

    def state(self) -> dict[str, Tensor]:
        evidence, counts = self.kriging.evidence, self.counts
        numbers = [self.log_evidence, self.jitter, self.rows.seed, *vars(counts).values()]
        return self._given_rows()._asdict() | {
            "trend_factor": evidence.trend_factor,
            "coefficients": evidence.coefficients,
            "numbers": evidence.coefficients.new_tensor(numbers),
        }

    @classmethod
    def restore(cls, model: Model, state: dict[str, Tensor]) -> "VecchiaPosterior":
        log_evidence, jitter, seed, *counts = state["numbers"].tolist()
        data = Batch(*(state[name] for name in Batch._fields))
        evidence = Evidence(state["trend_factor"], state["coefficients"], log_evidence, jitter)
        rows = Neighbourhood(model.covariance, data, int(seed))
        return cls(model, rows, evidence, Counts(*map(int, counts)))
