"""The Vecchia backend, which learns from `log p(y) ~ sum_i log p(y_i | earlier neighbours of i)`.

A weighted sample of those conditionals stands for the sum. The neighbours depend on the length
scales, so rough fits alternate with fresh searches. The compiled route maximises by Fisher scoring
(Guinness, 2021), and the torch route by L-BFGS.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from scalegp._numerics.optimize import Quadratic, Trace, fisher_scoring, lbfgs
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.arguments import check_flag, is_number
from scalegp._runtime.devices import CPU
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Backend, Learned, Learner, Posterior, State
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia import likelihood
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import Scored, evidence_of, torch_objective
from scalegp.backends._vecchia.neighbours import Conditionals, Neighbourhood, metrics_of
from scalegp.backends._vecchia.posterior import (
    NeighbourCounts,
    VecchiaPosterior,
    require_neighbours,
)

_ROUGH_ITERATIONS = 15
# A fit stops when less than this is left to gain, in nats a row.
_FINAL_TOLERANCE = 1e-5
# Or this share of the error of the estimates. On few rows, where steps are cheap, that is capped.
_SHARE_OF_ERROR = 0.25
_MOST_PER_ROW = 1e-7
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


def _scored(prior: Prior, conditionals: Conditionals, vector: ParameterVector) -> Quadratic:
    """The objective at the best overall scale, which is free to find and saves a step in five."""
    scored, found = Scored(prior, conditionals, vector), []
    for point, value, gradient in map(scored.at, scored.log_scales):
        vector.set(point)
        penalty, slope = prior.log_hyperprior(vector)
        information = scored.information + prior.hyperprior_information(vector)
        found.append(Quadratic(vector.get(), value + penalty, gradient + slope, information))
    return max(found, key=lambda one: one.value)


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
        problem, self._search = self.problem, None  # the old trees make room for the new
        # Learning moves the prior on, while points must still be located as the rows were.
        covariance = prior.frozen().covariance
        rows = Neighbourhood(covariance, problem.data, problem.seed, self._backend._by_term)
        conditionals = self._sample(prior, rows, self._tuning.rough_conditionals)
        self._search = Search(rows, conditionals, self._watched_distances(prior))
        return self._search

    def sample_size(self, prior: Prior, size: int) -> int:
        """How many conditionals take as long as `size` do on the compiled route."""
        is_slow = self.problem.data.X.is_cpu and self.is_slow(prior)
        return size // self._tuning.torch_thinning if is_slow else size

    def _sample(self, prior: Prior, rows: Neighbourhood, size: int) -> Conditionals:
        return rows.conditionals(self._n_neighbours, self.sample_size(prior, size))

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

    def maximise(
        self, prior: Prior, conditionals: Conditionals, max_iter: int, nats_a_row: float
    ) -> Trace:
        """The likelihood of these conditionals, until less than `nats_a_row` is left to gain."""
        n_rows = round(conditionals.weights.sum())
        vector = prior.vector(n_rows)
        # A sample of m conditionals misplaces p numbers by p / 2m nats a row in any case.
        of_sampling = _SHARE_OF_ERROR * vector.size / (2 * len(conditionals.weights))
        tolerance = n_rows * max(nats_a_row, min(of_sampling, _MOST_PER_ROW * n_rows))
        checkpoint = self.problem.checkpoint
        if not vector.size:
            return Trace([evidence_of(prior, conditionals).restricted])
        if not likelihood.is_compiled(prior, conditionals.data):
            evidence = partial(torch_objective, prior, conditionals, vector)
            objective = checkpoint.remembering("evidence", prior.with_hyperprior(vector, evidence))
            return lbfgs(
                objective, vector, max_iter=max_iter, tolerance=10 * tolerance, tick=self.tick
            )

        scored = checkpoint.remembering("scores", partial(_scored, prior, conditionals, vector))
        return fisher_scoring(
            scored, vector, max_iter=max_iter, tolerance=tolerance, tick=self.tick
        )

    def is_slow(self, prior: Prior) -> bool:
        return not likelihood.is_compiled(prior, self.problem.data)

    def start_score(self, prior: Prior) -> Callable[[], float]:
        few = self._sample(prior, self.search(prior).rows, self._tuning.rough_conditionals // 4)
        return lambda: evidence_of(prior, few).restricted

    def fit_roughly(self, prior: Prior) -> float:
        """Fit with the neighbours as they stand, and return the objective."""
        conditionals = self.search(prior).conditionals
        tolerance = max(self._tuning.rough_tolerance, self.problem.harmless_loss)
        return self.maximise(prior, conditionals, _ROUGH_ITERATIONS, tolerance).history[-1]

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
        kurtosis, tuning = _kurtosis(prior, search.conditionals), self._tuning
        growth = min(max(kurtosis / tuning.mild_kurtosis, 1), tuning.most_growth_for_tails)
        # Each conditional costs more with every term of a sum.
        size = growth * tuning.final_conditionals / len(prior.covariance.terms() or [None])
        if loss := self.problem.harmless_loss:
            # A sample of m loses about `p (kurtosis - 1) / 4 m` nats a row. Half of `loss` may go.
            size = min(size, prior.vector(1).size * (kurtosis - 1) / (2 * loss))
        if size <= tuning.rough_conditionals:
            return search.conditionals
        return self._sample(prior, search.rows, int(size))

    def learn(self, prior: Prior) -> Learned:
        if prior.is_held:
            return Learned(prior, self._backend)
        self.settle(prior)
        tolerance = max(_FINAL_TOLERANCE, self.problem.harmless_loss / 4)
        trace = self.maximise(prior, self._final_sample(prior), self._backend.max_iter, tolerance)
        return Learned(prior, self._backend, trace)


@dataclass(kw_only=True, eq=False, repr=False)
class Vecchia(Backend):
    """The nearest-neighbour GP, which keeps fine detail. O(n log n) time and O(n) memory.

    Args:
        n_neighbors: How many earlier rows, in a random order, condition each row's likelihood.
        n_predict_neighbors: How many training rows predict each point. `None` chooses from 30 to
            240 by validation. Every count is capped by the rows.
        n_gap_neighbors: How many predict a point in a gap, where more help. `None` chooses if
            `n_predict_neighbors` is `None`, and is otherwise the same number.
        multiscale: Whether each term of a sum chooses some of the neighbours, and a point in a gap
            also takes rows from further afield. `None` is yes for a sum; for one kernel it
            chooses if `n_predict_neighbors` is `None`, and is otherwise no.
        blend: Whether a point deep in a gap blends several neighbourhoods, which leaves no seams on
            a map. It takes one kernel in up to three columns. `None` is yes if
            `n_predict_neighbors` is `None`, and is otherwise no.
        pooling: Which rows are replaced by their mean. `"equal"` pools those with equal inputs,
            which loses nothing. A number pools those in cells so many standard deviations of each
            input wide. `"auto"` takes cells if noise hides all that varies within them, and
            otherwise equal rows. `"none"` pools none.
        max_iter: The most iterations of the optimiser.
        error_bars, stretch: As for `Exact`.
    """

    name = "vecchia"
    _keeps_rows = True
    _size = "n_predict_neighbors"

    n_neighbors: int = 30
    n_predict_neighbors: int | None = None
    n_gap_neighbors: int | None = None
    multiscale: bool | None = None
    blend: bool | None = None
    pooling: str | float = "auto"
    max_iter: int = 200

    @property
    def _pooling(self) -> str | float:
        is_width = is_number(self.pooling) and float(self.pooling) > 0
        if not (is_width or self.pooling in ("auto", "equal", "none")):
            raise ValueError(
                'Vecchia\'s pooling must be "auto", "equal", "none" or a width above 0, '
                f"not {self.pooling!r}."
            )
        return self.pooling

    @property
    def _by_term(self) -> bool:
        return self.multiscale is None or bool(self.multiscale)

    def _for_sites(self) -> "Vecchia":
        """Cells are chosen by the scatter of real targets."""
        return self._changed(pooling="equal") if self._pooling == "auto" else self

    def _counts(self) -> NeighbourCounts:
        """Until a number for prediction has been chosen, it is that of the likelihood."""
        prediction = self.n_predict_neighbors or self.n_neighbors
        in_gaps = max(prediction, self.n_gap_neighbors or 0)
        return NeighbourCounts(self.n_neighbors, prediction, in_gaps)

    def _check(self, problem: Problem) -> None:
        self._require_counts("n_neighbors", "max_iter")
        self._require_counts("n_predict_neighbors", "n_gap_neighbors", optional=True)
        for flag in ("multiscale", "blend"):
            if getattr(self, flag) is not None:
                check_flag(f"Vecchia's {flag}", getattr(self, flag))
        require_neighbours(problem.rows.count, max(self._counts()), problem.scaling.device)
        require_room(problem)

    def _learner(self, problem: Problem, tick: Tick) -> VecchiaLearner:
        return VecchiaLearner(self, problem, tick)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        n_rows = problem.rows.count
        with problem.progress.stage("Conditioning on all rows", n_rows, "row") as tick:
            posterior = VecchiaPosterior.condition(
                learned.prior.frozen(),
                problem.data,
                self._counts(),
                multiscale=self.multiscale,
                blend=bool(self.blend),
                gap_ratio=problem.tuning.vecchia.gap_ratio,
                seed=problem.seed,
            )
            tick(n_rows)
        return posterior

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return VecchiaPosterior.restore(prior, state)


def require_room(problem: Problem) -> None:
    """Refuse rows that would not fit beside their search tree, which is on the host."""
    for device in {CPU, problem.scaling.device}:
        require_matrix(
            problem.rows.count,
            problem.scaling.n_columns + 3,
            copies=8 if device == CPU else 4,
            what=f"The Vecchia backend on {problem.rows.count:,} rows",
            remedy='Use backend="svgp", which keeps no rows.',
            device=device,
        )
