"""The exact backend."""

from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._runtime.progress import Tick
from scalegp._selection.by_evidence import choose_for_all_rows
from scalegp.backends._base import Backend, Fit, Posterior
from scalegp.backends._exact.learning import PILOT_ROWS, learn_dense
from scalegp.backends._exact.posterior import DensePosterior, require_dense
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia.backend import Vecchia


class Exact(Backend):
    """The exact GP, by Cholesky factorisation and L-BFGS. O(n^3) time and O(n^2) memory.

    Args:
        max_iter: The most L-BFGS iterations.
    """

    name = "exact"

    def __init__(self, *, max_iter: int = 200) -> None:
        self.max_iter = max_iter

    def _fit(self, problem: Problem) -> Fit:
        self._require_counts("max_iter")
        learning = problem.optimize or problem.noise is None
        require_dense(problem.rows.count, problem.scaling.device, copies=6 if learning else 3)
        data = problem.rows.load()
        with problem.progress.stage("Learning hyperparameters") as tick:
            prior, sample, choices = self._start(problem, data, tick)
            trace = learn_dense(prior, data, sample, self.max_iter, tick)
        posterior = DensePosterior.condition(prior.frozen(), data)
        return Fit(posterior, self, trace, choices, bounds=prior.bounds_reached())

    @staticmethod
    def _start(problem: Problem, data: Batch, tick: Tick) -> tuple[Prior, Batch | None, list[str]]:
        """The prior; a sample to start from, unless it has been started; and what was chosen."""
        if problem.kernel is not None or not problem.optimize:
            return problem.bind(problem.given_kernel), None if problem.warm else problem.sample, []
        if len(data.y) <= PILOT_ROWS:
            prior, choices = choose_for_all_rows(problem)
            return prior, problem.sample, choices
        from scalegp._selection.by_prediction import choose_kernel

        prior, learner, choices = choose_kernel(problem, data, Vecchia().n_neighbors, tick)
        learner.settle(prior)
        return prior, None, choices

    def _restore(self, prior: Prior, state: dict[str, Tensor]) -> Posterior:
        return DensePosterior.condition(prior, Batch(**state))
