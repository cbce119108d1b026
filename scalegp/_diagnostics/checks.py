"""The checks behind `diagnose`. Each gives findings, with the numbers that they rest on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.base import clone

from scalegp._data.extent import Extent
from scalegp._data.rows import ArrayRows
from scalegp._estimator.fit_warnings import fill_value_warnings
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp.backends import VFE, Exact
from scalegp.backends._base import Backend
from scalegp.backends._lowrank.posterior import WeightPosterior

_MATRIX_ROWS, _EXACT_ROWS, _SEARCH_ROWS, _REFIT_ROWS, _TEST_ROWS = 1000, 2000, 200_000, 30_000, 2000
_SEEDS, _SIZE_FACTORS = 5, (1 / 8, 1 / 4, 1 / 2, 1, 2)
# A change in the held-out error below this share is not worth having.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True, eq=False)
class Finding:
    """One check: whether it passed, what it means, and its numbers by name."""

    ok: bool
    text: str
    numbers: dict[str, Any]


class Subject:
    """A model and its rows, shuffled. The last rows are held out of every refit."""

    def __init__(self, gp: GPRegressor, X: np.ndarray, y: np.ndarray, seed: int) -> None:
        self.gp, self.seed, self.rng = gp, seed, np.random.default_rng([seed, 6])
        order = self.rng.permutation(len(y))
        self.X, self.y = X[order], y[order]
        self.spare = len(y) - min(_TEST_ROWS, len(y) // 5)
        self.X_test, self.y_test = self.X[self.spare :], self.y[self.spare :]

    def table(self, X: np.ndarray) -> Any:
        import pandas as pd

        names = self.gp._scaling.names
        return pd.DataFrame(X, columns=names) if names else X

    def refit(self, backend: Backend, rows: int, seed: int | None = None) -> GPRegressor:
        """Another backend on the first rows, with the model's own hyperparameters."""
        gp = self.gp
        noise = None if gp._predictor.likelihood == "poisson" else gp.noise_
        changes = {"optimize": False, "warm_start": False, "checkpoint": None, "verbose": False}
        again = clone(gp).set_params(kernel=gp.kernel_, noise=noise, backend=backend, **changes)
        again.random_state = gp.random_state if seed is None else seed
        again._fit_quietly(self.table(self.X[:rows]), self.y[:rows])
        return again

    def error_at(self, size: int, seed: int) -> float:
        """The held-out RMSE with a fresh basis, or neighbourhood, of this size."""
        gp = self.gp
        given = gp.backend if type(gp.backend) is type(gp.backend_) else type(gp.backend_)()
        assert isinstance(given, Backend)
        again = self.refit(given._resized(size), min(self.spare, _REFIT_ROWS), seed)
        return float(np.sqrt(np.mean((again.predict(self.table(self.X_test)) - self.y_test) ** 2)))


@torch.no_grad()
def check_kernel(subject: Subject) -> dict[str, Finding]:
    model = subject.gp._posterior.prior
    covariance, X = model.covariance, model.scaling.encode(as_tensor(subject.X[:_SEARCH_ROWS]))
    matrix = covariance.matrix(X[:_MATRIX_ROWS], X[:_MATRIX_ROWS]).cpu().numpy()
    spread = np.sqrt(matrix.diagonal().clip(1e-300))
    correlations = (matrix / np.outer(spread, spread))[np.triu_indices(len(matrix), 1)]
    points, first = np.unique(covariance.coordinates(X).cpu().numpy(), True, axis=0)
    probes = subject.rng.permutation(len(points))[:_MATRIX_ROWS]
    nearest = KDTree(points).query(points[probes], [min(2, len(points))])[1][:, 0]
    ends = X[np.column_stack([first[probes], first[nearest]])]
    pairs = covariance.matrix(ends, ends)
    near = float((pairs[:, 0, 1] / (pairs[:, 0, 0] * pairs[:, 1, 1]).sqrt()).nanmedian())
    far, noise = float(np.quantile(correlations, 0.05)), float(model.noise())
    # A long length scale is harmless when a large variance makes up for it.
    too_long = far > 0.95 and matrix.diagonal().mean() - matrix.mean() < 0.05
    advice = "They suit the rows."
    if too_long:
        advice = "They are too long: the kernel can hardly vary. Shorten them, or leave them None."
    elif near < 0.2:
        advice = "They are too short: rows say little about their neighbours. Lengthen them."
    scales = Finding(
        not too_long and near >= 0.2,
        f"Nearest rows have a correlation of {near:.3f}, and distant ones of {far:.3f}. {advice}",
        {"nearest": near, "distant": far, "correlations": correlations},
    )
    values = np.linalg.eigvalsh(matrix)[::-1].clip(0)
    condition = float((values[0] + noise) / max(values[-1] + noise, 1e-16 * values[0]))
    effective = float((values / (values + max(noise, 1e-12))).sum())
    rank = int(np.searchsorted(values.cumsum(), 0.99 * values.sum())) + 1
    ok = condition < 1e12 or subject.gp._predictor.likelihood == "poisson"
    text = (
        f"On {len(values):,} rows the condition number is {condition:.1e}, the effective dimension "
        f"is {effective:.0f}, and {rank} eigenvalues hold 99% of the trace."
    ) + ("" if ok else " That is nearly singular: allow more noise, or use a rougher kernel.")
    unit = model.scaling.y_scale**2
    numbers = {"condition_number": condition, "effective_dimension": effective, "rank_99": rank}
    numbers |= {"eigenvalues": values * unit, "noise": noise * unit}
    return {"length scales": scales, "spectrum": Finding(ok, text, numbers)}


