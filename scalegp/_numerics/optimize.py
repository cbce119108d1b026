"""Optimisers over a `ParameterVector`. They maximise, and objectives are in nats.

To SciPy's L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995) we add a stopping rule in nats, a first step
of safe length, and a way back from points at which the covariance cannot be factorised.

Fisher scoring, as Guinness (2021) uses it for Vecchia's likelihood, keeps to a trust region. With
the gradient g and Fisher's information F, each step s maximises `g's - s'Fs / 2` within the bounds
and a box around the present point. The box grows while that model predicts the gain well, and
shrinks when it does not (Nocedal and Wright, 2006, chapter 4).

Adam (Kingma and Ba, 2015, algorithm 1) has one learning rate for each entry. Each step is
`rate * m / (sqrt(v) + epsilon)`, for running means m of the gradient and v of its square.
`torch.optim` is avoided, as it takes over a second to import its compiler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.optimize import Bounds, lsq_linear, minimize

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.progress import Tick, no_tick

# A search is as good as finished if changing any one number by 1% promises under a nat.
SMALL_STEP = 0.01
_NEGLIGIBLE_GAIN = 1.0
# The value and the gradient (p,) at the parameters' present values.
Objective = Callable[[], tuple[float, np.ndarray]]

_REMEMBERED_STEPS = 20
_TRIALS_PER_LINE_SEARCH = 8
_FLAT_GRADIENT = 1e-5
# A `Quadratic` at the parameters' present values, or at better ones that came for free.
CurvedObjective = Callable[[], tuple[np.ndarray, float, np.ndarray, np.ndarray]]

_LARGEST_RADIUS = 1.5
_MEAN_DECAY = 0.9  # beta_1
_SQUARE_DECAY = 0.99  # beta_2
_EPSILON = 1e-8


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


def promises_gain(gradient: np.ndarray, vector: ParameterVector, tolerance: float) -> bool:
    """Whether a small step within the bounds should gain more than rounding could explain."""
    point = vector.get()
    uphill = SMALL_STEP * np.sign(gradient) * vector.per_entry("step")
    allowed = np.clip(point + uphill, vector.lower, vector.upper) - point
    largest_gain = float((allowed * gradient).max())
    return largest_gain > max(tolerance, _NEGLIGIBLE_GAIN)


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


class Quadratic(NamedTuple):
    """The model of the objective around one point (p,). `curvature` is minus its Hessian."""

    point: np.ndarray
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

    def corrected(self, old: "Quadratic") -> "Quadratic":
        """With the curvature along the step from `old` set to what the gradients show, as in BFGS.

        The information is the curvature only for data from the model, which real data are not.
        """
        step = self.point - old.point
        expected_fall = self.curvature @ step
        observed_fall = old.gradient - self.gradient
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
    model = Quadratic(*objective())
    history = [model.value]
    radius = _LARGEST_RADIUS
    for _ in range(max_iter):
        lower = (vector.lower - model.point).clip(min=-radius)
        upper = (vector.upper - model.point).clip(max=radius)
        step = model.best_step(lower, upper)
        promised = model.gain(step)
        is_worth_taking = promised > tolerance  # False for NaN too
        if not is_worth_taking:
            vector.set(model.point)
            has_collapsed = bool(radius < SMALL_STEP)
            stalled = has_collapsed and promises_gain(model.gradient, vector, tolerance)
            return Trace(history, converged=not stalled, stalled=stalled)

        vector.set(model.point + step)
        tick(1)
        try:
            trial = Quadratic(*objective())
        except FactorisationError:
            trial = model._replace(value=-np.inf)
        if is_guess:
            trial = trial._replace(curvature=model.curvature)
        gain = trial.value - model.value
        kept_promise = gain > promised / 4
        radius = min(2 * radius, _LARGEST_RADIUS) if kept_promise else np.abs(step).max() / 3
        if gain > 0:
            model = trial.corrected(model)
            history.append(model.value)
    vector.set(model.point)
    return Trace(history, converged=False)


class AdamState(TypedDict):
    """The number of steps taken, and the running means (p,) of the gradient and of its square."""

    steps: int
    mean: np.ndarray
    square: np.ndarray


class Adam:
    """Moves `vector` uphill at the learning `rates` (p,).

    Attributes:
        state: All that it remembers. A step replaces it and changes no part of it, so a checkpoint
            can hold it without a copy. Assign it to resume.
    """

    def __init__(self, vector: ParameterVector, rates: np.ndarray) -> None:
        self._vector = vector
        self._rates = rates
        self.state = AdamState(steps=0, mean=np.zeros(vector.size), square=np.zeros(vector.size))

    def step(self, gradient: np.ndarray, damping: float = 1.0) -> None:
        """Take one step on this gradient (p,), at `damping` times the rates."""
        old = self.state
        steps = old["steps"] + 1
        mean = old["mean"] + (1 - _MEAN_DECAY) * (gradient - old["mean"])
        square = old["square"] + (1 - _SQUARE_DECAY) * (gradient**2 - old["square"])
        self.state = AdamState(steps=steps, mean=mean, square=square)

        # Both means start at zero, which biases the early ones.
        unbiased_mean = mean / (1 - _MEAN_DECAY**steps)
        unbiased_square = square / (1 - _SQUARE_DECAY**steps)
        move = damping * self._rates * unbiased_mean / (np.sqrt(unbiased_square) + _EPSILON)
        self._vector.set(self._vector.get() + move)


def bisect(
    rising: Callable[[np.ndarray], np.ndarray], wanted: np.ndarray, reach: float
) -> np.ndarray:
    """Where, within `reach` of 0, each of n rising functions passes its `wanted` value (n,)."""
    x = np.zeros(len(wanted))
    for step in reach / 2 ** np.arange(1, 53):
        x += np.where(rising(x) <= wanted, step, -step)
    return x
