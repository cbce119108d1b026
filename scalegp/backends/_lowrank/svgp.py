"""The stochastic variational GP (Hensman, Fusi and Lawrence, 2013).

`minibatch.py` trains it, and `sites.py` has what other likelihoods need.
"""

from dataclasses import replace

from numpy.typing import ArrayLike

from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Positive
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Learned, Learner
from scalegp.backends._lowrank.backend import LowRankLearner
from scalegp.backends._lowrank.inducing import Inducing
from scalegp.backends._lowrank.learnable import Learnable
from scalegp.backends._lowrank.minibatch import MinibatchTraining, Schedule
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.sites import SiteTraining, settle_sites
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


class SVGP(Inducing):
    """The bound of `VFE`, learned on minibatches, then one closed-form pass over all rows.

    It learns any other likelihood, and censored rows, from minibatches too. Such a fit ends with a
    few natural-gradient passes.

    Args:
        n_inducing, inducing, precision, error_bars: As for `VFE`.
        batch_size: Rows per step. `None` is 2,048; with a likelihood that is not Gaussian it grows
            to 8,192 by a million rows.
        max_iter: The most steps. The fit stops earlier once the bound levels off.
        learning_rate: Adam's rate, for the kernel, the noise and the inducing points.
        natural_rate: The natural-gradient rate, for the variational parameters.
    """

    name = "svgp"
    _variational = True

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
        error_bars: str | None = None,
    ) -> None:
        super().__init__(
            n_inducing=n_inducing,
            inducing=inducing,
            max_iter=max_iter,
            precision=precision,
            error_bars=error_bars,
        )
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.natural_rate = natural_rate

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
