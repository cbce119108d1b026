"""Learning hyperparameters from Vecchia's likelihood."""

from functools import partial

import numpy as np
import torch

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Trace, fisher_scoring, lbfgs
from scalegp._runtime.progress import Tick
from scalegp.backends._exact.learning import try_starts
from scalegp.backends._problem import Prior
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import evidence_of, scored_objective, torch_objective
from scalegp.backends._vecchia.neighbours import Conditionals, Neighbourhood

_PILOT_TERMS, _FINAL_TERMS = 8000, 50_000
# The torch route takes some fifty times as long for each term, and more evaluations.
_TORCH_THINNING = 8
# With heavy tails a few terms decide the fit, so the sample grows with the errors' kurtosis.
_MILD_KURTOSIS, _MOST_FOR_TAILS = 10.0, 4.0
_MOST_SEARCHES = 5
# Neighbours are searched again if distances have changed unevenly by more than this share.
_DISTORTION = 0.1


def maximise(
    prior: Prior, terms: Conditionals, max_iter: int, nats_a_row: float, tick: Tick
) -> Trace:
    """Maximise the restricted evidence of `terms`, until less than `nats_a_row` is left."""
    count = round(terms.weights.sum())
    vector, tolerance = prior.vector(count), nats_a_row * count
    if not vector.size:
        return Trace([evidence_of(prior, terms).restricted])
    if not solvers.is_compiled(prior, terms.data):
        objective = prior.with_prior(vector, partial(torch_objective, prior, terms, vector))
        return lbfgs(objective, vector, max_iter=max_iter, tolerance=10 * tolerance, tick=tick)

    def curved() -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, information = scored_objective(prior, terms, vector)
        penalty, slope = prior.log_prior(vector)
        return value + penalty, gradient + slope, information + np.diag(vector.prior_precision)

    recorded = prior.checkpoint.remembering("objective and information", curved)
    return fisher_scoring(recorded, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


@torch.no_grad()
def _kurtosis(prior: Prior, terms: Conditionals) -> float:
    own = terms.data.take(terms.blocks[:, -1])
    estimate = Kriging(prior, terms.data, evidence_of(prior, terms)).at(
        own.X, terms.blocks[:, :-1].copy()
    )
    squares = (own.y - estimate.mean).square() / (
        estimate.variance + prior.noise_of(own)
    ).clamp_min(1e-12)
    return float((squares.square().mean() / squares.mean().square()).nan_to_num(3.0))


class Learner:
    """Fits models to `data`, and keeps the neighbours in step with their length scales."""

    def __init__(self, prior: Prior, data: Batch, k: int, seed: int, tick: Tick) -> None:
        self._data, self._k, self._seed, self._tick = data, min(k, len(data.y) - 1), seed, tick
        self._pairs = data.X[np.random.default_rng(seed).integers(len(data.y), size=(2, 500))]
        self._thinning = 1 if solvers.is_compiled(prior, data) else _TORCH_THINNING
        self._search(prior)

    @torch.no_grad()
    def _distances(self, prior: Prior) -> np.ndarray:
        first, second = (prior.covariance.coordinates(X) for X in self._pairs)
        return (first - second).norm(dim=1).cpu().numpy()

    def _search(self, prior: Prior) -> None:
        self.rows = Neighbourhood(prior.covariance, self._data, self._seed)
        self.terms = self.rows.terms(self._k, _PILOT_TERMS // self._thinning)
        self._searched_at = self._distances(prior)

    def _follow(self, prior: Prior) -> bool:
        """Search again if the length scales have moved, and say whether they had."""
        now, then = self._distances(prior), self._searched_at
        apart = (now > 0) & (then > 0)
        if not apart.any() or np.log(now[apart] / then[apart]).std() < _DISTORTION:
            return False
        self._search(prior)
        return True

    def start(self, prior: Prior) -> None:
        """Move to the best of a few starting values."""
        vector = prior.vector(self.rows.count)
        terms = self.rows.terms(self._k, _PILOT_TERMS // (4 * self._thinning))
        try_starts(prior, vector, lambda: evidence_of(prior, terms).restricted)

    def fit_roughly(self, prior: Prior) -> float:
        """Fit to the pilot's terms as they stand, and return the objective."""
        return maximise(prior, self.terms, 15, 1e-4, self._tick).history[-1]

    def settle(self, prior: Prior) -> None:
        """Alternate between rough fits and searches until the neighbours stay."""
        for _ in range(_MOST_SEARCHES):
            self.fit_roughly(prior)
            if not self._follow(prior):
                break

    def finish(self, prior: Prior, max_iter: int) -> Trace:
        """Fit closely, to many more terms."""
        self._follow(prior)
        terms = self.terms
        if len(terms.weights) < self.rows.count:
            more = np.clip(_kurtosis(prior, terms) / _MILD_KURTOSIS, 1, _MOST_FOR_TAILS)
            terms = self.rows.terms(self._k, int(more * _FINAL_TERMS) // self._thinning)
        return maximise(prior, terms, max_iter, 1e-5, self._tick)
