"""A laboratory's searches, on tables of every combination of some reagents."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import surveys
from benchmarks.measure import Effort, Row
from benchmarks.optimisation import over_seeds, with_error

_BATCH = 4
_REACTIONS = {
    "arylation": "arylation.csv",
    "suzuki": "suzuki.csv.gz",
    "buchwald": "buchwald.csv.gz",
}


def _study(seed: int) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), direction="maximize")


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
    study = _study(seed)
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
