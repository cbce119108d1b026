"""Searches with help or hindrance: a cheap fidelity, a past campaign, and runs that fail."""

import time
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import qmc

from benchmarks.measure import Effort, Row
from benchmarks.optimisation import over_seeds, with_error
from benchmarks.optimisers import TASKS, ackley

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


def _by_knowledge_gradient(name: str, budget: float, seed: int) -> float:
    """As in BoTorch's tutorial on discrete fidelities. The last run is at the best mean."""
    import torch
    from botorch import acquisition, models, optim
    from botorch.acquisition.utils import project_to_target_fidelity
    from botorch.fit import fit_gpytorch_mll
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    function, width = TASKS[name][:2]
    cube = torch.tensor([[0.0] * (width + 1), [1.0] * (width + 1)]).double()
    cost = models.AffineFidelityCostModel({width: 1 - _CHEAP}, _CHEAP)
    X = np.c_[qmc.Sobol(width, seed=seed).random(16), np.arange(16) < 4]
    while True:
        y = np.where(X[:, -1], function(X[:, :-1]), _other(name, True, X[:, :-1]))
        model = models.SingleTaskMultiFidelityGP(
            torch.tensor(X), -torch.tensor(y[:, None]), data_fidelities=[width]
        )
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        mean = acquisition.FixedFeatureAcquisitionFunction(
            acquisition.PosteriorMean(model), width + 1, [width], [1.0]
        )
        point, value = optim.optimize_acqf(mean, cube[:, :-1], 1, 4, 256)
        if np.where(X[:, -1], 1, _CHEAP).sum() > budget - 1.1:
            return min(function(point.numpy())[0], y[X[:, -1] == 1].min())
        gain = acquisition.qMultiFidelityKnowledgeGradient(
            model,
            num_fantasies=16,
            current_value=value,
            cost_aware_utility=acquisition.InverseCostWeightedUtility(cost),
            project=partial(
                project_to_target_fidelity, target_fidelities={width: 1.0}, d=width + 1
            ),
        )
        levels, options = [{width: 0.0}, {width: 1.0}], {"maxiter": 50}
        new = optim.optimize_acqf_mixed(gain, cube, 1, 2, levels, 32, options=options)[0]
        X = np.r_[X, new.numpy()]


_FIDELITIES = {
    "one fidelity": partial(_by_scalegp, cheap=None),
    "a cheap one too": partial(_by_scalegp, cheap="related"),
    "a useless cheap one": partial(_by_scalegp, cheap="useless"),
    "BoTorch, with the cheap one": _by_knowledge_gradient,
}


def fidelity_regret(name: str, who: str, budget: float, seed: int) -> tuple[float, float]:
    """And the seconds."""
    warnings.simplefilter("ignore")
    start = time.process_time()
    best = _FIDELITIES[who](name, budget=budget, seed=seed)
    return best - TASKS[name].minimum, time.process_time() - start


def fidelities(effort: Effort) -> Iterator[Row]:
    *ours, peer = _FIDELITIES
    cases = [(name, budget, who) for name, budget in _BUDGETS.items() for who in ours]
    # The peer takes seconds for each cheap run, and so has only a short search.
    cases += [("Branin", 8, who) for who in (ours[1], peer)]
    for name, budget, who in effort.size(cases, [("Branin", 4, ours[1])]):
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


def beside_failures(n_runs: int, seed: int) -> tuple[float, float]:
    """The share of runs that fail after the first five, and the regret. The best is at the edge."""
    from scalegp.bo import Optimizer

    search = Optimizer({"a": (0, 1), "b": (0, 1)}, objectives={"y": "max"}, random_state=seed)
    for _ in range(n_runs):
        run = search.ask()
        total = run.a + run.b
        search.tell(run, pd.DataFrame({"y": (total - 2 * (run.a - run.b) ** 2).where(total < 1.4)}))
    return np.isnan(search.y[5:]).mean(), 1.4 - search.best[1]


def ackley_best(n_runs: int, seed: int) -> tuple[float, float]:
    """In 20 columns, from 40 runs on in batches of 4. And the seconds."""
    from scalegp.bo import Optimizer

    start, X = time.process_time(), qmc.Sobol(20, seed=seed).random(64)[:40]
    search = Optimizer([(0, 1)] * 20, random_state=seed).tell(X, ackley(X))
    for _ in range((n_runs - 40) // 4):
        search.tell(runs := search.ask(4), ackley(runs))
    return search.best[1], time.process_time() - start


def hard_searches(effort: Effort) -> Iterator[Row]:
    found = over_seeds(effort, partial(beside_failures, effort.size(40, 8)), 20)
    shares, regrets = np.transpose(found)
    row = {"data": "An optimum beside failures, 40 runs", "model": "scalegp"}
    yield row | {"Regret": with_error(regrets, 3), "Failed runs": f"{shares.mean():.0%}"}
    found = over_seeds(effort, partial(ackley_best, effort.size(464, 44)), _N_SEEDS)
    regrets, seconds = np.transpose(found)
    row = {"data": "Ackley-20, 464 runs", "model": "scalegp", "seconds": np.median(seconds)}
    yield row | {"Regret": with_error(regrets, 3)}
