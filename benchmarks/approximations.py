"""Feature maps beside scikit-learn's."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import pdist
from sklearn import kernel_approximation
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
