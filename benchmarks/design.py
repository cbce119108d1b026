"""Where to measure next: new sites on a map, and the next runs of a simulator."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.stats import qmc

from benchmarks import data, surveys
from benchmarks.measure import Effort, Row
from benchmarks.optimisation import over_seeds
from benchmarks.optimisers import branin


def _meuse() -> Iterator[Row]:
    """The share of the latent variance of log zinc over the grid that ten sites remove."""
    from scalegp import GPRegressor, next_points

    survey, grid = surveys.table("meuse.csv"), surveys.table("meuse_grid.csv")[["x", "y"]]
    gp = GPRegressor("matern", error_bars="uniform").fit(survey[["x", "y"]], np.log(survey.zinc))
    covariance = gp.predict(grid, return_cov=True, latent=True)[1]
    choices = {
        "the highest stds": covariance.diagonal().argsort()[-10:],
        "next_points": next_points(gp, grid, 10),
    }
    for model, chosen in choices.items():
        among = covariance[np.ix_(chosen, chosen)] + gp.noise_ * np.eye(10)
        removed = np.vdot(covariance[chosen], np.linalg.solve(among, covariance[chosen]))
        share = f"{removed / covariance.trace():.1%}"
        yield {"data": "Meuse, 10 sites", "model": model, "Variance removed": share}


def _etopo(effort: Effort) -> Row:
    from scalegp import GPRegressor, next_points

    X, y, *_ = data.load("etopo", None, effort.quick)
    gp = GPRegressor().fit(X, y)
    candidates = np.random.default_rng(0).uniform(X.min(0), X.max(0), (len(X), X.shape[1]))
    row = effort.timed(lambda: next_points(gp, candidates, effort.size(100, 2)))[1]
    label = f"etopo, 100 of {len(X):,} candidates"
    return {"data": label, "model": "next_points", "seconds": row["seconds"], "peak": row["peak"]}


def next_sites(effort: Effort) -> Iterator[Row]:
    yield from effort.size(_meuse, list)()
    yield effort.isolated(_etopo, effort)


def _ishigami(U: np.ndarray) -> np.ndarray:
    a, b, c = (np.pi * (2 * U - 1)).T
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def _bump(U: np.ndarray) -> np.ndarray:
    """Flat but for one corner (Gramacy and Lee, 2008)."""
    X = 8 * U - 2
    return X[:, 0] * np.exp(-np.square(X).sum(1))


_SIMULATORS = {"Branin": (branin, 2), "Ishigami": (_ishigami, 3), "A local bump": (_bump, 2)}


def emulator_errors(name: str, n_runs: int, seed: int) -> tuple[float, float]:
    """The RMSE after a space-filling design, and after one grown from 20 runs in tens."""
    from scalegp import GPRegressor, next_points

    function, width = _SIMULATORS[name]
    rng = np.random.default_rng(seed)
    test = rng.random((4000, width))

    def spread(count: int) -> np.ndarray:
        return qmc.LatinHypercube(width, optimization="random-cd", rng=rng).random(count)

    def fitted(X: np.ndarray) -> GPRegressor:
        return GPRegressor().fit(X, function(X))

    grown = spread(20)
    while len(grown) < n_runs:
        candidates = rng.random((1000, width))
        grown = np.r_[grown, candidates[next_points(fitted(grown), candidates, 10)]]
    filling, chosen = (fitted(X).evaluate(test, function(test)) for X in (spread(n_runs), grown))
    return filling.rmse, chosen.rmse


def emulators(effort: Effort) -> Iterator[Row]:
    for name in effort.size(_SIMULATORS, ["Branin"]):
        errors = over_seeds(effort, partial(emulator_errors, name, effort.size(100, 30)), 10)
        filling, grown = np.exp(np.log(errors).mean(0))
        yield {"data": name, "rmse": grown, "ratio": grown / filling}
