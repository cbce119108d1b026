"""Adding a few rows to a large Vecchia model."""

import copy

import numpy as np
import pytest

from scalegp import load
from scalegp.backends import Vecchia
from scalegp.backends._vecchia.neighbours import Neighbourhood
from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, wavy

X, y = wavy(6400)
AMONG = 0.1 + 0.8 * wavy(20, seed=1)[0]


def model(mean="zero", **more):
    return held(Matern(1.5, 0.3, 1.0), 0.01, Vecchia(n_predict_neighbors=40, **more), mean)


def test_single_rows_build_no_large_tree_and_give_the_whole_fits_answers(monkeypatch):
    gp, whole = model().fit(X[:6000], y[:6000]), model().fit(X, y)
    earlier = copy.copy(gp)
    before = earlier.predict(AMONG)
    with monkeypatch.context() as patch:
        patch.setattr(Neighbourhood, "__init__", None)
        for row in range(6000, 6300):
            gp.partial_fit(X[row : row + 1], y[row : row + 1])
        gp.partial_fit(X[6300:], y[6300:])
        quick = gp.predict(AMONG, True)
    assert len(gp._model.posterior._runs) <= 3
    assert_agree(quick, whole.predict(AMONG, True), 1e-9)
    assert np.abs(quick[0] - before).max() > 5e-3
    assert gp.log_evidence_ == pytest.approx(whole.log_evidence_, rel=0.01)
    assert (earlier.predict(AMONG) == before).all()


def test_the_quick_answers_are_those_of_the_one_tree(tmp_path):
    points = np.r_[AMONG, [[1.5, 1.5]]]
    gp = model("constant", n_gap_neighbors=80, blend=True).fit(X[:6000], y[:6000])
    gp.partial_fit(X[6000:], y[6000:])
    one_by_one = np.hstack([gp.predict(point[None], True) for point in points])
    mean, covariance = gp.predict(points, return_cov=True)
    assert_agree(one_by_one, [mean, np.sqrt(covariance.diagonal())], 1e-9)
    gp.save(tmp_path / "model.sgp")
    assert_agree(load(tmp_path / "model.sgp").predict(points, True), one_by_one, 1e-9)
    assert len(gp.loo().residuals) == len(X)


def test_repeats_of_an_input_are_still_pooled():
    gp = model().fit(X, y).partial_fit(np.tile(X[0], (50, 1)), y[:50])
    whole = model().fit(np.r_[X, np.tile(X[0], (50, 1))], np.r_[y, y[:50]])
    assert_agree(gp.predict(X[:1], True), whole.predict(X[:1], True), 1e-6)
