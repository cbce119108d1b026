"""The inner loops against what this machine can do."""

import timeit
from collections.abc import Callable, Iterator

import torch

from benchmarks import data
from benchmarks.measure import Effort, Row


def _rate(work: Callable[[], object], amount: float) -> float:
    return amount / min(timeit.repeat(work, number=1, repeat=20))


def _measure(effort: Effort) -> list[Row]:
    from scalegp import GPRegressor, backends, kernels
    from scalegp._model.preparation import pose_problem
    from scalegp._runtime.progress import Checkpoint
    from scalegp.backends._exact import ExactEvidence

    flops, exps = {}, {}
    for dtype in (torch.float32, torch.float64):
        side = effort.size(1536, 64)
        square, values = torch.rand(side, side, dtype=dtype), torch.rand(2**17, dtype=dtype)
        flops[dtype] = _rate(lambda a=square: a @ a, 2 * side**3)
        exps[dtype] = _rate(values.exp2, len(values))

    def row(label: str, work: Callable, dtype: torch.dtype, n_flops: float, n_values: float) -> Row:
        work()
        timing = effort.timed_pass(work) if "pass" in label else effort.timed(work)[1]
        limit = n_flops / flops[dtype] + n_values / exps[dtype]
        rates = f"{flops[dtype] / 1e9:.0f} Gflop/s, {exps[dtype] / 1e9:.1f} G exp/s"
        times = {key: timing[key] for key in ("seconds", "runs")}
        return {
            "work": label,
            **times,
            "limit": limit,
            "share": limit / timing["seconds"],
            "rates": rates,
        }

    def held(backend: object, split: data.Split, lengthscale: float) -> GPRegressor:
        kernel = kernels.Matern(1.5, [lengthscale] * split.X.shape[1], 1.0)
        return GPRegressor(kernel, backend=backend, noise=0.8, optimize=False).fit(split.X, split.y)

    flights, arm, relief = (
        data.load(*args, effort.quick)
        for args in (("flights", None), ("kin40k", 2000), ("etopo", None))
    )
    n, sparse = len(flights.y), backends.SVGP(inducing=flights.X[:512])
    rows = [
        row(
            "flights: the closed-form pass, 2 n M^2 flops",
            lambda: held(sparse, flights, 2.0),
            torch.float32,
            2 * n * 512**2,
            n * 512,
        )
    ]

    gp, n = GPRegressor(), len(arm.y)
    settings, schema, raw = gp._read(gp._settings(None), arm.X, arm.y, {})
    problem = pose_problem(schema, raw, settings, Checkpoint())
    prior = problem.bind(kernels.Matern())

    def gradient() -> object:
        return ExactEvidence(prior, problem.data).with_gradient(prior.vector(n))

    rows.append(
        row("kin40k: one exact gradient, n^3 flops", gradient, torch.float64, n**3, n**2 / 2)
    )

    for k, count in ((30, 200_000), (240, 10_000)):
        gp, points = (
            held(backends.Vecchia(n_predict_neighbors=k), relief, 1.0),
            relief.X_test[:count],
        )
        label, size = (
            f"etopo: {len(points):,} predictions from {k} neighbours, k^3/3 flops each",
            len(points),
        )
        rows.append(
            row(
                label,
                lambda g=gp, p=points: g.predict(p, True),
                torch.float64,
                size * k**3 / 3,
                size * k**2 / 2,
            )
        )
    return rows


def limits(effort: Effort) -> Iterator[Row]:
    yield from effort.isolated(_measure, effort)
