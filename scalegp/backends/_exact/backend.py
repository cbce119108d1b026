"""The exact backend."""

from scalegp._data.rows import Batch
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Backend, Learned, Learner
from scalegp.backends._exact.learning import ExactLearner
from scalegp.backends._exact.posterior import DensePosterior, require_dense
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


class Exact(Backend):
    """The exact GP, by Cholesky factorisation and L-BFGS. O(n^3) time and O(n^2) memory.

    Rows with equal inputs are pooled, which changes no result; n counts the distinct ones.

    Args:
        max_iter: The most L-BFGS iterations.
        error_bars: `"local"` if a fit chose those, so that its `backend_` reproduces it. The
            model's own `error_bars=` overrides this.
    """

    name = "exact"
    _keeps_rows = True

    def __init__(self, *, max_iter: int = 200, error_bars: str | None = None) -> None:
        self.error_bars = error_bars
        self.max_iter = max_iter

    @property
    def _pooling(self) -> str:
        return "equal"

    def _check(self, problem: Problem) -> None:
        self._require_counts("max_iter")
        learns = problem.optimize or problem.noise is None
        require_dense(problem.rows.count, problem.scaling.device, copies=6 if learns else 3)

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        return ExactLearner(self, self.max_iter, problem, tick)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        return DensePosterior.condition(learned.prior.frozen(), problem.data)

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return DensePosterior.condition(prior, Batch(**state))
