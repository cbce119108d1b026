"""Every kind of observation works with every method, on every family of backends.

The oracle is a refit with the hyperparameters held. `python -m tests.test_one_model` writes the
manual's table, each of whose cells is one of these tests.
"""

import pickle
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.base import clone

from benchmarks.output import table, write_block
from scalegp import GPClassifier, GPRegressor, load
from scalegp.backends import FITC, SVGP, Exact, Vecchia
from scalegp.kernels import Matern
from scalegp.likelihoods import Binomial, Gamma, NegativeBinomial, Poisson, StudentT, Tweedie
from tests.extending.acme.acme_gp import Laplace
from tests.helpers import ROOT, assert_agree
from tests.likelihoods.test_minibatches import drawn

PAGE = ROOT / "docs" / "likelihoods.md"
N_ROWS = 90
KERNEL = Matern(2.5, 1.5, 1.0)
POINTS = np.linspace(0, 6, 13)[:, None]
BACKENDS = {
    "exact": Exact(),
    "vecchia": Vecchia(n_neighbors=30, n_predict_neighbors=60),
    "fitc": FITC(inducing=POINTS),
    "svgp": SVGP(inducing=POINTS, batch_size=32),
}


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    extras: dict

    def take(self, rows):
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Data(self.X[rows], self.y[rows], extras)

    def call(self, method, **more):
        return method(self.X, self.y, **self.extras, **more)


def with_exposure(likelihood):
    def draw(f, rng):
        exposure = rng.integers(2, 9, len(f)).astype(float)
        return drawn(likelihood, f, exposure, rng), {"exposure": exposure}

    return {"likelihood": likelihood}, draw


def noisy(f, rng):
    return f + 0.3 * rng.standard_normal(len(f))


def censored(f, rng):
    y = noisy(f, rng)
    return y.clip(-0.6, 0.9), {"censored": 1 * (y > 0.9) - 1 * (y < -0.6)}


def classes(count):
    def draw(f, rng):
        scores = np.outer(2 * f, np.linspace(-1, 1, count)) + rng.gumbel(size=(len(f), count))
        return scores.argmax(1), {}

    return None, draw


# The regressor's arguments, or None for a classifier; and y with its extras, given f.
KINDS = {
    "Gaussian noise": ({"noise": 0.09}, lambda f, rng: (noisy(f, rng), {})),
    "Known noises": (
        {"noise": 0.04},
        lambda f, rng: (noisy(f, rng), {"noise_var": rng.uniform(0, 0.1, len(f))}),
    ),
    "Censored rows": ({"noise": 0.09}, censored),
    "A log transform": (
        {"noise": 0.09, "transform": "log"},
        lambda f, rng: (np.exp(noisy(f, rng)), {}),
    ),
    "Zeros under a transform": (
        {"noise": 0.09, "transform": "sqrt"},
        lambda f, rng: (noisy(f + 0.4, rng).clip(0) ** 2, {}),
    ),
    "`student_t`": (
        {"noise": 0.09, "likelihood": StudentT(5.0)},
        lambda f, rng: (f + 0.3 * rng.standard_t(5, len(f)), {}),
    ),
    "`poisson`": with_exposure(Poisson()),
    "`negative_binomial`": with_exposure(NegativeBinomial(4.0)),
    "`binomial`": with_exposure(Binomial()),
    "`gamma`": with_exposure(Gamma(4.0)),
    "`tweedie`": with_exposure(Tweedie(1.5, 1.0)),
    "A likelihood of your own": (
        {"likelihood": Laplace(scale=0.3)},
        lambda f, rng: (rng.laplace(f, 0.3), {}),
    ),
    "Two classes": classes(2),
    "Three classes": classes(3),
}


