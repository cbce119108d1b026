"""The gradient of a model's mean in the user's inputs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scalegp._model.fitted import FittedModel, require_finite
from scalegp._model.parts import Latent, Outputs, Part
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import own_settings
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._table.rows import Extras
from scalegp._table.schema import Schema

# Of a finite difference, as a share of the latent function's typical std or variance.
_STEP = 1e-5


def _differentiable(schema: Schema, cells: Tensor, features: np.ndarray) -> Tensor:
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
    rows = _differentiable(schema, X.reshape(len(features), -1), features)
    return rows.unflatten(0, X.shape[:-1])


def slopes_of_mean(model: FittedModel, latent: Latent, extras: Extras) -> np.ndarray:
    """The derivatives (2, n) of y's mean by the latent mean and variance. The shape is held."""
    mean, variance, shape = latent
    step, spread = _STEP * model.target.scale, _STEP * model.target.variance_unit
    moves = (step, 0), (-step, 0), (0, spread), (0, 0)
    high, low, wide, own = (
        model.observed(mean + shift, variance + more, extras, shape).mean for shift, more in moves
    )
    return np.array([(high - low) / (2 * step), (wide - own) / spread])


def _by_differences(model: FittedModel, cells: np.ndarray) -> np.ndarray:
    """The gradient (n, d) of a mean that depends on local error bars, which torch cannot follow."""
    schema, gradient = model.schema, np.zeros(cells.shape)
    widths = np.ptp(model.extent.ranges(schema.n_columns)[:-1], axis=1)
    for column in np.setdiff1d(np.flatnonzero(widths), schema.of_kind("category")):
        step = _STEP / 10 * widths[column] * (np.arange(len(widths)) == column)
        high, low = (model.predictive(schema.encode(cells + s), {}).mean for s in (step, -step))
        gradient[:, column] = (high - low) / (2 * step[column])
    return gradient


def _gradients(
    part: Part, cells: np.ndarray, features: np.ndarray, extras: list[Extras], latent: bool
) -> np.ndarray:
    """(b, n, d), by the chain rule through the posterior's moments."""
    first, posterior = part.first, part.posterior
    if first.unasked is not None and first.local is not None:
        return _by_differences(first, cells)[None]
    slopes = np.zeros((len(part.models), 2, len(cells)))
    slopes[:, 0] = 1
    curved = [place for place, model in enumerate(part.models) if not model.mean_is_latent(latent)]
    latents = part.latents(features, as_new=True) if curved else []
    for place in curved:
        slopes[place] = slopes_of_mean(part.models[place], latents[place], extras[place])
    slopes *= [[part.target.scale], [part.target.variance_unit]]

    filled, gradients = first.filled(features), np.empty((len(slopes), *cells.shape))
    for rows in spans(len(cells), chunk_rows(8 * posterior.width)):
        inputs = as_tensor(cells[rows]).requires_grad_()
        points = first.scaling.encode(_differentiable(first.schema, inputs, filled[rows]))
        moments = torch.stack(posterior.marginals(points) if curved else [posterior.mean(points)])
        # A table of nothing but categories has no gradient at all.
        moments = moments.reshape(len(moments), len(inputs), -1) + 0 * inputs.nan_to_num().sum()
        for place, own in enumerate(moments.unbind(-1)):
            weights = as_tensor(slopes[place, : len(own), rows]).to(own)
            (found,) = torch.autograd.grad(own, inputs, weights, retain_graph=True)
            gradients[place, rows] = found.numpy()
    return gradients


def mean_gradient(
    model: Outputs, cells: np.ndarray, extras: list[Extras], latent: bool
) -> np.ndarray:
    """(n, d) or (n, t, d), at checked cells (n, d). It is NaN in a category, and in a gap."""
    size = len(model.names) * cells.shape[1]
    require_matrix(len(cells), size, copies=3, what="The gradients", remedy="Pass fewer points.")
    features = model.schema.encode(cells)
    with own_settings(), torch.enable_grad():
        each = model.each(lambda part: _gradients(part, cells, features, part.own(extras), latent))
    require_finite(*each)
    has_none = np.isnan(cells)
    has_none[:, model.schema.of_kind("category")] = True
    return model.stacked((np.where(has_none, np.nan, one) for one in each), 1)
