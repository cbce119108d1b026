"""Fitting and predicting with a std, beside other libraries."""

import timeit
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from scipy.stats import norm

from benchmarks import data
from benchmarks.contenders import CONTENDERS, gpytorch_svgp, load_compiled_pass
from benchmarks.measure import Effort, Row, with_speed

_GPYTORCH = ["GPyTorch SVGP"]
_TREES = "Gradient boosting"


def _scores(y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Row:
    z, reach = np.abs(y - mean) / std, norm.ppf(0.975)
    scores = {
        "nll": -norm.logpdf(y, mean, std),
        "coverage": z <= reach,
    }
    means = {key: values.mean() for key, values in scores.items() if np.isfinite(std).all()}
    return {"rmse": np.sqrt(np.mean((y - mean) ** 2)), **means}


def _measure(effort: Effort, contender: str, name: str, rows: int | None, in_units: bool) -> Row:
    split, run = data.load(name, rows, effort.quick), CONTENDERS[contender]
    if not effort.quick:
        # "auto" loads Vecchia's compiled code only on many rows; this loads it on few.
        for each in {run, CONTENDERS["scalegp vecchia"]} if "auto" in contender else {run}:
            each(split.X[:600], split.y[:600], split.X_test[:10])
        if "scalegp" in contender and len(split.y) >= 10**6:
            load_compiled_pass()
    prediction, row = effort.timed(lambda: run(split.X, split.y, split.X_test))
    del row["added"]
    unit = split.y_scale if in_units else 1.0
    scores = _scores(*(unit * np.asarray(a, float) for a in (split.y_test, *prediction)))
    return {"data": f"{name}, {rows:,} rows" if rows else name, "model": contender} | row | scores


def _compare(
    effort: Effort,
    name: str,
    peers: Sequence[str],
    backends: Sequence[str],
    others: Sequence[str] = (),
    rows: int | None = None,
    in_units: bool = False,
) -> list[Row]:
    def measure(contenders: Sequence[str]) -> list[Row]:
        return [effort.isolated(_measure, effort, c, name, rows, in_units) for c in contenders]

    return with_speed(measure(peers), measure([*(f"scalegp {b}" for b in backends), *others]))


def exact(effort: Effort) -> Iterator[Row]:
    yield from _compare(effort, "kin40k", ("scikit-learn", "BoTorch"), ["exact"], rows=2000)


def flights(effort: Effort) -> Iterator[Row]:
    low_rank = ["svgp", "fitc", "rff"]
    yield from _compare(effort, "flights", _GPYTORCH, ["auto", *low_rank], [_TREES])


def maps(effort: Effort) -> Iterator[Row]:
    yield from _compare(effort, "heaton", ["GPBoost"], ["auto"], ["GPBoost, quick"], in_units=True)
    yield from _compare(effort, "etopo", _GPYTORCH, ["auto"], in_units=True)


def tables(effort: Effort) -> Iterator[Row]:
    for name in effort.size(("kin40k", "protein", "pol", "elevators"), ["pol"]):
        yield from _compare(effort, name, [_TREES], ["auto"])


def _one_prediction(effort: Effort, library: str, backend: str, size: int) -> Row:
    split = data.load("kin40k", size if backend == "exact" else 1024, effort.quick)
    X, y, point = split.X, split.y, split.X_test[:1]
    if library == "scalegp":
        from scalegp import GPRegressor, kernels

        kernel = kernels.Matern(2.5, np.ones(X.shape[1]))
        gp = GPRegressor(kernel, backend=backend, noise=0.1, optimize=False).fit(X, y)
        predict = partial(gp.predict, point, return_std=True)
    elif library == "scikit-learn":
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        kernel = 1.0 * kernels.Matern(np.ones(X.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1)
        gp = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
        predict = partial(gp.predict, point, return_std=True)
    else:
        predict = partial(
            gpytorch_svgp(X, y) if backend == "svgp" else _gpytorch_exact(X, y), point
        )
    predict()
    calls = effort.size(200, 1)
    runs = [seconds / calls for seconds in timeit.repeat(predict, number=calls, repeat=5)]
    label = f"exact, {size:,} rows" if backend == "exact" else f"SVGP, {size} points"
    return {"data": label, "model": library, "seconds": np.median(runs), "runs": runs}


def _gpytorch_exact(X: np.ndarray, y: np.ndarray):
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model(torch.tensor(X), torch.tensor(y), gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.MaternKernel(ard_num_dims=X.shape[1])
    )
    model.double().eval()

    def predict(point: np.ndarray) -> tuple:
        with torch.no_grad(), gpytorch.settings.fast_pred_var():
            found = model.likelihood(model(torch.tensor(point)))
            return found.mean, found.stddev

    return predict


def latency(effort: Effort) -> Iterator[Row]:
    for backend, size in (("exact", 100), ("exact", 2000), ("svgp", 512)):
        peers = ["GPyTorch", "scikit-learn"][: 2 if backend == "exact" else 1]
        rows = [
            effort.isolated(_one_prediction, effort, who, backend, size)
            for who in [*peers, "scalegp"]
        ]
        yield from with_speed(rows[:-1], rows[-1:])
