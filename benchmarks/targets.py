"""Classes, counts and amounts on maps, beside GPBoost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.metrics import log_loss

from benchmarks import surveys
from benchmarks.measure import Effort, Row, with_speed

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


@dataclass(frozen=True)
class _Case:
    """GPBoost always has a linear trend in the `covariates`, and scalegp only if `has_trend`."""

    load: Callable[[], pd.DataFrame]
    place: list[str]
    target: str
    likelihood: str
    covariates: list[str] = field(default_factory=list)
    has_trend: bool = False
    exposure: str | None = None

    def split(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        rows = self.load()
        return rows[~rows.test], rows[rows.test]


def _with_log_depth(name: str) -> pd.DataFrame:
    rows = surveys.table(name)
    log_depth = stats.zscore(np.log(rows.depth))
    return rows.assign(log_depth=log_depth, squared=log_depth**2)


def _made_up() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=(2, 100))
    return pd.DataFrame({"x": x, "y": y, "n": rng.poisson(np.exp(3 * x)), "test": y > 0.8})


_DEPTH = ["log_depth", "squared"]
_CLIMATE = ["MIN", "MAX", "SUP", "WIP", "AET", "DEF"]
CASES = {
    "hemlock": _Case(
        lambda: surveys.table("hemlock.csv.gz"), ["x", "y"], "TSCA", "classes", _CLIMATE
    ),
    "bei": _Case(
        lambda: surveys.table("bei.csv.gz"), ["x", "y"], "trees", "poisson", ["elev", "grad"]
    ),
    "yelloweye": _Case(
        lambda: _with_log_depth("yelloweye.csv"),
        ["X", "Y"],
        "catch_count",
        "negative_binomial",
        _DEPTH,
        has_trend=True,
        exposure="hook_count",
    ),
    "pcod": _Case(
        lambda: _with_log_depth("pcod.csv"),
        ["X", "Y"],
        "density",
        "tweedie",
        _DEPTH,
        has_trend=True,
    ),
    "made up": _Case(_made_up, ["x", "y"], "n", "poisson"),
}


def _warm_up() -> None:
    from scalegp import GPClassifier

    X = np.random.default_rng(0).uniform(size=(100, 2))
    GPClassifier(backend="vecchia").fit(X, X[:, 0] > 0.5).predict_proba(X)


def _ours(case: _Case, train: pd.DataFrame, test: pd.DataFrame) -> float:
    from scalegp import GPClassifier, GPRegressor

    trend = case.covariates if case.has_trend else []
    X, X_test = train[case.place + trend], test[case.place + trend]
    y, y_test = train[case.target], test[case.target]
    if case.likelihood == "classes":
        return log_loss(y_test, GPClassifier(mean=trend).fit(X, y).predict_proba(X_test))
    gp = GPRegressor(likelihood=case.likelihood, mean=trend)
    gp.fit(X, y, exposure=train.get(case.exposure))
    return -gp.predict_distribution(X_test, exposure=test.get(case.exposure)).logpdf(y_test).mean()


def _log_density(likelihood: str, y: np.ndarray, f: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    if likelihood == "classes":
        return special.log_ndtr((2 * y - 1) * f)
    if likelihood == "poisson":
        return stats.poisson.logpmf(y, np.exp(f))
    if likelihood == "negative_binomial":
        return stats.nbinom.logpmf(y, numbers[0], 1 / (1 + np.exp(f) / numbers[0]))
    from scalegp.likelihoods import Tweedie

    dispersion, power = numbers
    return Tweedie(power, dispersion)._log_density(y, f, np.ones(1))


def _gpboost(case: _Case, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Its quick settings, which score as its defaults do in a tenth of the time."""
    import gpboost

    def design(rows: pd.DataFrame) -> np.ndarray:
        covariates = train[case.covariates]
        standardised = (rows[case.covariates] - covariates.mean()) / covariates.std()
        return np.c_[np.ones(len(rows)), standardised]

    def offset(rows: pd.DataFrame) -> np.ndarray:
        return np.log(rows[case.exposure].to_numpy()) if case.exposure else np.zeros(len(rows))

    model = gpboost.GPModel(
        gp_coords=train[case.place].to_numpy(),
        cov_function="exponential",
        likelihood="bernoulli_probit" if case.likelihood == "classes" else case.likelihood,
        gp_approx="vecchia",
        num_neighbors=10,
    )
    settings: dict[str, Any] = {"num_rand_vec_trace": 10, "delta_rel_conv": 1e-5}
    model.fit(
        train[case.target].to_numpy(float), design(train), params=settings, offset=offset(train)
    )
    model.set_prediction_data(nsim_var_pred=100)
    found = model.predict(
        gp_coords_pred=test[case.place].to_numpy(),
        X_pred=design(test),
        offset_pred=offset(test),
        predict_var=True,
        predict_response=False,
    )
    f = found["mu"][:, None] + np.sqrt(found["var"])[:, None] * _NODES
    numbers = np.ravel(model.get_aux_pars(format_pandas=False))
    logs = _log_density(case.likelihood, test[case.target].to_numpy(float)[:, None], f, numbers)
    return -special.logsumexp(logs, 1, _WEIGHTS / _WEIGHTS.sum()).mean()


def _measure(effort: Effort, name: str, model: str) -> Row:
    case, run = CASES[name], _ours if model == "scalegp" else _gpboost
    train, test = case.split()
    if run is _ours and not effort.quick:
        _warm_up()
    nll, timing = effort.timed(lambda: run(case, train, test))
    row = {"data": f"{name}, {case.likelihood}", "model": model, "nll": nll}
    return row | {key: timing[key] for key in ("seconds", "runs")}


def species(effort: Effort) -> Iterator[Row]:
    for name in effort.size(list(CASES)[:-1], ["made up"]):
        peer, ours = (
            effort.isolated(_measure, effort, name, who) for who in ("GPBoost", "scalegp")
        )
        yield from with_speed([peer], [ours])
