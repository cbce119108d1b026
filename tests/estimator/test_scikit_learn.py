import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

from scalegp import GPClassifier, GPRegressor
from scalegp.backends import VFE
from scalegp.kernels import RBF, Matern
from tests.helpers import NAMES, small, wavy

X, y = wavy(60)


# Many of the checks fit targets that are pure noise, where these warnings are right.
@pytest.mark.filterwarnings("ignore:The fit is flat", "ignore:.*reached max_iter")
@pytest.mark.filterwarnings("ignore:Learning left")
@pytest.mark.parametrize("backend", ["auto", *NAMES])
def test_check_estimator(backend):
    # The search is the same on every backend, and is checked once.
    gp = GPRegressor()
    if backend != "auto":
        gp.set_params(kernel=Matern(), backend=small(backend).set_params(max_iter=30))
    results = check_estimator(gp, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45
    check_dataframe_column_names_consistency("GPRegressor", gp)


@pytest.mark.filterwarnings("ignore:The fit is flat", "ignore:.*reached max_iter")
def test_check_classifier():
    gp = GPClassifier(backend=small("svgp").set_params(max_iter=30))
    assert sum(result["status"] == "passed" for result in check_estimator(gp, on_skip=None)) > 45
    check_dataframe_column_names_consistency("GPClassifier", gp)


def test_pipeline_passes_on_the_std():
    pipeline = make_pipeline(StandardScaler(), GPRegressor()).fit(X, y)
    expected = GPRegressor().fit(X, y).predict(X, return_std=True)
    np.testing.assert_allclose(pipeline.predict(X, return_std=True), expected, atol=1e-4)


def test_grid_search_reaches_kernel_and_backend_settings():
    gp = GPRegressor(Matern() + RBF(), backend=VFE())
    grid = {"kernel__k1__nu": [1.5, 2.5], "backend__n_inducing": [1, 15]}
    search = GridSearchCV(gp, grid, cv=2).fit(pd.DataFrame(X, columns=["a", "b"]), pd.Series(y))
    assert search.best_params_["backend__n_inducing"] == 15
    assert list(search.best_estimator_.feature_names_in_) == ["a", "b"]


def test_clone_copies_settings_and_forgets_the_fit():
    gp = GPRegressor(RBF([1, 2]), backend=VFE(inducing=X[:5])).fit(X, y)
    fresh = clone(gp)
    assert not hasattr(fresh, "kernel_")
    assert fresh.kernel is not gp.kernel
    assert (fresh.backend.inducing == X[:5]).all()


def test_several_targets_work_through_scikit_learn():
    model = MultiOutputRegressor(GPRegressor()).fit(X, np.c_[y, 1000 * y])
    first, second = model.predict(X).T
    np.testing.assert_allclose(second / 1000, first, atol=1e-4)
