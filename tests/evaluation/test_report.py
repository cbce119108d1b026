import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm, sem

from scalegp._validation.tally import Scored, report_of, tally
from scalegp.kernels import RBF
from scalegp.likelihoods._predictive import GaussianPredictive
from tests.helpers import held, wavy


def score_gaussian(y, mean, std):
    predictive = GaussianPredictive(mean, std**2, 0.0)
    scored = Scored.of(y, predictive, predictive.log_density(y))
    return report_of(tally(scored, y, [], y[0]), [], calibrated=False)


def test_scores_equal_their_definitions():
    y, mean, std = np.array([0.0, 5.0, -1.0]), np.array([0.5, 1.0, -1.2]), np.array([1, 1.5, 0.3])
    report = score_gaussian(y, mean, std)
    lower, upper = norm.interval(0.95, mean, std)
    crps = [
        quad(lambda t, d=d: d.cdf(t) ** 2, -30, v)[0] + quad(lambda t, d=d: d.sf(t) ** 2, v, 30)[0]
        for v, d in zip(y, map(norm, mean, std), strict=True)
    ]
    misses = (lower - y).clip(0) + (y - upper).clip(0)
    assert report.rmse == pytest.approx(np.sqrt((0.25 + 16 + 0.04) / 3))
    assert report.mae == pytest.approx(4.7 / 3)
    assert report.r2 == pytest.approx(1 - report.rmse**2 / y.var())
    assert report.nll == pytest.approx(-norm.logpdf(y, mean, std).mean())
    assert report.crps == pytest.approx(np.mean(crps))
    assert report.coverage == pytest.approx(2 / 3)
    assert report.interval_score == pytest.approx(np.mean(upper - lower + 40 * misses))
    assert report.standard_errors["crps"] == pytest.approx(sem(crps))
    assert (3 * report.pit == np.histogram(norm.cdf(y, mean, std), 20, (0, 1))[0]).all()


@pytest.mark.parametrize(
    ("std", "words"), [(1, "well calibrated"), (0.6, "too narrow"), (1.6, "wider than")]
)
def test_verdict(std, words, rng):
    report = score_gaussian(rng.standard_normal(2000), np.zeros(2000), np.full(2000, std))
    assert words in report.verdict
    assert words in " ".join(str(report).split())
    assert json.loads(json.dumps(report.to_dict()))["verdict"] == report.verdict


def test_plot_draws_the_curve(rng):
    report = score_gaussian(rng.standard_normal(500), np.zeros(500), np.ones(500))
    figure = report.plot()
    assert (figure.axes[0].lines[-1].get_ydata() == report.observed).all()
    np.testing.assert_allclose(report.observed, report.levels, atol=0.06)
    plt.close(figure)


def test_groups_show_where_the_intervals_fail(rng):
    gp, (X, y) = held(RBF(0.4, 1.0), 0.016).fit(*wavy(300)), wavy(4000, seed=1)
    corner = (X > 0.75).all(1)
    y += 0.4 * corner * rng.standard_normal(4000)
    report, (lower, upper) = gp.evaluate(X, y), gp.predict_interval(X)
    assert [group.by for group in report.groups] == ["spread"] * 5 + ["region"] * 8
    assert "the group 'x0 > " in report.verdict
    labelled = gp.evaluate(X, y, groups=np.where(corner, "$corner$", "rest"))
    first, inside = labelled.groups[0], ((lower <= y) & (y <= upper))[corner]
    assert (first.label, first.n_rows, first.coverage) == ("$corner$", corner.sum(), inside.mean())
    assert first.standard_error == pytest.approx(sem(inside, ddof=0))
    with pytest.raises(ValueError, match="one label for each of the 4000 rows"):
        gp.evaluate(X, y, groups="town")
