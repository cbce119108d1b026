"""Fisher scoring, as Guinness (2021) uses it for Vecchia's likelihood, within a trust region.

With the gradient g and Fisher's information F, each step s maximises `g's - s'Fs / 2` within the
bounds and a box around the present point. The box grows while that model predicts the gain well,
and shrinks when it does not (Nocedal and Wright, 2006, chapter 4).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.optimize.stopping import SMALL_STEP, Trace, promises_gain
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.progress import Tick, no_tick

# The value, the gradient (p,) and the information (p, p) at the parameters' present values.
CurvedObjective = Callable[[], tuple[float, np.ndarray, np.ndarray]]

_LARGEST_RADIUS = 1.5


class _Quadratic(NamedTuple):
    """The model of the objective around one point. `curvature` is minus its Hessian."""

    value: float
    gradient: np.ndarray
    curvature: np.ndarray

    def gain(self, step: np.ndarray) -> float:
        return step @ self.gradient - step @ self.curvature @ step / 2

    def best_step(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The step (p,) within these limits that gains most.

        With `curvature = A'A` and `gradient = A'b`, that is the least-squares solution of `As = b`.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(self.curvature)
        floor = 1e-12 * eigenvalues[-1] + 1e-9
        roots = np.sqrt(eigenvalues.clip(min=floor))
        A = roots[:, None] * eigenvectors.T
        b = self.gradient @ eigenvectors / roots
        # SciPy refuses limits that coincide.
        upper = np.maximum(upper, lower + 1e-12)
        return lsq_linear(A, b, bounds=(lower, upper), method="bvls").x

    def corrected(self, step: np.ndarray, old_gradient: np.ndarray) -> "_Quadratic":
        """With the curvature along `step` set to what the gradients showed, as in BFGS.

        The information is the curvature only for data from the model, which real data are not.
        """
        expected_fall = self.curvature @ step
        observed_fall = old_gradient - self.gradient
        expected = step @ expected_fall
        observed = step @ observed_fall
        is_plausible = 0.1 * expected < observed < 10 * expected
        if not is_plausible:
            return self
        curvature = self.curvature - np.outer(expected_fall, expected_fall) / expected
        curvature += np.outer(observed_fall, observed_fall) / observed
        return self._replace(curvature=curvature)


def fisher_scoring(
    objective: CurvedObjective,
    vector: ParameterVector,
    *,
    max_iter: int,
    tolerance: float,
    tick: Tick = no_tick,
    is_guess: bool = False,
) -> Trace:
    """Maximise `objective`, which reads the parameters, and leave them at the best point seen.

    Stops once the next step promises less than `tolerance` nats. If the information `is_guess`,
    only the first counts, and the gradients correct that from then on.
    """
    point = vector.get()
    model = _Quadratic(*objective())
    history = [model.value]
    radius = _LARGEST_RADIUS
    for _ in range(max_iter):
        lower = (vector.lower - point).clip(min=-radius)
        upper = (vector.upper - point).clip(max=radius)
        step = model.best_step(lower, upper)
        promised = model.gain(step)
        is_worth_taking = promised > tolerance  # False for NaN too
        if not is_worth_taking:
            vector.set(point)
            has_collapsed = bool(radius < SMALL_STEP)
            stalled = has_collapsed and promises_gain(model.gradient, vector, tolerance)
            return Trace(history, converged=not stalled, stalled=stalled)

        vector.set(point + step)
        tick(1)
        try:
            trial = _Quadratic(*objective())
        except FactorisationError:
            trial = model._replace(value=-np.inf)
        if is_guess:
            trial = trial._replace(curvature=model.curvature)
        gain = trial.value - model.value
        kept_promise = gain > promised / 4
        radius = min(2 * radius, _LARGEST_RADIUS) if kept_promise else np.abs(step).max() / 3
        if gain > 0:
            point = vector.get()
            model = trial.corrected(step, model.gradient)
            history.append(model.value)
    vector.set(point)
    return Trace(history, converged=False)
