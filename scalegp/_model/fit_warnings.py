"""What to warn about after a fit, and what to advise."""

import numpy as np
import torch
from scipy import stats

from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import BoundReached, as_tensor
from scalegp._search.fitting import Fit
from scalegp._table.fill_values import find_fill_values
from scalegp._table.rows import Batch, Rows
from scalegp._table.scaling import Extent
from scalegp._table.schema import Schema
from scalegp.backends._problem import SAMPLE_ROWS

_CHECKED_ROWS = 200
_FEWEST_ROWS = 10
# A mean that varies by less than this share of y's spread is flat.
_FLAT = 0.02
# This share of zeros is a pile.
_PILE_SHARE = 0.01
# A transform is advised from this many rows, if y has this skewness, which is between a
# half-normal's and an exponential's; or if it comes within this many stds of both 0 and 1.
_ADVICE_FROM = 30
_CLEAR_SKEW = 1.2
_NEAR_BOUND = 0.25

# Where a bound is as good as the limit beyond it, the summary only says what it means.
_HARMLESS_BOUNDS = {
    ("noise", "lower"): "the rows look free of noise",
    ("lengthscale", "upper"): "y hardly varies along that input",
    ("variance", "lower"): "that kernel explains nothing",
    ("variance", "upper"): "y looks like a polynomial",
    ("shape", "lower"): "a simpler kernel would do",
    ("shape", "upper"): "a simpler kernel would do",
}


def jitter_warning(variance: float) -> str:
    return (
        f"A jitter of {variance:.3g} was added to the noise variance, because duplicate or very "
        "close rows make the covariance singular at this noise. If such rows disagree, the error "
        "bars there are too narrow: use noise=None, or a larger noise."
    )


def _interquartile_range(values: torch.Tensor) -> float:
    lower, upper = values.quantile(values.new_tensor([0.25, 0.75]))
    return float(upper - lower)


