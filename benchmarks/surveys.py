"""Made-up and real data that are repeated, clustered or seasonal, with what can be reached on them.

A field is a draw of a Matérn GP of variance 1. An oracle is dense kriging with the true covariance,
written here without scalegp.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve, cholesky
from scipy.spatial.distance import cdist

Covariance = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Survey:
    """Training rows, test rows, and the arguments of the model.

    `y_test` is the function itself, unless `observed`. `reference` is a name and a prediction at
    the test rows, to compare with.
    """

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    settings: dict[str, Any] = field(default_factory=dict)
    reference: tuple[str, np.ndarray] | None = None
    observed: bool = False

    def rmse(self, mean: np.ndarray) -> float:
        return float(np.sqrt(np.mean((mean - self.y_test) ** 2)))


def matern(nu: float, lengthscale: Any, variance: float = 1.0) -> Covariance:
    def covariance(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        r = np.sqrt(2 * nu) * cdist(A / lengthscale, B / lengthscale)
        polynomial = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu]
        return variance * polynomial * np.exp(-r)

    return covariance


def krige(k: Covariance, X: np.ndarray, y: np.ndarray, noise: Any, at: np.ndarray) -> np.ndarray:
    factor = cho_factor(k(X, X) + np.diag(np.broadcast_to(noise, len(X))))
    return k(at, X) @ cho_solve(factor, y)


def drawn(
    k: Covariance, X: np.ndarray, X_test: np.ndarray, noise_std: float, rng: Any, **more: Any
) -> Survey:
    """A field at these points, with its oracle."""
    both = np.vstack([X, X_test])
    root = cholesky(k(both, both) + 1e-8 * np.eye(len(both)), lower=True)
    values = root @ rng.standard_normal(len(both))
    noisy = values + noise_std * rng.standard_normal(len(both))
    y = noisy[: len(X)]
    y_test = (noisy if more.get("observed") else values)[len(X) :]
    oracle = "the oracle", krige(k, X, y, noise_std**2, X_test)
    return Survey(X, y, X_test, y_test, reference=oracle, **more)


def _at_each_time(sites: np.ndarray, n_times: int) -> np.ndarray:
    return np.column_stack([sites.repeat(n_times, 0), np.tile(np.arange(n_times), len(sites))])


def repeated_lattice(rng: Any, n_readings: int = 80) -> Survey:
    def function(X: np.ndarray) -> np.ndarray:
        return np.sin(X[:, 0]) * np.cos(X[:, 1])

    side = np.linspace(0, 10, 8)
    X = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2).repeat(n_readings, 0)
    X_test = rng.uniform(0, 10, (1000, 2))
    return Survey(X, function(X) + 0.1 * rng.standard_normal(len(X)), X_test, function(X_test))


def repeated_sites(rng: Any, n_sites: int = 1500, n_readings: int = 200) -> Survey:
    sites, X_test = rng.uniform(0, 10, (n_sites, 2)), rng.uniform(0, 10, (1000, 2))
    noise_std = 1.0
    means = drawn(matern(1.5, 0.5), sites, X_test, noise_std / n_readings**0.5, rng)
    scatter = noise_std * rng.standard_normal((n_sites, n_readings))
    y = (means.y[:, None] + scatter - scatter.mean(1, keepdims=True)).ravel()
    return Survey(sites.repeat(n_readings, 0), y, X_test, means.y_test, reference=means.reference)


def stations(rng: Any, n_stations: int = 35, n_days: int = 100) -> Survey:
    """Weather, and an offset for each station. The test rows are at new stations."""

    def k(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return matern(1.5, np.array([5, 5, 4]))(A, B) + 0.3**2 * (cdist(A[:, :2], B[:, :2]) == 0)

    X = _at_each_time(rng.uniform(0, 10, (n_stations, 2)), n_days)
    X_test = _at_each_time(rng.uniform(0, 10, (30, 2)), n_days)[::3]
    return drawn(k, X, X_test, 0.1, rng, settings={"kernel": "auto"}, observed=True)


def distant_plots(rng: Any) -> Survey:
    """Five plots, 200 m wide, in a square of 1,000 km."""
    corners = rng.uniform(0, 1e6, (5, 2))
    X, X_test = (corners.repeat(80, 0) + rng.uniform(0, 200, (400, 2)) for _ in range(2))
    return drawn(matern(2.5, 40.0), X, X_test, 0.1, rng)


def sparse_series(rng: Any) -> Survey:
    """A trend and a yearly cycle, read every fourth week. The test rows are the weeks between."""
    weeks = np.arange(36 * 52.0)
    years = weeks / 52.18
    values = 315 + years + 0.012 * years**2 + 3 * np.sin(2 * np.pi * years)
    is_read = weeks % 4 == 0
    y = values[is_read] + 0.3 * rng.standard_normal(is_read.sum())
    return Survey(weeks[is_read, None], y, weeks[~is_read, None], values[~is_read])


def clusters(rng: Any) -> Survey:
    """A broad field and a fine one, sampled in 15 clusters and at 40 lone places."""

    def k(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return matern(2.5, 30.0)(A, B) + matern(1.5, 0.5, 0.3**2)(A, B)

    clustered = rng.uniform(0, 100, (15, 2)).repeat(80, 0) + rng.normal(0, 0.5, (1200, 2))
    X = np.vstack([clustered, rng.uniform(0, 100, (40, 2))])
    return drawn(k, X, rng.uniform(0, 100, (1000, 2)), 0.05, rng, settings={"kernel": "auto"})


def seasons(rng: Any, n_stations: int = 20) -> Survey:
    """Three years of a yearly cycle and weather at each station. The test rows are the fourth."""
    from scalegp.kernels import Matern, Periodic

    sites, n_days = rng.uniform(0, 10, (n_stations, 2)), 4 * 365
    shocks = cholesky(matern(0.5, 8.0)(sites, sites), lower=True)
    weather = shocks @ rng.standard_normal((n_stations, n_days))
    for day in range(1, n_days):
        weather[:, day] = 0.7 * weather[:, day - 1] + np.sqrt(1 - 0.7**2) * weather[:, day]
    X = _at_each_time(sites, n_days)
    y = 10 * np.sin(2 * np.pi * X[:, 2] / 365) + 2.5 * weather.ravel()
    y += 0.3 * rng.standard_normal(len(y))
    is_past = X[:, 2] < 3 * 365
    settings = {"kernel": Periodic(365, columns=[2]) + Matern(0.5), "backend": "vecchia"}
    return Survey(X[is_past], y[is_past], X[~is_past][::3], y[~is_past][::3], settings, None, True)


def rare_flag(rng: Any, n_rows: int = 10**6) -> Survey:
    """A field, and a column that is 1 in ten rows and has a slope of 5."""
    X = np.column_stack([rng.uniform(0, 10, (n_rows + 1000, 2)), np.zeros(n_rows + 1000)])
    X[rng.choice(n_rows, 10, replace=False), 2] = 1
    values = np.sin(3 * X[:, 0]) * np.cos(3 * X[:, 1]) + 5 * X[:, 2]
    y = values[:n_rows] + 0.1 * rng.standard_normal(n_rows)
    return Survey(X[:n_rows], y, X[n_rows:], values[n_rows:], {"mean": "linear"})


def _of_function(function: Any, width: int, n_rows: int, noise_std: float, rng: Any) -> Survey:
    """The first rows are the same whatever their number."""
    X_test = rng.uniform(size=(1000, width))
    inputs, noises = rng.spawn(2)
    X = inputs.uniform(size=(n_rows, width))
    y = function(X) + noise_std * noises.standard_normal(n_rows)
    return Survey(X, y, X_test, function(X_test))


def friedman(rng: Any, n_rows: int) -> Survey:
    """Friedman (1991), with five inputs that matter and five that do not."""

    def function(X: np.ndarray) -> np.ndarray:
        a, b, c, d, e = X.T[:5]
        return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e

    return _of_function(function, 10, n_rows, 1.0, rng)


def borehole(rng: Any, n_rows: int) -> Survey:
    """The flow of water through a borehole (Morris, Mitchell and Ylvisaker, 1993)."""
    low = np.array([0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045])

    def function(X: np.ndarray) -> np.ndarray:
        rw, r, Tu, Hu, Tl, Hl, L, Kw = (low + (high - low) * X).T
        log_ratio = np.log(r / rw)
        resistance = log_ratio * (1 + 2 * L * Tu / (log_ratio * rw**2 * Kw) + Tu / Tl)
        return 2 * np.pi * Tu * (Hu - Hl) / resistance

    return _of_function(function, 8, n_rows, 0.0, rng)


def noisy_field(rng: Any, n_rows: int) -> Survey:
    """A swell and a ripple under noise of std 1."""

    def function(X: np.ndarray) -> np.ndarray:
        a, b = X.T
        return np.sin(9 * a) * np.cos(7 * b) + 0.3 * np.sin(90 * a + 60 * b**2)

    return _of_function(function, 2, n_rows, 1.0, rng)


def table(name: str) -> pd.DataFrame:
    path = Path(os.environ.get("SCALEGP_DATA", "."), name)
    path.stat()  # names the file if it is missing
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def _split(
    train: pd.DataFrame, test: pd.DataFrame, inputs: list, target: str, **more: Any
) -> Survey:
    X, X_test = (rows[inputs].to_numpy(float) for rows in (train, test))
    y, y_test = (rows[target].to_numpy(float) for rows in (train, test))
    return Survey(X, y, X_test, y_test, observed=True, **more)


def sic2004(target: str = "joker") -> Survey:
    return _split(table("sic2004_train.csv"), table("sic2004_test.csv"), ["x", "y"], target)


def sic97() -> Survey:
    rows = table("sic97.csv")
    return _split(rows[~rows.test], rows[rows.test], ["x", "y"], "rainfall")


def _noaa(target: str = "Tmax") -> pd.DataFrame:
    rows = table("noaa.parquet").dropna(subset=target)
    return rows.assign(day=(rows.date - rows.date.min()).dt.days)


def noaa_forecast() -> Survey:
    """Daily highs of 1990 to 1992, and of February to December 1993."""
    rows = _noaa()
    train, test = rows[rows.date < "1993"], rows[rows.date >= "1993-02"]

    def harmonics(days: pd.Series) -> np.ndarray:
        phases = 2 * np.pi * np.outer(days, [1, 2]) / 365.25
        return np.column_stack([np.ones(len(days)), np.cos(phases), np.sin(phases)])

    reference = pd.Series(train.Tmax.mean(), test.index)
    for station, past in train.groupby("station"):
        future = test[test.station == station]
        weights = np.linalg.lstsq(harmonics(past.day), past.Tmax)[0]
        reference[future.index] = harmonics(future.day) @ weights
    more = {"reference": ("each station's harmonics", reference.to_numpy())}
    return _split(train, test, ["lon", "lat", "day"], "Tmax", settings={"kernel": "matern"}, **more)


def _day_by_day(survey: Survey) -> np.ndarray:
    """Ordinary kriging within each day, with the exponential variogram that suits all days best."""
    days = [np.flatnonzero(survey.X[:, 2] == day) for day in np.unique(survey.X[:, 2])]
    extent = np.ptp(survey.X[:, :2], axis=0).max()

    def covariance(A: np.ndarray, B: np.ndarray, share: float) -> np.ndarray:
        return 1e4 + matern(0.5, share * extent)(A[:, :2], B[:, :2])  # the constant is the mean's

    def leave_one_out_error(settings: tuple[float, float]) -> float:
        share, nugget = settings
        total = 0.0
        for rows in days[::10]:
            X = survey.X[rows]
            inverse = np.linalg.inv(covariance(X, X, share) + nugget * np.eye(len(X)))
            total += np.square(inverse @ survey.y[rows] / inverse.diagonal()).sum()
        return total

    grid = [
        (share, nugget) for share in (0.1, 0.3, 1, 3) for nugget in (0.003, 0.01, 0.03, 0.1, 0.3)
    ]
    share, nugget = min(grid, key=leave_one_out_error)
    mean = np.full(len(survey.y_test), survey.y.mean())
    for rows in days:
        is_asked = survey.X_test[:, 2] == survey.X[rows[0], 2]
        mean[is_asked] = krige(
            lambda A, B: covariance(A, B, share),
            survey.X[rows],
            survey.y[rows],
            nugget,
            survey.X_test[is_asked],
        )
    return mean


def unseen_stations(name: str) -> Survey:
    """Of "noaa" or "pm10"."""
    if name == "noaa":
        rows, inputs, target = _noaa(), ["lon", "lat", "day"], "Tmax"
    else:
        rows, inputs, target = table("pm10.csv.gz"), ["x", "y", "day"], "PM10"
    train, test = rows[~rows.test], rows[rows.test]
    reference = "kriging day by day", _day_by_day(_split(train, test, inputs, target))
    return _split(train, test, inputs, target, settings={"kernel": "matern"}, reference=reference)
