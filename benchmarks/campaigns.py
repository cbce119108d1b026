"""A laboratory's searches: tables of reactions, two objectives, and conditional parameters."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import qmc

from benchmarks import surveys
from benchmarks.measure import Effort, Row
from benchmarks.optimisation import over_seeds, with_error
from benchmarks.optimisers import branin

_BATCH = 4
# A run of the peer of two objectives takes minutes.
_PEER_SEEDS = 4
_REACTIONS = {
    "arylation": "arylation.csv",
    "suzuki": "suzuki.csv.gz",
    "buchwald": "buchwald.csv.gz",
}


def _study(sampler: str, seed: int, direction: str) -> Any:
    import optuna

    from scalegp.bo import OptunaSampler

    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds = {"scalegp": OptunaSampler, "Optuna GP": optuna.samplers.GPSampler}
    make = kinds.get(sampler, optuna.samplers.TPESampler)
    return optuna.create_study(sampler=make(seed=seed), direction=direction)


def _reaction_table(name: str) -> pd.DataFrame:
    if name in _REACTIONS:
        return surveys.table(_REACTIONS[name])
    table = pd.MultiIndex.from_product([list("abcd"), list("wxyz")]).to_frame(False, ["p", "q"])
    return table.assign(**{"yield": np.arange(16.0)})


def best_yield(name: str, who: str, n_runs: int, seed: int) -> float:
    from scalegp.bo import Optimizer

    table = _reaction_table(name)
    factors = table.drop(columns="yield")
    if who == "Random":
        return table["yield"].sample(n_runs, random_state=seed).max()
    if who == "scalegp":
        lab = Optimizer(candidates=factors, objectives={"yield": "max"}, random_state=seed)
        for _ in range(n_runs // _BATCH):
            lab.tell(lab.ask(_BATCH).merge(table))
        return lab.best[1]
    yields = table.set_index(list(factors))["yield"]
    levels = {factor: cells.unique().tolist() for factor, cells in factors.items()}
    study = _study(who, seed, "maximize")
    for _ in range(n_runs // _BATCH):
        trials = [study.ask() for _ in range(_BATCH)]
        runs = [
            tuple(trial.suggest_categorical(*one) for one in levels.items()) for trial in trials
        ]
        for trial, run in zip(trials, runs, strict=True):
            study.tell(trial, yields.get(run, 0.0))
    return study.best_value


def reactions(effort: Effort) -> Iterator[Row]:
    for name in effort.size(_REACTIONS, ["made up"]):
        _reaction_table(name)  # which says so now if it is missing
        runs = {
            who: partial(best_yield, name, who, effort.size(40, 12))
            for who in ("Random", "Optuna TPE", "scalegp")
        }
        yield {"data": name} | {
            who: with_error(over_seeds(effort, run, 40), 1) for who, run in runs.items()
        }


def _currin(U: np.ndarray) -> np.ndarray:
    a, b = U[:, 0], U[:, 1].clip(1e-12)
    ratio = np.polyval([2300, 1900, 2092, 60], a) / np.polyval([100, 500, 4, 20], a)
    return -np.expm1(-1 / (2 * b)) * ratio


def _outside_the_disc(U: np.ndarray) -> np.ndarray:
    return (15 * U[:, 0] - 7.5) ** 2 + (15 * U[:, 1] - 7.5) ** 2 - 50


# Whether it has the constraint, and BoTorch's reference point for it.
_FRONTS = {"Branin-Currin": (False, (18.0, 6.0)), "Constrained Branin-Currin": (True, (80.0, 12.0))}


def _results(U: np.ndarray, is_constrained: bool) -> np.ndarray:
    return np.column_stack([branin(U), _currin(U), _outside_the_disc(U)][: 2 + is_constrained])


def _by_botorch(X: np.ndarray, name: str, n_runs: int, seed: int) -> np.ndarray:
    import torch
    from botorch.acquisition.multi_objective import (
        IdentityMCMultiOutputObjective,
        qLogNoisyExpectedHypervolumeImprovement,
    )
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    is_constrained, reference = _FRONTS[name]
    cube = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
    while len(X) < n_runs:
        model = SingleTaskGP(torch.tensor(X), -torch.tensor(_results(X, is_constrained)))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        gain = qLogNoisyExpectedHypervolumeImprovement(
            model,
            [-value for value in reference],
            torch.tensor(X),
            objective=IdentityMCMultiOutputObjective([0, 1]),
            constraints=[lambda draws: -draws[..., 2]] if is_constrained else None,
            prune_baseline=True,
        )
        X = np.r_[X, optimize_acqf(gain, cube, 1, num_restarts=10, raw_samples=256)[0].numpy()]
    return X


def _by_scalegp(X: np.ndarray, name: str, n_runs: int, seed: int) -> np.ndarray:
    """Limits on the objectives say what the peer's reference point does."""
    from scalegp.bo import Constraint, Optimizer

    is_constrained, (most_branin, most_currin) = _FRONTS[name]
    limits = [Constraint("branin", high=most_branin), Constraint("currin", high=most_currin)]
    optimizer = Optimizer(
        [(0, 1), (0, 1)],
        objectives={"branin": "min", "currin": "min"},
        constraints=limits + [Constraint("outside", high=0)] * is_constrained,
        random_state=seed,
    )
    optimizer.tell(X, _results(X, is_constrained))
    for _ in range(n_runs - len(X)):
        point = optimizer.ask()
        optimizer.tell(point, _results(point, is_constrained))
    return optimizer.X


