"""`kernel=None`, chosen by the exact evidence of a few rows or by how well Vecchia predicts.

The likelihood rewards smoothness between adjacent rows, and a smooth kernel then overshoots in
gaps. So with enough rows the smoothness is chosen by predictions instead.
"""

import math

import numpy as np
import torch

from scalegp._search import thresholds
from scalegp._search.hold_out import HoldOut, blocks, describe, gap_sizes
from scalegp._search.starts import fit_pilot, try_starts_of
from scalegp._table.rows import Batch
from scalegp.backends._base import Learner
from scalegp.backends._exact import DensePosterior
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia.backend import VecchiaLearner
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import evidence_of


def can_rotate(problem: Problem) -> bool:
    """Whether the default kernel tries a rotation."""
    has_only_numbers = all(feature.role == "number" for feature in problem.scaling.features)
    is_flat = has_only_numbers and not problem.scaling.geographic
    return is_flat and problem.n_kernel_columns in (2, 3)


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


@torch.no_grad()
def _overdispersion(prior: Prior, rows: Batch) -> float:
    """How many times more the log evidence varies than it would if the errors were normal.

    A hot spot makes the errors heavy-tailed, and then a row or two can decide any comparison.
    """
    mean, variance = DensePosterior.condition(prior.frozen(), rows).leave_one_out(None)
    squares = (rows.y - mean).square() / variance
    kurtosis = float((squares.square().mean() / squares.mean().square()).nan_to_num(3.0))
    return max((kurtosis - 1) / 2, 1.0)


def _rough_map(learner: Learner) -> tuple[Prior, list[str]] | None:
    """The roughest kernel, the same in every direction unless the evidence is clear.

    A few hundred sites seldom pin these down, and a kernel that is wrongly smooth or wrongly
    stretched overshoots far more than a wrongly rough one loses. None if y is clearly smoother.
    """
    problem = learner.problem
    n_rows = problem.rows.count
    roughest, next_roughest, *_ = thresholds.SMOOTHNESSES
    rough = learner.bind(problem.matern(roughest))
    evidence = fit_pilot(rough, problem)
    overdispersion = _overdispersion(rough, problem.sample)
    # From a start of its own, as the roughest kernel can pass for noise.
    gain = fit_pilot(learner.bind(problem.matern(next_roughest)), problem) - evidence
    if gain > overdispersion * thresholds.CLEARLY_SMOOTHER:
        return None
    choices = [f"Smoothness nu={roughest:g}, as {n_rows} rows show no clearly smoother map."]
    if problem.scaling.geographic:
        return rough, choices

    price = overdispersion * (thresholds.CLEAR_WIN + math.log(n_rows) / 2)  # of each further number
    # A length scale that is given as one number is shared.
    shared = float(np.sqrt(np.prod(rough.covariance.describe().lengthscale)))
    isotropic = learner.bind(problem.matern(roughest, lengthscale=shared)).start_from(rough)
    rotated = learner.bind(problem.matern(roughest, rotation="learn")).start_from(rough)
    scored = [
        (fit_pilot(isotropic, problem, warm=True), isotropic, "One length scale for both columns"),
        (evidence - price, rough, "A length scale for each column"),
        (fit_pilot(rotated, problem, warm=True) - 2 * price, rotated, "A rotation"),
    ]
    _, best, shape = max(scored, key=lambda entry: entry[0])
    return best, [*choices, f"{shape}, by the evidence, with caution."]


def with_a_lengthscale_a_column(prior: Prior) -> Prior:
    """The default kernel at its learned values, with any shared length scale repeated."""
    held = prior.frozen()
    if np.ndim(held.kernel.lengthscale):
        return held
    kernel = held.kernel.set_params(lengthscale=np.full(2, held.kernel.lengthscale))
    return Prior.held(kernel, float(held.noise.in_user_units()), held.trend, held.scaling)


