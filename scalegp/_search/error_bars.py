"""`error_bars=`: learning local ones from held-out rows, and deciding whether they are worth it.

A row's error echoes in the leave-one-out errors of the rows beside it, as a new point's cannot. So
the rule is learned on folds of rows that no error of the map has seen.

Where it is the noise that changes from place to place, the mean should trust calm rows more. Each
row is given the noise that local error bars find at its place, and the rows are conditioned on
again (after Kersting and others, 2007). That stays if it predicts left-out rows better. It does not
where the function itself is rougher, as the extra noise then smooths real detail away.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import special
from scipy.optimize import minimize
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._numerics.scores import gaussian_crps, t_crps, t_log_density
from scalegp._runtime.progress import Progress
from scalegp._search import thresholds
from scalegp._search.fitting import fit_backend
from scalegp._search.local_scale import NORMAL_DF, ErrorMap, LocalScale, Rule, Surroundings
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Sites
from scalegp.kernels._covariance import Covariance

ErrorBars = Literal["auto", "local", "uniform"]

# In length scales. A term whose distinct points lie further apart than this is white noise.
_UNCORRELATED = 5.0
_SPACING_ROWS = 2000
_GROUP_ROWS = 4
# The features are logs, or of order 1. One that hardly varies must not get a huge slope.
_LEAST_SPREAD = 0.2


class _Examples(NamedTuple):
    """Held-out rows: their surroundings, their standardised errors z, and their stds."""

    features: np.ndarray
    isolation: np.ndarray
    z: np.ndarray
    std: np.ndarray


def _axis_weights(covariance: Covariance, X: Tensor) -> np.ndarray | float:
    """Factors on the kernel's coordinates, for a map of the errors at X (n, d).

    Each term of a sum counts by its std. An effect of each site counts for nothing: its length
    scale is so short that a point beside a station would seem far from every row.
    """
    summands = covariance.summands()
    if len(summands) == 1:
        return 1.0
    some = X[:: max(len(X) // _SPACING_ROWS, 1)]
    weights = []
    for summand in summands:
        points = np.unique(summand.coordinates(some).cpu().numpy(), axis=0)
        spacing = np.median(KDTree(points).query(points, [2])[0])
        std = float(summand.diagonal(some).mean()) ** 0.5
        weights += [std * (spacing < _UNCORRELATED)] * points.shape[1]
    return np.array(weights) / max(weights) if any(weights) else 1.0


def _small_groups(points: np.ndarray) -> np.ndarray:
    """Labels (n,) that put each point with a few near ones."""
    labels = np.empty(len(points), np.int64)
    n_groups = len(points) // _GROUP_ROWS
    labels[KDTree(points, leafsize=2).indices] = np.arange(len(points)) * n_groups // len(points)
    return labels


def _means_by(place: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """The mean (m, k) of each of k columns (n,) at each of the m places that `place` (n,) names."""
    counts = np.bincount(place)
    return np.column_stack([np.bincount(place, column) / counts for column in columns])


class _Rows:
    """The training rows at hand, and the places at which the map has their errors.

    The places are the pools. A backend that keeps no rows must not give them away by its error
    bars, so there each place is the centre of a small group.
    """

    def __init__(self, pseudo: PseudoObservations) -> None:
        (self._function,) = pseudo.functions
        posterior, pools, sample = pseudo.posterior, self._function.pools, pseudo.sample
        rows = pseudo.kept_rows
        assert rows is not None
        covariance = posterior.prior.covariance
        self._sample = sample
        self._y = rows.y.cpu().numpy()
        self._noise = (posterior.prior.noise_of(rows) + posterior.jitter).cpu().numpy()
        self._place = self._pool = np.arange(len(self._y))
        if isinstance(pools, Pools):
            self._place = self._pool = pools.labels
            rows = posterior.training_rows or rows
        self._coordinates = covariance.coordinates(rows.X).cpu().numpy()
        weights = _axis_weights(covariance, rows.X)
        points = self._coordinates * weights
        if sample is not None:
            self._place = _small_groups(points)
            points = _means_by(self._place, *points.T)
        self.errors = ErrorMap(points, np.empty((len(points), 2)), weights)

    def examples(self, is_held: np.ndarray) -> _Examples:
        """Of the places that are held. `errors` then has every place's error in this fold."""
        if self._sample is None:
            moments = self._function.posterior.without(is_held)
        else:
            # Sums over many rows hardly feel a few, so the held ones need not be taken out.
            left_out, total = self._function.leave_one_out(self._sample)
            moments = left_out, total - self._function.posterior.prior.noise_of(self._sample)
        mean, variance = (values.cpu().numpy()[self._pool] for values in moments)
        std = np.sqrt(variance.clip(min=0) + self._noise + 1e-30)
        z = (self._y - mean) / std
        self.errors = self.errors.with_sizes(_means_by(self._place, z**2, abs(z)))

        held = np.flatnonzero(is_held[self._place])
        held = held[:: max(len(held) // thresholds.ERROR_EXAMPLES, 1)]
        unseen = self.errors.with_sizes(np.where(is_held[:, None], np.nan, self.errors.sizes))
        around = unseen.around(self._coordinates[self._pool[held]], mean[held], std[held], "others")
        return _Examples(*around, z[held], std[held])


def _folds(n_places: int, seed: int) -> list[np.ndarray]:
    """Masks of enough places in all, of which each leaves most of them."""
    size = min(max(n_places // thresholds.ERROR_FOLDS, 1), thresholds.ERROR_EXAMPLES)
    n_folds = min(
        math.ceil(thresholds.FEWEST_ERROR_EXAMPLES / size), thresholds.ERROR_FOLDS, n_places
    )
    fold_of_place = np.random.default_rng([seed, 10]).permutation(n_places) // size
    return [fold_of_place == fold for fold in range(n_folds)]


def _fit_rule(examples: _Examples, has_tails: bool) -> Rule:
    """By the likelihood of the errors, with a weak pull of the weights towards 0."""
    ranges = np.quantile(examples.features, [0.001, 0.999], axis=0)
    features = examples.features.clip(*ranges)
    centre, spread = features.mean(0), np.hypot(features.std(0), _LEAST_SPREAD)
    design = np.column_stack([np.ones(len(features)), (features - centre) / spread])
    pull = np.r_[0.0, np.full(len(centre), thresholds.WEIGHT_PRECISION)]
    least_log_scale = math.log(thresholds.LEAST_SCALE)

    def loss(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        weights, df = numbers[:-1], math.exp(numbers[-1])
        unclipped = design @ weights
        log_scale = unclipped.clip(least_log_scale, 30)
        t = examples.z * np.exp(-log_scale)
        value = (log_scale - t_log_density(t, df)).sum() + pull @ weights**2 / 2
        influence = (df + 1) * t**2 / (df + t**2)
        by_weights = ((1 - influence) * (unclipped == log_scale)) @ design + pull * weights
        by_constant = df * (special.digamma(df / 2) - special.digamma((df + 1) / 2)) + 1
        by_log_df = (by_constant + df * np.log1p(t**2 / df) - influence).sum() / 2
        return value / len(t), np.r_[by_weights, by_log_df] / len(t)

    dfs = thresholds.TAIL_DFS if has_tails else (NORMAL_DF, NORMAL_DF)
    bounds = [(None, None)] * design.shape[1] + [tuple(np.log(dfs))]
    start = np.r_[np.zeros(design.shape[1]), math.log(np.clip(8, *dfs))]
    *found, log_df = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes = np.array(found[1:]) / spread
    usual_isolation = float(np.quantile(examples.isolation, thresholds.USUAL_SHARE))
    return Rule(
        ranges, np.r_[found[0] - slopes @ centre, slopes], math.exp(log_df), usual_isolation
    )


def _gains(rule: Rule, examples: _Examples) -> tuple[float, float]:
    """Over the stationary error bars: as a share of the CRPS, and in nats."""
    std_ratio, df, _ = rule.shape(Surroundings(examples.features, examples.isolation))
    scale = std_ratio * np.sqrt(1 - 2 / df)
    z, std = examples.z, examples.std
    crps_ratio = (std * scale) @ t_crps(z / scale, df) / (std @ gaussian_crps(z, np.ones(len(z))))
    normal_log_density = -(z**2 + math.log(2 * math.pi)) / 2
    nats = t_log_density(z / scale, df) - np.log(scale) - normal_log_density
    # A few wild errors must not decide.
    return 1 - float(crps_ratio), float(nats.clip(max=thresholds.MOST_NATS_PER_ROW).sum())


@torch.no_grad()
def choose_error_bars(
    pseudo: PseudoObservations, wanted: ErrorBars, seed: int, has_tails: bool
) -> tuple[LocalScale | None, list[str]]:
    """Local error bars or None, and why."""
    if wanted == "uniform":
        return None, []
    fewest = thresholds.LOCAL_FROM if wanted == "auto" else thresholds.LOCAL_NEEDS
    if pseudo.posterior.count < fewest:
        too_few = f"Uniform error bars, as local ones need {fewest} distinct rows."
        return None, [too_few] if wanted == "local" else []

    rows = _Rows(pseudo)
    by_fold = [rows.examples(is_held) for is_held in _folds(len(rows.errors.points), seed)]
    examples = _Examples(*map(np.concatenate, zip(*by_fold, strict=True)))
    return _if_worth_it(rows.errors, examples, wanted, has_tails)


@torch.no_grad()
def from_unseen_rows(
    covariance: Covariance,
    X: Tensor,
    z: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    has_tails: bool,
) -> LocalScale | None:
    """Local error bars, if they help, from the errors z (n,) at rows that the fit has not seen.

    Such errors do not echo each other, so no folds are needed. All is in internal units.
    """
    coordinates = covariance.coordinates(X).cpu().numpy()
    weights = _axis_weights(covariance, X)
    points, place = np.unique(coordinates * weights, axis=0, return_inverse=True)
    if len(points) < thresholds.LOCAL_FROM:
        return None
    errors = ErrorMap(points, _means_by(place, z**2, abs(z)), weights)
    some = slice(None, None, max(len(z) // thresholds.ERROR_EXAMPLES, 1))
    around = errors.around(coordinates[some], mean[some], std[some], "others")
    return _if_worth_it(errors, _Examples(*around, z[some], std[some]), "auto", has_tails)[0]


def _if_worth_it(
    errors: ErrorMap, examples: _Examples, wanted: ErrorBars, has_tails: bool
) -> tuple[LocalScale | None, list[str]]:
    rule = _fit_rule(examples, has_tails)
    share, nats = _gains(rule, examples)
    price = (len(rule.weights) + 1) * thresholds.NATS_A_WEIGHT
    effect = f"lower the CRPS of {len(examples.z):,} held-out rows by"
    if wanted == "auto" and not (share > thresholds.WORTH_LOCAL and nats > price):
        return None, [f"Uniform error bars, as local ones {effect} only {max(share, 0):.1%}."]
    tails = f" The tails have {rule.df:.3g} degrees of freedom." if has_tails else ""
    return LocalScale(errors, rule), [f"Local error bars, which {effect} {share:.1%}.{tails}"]


def _held(problem: Problem, backend: Backend, prior: Prior, rows: Batch, noise: float) -> Pooled:
    held = problem.holding(prior.kernel, rows=ArrayRows.of(rows), noise=noise, progress=Progress())
    return fit_backend(held, backend).pseudo.functions[0]


def _tried(
    problem: Problem, backend: Backend, plain: Pooled, local: LocalScale
) -> tuple[PseudoObservations, float]:
    """With a noise for each row, and what that adds to the leave-one-out score.

    The evidence stays that of an even noise.
    """
    prior, rows = plain.posterior.prior, plain.training_rows
    assert rows is not None
    y, known = rows.y.cpu().numpy(), rows.noise_var.cpu().numpy()
    mean, variance = (values.cpu().numpy() for values in plain.leave_one_out(None))
    points = prior.covariance.coordinates(rows.X).cpu().numpy()
    std_ratio, df, _ = local.at(points, mean, np.sqrt(variance), "others")
    sites = Sites.of_gaussian(rows, float(prior.noise()) * std_ratio**2)
    inner = _held(problem, backend, prior, sites.rows()[0], noise=0.0)
    cavity = sites.cavities([inner])

    def score(mean: np.ndarray, variance: np.ndarray) -> float:
        scale = np.sqrt(variance * (1 - 2 / df))
        return float((t_log_density((y - mean) / scale, df) - np.log(scale)).sum())

    before = score(mean, (variance - known) * std_ratio**2 + known)
    after = score(cavity.mean[:, 0], (cavity.variance + sites.variances)[:, 0])
    pseudo = PseudoObservations(prior, [inner], plain.log_evidence, rows=rows, sites=sites)
    return pseudo, after - before


def _fails_a_quick_try(
    problem: Problem, backend: Backend, prior: Prior, rows: Batch, local: LocalScale
) -> bool:
    """Leaving out every row twice takes long with many neighbours, so few are tried first."""
    few = thresholds.HELD_OUT_NEIGHBOURS
    if not isinstance(backend, Vecchia) or len(rows.y) <= thresholds.EXACT_UP_TO:
        return False
    if (backend.n_predict_neighbors or 0) <= few:
        return False
    quick = backend._resized(few)
    plain = _held(problem, quick, prior, rows, float(prior.noise.in_user_units()))
    return _tried(problem, quick, plain, local)[1] < 0


@torch.no_grad()
def reweighted(
    problem: Problem, backend: Backend, pseudo: PseudoObservations, local: LocalScale
) -> tuple[PseudoObservations, LocalScale, list[str]]:
    """The better posterior, the error bars that go with it, and any change in words."""
    unchanged: tuple[PseudoObservations, LocalScale, list[str]] = pseudo, local, []
    (plain,), posterior = pseudo.functions, pseudo.posterior
    rows = plain.training_rows if plain.count <= thresholds.REWEIGHTED_UP_TO else None
    if rows is None:
        return unchanged
    noise = float(posterior.prior.noise())
    some = rows.X[:: max(len(rows.y) // 100, 1)]
    if noise < float(posterior.marginals(some)[1].mean()) or noise < thresholds.FREE_OF_NOISE:
        return unchanged
    if _fails_a_quick_try(problem, backend, posterior.prior, rows, local):
        return unchanged
    changed, gain = _tried(problem, backend, plain, local)
    if gain < thresholds.CLEAR_WIN:
        return unchanged
    why = f"as that raises the leave-one-out score by {gain:,.0f} nats"
    return changed, replace(local, is_noise=True), [f"Rows count by their local noise, {why}."]
