"""Resuming an interrupted fit, and starting warm."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from scalegp import GPRegressor, load
from scalegp._runtime import progress
from scalegp._runtime.memory import TooLargeError
from scalegp.backends import SVGP
from scalegp.backends._vecchia import backend as _vecchia
from scalegp.kernels import RBF, Matern
from tests.helpers import assert_agree, small, wavy

X, y = wavy(700)


class Steps:
    """Counts the steps that are really computed, and can press Ctrl-C after one."""

    def __init__(self, monkeypatch):
        self.count, self.stop_at, flush = 0, None, progress.Checkpoint.flush

        def flush_each_time(instance):
            self.count += 1
            if self.count == self.stop_at:
                flush(instance)
                raise KeyboardInterrupt

        monkeypatch.setattr(progress.Checkpoint, "flush", flush_each_time)


def assert_resumes(model, rows, monkeypatch, path):
    steps = Steps(monkeypatch)
    whole = model.set_params(checkpoint=path).fit(*rows)
    expected, history, total = whole.predict(X, True), whole.history_, steps.count
    for stop in (total // 2, total - 2):
        path.unlink(missing_ok=True)
        steps.count, steps.stop_at = 0, stop
        with pytest.raises(KeyboardInterrupt):
            model.fit(*rows)
        steps.count, steps.stop_at = 0, None
        assert_agree(model.fit(*rows).predict(X, True), expected, 0)
        assert (model.history_ == history).all()
        assert steps.count == total - stop


def test_an_interrupted_fit_resumes_to_the_same_result(name, monkeypatch, tmp_path):
    assert_resumes(
        GPRegressor(Matern(), backend=small(name)), (X, y), monkeypatch, tmp_path / "fit"
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t"])
def test_minibatches_and_the_last_pass_resume(likelihood, monkeypatch, tmp_path):
    model = GPRegressor(RBF(), backend=SVGP(n_inducing=20, batch_size=200), likelihood=likelihood)
    assert_resumes(
        model, wavy(160_000 if likelihood == "gaussian" else 2000), monkeypatch, tmp_path / "fit"
    )


def test_another_fits_checkpoint_is_refused_and_left_whole(tmp_path):
    gp = GPRegressor(checkpoint=tmp_path / "fit").fit(X[:50], y[:50])
    kept, changed = (tmp_path / "fit").read_bytes(), np.r_[y[:49], np.nextafter(y[49], 9)]
    for rows in ((X[:50], changed), (X[49::-1], y[49::-1])):
        with pytest.raises(ValueError, match=r"other data\. It is left as it is"):
            gp.fit(*rows)
    with pytest.raises(ValueError, match="other settings"):
        gp.set_params(mean="linear").fit(X[:50], y[:50])
    with pytest.raises(ValueError, match="a checkpoint, not a model"):
        load(tmp_path / "fit")
    gp.save(tmp_path / "model.sgp")
    with pytest.raises(ValueError, match="not a checkpoint"):
        gp.set_params(checkpoint=tmp_path / "model.sgp").fit(X[:50], y[:50])
    assert (tmp_path / "fit").read_bytes() == kept
    assert load(tmp_path / "model.sgp").noise_ == gp.noise_


def test_a_warm_start_begins_where_the_last_fit_ended(name):
    kernel = Matern(rotation="learn")
    warm = GPRegressor(kernel, backend=small(name), warm_start=True).fit(X[:690], y[:690])
    rotation, cold = warm.kernel_.rotation, GPRegressor(kernel, backend=small(name)).fit(X, y)
    warm.fit(X, y)
    assert warm.log_evidence_ > cold.log_evidence_ - 5
    assert not np.array_equal(warm.kernel_.rotation, rotation)
    if name == "exact":
        assert warm.history_[0] > cold.history_[0] + 50
        assert len(warm.history_) < len(cold.history_)
    assert isinstance(warm.set_params(kernel=RBF()).fit(X[:60], y[:60]).kernel_, RBF)


def test_auto_resumes_with_less_memory_and_keeps_to_that_way(monkeypatch, tmp_path):
    rows = wavy(4000)
    gp = GPRegressor(Matern(1.5, 0.5, 1.0), optimize=False, checkpoint=tmp_path / "fit")
    steps = Steps(monkeypatch)
    steps.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        gp.fit(*rows)
    monkeypatch.undo()

    def no_room(problem):
        raise TooLargeError

    monkeypatch.setattr(_vecchia, "require_room", no_room)
    expected = clone(gp).set_params(checkpoint=None).fit(*rows).predict(X, True)
    assert_agree(gp.fit(*rows).predict(X, True), expected, 0)
    monkeypatch.undo()
    assert "too many to hold" in gp.fit(*rows).summary()


def test_each_fold_keeps_a_checkpoint_of_its_own(tmp_path):
    gp = GPRegressor(RBF(), checkpoint=tmp_path / "fit")
    expected = cross_val_score(GPRegressor(RBF()), X[:90], y[:90], cv=3)
    for _ in range(2):
        assert_agree(cross_val_score(gp, X[:90], y[:90], cv=3, error_score="raise"), expected, 0)
        assert len(list(tmp_path.iterdir())) == 3
    gp.fit(X[:90], y[:90])
    assert (tmp_path / "fit").exists()


def test_a_table_in_the_way_is_left_alone_and_nobody_is_told_to_delete_it(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=r"not a checkpoint.*another path") as refusal:
        GPRegressor(checkpoint=tmp_path / "table.csv").fit(X[:20], y[:20])
    assert "delete" not in str(refusal.value).lower().replace(str(tmp_path).lower(), "")
    assert (tmp_path / "table.csv").read_text() == "a,b\n1,2\n"


def test_a_saved_model_holds_no_path(tmp_path):
    path = tmp_path / "confidential.checkpoint"
    GPRegressor(checkpoint=path).fit(X[:30], y[:30]).save(tmp_path / "model.sgp")
    assert b"confidential" not in (tmp_path / "model.sgp").read_bytes()
    assert load(tmp_path / "model.sgp").checkpoint is None
