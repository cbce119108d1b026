"""The exact backend, which learns from the evidence with the trend integrated out (REML).

log p(y) = -(r' C^-1 r + log |C| + log |H' C^-1 H|) / 2 + constant,    r = y - H beta
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Objective, Trace, fisher_scoring, lbfgs
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._base import Backend, Learned, Learner
from scalegp.backends._exact.posterior import DensePosterior, ExactEvidence, require_dense
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem

# The curvature is probed by steps of this size, on so many rows, for at most so many numbers.
_PROBE = 0.02
_PROBED_ROWS = 500
_MOST_PROBED = 40
_MOST_NEWTON_STEPS = 25


def _tolerance(n_rows: int) -> float:
    """In nats. Small problems are cheap to solve precisely; on large ones a nat is nothing."""
    return max(1e-4, min(1e-7 * n_rows**2, 1e-4 * n_rows))


def _objective(
    prior: Prior, data: Batch, vector: ParameterVector, checkpoint: Checkpoint
) -> Objective:
    evidence = partial(ExactEvidence(prior, data).with_gradient, vector)
    return checkpoint.remembering("exact evidence", prior.with_hyperprior(vector, evidence))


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
    objective = _objective(prior, data, vector, checkpoint)
    tolerance = tolerance or _tolerance(len(data.y))
    return lbfgs(objective, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


def _guessed_curvature(
    prior: Prior, rows: Batch, vector: ParameterVector, n_rows: int
) -> np.ndarray:
    """Minus the second derivatives (p, p) of the objective of `n_rows`, from those of a few."""
    evidence = partial(ExactEvidence(prior, rows).with_gradient, vector)
    point = vector.get()
    _, gradient = evidence()
    falls = []
    for unit in np.eye(vector.size):
        step = _PROBE * (1 if (point + _PROBE * unit <= vector.upper).all() else -1)
        vector.set(point + step * unit)
        falls.append((gradient - evidence()[1]) / step)
    vector.set(point)
    values, vectors = np.linalg.eigh(np.add(falls, np.transpose(falls)) / 2)
    of_all_rows = (vectors * np.abs(values)) @ vectors.T * n_rows / len(rows.y)
    return of_all_rows + prior.hyperprior_information(vector)


class ExactLearner(Learner):
    is_exact = True

    def __init__(self, backend: Backend, max_iter: int, problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend
        self._max_iter = max_iter

    def is_slow(self, prior: Prior) -> bool:
        return self.problem.rows.count > self.problem.tuning.exact_is_quick_up_to

    def start_score(self, prior: Prior) -> Callable[[], float]:
        return ExactEvidence(prior, self.problem.data).value

    def _by_newton(self, prior: Prior) -> Trace | None:
        """L-BFGS spends most of its steps on learning a curvature that a few rows give cheaply.

        None if that does not apply, or has not converged in a few steps.
        """
        problem = self.problem
        n_rows = problem.rows.count
        vector = prior.vector(n_rows)
        if not self.is_slow(prior) or not 0 < vector.size <= _MOST_PROBED:
            return None
        few = problem.sample.take(slice(_PROBED_ROWS))
        curvature = _guessed_curvature(prior, few, vector, n_rows)
        objective = _objective(prior, problem.data, vector, problem.checkpoint)
        trace = fisher_scoring(
            lambda: (*objective(), curvature),
            vector,
            max_iter=min(self._max_iter, _MOST_NEWTON_STEPS),
            tolerance=_tolerance(n_rows) / 2,
            tick=self.tick,
            is_guess=True,
        )
        return trace if trace.converged else None

    def learn(self, prior: Prior) -> Learned:
        problem = self.problem
        # Each of very many length scales creeps on for long, to no effect on the predictions.
        loose = problem.tuning.wide_tolerance * problem.rows.count if problem.is_wide else None
        if loose is None and (trace := self._by_newton(prior)):
            return Learned(prior, self._backend, trace)
        trace = maximise_exact(
            prior,
            problem.data,
            problem.checkpoint,
            max_iter=self._max_iter,
            tolerance=loose,
            tick=self.tick,
        )
        return Learned(prior, self._backend, trace)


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
