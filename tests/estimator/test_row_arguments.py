"""What `noise_var` and `exposure` mean where they are left out."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score

from scalegp import GPRegressor, load
from scalegp.kernels import Matern
from scalegp.sources import Parquet
from tests.helpers import assert_agree, held, small, wavy

KERNEL = Matern(1.5, 0.4, 1.0)
(X, y), (POINTS, VALUES) = wavy(60), wavy(40, seed=1)
KNOWN = np.linspace(0.1, 0.5, 60)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_third_argument_must_be_named(method):
    with pytest.raises(TypeError, match="positional"):
        getattr(GPRegressor(), method)(X, y, np.ones(60))


def test_new_rows_have_the_mean_known_noise(name, tmp_path):
    held(KERNEL, 0.02, small(name)).fit(X, y, noise_var=KNOWN).save(tmp_path / "model.sgp")
    gp, twin = load(tmp_path / "model.sgp"), load(tmp_path / "model.sgp")
    latent_variance = gp.predict(POINTS, True, latent=True)[1] ** 2
    assert_agree(gp.predict(POINTS, True)[1] ** 2, latent_variance + 0.32, 1e-9)
    assert_agree(gp.predict(POINTS, True, noise_var=0)[1] ** 2, latent_variance + 0.02, 1e-9)

    def answers(gp, **given):
        found = [gp.predict(POINTS, return_cov=True, **given)[1], gp.sample_y(POINTS, **given)]
        found += [gp.evaluate(POINTS, VALUES, **given).nll]
        found += gp.calibrate(POINTS, VALUES, **given).predict_interval(X, 0.8, **given)
        with pytest.warns(UserWarning, match="cleared the calibration"):
            found += gp.partial_fit(POINTS, VALUES, **given).predict(X, True)
        return np.concatenate([np.ravel(one) for one in found])

    assert_agree(answers(gp), answers(twin, noise_var=0.3), 1e-8)


def test_rows_from_a_file_have_it_too(tmp_path):
    table = pd.DataFrame(POINTS, columns=["a", "b"])
    table.assign(t=VALUES).to_parquet(tmp_path / "rows.parquet")
    gp = held(KERNEL, 0.02).fit(pd.DataFrame(X, columns=["a", "b"]), y, noise_var=KNOWN)
    expected = gp.evaluate(table, VALUES, noise_var=0.3).nll
    assert gp.evaluate(Parquet(tmp_path / "rows.parquet", "t")).nll == pytest.approx(expected)


def test_each_output_has_its_own():
    known = np.c_[KNOWN, 2 * KNOWN]
    gp = GPRegressor(Matern()).fit(X, np.c_[y, X[:, 0] - y], noise_var=known)
    added = gp.predict(POINTS, True)[1] ** 2 - gp.predict(POINTS, True, noise_var=0)[1] ** 2
    assert_agree(added, np.tile([0.3, 0.6], (40, 1)), 1e-9)


def test_scores_need_the_exposure_that_the_fit_had(rng):
    hours = rng.uniform(20, 90, 60)
    calls = rng.poisson(hours * np.exp(y))
    gp = held(KERNEL, None, mean="constant", likelihood="poisson").fit(X, calls, exposure=hours)
    for method in (gp.evaluate, gp.score, gp.calibrate):
        with pytest.raises(ValueError, match="fitted with exposure="):
            method(X, calls)
    assert gp.score(X, calls, exposure=hours) == pytest.approx(
        r2_score(calls, hours * gp.predict(X))
    )
    with sklearn.config_context(enable_metadata_routing=True):
        gp.set_fit_request(exposure=True).set_score_request(exposure=True)
        assert cross_val_score(gp, X, calls, cv=3, params={"exposure": hours}).min() > 0.7
    assert gp.fit(X, calls).score(X, calls) > 0.5
