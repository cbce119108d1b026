"""A posterior's answers as NumPy arrays in the user's units, computed in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scalegp._data.scaling import Scaling
from scalegp._evaluation.conformal import Calibration
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.progress import Progress
from scalegp._runtime.threads import serial_blas
from scalegp.backends._base import Paths, Posterior
from scalegp.likelihoods._predictive import Gaussian, Poisson, Predictive, StudentT
from scalegp.likelihoods._training import check_counts

_FEW_POINTS = 4


def _require_finite(*results: np.ndarray) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise ValueError(
            "The prediction overflowed, because some inputs lie extremely far from the training "
            "rows. Check their units."
        )


def in_chunks(
    function: Callable[[torch.Tensor], torch.Tensor],
    X: np.ndarray,
    scaling: Scaling,
    width: int,
    verbose: bool | str = False,
) -> np.ndarray:
    """`function` of the internal inputs, whose every row needs `width` numbers of working space."""
    parts, results = spans(len(X), chunk_rows(width, scaling.device)), None
    progress = Progress(verbose if len(parts) > 1 else False)
    with torch.no_grad(), serial_blas(), progress.stage("Predicting", len(X), "row") as tick:
        for part in parts:
            values = function(scaling.encode(as_tensor(X[part]))).cpu().numpy()
            results = np.empty((len(X), *values.shape[1:])) if results is None else results
            results[part] = values
            tick(len(values))
    assert results is not None
    _require_finite(results)
    return results


@dataclass(frozen=True)
class Predictor:
    """All that prediction needs. Inputs are checked arrays (n, d) in the user's units.

    `degrees` are those of a Student-t likelihood.
    """

    posterior: Posterior
    noise: float
    likelihood: str = "gaussian"
    degrees: float | None = None
    calibration: Calibration | None = None

    @property
    def scaling(self) -> Scaling:
        return self.posterior.prior.scaling

    def latent(self, X: np.ndarray, verbose: bool | str = False) -> tuple[np.ndarray, np.ndarray]:
        """The latent function's mean and variance (n,)."""

        def moments(points: torch.Tensor) -> torch.Tensor:
            return torch.stack(self.posterior.marginals(points), 1)

        scaling, quick = self.scaling, None
        if len(X) <= _FEW_POINTS and not scaling.geographic:
            with np.errstate(all="ignore"):
                quick = self.posterior.quick_marginals(
                    (X - scaling.centre.numpy()) / scaling.scale.numpy()
                )
        mean, variance = quick or in_chunks(moments, X, scaling, self.posterior.width, verbose).T
        _require_finite(mean, variance)
        return mean * scaling.y_scale + scaling.y_centre, variance.clip(0) * scaling.y_scale**2

    def latent_mean(self, X: np.ndarray, verbose: bool | str = False) -> np.ndarray:
        mean = in_chunks(self.posterior.mean, X, self.scaling, self.posterior.width, verbose)
        return mean * self.scaling.y_scale + self.scaling.y_centre

    def joint(self, X: np.ndarray, what: str, remedy: str) -> tuple[np.ndarray, np.ndarray]:
        """The latent mean (n,) and covariance (n, n). `what` and `remedy` word a refusal."""
        what, scaling = f"{what} of {len(X):,} points", self.scaling
        for width in (len(X), self.posterior.width):
            require_matrix(len(X), width, copies=5, what=what, remedy=remedy, device=scaling.device)
        with torch.no_grad(), serial_blas():
            mean, covariance = self.posterior.joint(scaling.encode(as_tensor(X)))
            covariance = (covariance + covariance.T).mul_(scaling.y_scale**2 / 2)
            covariance.diagonal().clamp_(min=0)
        results = mean.cpu().numpy() * scaling.y_scale + scaling.y_centre, covariance.cpu().numpy()
        _require_finite(*results)
        return results

    def observed(self, mean: np.ndarray, variance: np.ndarray, known: Any) -> Predictive:
        """The law of observations with these latent moments, and known noise (n,) or None."""
        noise = self.noise if known is None else self.noise + known.astype(float)
        if self.degrees is not None:
            return StudentT(mean, variance, noise, self.degrees)
        return (Poisson if self.likelihood == "poisson" else Gaussian)(mean, variance, noise)

    def check_targets(self, y: torch.Tensor) -> None:
        if self.likelihood == "poisson":
            check_counts(y)

    def points(self, X: np.ndarray) -> np.ndarray:
        """Coordinates in which distances are counted in length scales."""
        return in_chunks(self.posterior.prior.covariance.coordinates, X, self.scaling, 64)

    def local_unit(self, X: np.ndarray, predictive: Predictive) -> np.ndarray:
        """The size of error that the calibration expects at each point."""
        assert self.calibration is not None
        return predictive.scale * self.calibration.scale(self.points(X))

    def around(
        self, predictive: Predictive, unit: np.ndarray, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        assert self.calibration is not None
        reach = self.calibration.quantile(level) * unit
        return predictive.snap(predictive.mean - reach, predictive.mean + reach)

    def interval(
        self, X: np.ndarray, predictive: Predictive, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.calibration is None:
            return predictive.interval(level)
        return self.around(predictive, self.local_unit(X, predictive), level)


@dataclass(frozen=True, repr=False)
class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    _draw: Paths
    _posterior: Posterior
    _check: Callable[[Any], np.ndarray]
    _n_samples: int

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        scaling = self._posterior.prior.scaling
        if isinstance(X, torch.Tensor):
            flat = X.reshape(-1, X.shape[-1])
            check_tensor(flat, scaling.n_columns)
            values = self._draw(scaling.encode(flat.double())) * scaling.y_scale + scaling.y_centre
            return values.reshape(*X.shape[:-1], -1).to(X.device, torch.result_type(X, 1.0))
        X, width = self._check(X), max(self._posterior.width, self._n_samples)
        require_matrix(len(X), self._n_samples, copies=2, what="The draws", remedy="Ask for fewer.")
        return in_chunks(self._draw, X, scaling, width) * scaling.y_scale + scaling.y_centre


def check_tensor(X: torch.Tensor, n_columns: int) -> None:
    """Raise unless X (..., d) is finite and has the model's columns."""
    if X.shape[-1] != n_columns:
        raise ValueError(f"X has {X.shape[-1]} columns, but the model was fitted on {n_columns}.")
    if not X.isfinite().all():
        raise ValueError("X has NaN or infinite values. Drop or fill those rows.")
