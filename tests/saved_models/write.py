"""Adds the current format's fixture for each kind of model that has none. Never replace one.

Run as `python -m tests.saved_models.write`.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

from scalegp import GPClassifier, GPRegressor
from scalegp._persistence.container import FORMAT_VERSION
from scalegp._registry import BACKENDS
from scalegp.backends import SVGP, Vecchia
from scalegp.bo import Categorical, Constraint, Integer, Optimizer, Real
from scalegp.kernels import Anova, Clusters, Linear, Matern, Oscillator, Periodic, RandomWalk
from scalegp.sources import Parquet
from tests.extending.acme.acme_gp import Laplace, Stable
from tests.helpers import FOR_TABLES, wavy

FOLDER = Path(__file__).parent
QUERIES = pd.DataFrame([[0.2, 0.9], [0.7, 0.4], [1.5, -0.5]], columns=["east", "north"])
TABLE = QUERIES.assign(
    north=[0.9, np.nan, 0.2], soil=["b", "c", "new"], day=pd.Timestamp("2024-02-01")
)


def answers(gp):
    """What must stay the same for good."""
    if gp.n_features_in_ > 2:
        return {"prediction": np.array(gp.predict(TABLE, return_std=True)).tolist()}
    if hasattr(gp, "output_names_"):
        return {"prediction": np.array(gp.predict(QUERIES, return_std=True)).tolist()}
    if isinstance(gp, GPClassifier):
        return {"probabilities": gp.predict_proba(QUERIES).tolist()}
    exactly = {"noise_var": 0} if gp.likelihood == "gaussian" else {}
    found = {
        "prediction": np.array(gp.predict(QUERIES, return_std=True, **exactly)).tolist(),
        "interval": np.array(gp.predict_interval(QUERIES, **exactly)).tolist(),
        "numbers": [gp.noise_, gp.log_evidence_, *gp.trend_],
    }
    if gp.likelihood == "gaussian" and "calibrated" not in gp.summary():
        found["updated"] = gp.partial_fit(QUERIES[:1], [0.5], **exactly).predict(QUERIES).tolist()
    return found


def streamed():
    """Of rows that are pooled as they are read."""
    X, y = wavy(12_000, noise=1.0)
    gp = GPRegressor(Matern(), backend=Vecchia(pooling=0.7))
    with (
        TemporaryDirectory() as folder,
        patch("scalegp._table.parquet._RESERVOIR_NUMBERS", 1),
        patch("scalegp._search.pooling.LOADED_UP_TO", 1),
    ):
        pd.DataFrame(X, columns=QUERIES.columns).assign(y=y).to_parquet(f"{folder}/rows.parquet")
        return gp.fit(Parquet(folder, "y"))


def models():
    """One for each backend, and for each other kind of content."""
    X, y = wavy(200)
    X, few = pd.DataFrame(X, columns=QUERIES.columns), SVGP(n_inducing=8)
    for name in FOR_TABLES:
        settings = BACKENDS[name]
        sizes = {key: 12 for key in settings().get_params() if key.startswith("n_")}
        sizes |= {"grid_size": 12} if name == "kiss" else {}
        kernel = Matern(1.5, rotation="learn") + Periodic(2.0, columns="north")
        gp = GPRegressor(kernel, backend=settings(**sizes), mean="linear")
        yield name, gp.fit(X[:40], y[:40], noise_var=np.linspace(0, 0.01, 40))
    cycle = Oscillator(0.4, harmonics=2) + RandomWalk(jumps=[0.5]) + RandomWalk(2)
    yield "state_space", GPRegressor(cycle, mean=["north"], time="east").fit(X[:40], y[:40])
    sites = pd.concat([X[:10]] * 4)
    yield "pooled", GPRegressor(Matern(), backend="vecchia").fit(sites, y[:40] / 5 + sites.east)
    yield "cells", streamed()
    yield "outside", GPRegressor(Stable(), likelihood=Laplace()).fit(X[:25], y[:25])
    yield "calibrated", GPRegressor(backend=few, geographic=True).fit(X, y).calibrate()
    for likelihood in ("student_t", "poisson"):
        yield likelihood, GPRegressor(backend=few, likelihood=likelihood).fit(X, np.exp(y).round())
    yield "unasked", GPRegressor().fit(X[:40], np.exp(2 * y[:40]))
    mixed = Matern(projection=[[1.0, 0.5]]) + Linear(standardize=True)
    found = Anova(ranks=True) + mixed + Clusters(X[:3].to_numpy(), radius=0.1)
    yield "ranked", GPRegressor(found).fit(X[:30], y[:30])
    counts = GPRegressor(likelihood="negative_binomial", mean=["east"], backend="vecchia")
    yield "sites", counts.fit(X[:30], np.exp(y[:30] + 1).round(), exposure=2.0)
    local = GPRegressor(transform="log", error_bars="local", backend=few)
    yield "local", local.fit(X[:60], np.exp(y[:60]))
    uneven = np.sin(3 * X.east) + X.east**2 * np.sin(999 * X.north)
    yield "reweighted", GPRegressor(Matern(), error_bars="local").fit(X[:100], uneven[:100])
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200) % 50, "D")
    table = X.assign(north=X.north.mask(y > 1), soil=np.resize(list("abc"), 200), day=days)
    yield "table", GPRegressor().fit(table[:45], y[:45] + np.arange(45) % 3)
    Y = pd.DataFrame(
        {"p": y, "q": np.exp(-y + 0.1 * np.cos(999 * X.east)), "r": np.sin(9 * X.north)}
    )
    outputs = GPRegressor(Matern(), transform=[None, "log", None])
    yield "outputs", outputs.fit(X[:30], Y[:30].mask(np.eye(30, 3, dtype=bool)))
    curves = np.sin(np.outer(X.east[:25], range(1, 19)) / 5) + y[:25, None]
    yield "components", GPRegressor(Matern()).fit(X[:25], curves)
    yield "classes", GPClassifier(backend=few).fit(X, np.array(list("abc"))[np.digitize(y, [0, 1])])


def search():
    """With results, a failed run, and a run that is still pending."""
    optimizer = Optimizer([(-5, 5), Real(1e-6, 1, log=True), Integer(1, 12)], n_initial=8)
    X = optimizer.ask(4)
    optimizer.tell(X[:3], [3.0, np.nan, 1.0])
    return optimizer


def campaign():
    """With a pool, constraints, and an outcome that is still to come."""
    space = {"soil": Categorical(["clay", "sand"], [[1.0], [3.0]]), "heat": Real(0, 9, step=1.5)}
    pool = pd.DataFrame({"soil": ["clay", "sand"] * 6, "heat": 1.5 * (np.arange(12) // 2)})
    limits = [Constraint({"heat": 2}, high=13), Constraint("smoke", high=1)]
    settings = {"objectives": {"gain": "max", "cost": "min"}, "constraints": limits}
    lab = Optimizer(space, candidates=pool, **settings)
    runs = lab.ask(4)
    lab.tell(runs[:3], {"gain": [1, 2, np.nan], "cost": [1, 3, 2]})
    return lab.tell(runs[:1], {"smoke": [0.5]})


def campaign_records(lab):
    """What must stay the same for good, once the second run is complete."""
    lab.tell(lab.X[1:2], {"smoke": [0.2]})
    tables = {"history": lab.history, "front": lab.pareto_front, "pending": lab.pending}
    tables["left"] = lab.ask(6).sort_values(["soil", "heat"])
    return {name: table.to_csv(index=False) for name, table in tables.items()}


def next_steps(optimizer):
    """What must stay the same for good. The points asked for are still the initial design's."""
    held = {"X": optimizer.X, "y": optimizer.y, "pending": optimizer.pending}
    return {name: values.tolist() for name, values in (held | {"asked": optimizer.ask(2)}).items()}


def _keep(saveable, file_name, expected):
    path = FOLDER / f"v{FORMAT_VERSION}-{file_name}"
    if not path.exists():
        saveable.save(path)
        path.with_suffix(".json").write_text(json.dumps(expected(saveable)) + "\n")


if __name__ == "__main__":
    for name, gp in models():
        _keep(gp, f"{name}.sgp", answers)
    _keep(search(), "search.sgo", next_steps)
    _keep(campaign(), "campaign.sgo", campaign_records)
