"""Adds the current format's fixture for each backend that has none. Never replace one.

Run as `python -m tests.saved_models.write`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from scalegp import GPRegressor
from scalegp._estimator.model_file import FORMAT_VERSION
from scalegp.backends._registry import BACKENDS
from scalegp.kernels import Matern, Periodic
from tests.helpers import wavy

FOLDER = Path(__file__).parent
QUERIES = pd.DataFrame([[0.2, 0.9], [0.7, 0.4], [1.5, -0.5]], columns=["east", "north"])


def answers(gp):
    """What must stay the same for good."""
    return {
        "prediction": np.array(gp.predict(QUERIES, return_std=True)).tolist(),
        "interval": np.array(gp.predict_interval(QUERIES)).tolist(),
        "numbers": [gp.noise_, gp.log_evidence_, *gp.trend_],
        "updated": gp.partial_fit(QUERIES[:1], [0.5]).predict(QUERIES).tolist(),
    }


if __name__ == "__main__":
    X, y = wavy(40)
    for name, settings in BACKENDS.items():
        path = FOLDER / f"v{FORMAT_VERSION}-{name}.sgp"
        if not path.exists():
            sizes = {key: 12 for key in settings().get_params() if key.startswith("n_")}
            kernel = Matern(1.5, rotation="learn") + Periodic(2.0, columns="north")
            gp = GPRegressor(kernel, backend=settings(**sizes), mean="linear")
            gp.fit(pd.DataFrame(X, columns=QUERIES.columns), y, np.linspace(0, 0.01, 40)).save(path)
            path.with_suffix(".json").write_text(json.dumps(answers(gp)) + "\n")
