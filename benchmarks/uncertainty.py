"""Local error bars beside the textbook GP's."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from benchmarks import data
from benchmarks.measure import Effort, Row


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
    for name in effort.size(("etopo", "heaton"), ["etopo"]):
        yield from effort.isolated(_local, effort, name)
