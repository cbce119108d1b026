"""Learning hyperparameters from the exact evidence. The other backends start here too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._numerics.parameters import ParameterVector
from scalegp._runtime.progress import Tick, no_tick
from scalegp.backends._exact.evidence import ExactEvidence
from scalegp.backends._problem import Prior

PILOT_ROWS = 500
# Shifts of the log length scales and the log noise from their data-driven starts.
_STARTS = [(scale, noise) for scale in (0.0, -1.2, -2.4, -3.6) for noise in (0.0, 2.8)]
# How far a pilot on few rows may lead towards "this column or this kernel does not matter".
# The gradient vanishes out there, so the full fit could not come back.
_LONGEST, _FAINTEST = 2.0, -2.5


def try_starts(prior: Prior, vector: ParameterVector, evidence: Callable[[], float]) -> None:
    """Move to the best of a few starts: from too long a length scale, detail looks like noise."""
    guessed = vector.per_entry("guessed")
    scales, noise = (guessed & (vector.roles == role) for role in ("lengthscale", "noise"))
    typical = np.where(guessed, vector.centre, vector.get())
    starts = [vector.get(), *(typical + a * scales + b * noise for a, b in _STARTS)]
    distinct = {start.tobytes(): start for start in starts}.values()

    def score(start: np.ndarray) -> float:
        vector.set(start)
        return evidence() + prior.log_prior(vector)[0]

    if len(distinct) > 1:
        vector.set(max(distinct, key=score))


def _maximise(prior: Prior, data: Batch, max_iter: int, tolerance: float, tick: Tick) -> Trace:
    vector = prior.vector(len(data.y))
    objective = prior.with_prior(vector, ExactEvidence(prior, data, vector))
    return lbfgs(objective, vector, max_iter=max_iter, tolerance=tolerance, tick=tick)


@contextmanager
def networks_held(prior: Prior) -> Iterator[None]:
    """Inside the block a deep kernel's weights stay put, as a few rows would overfit them."""
    weights = [p.value for p in prior.covariance.parameters() if p.free and p.role == "network"]
    for tensor in weights:
        tensor.requires_grad_(False)
    try:
        yield
    finally:
        for tensor in weights:
            tensor.requires_grad_(True)


def start_from_pilot(prior: Prior, sample: Batch, *, warm: bool = False) -> float:
    """Fit `prior` roughly to the first rows of a random `sample`, as a start for more rows.

    Returns the objective reached. `warm` says that the current values are a good start.
    """
    with networks_held(prior):
        return _fit_pilot(prior, sample.take(slice(PILOT_ROWS)), warm)


def _fit_pilot(prior: Prior, pilot: Batch, warm: bool) -> float:
    vector = prior.vector(len(pilot.y))
    if not vector.size:
        return 0.0
    if not warm:
        try_starts(
            prior, vector, ExactEvidence(prior, pilot.take(slice(PILOT_ROWS // 2)), vector).value
        )
    trace = _maximise(prior, pilot, max_iter=30, tolerance=0.3, tick=no_tick)
    offset = vector.get() - vector.centre
    offset[(vector.roles == "lengthscale") & (offset > _LONGEST)] = _LONGEST
    offset[(vector.roles == "variance") & (offset < _FAINTEST)] = _FAINTEST
    vector.set(vector.centre + offset)
    return trace.history[-1]


def learn_dense(
    prior: Prior, data: Batch, sample: Batch | None, max_iter: int, tick: Tick = no_tick
) -> Trace:
    """Maximise the exact evidence of `data`, of which `sample` is a random part.

    Without a `sample`, the current values are taken to be a good start.
    """
    count = len(data.y)
    vector = prior.vector(count)
    if not vector.size:
        return Trace()
    if sample is not None:
        piloted = count > 2 * PILOT_ROWS
        if piloted:
            start_from_pilot(prior, sample)
        # A pilot that saw mostly noise may have had too few rows to resolve the function.
        if not piloted or float(prior.noise().detach()) > 0.5:
            try_starts(prior, vector, ExactEvidence(prior, data, vector).value)
    # Small problems are cheap to solve precisely; on large ones a fraction of a nat is nothing.
    tolerance = max(1e-4, min(1e-7 * count**2, 1e-4 * count))
    return _maximise(prior, data, max_iter, tolerance, tick)
