"""The gradient of a model's mean in the user's inputs."""

import numpy as np
import torch
from torch import Tensor

from scalegp._data.schema import Schema
from scalegp._model.chunks import require_finite
from scalegp._model.fitted import FittedModel
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.settings import own_settings

# Of a finite difference, as a share of the latent function's typical std or variance.
_STEP = 1e-5


def differentiable(schema: Schema, cells: Tensor, features: np.ndarray) -> Tensor:
    """The complete `features` (n, D) of `cells` (n, d), as a function of those."""
    constant = as_tensor(features).to(cells.device)
    if schema.encoding is None:
        return constant.where(cells.isnan(), cells)
    return schema.encoding.with_gradient(cells, constant)


def tensor_features(model: FittedModel, X: Tensor) -> Tensor:
    """The features (..., D) of a checked tensor (..., d), differentiably."""
    schema = model.schema
    if schema.encoding is None:
        return X
    features = model.filled(schema.encode(schema.tensor_cells(X)))
    return differentiable(schema, X.reshape(len(features), -1), features).unflatten(0, X.shape[:-1])


def as_slopes(schema: Schema, cells: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The gradient (n, d), with NaN where there is none: in a category, and in a gap."""
    require_finite(gradient)
    gradient[:, schema.of_kind("category")] = np.nan
    return np.where(np.isnan(cells), np.nan, gradient)


def _through_the_law(
    model: FittedModel, features: np.ndarray, known: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The derivatives (n,) of y's mean by the latent mean and variance, in internal units.

    Local error bars are held as they are at each point.
    """
    mean, variance = model.uniform_latent(features)
    shape = model.shape(features, mean, variance)
    mean_step = _STEP * model.target.scale
    variance_step = _STEP * model.target.variance_unit

    def moved(by_mean: float, by_variance: float) -> np.ndarray:
        return model.observed(mean + by_mean, variance + by_variance, known, shape).mean

    by_mean = (moved(mean_step, 0) - moved(-mean_step, 0)) / (2 * _STEP)
    by_variance = (moved(0, variance_step) - moved(0, 0)) / _STEP
    return by_mean, by_variance


def mean_gradient(
    model: FittedModel, cells: np.ndarray, known: np.ndarray | None, *, latent: bool
) -> np.ndarray:
    """(n, d), at checked cells (n, d). `known` (n,) is any exposure."""
    features = model.schema.encode(cells)
    filled = model.filled(features)
    slopes = None if latent or model.mean_is_latent else _through_the_law(model, features, known)
    gradient = np.empty(cells.shape)
    with own_settings(), torch.enable_grad():
        for part in spans(len(cells), chunk_rows(8 * model.posterior.width)):
            inputs = as_tensor(cells[part]).requires_grad_()
            points = model.scaling.encode(differentiable(model.schema, inputs, filled[part]))
            if slopes is None:
                total = model.target.scale * model.posterior.mean(points).sum()
            else:
                mean, variance = model.posterior.marginals(points)
                by_mean, by_variance = (as_tensor(slope[part]).to(mean) for slope in slopes)
                total = mean @ by_mean + variance @ by_variance
            # A table of nothing but categories has no gradient at all.
            (found,) = torch.autograd.grad(total + 0 * inputs.nan_to_num().sum(), inputs)
            gradient[part] = found.numpy()
    return as_slopes(model.schema, cells, gradient)
