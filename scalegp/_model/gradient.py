"""The gradient of a model's mean in the user's inputs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp._model.fitted import FittedModel, require_finite
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import own_settings
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Extras
from scalegp._table.schema import Schema
from scalegp.likelihoods._predictive import Predictive

# Of a finite difference, as a share of the latent function's typical std or variance.
_STEP = 1e-5


def differentiable(schema: Schema, cells: Tensor, features: np.ndarray) -> Tensor:
    """The complete `features` (n, D) of `cells` (n, d), as a function of those."""
    constant = as_tensor(features).to(cells.device)
    if schema.encoding is None:
        return constant.where(cells.isnan(), cells)
    return schema.encoding.with_gradient(cells, constant)


def tensor_features(
    schema: Schema, filled: Callable[[np.ndarray], np.ndarray], X: Tensor
) -> Tensor:
    """The features (..., D) of a checked tensor (..., d), differentiably."""
    if schema.encoding is None:
        return X
    features = filled(schema.encode(schema.tensor_cells(X)))
    return differentiable(schema, X.reshape(len(features), -1), features).unflatten(0, X.shape[:-1])


def as_slopes(schema: Schema, cells: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The gradient (..., d), with NaN where there is none: in a category, and in a gap."""
    require_finite(gradient)
    gradient[..., schema.of_kind("category")] = np.nan
    return np.where(np.isnan(cells), np.nan, gradient)


def through_the_distribution(
    given: Callable[[np.ndarray, np.ndarray], Predictive],
    mean: np.ndarray,
    variance: np.ndarray,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The derivatives (n,) of y's mean by the latent mean and variance, which vary on `scale`."""
    step = _STEP * scale
    by_mean = (given(mean + step, variance).mean - given(mean - step, variance).mean) / (2 * step)
    step *= scale
    by_variance = (given(mean, variance + step).mean - given(mean, variance).mean) / step
    return by_mean, by_variance


def _by_differences(model: FittedModel, cells: np.ndarray) -> np.ndarray:
    """The gradient (n, d) of a mean that depends on local error bars, which torch cannot follow."""
    schema, gradient = model.schema, np.zeros(cells.shape)
    widths = np.ptp(model.extent.ranges(schema.n_columns)[:-1], axis=1)
    for column in np.setdiff1d(np.flatnonzero(widths), schema.of_kind("category")):
        step = _STEP / 10 * widths[column] * (np.arange(len(widths)) == column)
        high, low = (model.predictive(schema.encode(cells + s), {}).mean for s in (step, -step))
        gradient[:, column] = (high - low) / (2 * step[column])
    return gradient


def mean_gradient(
    model: FittedModel, cells: np.ndarray, extras: Extras, *, latent: bool
) -> np.ndarray:
    """(n, d), at checked cells (n, d)."""
    if model.unasked is not None and model.local is not None:
        return as_slopes(model.schema, cells, _by_differences(model, cells))
    features = model.schema.encode(cells)
    filled = model.filled(features)
    target = model.target
    slopes = None
    if not model.mean_is_latent(latent):
        moments = model.uniform_latent(features)
        # Local error bars are held as they are at each point.
        given = partial(model.observed, extras=extras, shape=model.shape(features, *moments))
        slopes = through_the_distribution(given, *moments, target.scale)
    gradient = np.empty(cells.shape)
    with own_settings(), torch.enable_grad():
        for part in spans(len(cells), chunk_rows(8 * model.posterior.width)):
            inputs = as_tensor(cells[part]).requires_grad_()
            points = model.scaling.encode(differentiable(model.schema, inputs, filled[part]))
            if slopes is None:
                total = target.scale * model.posterior.mean(points).sum()
            else:
                mean, variance = model.posterior.marginals(points)
                by_mean, by_variance = (as_tensor(slope[part]).to(mean) for slope in slopes)
                total = target.scale * mean @ by_mean
                total = total + target.variance_unit * variance @ by_variance
            # A table of nothing but categories has no gradient at all.
            (found,) = torch.autograd.grad(total + 0 * inputs.nan_to_num().sum(), inputs)
            gradient[part] = found.numpy()
    return as_slopes(model.schema, cells, gradient)
