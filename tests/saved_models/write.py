"""Adds the current format's fixture for each kind of model that has none. Never replace one.

Run as `python -m tests.saved_models.write`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from scalegp import GPClassifier, GPRegressor
from scalegp._persistence.container import FORMAT_VERSION
from scalegp._registry import BACKENDS
from scalegp.backends import SVGP
from scalegp.kernels import Matern, Periodic
from tests.helpers import wavy

FOLDER = Path(__file__).parent
QUERIES = pd.DataFrame([[0.2, 0.9], [0.7, 0.4], [1.5, -0.5]], columns=["east", "north"])


def answers(gp):
    """What must stay the same for good."""
    if isinstance(gp, GPClassifier):
        return {"probabilities": gp.predict_proba(QUERIES).tolist()}
    found = {
        "prediction": np.array(gp.predict(QUERIES, return_std=True)).tolist(),
        "interval": np.array(gp.predict_interval(QUERIES)).tolist(),
        "numbers": [gp.noise_, gp.log_evidence_, *gp.trend_],
    }
    if gp.likelihood == "gaussian" and "calibrated" not in gp.summary():
        found["updated"] = gp.partial_fit(QUERIES[:1], [0.5]).predict(QUERIES).tolist()
    return found


def models():
    """One for each backend, and for each other kind of content."""
    X, y = wavy(200)
    X, few = pd.DataFrame(X, columns=QUERIES.columns), SVGP(n_inducing=8)
    for name, settings in BACKENDS.items():
        sizes = {key: 12 for key in settings().get_params() if key.startswith("n_")}
        kernel = Matern(1.5, rotation="learn") + Periodic(2.0, columns="north")
        gp = GPRegressor(kernel, backend=settings(**sizes), mean="linear")
        yield name, gp.fit(X[:40], y[:40], np.linspace(0, 0.01, 40))
    yield "calibrated", GPRegressor(backend=few, geographic=True).fit(X, y).calibrate()
    for likelihood in ("student_t", "poisson"):
        yield likelihood, GPRegressor(backend=few, likelihood=likelihood).fit(X, np.exp(y).round())
    yield "classes", GPClassifier(backend=few).fit(X, np.array(list("abc"))[np.digitize(y, [0, 1])])


if __name__ == "__main__":
    for name, gp in models():
        if not (path := FOLDER / f"v{FORMAT_VERSION}-{name}.sgp").exists():
            gp.save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(gp)) + "\n")
