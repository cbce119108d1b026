"""`kernel=None`, chosen by how well Vecchia predicts held-out rows.

The likelihood rewards smoothness between adjacent rows, and a smooth kernel then overshoots in
gaps. So with enough rows the smoothness is chosen by predictions instead.
"""

from scalegp._selection import thresholds
from scalegp._selection.hold_out import HoldOut, blocks, describe, gap_sizes
from scalegp._selection.kernel_by_evidence import can_rotate, rotation_pays
from scalegp._selection.starts import try_starts_of
from scalegp.backends._prior import Prior
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.learning import VecchiaLearner
from scalegp.backends._vecchia.likelihood import evidence_of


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
