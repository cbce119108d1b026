"""How many neighbours Vecchia predicts from, chosen on held-out rows."""

import math

from scalegp._selection import thresholds
from scalegp._selection.hold_out import HoldOut, gap_sizes
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.posterior import VecchiaPosterior


def _double_while_it_pays(
    posterior: VecchiaPosterior, gaps: list[int], fewest: int, what: str
) -> tuple[int, str]:
    """The best count from `fewest` up for these sizes of gap, and why."""
    rows = posterior.rows
    n_held_out = thresholds.HELD_OUT_ROWS
    if not solvers.is_compiled(posterior.prior, rows.data):
        n_held_out //= 4
    counts = [k for k in thresholds.NEIGHBOUR_COUNTS if k >= fewest]
    best, least_loss = counts[0], math.inf
    for k in counts:
        hold_out = HoldOut(rows, gaps, n_held_out, k)
        loss = hold_out.loss(posterior.kriging)
        if not loss < least_loss - thresholds.WORTH_DOUBLING:
            break
        best, least_loss = k, loss
    return best, f"{best} {what}, of {counts}, by predicting {hold_out.describe()}."


def choose_neighbours(
    posterior: VecchiaPosterior, in_gaps: int | None
) -> tuple[VecchiaPosterior, list[str]]:
    """The posterior with the best counts, and why. `in_gaps` is the user's, if there is one."""
    most = thresholds.NEIGHBOUR_COUNTS[-1]
    if posterior.count <= 2 * most:
        return posterior.predicting_from(most, max(most, in_gaps or 0)), []
    near, reason = _double_while_it_pays(posterior, [1], 0, "prediction neighbours")
    reasons = [reason]
    wide_gaps = gap_sizes(posterior.rows, posterior.prior.scaling.n_columns)[1:]
    if in_gaps is None and wide_gaps and near < most:
        in_gaps, reason = _double_while_it_pays(posterior, wide_gaps, near, "neighbours in gaps")
        reasons.append(reason)
    return posterior.predicting_from(near, max(near, in_gaps or 0)), reasons