def check_against_exact(subject: Subject) -> dict[str, Finding]:
    gp, rows, points = subject.gp, min(subject.spare, _EXACT_ROWS), subject.table(subject.X_test)
    exact = subject.refit(Exact(), rows)
    (truth, truth_std), (mean, std) = (
        model.predict(points, return_std=True)
        for model in (exact, subject.refit(gp.backend_, rows))
    )
    truth_std = truth_std + 1e-12 * gp._scaling.y_scale
    gap, ratio = (
        float(np.sqrt(np.mean(((mean - truth) / truth_std) ** 2))),
        float(np.median(std / truth_std)),
    )
    ok = gap < 0.25 and 0.85 < ratio < 1.15
    text = (
        f"On {rows:,} rows the mean differs from the exact GP's by {gap:.2f} of its std, and the "
        f"std is {ratio:.2f} times as large."
    ) + ("" if ok else f" Raise {gp.backend_._size}, or try another backend.")
    numbers = {"mean_gap": gap, "std_ratio": ratio, "exact_mean": truth, "mean": mean}
    findings = {"against exact": Finding(ok, text, numbers)}
    posterior = gp._posterior
    if isinstance(posterior, WeightPosterior) and posterior.linear.basis.target is None:
        findings["starvation"] = _check_starvation(subject, exact)
    return findings


def _check_starvation(subject: Subject, exact: GPRegressor) -> Finding:
    X = subject.X_test
    outside = X + 3 * np.ptp(X, axis=0) * subject.rng.choice([-1, 1], X.shape)
    if subject.gp._scaling.geographic:
        outside[:, 0], outside[:, 1] = X[:, 0] % 360 - 180, -X[:, 1]
    ours, truth = (
        m.predict(subject.table(outside), True, latent=True)[1] for m in (subject.gp, exact)
    )
    share = float(np.median((ours / truth) ** 2))
    text = f"Away from the rows the variance is {share:.0%} of the exact GP's."
    advice = ' The features are starved: raise n_features, or use "svgp" or "vecchia".'
    return Finding(share > 0.8, text + advice * (share <= 0.8), {"variance_share": share})


def check_bounds(subject: Subject) -> dict[str, Finding]:
    if (inducing := getattr(subject.gp.backend_, "inducing", None)) is None:
        return {}
    count = len(subject.y)
    vfe = subject.refit(VFE(inducing=inducing), count)
    posterior = vfe._posterior
    assert isinstance(posterior, WeightPosterior)
    lower, gap = vfe.log_evidence_, posterior.upper_bound - posterior.log_evidence
    text = f"The exact log evidence lies between {lower:,.1f} and {lower + gap:,.1f}"
    close = "more inducing points cannot gain much"
    loose = "this bound is often loose, so let the sweep decide"
    text += f", {gap / count:.2g} nats a row apart: {close if gap < 0.05 * count else loose}."
    return {"bounds": Finding(True, text, {"lower": lower, "upper": lower + gap, "gap": gap})}


def check_size(subject: Subject) -> dict[str, Finding]:
    name, rows = subject.gp.backend_._size, min(subject.spare, _REFIT_ROWS)
    if name is None:
        return {}
    size = getattr(subject.gp.backend_, name)
    sizes = sorted({max(round(size * factor), min(size, 8)) for factor in _SIZE_FACTORS})
    errors = np.array([subject.error_at(s, subject.seed) for s in sizes])
    enough = sizes[int(np.argmax(errors <= (1 + _NEGLIGIBLE) * errors.min()))]
    own = errors[sizes.index(size)]
    text = (
        f"On {rows:,} rows, with the hyperparameters held, more stops helping at {name}={enough}."
    )
    if enough > size:
        gain = 1 - errors[-1] / own
        text = f"Doubling {name} to {enough} lowers the held-out RMSE by {gain:.0%}. Raise it."
    sweep = Finding(
        enough <= size, text, {"setting": name, "sizes": sizes, "rmse": errors, "enough": enough}
    )
    repeats = np.array(
        [own] + [subject.error_at(size, (subject.seed + i) % 2**32) for i in range(1, _SEEDS)]
    )
    share = float(repeats.std(ddof=1) / (repeats.mean() or 1))
    text = f"Over {_SEEDS} seeds the held-out RMSE is {repeats.mean():.4g} +- {share:.1%}."
    ok = share < 1.5 * _NEGLIGIBLE
    seeds = Finding(
        ok, text + f" Raise {name} to steady it." * (not ok), {"rmse": repeats, "spread": share}
    )
    return {"seeds": seeds, "size": sweep}


def check_fill_values(gp: GPRegressor, X: np.ndarray, y: np.ndarray) -> dict[str, Finding]:
    rows = ArrayRows(X, y)
    robust = gp._predictor.likelihood == "student_t"
    texts = fill_value_warnings(
        rows, rows.sample(2000, 0), Extent.of(rows, False), gp._scaling.names, robust=robust
    )
    return {"fill values": Finding(False, " ".join(texts), {})} if texts else {}
