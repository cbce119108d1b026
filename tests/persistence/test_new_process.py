"""Files are all that passes from one process to another."""

import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor
from scalegp.kernels import Matern
from tests.helpers import NAMES, ROOT, assert_agree, small, wavy

X, y = wavy(300)
TABLE = pd.DataFrame(X, columns=["länge", "=1+1"])
# Starting a process is slow, so one both opens the models and is then killed in mid fit.
OTHER_PROCESS = """
import json, os, signal, sys
from scalegp import load
from scalegp._numerics import optimize
from scalegp._runtime import progress
from tests.persistence.test_new_process import answers, long_fit
checkpoint, *models = sys.argv[1:]
print(json.dumps([answers(load(model)) for model in models]), flush=True)
progress._SHORTEST_PAUSE, progress._WRITING_SHARE, step = 0, 1e9, optimize.Adam.step
def last_step(adam, *more):
    return os.kill(os.getpid(), signal.SIGKILL) if adam.state["steps"] == 50 else step(adam, *more)
optimize.Adam.step = last_step
long_fit(checkpoint)
"""


def answers(gp):
    P = pd.DataFrame([[0.3, 0.4]], columns=gp.feature_names_in_)
    found = [*gp.predict(P, True), *gp.predict(P, True, latent=True), *gp.predict_interval(P)]
    return list(P), np.ravel(found).tolist()


def long_fit(checkpoint):
    return GPRegressor(Matern(), backend=small("svgp"), checkpoint=checkpoint).fit(*wavy(700))


@pytest.fixture(scope="module")
def models():
    known = np.linspace(0, 0.01, 300)
    return {
        name: GPRegressor(Matern(), backend=small(name)).fit(TABLE, y, noise_var=known)
        for name in NAMES
    }


@pytest.fixture(scope="module")
def other_process(models, tmp_path_factory):
    """The checkpoint that it left, and its answers from each model."""
    folder = tmp_path_factory.mktemp("files")
    for name, gp in models.items():
        gp.save(folder / name)
    paths = [folder / name for name in ("checkpoint", *models)]
    command = [sys.executable, "-c", OTHER_PROCESS, *paths]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return paths[0], json.loads(result.stdout)


def test_a_new_process_needs_only_the_file(models, other_process):
    for gp, (names, found) in zip(models.values(), other_process[1], strict=True):
        assert names == list(TABLE)
        assert_agree(found, answers(gp)[1], 1e-10)


def test_a_killed_process_resumes(other_process):
    checkpoint, _ = other_process
    assert checkpoint.exists()
    assert_agree(long_fit(checkpoint).predict(X, True), long_fit(None).predict(X, True), 1e-6)
