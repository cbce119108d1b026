"""Learning from Vecchia's likelihood, `log p(y) ~ sum_i log p(y_i | earlier neighbours of i)`.

A weighted sample of those conditionals stands for the sum. The neighbours depend on the length
scales, so rough fits alternate with fresh searches. The compiled route maximises by Fisher scoring
(Guinness, 2021), and the torch route by L-BFGS.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from scalegp._numerics.optimize import Trace, fisher_scoring, lbfgs
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Learned, Learner
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import evidence_of, scored_objective, torch_objective
from scalegp.backends._vecchia.neighbours import Conditionals, Neighbourhood
from scalegp.backends._vecchia.views import metrics_of

if TYPE_CHECKING:
    from scalegp.backends._vecchia.backend import Vecchia

_ROUGH_ITERATIONS = 15
# A fit stops when less than this is left to gain, in nats a row.
_ROUGH_TOLERANCE = 1e-4
_FINAL_TOLERANCE = 1e-5
# Or this share of the error of the estimates. On few rows, where steps are cheap, that is capped.
_SHARE_OF_ERROR = 0.25
_MOST_A_ROW = 1e-7
# Pairs of rows whose distances show whether the metric has changed.
_WATCHED_PAIRS = 500


@torch.no_grad()
def _kurtosis(prior: Prior, conditionals: Conditionals) -> float:
    """Of each row's standardised error, given its neighbours."""
    own = conditionals.data.take(conditionals.blocks[:, -1])
    neighbours = conditionals.blocks[:, :-1].copy()
    kriging = Kriging(prior, conditionals.data, evidence_of(prior, conditionals))
    estimate = kriging.at(own.X, neighbours)
    variance = (estimate.variance + prior.noise_of(own)).clamp_min(1e-12)
    squares = (own.y - estimate.mean).square() / variance
    return float((squares.square().mean() / squares.mean().square()).nan_to_num(3.0))


def _distortion(now: np.ndarray, then: np.ndarray) -> float:
    """The standard deviation of the change in the logs of some distances."""
    apart = (now > 0) & (then > 0)
    return float(np.log(now[apart] / then[apart]).std()) if apart.any() else 0.0


@dataclass(frozen=True)
class Search:
    """The neighbours at some length scales.

    Attributes:
        conditionals: The sample for rough fits.
        distances: Of the watched pairs of rows, in each metric.
    """

    rows: Neighbourhood
    conditionals: Conditionals
    distances: list[np.ndarray]