def choose_for_few_rows(learner: Learner) -> tuple[Prior, list[str]]:
    """A prior at rough values, and why, when the pilot holds every row."""
    if learner.problem.rows.count < thresholds.FEWEST_ROWS_TO_CHOOSE:
        return learner.bind(learner.problem.matern(2.5)), [
            "Smoothness nu=2.5, as so few rows cannot tell."
        ]
    problem = learner.problem
    is_map = problem.n_kernel_columns == 2 and (can_rotate(problem) or problem.scaling.geographic)
    cautious = _rough_map(learner) if is_map else None
    return cautious or _choose(learner, 2.5, [(1.5, 0.5), (math.inf,)], thresholds.CLEAR_WIN)


def smoothest_if_clear(chosen: Prior, learner: Learner) -> tuple[Prior, list[str]] | None:
    """The smoothest kernel at a pilot's values, if it is far better than the one Vecchia chose.

    On a simulator's smooth output a few dozen neighbours cannot show what it gains the exact GP.
    """
    problem = learner.problem
    smoothest = thresholds.SMOOTHNESSES[-1]
    is_free_of_noise = float(chosen.noise().detach()) < thresholds.FREE_OF_NOISE
    if not is_free_of_noise or chosen.kernel.nu != thresholds.SMOOTHNESSES[-2]:
        return None
    candidate = learner.bind(problem.matern(smoothest))
    rival = learner.bind(problem.matern(chosen.kernel.nu))
    gain = fit_pilot(candidate, problem) - fit_pilot(rival, problem)
    if gain < thresholds.CLEAR_WIN_FOR_SMOOTHEST * thresholds.PILOT_ROWS:
        return None
    why = f"as that raises the log evidence of {thresholds.PILOT_ROWS} rows by {gain:,.0f}"
    return candidate, [f"Smoothness nu={smoothest:g} for the exact GP, {why}."]


def choose_for_basis(learner: Learner) -> tuple[Prior, list[str]]:
    """The same for a few hundred basis functions, which cannot follow the roughest Matérn."""
    n_rows = min(learner.problem.rows.count, thresholds.PILOT_ROWS)
    return _choose(learner, 1.5, [(2.5, math.inf)], thresholds.CLEAR_WIN_FOR_BASIS * n_rows)


def _settle_from_a_good_start(learner: VecchiaLearner, prior: Prior) -> None:
    """With many columns the usual start comes first, as a long one shows which of them matter."""
    if learner.problem.n_kernel_columns > thresholds.MAP_COLUMNS:
        learner.settle(prior)
        if float(prior.noise().detach()) <= thresholds.MOSTLY_NOISE:
            return
    try_starts_of(learner, prior)
    learner.settle(prior)


def choose_by_prediction(learner: VecchiaLearner) -> tuple[Prior, list[str]]:
    """A roughly fitted Matérn, and why."""
    problem = learner.problem
    rotation = "learn" if can_rotate(problem) else None
    roughest, *smoother = thresholds.SMOOTHNESSES
    best = learner.bind(problem.matern(roughest, rotation=rotation))
    _settle_from_a_good_start(learner, best)
    search = learner.search(best)
    gaps = gap_sizes(problem.rows.count, problem.n_kernel_columns)
    folds = blocks(search.rows, thresholds.HELD_OUT_ROWS, gaps)
    hold_out = HoldOut(search.rows, folds)

    def loss(prior: Prior) -> float:
        evidence = evidence_of(prior, search.conditionals)
        kriging = Kriging(prior, search.rows.data, evidence)
        return hold_out.scores(kriging, thresholds.HELD_OUT_NEIGHBOURS).loss

    least_loss = loss(best)
    for nu in smoother:
        candidate = learner.bind(problem.matern(nu, rotation=rotation)).start_from(best)
        learner.fit_roughly(candidate)
        candidate_loss = loss(candidate)
        if not candidate_loss < least_loss:  # True for NaN too
            break
        best, least_loss = candidate, candidate_loss
    among = ", ".join(f"{nu:g}" for nu in thresholds.SMOOTHNESSES)
    choices = [f"Smoothness nu={best.kernel.nu:g} of {among}, by {describe(folds)}."]
    if rotation is None:
        return best, choices
    unrotated = learner.bind(problem.matern(best.kernel.nu)).start_from(best)
    gain = learner.fit_roughly(best) - learner.fit_roughly(unrotated)
    pays, reason = rotation_pays(problem, gain, problem.rows.count)
    return best if pays else unrotated, [*choices, reason]
