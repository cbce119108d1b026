"""Calibrated intervals, and likelihoods other than the Gaussian."""

from collections.abc import Iterator

import numpy as np
from scipy import stats
from scipy.spatial import KDTree
from sklearn.metrics import log_loss

from benchmarks import data
from benchmarks.measure import Effort, Row, with_speed


def _fifths(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    roughness = y[KDTree(X).query(X_test, 20, workers=-1)[1]].std(1)
    return 5 * roughness.argsort(kind="stable").argsort() // len(roughness)


def _local(effort: Effort, name: str) -> list[Row]:
    from scalegp import GPRegressor

    X, y, X_test, y_test, unit = data.load(name, None, effort.quick)
    GPRegressor(backend="vecchia").fit(X[:600], y[:600]).predict(X[:9], True)
    fifths, rows = _fifths(X, y, X_test), []
    for error_bars in ("uniform", "auto"):
        gp = GPRegressor(error_bars=error_bars)
        timing = effort.timed(lambda gp=gp: gp.fit(X, y).predict(X_test, True))[1]
        report = gp.evaluate(X_test, y_test, groups=fifths)
        rows.append(
            {"data": name, "model": error_bars}
            | {"seconds": timing["seconds"], "runs": timing["runs"]}
            | {"crps": unit * report.crps, "coverage": report.coverage}
            | {"fifths": " ".join(f"{group.coverage:.3f}" for group in report.groups)}
        )
    return [row | {"ratio": row["crps"] / rows[0]["crps"]} for row in rows]


def local(effort: Effort) -> Iterator[Row]:
    for name in effort.size(("etopo", "flights", "pol", "heaton"), ["etopo"]):
        yield from effort.isolated(_local, effort, name)


def _calibrated(effort: Effort, name: str) -> list[Row]:
    from scalegp import GPRegressor

    X, y, X_test, y_test, _ = data.load(name, None, effort.quick)
    GPRegressor(backend="vecchia").fit(X[:600], y[:600]).calibrate().predict_interval(X[:9])
    fifths = _fifths(X, y, X_test)
    gp, rows = GPRegressor(error_bars="uniform"), []
    for label, work in (("fit", lambda: gp.fit(X, y)), ("calibrate()", gp.calibrate)):
        timing, report = effort.timed(work)[1], gp.evaluate(X_test, y_test, groups=fifths)
        rows.append(
            {"data": name, "model": label, "seconds": timing["seconds"], "runs": timing["runs"]}
            | {"coverage": report.coverage, "interval_score": report.interval_score}
            | {"fifths": " ".join(f"{group.coverage:.3f}" for group in report.groups)}
        )
    return [row | {"ratio": row["interval_score"] / rows[0]["interval_score"]} for row in rows]


def calibration(effort: Effort) -> Iterator[Row]:
    for name in effort.size(("etopo", "flights"), ["etopo"]):
        yield from effort.isolated(_calibrated, effort, name)


def _classify(effort: Effort, library: str) -> Row:
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels

    from scalegp import GPClassifier

    X, y, X_test, y_test, _ = data.load("banana", None, effort.quick)
    model = (
        GPClassifier() if library == "scalegp" else GaussianProcessClassifier(1.0 * kernels.RBF())
    )
    model.fit(X[:50], y[:50] > 0)
    chances, row = effort.timed(lambda: model.fit(X, y > 0).predict_proba(X_test)[:, 1])
    scores = {
        "accuracy": np.mean((chances > 0.5) == (y_test > 0)),
        "nll": log_loss(y_test > 0, chances),
    }
    return {
        "data": "banana",
        "model": library,
        "seconds": row["seconds"],
        "runs": row["runs"],
    } | scores


def _heavy_tails(effort: Effort) -> list[Row]:
    from scalegp import GPRegressor

    X, y, X_test, y_test, _ = data.load("flights", None, effort.quick)
    report, row = effort.timed(
        lambda: GPRegressor(likelihood="student_t").fit(X, y).evaluate(X_test, y_test)
    )
    blind = -stats.t.logpdf(y_test, *stats.t.fit(y[: 10**5], fdf=2)).mean()
    ours = {
        "seconds": row["seconds"],
        "runs": row["runs"],
        "nll": report.nll,
        "coverage": report.coverage,
    }
    return [
        {"data": "flights", "model": "t with 2 degrees, ignoring the inputs", "nll": blind},
        {"data": "flights", "model": "scalegp, Student-t"} | ours,
    ]


def likelihoods(effort: Effort) -> Iterator[Row]:
    peer, ours = (
        effort.isolated(_classify, effort, library) for library in ("scikit-learn", "scalegp")
    )
    yield from with_speed([peer], [ours])
    yield from effort.isolated(_heavy_tails, effort)