def hypervolume(name: str, who: str, n_runs: int, seed: int) -> tuple[float, float]:
    """That of the runs, and their seconds."""
    warnings.simplefilter("ignore")
    search = _by_scalegp if who == "scalegp" else _by_botorch
    start = qmc.Sobol(2, seed=seed).random(6)
    search(start, name, 7, seed)
    started = time.perf_counter()
    X = search(start, name, n_runs, seed)
    seconds = time.perf_counter() - started
    is_constrained, reference = _FRONTS[name]
    Y = _results(X, is_constrained)
    first, second = Y[(Y[:, 2:] <= 0).all(axis=1), :2].clip(max=reference).T
    order = first.argsort()
    heights = reference[1] - np.minimum.accumulate(second[order])
    return float(np.diff(first[order], append=reference[0]) @ heights), seconds


def fronts(effort: Effort) -> Iterator[Row]:
    for name in _FRONTS:
        # The peer's first call compiles for most of a minute.
        for who in effort.size(["BoTorch qLogNEHVI", "scalegp"], ["scalegp"]):
            run = partial(hypervolume, name, who, effort.size(50, 7))
            found = over_seeds(effort, run, 15 if who == "scalegp" else _PEER_SEEDS)
            volumes, seconds = np.transpose(found)
            row = {"data": name, "model": who, "seconds": np.median(seconds), "Seeds": len(found)}
            yield row | {"Hypervolume": with_error(volumes)}


def _tree_of_bowls(trial: Any) -> float:
    """After Jenatton and others (2017): each leaf has parameters of its own. The least is 0.1."""
    path = ""
    shared = 0.0
    for depth in range(3):
        path += trial.suggest_categorical(f"turn {path}", ["l", "r"])
        if depth == 0:
            shared = trial.suggest_float(f"shared {path}", 0, 1)
    offset = 0.1 * (1 + int(path.replace("l", "0").replace("r", "1"), 2))
    return offset + shared + (trial.suggest_float(f"x {path}", -1, 1) - 0.3) ** 2


def _choice_of_models(trial: Any) -> float:
    """Three kinds of model with their own settings, and one that they share. The least is 0.1."""
    loss = (np.log10(trial.suggest_float("rate", 1e-5, 1, log=True)) + 2) ** 2 / 10
    kind = trial.suggest_categorical("kind", ["linear", "trees", "network"])
    if kind == "linear":
        return loss + 0.5 + (trial.suggest_float("penalty", 0, 1) - 0.2) ** 2
    if kind == "trees":
        loss += (trial.suggest_int("depth", 1, 12) - 7) ** 2 / 50
        return loss + 0.25 + (trial.suggest_float("share", 0, 1) - 0.6) ** 2
    bests = {"dropout": 0.3, "decay": 0.7, "momentum": 0.85}
    return (
        loss
        + 0.1
        + sum((trial.suggest_float(name, 0, 1) - best) ** 2 for name, best in bests.items())
    )


_BRANCHED = {"A choice of models": _choice_of_models, "A tree of bowls": _tree_of_bowls}


def branched_regret(name: str, who: str, n_trials: int, seed: int) -> float:
    study = _study(who, seed, "minimize")
    study.optimize(_BRANCHED[name], n_trials)
    return float(np.log10(max(study.best_value - 0.1, 1e-12)))


def branches(effort: Effort) -> Iterator[Row]:
    for name in _BRANCHED:
        runs = {
            who: partial(branched_regret, name, who, effort.size(50, 11))
            for who in ("Optuna TPE", "Optuna GP", "scalegp")
        }
        yield {"data": name} | {
            who: with_error(over_seeds(effort, run)) for who, run in runs.items()
        }
