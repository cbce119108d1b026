"""Problems as a backend sees them, for the tests that look inside one."""

from dataclasses import replace

import numpy as np

from scalegp import GPRegressor
from scalegp._model import preparation as posing
from scalegp._runtime.progress import Checkpoint
from tests.helpers import wavy


def posed(gp, X, y, noise_var=None):
    """The problem that `gp.fit` would hand to its backend."""
    extras = {} if noise_var is None else {"noise_var": noise_var}
    last = extras if isinstance(gp, GPRegressor) else None
    settings, schema, raw = gp._read(gp._settings(gp.kernel), X, y, last)
    return posing.pose_problem(schema, raw, settings, Checkpoint())


def problem_of(kernel, n, known_noise=True, geographic=False):
    noise_var = np.linspace(0, 0.05, n) if known_noise else None
    X, y = wavy(n, d=3 if geographic else 2)
    if geographic:
        X[:, :2] *= 60
    return posed(GPRegressor(kernel, mean="linear", geographic=geographic), X, y, noise_var)


def always_compile_the_pass(set_attribute=setattr):
    low_rank = replace(posing.TUNING.low_rank, compiled_from=0)
    set_attribute(posing, "TUNING", replace(posing.TUNING, low_rank=low_rank))
