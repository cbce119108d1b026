"""How much a point promises: the log of its expected gain in hypervolume, times its chances.

    a(x) = log sum_boxes prod_k E[(min(g_k, u_k) - l_k)+]  +  log P(feasible)  +  c log P(works)

The boxes, from l to u, make up what the front does not dominate (Yang and others, 2019). With one
objective that is expected improvement, whose logarithm is taken as by Ament and others (2023). The
front is that of the posterior means. Points in flight are believed to give their means too.

A cheaper run cannot be the best, and is worth what it may move the means by. So its g varies only
that much, and its front is that of the runs at all fidelities. Every gain is divided by its cost.

`thompson` (1933) instead takes the lowest point of each pathwise draw (Wilson and others, 2020).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import erfcx, log_ndtr, ndtr

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.bo._history import History
from scalegp.bo._space import Space
from scalegp.bo._surrogate import Surrogate, are_penalties

# The boxes multiply with the objectives, so with many of those only some of the front counts.
_MOST_BOXES = 2000
# c. A failed run teaches nothing of the objectives, and so costs more than its lost improvement.
# With the optimum beside a region of failures, 3 loses a tenth of the runs, and 8 half as many.
_AVERSION = 8
# Without a limit on an objective, its reference lies beyond the front's worst, by these shares of
# the front's extent and of the gains' std.
_MARGIN = 0.1
_LEAST_MARGIN = 0.1
_MOST_BELIEVED_FAILURES = 500
_PROBES = 256
_ROOT_2_PI = math.sqrt(2 * math.pi)
_VALUES_AT_ONCE = 2**24


def are_undominated(gains: np.ndarray) -> np.ndarray:
    """Marks the Pareto front (n,) of gains (n, m): no other row matches in all and beats in one."""
    is_kept = np.ones(len(gains), bool)
    for row in np.lexsort(-gains.T):
        if is_kept[row]:
            is_kept &= (gains > gains[row]).any(axis=1) | (gains == gains[row]).all(axis=1)
    return is_kept


def open_boxes(front: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper corners (b, m) of disjoint boxes.

    They make up all that lies above the `reference` (m,), and is not dominated by the front (n, m).
    """
    lower, upper = reference[None].copy(), np.full((1, len(reference)), np.inf)
    for point in front[np.argsort(-(front - reference).prod(1), kind="stable")]:
        if len(lower) > _MOST_BOXES:
            break
        is_cut = (lower < point).all(axis=1)
        lowers, uppers = [lower[~is_cut]], [upper[~is_cut]]
        low, high = lower[is_cut], upper[is_cut]
        for axis, value in enumerate(point):
            sticks_out = high[:, axis] > value
            beyond = low[sticks_out]
            beyond[:, axis] = value
            lowers.append(beyond)
            uppers.append(high[sticks_out])
            high[:, axis] = high[:, axis].clip(max=value)
        lower, upper = np.vstack(lowers), np.vstack(uppers)
    return lower, upper


def log_improvement(z: np.ndarray) -> np.ndarray:
    """`log E[(z + e)+]` for a standard normal e."""
    near = np.maximum(z, -1)
    found = np.log(near * ndtr(near) + np.exp(-(np.minimum(near, 40) ** 2) / 2) / _ROOT_2_PI)
    if (is_far := z < -1).any():
        far = np.minimum(-z[is_far], 1e6)
        left = 1 - far * erfcx(far / 2**0.5) * _ROOT_2_PI / 2
        found[is_far] = np.log(np.where(far < 1e3, left, far**-2) / _ROOT_2_PI) - far**2 / 2
    return found


def _log_difference(larger: np.ndarray, smaller: np.ndarray) -> np.ndarray:
    return larger + np.log(-np.expm1((smaller - larger).clip(max=-1e-14)))


