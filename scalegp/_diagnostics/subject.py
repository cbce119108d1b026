"""The model under diagnosis, and what a check says of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from scalegp._data.schema import Encoded
from scalegp._estimator.regressor import GPRegressor, fit_quietly, fitted_model
from scalegp._model.fitted import FittedModel
from scalegp.backends._base import Backend

_MOST_TEST_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Finding:
    """One check: whether it passed, what it means, and its numbers by name."""

    ok: bool
    text: str
    numbers: dict[str, Any]


class Subject:
    """A model and its checked rows, shuffled. The last rows are held out of every refit.

    Attributes:
        n_kept: How many rows are not held out.
    """

    def __init__(self, gp: GPRegressor, X: np.ndarray, y: np.ndarray, seed: int) -> None:
        self._gp = gp
        self.model = fitted_model(gp, "diagnose")
        self.seed = seed
        self.rng = np.random.default_rng([seed, 6])
        order = self.rng.permutation(len(y))
        self.X = X[order]
        self.y = y[order]
        self.n_kept = len(y) - min(_MOST_TEST_ROWS, len(y) // 5)
        self.X_test = self.X[self.n_kept :]
        self.y_test = self.y[self.n_kept :]

    def given_backend(self) -> Backend:
        """The user's settings for the backend that ran, without what the fit has learned."""
        kind = type(self.model.backend)
        return self._gp.backend if isinstance(self._gp.backend, kind) else kind()

    def refit(self, backend: Backend, n_rows: int, seed: int | None = None) -> FittedModel:
        """Another backend on the first rows, with the model's own hyperparameters."""
        model = self.model
        again = clone(self._gp).set_params(
            kernel=model.kernel,
            noise=model.noise if model.likelihood._has_noise else None,
            likelihood=model.likelihood,
            backend=backend,
            transform=model.warp and model.warp.kind,
            error_bars="uniform",
            optimize=False,
            warm_start=False,
            checkpoint=None,
            verbose=False,
        )
        if seed is not None:
            again.set_params(random_state=seed)
        fit_quietly(again, Encoded(model.schema, self.X[:n_rows]), self.y[:n_rows])
        return fitted_model(again, "diagnose")
