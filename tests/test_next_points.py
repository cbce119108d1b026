"""`next_points`, against a greedy choice from the dense covariance."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from typer.testing import CliRunner

from scalegp import GPClassifier, GPRegressor, _design, next_points
from scalegp._cli.commands import app
from scalegp.kernels import RBF, Matern
from tests.helpers import FOR_TABLES, held, small, wavy

X, y = wavy(60)
GRID = np.stack(np.meshgrid(*[np.linspace(0, 1.2, 18)] * 2), -1).reshape(-1, 2)
KERNEL = Matern(1.5, 0.3, 1.0)


def removed(covariance, noise, chosen, weights=1.0):
    """The share of the variance that readings at these points take away."""
    cross = covariance[:, chosen]
    inner = cross[chosen] + np.diag(np.broadcast_to(noise, len(covariance))[chosen])
    explained = (cross * np.linalg.solve(inner, cross.T).T).sum(1)
    return (weights * explained).sum() / (weights * covariance.diagonal()).sum()


def greedy(covariance, noise, count, weights=1.0, among=slice(None), cost=1.0):
    left, chosen = covariance.copy(), []
    for _ in range(count):
        totals = left.diagonal() + noise
        gains = np.einsum("t,tc,tc->c", weights * np.ones(len(left)), left, left) / totals
        merits = gains[among] / cost
        merits[chosen] = -1
        chosen.append(int(merits.argmax()))
        left -= np.outer(left[chosen[-1]], left[chosen[-1]]) / totals[chosen[-1]]
    return chosen


def latent(gp, points):
    return gp.predict(points, return_cov=True, latent=True)[1]


@pytest.mark.parametrize("name", [*FOR_TABLES, "state_space"])
def test_chooses_as_the_dense_greedy_rule_does(name):
    rows, points = (
        (X[:, :1], np.linspace(0, 1.5, 90)[:, None]) if name == "state_space" else (X, GRID)
    )
    gp = held(KERNEL, 0.02, small(name), "constant").fit(rows, y)
    covariance = latent(gp, points)
    best = removed(covariance, 0.02, greedy(covariance, 0.02, 8))
    assert removed(covariance, 0.02, next_points(gp, points, 8)) == pytest.approx(best, rel=1e-6)


def test_costs_and_other_targets():
    gp, corner = held(KERNEL, 0.02).fit(X, y), wavy(40, seed=3)[0] / 3
    cost = 1 + 5 * GRID[:, 0]
    weights = np.r_[np.zeros(len(GRID)), np.ones(40)]
    expected = greedy(latent(gp, np.r_[GRID, corner]), 0.02, 5, weights, slice(len(GRID)), cost)
    assert list(next_points(gp, GRID, 5, over=corner, cost=cost)) == expected


def test_the_share_removed_is_that_of_a_fit_to_the_readings():
    gp = held(KERNEL, 0.02).fit(X, y)
    design = _design.choose_points(gp, GRID, 6, None, None, None)
    before = latent(gp, GRID).trace()
    after = latent(gp.partial_fit(GRID[design.positions], np.zeros(6)), GRID).trace()
    assert design.removed[-1] == pytest.approx(1 - after / before)


def test_a_default_model_goes_by_the_error_bars_of_predict():
    rows, values = wavy(150, noise=0.2)
    gp = GPRegressor(error_bars="local").fit(rows, np.exp(1.5 * values))
    covariance = latent(gp, GRID)
    noise = gp.predict(GRID, True)[1] ** 2 - covariance.diagonal()
    best = removed(covariance, noise, greedy(covariance, noise, 8))
    assert gp.transform_ is not None
    assert removed(covariance, noise, next_points(gp, GRID, 8)) > 0.98 * best


def test_a_count_tells_more_where_it_is_high(rng):
    gp = GPRegressor(KERNEL, likelihood="poisson", optimize=False).fit(
        X, rng.poisson(np.exp(1.5 * y))
    )
    covariance, noise = latent(gp, GRID), 1 / gp.predict(GRID)
    best = removed(covariance, noise, greedy(covariance, noise, 8))
    assert removed(covariance, noise, next_points(gp, GRID, 8)) > 0.95 * best


def test_two_classes_go_by_the_probits_information():
    rows, values = wavy(200)
    gp = GPClassifier(Matern(2.5, 0.4, 9.0), optimize=False).fit(rows, values > 0)
    mean, covariance = gp._model._uniform_joint(GRID, "", "")
    spread = 1 + covariance.diagonal()
    z = mean / np.sqrt(spread)
    noise = spread * norm.cdf(z) * norm.sf(z) / norm.pdf(z) ** 2 - covariance.diagonal()
    assert list(next_points(gp, GRID, 6)) == greedy(covariance, noise, 6)


def test_more_classes_are_asked_for_where_they_are_in_doubt():
    rows, values = wavy(200)
    gp = GPClassifier(Matern(2.5, 0.4, 25.0), optimize=False)
    sureness = gp.fit(rows, np.digitize(values, [-0.5, 0.5])).predict_proba(GRID).max(1)
    assert sureness[next_points(gp, GRID, 10)].mean() < sureness.mean() - 0.1


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_threshold_weighs_each_point_by_the_doubt_about_its_side(transform):
    gp = held(KERNEL, 0.02, transform=transform).fit(X, np.exp(y) if transform else y)
    mean, covariance = gp.predict(GRID, return_cov=True, latent=True)
    chance = norm.sf(0.5, mean, np.sqrt(covariance.diagonal()))
    chosen = next_points(gp, GRID, 6, threshold=np.exp(0.5) if transform else 0.5)
    assert list(chosen) == greedy(covariance, 0.02, 6, chance * (1 - chance))


def test_a_threshold_of_a_rate_goes_through_the_link(rng):
    gp = GPRegressor(KERNEL, likelihood="poisson", optimize=False).fit(X, rng.poisson(np.exp(y)))
    assert _design._latent_threshold(gp._model, 3.0) == pytest.approx(np.log(3))


@pytest.mark.parametrize(("lengthscale", "n_rows"), [(0.5, 15), (0.1, 150), (0.04, 850)])
def test_a_short_list_and_rings_lose_little(lengthscale, n_rows, monkeypatch):
    monkeypatch.setattr(_design, "_DENSE_POINTS", 600)
    monkeypatch.setattr(_design, "_SHORT_LIST", 300)
    gp = held(Matern(1.5, lengthscale, 1.0), 0.02).fit(*wavy(n_rows))
    points = wavy(2000, seed=5)[0]
    covariance, is_west = latent(gp, points), points[:, 0] < 0.6
    for weights, over in ((1.0, None), (is_west, points[is_west])):
        best = removed(covariance, 0.02, greedy(covariance, 0.02, 10, weights), weights)
        chosen = next_points(gp, points, 10, over=over)
        assert removed(covariance, 0.02, chosen, weights) > 0.9 * best


@pytest.mark.parametrize(
    ("candidates", "settings", "message"),
    [
        (GRID[:0], {}, "candidates has no rows"),
        (GRID[:2], {}, "2 candidates, too few"),
        (GRID[[0, 1, 2, 1]], {}, "candidates 1 and 3 .* the same point"),
        (GRID[:4], {"cost": [1, 2, 0, 1]}, "candidate 2 .* has 0"),
        (GRID[:4], {"cost": [1, 2]}, "one for each of 4"),
        (GRID, {"over": GRID[:0]}, "over has no rows"),
        (GRID, {"threshold": 1e6}, "no doubt"),
    ],
)
def test_bad_input_is_named(candidates, settings, message):
    with pytest.raises(ValueError, match=message):
        next_points(held(KERNEL, 0.02).fit(X, y), candidates, 3, **settings)


def test_the_command_takes_a_table_or_a_grid(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, ["next", str(model), "-n", "4", *map(str, arguments)])
        assert result.exit_code == 0, result.output
        return pd.read_csv(io.StringIO(result.stdout))

    gp = held(KERNEL, 0.02).fit(pd.DataFrame(X, columns=["east", "north"]), y)
    gp.save(model := tmp_path / "model.sgp")
    table = pd.DataFrame(GRID, columns=["east", "north"])
    table.assign(site=table.index, hours=1 + table.east).to_csv(tmp_path / "sites.csv", index=False)
    printed = run("--candidates", tmp_path / "sites.csv", "--cost", "Hours")
    assert list(printed.site) == list(next_points(gp, table, 4, cost=1 + table.east))
    assert printed.variance_removed.is_monotonic_increasing

    printed = run("--bounds", "0,0,1,1", "--resolution", 0.1, "--plot", tmp_path / "next.png")
    centres = np.stack(np.meshgrid(*[np.arange(0.05, 1, 0.1)] * 2), -1).reshape(-1, 2)
    expected = centres[next_points(gp, pd.DataFrame(centres, columns=list(table)), 4)]
    np.testing.assert_allclose(printed[["east", "north"]], expected)
    assert (tmp_path / "next.png").exists()


def test_a_simulator_that_is_known_to_the_last_digits_still_gets_spread_out_points(rng):
    X, candidates = rng.random((60, 2)), rng.random((500, 2))
    gp = GPRegressor(RBF(3.0, 1e4), noise=1e-12, optimize=False)
    with warnings.catch_warnings(action="ignore"):
        gp.fit(X, X[:, 0] * X[:, 1])
    chosen = candidates[next_points(gp, candidates, 30)]
    assert len(np.unique(chosen, axis=0)) == 30
    assert (np.ptp(chosen, axis=0) > 0.8).all()


def test_a_classifiers_threshold_is_a_chance_as_predict_proba_gives_it(rng):
    x = rng.uniform(-1, 1, (400, 1))
    gp = GPClassifier("matern").fit(x, x[:, 0] + rng.normal(0, 0.3, 400) > 0)
    grid = np.linspace(-1, 1, 201)[:, None]
    chosen = grid[next_points(gp, grid, 1, threshold=0.8)]
    assert gp.predict_proba(chosen)[0, 1] == pytest.approx(0.8, abs=0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        next_points(gp, grid, 1, threshold=50)
