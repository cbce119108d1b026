"""Learning from the exact evidence, with the trend integrated out (REML).

log p(y) = -(r' C^-1 r + log |C| + log |H' C^-1 H|) / 2 + constant,    r = y - H beta
"""

from collections.abc import Callable

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._base import Backend, Learned, Learner
from scalegp.backends._exact.evidence import ExactEvidence
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


def _tolerance(n_rows: int) -> float:
    """In nats. Small problems are cheap to solve precisely; on large ones a nat is nothing."""
    return max(1e-4, min(1e-7 * n_rows**2, 1e-4 * n_rows))


def exact_score(prior: Prior, data: Batch) -> Callable[[], float]:
    """The evidence of `data` at whatever values the prior has when this is called."""
    return ExactEvidence(prior, data, prior.vector(len(data.y))).value


def maximise_exact(
    prior: Prior,
    data: Batch,
    checkpoint: Checkpoint,
    *,
    max_iter: int,
    tolerance: float | None = None,
    tick: Tick = no_tick,
) -> Trace:
    """Maximise the evidence of `data` from the prior's current values, to `tolerance` nats."""
    vector = prior.vector(len(data.y))
    if not vector.size:
        return Trace()
    objective = prior.with_hyperprior(vector, ExactEvidence(prior, data, vector))
    recorded = checkpoint.remembering("exact evidence", objective)
    tolerance = tolerance or _tolerance(len(data.y))
    return lbfgs(recorded, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


class ExactLearner(Learner):
    is_exact = True

    def __init__(self, backend: Backend, max_iter: int, problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend
        self._max_iter = max_iter

    def is_slow(self, prior: Prior) -> bool:
        return self.problem.rows.count > self.problem.tuning.exact_is_quick_up_to

    def start_score(self, prior: Prior) -> Callable[[], float]:
        return exact_score(prior, self.problem.data)

    def learn(self, prior: Prior) -> Learned:
        problem = self.problem
        # Each of very many length scales creeps on for long, to no effect on the predictions.
        loose = problem.tuning.wide_tolerance * problem.rows.count if problem.is_wide else None
        trace = maximise_exact(
            prior,
            problem.data,
            problem.checkpoint,
            max_iter=self._max_iter,
            tolerance=loose,
            tick=self.tick,
        )
        return Learned(prior, self._backend, trace)
