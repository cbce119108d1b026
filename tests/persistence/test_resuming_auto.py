"""A fit with `backend="auto"` that tries several backends resumes like any other."""

from scalegp import GPRegressor
from scalegp.backends import SVGP, Vecchia
from scalegp.kernels import RBF
from tests.helpers import wavy
from tests.persistence.test_checkpoints import assert_resumes


def test_the_contest_between_vecchia_and_svgp_resumes(monkeypatch, tmp_path):
    # Few inducing points, for speed. They are enough for this function, so both backends train.
    monkeypatch.setitem(SVGP.__init__.__kwdefaults__, "n_inducing", 20)
    monkeypatch.setitem(Vecchia.__init__.__kwdefaults__, "n_predict_neighbors", 240)
    model = GPRegressor(RBF())
    assert_resumes(model, wavy(3200, noise=0.5), monkeypatch, tmp_path / "fit")
    assert "held-out training rows" in model.summary()
