"""L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995), by SciPy.

This adds a stopping rule in nats, a first step of safe length, and a way back from points at which
the covariance cannot be factorised.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.optimize.stopping import Trace, promises_gain
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.progress import Tick, no_tick

# The value and the gradient (p,) at the parameters' present values.
Objective = Callable[[], tuple[float, np.ndarray]]

_REMEMBERED_STEPS = 20
_TRIALS_PER_LINE_SEARCH = 8
_FLAT_GRADIENT = 1e-5


class _Visit(NamedTuple):
    """The objective at one point (p,)."""

    point: np.ndarray
    value: float
    gradient: np.ndarray


class _Loss:
    """The objective as SciPy wants it: negated, scaled and always finite.

    Attributes:
        start: The visit to the point at which the parameters stood.
        best: The visit with the highest objective so far.
        scale: What the objective is divided by.
    """

    def __init__(self, objective: Objective, vector: ParameterVector) -> None:
        self._objective = objective
        self._vector = vector
        self.start = _Visit(vector.get(), *objective())
        self.best = self.start
        # L-BFGS-B's first step is the gradient itself, so scale that to a safe length.
        self.scale = max(float(np.abs(self.start.gradient).max()), 1.0)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        visit = self._visit(point)
        if visit is None:
            # A finite, worse value makes the line search step back; infinity would end it.
            worse_than_start = 1.0 + (abs(self.start.value) - self.start.value) / self.scale
            return worse_than_start, np.zeros(self._vector.size)
        if visit.value > self.best.value:
            self.best = visit
        return -visit.value / self.scale, -visit.gradient / self.scale

    def _visit(self, point: np.ndarray) -> _Visit | None:
        """None where the objective has no finite value or gradient."""
        self._vector.set(point)
        is_start = np.array_equal(point, self.start.point)
        try:
            visit = self.start if is_start else _Visit(point.copy(), *self._objective())
        except FactorisationError:
            return None
        is_finite = np.isfinite(visit.value) and np.isfinite(visit.gradient).all()
        return visit if is_finite else None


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

    Stops once `patience` iterations together gain less than `tolerance` nats.
    """
    if not vector.size:
        return Trace()
    loss = _Loss(objective, vector)
    history = [loss.start.value]

    def has_levelled() -> bool:
        return len(history) > patience and history[-1] - history[-1 - patience] < tolerance

    def after_iteration(_: np.ndarray) -> None:
        tick(1)
        history.append(loss.best.value)
        if has_levelled():
            raise StopIteration

    result = minimize(
        loss,
        loss.start.point,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(vector.lower, vector.upper),
        callback=after_iteration,
        options={
            "maxiter": max_iter,
            "maxcor": _REMEMBERED_STEPS,
            "maxls": _TRIALS_PER_LINE_SEARCH,
            "ftol": 0,
            "gtol": _FLAT_GRADIENT / loss.scale,
        },
    )
    vector.set(loss.best.point)
    if has_levelled():
        return Trace(history)
    if result.nit >= max_iter:
        return Trace(history, converged=False)
    # A line search also fails at the optimum, once rounding hides what little is left to gain.
    stalled = promises_gain(loss.best.gradient, vector, tolerance)
    return Trace(history, converged=not stalled, stalled=stalled)