@torch.no_grad()
def flat_fit_warnings(model: FittedModel, raw: Batch, sample: Batch) -> list[str]:
    """A warning if the mean is constant halfway between neighbouring rows, although y varies.

    `raw` and `sample` are the same rows, in the user's units and in internal ones.
    """
    rows = sample.take(slice(_CHECKED_ROWS))
    X, y = rows.X, rows.y
    if len(y) < _FEWEST_ROWS or y.min() == y.max():
        return []
    distances = torch.cdist(X, X, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = distances.masked_fill_(distances == 0, torch.inf).argmin(1)
    mean = model.posterior.mean(model.scaling.project((X + X[nearest]) / 2))
    if not model.likelihood._identity_link and model.schema.classes is None:
        # Behind a link, the two can be compared only in the units of y, for one unit of exposure.
        latent = model.target.inverse(mean.cpu().numpy())
        mean = as_tensor(model.observed(latent, np.zeros(len(latent)), {}, None).mean)
        y = (raw.y / raw.filled("exposure"))[:_CHECKED_ROWS]
    # Quartiles, so that neither outliers in y nor a few spikes in the mean decide.
    if _interquartile_range(mean) > _FLAT * _interquartile_range(y):
        return []
    y_is_mostly_one_value = _interquartile_range(y) == 0
    if y_is_mostly_one_value and mean.std() > _FLAT * y.std():
        return []
    return [
        "The fit is flat: between the training rows it predicts nearly the same value everywhere. "
        "Either the inputs say little about y, or the kernel's length scales or variance are far "
        "off. Check their units, or leave them as None."
    ]


def unfinished_warning(fit: Fit) -> str:
    name = fit.backend.name
    if not fit.pseudo.is_gaussian and fit.posterior.trace is None:
        return (
            "Expectation propagation had not settled after its last sweep, so the error bars are "
            "less sure. Try another kernel or backend; history_ shows the progress."
        )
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


def describe_bound(bound: BoundReached) -> str:
    meaning = _HARMLESS_BOUNDS.get((bound.role, bound.end), "the best value may lie beyond")
    return f"Learning left {bound.name} on its {bound.end} bound: {meaning}."


def bound_warnings(bounds: list[BoundReached]) -> list[str]:
    remedy = "Give it a starting value near the one that you expect, which widens its range."
    harmful = [bound for bound in bounds if (bound.role, bound.end) not in _HARMLESS_BOUNDS]
    return [f"{describe_bound(bound)} {remedy}" for bound in harmful]


def fill_value_warnings(model: FittedModel, raw: Rows, sample: Batch, extent: Extent) -> list[str]:
    """For `raw` rows and their extent. `sample` is as for `find_fill_values`."""
    schema = model.schema
    texts = []
    features = schema.features
    for found in find_fill_values(raw, sample, extent.ranges(len(features))):
        values = np.array([found.value, found.low, found.high])
        if found.column < len(features):
            if features[found.column].role != "number":
                continue
            where = f"The column {schema.names[found.column] if schema.names else found.column!r}"
            where += " of X"
            if_real = "if it is real, transform that column, as by a logarithm."
        elif model.likelihood._heavy_tailed:
            continue
        else:
            where = "y"
            values = model.unasked.inverse(values) if model.unasked else values
            if_real = 'if it is a real outlier, use likelihood="student_t".'
        texts.append(
            f"{where} has {values[0]:.6g} in row {found.row} (from 0), while its other values "
            f"lie between {values[1]:.6g} and {values[2]:.6g}. That can spoil the whole fit. "
            f"If it marks a missing value, drop or fill those rows; {if_real}"
        )
    return texts


def added_fill_value_warnings(model: FittedModel, raw: Rows, extent: Extent) -> list[str]:
    """The same for rows that are added to `model`, judged beside its earlier ones."""
    sample = raw.sample(SAMPLE_ROWS, 0)
    ranges = torch.from_numpy(model.extent.ranges(model.scaling.n_columns).T)
    if ranges.isfinite().all():
        sample = sample.join(Batch(ranges[:, :-1], ranges[:, -1], ranges.new_zeros(2)))
    kept = model.pseudo.some_rows(_CHECKED_ROWS)
    if kept is not None:
        earlier = model.pseudo.observed(kept).to("cpu")
        X = model.scaling.exactly_decoded(earlier.X)
        sample = sample.join(Batch(X, earlier.y, earlier.noise_var))
    return fill_value_warnings(model, raw, sample, extent)


def new_level_warnings(schema: Schema, added: Rows) -> list[str]:
    """For rows of features that `partial_fit` is given."""
    categories = schema.of_kind("category")
    if not categories:
        return []
    (counts,) = added.map_add(lambda rows: (rows.X[:, categories].isnan().sum(0),), 2**15)
    names = [schema.label(column) for column, n in zip(categories, counts, strict=True) if n]
    if not names:
        return []
    return [
        f"The columns {names} have new levels, whose codes partial_fit does not learn. Call fit "
        "on all the rows for that."
    ]


def has_pile_of_zeros(y: np.ndarray) -> bool:
    n_zeros = int(np.sum(y == 0))
    return y.min() == 0 and n_zeros < len(y) and n_zeros >= max(_PILE_SHARE * len(y), 2)


def advice_on(y: np.ndarray) -> str | None:
    """For a sample of targets that were fitted as they are, with Gaussian noise."""
    if len(y) < _ADVICE_FROM or y.min() < 0 or len(np.unique(y)) < 3:
        return None
    is_skewed = stats.skew(y / y.max()) > _CLEAR_SKEW
    if is_skewed and (y == np.floor(y)).all() and y.min() <= 1:
        return 'y looks like counts. Try likelihood="negative_binomial", or transform="auto".'
    if has_pile_of_zeros(y):
        return 'y has a pile of zeros, and its error bars reach below. Try transform="auto".'
    margin = _NEAR_BOUND * y.std()
    if 0 < y.min() < margin and 1 - margin < y.max() < 1:
        return 'y looks like a share, which its error bars ignore. Try transform="logit".'
    if is_skewed:
        names = '"log" or "auto"' if y.min() > 0 else '"sqrt"'
        return f"y is skewed and never negative, unlike its error bars. Try transform={names}."
    return None
