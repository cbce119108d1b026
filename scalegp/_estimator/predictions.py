"""A posterior's answers as NumPy arrays in the user's units, computed in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scalegp._numerics.linalg import spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.progress import Progress
from scalegp._numerics.threads import serial_blas
from scalegp.backends._backend import Paths, Posterior


def _require_finite(*results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            "The prediction overflowed, because some inputs lie extremely far from the training "
            "rows. Check their units."
        )


def marginals(
    posterior: Posterior, X: np.ndarray, progress: Progress, *, with_variance: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (n,) and the latent variance (n,), which is left at 0 unless asked for."""
    scaling = posterior.model.scaling
    mean, variance = np.empty(len(X)), np.zeros(len(X))
    with torch.no_grad(), serial_blas(), progress.stage("Predicting", len(X), "row") as tick:
        for part in spans(len(X), chunk_rows(posterior.width)):
            points = scaling.encode(as_tensor(X[part]))
            if with_variance:
                mean[part], variance[part] = (t.numpy() for t in posterior.marginals(points))
            else:
                mean[part] = posterior.mean(points).numpy()
            tick(len(points))
    _require_finite(mean, variance)
    return mean * scaling.y_scale + scaling.y_centre, variance.clip(0) * scaling.y_scale**2


def joint(
    posterior: Posterior, X: np.ndarray, what: str, remedy: str
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (n,) and the latent covariance (n, n). `what` and `remedy` word a refusal."""
    what = f"{what} of {len(X):,} points"
    require_matrix(len(X), len(X), copies=5, what=what, remedy=remedy)
    require_matrix(len(X), posterior.width, copies=5, what=what, remedy=remedy)
    scaling = posterior.model.scaling
    with torch.no_grad(), serial_blas():
        mean, covariance = posterior.joint(scaling.encode(as_tensor(X)))
        covariance = (covariance + covariance.T).mul_(scaling.y_scale**2 / 2)
        covariance.diagonal().clamp_(min=0)
    results = mean.numpy() * scaling.y_scale + scaling.y_centre, covariance.numpy()
    _require_finite(*results)
    return results


@dataclass(frozen=True, repr=False)
class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    _draw: Paths
    _posterior: Posterior
    _check: Callable[[Any], np.ndarray]
    _n_samples: int

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        if isinstance(X, torch.Tensor):
            flat = X.reshape(-1, X.shape[-1])
            check_tensor(flat, self._posterior.model.scaling.n_columns)
            return self._values(flat.double()).reshape(*X.shape[:-1], -1).to(X)
        X = self._check(X)
        require_matrix(len(X), self._n_samples, copies=1, what="The draws", remedy="Ask for fewer.")
        values = np.empty((len(X), self._n_samples))
        with torch.no_grad(), serial_blas():
            for part in spans(len(X), chunk_rows(max(self._posterior.width, self._n_samples))):
                values[part] = self._values(as_tensor(X[part])).numpy()
        _require_finite(values)
        return values

    def _values(self, X: torch.Tensor) -> torch.Tensor:
        scaling = self._posterior.model.scaling
        return self._draw(scaling.encode(X)) * scaling.y_scale + scaling.y_centre


def check_tensor(X: torch.Tensor, n_columns: int) -> None:
    """Raise unless X (..., d) is finite and has the model's columns."""
    if X.shape[-1] != n_columns:
        raise ValueError(f"X has {X.shape[-1]} columns, but the model was fitted on {n_columns}.")
    if not X.isfinite().all():
        raise ValueError("X has NaN or infinite values. Drop or fill those rows.")
