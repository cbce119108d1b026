"""The defaults on rows that are repeated, clustered or seasonal, beside what can be reached."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.stats import norm

from benchmarks import surveys
from benchmarks.measure import Effort, Row
from benchmarks.surveys import Survey

_N_SEEDS = 5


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


def _span(values: list[float], style: str = ".3g") -> str:
    low, high = format(min(values), style), format(max(values), style)
    return low if low == high else f"{low} to {high}"


def _over_seeds(effort: Effort, label: str, make: Callable[..., Survey], n_seeds: int) -> Row:
    _warm_up()
    fits, ratios, rival = [], [], None
    for seed in range(effort.size(n_seeds, 1)):
        survey = make(np.random.default_rng(seed))
        fits.append(_fit(replace(effort, repeats=1), survey))
        if survey.reference is not None:
            rival, mean = survey.reference
            ratios.append(fits[-1]["rmse"] / survey.rmse(mean))
    row = {
        "data": label,
        "model": ", ".join(sorted({fit["gp"].backend_.name for fit in fits})),
        "seconds": np.median([fit["seconds"] for fit in fits]),
        "Seeds": len(fits),
        "RMSE": _span([fit["rmse"] for fit in fits]),
        "Coverage": _span([fit["coverage"] for fit in fits], ".2f"),
    }
    if survey.settings.get("mean") == "linear":
        row["Beside"] = f"slope {_span([fit['gp'].trend_[-1] for fit in fits])}, for 5"
    return row | ({"Beside": f"{_span(ratios, '.2f')} times {rival}"} if ratios else {})


def _beside_a_subset(rng: np.random.Generator) -> Survey:
    from scalegp import GPRegressor

    survey = surveys.seasons(rng)
    some = rng.choice(len(survey.y), 1000, replace=False)
    exact = GPRegressor(survey.settings["kernel"]).fit(survey.X[some], survey.y[some])
    return replace(survey, reference=("exact on 1,000 rows", exact.predict(survey.X_test)))


def made_up(effort: Effort) -> Iterator[Row]:
    cases = {
        "Five plots of 200 m, far apart": surveys.distant_plots,
        "A lattice of 64 sites, 80 readings each": surveys.repeated_lattice,
        "1,500 sites, 200 readings each": surveys.repeated_sites,
        '35 stations, at new ones; kernel="auto"': surveys.stations,
        "A yearly cycle, read every fourth week": surveys.sparse_series,
        '15 clusters and 40 lone rows; kernel="auto"': surveys.clusters,
        "20 stations, a year ahead; a named sum": _beside_a_subset,
        "A flag in ten of 1,000,000 rows": surveys.rare_flag,
    }
    for label, make in list(cases.items())[: effort.size(None, 1)]:
        yield effort.isolated(_over_seeds, effort, label, make, _N_SEEDS)


def more_rows(effort: Effort) -> Iterator[Row]:
    cases = [
        ("Friedman's function", surveys.friedman, (3000, 3001), _N_SEEDS),
        ("Borehole", surveys.borehole, (1000, 5000), _N_SEEDS),
        ("A noisy field", surveys.noisy_field, (10**5, 10**6, 10**7), 1),
    ]
    for name, make, sizes, n_seeds in cases:
        for n_rows in effort.size(sizes, [60]):
            label, sized = f"{name}, {n_rows:,} rows", partial(make, n_rows=n_rows)
            yield effort.isolated(_over_seeds, effort, label, sized, n_seeds)


def _real(effort: Effort, label: str, load: Callable[[], Survey]) -> list[Row]:
    _warm_up()
    survey = load()
    models = {"scalegp": replace(survey, settings={})}
    if survey.settings:
        models['scalegp, kernel="matern"'] = survey
    rows = []
    for model, posed in models.items():
        found = _fit(effort, posed)
        del found["gp"]
        rows.append({"data": label, "model": model} | found)
    if survey.reference is not None:
        rival, mean = survey.reference
        rows.append({"data": label, "model": rival, "rmse": survey.rmse(mean)})
    return rows


def networks(effort: Effort) -> Iterator[Row]:
    cases = {
        "sic2004, joker": surveys.sic2004,
        "sic97": surveys.sic97,
        "noaa, a forecast": surveys.noaa_forecast,
        "noaa, new stations": partial(surveys.unseen_stations, "noaa"),
        "pm10, new stations": partial(surveys.unseen_stations, "pm10"),
    }
    made_up = {"made up": partial(surveys.stations, np.random.default_rng(0), 6, 5)}
    for label, load in effort.size(cases, made_up).items():
        yield from effort.isolated(_real, effort, label, load)


def _one_and_three(effort: Effort) -> list[Row]:
    from scalegp.backends import Vecchia
    from scalegp.kernels import RBF, Matern, Periodic

    _warm_up()
    survey = surveys.seasons(np.random.default_rng(0), n_stations=effort.size(92, 1))
    kernels = {
        "one Matérn": Matern(0.5),
        "a sum of three": Matern(0.5) + Periodic(365, columns=[2]) + RBF(columns=[0, 1]),
    }
    rows = []
    for model, kernel in kernels.items():
        found = _fit(effort, replace(survey, settings={"kernel": kernel, "backend": Vecchia()}))
        del found["gp"]
        rows.append({"data": f"{len(survey.y):,} rows at stations", "model": model} | found)
    return [row | {"ratio": row["seconds"] / rows[0]["seconds"]} for row in rows]


def sums(effort: Effort) -> Iterator[Row]:
    yield from effort.isolated(_one_and_three, effort)
