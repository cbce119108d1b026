import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
    estimator_checks_generator,
)

from scalegp import GPClassifier, GPRegressor
from scalegp.backends import VFE
from scalegp.kernels import RBF, Matern
from tests.helpers import NAMES, small, wavy

X, y = wavy(60)


# Many of the checks fit targets that are pure noise, where these warnings are right.
ON_NOISE = pytest.mark.filterwarnings(
    "ignore:The fit is flat", "ignore:.*reached max_iter", "ignore:Learning left"
)
WEIGHTS = "check_sample_weight_equivalence_on_dense_data"
# The other checks are of code that comes before any backend or search.
OF_THE_FIT = {
    "check_estimators_pickle",
    "check_fit2d_1feature",
    "check_fit2d_1sample",
    "check_fit_idempotent",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    WEIGHTS,
}


@ON_NOISE
@pytest.mark.parametrize(
    "gp", [GPRegressor(Matern()), GPClassifier(Matern(), optimize=False)], ids=repr
)
def test_check_estimator(gp):
    assert sum(result["status"] == "passed" for result in check_estimator(gp, on_skip=None)) > 45
    check_dataframe_column_names_consistency(type(gp).__name__, gp)


def quick(name):
    return small(name).set_params(max_iter=30)


@ON_NOISE
@pytest.mark.parametrize(
    "gp",
    [
        GPRegressor(),
        GPClassifier(backend=quick("svgp")),
        # VFE is fitted as FITC is, to the posterior that SVGP has.
        *(GPRegressor(Matern(), backend=quick(n)) for n in NAMES if n not in ("exact", "vfe")),
    ],
    ids=lambda gp: f"{type(gp).__name__}-{getattr(gp.backend, 'name', 'auto')}",
)
def test_the_search_and_each_backend_pass_the_checks_of_a_fit(gp):
    checks = {check.func.__name__: check for _, check in estimator_checks_generator(gp)}
    # That check also shuffles the rows, and a classifier's random folds go by their order.
    for name in sorted(OF_THE_FIT - ({WEIGHTS} if is_classifier(gp) else set())):
        checks[name](gp)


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
