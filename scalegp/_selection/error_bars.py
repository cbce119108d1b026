"""`error_bars=`: learning local ones from held-out rows, and deciding whether they are worth it.

A row's error echoes in the leave-one-out errors of the rows beside it, as a new point's cannot. So
the rule is learned on folds of rows that no error of the map has seen.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import special
from scipy.optimize import minimize

from scalegp._data.rows import Batch
from scalegp._numerics.scores import gaussian_crps, t_crps, t_log_density
from scalegp._selection import thresholds
from scalegp._selection.local_scale import NORMAL_DF, ErrorMap, LocalScale, Rule, Surroundings
from scalegp.backends._pooling.posterior import PooledPosterior, without_pools
from scalegp.backends._posterior import Posterior

ErrorBars = Literal["auto", "local", "uniform"]


class _Examples(NamedTuple):
    """Held-out rows: their surroundings, their standardised errors z, and their stds."""

    features: np.ndarray
    isolation: np.ndarray
    z: np.ndarray
    std: np.ndarray


class _Rows:
    """The training rows at hand, and the distinct places (the pools) at which they stand."""

    def __init__(self, posterior: Posterior, sample: Batch | None) -> None:
        rows = sample or posterior.training_rows
        assert rows is not None
        self._inner = without_pools(posterior) if sample is None else posterior
        self._sample = sample
        self._y = rows.y.cpu().numpy()
        self._noise = (posterior.prior.noise_of(rows) + posterior.jitter).cpu().numpy()
        self._place = np.arange(len(self._y))
        if isinstance(posterior, PooledPosterior):
            self._place = posterior.pools.labels
            rows = self._inner.training_rows or rows
        self.points = posterior.prior.covariance.coordinates(rows.X).cpu().numpy()

    def errors(self, is_held: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's z, mean and std, from the other places but those that are held."""
        moments = self._inner.without(is_held, self._sample)
        mean, variance = (values.cpu().numpy()[self._place] for values in moments)
        std = np.sqrt(variance.clip(min=0) + self._noise + 1e-30)
        return (self._y - mean) / std, mean, std

    def sizes(self, z: np.ndarray) -> np.ndarray:
        """As for `ErrorMap`."""
        counts = np.bincount(self._place)
        return np.column_stack([np.bincount(self._place, size) / counts for size in (z**2, abs(z))])

    def examples(self, is_held: np.ndarray, errors: ErrorMap) -> tuple[_Examples, ErrorMap]:
        """Of the places that are held; and the map with every place's error in this fold."""
        z, mean, std = self.errors(is_held)
        sizes = self.sizes(z)
        held = np.flatnonzero(is_held[self._place])
        held = held[:: max(len(held) // thresholds.ERROR_EXAMPLES, 1)]
        unseen = errors.with_sizes(np.where(is_held[:, None], np.nan, sizes))
        around = unseen.around(self.points[self._place[held]], mean[held], std[held], are_rows=True)
        return _Examples(*around, z[held], std[held]), errors.with_sizes(sizes)


def _folds(n_places: int, seed: int) -> list[np.ndarray]:
    """Masks of enough places in all, of which each leaves most of them."""
    size = min(n_places // thresholds.ERROR_FOLDS, thresholds.ERROR_EXAMPLES)
    n_folds = min(math.ceil(thresholds.FEWEST_ERROR_EXAMPLES / size), thresholds.ERROR_FOLDS)
    fold_of_place = np.random.default_rng([seed, 10]).permutation(n_places) // size
    return [fold_of_place == fold for fold in range(n_folds)]


def _fit_rule(examples: _Examples, has_tails: bool) -> Rule:
    """By the likelihood of the errors, with a weak pull of the weights towards 0."""
    ranges = np.quantile(examples.features, [0.001, 0.999], axis=0)
    features = examples.features.clip(*ranges)
    centre, spread = features.mean(0), features.std(0) + 1e-3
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
    return 1 - float(crps_ratio), float(nats.clip(max=thresholds.MOST_NATS_A_ROW).sum())


@torch.no_grad()
def choose_error_bars(
    posterior: Posterior, sample: Batch | None, wanted: ErrorBars, seed: int, has_tails: bool
) -> tuple[LocalScale | None, list[str]]:
    """Local error bars or None, and why. `sample` stands for the rows if the posterior has none."""
    if wanted == "uniform":
        return None, []
    fewest = thresholds.LOCAL_FROM if wanted == "auto" else thresholds.LOCAL_NEEDS
    if without_pools(posterior).count < fewest:
        too_few = f"Uniform error bars, as local ones need {fewest} distinct rows."
        return None, [too_few] if wanted == "local" else []

    rows = _Rows(posterior, sample)
    errors = ErrorMap(rows.points, np.empty((len(rows.points), 2)))
    by_fold = []
    for is_held in _folds(len(rows.points), seed):
        found, errors = rows.examples(is_held, errors)
        by_fold.append(found)
    examples = _Examples(*map(np.concatenate, zip(*by_fold, strict=True)))
    rule = _fit_rule(examples, has_tails)
    share, nats = _gains(rule, examples)
    price = (len(rule.weights) + 1) * thresholds.NATS_A_WEIGHT
    effect = f"lower the CRPS of {len(examples.z):,} held-out rows by"
    if wanted == "auto" and not (share > thresholds.WORTH_LOCAL and nats > price):
        return None, [f"Uniform error bars, as local ones {effect} only {max(share, 0):.1%}."]
    tails = f" The tails have {rule.df:.3g} degrees of freedom." if has_tails else ""
    return LocalScale(errors, rule), [f"Local error bars, which {effect} {share:.1%}.{tails}"]
