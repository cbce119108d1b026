"""Several outputs at once, beside BoTorch's multi-task GP and beside each output alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import surveys
from benchmarks.measure import Effort, Row, with_speed


class _Task(NamedTuple):
    """To predict the first column of Y in the rows where it is hidden."""

    X: pd.DataFrame
    Y: pd.DataFrame
    is_hidden: np.ndarray
    on_logarithms: bool
    geographic: bool = False

    @property
    def shown(self) -> pd.DataFrame:
        shown = np.log(self.Y) if self.on_logarithms else self.Y.copy()
        shown.iloc[self.is_hidden, 0] = np.nan
        return shown


def _jura(*metals: str) -> _Task:
    rows = surveys.table("jura.csv")
    return _Task(rows[["Xloc", "Yloc"]], rows[list(metals)], rows.test.to_numpy(), True)


def _argo() -> _Task:
    rows = surveys.table("argo2016.csv.gz")
    Y = rows[["temp150", "temp100", "temp200"]]
    return _Task(rows[["lon", "lat", "day"]], Y, rows.test_block.to_numpy(), False, True)


def _made_up() -> _Task:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(20, 2)), columns=["x", "y"])
    Y = pd.DataFrame(np.exp(X[["x", "x"]].to_numpy() + 0.05 * rng.normal(size=(20, 2))))
    return _Task(X, Y, np.arange(20) < 5, True)


_TASKS = {
    "jura, Cd from Ni and Zn": lambda: _jura("Cd", "Ni", "Zn"),
    "jura, Cu from Pb, Ni and Zn": lambda: _jura("Cu", "Pb", "Ni", "Zn"),
    "argo, 150 m from 100 and 200 m": _argo,
    "made up": _made_up,
}


def _together(task: _Task) -> np.ndarray:
    from scalegp import GPRegressor

    gp = GPRegressor(geographic=task.geographic).fit(task.X, task.shown)
    return gp.predict(task.X[task.is_hidden], return_std=True)[0][:, 0]


def _alone(task: _Task) -> np.ndarray:
    from scalegp import GPRegressor

    gp = GPRegressor(geographic=task.geographic)
    gp.fit(task.X[~task.is_hidden], task.shown.iloc[~task.is_hidden, 0])
    return gp.predict(task.X[task.is_hidden], return_std=True)[0]


def _multi_task(task: _Task) -> np.ndarray:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import MultiTaskGP
    from gpytorch.kernels import MaternKernel
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(0)
    shown = task.shown
    values = ((shown - shown.mean()) / shown.std()).to_numpy()
    places = ((task.X - task.X.min()) / (task.X.max() - task.X.min())).to_numpy()
    rows, outputs = np.nonzero(~np.isnan(values))
    model = MultiTaskGP(
        torch.tensor(np.c_[places[rows], outputs]),
        torch.tensor(values[rows, outputs, None]),
        task_feature=-1,
        output_tasks=[0],
        covar_module=MaternKernel(0.5, ard_num_dims=2),
    )
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        mean = model.posterior(torch.tensor(places[task.is_hidden])).mean[:, 0].numpy()
    return shown.mean().iloc[0] + shown.std().iloc[0] * mean


_MODELS: dict[str, Callable[[_Task], np.ndarray]] = {
    "BoTorch MultiTaskGP": _multi_task,
    "scalegp, alone": _alone,
    "scalegp": _together,
}


def _measure(effort: Effort, name: str, model: str) -> Row:
    task, run = _TASKS[name](), _MODELS[model]
    if not effort.quick:
        run(_made_up())
    predicted, timing = effort.timed(lambda: run(task))
    predicted = np.exp(predicted) if task.on_logarithms else predicted
    errors = predicted - task.Y.iloc[task.is_hidden, 0]
    scores = {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.abs(errors).mean()}
    return {"data": name, "model": model, "seconds": timing["seconds"]} | scores


def cokriging(effort: Effort) -> Iterator[Row]:
    peer, *ours = _MODELS
    for name in effort.size(list(_TASKS)[:-1], ["made up"]):
        # The peer's matrix for argo would take 65 GB.
        peers = [] if "argo" in name else [effort.isolated(_measure, effort, name, peer)]
        yield from with_speed(peers, [effort.isolated(_measure, effort, name, one) for one in ours])
