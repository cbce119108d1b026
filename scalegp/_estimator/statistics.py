"""All that a map or a table shows of a regressor's predictions, from one pass over the points."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from scalegp._estimator.regressor import GPRegressor
from scalegp._runtime.arguments import check_level
from scalegp._table.schema import Encoded


def _checked_limit(gp: GPRegressor, exceed: Any) -> np.ndarray:
    """One number, or one for each of several outputs."""
    names = gp._output_names()
    if isinstance(exceed, Mapping) and set(exceed) == set(names):
        exceed = [exceed[name] for name in names]
    limit = np.asarray(exceed)
    fits = limit.shape == () or (bool(names) and limit.shape == (len(names),))
    if not (fits and limit.dtype.kind in "iuf" and np.isfinite(limit).all()):
        for_each = f", or one for each of {list(names)}" if names else ""
        raise ValueError(f"exceed must be a finite number{for_each}, not {exceed!r}.")
    return limit.astype(float)


class Statistics:
    """The mean and the std; with a `level`, bounds; and the chance to `exceed` any given value."""

    def __init__(
        self, gp: GPRegressor, *, level: float | None, exceed: Any, latent: bool = False
    ) -> None:
        # The caller has a progress bar of its own.
        self._gp = copy.copy(gp).set_params(verbose=False)
        self._latent = latent
        self.level = None if level is None else check_level(level)
        self.limit = None if exceed is None else _checked_limit(gp, exceed)
        self.names = ["mean", "std"]
        self.names += [] if level is None else ["lower", "upper"]
        self.names += [] if exceed is None else ["exceedance"]

    def at(self, X: Encoded, **extras: Any) -> list[np.ndarray]:
        """An array (q,) or (q, t) for each name. `extras` are a `noise_var` or an `exposure`."""
        distribution = self._gp.predict_distribution(X, latent=self._latent, **extras)
        found = [distribution.mean(), distribution.std()]
        if self.level is not None:
            found += distribution.interval(self.level)
        return found if self.limit is None else [*found, distribution.sf(self.limit)]
