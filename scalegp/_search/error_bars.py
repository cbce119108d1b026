"""`error_bars=`: local ones, if they are worth it, and a stretch for learned hyperparameters.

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
from scalegp._search.fitting import Fit, fit_backend
from scalegp._search.local_scale import (
    LEAST_SCALE,
    NORMAL_DF,
    ErrorMap,
    LocalScale,
    Rule,
    Surroundings,
)
from scalegp._search.pooling import are_copies
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Sites
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._inspection import scaled

ErrorBars = Literal["auto", "local", "uniform"]

# In length scales. A term whose distinct points lie further apart than this is white noise.
_UNCORRELATED = 5.0
_SPACING_ROWS = 2000
_GROUP_ROWS = 4
# The features are logs, or of order 1. One that hardly varies must not get a huge slope.
_LEAST_SPREAD = 0.2
# The distinct rows from which local error bars are tried, and those that they need if asked for.
_TRIED_FROM = 60
_FEWEST_ROWS = 20
# Folds are a tenth of the places, enough for the fewest examples, up to the most.
_FOLDS = 10
_FEWEST_EXAMPLES = 1000
_MOST_EXAMPLES = 10_000
# Below 3 degrees of freedom the std would be many times the typical error.
_TAIL_DFS = (3.0, 200.0)
# Of the prior on the weight of each standardised feature.
_WEIGHT_PRECISION = 4.0
# Local error bars start to fade beyond the isolation of this share of the rows.
_USUAL_SHARE = 0.99
# They must lower the CRPS by this share, and gain so many nats for each weight.
_WORTH_LOCAL = 0.01
_NATS_A_WEIGHT = 2.0
_MOST_NATS_A_ROW = 3.0
# A noise for each row is tried up to so many rows, if the noise has this share of y's variance.
_REWEIGHTED_UP_TO = 20_000
_LEAST_NOISE = 1e-3
# From so many rows, it is first tried on a few neighbours of each.
_QUICK_TRY_FROM = 3000
_FEW_NEIGHBOURS = 60
_MOST_STRETCH = 3.0


class _Examples(NamedTuple):
    """Held-out rows: their surroundings, their standardised errors z, and their stds."""

    features: np.ndarray
    isolation: np.ndarray
    z: np.ndarray
    std: np.ndarray


def _axis_weights(covariance: Covariance, X: Tensor) -> tuple[np.ndarray | float, float]:
    """Factors on the kernel's coordinates, for a map of the errors at X (n, d).

    Each term of a sum counts by its std. An effect of each site counts for nothing: its length
    scale is so short that a point beside a station would seem far from every row. The variance of
    such effects comes second.
    """
    summands = covariance.summands()
    if len(summands) == 1:
        return 1.0, 0.0
    some = X[:: max(len(X) // _SPACING_ROWS, 1)]
    weights, of_effects = [], 0.0
    stds = [float(summand.diagonal(some).mean()) ** 0.5 for summand in summands]
    for summand, std in zip(summands, stds, strict=True):
        points = np.unique(summand.coordinates(some).cpu().numpy(), axis=0)
        spacing = np.median(KDTree(points).query(points, [2])[0])
        # A term that is faint or all but flat must still part the rows that a cycle folds together.
        extent = float(np.ptp(points, axis=0).max()) or 1.0
        weights += [max(std, max(stds) / extent) * (spacing < _UNCORRELATED)] * points.shape[1]
        of_effects += std**2 * (spacing >= _UNCORRELATED and 1 < len(points) <= len(some) / 2)
    return np.array(weights) / max(weights) if any(weights) else 1.0, of_effects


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

    def __init__(self, pseudo: PseudoObservations, stretch: float) -> None:
        self._stretch = stretch
        (self._function,) = pseudo.functions
        posterior, pools, sample = pseudo.posterior, self._function.pools, pseudo.sample
        rows = pseudo.kept_rows
        assert rows is not None
        covariance = posterior.prior.covariance
        self._sample = sample
        self._y = rows.y.cpu().numpy()
        self._noise = (posterior.prior.noise_of(rows) + posterior.jitter).cpu().numpy()
        self._place = self._pool = np.arange(len(self._y))
        weights, self.of_effects = _axis_weights(covariance, rows.X)
        if isinstance(pools, Pools):
            self._place = self._pool = pools.labels
            rows = posterior.training_rows or rows
        elif sample is not None and (noise := float(posterior.prior.noise())) > 0:
            # A row must not be predicted from its own copies.
            repeats = Pools(sample, None)
            if are_copies(repeats):
                self._pool = repeats.labels
                self._sample = rows = repeats.means(noise)
        self._coordinates = covariance.coordinates(rows.X).cpu().numpy()
        points = self._coordinates * weights
        if sample is not None:
            groups = _small_groups(points)
            self._place, points = groups[self._pool], _means_by(groups, *points.T)
        self.errors = ErrorMap(points, np.empty((len(points), 2)), weights)

    def examples(self, folds: list[np.ndarray]) -> _Examples:
        """Of the places that each mask holds. `errors` then has every place's error in the last."""
        if self._sample is None:
            moments = self._function.posterior.without(folds)
        else:
            # Sums over many rows hardly feel a few, so the held ones need not be taken out.
            left_out, total = self._function.leave_one_out(self._sample)
            noise = self._function.posterior.prior.noise_of(self._sample)
            moments = [(left_out, total - noise)] * len(folds)
        by_fold = map(self._of_fold, folds, moments)
        return _Examples(*map(np.concatenate, zip(*by_fold, strict=True)))

    def _of_fold(self, is_held: np.ndarray, moments: tuple[Tensor, Tensor]) -> _Examples:
        mean, variance = (values.cpu().numpy()[self._pool] for values in moments)
        std = np.sqrt(variance.clip(min=0) + self._noise + 1e-30)
        z = self._stretch * (self._y - mean) / std
        self.errors = self.errors.with_sizes(_means_by(self._place, z**2, abs(z)))

        held = np.flatnonzero(is_held[self._place])
        held = held[:: max(len(held) // _MOST_EXAMPLES, 1)]
        unseen = self.errors.with_sizes(np.where(is_held[:, None], np.nan, self.errors.sizes))
        around = unseen.around(self._coordinates[self._pool[held]], mean[held], std[held], "others")
        return _Examples(*around, z[held], std[held])


def _folds(n_places: int, seed: int) -> list[np.ndarray]:
    """Masks of enough places in all, of which each leaves most of them."""
    size = min(max(n_places // _FOLDS, 1), _MOST_EXAMPLES)
    n_folds = min(math.ceil(_FEWEST_EXAMPLES / size), _FOLDS, n_places)
    fold_of_place = np.random.default_rng([seed, 10]).permutation(n_places) // size
    return [fold_of_place == fold for fold in range(n_folds)]


def _fit_rule(examples: _Examples, has_tails: bool) -> Rule:
    """By the likelihood of the errors, with a weak pull of the weights towards 0."""
    ranges = np.quantile(examples.features, [0.001, 0.999], axis=0)
    features = examples.features.clip(*ranges)
    centre, spread = features.mean(0), np.hypot(features.std(0), _LEAST_SPREAD)
    design = np.column_stack([np.ones(len(features)), (features - centre) / spread])
    pull = np.r_[0.0, np.full(len(centre), _WEIGHT_PRECISION)]
    least_log_scale = math.log(LEAST_SCALE)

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

    dfs = _TAIL_DFS if has_tails else (NORMAL_DF, NORMAL_DF)
    bounds = [(None, None)] * design.shape[1] + [tuple(np.log(dfs))]
    start = np.r_[np.zeros(design.shape[1]), math.log(np.clip(8, *dfs))]
    *found, log_df = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes = np.array(found[1:]) / spread
    usual_isolation = float(np.quantile(examples.isolation, _USUAL_SHARE))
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
    return 1 - float(crps_ratio), float(nats.clip(max=_MOST_NATS_A_ROW).sum())


@torch.no_grad()
def choose_error_bars(
    pseudo: PseudoObservations, wanted: ErrorBars, seed: int, has_tails: bool, stretch: float = 1.0
) -> tuple[LocalScale | None, list[str]]:
    """Local error bars or None, and why. They keep any `stretch` that the prior has had."""
    if wanted == "uniform":
        return None, []
    fewest = _TRIED_FROM if wanted == "auto" else _FEWEST_ROWS
    if pseudo.posterior.count < fewest:
        too_few = f"Uniform error bars, as local ones need {fewest} distinct rows."
        return None, [too_few] if wanted == "local" else []

    rows = _Rows(pseudo, stretch)
    examples = rows.examples(_folds(len(rows.errors.points), seed))
    # The error in a new group is mostly that group's effect, of which there are too few to learn
    # from. Without such examples, the rule fades there.
    is_kept = (examples.std**2 < rows.of_effects) | (examples.std**2 > 2 * rows.of_effects)
    if is_kept.mean() > 0.5:
        examples = _Examples(*(values[is_kept] for values in examples))
    elif wanted == "auto":
        return None, ["Uniform error bars, as most of each error is the effect of a group."]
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
    weights, _ = _axis_weights(covariance, X)
    points, place = np.unique(coordinates * weights, axis=0, return_inverse=True)
    if len(points) < _TRIED_FROM:
        return None
    errors = ErrorMap(points, _means_by(place, z**2, abs(z)), weights)
    some = slice(None, None, max(len(z) // _MOST_EXAMPLES, 1))
    around = errors.around(coordinates[some], mean[some], std[some], "others")
    return _if_worth_it(errors, _Examples(*around, z[some], std[some]), "auto", has_tails)[0]


def _if_worth_it(
    errors: ErrorMap, examples: _Examples, wanted: ErrorBars, has_tails: bool
) -> tuple[LocalScale | None, list[str]]:
    rule = _fit_rule(examples, has_tails)
    share, nats = _gains(rule, examples)
    price = (len(rule.weights) + 1) * _NATS_A_WEIGHT
    effect = f"lower the CRPS of {len(examples.z):,} held-out rows by"
    if wanted == "auto" and not (share > _WORTH_LOCAL and nats > price):
        return None, [f"Uniform error bars, as local ones {effect} only {max(share, 0):.1%}."]
    tails = f" The tails have {rule.df:.3g} degrees of freedom." if has_tails else ""
    return LocalScale(errors, rule), [f"Local error bars, which {effect} {share:.1%}.{tails}"]


@torch.no_grad()
def stretch_for_learning(problem: Problem, pseudo: PseudoObservations) -> float:
    """The factor `1 + p / n` on every std, for p hyperparameters learned from n independent errors.

    Learning fits the errors of the training rows too well by about `p / n` of their variance, and
    adds as much to those of new rows (Akaike, 1970). Where a smooth function has little noise, the
    errors move together and n is a small share of the rows.
    """
    posterior = pseudo.posterior
    parameters = problem.bind(posterior.prior.kernel).vector(1).tensors
    # Few rows leave most of very many length scales where their prior put them.
    most = 2 * math.sqrt(pseudo.count)
    n_learned = sum(min(size, most) for size in (problem.n_hidden, *map(torch.numel, parameters)))
    n_errors = posterior.n_independent_errors() + pseudo.count - posterior.count
    stretch = round(min(1 + n_learned / n_errors, _MOST_STRETCH), 2)
    # Less is not worth conditioning again.
    return stretch if stretch > 1.01 else 1.0


def stretched(fit: Fit, problem: Problem, stretch: float) -> Fit:
    """With the kernel's variance and any learned noise raised, so that the stds grow that much."""
    prior, factor = fit.pseudo.prior, stretch**2
    noise = float(prior.noise.in_user_units()) * (factor if problem.noise is None else 1)
    held = problem.holding(scaled(prior.kernel, factor), noise=noise, progress=Progress())
    pseudo = replace(
        fit_backend(held.within("stretched"), fit.backend).pseudo, rows=fit.pseudo.rows
    )
    why = f"Every std is stretched by {stretch:g}, as the hyperparameters are unsure."
    return replace(fit, pseudo=pseudo, conditioning=[*fit.conditioning, why])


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
    """Conditioning again, and leaving out every row, take long on many rows or neighbours."""
    if len(rows.y) <= _QUICK_TRY_FROM:
        return False
    quick = Vecchia(n_predict_neighbors=_FEW_NEIGHBOURS, pooling="equal")
    if isinstance(backend, Vecchia):
        if (backend.n_predict_neighbors or 0) <= _FEW_NEIGHBOURS:
            return False
        quick = backend._resized(_FEW_NEIGHBOURS)
    plain = _held(problem, quick, prior, rows, float(prior.noise.in_user_units()))
    return _tried(problem, quick, plain, local)[1] < 0


@torch.no_grad()
def reweighted(
    problem: Problem, backend: Backend, pseudo: PseudoObservations, local: LocalScale
) -> tuple[PseudoObservations, LocalScale, list[str]]:
    """The better posterior, the error bars that go with it, and any change in words."""
    unchanged: tuple[PseudoObservations, LocalScale, list[str]] = pseudo, local, []
    (plain,), posterior = pseudo.functions, pseudo.posterior
    rows = plain.training_rows if plain.count <= _REWEIGHTED_UP_TO else None
    if rows is None:
        return unchanged
    noise = float(posterior.prior.noise())
    some = rows.X[:: max(len(rows.y) // 100, 1)]
    if noise < float(posterior.marginals(some)[1].mean()) or noise < _LEAST_NOISE:
        return unchanged
    if _fails_a_quick_try(problem, backend, posterior.prior, rows, local):
        return unchanged
    changed, gain = _tried(problem, backend, plain, local)
    if gain < _NATS_A_WEIGHT:
        return unchanged
    why = f"as that raises the leave-one-out score by {gain:,.0f} nats"
    return changed, replace(local, is_noise=True), [f"Rows count by their local noise, {why}."]
