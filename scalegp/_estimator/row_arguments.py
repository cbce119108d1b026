"""Checks of the arguments that have a value for each row."""

from typing import Any

import numpy as np

from scalegp._data import arrays
from scalegp._data.dask_rows import is_dask
from scalegp._data.rows import ArrayRows, Rows
from scalegp._runtime.devices import on_host
from scalegp.likelihoods._base import Likelihood


def check_known(likelihood: Likelihood, X: Any, noise_var: Any, exposure: Any) -> Any:
    """What the likelihood takes of the two. An exposure is checked here, under its own name."""
    known = likelihood._known(noise_var, exposure)
    if exposure is None or is_dask(exposure):
        return known
    arrays.require_same_order(X, exposure, "exposure")
    values = np.asarray(on_host(exposure))
    checked = arrays.check_exposure(values, values.size)
    assert checked is not None
    return checked if values.ndim else float(values)


def check_marks(X: Any, rows: Rows, censored: Any) -> np.ndarray | None:
    if censored is None:
        return None
    if not isinstance(rows, ArrayRows):
        raise ValueError("censored= needs rows in memory. Load them into a DataFrame or an array.")
    arrays.require_same_order(X, censored, "censored")
    return arrays.check_censored(censored, rows.count)
