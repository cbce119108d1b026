"""The one way in which a fit validates a choice: training rows, predicted without those around.

A fold says which rows are predicted and which are left out with them. The rows are pools, so none
is ever predicted from its own repeats. Hyperparameters are not refitted.

The number of neighbours from which Vecchia predicts is judged another way. Noise hides what more
neighbours gain on held-out rows. The latent variance that they remove shows it plainly, and needs
no targets, so it can also be measured where there are no rows at all.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.scores import gaussian_crps
from scalegp._search import thresholds
from scalegp.backends import Vecchia
from scalegp.backends._vecchia import likelihood
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.backends._vecchia.posterior import VecchiaPosterior


@dataclass(frozen=True)
class Fold:
    """Rows are counted in the order in which they were given.

    Attributes:
        kind: What is left out, in words. Each kind counts alike in the loss.
        rows: Those that are predicted.
        excluded: Marks the rows (n,) that are left out for all of them.
        gap: Each is also left out with a block of this many rows around it.
    """

    kind: str
    rows: np.ndarray
    excluded: np.ndarray | None = None
    gap: int = 1


class Scores(NamedTuple):
    """Logs of the mean CRPS and of the mean latent variance, for each kind of fold."""

    losses: np.ndarray
    log_variances: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def log_variance(self) -> float:
        return float(self.log_variances.mean())


def single_rows(rows: Neighbourhood, n_rows: int) -> list[Fold]:
    return blocks(rows, n_rows, [1])


def gap_sizes(n_rows: int, n_columns: int) -> list[int]:
    """The sizes of block, in rows, that are worth leaving out. The first is 1."""
    if n_columns > thresholds.MAP_COLUMNS:
        return [1]
    largest = max(thresholds.LARGEST_GAP_SHARE * n_rows, 1)
    return [gap for gap in thresholds.GAPS if gap <= largest]


def blocks(rows: Neighbourhood, n_rows: int, gaps: list[int]) -> list[Fold]:
    """About `n_rows` random rows in all, shared among blocks of several sizes."""
    rng = np.random.default_rng(rows.seed)
    n_each = min(n_rows // len(gaps), rows.count)
    folds = []
    for gap in gaps:
        slots = np.sort(rng.choice(rows.count, n_each, replace=False))
        kind = "single rows" if gap == 1 else f"blocks of {gap:,} rows"
        folds.append(Fold(kind, rows.order[slots], gap=gap))
    return folds


def groups(kind: str, labels: np.ndarray, n_rows: int, rng: np.random.Generator) -> list[Fold]:
    """Whole groups of rows, labelled (n,) from 0. A small group counts as much as a large one."""
    sizes = np.bincount(labels)
    n_folds = min(thresholds.N_FOLDS, len(sizes))
    fold_of_row = (rng.permutation(len(sizes)) % n_folds)[labels]
    chances = 1 / sizes[labels] / len(sizes)
    chosen = np.sort(rng.choice(len(labels), n_rows, p=chances))
    folds = [
        Fold(kind, chosen[fold_of_row[chosen] == fold], excluded=fold_of_row == fold)
        for fold in range(n_folds)
    ]
    return [fold for fold in folds if len(fold.rows)]


def later_times(times: np.ndarray, n_rows: int, rng: np.random.Generator) -> list[Fold]:
    """Forecasts from several origins, each as far as the next."""
    origins = np.quantile(times, thresholds.FORECAST_ORIGINS)
    folds = []
    for origin, horizon in zip(origins, [*origins[1:], np.inf], strict=True):
        ahead = np.flatnonzero((times > origin) & (times <= horizon))
        size = min(n_rows // len(origins), len(ahead))
        if size:
            folds.append(
                Fold("later times", rng.choice(ahead, size, False), excluded=times > origin)
            )
    return folds


def describe(folds: list[Fold]) -> str:
    *others, last = dict.fromkeys(fold.kind for fold in folds)
    kinds = f"{', '.join(others)} and {last}" if others else last
    return f"leaving out {kinds}"


class HoldOut:
    """Scores any prior on the same folds, with the neighbours of `rows`."""

    def __init__(self, rows: Neighbourhood, folds: list[Fold]) -> None:
        self._rows = rows
        self._folds = folds
        slot_of_row = rows.in_given_order()
        self._slots = [slot_of_row[fold.rows] for fold in folds]
        self._neighbours: dict[int, list[np.ndarray]] = {}

    def _search(self, fold: Fold, slots: np.ndarray, k: int) -> np.ndarray:
        rows = self._rows
        if fold.excluded is None:
            k = min(k, rows.count - fold.gap)
            return rows.outside(slots, k, fold.gap, multiscale=rows.is_shared)
        excluded = fold.excluded[rows.order]
        return rows.nearest(
            rows.data.X[slots], min(k, rows.count), multiscale=True, excluded=excluded
        )

    @torch.no_grad()
    def scores(self, kriging: Kriging, k: int) -> Scores:
        """With k neighbours for each row."""
        pairs = list(zip(self._folds, self._slots, strict=True))
        if k not in self._neighbours:
            self._neighbours[k] = [self._search(fold, slots, k) for fold, slots in pairs]
        by_kind: dict[str, list[np.ndarray]] = {}
        for (fold, slots), neighbours in zip(pairs, self._neighbours[k], strict=True):
            held = kriging.data.take(slots)
            estimate = kriging.at(held.X, neighbours)
            variance = estimate.variance.clamp_min(0)
            std = (variance + kriging.prior.noise_of(held)).sqrt()
            crps = gaussian_crps((held.y - estimate.mean).cpu().numpy(), std.cpu().numpy())
            by_kind.setdefault(fold.kind, []).append(np.c_[crps, variance.cpu().numpy()])
        means = np.array([np.concatenate(parts).mean(0) for parts in by_kind.values()])
        return Scores(*np.log(means + 1e-12).T)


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
    if rows.is_shared or not likelihood.is_compiled(posterior.prior, rows.data):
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
