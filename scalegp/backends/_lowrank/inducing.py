"""Inducing points Z, and the backends VFE, FITC and SVGP (Hensman, Fusi and Lawrence, 2013).

The features `phi(x) = L^-1 k(Z, x)`, with `L L' = k(Z, Z)`, turn the GP into the linear model of
`weights.py`. `minibatch.py` trains SVGP, and `variational.py` has what other likelihoods need.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import torch
from numpy.typing import ArrayLike

from scalegp._bases.basis import Basis
from scalegp._bases.landmarks import check_method, choose_landmarks, given_landmarks, spacing
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Parameter, Positive, as_tensor
from scalegp._numerics.search import builds
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Learned, Learner, State
from scalegp.backends._lowrank.backend import LowRank, LowRankLearner
from scalegp.backends._lowrank.minibatch import MinibatchTraining, Schedule
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.variational import SiteTraining, VariationalModel, settle_sites
from scalegp.backends._lowrank.weights import Learnable, LinearModel, RowSums
from scalegp.backends._problem import Prior, Problem
from scalegp.kernels import Oscillator
from scalegp.kernels._inspection import summands

# A move of this many spacings of the inducing points counts like a factor e in a length scale.
_STEP_IN_SPACINGS = 3.0
# FITC's objective is no bound. With fewer rows for each coordinate of the points, moving them would
# explain the noise away (Bauer, van der Wilk and Rasmussen, 2016), unseen by leave-one-out.
_ROWS_A_COORDINATE = 5


@dataclass(kw_only=True, eq=False, repr=False)
class Inducing(LowRank):
    """The settings and the basis that VFE, FITC and SVGP share."""

    _size = "n_inducing"

    n_inducing: int = 512
    inducing: str | ArrayLike = "kmeans"

    def _basis_size(self, problem: Problem) -> int:
        self._require_counts("n_inducing")
        if not isinstance(self.inducing, str):
            return len(given_landmarks("inducing", self.inducing, problem.scaling))
        check_method("inducing", self.inducing)
        return min(self.n_inducing, problem.rows.count)

    def _for_sites(self) -> FITC:
        """A sharp site would be overtrusted, unless what the points miss counts as its noise."""
        return FITC(**{name: getattr(self, name) for name in FITC().get_params()})

    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        if isinstance(self.inducing, str):
            start, is_exact = choose_landmarks(
                self.inducing,
                self.n_inducing,
                problem.rows,
                prior.covariance,
                prior.scaling,
                problem.seed,
            )
        else:
            start = given_landmarks("inducing", self.inducing, prior.scaling)
            is_exact = False
        # Points at every distinct row make the model exact, so moving them gains nothing.
        moves = problem.optimize and not is_exact
        if self._absorbs and problem.rows.count < _ROWS_A_COORDINATE * start.numel():
            moves = False
        # Under a drifting cycle the objective has a kink wherever a point passes a row or another.
        if any(isinstance(term, Oscillator) for term in summands(prior.kernel)):
            moves = False
        points = Parameter(start.clone().requires_grad_(moves), "points")
        if points.free:
            coordinates = prior.covariance.coordinates(start.to(prior.scaling.device)).detach()
            points.step = _STEP_IN_SPACINGS * spacing(start, coordinates)

        def make_basis(dtype: torch.dtype) -> Basis:
            return NystromBasis.at(prior.covariance, prior.scaling.project(points.value), dtype)

        return Learnable(prior, make_basis, self._absorbs, [points])

    def _last_pass(
        self, linear: LinearModel, dtype: torch.dtype, problem: Problem, tick: Tick
    ) -> RowSums:
        n_rows = problem.rows.count
        is_large = n_rows * linear.basis.size**2 >= problem.tuning.low_rank.compiled_from
        may_compile = is_large and self.precision == "auto" and not self._absorbs
        if may_compile and builds("scalegp.backends._lowrank.decorrelated"):
            from scalegp.backends._lowrank.compiled_pass import CompiledPass

            compiled = CompiledPass.of(linear, problem.sample, n_rows)
            if compiled is not None:
                return compiled.sums(problem.rows, tick, problem.checkpoint.entry("compiled pass"))
        return super()._last_pass(linear, dtype, problem, tick)

    def _resized(self, size: int) -> Self:
        method = self.inducing if isinstance(self.inducing, str) else "kmeans"
        return self._changed(n_inducing=size, inducing=method)

    def _settled(self, learnable: Learnable) -> Inducing:
        (points,) = learnable.basis_parameters
        if points.free or isinstance(self.inducing, str):
            inducing = learnable.prior.scaling.decode(points.value.detach()).numpy()
        else:
            inducing = as_tensor(self.inducing).numpy()
        return self._changed(n_inducing=len(inducing), inducing=inducing)

    def _restore_basis(self, prior: Prior, state: State) -> Basis:
        return NystromBasis(prior.covariance, state["points"], state["whitener"])


class VFE(Inducing):
    """Titsias's variational bound on M inducing points. O(n M^2) time, O(M^2) memory.

    Args:
        n_inducing: M, capped at the number of distinct rows.
        inducing: Where they start: any of the `landmarks` of `scalegp.features.Nystrom`, or points
            (M, d) in the user's units, which then set M.
        max_iter: The most L-BFGS iterations over all rows. `None` allows fewer as the rows grow,
            and none beyond 50,000, where minibatches do the learning.
        precision: `"auto"` computes the bulk products of a large fit in float32 if a probe
            against float64 passes. `"float64"` never does.
        error_bars, stretch: As for `Exact`.
    """

    name = "vfe"


class FITC(Inducing):
    """Inducing points, with the variance that they miss treated as extra noise in each row.

    It tends to underestimate the noise. The settings are those of `VFE`.
    """

    name = "fitc"
    # This is all that sets it apart from VFE; `weights.py` has both likelihoods.
    _absorbs = True


@dataclass(kw_only=True, eq=False, repr=False)
class SVGP(Inducing):
    """The bound of `VFE`, learned on minibatches, then one closed-form pass over all rows.

    It learns any other likelihood, and censored rows, from minibatches too. Such a fit ends with a
    few natural-gradient passes.

    Args:
        n_inducing, inducing, precision, error_bars, stretch: As for `VFE`.
        batch_size: Rows per step. `None` is 2,048; with a likelihood that is not Gaussian it grows
            to 8,192 by a million rows.
        max_iter: The most steps. The fit stops earlier once the bound levels off.
        learning_rate: Adam's rate, for the kernel, the noise and the inducing points.
        natural_rate: The natural-gradient rate, for the variational parameters.
    """

    name = "svgp"

    batch_size: int | None = None
    max_iter: int = Schedule.max_iter
    learning_rate: float = Schedule.learning_rate
    natural_rate: float = Schedule.natural_rate

    def _check(self, problem: Problem) -> None:
        self._require_counts("batch_size", optional=True)
        self._require_rates("learning_rate", "natural_rate")
        super()._check(problem)

    def _schedule(self, usual_batch_size: int) -> Schedule:
        return Schedule(
            batch_size=self.batch_size or usual_batch_size,
            max_iter=self.max_iter or Schedule.max_iter,
            learning_rate=self.learning_rate,
            natural_rate=self.natural_rate,
        )

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        has_sites = isinstance(problem.observations, VariationalModel)
        return (_SiteLearner if has_sites else _GaussianLearner)(self, problem, tick)

    def _settle_sites(
        self, problem: Problem, learned: Learned
    ) -> tuple[list[WeightPosterior], Trace]:
        """`_condition`, for rows that are not Gaussian."""
        weights = learned.state["weights"]
        linear = self._held(problem, learned.prior).at(weights.dtype)
        return settle_sites(linear, weights, problem)


class _GaussianLearner(LowRankLearner):
    _backend: SVGP

    def _maximise(self, learnable: Learnable) -> Trace:
        schedule = self._backend._schedule(Schedule.batch_size)
        training = MinibatchTraining(learnable, self.problem, schedule, self._backend.precision)
        return training.run(self.tick)


class _SiteLearner(LowRankLearner):
    """For any other likelihood, or censored rows. Conditioning goes on from its weights."""

    _backend: SVGP

    def _batch_size(self) -> int:
        """Such a fit ends with several passes, beside which larger batches cost little."""
        by_rows = self.problem.rows.count // self._tuning.batches_a_pass
        return min(max(by_rows, Schedule.batch_size), self._tuning.largest_batch)

    def learn(self, prior: Prior) -> Learned:
        self._warm_up(prior)
        if not self.problem.likelihood._has_noise:
            # Only the pseudo-observations of the start had any.
            prior = replace(prior, noise=Positive(0.0, lambda: 1.0, role="noise", free=False))
        learnable = self._backend._learnable(self.problem, prior)
        schedule = self._backend._schedule(self._batch_size())
        training = SiteTraining(learnable, self.problem, schedule, self._backend.precision)
        trace = training.run(self.tick) if learnable.vector(self.problem).size else Trace()
        settled = self._backend._settled(learnable)
        return Learned(prior, settled, trace, {"weights": training.natural})
