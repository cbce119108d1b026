"""The state-space backend's settings, and how it learns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scalegp._numerics.optimize import Trace, fisher_scoring, lbfgs
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Checkpoint, Tick, no_tick
from scalegp._table.rows import Batch
from scalegp.backends._base import Backend, Learned, Learner, Posterior, State
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._state_space.form import MOST_STATES, StateForm, time_axes
from scalegp.backends._state_space.passes import StateEvidence
from scalegp.backends._state_space.posterior import StatePosterior
from scalegp.kernels._covariance import Covariance

# A gradient takes some twenty arrays with a number for each row and state. Beyond this many,
# learning takes runs of adjacent rows from all over, which show the finest scale and the longest.
_LEARNING_NUMBERS = 2**20
_RUN_ROWS = 32
# Up to so many rows, it always takes them all.
FILTERED_ROWS = 20_000
# In nats: the least, and that for each row.
_TOLERANCES = (1e-3, 1e-5)
_SCORING_STEPS = 30


def time_axis(covariance: Covariance) -> int | None:
    """The one input that a kernel reads as a time, if it has few enough states."""
    axes = time_axes(covariance) or set()
    if len(axes) != 1:
        return None
    (axis,) = axes
    return axis if StateForm(covariance, axis).size <= MOST_STATES else None


def _axis_of(prior: Prior) -> int:
    axes = time_axes(prior.covariance)
    assert axes is not None
    (axis,) = axes or {0}
    return axis


def evidence_for(prior: Prior, problem: Problem) -> StateEvidence:
    """Of the rows to learn from."""
    data, axis = problem.data, _axis_of(prior)
    most = max(_LEARNING_NUMBERS // StateForm(prior.covariance, axis).size, FILTERED_ROWS)
    if len(data.y) > most:
        n_runs = len(data.y) // _RUN_ROWS
        runs = np.random.default_rng([problem.seed, 12]).choice(n_runs, most // _RUN_ROWS, False)
        order = data.X[:, axis].numpy().argsort(kind="stable")
        data = data.take(order[(runs[:, None] * _RUN_ROWS + np.arange(_RUN_ROWS)).ravel()])
    return StateEvidence(prior, data, axis)


def maximise(
    prior: Prior,
    evidence: StateEvidence,
    checkpoint: Checkpoint,
    max_iter: int,
    tolerance: float,
    tick: Tick = no_tick,
) -> Trace:
    """From the prior's present values, until a step promises under `tolerance` nats."""
    vector = prior.vector(len(evidence.rows.y))
    if not vector.size:
        return Trace()

    def objective(is_curved: bool) -> tuple[float, np.ndarray, np.ndarray]:
        whitened, gradient = evidence.with_gradient(vector)
        penalty, slope = prior.log_hyperprior(vector)
        curvature = prior.hyperprior_information(vector)
        if is_curved:
            curvature = curvature + evidence.information(whitened, vector)
        return whitened.trend.restricted + penalty, gradient + slope, curvature

    curved = checkpoint.remembering(
        "filtered information", lambda: (vector.get(), *objective(True))
    )
    n_steps = min(max_iter, _SCORING_STEPS)
    trace = fisher_scoring(curved, vector, max_iter=n_steps, tolerance=tolerance, tick=tick)
    if trace.converged or n_steps == max_iter:
        return trace
    # Scoring creeps along a ridge, whose curvature the information overstates.
    plain = checkpoint.remembering("filtered evidence", lambda: objective(False)[:2])
    rest = lbfgs(plain, vector, max_iter=max_iter - n_steps, tolerance=tolerance, tick=tick)
    return Trace(trace.history + rest.history, rest.converged, rest.stalled)


class _StateLearner(Learner):
    is_exact = True

    def __init__(self, backend: "StateSpace", problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend

    def is_slow(self, prior: Prior) -> bool:
        return False

    def start_score(self, prior: Prior) -> Callable[[], float]:
        return evidence_for(prior, self.problem).value

    def learn(self, prior: Prior) -> Learned:
        if prior.is_held:
            return Learned(prior, self._backend)
        evidence = evidence_for(prior, self.problem)
        least, for_each_row = _TOLERANCES
        n_rows = len(evidence.rows.y)
        # The search has left a chosen kernel near its optimum.
        tolerance = max(least, for_each_row * n_rows) * (10 if self.problem.is_chosen else 1)
        checkpoint, max_iter = self.problem.checkpoint, self._backend.max_iter
        trace = maximise(prior, evidence, checkpoint, max_iter, tolerance, self.tick)
        trace.history = [value * self.problem.rows.count / n_rows for value in trace.history]
        return Learned(prior, self._backend, trace)


@dataclass(kw_only=True, eq=False, repr=False)
class StateSpace(Backend):
    """The exact GP of a series, by a Kalman filter. O(n) time and memory.

    It takes sums and products of `Matern` with a `nu` of 0.5, 1.5 or 2.5, `Oscillator`,
    `RandomWalk`, `Periodic` and `Constant` on one column, and of `Linear` on any columns. The times
    may be uneven, in any order, and repeated.

    Args:
        max_iter: The most iterations of learning.
        error_bars, stretch: As for `Exact`.
    """

    name = "state_space"
    _keeps_rows = True
    _joins_outputs = False
    _takes_gpu = False

    max_iter: int = 200

    @property
    def _pooling(self) -> str:
        """Repeated times cost the filter nothing, but exact copies would hide the noise."""
        return "copies"

    def _refusal(self, problem: Problem) -> str | None:
        if problem.rows.remote:
            return "needs the rows in memory"
        is_open = problem.kernel is None and problem.optimize and problem.time_column is not None
        if is_open or time_axis(problem.bind(problem.given_kernel).covariance) is not None:
            return None
        return (
            "takes a kernel of one column, the time: a sum or product of Matern (nu 0.5, 1.5 or "
            f"2.5), Oscillator, RandomWalk, Periodic and Linear with at most {MOST_STATES} states. "
            "Name that column with time= or with each kernel's columns=, and put others in mean="
        )

    def _check(self, problem: Problem) -> None:
        self._require_counts("max_iter")
        require_matrix(
            problem.rows.count,
            problem.scaling.n_columns + problem.trend.size + 4,
            copies=4,
            what=f"The state-space backend on {problem.rows.count:,} rows",
            remedy='Use backend="vecchia", which can pool them, or "svgp", which keeps no rows.',
        )

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        return _StateLearner(self, problem, tick)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        prior = learned.prior.frozen()
        return StatePosterior.condition(prior, _axis_of(prior), problem.data)

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return StatePosterior.condition(prior, _axis_of(prior), Batch(**state))
