"""What the user left open: smoothness, rotation and the number of prediction neighbours."""

import math

from scalegp._data.rows import Batch
from scalegp._runtime.progress import Tick
from scalegp._selection.by_evidence import can_rotate, rotation_pays
from scalegp._selection.hold_out import HoldOut, gap_sizes
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.learning import Learner
from scalegp.backends._vecchia.likelihood import evidence_of
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.kernels import Matern

_SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
_HELD_OUT_ROWS, _HOLD_OUT_NEIGHBOURS = 4000, 60
_NEIGHBOUR_COUNTS = (30, 60, 120, 240)
# Twice the neighbours cost up to eight times the work, and must lower the CRPS by this share.
_WORTH_DOUBLING = 0.005


def choose_kernel(
    problem: Problem, data: Batch, k: int, tick: Tick
) -> tuple[Prior, Learner, list[str]]:
    """A roughly fitted Matérn, its learner, and why.

    The likelihood rewards smoothness between adjacent rows, and a smooth kernel then overshoots in
    gaps. So the smoothness is chosen by predictions instead.
    """
    rotation = "learn" if can_rotate(problem) else None
    best = problem.bind(Matern(_SMOOTHNESSES[0], rotation=rotation))
    learner = Learner(best, data, k, problem.seed, tick)
    learner.settle(best)
    gaps = gap_sizes(learner.rows, problem.scaling.n_columns)
    hold_out = HoldOut(learner.rows, gaps, _HELD_OUT_ROWS, _HOLD_OUT_NEIGHBOURS)

    def loss(prior: Prior) -> float:
        return hold_out.loss(Kriging(prior, learner.rows.data, evidence_of(prior, learner.terms)))

    least = loss(best)
    for nu in _SMOOTHNESSES[1:]:
        prior = problem.bind(Matern(nu, rotation=rotation)).start_from(best)
        learner.fit_roughly(prior)
        if not (value := loss(prior)) < least:
            break
        best, least = prior, value
    among = ", ".join(f"{nu:g}" for nu in _SMOOTHNESSES)
    choices = [f"Smoothness nu={best.kernel.nu:g} of {among}, by predicting {hold_out.describe()}."]
    if rotation:
        straight = problem.bind(Matern(best.kernel.nu)).start_from(best)
        gain = learner.fit_roughly(best) - learner.fit_roughly(straight)
        pays, reason = rotation_pays(problem, gain, len(data.y))
        return best if pays else straight, learner, [*choices, reason]
    return best, learner, choices


def choose_neighbours(
    rows: Neighbourhood, kriging: Kriging, quick: bool
) -> tuple[int, int, list[str]]:
    """The numbers of prediction neighbours among the rows and in gaps, and why.

    `quick` says that the compiled route runs.
    """
    if rows.count <= 2 * _NEIGHBOUR_COUNTS[-1]:
        return _NEIGHBOUR_COUNTS[-1], _NEIGHBOUR_COUNTS[-1], []

    def choose(gaps: list[int], fewest: int, what: str) -> tuple[int, str]:
        best, least, counts = 0, math.inf, [k for k in _NEIGHBOUR_COUNTS if k >= fewest]
        for k in counts:
            hold_out = HoldOut(rows, gaps, _HELD_OUT_ROWS if quick else _HELD_OUT_ROWS // 4, k)
            if not (loss := hold_out.loss(kriging)) < least - _WORTH_DOUBLING:
                break
            best, least = k, loss
        return best, f"{best} {what}, of {counts}, by predicting {hold_out.describe()}."

    near, reason = choose([1], 0, "prediction neighbours")
    gaps = gap_sizes(rows, kriging.prior.scaling.n_columns)[1:]
    if not gaps or near == _NEIGHBOUR_COUNTS[-1]:
        return near, near, [reason]
    far, gap_reason = choose(gaps, near, "neighbours in gaps")
    return near, far, [reason, gap_reason]
