"""`n_restarts`: rough fits from random starts, of which the best goes on."""

import numpy as np

from scalegp._selection import thresholds
from scalegp._selection.starts import fit_pilot, has_few_rows, shortest_shift
from scalegp.backends import Vecchia
from scalegp.backends._base import Learner
from scalegp.backends._prior import Prior


def _fit_roughly(prior: Prior, learner: Learner) -> float:
    """The objective reached: of all the rows if the backend keeps them, or else of a pilot's."""
    problem = learner.problem
    if has_few_rows(problem) or learner.start_score(prior) is None:
        return fit_pilot(prior, problem, warm=True)
    quicker = Vecchia()._learner(problem, learner.tick)
    quicker.settle(prior)
    return quicker.fit_roughly(prior)


def best_of_restarts(prior: Prior, learner: Learner) -> list[str]:
    """Move `prior` to the best that its own start and the random ones lead to, and say which."""
    problem = learner.problem
    if not problem.n_restarts or prior.is_held:
        return []
    vector = prior.vector(problem.rows.count)
    own_start = vector.get()
    # Length scales range down to the distance between adjacent rows, and the rest as their priors.
    is_lengthscale = vector.roles == "lengthscale"
    stds = np.nan_to_num(vector.per_entry("spread"), posinf=0.0)
    vector.set(np.where(is_lengthscale, vector.centre, own_start))
    shortest = shortest_shift(prior, problem.sample.X)
    rng = np.random.default_rng([problem.seed, 8])
    starts = [own_start]
    for _ in range(problem.n_restarts):
        shifts = stds * rng.standard_normal(vector.size) + is_lengthscale * rng.uniform(shortest, 0)
        starts.append(np.where(stds > 0, vector.centre + shifts, own_start))

    scores, ends = [], []
    for point in starts:
        vector.set(point)
        scores.append(_fit_roughly(prior, learner))
        ends.append(vector.get())
    best = int(np.nanargmax(scores))
    gain = scores[best] - scores[0]
    if not gain > thresholds.PILOT_TOLERANCE:
        vector.set(own_start)
        return [f"None of {problem.n_restarts} random starts did better than the fit's own."]
    vector.set(ends[best])
    return [f"The best of {problem.n_restarts} random starts, as it gained {gain:,.1f} nats."]
