"""The manual's table of what each backend takes is found by trying.

`python -m tests.test_capabilities` writes it.
"""

import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.preprocessing import SplineTransformer

from benchmarks.output import table, write_block
from scalegp import GPClassifier, GPRegressor, backends, load
from scalegp._registry import LIKELIHOODS
from scalegp.kernels import RBF, Categorical, Linear
from scalegp.sources import Parquet
from tests.extending.acme.acme_gp import Laplace, Stable
from tests.helpers import FOR_TABLES, ROOT, small, wavy

PAGE = ROOT / "docs" / "backends.md"
X, y = wavy(30)
COUNTS = 1 + np.exp(y).round()
SETTINGS = {name: small(name) for name in FOR_TABLES} | {
    "kiss": backends.KISS(grid_size=8),
    "Features": backends.Features(SplineTransformer()),
}
WORDS = pd.DataFrame({"a": X[:, 0], "kind": list("pqr") * 10})
DATES = pd.DataFrame({"a": X[:, 0], "day": pd.date_range("2024-01-01", periods=30)})


def fitted(backend, X=X, y=y, kernel=None, rows=None, model=GPRegressor, **settings):
    if kernel is None and backend.name != "features":
        kernel = RBF()
    gp = model(kernel, backend=backend, optimize=False, **settings).fit(X, y, **rows or {})
    assert np.isfinite(gp.predict(X)).all()
    return gp


def by_default(backend, y, **settings):
    """With the kernel left to the fit, which searches for one when a column is a category."""
    places = pd.DataFrame({"lon": 100 * X[:, 0], "lat": 50 * X[:, 1], "kind": WORDS.kind})
    gp = GPRegressor(backend=backend, **settings).fit(places, y)
    assert np.corrcoef(gp.predict(places), y)[0, 1] > 0.5


def from_a_file(backend):
    with TemporaryDirectory() as folder:
        pd.DataFrame({"a": X[:, 0], "t": y}).to_parquet(path := Path(folder, "rows.parquet"))
        GPRegressor(backend=backend, optimize=False).fit(Parquet(path, "t"))


def saved(backend):
    with TemporaryDirectory() as folder:
        fitted(backend).save(Path(folder, "model.sgp"))
        load(Path(folder, "model.sgp"))


TRIALS = {
    **{
        f"`{name}` likelihood": partial(
            fitted, y=COUNTS, likelihood=name, rows={"exposure": 99} if name == "binomial" else None
        )
        for name in LIKELIHOODS
    },
    "A likelihood of your own": partial(fitted, likelihood=Laplace(scale=0.3)),
    "Classes": partial(fitted, y=y > 0, model=GPClassifier),
    "Censored rows": partial(fitted, noise=0.1, rows={"censored": 1 * (y > 1)}),
    "A transform of y": partial(fitted, y=COUNTS, transform="log"),
    "Several outputs, with gaps": lambda backend: fitted(
        backend, y=np.where(np.eye(30, 2), np.nan, np.c_[y, -y + 0.1 * X[:, 0]])
    ),
    "A few categories": partial(fitted, X=WORDS),
    "Counts and categories, by default": partial(by_default, y=COUNTS, likelihood="gamma"),
    "The globe and categories, by default": partial(by_default, y=y, geographic=True),
    "Dates": partial(fitted, X=DATES),
    "Gaps in the inputs": partial(fitted, X=np.where(np.eye(30, 2), np.nan, X)),
    "More than four columns": partial(fitted, X=wavy(30, 5)[0]),
    "Parquet files": from_a_file,
    "A `Categorical` kernel": partial(fitted, X=WORDS, kernel=RBF() + Categorical()),
    "A kernel that is not stationary": partial(fitted, kernel=Linear()),
    "A kernel of your own": partial(fitted, kernel=Stable()),
    "`partial_fit`": lambda backend: fitted(backend).partial_fit(X[:1] / 2, y[:1]),
    "`predict_gradient`": lambda backend: fitted(backend).predict_gradient(X),
    "`log_evidence(kernel, noise)`": lambda backend: fitted(backend).log_evidence(noise=0.1),
    "`save`": saved,
}


def outcome(trial, backend):
    """Any other error is a fault, and not a refusal."""
    try:
        with warnings.catch_warnings(action="ignore"):
            trial(backend)
    except ValueError as refusal:
        assert str(refusal).endswith("."), refusal  # noqa: PT017
        return "no"
    return "yes"


def capabilities():
    return table(
        [
            {"Takes": name} | {title: outcome(trial, one) for title, one in SETTINGS.items()}
            for name, trial in TRIALS.items()
        ]
    )


def test_the_manuals_table_is_what_the_backends_do():
    assert capabilities() in PAGE.read_text("utf-8")


if __name__ == "__main__":
    write_block(PAGE, "capabilities", capabilities())
