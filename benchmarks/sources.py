"""Searches with help that may be useless: a cheap fidelity, or a past campaign."""

import time
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.measure import Effort, Row
from benchmarks.optimisation import over_seeds, with_error
from benchmarks.optimisers import TASKS

_N_SEEDS = 10
_CHEAP = 0.1
# In real runs.
_BUDGETS = {"Hartmann-6": 25, "Branin": 14}


def _other(name: str, is_related: bool, U: np.ndarray) -> np.ndarray:
    """A slightly shifted and shrunken copy of the function; or else a scrambled one."""
    function = TASKS[name].function
    if is_related:
        return 0.9 * function(U + 0.02 * (-1) ** np.arange(U.shape[1]))
    return function((U[:, ::-1] + 0.37) % 1)


def _bounds(name: str) -> dict:
    return {f"x{i}": (0, 1) for i in range(TASKS[name].width)}


def _by_scalegp(name: str, cheap: str | None, budget: float, seed: int) -> float:
    from scalegp.bo import Fidelity, Optimizer

    bounds, spent = _bounds(name), 0.0
    fidelity = {"mesh": Fidelity({"coarse": _CHEAP, "fine": 1})} if cheap else {}
    search = Optimizer(bounds | fidelity, random_state=seed)
    while spent < budget - 1e-9:
        # The last of the budget goes to a real run.
        run = search.ask(fixed={"mesh": "fine"} if cheap and spent > budget - 1.1 else None)
        U, is_cheap = run[list(bounds)].to_numpy(), cheap and run.mesh.item() == "coarse"
        function = partial(_other, name, cheap == "related") if is_cheap else TASKS[name].function
        search.tell(run, function(U))
        spent += _CHEAP if is_cheap else 1
        if budget - 1 + 1e-9 < spent < budget:
            break
    return search.best[1]


_FIDELITIES = {
    "one fidelity": partial(_by_scalegp, cheap=None),
    "a cheap one too": partial(_by_scalegp, cheap="related"),
    "a useless cheap one": partial(_by_scalegp, cheap="useless"),
}


def fidelity_regret(name: str, who: str, budget: float, seed: int) -> tuple[float, float]:
    """And the seconds."""
    warnings.simplefilter("ignore")
    start = time.process_time()
    best = _FIDELITIES[who](name, budget=budget, seed=seed)
    return best - TASKS[name].minimum, time.process_time() - start


def fidelities(effort: Effort) -> Iterator[Row]:
    cases = [(name, budget, who) for name, budget in _BUDGETS.items() for who in _FIDELITIES]
    for name, budget, who in effort.size(cases, [("Branin", 4, "a cheap one too")]):
        run = partial(fidelity_regret, name, who, budget)
        regrets, seconds = np.transpose(over_seeds(effort, run, _N_SEEDS))
        row = {"data": f"{name}, the cost of {budget} runs", "model": who}
        yield row | {"seconds": np.median(seconds), "Regret": with_error(regrets, 3)}


def past_regret(name: str, past: str, n_runs: int, seed: int) -> float:
    """The past campaign is a search of 40 runs on the other function."""
    from scalegp.bo import Optimizer

    search = Optimizer(_bounds(name), random_state=seed)
    if past != "No past":
        earlier = Optimizer(_bounds(name), random_state=seed + 1000)
        for _ in range(min(n_runs, 10)):
            runs = earlier.ask(4)
            earlier.tell(runs, _other(name, past == "A related past", runs.to_numpy()))
        search.tell(earlier.history, campaign="last year")
    for _ in range(n_runs):
        run = search.ask()
        search.tell(run, TASKS[name].function(run.to_numpy()))
    return search.best[1] - TASKS[name].minimum


def pasts(effort: Effort) -> Iterator[Row]:
    for name in effort.size(_BUDGETS, ["Branin"]):
        runs = {
            past: partial(past_regret, name, past, effort.size(15, 3))
            for past in ("No past", "A related past", "An unrelated past")
        }
        cells = {past: with_error(over_seeds(effort, run, 20), 3) for past, run in runs.items()}
        yield {"data": f"{name}, 15 runs"} | cells
