"""What to warn about after a fit."""

from collections.abc import Sequence

import torch

from scalegp._data.extent import Extent
from scalegp._data.fill_values import find_fill_values
from scalegp._data.rows import Batch, Rows
from scalegp._numerics.parameters import BoundReached
from scalegp.backends._base import Fit, Posterior

_PROBE_ROWS = 200
_FEWEST_ROWS = 10
_FLAT = 0.02


def jitter_warning(posterior: Posterior) -> str:
    variance = posterior.jitter * posterior.prior.scaling.y_scale**2
    return (
        f"A jitter of {variance:.3g} was added to the noise variance, because duplicate or very "
        "close rows make the covariance singular at this noise. If such rows disagree, the error "
        "bars there are too narrow: use noise=None, or a larger noise."
    )


@torch.no_grad()
def flat_fit_warnings(posterior: Posterior, sample: Batch) -> list[str]:
    """A caution if the mean is constant halfway between neighbouring rows, although y varies."""
    X, y, _ = sample.take(slice(_PROBE_ROWS))
    if len(y) < _FEWEST_ROWS or y.min() == y.max():
        return []
    distances = torch.cdist(X, X, compute_mode="donot_use_mm_for_euclid_dist")
    between = (X + X[distances.masked_fill_(distances == 0, torch.inf).argmin(1)]) / 2
    # Quartiles, so that neither outliers in y nor a few spikes in the mean decide.
    quartiles = y.new_tensor([0.25, 0.75])
    mean = posterior.mean(posterior.prior.scaling.project(between))
    if mean.quantile(quartiles).diff() > _FLAT * y.quantile(quartiles).diff():
        return []
    if y.quantile(quartiles).diff() == 0 and mean.std() > _FLAT * y.std():
        return []
    return [
        "The fit is flat: between the training rows it predicts nearly the same value everywhere. "
        "Either the inputs say little about y, or the kernel's length scales or variance are far "
        "off. Check their units, or leave them as None."
    ]


def unfinished_warning(fit: Fit) -> str:
    name = fit.backend.name
    if fit.trace.stalled:
        return (
            f'The "{name}" fit stalled: no step improved it, though it was not at an optimum. That '
            "happens when the covariance is nearly singular. Allow more noise, use a rougher "
            "kernel, or give the kernel other starting values."
        )
    return (
        f'The "{name}" fit reached max_iter while it was still improving. Pass '
        f"backend={type(fit.backend).__name__}(max_iter=...) with a larger number; history_ shows "
        "the progress."
    )


# Where a bound is as good as the limit beyond it, the summary only says what it means.
_HARMLESS_BOUNDS = {
    ("noise", "lower"): "the rows look free of noise",
    ("lengthscale", "upper"): "y hardly varies along that input",
    ("variance", "lower"): "that kernel explains nothing",
    ("variance", "upper"): "y looks like a polynomial",
    ("shape", "lower"): "a simpler kernel would do",
    ("shape", "upper"): "a simpler kernel would do",
}


def describe_bound(bound: BoundReached) -> str:
    meaning = _HARMLESS_BOUNDS.get((bound.role, bound.end), "the best value may lie beyond")
    return f"Learning left {bound.name} on its {bound.end} bound: {meaning}."


def bound_warnings(bounds: list[BoundReached]) -> list[str]:
    remedy = "Give it a starting value near the one that you expect, which widens its range."
    harmful = [bound for bound in bounds if (bound.role, bound.end) not in _HARMLESS_BOUNDS]
    return [f"{describe_bound(bound)} {remedy}" for bound in harmful]


def fill_value_warnings(
    rows: Rows, sample: Batch, extent: Extent, names: Sequence[str] | None, *, robust: bool
) -> list[str]:
    """For raw `rows`, a random `sample` and their extent. `robust` allows outliers in y."""
    width = sample.X.shape[1]
    cautions = []
    for found in find_fill_values(rows, sample, extent.ranges(width)):
        remedy = "If it marks a missing value, drop or fill those rows"
        if found.column < width:
            where = f"The column {names[found.column] if names else found.column!r} of X"
            remedy += "; if it is real, transform that column, as by a logarithm."
        elif robust:
            continue
        else:
            where = "y"
            remedy += '; if it is a real outlier, use likelihood="student_t".'
        cautions.append(
            f"{where} has {found.value:.6g} in row {found.row} (from 0), while its other values "
            f"lie between {found.low:.6g} and {found.high:.6g}. That can spoil the whole fit. "
            f"{remedy}"
        )
    return cautions
