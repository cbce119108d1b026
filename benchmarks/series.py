"""Series: forecasts beside ETS, the filter beside celerite2, and cycles that are not there."""

import time
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks import surveys
from benchmarks.measure import Effort, Row

_ORIGINS = 4
# In horizons.
_BETWEEN_ORIGINS = 0.6
# Beyond this season, ETS is fitted to what a decomposition leaves.
_LONGEST_ETS_SEASON = 24


def _made_up(n_rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A cycle of 3.7 days whose amplitude and level drift, at a hundred uneven times a day."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, n_rows / 100, n_rows))
    days = np.arange(n_rows // 100 + 2.0)
    slow = lfilter([0.02], [1, -1.9, 0.9025], rng.normal(size=(3, len(days) + 200)))[:, 200:]
    level, cosine, sine = (np.interp(times, days, values) for values in slow)
    angles = 2 * np.pi * times / 3.7
    return times, level + cosine * np.cos(angles) + sine * np.sin(angles) + rng.normal(
        0, 0.3, n_rows
    )


def _real_series(effort: Effort) -> Iterator[tuple[str, pd.DataFrame, int]]:
    if effort.quick:
        months = np.arange(60.0)
        y = months / 10 + np.sin(months * np.pi / 6) + np.random.default_rng(0).normal(0, 0.1, 60)
        yield "made up", pd.DataFrame({"t": months, "target": y, "test": months >= 54}), 12
        return
    for row in surveys.table("suite/index.csv").query("kind == 'series'").itertuples():
        season = 1 if np.isnan(row.season) else int(row.season)
        yield row.name, surveys.table(f"suite/{row.name}.parquet"), season


def _of_peers(y: np.ndarray, ahead: np.ndarray, season: int) -> tuple[float, float]:
    """The least RMSE of ETS, Theta and the last season again; and ETS's seconds."""
    from statsforecast.models import MSTL, AutoETS, AutoTheta, SeasonalNaive

    ets = MSTL(season) if season > _LONGEST_ETS_SEASON else AutoETS(season)
    errors, seconds = [], []
    for model in (ets, AutoTheta(season), SeasonalNaive(season)):
        start = time.perf_counter()
        mean = model.forecast(y, len(ahead))["mean"]
        seconds.append(time.perf_counter() - start)
        errors.append(float(np.sqrt(np.mean((mean - ahead) ** 2))))
    return min(errors), seconds[0]


def forecasts(effort: Effort) -> Iterator[Row]:
    from scalegp import GPRegressor

    has_peers = find_spec("statsforecast") is not None and not effort.quick
    GPRegressor().fit(np.arange(40.0)[:, None], np.sin(np.arange(40)))  # loads the compiled code
    for name, rows, season in _real_series(effort):
        horizon, X, y = int(rows.test.sum()), rows[["t"]], rows.target.to_numpy(float)
        reports, seconds = [], []
        for number in range(effort.size(_ORIGINS, 1)):
            end = len(y) - horizon - int(number * _BETWEEN_ORIGINS * horizon)
            start, ahead = time.perf_counter(), slice(end, end + horizon)
            reports.append(GPRegressor().fit(X[:end], y[:end]).evaluate(X[ahead], y[ahead]))
            seconds.append(time.perf_counter() - start)
        row = {"data": name, "seconds": seconds[0], "rmse": reports[0].rmse}
        row["coverage"] = np.mean([report.coverage for report in reports])
        if has_peers:
            error, of_ets = _of_peers(y[:-horizon], y[-horizon:], season)
            row |= {"ratio": row["rmse"] / error, "Time of ETS (s)": f"{of_ets:.2g}"}
        yield row


def _evidence(effort: Effort, model: str, n_rows: int) -> Row:
    times, y = _made_up(n_rows)
    if model == "celerite2":
        from celerite2 import GaussianProcess, terms

        def work() -> float:
            gp = GaussianProcess(terms.Matern32Term(sigma=1.0, rho=2.0, eps=1e-4))
            gp.compute(times, diag=0.1)
            return gp.log_likelihood(y)
    else:
        from scalegp import GPRegressor, kernels

        kernel = kernels.Matern(1.5, 2.0, 1.0)
        fitted = GPRegressor(kernel, noise=0.1, mean="zero", optimize=False).fit(times[:, None], y)

        def work() -> float:
            return fitted.log_evidence(kernel)

    work()
    value, timing = Effort(effort.size(15, 1)).timed(work)
    return {"seconds": timing["seconds"], "Result": f"{value:.2f} nats"}


def _default_fit(effort: Effort, n_rows: int) -> Row:
    from scalegp import GPRegressor, series

    GPRegressor().fit(np.arange(40.0)[:, None], np.sin(np.arange(40)))
    times, y = _made_up(n_rows + 200)
    gp = GPRegressor()

    def work() -> None:
        series.forecast(gp.fit(times[:n_rows, None], y[:n_rows]), 2.0)

    timing = Effort(1).timed(work)[1]
    report = gp.evaluate(times[n_rows:, None], y[n_rows:])
    later = iter(range(n_rows, len(y)))

    def add_row() -> None:
        row = next(later)
        gp.partial_fit([[times[row]]], [y[row]])

    added = Effort(effort.size(30, 1)).timed(add_row)[1]["seconds"]
    result = f"RMSE {report.rmse:.2f}; one more row takes {1000 * added:.0f} ms"
    return {"seconds": timing["seconds"], "peak": timing["peak"], "Result": result}


def long_series(effort: Effort) -> Iterator[Row]:
    n_rows = effort.size(10**6, 300)
    has_peer = find_spec("celerite2") is not None
    for model in ["celerite2"] * has_peer + ["scalegp"]:
        work = f"One Matérn-3/2 evidence, {n_rows:,} rows"
        yield {"work": work, "model": model} | effort.isolated(_evidence, effort, model, n_rows)
    for n_rows in effort.size((10**4, 10**5, 10**6), (300,)):
        work = f"A default fit and forecast, {n_rows:,} rows"
        yield {"work": work, "model": "scalegp"} | effort.isolated(_default_fit, effort, n_rows)


def false_cycles(effort: Effort) -> Iterator[Row]:
    """Of 24 to 200 rows, as numbers, months and days in turn."""
    from scalegp import GPRegressor

    def smooth(noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        lags = np.subtract.outer(*[np.arange(len(noise))] * 2) * rng.uniform(4, 20) / len(noise)
        return np.linalg.cholesky(np.exp(-(lags**2) / 2) + 0.01 * np.eye(len(noise))) @ noise

    kinds = {
        "white noise": lambda noise, _: noise,
        "weather": lambda noise, _: lfilter([1], [1, -0.7], noise),
        "a random walk": lambda noise, _: noise.cumsum(),
        "a smooth curve": smooth,
    }
    n_draws = effort.size(100, 1)
    for number, (name, draw) in enumerate(kinds.items()):
        n_cycles = 0
        for seed in range(n_draws):
            rng = np.random.default_rng([number, seed])
            n_rows = int(rng.choice([24, 40, 60, 100, 200]))
            dates = (pd.date_range("2000", periods=n_rows, freq=step) for step in ("MS", "D"))
            X = [np.arange(float(n_rows))[:, None], *dates][seed % 3]
            gp = GPRegressor().fit(X, draw(rng.normal(size=n_rows), rng))
            n_cycles += any("Oscillator" in name for name in gp.term_names_)
        yield {"data": name, "Given a cycle": f"{n_cycles} of {n_draws}"}
