"""Bayesian optimisation: how good the answers are, and how long they take."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.stats import sem

from benchmarks.measure import Effort, Row, with_speed
from benchmarks.optimisers import (
    LOOPS,
    TASKS,
    botorch_proposals,
    fitted_botorch,
    hartmann,
    log_regret,
)


def over_seeds(effort: Effort, run: Callable[[int], Any], n_seeds: int = 15) -> list[Any]:
    """Each seed runs on one thread, beside others."""
    if effort.quick:
        return [effort.isolated(run, 0)] * 2
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ProcessPoolExecutor(None, spawn) as pool:
        return list(pool.map(run, range(n_seeds)))


def with_error(values: Any, digits: int = 2) -> str:
    return f"{np.mean(values):.{digits}f} ± {sem(values):.{digits}f}"


def _seeded(run: Callable[..., float], loop: str, seed: int) -> float:
    return run(loop, seed=seed)


def regret(effort: Effort) -> Iterator[Row]:
    for task in effort.size(TASKS, ["Branin"]):
        run = partial(log_regret, name=task, evaluations=effort.size(None, 8))
        cells = {
            loop: with_error(over_seeds(effort, partial(_seeded, run, loop))) for loop in LOOPS
        }
        yield {"data": f"{task}, {TASKS[task].evaluations} evaluations"} | cells


def _history(count: int, seed: int, noise_std: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(count, 6))
    return X, hartmann(X) + noise_std * rng.standard_normal(count)


def _refits(effort: Effort, who: str, count: int) -> Row:
    """Each of ten histories gains its last row. The RMSE is on other points."""
    import torch

    from scalegp import GPRegressor

    once, (points, truth), runs, errors = Effort(repeats=1), _history(500, 99), [], []
    for seed in range(effort.size(10, 1)):
        X, y = _history(count, seed)
        fit = fitted_botorch if who == "BoTorch" else GPRegressor(warm_start="warm" in who).fit
        fit(X[:-1], y[:-1])
        model, row = once.timed(partial(fit, X, y))
        mean = (
            model.posterior(torch.tensor(points)).mean.detach().numpy()[:, 0]
            if who == "BoTorch"
            else model.predict(points)
        )
        runs, errors = runs + row["runs"], [*errors, np.sqrt(np.mean((mean - truth) ** 2))]
    return {
        "data": f"refit, {count} rows",
        "model": who,
        "seconds": np.median(runs),
        "runs": runs,
        "rmse": np.mean(errors),
    }


def _whole_run(effort: Effort, loop: str) -> Row:
    log_regret(loop, "Hartmann-6", 0, 15)
    seeds = iter(range(effort.repeats))
    row = effort.timed(lambda: log_regret(loop, "Hartmann-6", next(seeds), effort.size(60, 15)))[1]
    return {
        "data": "a run of 60 evaluations",
        "model": loop,
        "seconds": row["seconds"],
        "runs": row["runs"],
    }


def _long_history(effort: Effort, who: str, seed: int) -> tuple[float, float]:
    """The seconds, and the mean true value at ten proposals."""
    import torch

    from scalegp.bo import Optimizer

    torch.manual_seed(seed)
    (X, y), once, count = (
        _history(effort.size(10**5, 30), seed, 0.1),
        Effort(repeats=1),
        effort.size(10, 2),
    )
    if who == "BoTorch":
        fitted_botorch(X[:20], y[:20])
        model, row = once.timed(lambda: fitted_botorch(X[:2000], -y[:2000]))
        points = botorch_proposals(model, -y[:2000].min(), 6, count)
    else:
        Optimizer([(0, 1)] * 6).tell(X[:20], y[:20]).ask(2)
        points, row = once.timed(
            lambda: Optimizer([(0, 1)] * 6, random_state=seed).tell(X, y).ask(count)
        )
    return row["seconds"], hartmann(points).mean()


def _long_histories(effort: Effort, who: str) -> Row:
    runs, values = zip(
        *(_long_history(effort, who, seed) for seed in range(effort.size(10, 2))), strict=True
    )
    model = (
        "BoTorch: only the fit, to 2,000 rows" if who == "BoTorch" else "scalegp: fit and ask(10)"
    )
    return {
        "data": "100,000 noisy rows",
        "model": model,
        "seconds": np.median(runs),
        "runs": runs,
        "value": with_error(values),
    }


def surrogate(effort: Effort) -> Iterator[Row]:
    for count in effort.size((20, 50, 100, 200), [20]):
        rows = [
            effort.isolated(_refits, effort, who, count)
            for who in ("BoTorch", "scalegp, warm", "scalegp, cold")
        ]
        yield from with_speed(rows[:1], rows[1:])
    for measure in (_whole_run, _long_histories):
        peer, ours = (effort.isolated(measure, effort, who) for who in ("BoTorch", "scalegp"))
        yield from with_speed([peer], [ours])
