"""The inducing-point backends: FITC, VFE and SVGP."""

from dataclasses import replace
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.landmarks import check_method, choose_landmarks, given_landmarks, spacing
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.compilation import builds
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Parameter, Positive, as_tensor
from scalegp.backends._base import Fit, Posterior
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.bound import Learnable
from scalegp.backends._lowrank.minibatch import MinibatchTraining, Schedule
from scalegp.backends._lowrank.posterior import LinearModel
from scalegp.backends._lowrank.sites import SitePosterior, settle_sites, with_sites
from scalegp.backends._problem import Prior, Problem

# A move of this many gaps between inducing points counts as much as a factor e in a length scale.
_STEP_IN_GAPS = 3.0
_BATCHES_A_PASS, _LARGEST_BATCH = 120, 8192


class _Inducing(LowRank):
    _size = "n_inducing"

    def __init__(
        self,
        *,
        n_inducing: int = 512,
        inducing: str | ArrayLike = "kmeans",
        max_iter: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.n_inducing = n_inducing
        self.inducing = inducing
        self.max_iter = max_iter
        self.precision = precision

    def _check(self, problem: Problem, prior: Prior) -> int:
        self._require_counts("n_inducing")
        if not isinstance(self.inducing, str):
            return len(given_landmarks("inducing", self.inducing, problem.scaling))
        check_method("inducing", self.inducing)
        return min(self.n_inducing, problem.rows.count)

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
            start, is_exact = given_landmarks("inducing", self.inducing, prior.scaling), False
        # Points at every distinct row make the prior exact, so moving them gains nothing.
        points = Parameter(
            start.clone().requires_grad_(problem.optimize and not is_exact), "points"
        )
        if points.free:
            coordinates = prior.covariance.coordinates(start.to(prior.scaling.device)).detach()
            points.step = _STEP_IN_GAPS * spacing(start, coordinates)

        def make_basis(dtype: torch.dtype) -> Basis:
            return NystromBasis.at(prior.covariance, prior.scaling.project(points.value), dtype)

        return Learnable(prior, make_basis, self._absorbs, [points])

    def _has_compiled_pass(self, linear: LinearModel, problem: Problem) -> bool:
        return not self._absorbs and builds("scalegp.backends._lowrank.decorrelated")

    def _resized(self, size: int) -> Self:
        method = self.inducing if isinstance(self.inducing, str) else "kmeans"
        return self._changed(n_inducing=size, inducing=method)

    def _settled(self, learnable: Learnable) -> "_Inducing":
        (points,) = learnable.basis_parameters
        if points.free or isinstance(self.inducing, str):
            inducing = learnable.prior.scaling.decode(points.value.detach()).numpy()
        else:
            inducing = as_tensor(self.inducing).numpy()
        return self._changed(n_inducing=len(inducing), inducing=inducing)

    def _restore_basis(self, prior: Prior, state: dict[str, Tensor]) -> Basis:
        return NystromBasis(prior.covariance, state["points"], state["whitener"])


class VFE(_Inducing):
    """Titsias's variational bound on M inducing points. O(n M^2) time, O(M^2) memory.

    Args:
        n_inducing: M, capped at the number of distinct rows.
        inducing: Where they start: any of the `landmarks` of `scalegp.features.Nystrom`, or points
            (M, d) in the user's units, which then set M.
        max_iter: The most L-BFGS iterations over all rows. `None` allows fewer as the rows grow,
            and none beyond 200,000, where minibatches do the learning.
        precision: `"auto"` computes the bulk products of a large fit in float32 if a probe
            against float64 passes. `"float64"` never does.
    """

    name = "vfe"


class FITC(_Inducing):
    """Inducing points, with the variance that they miss treated as extra noise in each row.

    It tends to underestimate the noise. The settings are those of `VFE`.
    """

    name = "fitc"
    _absorbs = True


class SVGP(_Inducing):
    """The bound of `VFE`, learned on minibatches, then one closed-form pass over all rows.

    It alone takes other likelihoods, which end with a few natural-gradient passes.

    Args:
        n_inducing, inducing, precision: As for `VFE`.
        batch_size: Rows per step. `None` is 2,048; with a likelihood that is not Gaussian it grows
            to 8,192 by a million rows.
        max_iter: The most steps. The fit stops earlier once the bound levels off.
        learning_rate: Adam's rate, for the kernel, the noise and the inducing points.
        natural_rate: The natural-gradient rate, for the variational parameters.
    """

    name = "svgp"
    _any_likelihood = True

    def __init__(
        self,
        *,
        n_inducing: int = 512,
        inducing: str | ArrayLike = "kmeans",
        batch_size: int | None = None,
        max_iter: int = Schedule.max_iter,
        learning_rate: float = Schedule.learning_rate,
        natural_rate: float = Schedule.natural_rate,
        precision: str = "auto",
    ) -> None:
        super().__init__(
            n_inducing=n_inducing, inducing=inducing, max_iter=max_iter, precision=precision
        )
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.natural_rate = natural_rate

    def _check(self, problem: Problem, prior: Prior) -> int:
        self._require_counts("batch_size", optional=True)
        self._require_rates("learning_rate", "natural_rate")
        return super()._check(problem, prior)

    def _training(self, learnable: Learnable, problem: Problem) -> MinibatchTraining:
        size, steps = Schedule.batch_size, self.max_iter or Schedule.max_iter
        if problem.likelihood is not None:
            # Such a fit ends with several passes, beside which larger batches cost little.
            size = min(max(size, problem.rows.count // _BATCHES_A_PASS), _LARGEST_BATCH)
        schedule = Schedule(self.batch_size or size, steps, self.learning_rate, self.natural_rate)
        return MinibatchTraining(learnable, problem, schedule, self.precision)

    def _learn(self, learnable: Learnable, problem: Problem) -> Trace:
        with problem.progress.stage("Learning hyperparameters") as tick:
            return self._training(learnable, problem).run(tick)

    def _fit(self, problem: Problem) -> Fit:
        if (likelihood := problem.likelihood) is None:
            return super()._fit(problem)
        count, rows = problem.rows.count, problem.rows.mapped(likelihood.as_gaussian)
        prior, choices = self._start(replace(problem, rows=rows))
        if not likelihood.has_noise:
            prior = replace(prior, noise=Positive(0.0, lambda: 1.0, role="noise", free=False))
        learnable = self._learnable(problem, replace(prior, likelihood=likelihood))
        training = self._training(with_sites(learnable, count), problem)
        with problem.progress.stage("Learning hyperparameters") as tick:
            trace = training.run(tick) if learnable.vector(count).size else Trace()
        bounds = prior.bounds_reached()
        settled, prior = self._settled(learnable), prior.frozen()
        final = settled._learnable(replace(problem, optimize=False), prior)
        natural = training.natural
        linear = replace(final.at(natural.dtype), prior=replace(prior, likelihood=likelihood))
        posterior, passes = settle_sites(linear, natural, problem)
        trace = Trace(trace.history + passes.history, trace.converged and passes.converged)
        return Fit(posterior, settled, trace, choices, bounds=bounds)

    def _restore(self, prior: Prior, state: dict[str, Tensor]) -> Posterior:
        if "grams" not in state:
            return super()._restore(prior, state)
        linear, (count, bound) = (
            LinearModel(prior, self._restore_basis(prior, state), False),
            state["numbers"].tolist(),
        )
        return SitePosterior(linear, state["grams"], int(count), bound)
