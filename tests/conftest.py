import gc
import os
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from scalegp import GPRegressor, load
from tests.helpers import NAMES

matplotlib.use("Agg")
# These go first, so that no worker starts a long file while the others run out of work.
SLOWEST = [
    "test_examples.py",
    "test_surveys.py",
    "test_one_model.py",
    "test_hard_usage.py",
    "test_scikit_learn.py",
    "test_conformance.py",
    "test_hard_scales.py",
    "test_export.py",
    "test_devices.py",
    "test_minibatches.py",
    "test_search.py",
    "test_hosts.py",
]


@pytest.fixture(params=NAMES)
def name(request):
    """The name of each backend in turn."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data_folder():
    """Public data sets that the repository does not carry."""
    folder = os.environ.get("SCALEGP_DATA")
    if not folder:
        pytest.skip("needs the public data sets; set SCALEGP_DATA to their folder")
    return Path(folder)


@pytest.fixture(autouse=True)
def botorch_without_a_compiler(monkeypatch):
    """Its hypervolume gains would spend a minute on building a quicker twin in C++."""
    if module := sys.modules.get("botorch.acquisition.multi_objective.logei"):
        monkeypatch.setattr(module, "_try_load_fused_kernel", lambda: None, raising=False)


def pytest_addoption(parser):
    parser.addoption("--device", help="fit every model that would use the CPU on this device")


def pytest_configure(config):
    if device := config.getoption("--device"):
        GPRegressor.__init__.__kwdefaults__["device"] = device
        load.__kwdefaults__["device"] = device


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="module", autouse=True)
def imports_are_no_garbage():
    """Or each full collection would walk through all the objects of torch and the rest."""
    gc.collect()
    gc.freeze()
