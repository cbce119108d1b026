"""Does the kernel suit the rows? Its correlations, and the spectrum of its matrix."""

import numpy as np
from scipy.spatial import KDTree

from scalegp._diagnostics.subject import Finding, Subject

_MATRIX_ROWS = 1000
_SEARCHED_ROWS = 200_000
# Nearest rows must be correlated at least this much.
_LEAST_NEAR_CORRELATION = 0.2
_LARGEST_CONDITION = 1e12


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


def check_kernel(subject: Subject) -> dict[str, Finding]:
    matrix = subject.model.prior_covariance(subject.X[:_MATRIX_ROWS])
    return {
        "length scales": _check_length_scales(subject, matrix),
        "spectrum": _check_spectrum(subject, matrix),
    }
