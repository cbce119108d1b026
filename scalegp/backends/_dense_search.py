"""Learning hyperparameters from the exact evidence. The other backends start here too."""

from collections.abc import Callable
from functools import partial

import numpy as np

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._numerics.parameters import ParameterVector
from scalegp._numerics.progress import Tick, no_tick
from scalegp.backends._dense import dense_evidence, dense_objective
from scalegp.backends._problem import Model
from scalegp.kernels import Matern

PILOT_ROWS = 500
# Shifts of the log length scales and the log noise from their data-driven starts.
_STARTS = [(scale, noise) for scale in (0.0, -1.2, -2.4, -3.6) for noise in (0.0, 2.8)]
# How far a pilot on few rows may lead towards "this column or this kernel does not matter".
# The gradient vanishes out there, so the full fit could not come back.
_LONGEST, _FAINTEST = 2.0, -2.5
_CLEAR_WIN = 0.008  # nats a row


def _try_starts(model: Model, data: Batch, vector: ParameterVector) -> None:
    """Move to the best of a few starts: from too long a length scale, detail looks like noise."""
    guessed = vector.per_entry("guessed")
    scales, noise = (guessed & (vector.roles == role) for role in ("lengthscale", "noise"))
    typical = np.where(guessed, vector.centre, vector.get())
    starts = [vector.get(), *(typical + a * scales + b * noise for a, b in _STARTS)]
    distinct = {start.tobytes(): start for start in starts}.values()

    def score(start: np.ndarray) -> float:
        vector.set(start)
        return dense_evidence(model, data) + model.log_prior(vector)[0]

    if len(distinct) > 1:
        vector.set(max(distinct, key=score))


def _climb(model: Model, data: Batch, max_iter: int, tolerance: float, tick: Tick) -> Trace:
    vector = model.vector(len(data.y))
    objective = model.with_prior(vector, partial(dense_objective, model, data, vector))
    return lbfgs(objective, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


def start_from_pilot(model: Model, sample: Batch, *, warm: bool = False) -> float:
    """Fit `model` roughly to the first rows of a random `sample`, as a start for more rows.

    Returns the objective reached. `warm` says that the current values are a good start.
    """
    pilot = sample.take(slice(PILOT_ROWS))
    vector = model.vector(len(pilot.y))
    if not vector.size:
        return 0.0
    if not warm:
        _try_starts(model, pilot.take(slice(PILOT_ROWS // 2)), vector)
    trace = _climb(model, pilot, max_iter=30, tolerance=0.3, tick=no_tick)
    offset = vector.get() - vector.centre
    offset[(vector.roles == "lengthscale") & (offset > _LONGEST)] = _LONGEST
    offset[(vector.roles == "variance") & (offset < _FAINTEST)] = _FAINTEST
    vector.set(vector.centre + offset)
    return trace.history[-1]


def choose_smoothness(
    bind: Callable[[Matern], Model], sample: Batch, candidates: tuple[float, ...]
) -> tuple[Model, list[str]]:
    """A Matérn model at its pilot's values, and why. `candidates` run from rough to smooth.

    Few rows cannot see fine detail, so a smoother kernel has to win clearly.
    """
    rows = min(len(sample.y), PILOT_ROWS)
    best = bind(Matern(candidates[0]))
    best_score = start_from_pilot(best, sample)
    for nu in candidates[1:]:
        model = bind(Matern(nu))
        model.vector(rows).set(best.vector(rows).get())
        score = start_from_pilot(model, sample, warm=True)
        if score < best_score + _CLEAR_WIN * rows:
            break
        best, best_score = model, score
    among = ", ".join(f"{nu:g}" for nu in candidates)
    return best, [f"Smoothness nu={best.kernel.nu:g} of {among}, by the evidence of {rows} rows."]


def learn_dense(
    model: Model, data: Batch, sample: Batch, max_iter: int, tick: Tick = no_tick
) -> Trace:
    """Maximise the exact evidence of `data`, of which `sample` is a random part."""
    count = len(data.y)
    vector = model.vector(count)
    if not vector.size:
        return Trace()
    piloted = count > 2 * PILOT_ROWS
    if piloted:
        start_from_pilot(model, sample)
    # A pilot that saw mostly noise may have had too few rows to resolve the function.
    if not piloted or float(model.noise().detach()) > 0.5:
        _try_starts(model, data, vector)
    # Small problems are cheap to solve precisely; on large ones a fraction of a nat is nothing.
    tolerance = max(1e-4, min(1e-7 * count**2, 1e-4 * count))
    return _climb(model, data, max_iter, tolerance, tick)
