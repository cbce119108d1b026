"""Optimisers over a `ParameterVector`. They maximise."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import Bounds, lsq_linear, minimize

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.progress import Tick, no_tick

Objective = Callable[[], tuple[float, np.ndarray]]
CurvedObjective = Callable[[], tuple[float, np.ndarray, np.ndarray]]

_LONGEST_STEP = 1.5
# A stalled search is as good as finished if changing any one number by 1% promises under a nat.
_SMALL_STEP, _NEGLIGIBLE_GAIN = 0.01, 1.0


@dataclass
class Trace:
    """How an optimisation went.

    Attributes:
        history: The objective after each iteration.
        converged: Whether it levelled off.
        stalled: Whether it stopped because no step gained, though the gradient promised a gain.
    """

    history: list[float] = field(default_factory=list)
    converged: bool = True
    stalled: bool = False


def _promises_gain(gradient: np.ndarray, vector: ParameterVector, tolerance: float) -> bool:
    """Whether a small step within the bounds should gain more than rounding could explain."""
    point = vector.get()
    step = _SMALL_STEP * np.sign(gradient) * vector.per_entry("step")
    allowed = np.clip(point + step, vector.lower, vector.upper) - point
    return float((allowed * gradient).max()) > max(tolerance, _NEGLIGIBLE_GAIN)


def lbfgs(
    objective: Objective,
    vector: ParameterVector,
    *,
    max_iter: int,
    tolerance: float,
    patience: int = 2,
    tick: Tick = no_tick,
) -> Trace:
    """Maximise `objective`, which reads the parameters, and leave them at the best point seen.

    Stops once `patience` iterations together gain less than `tolerance`.
    """
    trace = Trace()
    if not vector.size:
        return trace
    start = best = vector.get()
    first = objective()
    best_value, best_gradient = first
    trace.history.append(best_value)
    # L-BFGS-B's first step is the gradient itself, so scale that to a safe length.
    scale = max(float(np.abs(first[1]).max()), 1.0)
    levelled = False

    def negated(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, best_value, best_gradient
        vector.set(point)
        try:
            value, gradient = first if np.array_equal(point, start) else objective()
        except FactorisationError:
            value, gradient = np.nan, first[1]
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # A finite, worse value makes the line search step back; infinity would end it.
            return 1.0 + (abs(first[0]) - first[0]) / scale, np.zeros(vector.size)
        if value > best_value:
            best, best_value, best_gradient = point.copy(), value, gradient
        return -value / scale, -gradient / scale

    def after_iteration(_: np.ndarray) -> None:
        nonlocal levelled
        tick(1)
        trace.history.append(best_value)
        if len(trace.history) > patience and best_value - trace.history[-1 - patience] < tolerance:
            levelled = True
            raise StopIteration

    result = minimize(
        negated,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(vector.lower, vector.upper),
        callback=after_iteration,
        options={"maxiter": max_iter, "maxcor": 20, "maxls": 8, "ftol": 0, "gtol": 1e-5 / scale},
    )
    vector.set(best)
    ran_out = not levelled and result.nit >= max_iter
    # A line search also fails at the optimum, once rounding hides what little is left to gain.
    trace.stalled = not (levelled or ran_out) and _promises_gain(best_gradient, vector, tolerance)
    trace.converged = not (ran_out or trace.stalled)
    return trace


def _newton_step(
    gradient: np.ndarray, curvature: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """The step within bounds that maximises a quadratic model."""
    values, vectors = np.linalg.eigh(curvature)
    roots = np.sqrt(values.clip(1e-12 * values[-1] + 1e-9))
    box = (lower, np.maximum(upper, lower + 1e-12))
    return lsq_linear(roots[:, None] * vectors.T, gradient @ vectors / roots, box, "bvls").x


def fisher_scoring(
    objective: CurvedObjective,
    vector: ParameterVector,
    *,
    max_iter: int,
    tolerance: float,
    tick: Tick = no_tick,
) -> Trace:
    """Maximise an objective that also gives its expected curvature, by trust-region Newton steps.

    Stops once the next step promises less than `tolerance`.
    """
    point, radius = vector.get(), _LONGEST_STEP
    value, gradient, curvature = objective()
    trace = Trace([value])
    for _ in range(max_iter):
        lower, upper = (vector.lower - point).clip(-radius), (vector.upper - point).clip(max=radius)
        step = _newton_step(gradient, curvature, lower, upper)
        promised = step @ gradient - step @ curvature @ step / 2
        if not promised > tolerance:
            if radius < _SMALL_STEP:
                vector.set(point)
                trace.stalled = _promises_gain(gradient, vector, tolerance)
                trace.converged = not trace.stalled
            break
        vector.set(point + step)
        tick(1)
        try:
            trial = objective()
        except FactorisationError:
            trial = -np.inf, gradient, curvature
        gain, change = trial[0] - value, gradient - trial[1]
        radius = min(2 * radius, _LONGEST_STEP) if gain > promised / 4 else np.abs(step).max() / 3
        if gain > 0:
            point, (value, gradient, curvature) = vector.get(), trial
            trace.history.append(value)
            # Real data are not from the model, so correct the curvature along the step, as BFGS.
            expected = curvature @ step
            if 0.1 * (step @ expected) < step @ change < 10 * (step @ expected):
                curvature = curvature - np.outer(expected, expected) / (step @ expected)
                curvature += np.outer(change, change) / (step @ change)
    else:
        trace.converged = False
    vector.set(point)
    return trace


class Adam:
    """Adam with one rate per entry (`torch.optim` takes over a second to import its compiler)."""

    _MOMENTUM, _MEMORY = 0.9, 0.99

    def __init__(self, vector: ParameterVector, rates: np.ndarray) -> None:
        self._vector, self._rates = vector, rates
        # The number of steps, and the running means of the gradient and of its square.
        self.state = 0, np.zeros(vector.size), np.zeros(vector.size)

    def step(self, gradient: np.ndarray, damping: float = 1.0) -> None:
        """Move uphill, at `damping` times the rates."""
        steps, mean, square = self.state
        mean = mean + (1 - self._MOMENTUM) * (gradient - mean)
        square = square + (1 - self._MEMORY) * (gradient**2 - square)
        self.state = steps + 1, mean, square
        mean = mean / (1 - self._MOMENTUM ** (steps + 1))
        size = np.sqrt(square / (1 - self._MEMORY ** (steps + 1)))
        self._vector.set(self._vector.get() + damping * self._rates * mean / (size + 1e-8))
