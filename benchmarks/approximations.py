"""Feature maps, and the methods on them, beside scikit-learn's."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import pdist
from sklearn import cluster, datasets, decomposition, kernel_approximation
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks import data
from benchmarks.measure import Effort, Row, with_speed

_SIZE, _SEEDS = 512, 5


def _map(effort: Effort, name: str, kind: str) -> Row:
    from scalegp import features, kernels

    X, _, X_test, _, _ = data.load(name, None, effort.quick)
    scale, errors = float(np.median(pdist(X[:1000]))), []
    exact = rbf_kernel(X_test[:2000], gamma=0.5 / scale**2)
    for seed in range(effort.size(_SEEDS, 1)):
        if hasattr(features, kind):
            model = getattr(features, kind)(kernels.RBF(scale), _SIZE, random_state=seed)
        else:
            settings = {"gamma": 0.5 / scale**2, "n_components": _SIZE, "random_state": seed}
            model = getattr(kernel_approximation, kind)(**settings)
        values = model.fit(X).transform(X_test[:2000])
        errors.append(np.linalg.norm(values @ values.T - exact) / np.linalg.norm(exact))
    row, library = effort.timed(lambda: model.transform(X))[1], type(model).__module__.split(".")[0]
    times = {"seconds": row["seconds"], "runs": row["runs"]}
    return {"data": name, "model": f"{library} {kind}", **times, "kernel_error": np.mean(errors)}


def features(effort: Effort) -> Iterator[Row]:
    for name in ("kin40k", "protein"):
        for kinds in (("RBFSampler", "RandomFourier"), ("Nystroem", "Nystrom")):
            peer, ours = (effort.isolated(_map, effort, name, kind) for kind in kinds)
            yield from with_speed([peer], [ours])


def _spectral(effort: Effort, kind: str) -> Row:
    from scalegp import features, kernels

    X, rings = datasets.make_circles(
        effort.size(10**6, 600), noise=0.05, factor=0.4, random_state=0
    )
    few = X[:3000] * [1, 0.8]
    if kind == "KernelPCA":
        model = features.KernelPCA(kernels.RBF(0.5), 3)
        theirs = decomposition.KernelPCA(3, kernel="rbf", gamma=2).fit_transform(few)
        gap = np.abs(np.abs(model.fit_transform(few)) - np.abs(theirs)).max()
        row, agreement = effort.timed(lambda: model.fit_transform(X))[1], f"scores within {gap:.0e}"
    else:
        model = features.SpectralClustering(kernels.RBF(0.1), 2)
        theirs = cluster.SpectralClustering(2, gamma=50, random_state=0).fit_predict(few)
        index = adjusted_rand_score(model.fit_predict(few), theirs)
        labels, row = effort.timed(lambda: model.fit_predict(X))
        truth = adjusted_rand_score(labels, rings)
        agreement = f"Rand index {index:.3f}; {truth:.3f} against the truth on all rows"
    return {"data": f"two rings, {len(X):,} rows", "model": kind, "agreement": agreement} | row


def spectral(effort: Effort) -> Iterator[Row]:
    for kind in ("KernelPCA", "SpectralClustering"):
        yield effort.isolated(_spectral, effort, kind)


def _ridge(effort: Effort, name: str, settings: dict) -> Row:
    from scalegp import features, kernels

    X, y, X_test, y_test, _ = data.load("kin40k", 12_000, effort.quick)
    settings = dict(settings)
    if "landmarks" in settings:
        settings["features"] = features.Nystrom(n_features=settings.pop("landmarks"))
    model = features.KernelRidge(kernels.Matern(2.5, 3.0), alpha=1e-3, **settings)
    mean, row = effort.timed(lambda: model.fit(X, y).predict(X_test))
    rmse = np.sqrt(np.mean((mean - y_test) ** 2))
    return {"model": name, "seconds": row["seconds"], "rmse": rmse, "added": row["added"]}


def ridge(effort: Effort) -> Iterator[Row]:
    solvers = {
        "Direct, exact": {"features": "exact"},
        "Falkon, 4,096 landmarks": {"solver": "falkon", "landmarks": 4096, "tol": 1e-3},
        "EigenPro, 10 passes": {"solver": "eigenpro", "max_iter": 10},
        "Doubly stochastic, 200 steps": {"solver": "doubly_stochastic"},
    }
    for name, settings in solvers.items():
        yield effort.isolated(_ridge, effort, name, settings)
