"""Draws of the latent function that can be evaluated anywhere."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalegp._model.chunks import in_chunks
from scalegp._model.fitted import FittedModel
from scalegp._runtime.memory import require_matrix
from scalegp.backends._posterior import Paths


@dataclass(frozen=True, repr=False)
class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    _model: FittedModel
    _draw: Paths
    _n_samples: int

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        if isinstance(X, Tensor):
            return self._at_tensor(X)
        model = self._model
        X = model.schema.inputs(X)
        require_matrix(len(X), self._n_samples, copies=2, what="The draws", remedy="Ask for fewer.")
        width = max(model.posterior.width, self._n_samples)
        values = model.target.inverse(in_chunks(self._draw, X, model.scaling, width))
        if model.local is None:
            return values
        mean, std_ratio = (column[:, None] for column in model.std_ratio(X))
        return mean + std_ratio * (values - mean)

    def _at_tensor(self, X: Tensor) -> Tensor:
        model = self._model
        model.schema.check_tensor(X)
        points = model.scaling.encode(X.reshape(-1, X.shape[-1]).double())
        values = model.target.inverse(self._draw(points))
        if model.local is not None:
            # The gradient holds the stretch as it is at each point.
            _, std_ratio = model.std_ratio(
                X.detach().reshape(len(points), -1).double().cpu().numpy()
            )
            mean = model.target.inverse(model.posterior.mean(points))[:, None]
            values = mean + torch.from_numpy(std_ratio).to(values)[:, None] * (values - mean)
        return values.reshape(*X.shape[:-1], -1).to(X.device, torch.result_type(X, 1.0))
