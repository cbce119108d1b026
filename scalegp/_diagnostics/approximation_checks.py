"""Is the approximation large enough? Against the exact GP, its bounds, other sizes and seeds."""

import numpy as np

from scalegp._diagnostics.subject import Finding, Subject
from scalegp._model.fitted import FittedModel
from scalegp.backends import VFE, Exact

_EXACT_ROWS = 2000
_REFIT_ROWS = 30_000
_N_SEEDS = 5
_SIZE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2)
_SMALLEST_SIZE = 8
# A change in the held-out error below this share is not worth having.
_NEGLIGIBLE = 0.02


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def check_against_exact(subject: Subject) -> dict[str, Finding]:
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
    numbers = {
        "mean_gap": mean_gap,
        "std_ratio": std_ratio,
        "exact_mean": truth.mean,
        "mean": ours.mean,
    }
    findings = {"against exact": Finding(ok, text, numbers)}
    if model.posterior.has_finite_rank:
        findings["starvation"] = _check_starvation(subject, exact)
    return findings


def _far_from_the_rows(subject: Subject) -> np.ndarray:
    X = subject.X_test
    outside = X + 3 * np.ptp(X, axis=0) * subject.rng.choice([-1, 1], X.shape)
    if subject.model.schema.geographic:
        # The antipodes.
        outside[:, 0] = X[:, 0] % 360 - 180
        outside[:, 1] = -X[:, 1]
    return outside


def _check_starvation(subject: Subject, exact: FittedModel) -> Finding:
    outside = _far_from_the_rows(subject)
    _, variance = subject.model.uniform_latent(outside)
    _, true_variance = exact.latent(outside)
    share = float(np.median(variance / true_variance))
    ok = share > 0.8
    text = f"Away from the rows the variance is {share:.0%} of the exact GP's."
    if not ok:
        text += ' The features are starved: raise n_features, or use "svgp" or "vecchia".'
    return Finding(ok, text, {"variance_share": share})


def check_bounds(subject: Subject) -> dict[str, Finding]:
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


def check_size(subject: Subject) -> dict[str, Finding]:
    setting = subject.model.backend._size
    if setting is None:
        return {}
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