def data(kind, n_rows=N_ROWS, seed=0, amplitude=1):
    """A tenth of the inputs come twice, so that they are pooled."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 6, (n_rows, 1))
    X[::10] = X[1::10]
    return Data(X, *KINDS[kind][1](amplitude * np.sin(X[:, 0]), rng))


def model(kind, backend, kernel=KERNEL):
    settings = KINDS[kind][0]
    estimator = GPClassifier if settings is None else GPRegressor
    return estimator(kernel, backend=backend, mean="zero", optimize=False, **settings or {})


def loss(report):
    return report.log_loss if hasattr(report, "log_loss") else report.nll


def loss_on(gp, rows):
    """That of `evaluate`, whose other scores take long where quantiles must be searched for."""
    if "exposure" in rows.extras or isinstance(getattr(gp, "likelihood", None), Laplace):
        return -gp.predict_distribution(rows.X, **rows.extras).logpdf(rows.y).mean()
    return loss(rows.call(gp.evaluate))


def answers(gp):
    if isinstance(gp, GPClassifier):
        return gp.predict_proba(POINTS)
    return gp.predict(POINTS, True, latent=True)


def loss_of_refits(gp, rows, folds):
    """The mean over masks (n,) of one size, each predicted by a fit to the other rows."""
    refits = [rows.take(~fold).call(clone(gp).fit) for fold in folds]
    return np.mean([loss_on(one, rows.take(fold)) for fold, one in zip(folds, refits, strict=True)])


def like_refits(expected, kind):
    """The other rows' sites stay as they are. A softmax's would move most, as its classes' meet."""
    return pytest.approx(expected, abs=0.08 if kind == "Three classes" else 0.03)


def check_loo(gp, kind, tmp_path):
    rows = data(kind)
    # Leaving a row out changes most where the fit bends towards it, as at the ends.
    chosen = np.r_[rows.X.argmin(), rows.X.argmax(), 0, 2]
    expected = loss_of_refits(gp, rows, np.eye(N_ROWS, dtype=bool)[chosen])
    found = rows.take(chosen).call(rows.call(gp.fit).loo)
    assert loss(found) == like_refits(expected, kind)
    assert loss(gp.loo()) == pytest.approx(loss(rows.call(gp.loo)), abs=1e-6)


def check_hold_out(gp, kind, tmp_path):
    rows = data(kind)
    stretch = rows.X[:, 0].argsort().argsort() // 18
    expected = loss_of_refits(gp, rows, [stretch == one for one in range(5)])
    assert loss(rows.call(gp.fit).loo(hold_out=stretch)) == like_refits(expected, kind)


def check_partial_fit(gp, kind, tmp_path):
    rows = data(kind)
    whole = rows.call(clone(gp).fit)
    for part in (slice(60), slice(60, 89), slice(89, None)):
        rows.take(part).call(gp.partial_fit)
    # Without the earlier rows, their sites cannot answer to the new ones.
    keeps_rows = gp.backend_.name in ("exact", "vecchia")
    assert_agree(answers(gp), answers(whole), 0.003 if keeps_rows else 0.04)
    assert gp.log_evidence_ == pytest.approx(whole.log_evidence_, abs=0.05 if keeps_rows else 0.5)
    assert gp.loo().n_rows == N_ROWS


def check_calibrate(gp, kind, tmp_path):
    """A kernel of too little variance leaves it sure of a function that is too flat."""
    fitted, given, unseen = (data(kind, n, seed, 2) for seed, n in enumerate([N_ROWS, 160, 160]))
    gp = fitted.call(gp.set_params(kernel=Matern(2.5, 1.5, 0.004)).fit)
    before = loss_on(gp, unseen)
    assert loss_on(gp.calibrate(), unseen) < before
    assert loss_on(given.call(gp.calibrate), unseen) < before
    few = unseen.take(slice(4))
    assert loss(few.call(gp.evaluate)) == pytest.approx(loss_on(gp, few))
    if isinstance(gp, GPRegressor):
        # A conformal interval takes in its share of the rows that made it, or more if they tie.
        extras = dict(given.extras)
        marks = extras.pop("censored", 0)
        lower, upper = gp.predict_interval(given.X, **extras)
        # A censored value is known to be missed only if the interval lies on the wrong side.
        is_missed = ((given.y < lower) & (marks <= 0)) | ((given.y > upper) & (marks >= 0))
        assert is_missed.mean() <= 0.05


