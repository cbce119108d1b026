"""How many neighbours Vecchia predicts from.

Noise hides what more neighbours gain on held-out rows. The latent variance that they remove shows
it plainly, and needs no targets, so it can also be measured where there are no rows at all.
"""

import math

import numpy as np
import torch
from torch import Tensor

from scalegp._selection import thresholds
from scalegp._selection.hold_out import HoldOut, single_rows
from scalegp.backends import Vecchia
from scalegp.backends._vecchia import solvers
from scalegp.backends._vecchia.posterior import VecchiaPosterior


def _counts(posterior: VecchiaPosterior) -> tuple[int, ...]:
    """Those to choose from. For a long sum, the largest would cost too many kernel values."""
    n_terms = len(posterior.prior.covariance.terms() or [])
    return thresholds.NEIGHBOUR_COUNTS[: -1 if n_terms >= thresholds.LONG_SUM else None]


@torch.no_grad()
def _log_variance(posterior: VecchiaPosterior, X: Tensor, k: int, multiscale: bool) -> float:
    """The log of the mean latent variance at the points X (q, d), with k neighbours each."""
    neighbours = posterior.rows.nearest(X, min(k, posterior.count), multiscale=multiscale)
    variance = posterior.kriging.at(X, neighbours).variance.clamp_min(0)
    return math.log(float(variance.mean()) + 1e-30)


def _among_rows(posterior: VecchiaPosterior) -> tuple[int, str]:
    """Double the neighbours for as long as that helps to predict single rows; and say so."""
    rows = posterior.rows
    n_held_out = thresholds.HELD_OUT_ROWS
    # A sum, or the torch route, costs several times as much for each row.
    if rows.is_shared or not solvers.is_compiled(posterior.prior, rows.data):
        n_held_out //= 4
    hold_out = HoldOut(rows, single_rows(rows, n_held_out))
    counts = _counts(posterior)
    best, scores = counts[0], hold_out.scores(posterior.kriging, counts[0])
    for k in counts[1:]:
        doubled = hold_out.scores(posterior.kriging, k)
        predicts_better = doubled.loss < scores.loss - thresholds.WORTH_DOUBLING
        is_surer = doubled.log_variance < scores.log_variance - thresholds.FALL_AMONG_ROWS
        if not (predicts_better or is_surer):
            break
        best, scores = k, doubled
    return best, f"{best} prediction neighbours, of {list(counts)}, by leaving out single rows."


def _points_in_gaps(posterior: VecchiaPosterior, n_near: int) -> Tensor:
    """Random points in and just around the box of the rows, less those that lie among rows."""
    rows = posterior.rows
    lowest, highest = rows.data.X.aminmax(dim=0)
    margin = thresholds.BOX_MARGIN
    shape = 10 * thresholds.GAP_POINTS, len(lowest)
    shares = np.random.default_rng([rows.seed, 7]).uniform(-margin, 1 + margin, shape)
    X = posterior.prior.scaling.project(lowest + (highest - lowest) * lowest.new_tensor(shares))
    points = rows.locate(X)
    is_in_gap = rows.gap_ratios(points, rows.closest(points, n_near)) > posterior.gap_ratio
    return X[np.flatnonzero(is_in_gap)[: thresholds.GAP_POINTS]]


def _thinning_pays(posterior: VecchiaPosterior, X: Tensor) -> bool:
    """Whether rows from further afield tell of the points X what the most near rows cannot."""
    most = _counts(posterior)[-1]
    gain = _log_variance(posterior, X, most, False) - _log_variance(posterior, X, most, True)
    return gain > thresholds.FALL_BY_THINNING


def _in_gaps(
    posterior: VecchiaPosterior, X: Tensor, n_near: int, multiscale: bool
) -> tuple[int, str]:
    counts = [k for k in _counts(posterior) if k >= n_near]
    log_variances = np.array([_log_variance(posterior, X, k, multiscale) for k in counts])
    is_enough = log_variances < log_variances.min() + thresholds.FALL_IN_GAPS
    best = counts[int(is_enough.argmax())]
    kind = "near and far neighbours" if multiscale else "neighbours"
    return best, f"{best} {kind} in gaps, of {counts}, by the variance that they remove."


def choose_neighbours(
    posterior: VecchiaPosterior, given: Vecchia, is_map: bool
) -> tuple[VecchiaPosterior, list[str]]:
    """The posterior with the best neighbours, and why. `given` are the user's settings."""
    most = thresholds.NEIGHBOUR_COUNTS[-1]
    is_shared = posterior.rows.is_shared
    n_near, reasons = most, []
    if posterior.count > 2 * most:
        n_near, reason = _among_rows(posterior)
        reasons.append(reason)

    multiscale = is_shared if given.multiscale is None else bool(given.multiscale)
    n_in_gaps = given.n_gap_neighbors or n_near
    X = _points_in_gaps(posterior, n_near) if is_map or is_shared else None
    if X is not None and len(X):
        if given.multiscale is None and not is_shared:
            multiscale = _thinning_pays(posterior, X)
        if given.n_gap_neighbors is None and n_near < _counts(posterior)[-1]:
            n_in_gaps, reason = _in_gaps(posterior, X, n_near, multiscale)
            reasons.append(reason)
    blend = is_map if given.blend is None else bool(given.blend)
    return posterior.predicting_from(n_near, max(n_near, n_in_gaps), multiscale, blend), reasons
