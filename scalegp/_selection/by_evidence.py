"""`kernel=None`, chosen by the exact evidence of a few hundred rows."""

import math
from collections.abc import Callable

from scalegp.backends._exact.learning import PILOT_ROWS, start_from_pilot
from scalegp.backends._problem import Prior, Problem
from scalegp.kernels import Matern

Bind = Callable[[Matern], Prior]

_FEWEST_ROWS = 15
_CLEAR_WIN, _CLEAR_WIN_A_ROW = 2.0, 0.008  # nats


def can_rotate(problem: Problem) -> bool:
    """Whether the default kernel tries a rotation."""
    return problem.scaling.n_columns in (2, 3) and not problem.scaling.geographic


def rotation_pays(problem: Problem, gain: float, n_rows: int) -> tuple[bool, str]:
    """Whether a gain in log evidence is worth the angles, by more than Schwarz's rule; and why."""
    angles = math.comb(problem.scaling.n_columns, 2)
    pays = gain > max(_CLEAR_WIN + angles * math.log(n_rows) / 2, 0.002 * n_rows)
    effect = f"raises the log evidence of {n_rows:,} rows by"
    if pays:
        return True, f"A rotation, as it {effect} {gain:,.0f}."
    return False, f"No rotation, as one {effect} only {max(gain, 0):,.0f}."


def _choose(
    problem: Problem, bind: Bind, first: float, ways: list[tuple[float, ...]], margin: float
) -> tuple[Prior, list[str]]:
    """Leave the smoothness `first` along one of `ways`, for as long as each step gains `margin`."""
    sample, best = problem.sample, bind(Matern(first))
    rows = min(len(sample.y), PILOT_ROWS)
    best_score = start_from_pilot(best, sample)
    for way in ways:
        for nu in way if best.kernel.nu == first else ():
            prior = bind(Matern(nu)).start_from(best)
            score = start_from_pilot(prior, sample, warm=True)
            if score < best_score + margin:
                break
            best, best_score = prior, score
    among = ", ".join(f"{nu:g}" for nu in sorted({first}.union(*ways)))
    choices = [f"Smoothness nu={best.kernel.nu:g} of {among}, by the evidence of {rows} rows."]
    if can_rotate(problem):
        turned = bind(Matern(best.kernel.nu, rotation="learn")).start_from(best)
        gain = start_from_pilot(turned, sample, warm=True) - best_score
        pays, reason = rotation_pays(problem, gain, rows)
        return turned if pays else best, [*choices, reason]
    return best, choices


def choose_for_all_rows(problem: Problem) -> tuple[Prior, list[str]]:
    """A prior at rough values, and why, when the pilot holds every row."""
    if problem.rows.count < _FEWEST_ROWS:
        return problem.bind(Matern(2.5)), ["Smoothness nu=2.5, as so few rows cannot tell."]
    return _choose(problem, problem.bind, 2.5, [(1.5, 0.5), (math.inf,)], _CLEAR_WIN)


def choose_for_basis(problem: Problem, bind: Bind) -> tuple[Prior, list[str]]:
    """The same for a few hundred basis functions, which cannot follow the roughest Matérn.

    A pilot cannot see fine detail, so a smoother kernel has to win clearly.
    """
    margin = _CLEAR_WIN_A_ROW * min(problem.rows.count, PILOT_ROWS)
    return _choose(problem, bind, 1.5, [(2.5, math.inf)], margin)
