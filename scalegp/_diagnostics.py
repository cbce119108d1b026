"""`scalegp.diagnose`, which checks the kernel and the approximation, and `scalegp.compare`."""

import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from scalegp._estimator.arguments import check_categorical
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fit_warnings import fill_value_warnings
from scalegp._model.fitted import FittedModel
from scalegp._registry import resolve_backend
from scalegp._runtime.arguments import draw_seed
from scalegp._table.arrays import check_target
from scalegp._table.opening import rows_as_fitted, training_cells
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Extent
from scalegp._table.schema import Encoded
from scalegp.backends import VFE, Exact
from scalegp.backends._base import Backend
from scalegp.backends._problem import SAMPLE_ROWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TEST_ROWS = 2000
_MATRIX_ROWS = 1000
_SEARCHED_ROWS = 200_000
# Nearest rows must be correlated at least this much.
_LEAST_NEAR_CORRELATION = 0.2
_LARGEST_CONDITION = 1e12
_EXACT_ROWS = 2000
_REFIT_ROWS = 30_000
_N_SEEDS = 5
_SIZE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2)
_SMALLEST_SIZE = 8
# A change in the held-out error below this share is not worth having.
_NEGLIGIBLE = 0.02
_FEWEST_ROWS = 20
# Those that take any number of columns.
_APPROXIMATIONS = ["rff", "fitc", "vfe", "svgp", "vecchia"]
_EXACT_UP_TO = 5000
_SCORES = ["rmse", "nll", "crps", "coverage", "interval_score"]


@dataclass(frozen=True, eq=False)
class Finding:
    """One check: whether it passed, what it means, and its numbers by name."""

    ok: bool
    text: str
    numbers: dict[str, Any]


