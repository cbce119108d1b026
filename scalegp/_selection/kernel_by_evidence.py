"""`kernel=None`, chosen by the exact evidence of a few hundred rows."""

import math
from typing import Any

import numpy as np

from scalegp._selection import thresholds
from scalegp._selection.starts import fit_pilot
from scalegp.backends._base import Learner
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


def can_rotate(problem: Problem) -> bool:
    """Whether the default kernel tries a rotation."""
    return problem.n_kernel_columns in (2, 3) and not problem.scaling.geographic


def rotation_pays(problem: Problem, gain: float, n_rows: int) -> tuple[bool, str]:
    """Whether a gain in log evidence is worth the angles, by more than Schwarz's rule; and why."""
    n_angles = math.comb(problem.n_kernel_columns, 2)
    price = thresholds.CLEAR_WIN + n_angles * math.log(n_rows) / 2
    effect = f"raises the log evidence of {n_rows:,} rows by"
    if gain > max(price, thresholds.LEAST_GAIN_OF_ROTATION * n_rows):
        return True, f"A rotation, as it {effect} {gain:,.0f}."
    return False, f"No rotation, as one {effect} only {max(gain, 0):,.0f}."


def _choose(
    learner: Learner, first: float, ways: list[tuple[float, ...]], margin: float
) -> tuple[Prior, list[str]]:
    """Leave the smoothness `first` along one of `ways`, for as long as each step gains `margin`."""
    problem = learner.problem
    n_rows = min(len(problem.sample.y), thresholds.PILOT_ROWS)
    best = learner.bind(problem.matern(first))
    best_score = fit_pilot(best, problem)
    for way in ways:
        for nu in way:
            candidate = learner.bind(problem.matern(nu)).start_from(best)
            score = fit_pilot(candidate, problem, warm=True)
            if score < best_score + margin:
                break
            best, best_score = candidate, score
        if best.kernel.nu != first:
            break
    among = ", ".join(f"{nu:g}" for nu in sorted({first}.union(*ways)))
    choices = [f"Smoothness nu={best.kernel.nu:g} of {among}, by the evidence of {n_rows} rows."]
    if not can_rotate(problem):
        return best, choices
    rotated = learner.bind(problem.matern(best.kernel.nu, rotation="learn")).start_from(best)
    gain = fit_pilot(rotated, problem, warm=True) - best_score
    pays, reason = rotation_pays(problem, gain, n_rows)
    return rotated if pays else best, [*choices, reason]


def _choose_for_small_map(learner: Learner) -> tuple[Prior, list[str]]:
    """Rough and the same in every direction, unless the evidence is clear.

    A few hundred sites seldom pin these down, and a kernel that is wrongly smooth or wrongly
    stretched overshoots far more than a wrongly rough one loses.
    """
    problem = learner.problem
    n_rows = problem.rows.count
    # A length scale that is given as one number is shared.
    first = learner.bind(problem.matern(0.5))
    fit_pilot(first, problem)
    shared = float(np.sqrt(np.prod(first.covariance.describe().lengthscale)))
    shapes: list[tuple[dict[str, Any], float, str]]
    shapes = [({"lengthscale": shared}, 0.0, "One length scale for both columns")]
    if not problem.scaling.geographic:
        for_each_number = thresholds.CLEAR_WIN + math.log(n_rows) / 2
        shapes += [
            ({}, for_each_number, "A length scale for each column"),
            ({"rotation": "learn"}, 2 * for_each_number, "A rotation"),
        ]

    candidates = []
    for settings, price_of_shape, shape in shapes:
        last = None
        best_of_shape = -math.inf
        for nu, price in zip(thresholds.SMOOTHNESSES, thresholds.PRICES_ON_A_MAP, strict=True):
            prior = learner.bind(problem.matern(nu, **settings))
            if last is not None or "lengthscale" not in settings:
                prior.start_from(last or first)
            score = fit_pilot(prior, problem, warm=True)
            candidates.append((score - price - price_of_shape, prior, shape))
            if score < best_of_shape:
                break
            last, best_of_shape = prior, score
    _, best, shape = max(candidates, key=lambda candidate: candidate[0])
    among = ", ".join(f"{nu:g}" for nu in thresholds.SMOOTHNESSES)
    why = f"by the evidence of {n_rows} rows, with caution"
    return best, [f"Smoothness nu={best.kernel.nu:g} of {among}, {why}.", f"{shape}, {why}."]


def choose_for_few_rows(learner: Learner) -> tuple[Prior, list[str]]:
    """A prior at rough values, and why, when the pilot holds every row."""
    if learner.problem.rows.count < thresholds.FEWEST_ROWS_TO_CHOOSE:
        return learner.bind(learner.problem.matern(2.5)), [
            "Smoothness nu=2.5, as so few rows cannot tell."
        ]
    if learner.problem.n_kernel_columns == 2:
        return _choose_for_small_map(learner)
    return _choose(learner, 2.5, [(1.5, 0.5), (math.inf,)], thresholds.CLEAR_WIN)


def choose_for_basis(learner: Learner) -> tuple[Prior, list[str]]:
    """The same for a few hundred basis functions, which cannot follow the roughest Matérn."""
    n_rows = min(learner.problem.rows.count, thresholds.PILOT_ROWS)
    return _choose(learner, 1.5, [(2.5, math.inf)], thresholds.CLEAR_WIN_FOR_BASIS * n_rows)
