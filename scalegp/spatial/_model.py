"""Everything that this package reads from the private parts of a fitted `GPRegressor`."""

from typing import Any

import numpy as np
import torch

from scalegp._data.extent import ranges_of
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp.likelihoods._predictive import Predictive


class ModelView:
    """A fitted model, in the user's units."""

    def __init__(self, gp: GPRegressor) -> None:
        self._gp = gp

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the inputs; empty if the model was fitted to an array."""
        return self._gp._scaling.names or ()

    @property
    def n_columns(self) -> int:
        return self._gp._scaling.n_columns

    @property
    def geographic(self) -> bool:
        return self._gp._scaling.geographic

    @property
    def target_name(self) -> str:
        return self._gp._target_name or "y"

    @property
    def is_poisson(self) -> bool:
        return self._gp._predictor.likelihood == "poisson"

    @property
    def nugget(self) -> float:
        """The variance of the noise, in squared units of y."""
        return float(self._noise().noise_variance)

    def input_ranges(self) -> np.ndarray:
        """The least and greatest training value of each input, (d, 2)."""
        return ranges_of(self._gp._extremes, self.geographic)

    def checked_inputs(self, X: Any) -> np.ndarray:
        """X as an array (n, d), if it has the model's columns."""
        return self._gp._inputs(X)

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        """The trend (n,) at checked inputs (n, d)."""
        return self._gp._trend_at(X)

    @torch.no_grad()
    def mean_semivariance(self, pairs: np.ndarray) -> float:
        """The mean of `(k(a, a) + k(b, b)) / 2 - k(a, b)` over pairs of inputs (m, 2, d)."""
        prior = self._gp._posterior.prior
        ends = prior.scaling.encode(as_tensor(pairs))
        covariance = prior.covariance.matrix(ends, ends).mean(0)
        return float(covariance.trace() / 2 - covariance[0, 1]) * prior.scaling.y_scale**2

    def observe(self, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random observation of each latent value, in the same shape."""
        return self._noise().observe(latent.reshape(1, -1), rng).reshape(latent.shape)

    def _noise(self) -> Predictive:
        """The law of an observation whose latent value is known."""
        return self._gp._predictor.observed(np.zeros(1), np.zeros(1), None)
