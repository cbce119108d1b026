"""The defaults on ever more rows, and on networks of stations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks import surveys
from benchmarks.measure import Effort, Row
from benchmarks.surveys import Survey


def _warm_up() -> None:
    from scalegp import GPRegressor

    survey = surveys.noisy_field(np.random.default_rng(0), 600)
    GPRegressor(backend="vecchia").fit(survey.X, survey.y).predict(survey.X_test)


def _fit(effort: Effort, survey: Survey) -> Row:
    from scalegp import GPRegressor

    def work() -> tuple:
        gp = GPRegressor(**survey.settings).fit(survey.X, survey.y)
        return gp, *gp.predict(survey.X_test, return_std=True, latent=not survey.observed)

    (gp, mean, std), timing = effort.timed(work)
    is_covered = np.abs(mean - survey.y_test) <= norm.ppf(0.975) * std
    found = {"rmse": survey.rmse(mean), "coverage": is_covered.mean(), "gp": gp}
    return found | {key: timing[key] for key in ("seconds", "runs")}


def _with_a_category(rng: np.random.Generator, n_rows: int) -> Survey:
    """Each of 500 levels has an effect of its own, a column has gaps, and the noise is 0.3."""
    count = n_rows + 2000
    levels, (a, b) = rng.integers(500, size=count), rng.uniform(size=(2, count))
    y = rng.normal(size=500)[levels] + np.sin(6 * a) * b + 0.3 * rng.normal(size=count)
    X = pd.DataFrame({"a": a, "b": np.where(rng.random(count) < 0.05, np.nan, b)})
    X["level"] = "level " + pd.Series(levels).astype(str)
    return Survey(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], observed=True)


def _at_size(effort: Effort, make: Callable[..., Survey], n_rows: int) -> Row:
    _warm_up()
    found = _fit(effort, make(np.random.default_rng(0), n_rows))
    return {"model": found.pop("gp").backend_.name} | found


def more_rows(effort: Effort) -> Iterator[Row]:
    cases = [
        ("Friedman's function", surveys.friedman, (3000, 5000, 10_000, 30_000)),
        ("A large category", _with_a_category, (50_000, 500_000)),
        ("A noisy field", surveys.noisy_field, (10**5, 10**6, 10**7)),
    ]
    for name, make, sizes in cases:
        for n_rows in effort.size(sizes, [60]):
            found = effort.isolated(_at_size, effort, make, n_rows)
            yield {"data": f"{name}, {n_rows:,} rows"} | found


def _real(effort: Effort, label: str, load: Callable[[], Survey]) -> list[Row]:
    _warm_up()
    survey = load()
    found = _fit(effort, replace(survey, settings={}))
    del found["gp"]
    rows = [{"data": label, "model": "scalegp"} | found]
    if survey.reference is not None:
        rival, mean = survey.reference
        rows.append({"data": label, "model": rival, "rmse": survey.rmse(mean)})
    return rows


def networks(effort: Effort) -> Iterator[Row]:
    cases = {
        "noaa, a forecast": surveys.noaa_forecast,
        "noaa, new stations": partial(surveys.unseen_stations, "noaa"),
        "pm10, new stations": partial(surveys.unseen_stations, "pm10"),
    }
    made_up = {"made up": partial(surveys.stations, np.random.default_rng(0), 6, 5)}
    for label, load in effort.size(cases, made_up).items():
        yield from effort.isolated(_real, effort, label, load)
