"""The exact backend."""

from torch import Tensor

from scalegp._data.rows import Batch
from scalegp.backends._backend import Backend, Fit, Posterior
from scalegp.backends._dense import DensePosterior, require_dense
from scalegp.backends._dense_search import learn_dense
from scalegp.backends._problem import Model, Problem
from scalegp.kernels import Matern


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
        require_dense(problem.rows.count, copies=6 if learning else 3)
        data = problem.rows.load()
        model = problem.bind(Matern() if problem.kernel is None else problem.kernel)
        with problem.progress.stage("Learning hyperparameters") as tick:
            trace = learn_dense(model, data, problem.sample, self.max_iter, tick)
        return Fit(DensePosterior.condition(model.frozen(), data), self._changed(), trace)

    def _restore(self, model: Model, state: dict[str, Tensor]) -> Posterior:
        return DensePosterior.condition(model, Batch(**state))
