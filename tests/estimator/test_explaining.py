import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from scalegp import GPClassifier, GPRegressor, load
from scalegp.kernels import RBF, Linear, Matern
from tests.helpers import held, small, wavy
from tests.tables.shops import EFFECTS, TOWNS, shops

X, y = wavy(60)


def test_shares_of_the_ishigami_function(rng):
    X = rng.uniform(-np.pi, np.pi, (500, 4))
    y = np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2
    shares = GPRegressor(RBF()).fit(X, y).feature_importances_
    # Sobol's indices are 0.314 and 0.442, and the first and third columns split 0.244.
    np.testing.assert_allclose(shares, [0.436, 0.442, 0.122, 0], atol=0.04)
    assert shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("rho", [0.0, 0.8, 1.0])
@pytest.mark.parametrize("backend", ["exact", "vfe"])
def test_correlated_columns_share_their_credit(rho, backend, rng):
    """For x0 + x2, where x1 only goes with x0 (Owen and Prieur, 2017)."""
    X = rng.normal(size=(1000, 3))
    X[:, 1] = rho * X[:, 0] + np.sqrt(1 - rho**2) * X[:, 1]
    gp = held(Linear(1.0), 0.01, small(backend)).fit(X, X[:, 0] + X[:, 2])
    expected = [0.5 - rho**2 / 4, rho**2 / 4, 0.5]
    np.testing.assert_allclose(gp.feature_importances_, expected, atol=0.05)


def test_shares_at_the_edges(rng):
    with pytest.raises(NotFittedError):
        GPRegressor().feature_importances_  # noqa: B018
    assert held(RBF(), 0.1).fit(X[:1], y[:1]).feature_importances_.tolist() == [0.5, 0.5]
    assert GPClassifier(RBF()).fit(X, X[:, 1] > 0.5).feature_importances_[1] > 0.95
    gp = held(RBF(0.3), 0.1).fit(X, y)
    before = gp.feature_importances_
    gp.feature_importances_[:] = 0
    assert (gp.feature_importances_ == before).all()
    more = rng.uniform(size=(300, 2))
    assert gp.partial_fit(more, 9 * more[:, 1]).feature_importances_[1] > before[1] + 0.3


def test_a_saved_model_explains_alike(name, tmp_path):
    gp = held(Matern(1.5, 0.4, 1.0), 0.01, small(name)).fit(X, y)
    gp.save(tmp_path / "model")
    for again in (load(tmp_path / "model"), pickle.loads(pickle.dumps(gp))):
        np.testing.assert_allclose(again.feature_importances_, gp.feature_importances_, atol=1e-9)
        pd.testing.assert_frame_equal(again.effects(1), gp.effects(1))


@pytest.mark.parametrize("transform", [None, "log"])
def test_an_effect_is_the_average_prediction_with_the_spread_of_draws(transform):
    gp = held(RBF(0.4, 1.0), 0.01, transform=transform).fit(X, np.exp(y))
    effect = gp.effects(0)
    assert effect.index[[0, -1]].tolist() == pytest.approx([X[:, 0].min(), X[:, 0].max()])
    for value, (mean, std) in effect.iloc[::20].iterrows():
        rows = np.c_[np.full(len(X), value), X[:, 1]]
        draws = gp.sample_y(rows, 4000, latent=True)
        assert mean == pytest.approx(gp.predict(rows).mean())
        assert std == pytest.approx((np.exp(draws) if transform else draws).mean(0).std(), rel=0.05)


def test_effects_of_a_table_go_by_its_levels_and_dates():
    table, sales = shops(300)
    gp = GPRegressor(Matern(2.5)).fit(table, sales)
    towns, days = gp.effects("town"), gp.effects("day")
    assert np.ptp(towns.loc[TOWNS, "mean"] - EFFECTS) < 0.2 * np.ptp(EFFECTS)
    assert (days.index[0], days.index[-1]) == (table.day.min(), table.day.max())
    assert days["mean"].iloc[-1] - days["mean"].iloc[0] == pytest.approx(1, abs=0.3)
    figure = gp.plot_effects()
    assert [ax.get_title().split(":")[0] for ax in figure.axes] == ["town", "size", "day"]
    assert f"importance {gp.feature_importances_[1]:.1%}" in gp.summary()
    plt.close(figure)
    with pytest.raises(ValueError, match="'price' is not a column"):
        gp.effects("price")


def test_the_made_up_rows_of_a_file_hold_no_value_of_a_real_one(rng):
    X = rng.uniform(size=(200, 2))
    gp = GPRegressor("matern", backend="rff").fit(X, X.sum(1) + rng.normal(0, 0.1, 200))
    background = gp._model.saved_record.background
    assert not np.isclose(background[:, None], X, rtol=0, atol=1e-10).any()
    assert background.std(0) == pytest.approx(X.std(0), rel=0.05)


def test_each_of_several_outputs_is_explained(rng):
    X = rng.uniform(size=(120, 3))
    functions = X @ [[1, 2, 0], [0, -1, 0], [0, 0, 1]]
    noises = rng.normal(0, 0.02, (120, 3)) @ [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    Y = pd.DataFrame(functions + noises, columns=[*"abc"])
    gp = GPRegressor(RBF()).fit(X, Y)
    assert [sorted(group.outputs) for group in gp._model.groups] == [[0, 1]]
    expected = [[1, 0, 0], [0.8, 0.2, 0], [0, 0, 1]]
    np.testing.assert_allclose(gp.feature_importances_, expected, atol=0.05)
    effects = gp.effects(1)
    pd.testing.assert_frame_equal(effects["c"], GPRegressor(RBF()).fit(X, Y.c).effects(1))
    slope, _ = np.polyfit(effects["b"].index, effects["b"]["mean"], 1)
    assert slope == pytest.approx(-1, abs=0.03)
    rows = np.c_[X[:, 0], np.full(120, effects["b"].index[0]), X[:, 2]]
    averages = gp.sample_y(rows, 2000, latent=True)[:, 1].mean(0)
    assert effects["b"]["std"].iloc[0] == pytest.approx(averages.std(), rel=0.1)
    figure = gp.plot_effects([1], output="b")
    assert figure.axes[0].get_ylabel() == "b"
    assert figure.axes[0].lines[0].get_ydata().tolist() == effects["b"]["mean"].tolist()
    plt.close(figure)
    with pytest.raises(ValueError, match=r"output must be one of \['a', 'b', 'c'\]"):
        gp.plot_effects()


def test_principal_components_are_explained_without_their_rows(rng, tmp_path):
    angles = np.linspace(0, np.pi / 2, 20)
    Y = X @ [np.cos(angles), np.sin(angles)] + rng.normal(0, 0.02, (60, 20))
    GPRegressor(RBF(), backend=small("vfe")).fit(X, Y).save(tmp_path / "model")
    variances = X.var(0) * np.c_[np.cos(angles), np.sin(angles)] ** 2
    expected = variances / variances.sum(1, keepdims=True)
    np.testing.assert_allclose(load(tmp_path / "model").feature_importances_, expected, atol=0.05)