def check_save(gp, kind, tmp_path):
    rows = data(kind)
    rows.call(gp.fit).calibrate().save(tmp_path / "model.sgp")
    keeps_rows = gp.backend_.name in ("exact", "vecchia")
    first_input = gp._model.pseudo.kept_rows.X[2].numpy().tobytes()
    for contents in (pickle.dumps(gp), (tmp_path / "model.sgp").read_bytes()):
        assert (first_input in contents) == keeps_rows
    some = rows.take(slice(4))
    expected = loss(some.call(gp.loo))
    for again in (load(tmp_path / "model.sgp"), pickle.loads(pickle.dumps(gp))):
        assert_agree(answers(again), answers(gp), 1e-8)
        assert loss(some.call(again.loo)) == pytest.approx(expected, abs=1e-6)


METHODS = {
    "`loo`": check_loo,
    "`hold_out=`": check_hold_out,
    "`calibrate`": check_calibrate,
    "`partial_fit`": check_partial_fit,
    "`save`": check_save,
}


# These differ from another kind only in a density or a transform, which no backend sees.
ALIKE = ["`negative_binomial`", "`binomial`", "`gamma`", "`tweedie`", "A likelihood of your own"]
ALIKE += ["A log transform", "Zeros under a transform"]


def cases():
    """Those few take the backends in turn, and so still meet every method and every backend."""
    for (i, kind), (j, method) in product(enumerate(KINDS), enumerate(METHODS)):
        in_turn = list(BACKENDS)[(i + j) % len(BACKENDS)]
        for backend in [in_turn] if kind in ALIKE else BACKENDS:
            yield kind, method, backend


@pytest.mark.parametrize(("kind", "method", "backend"), list(cases()))
def test_every_kind_with_every_method(kind, method, backend, tmp_path):
    METHODS[method](model(kind, BACKENDS[backend]), kind, tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_censored_rows_can_follow_plain_ones(backend):
    plain, marked = data("Gaussian noise"), data("Censored rows", seed=1)
    gp = plain.call(model("Censored rows", BACKENDS[backend]).fit)
    marks = np.r_[np.zeros(N_ROWS), marked.extras["censored"]]
    whole = clone(gp).fit(np.r_[plain.X, marked.X], np.r_[plain.y, marked.y], censored=marks)
    assert_agree(answers(marked.call(gp.partial_fit)), answers(whole), 0.005)
    assert gp.loo().nll == pytest.approx(whole.loo().nll, abs=0.005)


def test_a_class_may_come_in_later_rows():
    rows = data("Three classes")
    gp, is_late = model("Three classes", "exact"), rows.y == 2
    rows.take(~is_late).call(gp.partial_fit, classes=[0, 1, 2])
    rows.take(is_late).call(gp.partial_fit)
    assert_agree(answers(gp), answers(rows.call(clone(gp).fit)), 0.003)
    with pytest.raises(ValueError, match="the classes are"):
        gp.partial_fit([[1.0]], [7])


def test_a_classifier_knows_its_training_rows():
    rows = data("Two classes")
    with pytest.warns(UserWarning, match="seem to be training rows"):
        rows.call(rows.call(model("Two classes", "exact").fit).calibrate)


def test_an_exposure_that_comes_later_is_asked_for_from_then_on():
    rows = data("`poisson`")
    gp = rows.call(model("`poisson`", "exact").fit(rows.X, rows.y // 4).partial_fit)
    with pytest.raises(ValueError, match="need theirs too"):
        gp.evaluate(rows.X, rows.y)


def pairs():
    return table([{"Observations": kind} | dict.fromkeys(METHODS, "yes") for kind in KINDS])


def test_the_manuals_table_lists_what_is_tested():
    assert pairs() in PAGE.read_text("utf-8")


if __name__ == "__main__":
    write_block(PAGE, "pairs", pairs())
