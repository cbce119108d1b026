"""Test functions on the unit cube, and loops that minimise them from the same starting points."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

Function = Callable[[np.ndarray], np.ndarray]

_HARTMANN_SCALES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(U: np.ndarray) -> np.ndarray:
    a, b = 15 * U[:, 0] - 5, 15 * U[:, 1]
    valley = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(U: np.ndarray) -> np.ndarray:
    decays = (_HARTMANN_SCALES * (U[:, None] - _HARTMANN_CENTRES) ** 2).sum(-1)
    return -np.exp(-decays) @ np.array([1.0, 1.2, 3.0, 3.2])


class Task(NamedTuple):
    function: Function
    width: int
    minimum: float
    evaluations: int
    noise_std: float = 0.0


TASKS = {
    "Branin": Task(branin, 2, 0.39788735772973816, 60),
    "Hartmann-6": Task(hartmann, 6, -3.3223680114155147, 60),
    "Noisy Hartmann-6": Task(hartmann, 6, -3.3223680114155147, 80, 0.1),
}


def fitted_botorch(X: np.ndarray, y: np.ndarray) -> Any:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.tensor(X), torch.tensor(y[:, None]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def botorch_proposals(model: Any, best: float, width: int, count: int) -> np.ndarray:
    """Points that maximise the model."""
    import torch
    from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
    from botorch.optim import optimize_acqf

    acquisition = (LogExpectedImprovement if count == 1 else qLogExpectedImprovement)(model, best)
    cube = torch.tensor([[0.0] * width, [1.0] * width]).double()
    return optimize_acqf(acquisition, cube, count, num_restarts=10, raw_samples=256)[0].numpy()


# Each loop returns the points tried, and the one that it recommends under noise.
Outcome = tuple[np.ndarray, np.ndarray]


def _botorch(observe: Function, X: np.ndarray, evaluations: int, seed: int) -> Outcome:
    import torch

    torch.manual_seed(seed)
    y = -observe(X)
    while len(X) < evaluations:
        new = botorch_proposals(fitted_botorch(X, y), y.max(), X.shape[1], 1)
        X, y = np.r_[X, new], np.r_[y, -observe(new)]
    return X, X[int(fitted_botorch(X, y).posterior(torch.tensor(X)).mean.argmax())]


def _scalegp(observe: Function, X: np.ndarray, evaluations: int, seed: int) -> Outcome:
    from scalegp.bo import Optimizer

    optimizer = Optimizer([(0, 1)] * X.shape[1], random_state=seed)
    optimizer.tell(X, observe(X))
    while len(X) < evaluations:
        new = optimizer.ask()
        optimizer.tell(new, observe(new))
        X = np.r_[X, new]
    return X, optimizer.recommend()


def _optuna(sampler: str, observe: Function, X: np.ndarray, evaluations: int, seed: int) -> Outcome:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    settings = {"seed": seed, "n_startup_trials": len(X)}
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(**settings))
    names = [f"x{column}" for column in range(X.shape[1])]
    for point in X:
        study.enqueue_trial(dict(zip(names, point.tolist(), strict=True)))

    def objective(trial: optuna.Trial) -> float:
        return float(observe(np.array([[trial.suggest_float(name, 0, 1) for name in names]]))[0])

    study.optimize(objective, evaluations)
    tried = np.array([[trial.params[name] for name in names] for trial in study.trials])
    return tried, tried[study.best_trial.number]


LOOPS = {
    "BoTorch": _botorch,
    "scalegp": _scalegp,
    "Optuna GP": partial(_optuna, "GPSampler"),
    "Optuna TPE": partial(_optuna, "TPESampler"),
}


def log_regret(loop: str, name: str, seed: int, evaluations: int | None = None) -> float:
    """The log10 of how far the best point, or under noise the recommended one, is from the best."""
    warnings.simplefilter("ignore")
    task, rng = TASKS[name], np.random.default_rng(seed)
    start = qmc.Sobol(task.width, seed=seed).random(2 * task.width + 2)

    def observe(X: np.ndarray) -> np.ndarray:
        return task.function(X) + task.noise_std * rng.standard_normal(len(X))

    tried, recommended = LOOPS[loop](observe, start, evaluations or task.evaluations, seed)
    value = task.function(recommended[None] if task.noise_std else tried).min()
    return float(np.log10(max(value - task.minimum, 1e-12)))
