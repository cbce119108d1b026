"""The GP that a search is led by. BoTorch maximises, so it models the gain

g = (mean(y) - y) / std(y).
"""

import numpy as np

from scalegp._estimator.regressor import GPRegressor, fit_quietly
from scalegp.backends import SVGP
from scalegp.kernels import Matern

_MOST_LEARNED_ROWS = 600  # with more, the hyperparameters come from a sample of this size
_MOST_EXACT_ROWS = 3000  # with more, SVGP runs
_INDUCING_POINTS = 384


def _best_and_random(values: np.ndarray, size: int, seed: int) -> np.ndarray:
    """`size` rows. A quarter are the lowest, as that is where the model must be right."""
    order = np.argsort(values)
    n_best = size // 4
    others = np.random.default_rng(seed).choice(order[n_best:], size - n_best, replace=False)
    return np.r_[order[:n_best], others]


def fit_surrogate(points: np.ndarray, values: np.ndarray, seed: int) -> GPRegressor:
    """A model of the gains, from points (n, width) in the unit cube and their values (n,)."""
    gains = (values.mean() - values) / (values.std() or 1)
    gp = GPRegressor(Matern(2.5), backend="exact", random_state=seed, verbose=False)
    if len(values) > _MOST_EXACT_ROWS:
        rows = _best_and_random(values, _INDUCING_POINTS, seed)
        gp.backend = SVGP(inducing=np.unique(points[rows], axis=0))
    elif len(values) > _MOST_LEARNED_ROWS:
        rows = _best_and_random(values, _MOST_LEARNED_ROWS, seed)
        fit_quietly(gp, points[rows], gains[rows])
        gp = GPRegressor(
            gp.kernel_, noise=gp.noise_, backend="exact", optimize=False, verbose=False
        )
    fit_quietly(gp, points, gains)  # the user could not act on its warnings
    return gp
