"""Which outputs say something about each other.

Output i helps output j if, beyond what j's own GP explains, j goes with the mean of i's own GP, or
with i's measurements themselves. Each is the test of one more coefficient in j's trend,
and the first needs no row at which both were measured.
"""

from itertools import combinations

import numpy as np
import torch
from scipy import stats

from scalegp._data.rows import ArrayRows, Batch
from scalegp._model.fitted import FittedModel
from scalegp._numerics.linalg import solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._selection import thresholds
from scalegp.backends import FITC
from scalegp.backends._exact.posterior import ExactEvidence

_BEYOND_DOUBT = -20.0
_TOP_UPS = (0, 1, 3, 10, 30, 100, 1000)


def values_at(models: list[FittedModel], X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """The transformed targets Y (n, t), with each output's own mean where it was not measured."""
    values = Y.copy()
    for model, column in zip(models, values.T, strict=True):
        if (missing := np.isnan(column)).any():
            column[missing] = model.latent_mean(X[missing])
    return values


def _for_the_exact_gp(model: FittedModel, X: np.ndarray, y: np.ndarray) -> Batch:
    """Internal rows. FITC explains noise by what its basis misses, so its own may need a top-up."""

    def with_more_noise(multiple: float) -> Batch:
        known = np.full(len(X), model.mean_noise_var + multiple * model.noise)
        return model.scaling(ArrayRows(X, y, known).load())

    if not isinstance(model.backend, FITC):
        return with_more_noise(0)
    return max(
        map(with_more_noise, _TOP_UPS), key=lambda rows: ExactEvidence(model.prior, rows).value()
    )


@torch.no_grad()
def _log_chance(model: FittedModel, X: np.ndarray, y: np.ndarray, other: np.ndarray) -> float:
    """The log p-value of the partial correlation of `other` (n,) with this model's y (n,)."""
    prior = model.prior
    freedom = len(X) - prior.trend.size - 1
    if freedom < 1:
        return 0.0
    rows = _for_the_exact_gp(model, X, y)
    factor = torch.as_tensor(ExactEvidence(prior, rows).factorise()[0])
    pair = torch.stack([rows.y, as_tensor(other - other.mean()).to(factor)], 1)
    whitened = solve_lower(factor, pair)
    trend, _ = torch.linalg.qr(solve_lower(factor, prior.trend(rows.X)))
    left = (whitened - trend @ (trend.T @ whitened)).cpu().numpy()
    left /= np.linalg.norm(left, axis=0) + 1e-300
    correlation = min(abs(left[:, 0] @ left[:, 1]), 1 - 1e-12)
    return np.log(2) + stats.t.logsf(correlation * np.sqrt(freedom / (1 - correlation**2)), freedom)


def _log_chance_of_help(
    helper: FittedModel, its_y: np.ndarray, model: FittedModel, X: np.ndarray, y: np.ndarray
) -> float:
    """The lesser of the two tests', at rows (n, D) where y (n,) was measured."""
    mean, variance = helper.uniform_latent(X)
    is_known = variance < thresholds.KNOWN_SHARE * helper.target.variance_unit
    is_measured = ~np.isnan(its_y)
    of_mean = _log_chance(model, X[is_known], y[is_known], mean[is_known])
    of_rest = _log_chance(model, X[is_measured], y[is_measured], its_y[is_measured])
    return np.log(2) + min(of_mean, of_rest)


def related_outputs(
    models: list[FittedModel], X: np.ndarray, Y: np.ndarray, seed: int
) -> list[list[int]]:
    """The outputs in groups, from each one's own model, the features (n, D) and transformed Y."""
    rng = np.random.default_rng([seed, 13])
    n_outputs = len(models)
    log_chances = np.zeros((n_outputs, n_outputs))
    is_sparse = np.zeros(n_outputs, bool)
    for output, model in enumerate(models):
        rows = rng.permutation(np.flatnonzero(~np.isnan(Y[:, output])))[: thresholds.RELATION_ROWS]
        for other, helper in enumerate(models):
            is_settled = other < output and log_chances[other, output] < _BEYOND_DOUBT
            if other != output and not is_settled:
                own = X[rows], Y[rows, output]
                log_chances[output, other] = _log_chance_of_help(
                    helper, Y[rows, other], model, *own
                )
        is_sparse[output] = len(rows) < thresholds.TOO_FEW_TO_TELL
    log_chances = np.minimum(log_chances, log_chances.T)
    # Zeros under a transform are censored, which only an output's own model can take.
    can_join = [model.pseudo.is_gaussian for model in models]

    groups = [[output] for output in range(n_outputs)]
    clear = np.log(thresholds.RELATED_BY_CHANCE / (n_outputs - 1))
    for pair in sorted(combinations(range(n_outputs), 2), key=lambda pair: log_chances[pair]):
        first, second = (next(group for group in groups if output in group) for output in pair)
        # An output with too few rows to tell joins its likeliest relative.
        is_in_need = any(is_sparse[group[0]] for group in (first, second) if len(group) == 1)
        is_wanted = (log_chances[pair] < clear or is_in_need) and all(can_join[i] for i in pair)
        has_room = len(first) + len(second) <= thresholds.MOST_IN_A_GROUP
        if first is not second and is_wanted and has_room:
            first += second
            groups.remove(second)
    return [sorted(group) for group in groups]