class VecchiaLearner(Learner):
    """Fits any number of priors, and keeps the neighbours in step with their length scales."""

    def __init__(self, backend: "Vecchia", problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend
        self._n_neighbours = min(backend.n_neighbors, problem.rows.count - 1)
        self._tuning = problem.tuning.vecchia
        self._search: Search | None = None

    def search(self, prior: Prior) -> Search:
        """The neighbours as they stand. The first search is by this prior."""
        return self._search or self.search_again(prior)

    def search_again(self, prior: Prior) -> Search:
        problem = self.problem
        # Learning moves the prior on, while points must still be located as the rows were.
        covariance = prior.frozen().covariance
        rows = Neighbourhood(covariance, problem.data, problem.seed, self._backend._by_term)
        conditionals = self._sample(prior, rows, self._tuning.rough_conditionals)
        self._search = Search(rows, conditionals, self._watched_distances(prior))
        return self._search

    def _sample(self, prior: Prior, rows: Neighbourhood, size: int) -> Conditionals:
        if rows.data.X.is_cpu and not solvers.is_compiled(prior, rows.data):
            size //= self._tuning.torch_thinning
        return rows.conditionals(self._n_neighbours, size)

    @torch.no_grad()
    def _watched_distances(self, prior: Prior) -> list[np.ndarray]:
        X = self.problem.data.X
        rng = np.random.default_rng(self.problem.seed)
        first, second = X[rng.integers(len(X), size=(2, _WATCHED_PAIRS))]
        metrics = metrics_of(prior.covariance, self._backend._by_term)
        return [(metric(first) - metric(second)).norm(dim=1).cpu().numpy() for metric, _ in metrics]

    def _neighbours_are_stale(self, prior: Prior) -> bool:
        """Whether distances have changed unevenly since the last search."""
        pairs = zip(self._watched_distances(prior), self.search(prior).distances, strict=True)
        return any(_distortion(now, then) >= self._tuning.distortion for now, then in pairs)

    def _maximise(
        self, prior: Prior, conditionals: Conditionals, max_iter: int, nats_a_row: float
    ) -> Trace:
        n_rows = round(conditionals.weights.sum())
        vector = prior.vector(n_rows)
        # A sample of m conditionals misplaces p numbers by p / 2m nats a row in any case.
        of_sampling = _SHARE_OF_ERROR * vector.size / (2 * len(conditionals.weights))
        tolerance = n_rows * max(nats_a_row, min(of_sampling, _MOST_A_ROW * n_rows))
        checkpoint = self.problem.checkpoint
        if not vector.size:
            return Trace([evidence_of(prior, conditionals).restricted])
        if not solvers.is_compiled(prior, conditionals.data):
            evidence = partial(torch_objective, prior, conditionals, vector)
            objective = checkpoint.remembering("evidence", prior.with_hyperprior(vector, evidence))
            return lbfgs(
                objective, vector, max_iter=max_iter, tolerance=10 * tolerance, tick=self.tick
            )

        def with_information() -> tuple[float, np.ndarray, np.ndarray]:
            value, gradient, information = scored_objective(prior, conditionals, vector)
            penalty, slope = prior.log_hyperprior(vector)
            return (
                value + penalty,
                gradient + slope,
                information + prior.hyperprior_information(vector),
            )

        scored = checkpoint.remembering("evidence and information", with_information)
        return fisher_scoring(
            scored, vector, max_iter=max_iter, tolerance=tolerance, tick=self.tick
        )

    def is_slow(self, prior: Prior) -> bool:
        return not solvers.is_compiled(prior, self.problem.data)

    def start_score(self, prior: Prior) -> Callable[[], float]:
        few = self._sample(prior, self.search(prior).rows, self._tuning.rough_conditionals // 4)
        return lambda: evidence_of(prior, few).restricted

    def fit_roughly(self, prior: Prior) -> float:
        """Fit with the neighbours as they stand, and return the objective."""
        conditionals = self.search(prior).conditionals
        return self._maximise(prior, conditionals, _ROUGH_ITERATIONS, _ROUGH_TOLERANCE).history[-1]

    def settle(self, prior: Prior) -> None:
        """Alternate between rough fits and searches until the neighbours stay."""
        for _ in range(self._tuning.most_searches):
            self.fit_roughly(prior)
            if not self._neighbours_are_stale(prior):
                break
            self.search_again(prior)

    def _final_sample(self, prior: Prior) -> Conditionals:
        """With heavy tails a few conditionals decide the fit, so the sample grows with them."""
        search = self.search(prior)
        if len(search.conditionals.weights) == search.rows.count:
            return search.conditionals
        growth = _kurtosis(prior, search.conditionals) / self._tuning.mild_kurtosis
        growth = min(max(growth, 1), self._tuning.most_growth_for_tails)
        # Each conditional costs more with every term of a sum.
        n_terms = len(prior.covariance.terms() or [None])
        size = max(
            growth * self._tuning.final_conditionals / n_terms, self._tuning.rough_conditionals
        )
        return self._sample(prior, search.rows, int(size))

    def learn(self, prior: Prior) -> Learned:
        if prior.is_held:
            return Learned(prior, self._backend)
        self.settle(prior)
        trace = self._maximise(
            prior, self._final_sample(prior), self._backend.max_iter, _FINAL_TOLERANCE
        )
        return Learned(prior, self._backend, trace)