class Subject:
    """A model and its checked rows, shuffled. The last rows are held out of every refit.

    Attributes:
        n_kept: How many rows are not held out.
    """

    def __init__(self, gp: GPRegressor, X: np.ndarray, y: np.ndarray, seed: int) -> None:
        self._gp = gp
        self.model = fitted_model(gp, "diagnose")
        self.seed = seed
        self.rng = np.random.default_rng([seed, 6])
        order = self.rng.permutation(len(y))
        self.X = X[order]
        self.y = y[order]
        self.n_kept = len(y) - min(_MOST_TEST_ROWS, len(y) // 5)
        self.X_test = self.X[self.n_kept :]
        self.y_test = self.y[self.n_kept :]

    def given_backend(self) -> Backend:
        """The user's settings for the backend that ran, without what the fit has learned."""
        kind = type(self.model.backend)
        return self._gp.backend if isinstance(self._gp.backend, kind) else kind()

    def refit(self, backend: Backend, n_rows: int, seed: int | None = None) -> FittedModel:
        """Another backend on the first rows, with the model's own hyperparameters."""
        model = self.model
        again = clone(self._gp).set_params(
            kernel=model.kernel,
            noise=model.noise if model.likelihood._has_noise else None,
            likelihood=model.likelihood,
            backend=backend,
            transform=model.warp and model.warp.name,
            error_bars="uniform",
            optimize=False,
            warm_start=False,
            checkpoint=None,
            verbose=False,
        )
        if seed is not None:
            again.set_params(random_state=seed)
        again._fit_quietly(Encoded(model.schema, self.X[:n_rows]), self.y[:n_rows], {})
        return fitted_model(again, "diagnose")


def _nearest_correlation(subject: Subject) -> float:
    """The median correlation between a row and the nearest one at another place."""
    X = subject.X[:_SEARCHED_ROWS]
    points, first_rows = np.unique(subject.model.coordinates(X), return_index=True, axis=0)
    some = subject.rng.permutation(len(points))[:_MATRIX_ROWS]
    _, nearest = KDTree(points).query(points[some], [min(2, len(points))])
    pairs = np.column_stack([first_rows[some], first_rows[nearest[:, 0]]])
    covariances = subject.model.prior_covariance(X[pairs])
    variances = (covariances[:, 0, 0] * covariances[:, 1, 1]).clip(1e-300)
    return float(np.median(covariances[:, 0, 1] / np.sqrt(variances)))


def _check_length_scales(subject: Subject, matrix: np.ndarray) -> Finding:
    stds = np.sqrt(matrix.diagonal().clip(1e-300))
    correlations = (matrix / np.outer(stds, stds))[np.triu_indices(len(matrix), 1)]
    near = _nearest_correlation(subject)
    far = float(np.quantile(correlations, 0.05))
    # A long length scale is harmless when a large variance makes up for it.
    variation = (matrix.diagonal().mean() - matrix.mean()) / subject.model.target.variance_unit
    too_long = far > 0.95 and variation < 0.05
    too_short = near < _LEAST_NEAR_CORRELATION
    if too_long:
        advice = "They are too long: the kernel can hardly vary. Shorten them, or leave them None."
    elif too_short:
        advice = "They are too short: rows say little about their neighbours. Lengthen them."
    else:
        advice = "They suit the rows."
    return Finding(
        not (too_long or too_short),
        f"Nearest rows have a correlation of {near:.3f}, and distant ones of {far:.3f}. {advice}",
        {"nearest": near, "distant": far, "correlations": correlations},
    )


def _check_spectrum(subject: Subject, matrix: np.ndarray) -> Finding:
    model = subject.model
    noise = model.noise
    eigenvalues = np.linalg.eigvalsh(matrix)[::-1].clip(0)
    largest, smallest = eigenvalues[0], eigenvalues[-1]
    condition = float((largest + noise) / max(smallest + noise, 1e-16 * largest))
    floored_noise = max(noise, 1e-12 * model.target.variance_unit)
    effective_dimension = float((eigenvalues / (eigenvalues + floored_noise)).sum())
    rank = int(np.searchsorted(eigenvalues.cumsum(), 0.99 * eigenvalues.sum())) + 1
    # Without a noise, no fit ever factorises this matrix.
    ok = condition < _LARGEST_CONDITION or not model.likelihood._has_noise
    text = (
        f"On {len(matrix):,} rows the condition number is {condition:.1e}, the effective dimension "
        f"is {effective_dimension:.0f}, and {rank} eigenvalues hold 99% of the trace."
    )
    if not ok:
        text += " That is nearly singular: allow more noise, or use a rougher kernel."
    numbers = {
        "condition_number": condition,
        "effective_dimension": effective_dimension,
        "rank_99": rank,
        "eigenvalues": eigenvalues,
        "noise": noise,
    }
    return Finding(ok, text, numbers)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _check_against_exact(subject: Subject) -> dict[str, Finding]:
    model = subject.model
    n_rows = min(subject.n_kept, _EXACT_ROWS)
    exact = subject.refit(Exact(), n_rows)
    truth = exact.predictive(subject.X_test, {})
    ours = subject.refit(model.backend, n_rows).predictive(subject.X_test, {})
    true_std = truth.std + 1e-12 * model.target.scale
    mean_gap = _root_mean_square((ours.mean - truth.mean) / true_std)
    std_ratio = float(np.median(ours.std / true_std))
    ok = mean_gap < 0.25 and 0.85 < std_ratio < 1.15
    text = (
        f"On {n_rows:,} rows the mean differs from the exact GP's by {mean_gap:.2f} of its std, "
        f"and the std is {std_ratio:.2f} times as large."
    )
    if not ok:
        text += f" Raise {model.backend._size}, or try another backend."
    means = {"exact_mean": truth.mean, "mean": ours.mean}
    numbers = {"mean_gap": mean_gap, "std_ratio": std_ratio, **means}
    findings = {"against exact": Finding(ok, text, numbers)}
    if model.posterior.has_finite_rank:
        findings["starvation"] = _check_starvation(subject, exact)
    return findings


def _check_starvation(subject: Subject, exact: FittedModel) -> Finding:
    X = subject.X_test
    outside = X + 3 * np.ptp(X, axis=0) * subject.rng.choice([-1, 1], X.shape)
    if subject.model.schema.geographic:
        # The antipodes.
        outside[:, 0], outside[:, 1] = X[:, 0] % 360 - 180, -X[:, 1]
    _, variance = subject.model.uniform_latent(outside)
    _, true_variance = exact.uniform_latent(outside)
    share = float(np.median(variance / true_variance))
    ok = share > 0.8
    text = f"Away from the rows the variance is {share:.0%} of the exact GP's."
    if not ok:
        text += ' The features are starved: raise n_features, or use "svgp" or "vecchia".'
    return Finding(ok, text, {"variance_share": share})


def _check_bounds(subject: Subject) -> dict[str, Finding]:
    inducing = subject.model.backend.get_params().get("inducing")
    if inducing is None:
        return {}
    n_rows = len(subject.y)
    vfe = subject.refit(VFE(inducing=inducing), n_rows)
    lower = vfe.log_evidence
    gap = vfe.posterior.evidence_gap()
    assert gap is not None
    if gap < 0.05 * n_rows:
        meaning = "more inducing points cannot gain much"
    else:
        meaning = "this bound is often loose, so let the sweep decide"
    text = (
        f"The exact log evidence lies between {lower:,.1f} and {lower + gap:,.1f}, "
        f"{gap / n_rows:.2g} nats a row apart: {meaning}."
    )
    return {"bounds": Finding(True, text, {"lower": lower, "upper": lower + gap, "gap": gap})}


def _error_at(subject: Subject, size: int, seed: int) -> float:
    """The held-out RMSE with a fresh basis, or neighbourhood, of this size."""
    backend = subject.given_backend()._resized(size)
    model = subject.refit(backend, min(subject.n_kept, _REFIT_ROWS), seed)
    return _root_mean_square(model.predictive(subject.X_test, {}).mean - subject.y_test)


def _check_seeds(subject: Subject, setting: str, size: int, first_error: float) -> Finding:
    seeds = [(subject.seed + step) % 2**32 for step in range(1, _N_SEEDS)]
    errors = np.array([first_error] + [_error_at(subject, size, seed) for seed in seeds])
    spread = float(errors.std(ddof=1) / (errors.mean() or 1))
    ok = spread < 1.5 * _NEGLIGIBLE
    text = f"Over {_N_SEEDS} seeds the held-out RMSE is {errors.mean():.4g} +- {spread:.1%}."
    if not ok:
        text += f" Raise {setting} to steady it."
    return Finding(ok, text, {"rmse": errors, "spread": spread})


def _check_size(subject: Subject, setting: str) -> dict[str, Finding]:
    size = getattr(subject.model.backend, setting)
    smallest = min(size, _SMALLEST_SIZE)
    sizes = sorted({max(round(size * factor), smallest) for factor in _SIZE_FACTORS})
    errors = np.array([_error_at(subject, other, subject.seed) for other in sizes])
    own_error = errors[sizes.index(size)]
    as_good_as_any = errors <= (1 + _NEGLIGIBLE) * errors.min()
    enough = sizes[int(np.argmax(as_good_as_any))]
    if enough > size:
        gain = 1 - errors[-1] / own_error
        text = f"Doubling {setting} to {enough} lowers the held-out RMSE by {gain:.0%}. Raise it."
    else:
        text = (
            f"On {min(subject.n_kept, _REFIT_ROWS):,} rows, with the hyperparameters held, more "
            f"stops helping at {setting}={enough}."
        )
    numbers = {"setting": setting, "sizes": sizes, "rmse": errors, "enough": enough}
    return {
        "seeds": _check_seeds(subject, setting, size, own_error),
        "size": Finding(enough <= size, text, numbers),
    }


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it, or plot it.

    Attributes:
        findings: By topic, each with `ok`, a `text` and a dict of `numbers`. The topics are those
            that apply of "fill values", "length scales", "spectrum", "against exact",
            "starvation", "bounds", "seeds" and "size".
    """

    findings: dict[str, Finding]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(finding.ok for finding in self.findings.values())

    def plot(self) -> "Figure":
        """Draw the correlations, the spectrum, the match with the exact GP, and the sweep."""
        from scalegp._plots import plot_diagnosis

        return plot_diagnosis({topic: found.numbers for topic, found in self.findings.items()})

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(
                finding.text,
                100,
                initial_indent=f"{'ok' if finding.ok else 'CHECK':<7}{topic:<15}",
                subsequent_indent=" " * 22,
            )
            for topic, finding in self.findings.items()
        )


def _check_fill_values(model: FittedModel, X: np.ndarray, y: np.ndarray) -> dict[str, Finding]:
    rows = ArrayRows(X, y) if model.warp is None else ArrayRows(X, y).mapped(model.warp)
    extent = Extent.of(rows, geographic=False)
    texts = fill_value_warnings(model, rows, rows.sample(SAMPLE_ROWS, 0), extent)
    return {"fill values": Finding(False, " ".join(texts), {})} if texts else {}


def diagnose(gp: GPRegressor, X: Any, y: Any, *, random_state: Any = 0) -> Diagnosis:
    """Is the kernel sensible, and is the approximation big enough?

    It refits copies of the model to samples of the training rows X (n, d) and y (n,), with the
    hyperparameters held, and leaves the model as it is.
    """
    model = fitted_model(gp, "diagnose")
    if model.has_exposure:
        raise ValueError("diagnose refits the rows without their exposure. Use loo() instead.")
    rows = rows_as_fitted(model.schema, X, y, {}) if model.schema.encoding else None
    X = model.filled(model.schema.inputs(X) if rows is None else rows.load().X.numpy())
    y = check_target(y, len(X))
    if len(y) < _FEWEST_ROWS:
        raise ValueError(f"diagnose needs at least {_FEWEST_ROWS} rows, and there are {len(y)}.")
    subject = Subject(gp, X, y, draw_seed(random_state))
    matrix = model.prior_covariance(subject.X[:_MATRIX_ROWS])
    findings = _check_fill_values(model, X, y)
    findings["length scales"] = _check_length_scales(subject, matrix)
    findings["spectrum"] = _check_spectrum(subject, matrix)
    if (setting := model.backend._size) is not None:
        if model.likelihood._conjugate:
            findings |= _check_against_exact(subject) | _check_bounds(subject)
        findings |= _check_size(subject, setting)
    return Diagnosis(findings)


def compare(
    X: Any,
    y: Any,
    backends: Sequence[str | Backend] | None = None,
    *,
    model: GPRegressor | None = None,
    test_size: float | int = 0.2,
    random_state: Any = 0,
) -> pd.DataFrame:
    """Fit each backend to the same rows, and score it on the same held-out ones.

    The first use of a backend in a process also pays for loading its code.

    Args:
        X: Inputs (n, d).
        y: Targets (n,).
        backends: Names or settings objects. By default all six, less "exact" beyond 5,000 rows.
        model: Supplies every other setting, such as the kernel.
        test_size: The share, or number, of rows to hold out.
        random_state: Seeds the split.

    Returns:
        A row for each backend: seconds to fit and to score, the scores of a `Report`, and a
        `note` with any warning or the reason why it could not run.
    """
    model = GPRegressor() if model is None else model
    listed = check_categorical(model.categorical)
    _, inputs = training_cells("GPRegressor", X, geographic=model.geographic, categorical=listed)
    y = check_target(y, len(inputs))
    seed = draw_seed(random_state)
    X, X_test, y, y_test = train_test_split(X, y, test_size=test_size, random_state=seed)
    if backends is None:
        backends = ["exact", *_APPROXIMATIONS] if len(y) <= _EXACT_UP_TO else _APPROXIMATIONS
    backends = [backends] if isinstance(backends, str | Backend) else list(backends)
    for backend in backends:
        resolve_backend(backend)
    rows: list[list[Any]] = []
    for backend in backends:
        gp = clone(model).set_params(backend=backend, checkpoint=None)
        try:
            start = time.perf_counter()
            note = " ".join(map(str, gp._fit_quietly(X, y, {})))
            fitted = time.perf_counter()
            report = gp.evaluate(X_test, y_test)
            seconds = fitted - start, time.perf_counter() - fitted
            rows.append([*seconds, *(getattr(report, name) for name in _SCORES), note])
        except ValueError as refusal:
            rows.append([np.nan] * (2 + len(_SCORES)) + [str(refusal)])
    index = pd.Index(map(str, backends), name="backend")
    return pd.DataFrame(rows, index, ["fit_seconds", "predict_seconds", *_SCORES, "note"])
