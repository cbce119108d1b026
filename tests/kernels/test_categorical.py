import numpy as np
import pandas as pd
import pytest

from scalegp import GPRegressor
from scalegp.backends import Vecchia
from scalegp.kernels import RBF, Categorical
from tests import oracles
from tests.helpers import assert_agree, held, small

rng = np.random.default_rng(0)
LEVELS = rng.integers(5, size=150)
X = np.c_[rng.uniform(size=150), LEVELS]
y = np.sin(4 * X[:, 0]) + np.array([0, 1, -1, 0.5, 2])[LEVELS] + 0.1 * rng.standard_normal(150)
TABLE = pd.DataFrame({"x": X[:, 0], "soil": np.array([*"abcde"])[LEVELS]})


def of_x(A, B):
    return np.exp(-((A[:, :1] - B[:, 0]) ** 2) / (2 * 0.3**2))


def of_levels(A, B):
    return 2.0 * np.exp(-1.0 * (A[:, 1:] != B[:, 1]) / 0.7)


def test_the_matrix_is_the_overlap_kernel():
    labels = pd.DataFrame({"soil": ["clay", "sand", "clay"], "use": ["wood", "wood", "field"]})
    differences = np.array([[0, 1, 0.5], [1, 0, 1.5], [0.5, 1.5, 0]])
    assert_agree(Categorical([1.0, 2.0], 3.0)(labels), 3 * np.exp(-differences), 1e-12)


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=150, n_predict_neighbors=150)])
@pytest.mark.parametrize("combine", [np.add, np.multiply])
def test_sums_and_products_match_the_dense_formula_at_old_and_new_levels(combine, backend):
    def dense(A, B=None):
        B = A if B is None else B
        return combine(of_x(A, B), of_levels(A, B))

    parts = RBF(0.3, 1.0), Categorical(0.7, 2.0)
    kernel = parts[0] + parts[1] if combine is np.add else parts[0] * parts[1]
    gp = held(kernel, 0.01, backend).fit(TABLE, y)
    queries = pd.DataFrame({"x": [0.2, 0.5, 0.9], "soil": ["a", "e", "new"]})
    mean, covariance, evidence = oracles.exact(dense, X, y, 0.01, np.c_[queries.x, [0, 4, 9]])
    expected = mean, np.sqrt(covariance.diagonal())
    with pytest.warns(UserWarning, match="new level"):
        assert_agree(gp.predict(queries, True, latent=True), expected, 1e-6)
    assert gp.log_evidence_ == pytest.approx(evidence)


def test_each_backend_learns_it(name):
    gp = GPRegressor(RBF() + Categorical(), backend=small(name)).fit(TABLE[:110], y[:110])
    assert gp.evaluate(TABLE[110:], y[110:]).rmse < 0.14
