import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from scalegp import GPRegressor, load
from tests.helpers import NAMES

matplotlib.use("Agg")
# These go first, so that no worker starts a long file while the others run out of work. The first
# needs little of numba's code, and so lasts until the second has compiled that for every worker.
SLOWEST = [
    "test_export.py",
    "test_examples.py",
    "test_surveys.py",
    "test_one_model.py",
    "test_devices.py",
    "test_hard_scales.py",
    "test_conformance.py",
    "test_hosts.py",
    "test_search.py",
    "test_minibatches.py",
    "test_tables.py",
    "test_likelihoods.py",
    "test_hard_usage.py",
    "test_outputs.py",
    "test_sources.py",
    "test_scikit_learn.py",
    "test_every_method.py",
    "test_unasked_transform.py",
    "test_default.py",
    "test_checkpoints.py",
    "test_pooling.py",
    "test_streamed_cells.py",
    "test_propagation.py",
    "test_capabilities.py",
    "test_structure.py",
    "test_sparse_counts.py",
    "test_extend.py",
    "test_calibration.py",
    "test_state_space.py",
    "test_groups.py",
    "test_few_rows.py",
    "test_local_error_bars.py",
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


def spend_memory_to_save_time():
    """Only in this process: the tests that measure memory start their own."""
    gc.set_threshold(50_000)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed arrays for the next ones, or each is handed back and its pages fault again.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def pytest_configure(config):
    spend_memory_to_save_time()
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
