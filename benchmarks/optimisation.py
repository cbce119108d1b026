"""Bayesian optimisation: how good the answers are, and how long they take."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.stats import sem

from benchmarks.measure import Effort, Row
from benchmarks.optimisers import (
    LOOPS,
    TASKS,
    log_regret,
)

_N_SEEDS = 8


def over_seeds(effort: Effort, run: Callable[[int], Any], n_seeds: int) -> list[Any]:
    """Each seed runs on one thread, beside others."""
    if effort.quick:
        return [effort.isolated(run, 0)] * 2
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ProcessPoolExecutor(None, spawn) as pool:
        return list(pool.map(run, range(n_seeds)))


def with_error(values: Any, digits: int = 2) -> str:
    return f"{np.mean(values):.{digits}f} ± {sem(values):.{digits}f}"


def _timed_regret(task: str, loop: str, evaluations: int | None, seed: int) -> tuple[float, float]:
    log_regret(loop, task, seed, 2 * TASKS[task].width + 3)  # which loads the library
    start = time.process_time()
    return log_regret(loop, task, seed, evaluations), time.process_time() - start


def regret(effort: Effort) -> Iterator[Row]:
    for task in effort.size(TASKS, ["Branin"]):
        for loop in LOOPS:
            run = partial(_timed_regret, task, loop, effort.size(None, 8))
            regrets, seconds = np.transpose(over_seeds(effort, run, _N_SEEDS))
            row = {"data": task, "model": loop, "seconds": np.median(seconds)}
            yield row | {"Log regret": with_error(regrets)}
