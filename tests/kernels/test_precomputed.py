import numpy as np
import onnxruntime
import pandas as pd
import pytest

from scalegp import GPClassifier, GPRegressor, load
from scalegp.backends import VFE, Vecchia
from scalegp.kernels import RBF, Precomputed
from tests.helpers import assert_agree, held

# Labels that differ only in their case are different molecules.
LABELS = np.array([f"{letter}{number}" for letter in "Cc" for number in range(20)])
PLACES = np.random.default_rng(0).uniform(0, 6, 40)
TABLE = pd.DataFrame(np.exp(-abs(PLACES[:, None] - PLACES)), LABELS, LABELS)
X = pd.DataFrame({"dose": np.random.default_rng(1).uniform(size=40), "molecule": LABELS})
y = np.sin(PLACES) + X.dose.to_numpy()
KERNEL = Precomputed(TABLE[LABELS[::-1]], 2.0, columns="molecule") * RBF(0.7, 1.0)


@pytest.mark.parametrize("backend", ["exact", Vecchia(n_neighbors=30, n_predict_neighbors=30)])
def test_new_levels_follow_the_dense_formula(backend, tmp_path):
    K = 2 * TABLE.to_numpy() * np.exp(-(np.subtract.outer(*[X.dose.to_numpy()] * 2) ** 2) / 0.98)
    gains = np.linalg.solve(K[:30, :30] + 0.01 * np.eye(30), K[:30]).T
    expected = gains @ y[:30], np.sqrt((K - gains @ K[:30]).diagonal())
    gp = held(KERNEL, 0.01, backend).fit(X[:30], y[:30])
    gp.save(tmp_path / "model")
    again = load(tmp_path / "model")
    for one in (gp, again):
        assert_agree(one.predict(X, True, latent=True), expected, 1e-6)
    assert "Precomputed(matrix=<40 x 40>" in again.summary()
    assert_agree(again.kernel_.k1(LABELS[:3], LABELS), 2 * TABLE[:3], 1e-12)


@pytest.mark.parametrize("backend", ["auto", VFE(n_inducing=25)])
def test_it_is_learned_and_takes_more_rows(backend):
    gp = GPRegressor(Precomputed(TABLE.to_numpy(), columns=1) + RBF(), backend=backend)
    numbered = np.c_[X.dose, np.arange(40)]
    gp.fit(numbered[:30], y[:30]).partial_fit(numbered[30:33], y[30:33])
    assert gp.score(numbered[33:], y[33:]) > 0.8
    assert gp.feature_importances_[1] > 0.6


def test_classes_outputs_and_export(tmp_path):
    kernel = Precomputed(TABLE, columns="molecule")
    assert GPClassifier(kernel).fit(X[:30], PLACES[:30] > 3).score(X[30:], PLACES[30:] > 3) > 0.85
    both = np.c_[np.sin(PLACES), np.cos(PLACES)]
    assert GPRegressor(kernel).fit(X[:30], both[:30]).score(X[30:], both[30:]) > 0.8
    gp = held(KERNEL, 0.01).fit(X[:30], y[:30])
    gp.export(tmp_path / "model.onnx")
    cells = np.c_[X.dose, gp.effects("molecule").index.get_indexer(LABELS)]
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": cells})
    assert_agree(found, gp.predict(X, True), 1e-8)


@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        (1 - TABLE, "Precomputed's matrix is not positive semi-definite"),
        (TABLE.drop(index="C3", columns="C3"), "'molecule'.*lacks the level 'C3'"),
        (TABLE.drop(columns="C3"), r"See to \['C3'\]"),
        (TABLE * np.triu(np.ones(40)), "symmetric"),
    ],
)
def test_bad_tables_are_refused(matrix, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(Precomputed(matrix, columns="molecule")).fit(X, y)


@pytest.mark.parametrize(("label", "words"), [("N7", "'N7'"), (None, "''")])
def test_a_later_level_that_the_table_lacks_is_refused(label, words):
    with pytest.raises(ValueError, match=f"lacks the level {words}"):
        held(KERNEL, 0.01).fit(X, y).predict(X[:1].assign(molecule=[label]))
