import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from scalegp import GPRegressor, compare, diagnose
from scalegp.backends import RFF, VFE, Vecchia
from scalegp.kernels import RBF, Linear
from tests.helpers import held, small, wavy

X, y = wavy(400)
KERNEL = RBF(0.3, 1.0)


def test_a_sound_model_passes(name):
    frame = pd.DataFrame(X, columns=["a", "b"])
    backend = {"rff": RFF(n_features=600), "vecchia": Vecchia()}.get(name, small(name))
    found = diagnose(held(KERNEL, 0.01, backend).fit(frame, y), frame, y)
    assert found.ok, found
    assert len(found.plot().axes) == (2 if name == "exact" else 4)
    plt.close("all")


@pytest.mark.filterwarnings("ignore:The fit is flat")
@pytest.mark.parametrize(
    ("kernel", "backend", "topic", "words"),
    [
        (RBF(1e-3, 1.0), "exact", "length scales", "too short"),
        (RBF(100.0, 1.0), "exact", "length scales", "too long"),
        (KERNEL, VFE(n_inducing=5), "against exact", "Raise n_inducing"),
        (KERNEL, VFE(n_inducing=5), "size", "Doubling n_inducing"),
        (KERNEL, Vecchia(n_predict_neighbors=2), "size", "Doubling n_predict_neighbors"),
        (KERNEL, RFF(n_features=10), "starvation", "starved"),
        (KERNEL, RFF(n_features=10), "seeds", "steady"),
    ],
)
def test_each_fault_is_found(kernel, backend, topic, words):
    found = diagnose(held(kernel, 0.01, backend).fit(X, y), X, y)
    assert not found.findings[topic].ok
    assert words in " ".join(str(found).split())


def test_numbers_equal_their_dense_formulas():
    gp = held(KERNEL, 0.01, VFE(n_inducing=30)).fit(X, y)
    findings, K, Z, identity = (
        diagnose(gp, X, y).findings,
        KERNEL(X),
        gp.backend_.inducing,
        np.eye(400),
    )
    spectrum, bounds = findings["spectrum"].numbers, findings["bounds"].numbers
    assert spectrum["condition_number"] == pytest.approx(np.linalg.cond(K + 0.01 * identity))
    assert spectrum["effective_dimension"] == pytest.approx(
        np.linalg.solve(K + 0.01 * identity, K).trace()
    )
    Q = KERNEL(X, Z) @ np.linalg.solve(KERNEL(Z), KERNEL(Z, X))
    misfit = y @ np.linalg.solve(Q + (0.01 + (K - Q).trace()) * identity, y)
    upper = -(np.linalg.slogdet(2 * np.pi * (Q + 0.01 * identity))[1] + misfit) / 2
    assert bounds["upper"] == pytest.approx(upper, abs=1e-2)
    assert bounds["lower"] < held(KERNEL, 0.01).fit(X, y).log_evidence_ < bounds["upper"]


def test_compare_scores_each_backend_and_says_why_one_cannot_run():
    model = GPRegressor(RBF() + Linear())
    table = compare(X, y, ["exact", VFE(n_inducing=4), "rff"], model=model)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
    assert table.loc["exact", "nll"] == pytest.approx(
        model.fit(X_train, y_train).evaluate(X_test, y_test).nll
    )
    assert table.loc["VFE(n_inducing=4)", "nll"] > table.loc["exact", "nll"]
    assert "spectral density" in table.loc["rff", "note"]
