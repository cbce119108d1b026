"""Draws of the latent function that can be evaluated anywhere."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._model.chunks import in_chunks
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import tensor_features
from scalegp._runtime.memory import require_matrix
from scalegp.backends._posterior import Paths


@dataclass(frozen=True, repr=False)
class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    _model: FittedModel
    _draw: Paths
    # One standard normal number for each draw, by which it departs where an input is missing.
    _in_gaps: np.ndarray

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        if isinstance(X, Tensor):
            return self._at_tensor(X)
        model = self._model
        X = model.schema.inputs(X)
        n_samples = len(self._in_gaps)
        require_matrix(len(X), n_samples, copies=2, what="The draws", remedy="Ask for fewer.")
        width = max(model.posterior.width, n_samples)
        values = model.target.inverse(in_chunks(self._draw, model.filled(X), model.scaling, width))
        if model.has_gaps(X):
            values += np.outer(np.sqrt(model.doubt(X, model.latent_mean(X))), self._in_gaps)
        if model.is_stationary:
            return values
        mean, std_ratio = (column[:, None] for column in model.std_ratio(X))
        return mean + std_ratio * (values - mean)

    def _at_tensor(self, X: Tensor) -> Tensor:
        model = self._model
        model.schema.check_tensor(X)
        features = tensor_features(model.schema, model.filled, X.reshape(-1, X.shape[-1]).double())
        points = model.scaling.encode(features)
        values = model.target.inverse(self._draw(points))
        if not model.is_stationary:
            # The gradient holds the stretch as it is at each point.
            _, std_ratio = model.std_ratio(features.detach().cpu().numpy())
            mean = model.target.inverse(model.posterior.mean(points))[:, None]
            values = mean + torch.from_numpy(std_ratio).to(values)[:, None] * (values - mean)
        return values.reshape(*X.shape[:-1], -1).to(X.device, torch.result_type(X, 1.0))