def _log_chance_within(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For a standard normal. It is taken in whichever tail keeps its digits."""
    is_above = low > 0
    return _log_difference(
        log_ndtr(np.where(is_above, -low, high)), log_ndtr(np.where(is_above, -high, low))
    )


def _least_gain(objective: Surrogate, worst_loss: float) -> float:
    """NaN if there is no limit, or if it lies beyond the objective's scale."""
    with np.errstate(invalid="ignore", divide="ignore"):
        gain = float(objective.scale.gains(np.array(worst_loss)))
    return gain if math.isfinite(gain) else math.nan


def fit_outcome(space: Space, history: History, place: int, is_objective: bool) -> Surrogate | None:
    """Of an objective or a constrained outcome, from every source; or None if it has no value."""
    campaigns = [history, *history.related]
    U = np.vstack([one.points for one in campaigns])
    each = [(one.losses if is_objective else one.measures)[:, place] for one in campaigns]
    if is_objective:
        each = [np.where(are_penalties(losses), np.nan, losses) for losses in each]
    values = np.concatenate(each)
    if np.isnan(values).all():
        return None
    firsts = space.n_fidelities * np.arange(len(campaigns))
    sources = space.sources(U) + firsts.repeat([len(one.points) for one in campaigns])
    are_several = space.n_fidelities > 1 or sources[~np.isnan(values)].any()
    return Surrogate.fit(space, U, values, sources if are_several else None, may_warp=is_objective)


@dataclass(frozen=True)
class Acquisition:
    """Called with points (q, d), it gives a (q,).

    Attributes:
        constraints: Each with the least and the greatest gain that is feasible.
        working: Its loss is -1 where runs work, and 1 where they fail. It is None if all have.
        probes: Points all over the space.
        reference: The least gain (m,) of each objective that is of use. It is NaN if none is set.
        feasible: The tried and believed points that count as such, at the real fidelity.
        feasible_gains: The posterior means there, which believing does not change.
        scouted: The points that count as feasible at the other fidelities.
    """

    space: Space
    objectives: list[Surrogate]
    constraints: list[tuple[Surrogate, np.ndarray]]
    working: Surrogate | None
    probes: np.ndarray
    reference: np.ndarray
    feasible: np.ndarray
    feasible_gains: np.ndarray
    scouted: np.ndarray
    is_scouting: bool = False

    @classmethod
    def of(cls, space: Space, history: History) -> "Acquisition":
        """Every objective must have a value."""
        U = history.points
        is_penalty = np.column_stack([are_penalties(losses) for losses in history.losses.T])
        fits = (fit_outcome(space, history, place, True) for place in range(is_penalty.shape[1]))
        objectives = list(filter(None, fits))

        has_worked = ~is_penalty.any(axis=1)
        is_feasible = history.counts & has_worked
        constraints = []
        for place, (low, high) in enumerate(history.limits):
            values = history.measures[:, place]
            if (outcome := fit_outcome(space, history, place, False)) is not None:
                constraints.append((outcome, outcome.scale.gains(np.array([high, low]))))
                expected = outcome.scale.losses(outcome.moments(U)[0])
                values = np.where(np.isnan(values), expected, values)
                is_feasible &= (low <= values) & (values <= high)

        failures = np.vstack([history.failed, history.pruned, U[~has_worked]])
        working = None
        if len(failures):
            labels = np.repeat([-1.0, 1.0], [has_worked.sum(), len(failures)])
            working = Surrogate.fit(space, np.vstack([U[has_worked], failures]), labels)
        # Or else a region in which runs fail would stay unknown, and so attractive, for ever.
        objectives = [one.believing(failures[-_MOST_BELIEVED_FAILURES:]) for one in objectives]
        probes = space.spread(_PROBES, 0) if len(objectives) > 1 else U[:0]
        worst = np.broadcast_to(history.worst, len(objectives))
        reference = np.array(list(map(_least_gain, objectives, worst)))
        models, no_gains = (objectives, constraints, working), np.empty((0, len(objectives)))
        empty = cls(space, *models, probes, reference, U[:0], no_gains, U[:0])
        feasible = U[is_feasible]
        if places := list(space.held.keys() - {space.fidelity}):
            # The runs to beat are the known ones as they would do with these settings.
            moved = np.where(np.isin(range(space.width), places), space.spread(1, 0)[0], feasible)
            feasible = moved[space.holds(space.unrounded(moved)) & empty.is_likely(moved)]
        return empty._counting(feasible)

    def _counting(self, U: np.ndarray) -> "Acquisition":
        """With more feasible points."""
        is_real = self.space.sources(U) == 0
        return replace(
            self,
            feasible=np.vstack([self.feasible, U[is_real]]),
            feasible_gains=np.vstack([self.feasible_gains, self.gains(U[is_real])]),
            scouted=np.vstack([self.scouted, U[~is_real]]),
        )

    def is_likely(self, U: np.ndarray) -> np.ndarray:
        return self.log_chance(U) > math.log(0.5)

    @cached_property
    def _scouts(self) -> "Acquisition":
        """For the cheaper runs."""
        scouts = replace(self, scouted=self.scouted[:0], is_scouting=True)
        return scouts._counting(self.space.as_real(self.scouted))

    def _moments(self, outcome: Surrogate, U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outcome.revisions(U) if self.is_scouting else outcome.moments(U)

    def believing(self, U: np.ndarray) -> "Acquisition":
        if not len(U):
            return self
        return replace(
            self._counting(U[self.is_likely(U)]),
            objectives=[outcome.believing(U) for outcome in self.objectives],
            constraints=[(outcome.believing(U), gains) for outcome, gains in self.constraints],
        )

    def gains(self, U: np.ndarray) -> np.ndarray:
        """The posterior means (q, m)."""
        return np.column_stack([outcome.moments(U)[0] for outcome in self.objectives])

    def leaders(self, count: int) -> np.ndarray:
        """The feasible points on the front; or for one objective, the best `count` of them."""
        if len(self.scouted):
            return self._scouts.leaders(count)
        gains = self.feasible_gains
        if len(self.objectives) > 1:
            return self.feasible[are_undominated(gains)]
        return self.feasible[np.argsort(-gains[:, 0], kind="stable")[:count]]

    @cached_property
    def _boxes(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each objective, the values at which boxes end; and which of those are each one's."""
        gains = self.feasible_gains
        front = gains[are_undominated(gains)]
        # The runs so far may cover only a part of the front that the model expects.
        is_likely = self.is_likely(self.probes)
        expected = np.vstack([front, self.gains(self.probes)[is_likely]])
        expected = expected[are_undominated(expected)]
        margin = np.maximum(_MARGIN * np.ptp(expected, axis=0), _LEAST_MARGIN)
        guessed = np.minimum(expected.min(0) - margin, front.max(0) - margin)
        reference = np.where(np.isnan(self.reference), guessed, self.reference)
        lower, upper = open_boxes(front, reference)
        found = []
        for low, high in zip(lower.T, upper.T, strict=True):
            ends = np.union1d(low, high[np.isfinite(high)])
            found.append((ends, ends.searchsorted(low), ends.searchsorted(high)))
        return found

    def log_improvement(self, U: np.ndarray) -> np.ndarray:
        """Until a point is feasible, any that is would be an improvement."""
        if not len(self.feasible):
            return np.zeros(len(U))
        if len(self.objectives) == 1:
            mean, std = self._moments(self.objectives[0], U)
            return np.log(std) + log_improvement((mean - self.feasible_gains.max()) / std)
        of_boxes: np.ndarray = np.zeros(1)
        for outcome, (ends, lower, upper) in zip(self.objectives, self._boxes, strict=True):
            mean, std = (part[:, None] for part in self._moments(outcome, U))
            beyond = np.log(std) + log_improvement((mean - ends) / std)
            beyond = np.hstack([beyond, np.full((len(U), 1), -np.inf)])
            of_boxes = of_boxes + _log_difference(beyond[:, lower], beyond[:, upper])
        return np.logaddexp.reduce(of_boxes, axis=1)

    def log_chance(self, U: np.ndarray) -> np.ndarray:
        """Of being feasible and of working."""
        total = np.zeros(len(U))
        for outcome, (least, greatest) in self.constraints:
            mean, std = outcome.moments(U)
            # A measured value never meets an equality, so it is asked to come near.
            slack = 0.01 * (least == greatest)
            total += _log_chance_within(
                (least - slack - mean) / std, (greatest + slack - mean) / std
            )
        return total + _AVERSION * self.log_working(U)

    def log_working(self, U: np.ndarray) -> np.ndarray:
        if self.working is None:
            return np.zeros(len(U))
        mean, std = self.working.moments(U)
        spread = np.sqrt(std**2 + self.working.noise)
        return log_ndtr((mean - self.working.scale.gains(np.zeros(1))) / spread)

    def __call__(self, U: np.ndarray) -> np.ndarray:
        values = np.empty(len(U))
        is_real = self.space.sources(U) == 0
        for rows in filter(len, map(np.flatnonzero, (is_real, ~is_real))):
            judge = self if is_real[rows[0]] else self._scouts
            for part in spans(len(rows), chunk_rows(200 * len(self.objectives))):
                points = U[rows[part]]
                values[rows[part]] = judge.log_improvement(points) + self.log_chance(points)
        return values if self.space.fidelity is None else values - self.space.log_costs(U)


def thompson(
    gp: GPRegressor, candidates: Any, n: int = 1, *, maximize: bool = False, random_state: Any = 0
) -> np.ndarray:
    """The positions (n,) of distinct `candidates` (m, d), each the lowest of one posterior draw.

    The cost is linear in m, so 10^5 candidates are no trouble.
    """
    fitted_model(gp, "thompson")
    if check_count("n", n) > len(candidates):
        raise ValueError(f"There are {len(candidates)} candidates, too few for a batch of {n}.")
    rng = np.random.default_rng(draw_seed(random_state))
    draws_at_once = max(_VALUES_AT_ONCE // len(candidates), 1)
    chosen: list[int] = []
    while len(chosen) < n:
        paths = gp.sample_paths(min(n - len(chosen), draws_at_once), rng)
        for draw in paths(candidates).T:
            values = -draw if maximize else draw
            values[chosen] = np.inf
            chosen.append(int(values.argmin()))
    return np.array(chosen)
