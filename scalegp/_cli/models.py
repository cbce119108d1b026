"""Saved models, as the commands use them. Only this module reads a model's private state."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from scalegp._data import arrays
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor


class Prediction(NamedTuple):
    """What is known of new observations: arrays (n,), in the target's units."""

    mean: np.ndarray
    std: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def load_regressor(path: Path) -> GPRegressor:
    gp = load(path)
    if not isinstance(gp, GPRegressor):
        raise ValueError(f"{path} holds a classifier. Use it from Python, with scalegp.load.")
    return gp.set_params(verbose="auto")


def input_names(gp: GPRegressor) -> list[str]:
    """Empty if the model was fitted to an array."""
    return list(gp._scaling.names or ())


def target_name(gp: GPRegressor) -> str | None:
    return gp._target_name


def keeps_rows(gp: GPRegressor) -> bool:
    return gp._posterior.training_rows is not None


def predict(
    gp: GPRegressor, X: np.ndarray, noise_var: np.ndarray | None, level: float
) -> Prediction:
    """At inputs (n, d), with any known noise variances (n,).

    The estimator's `predict` and `predict_interval` would each compute the posterior.
    """
    if gp._scaling.geographic:
        arrays.check_angles(X, located=False)
    predictor = gp._predictor
    known_noise = gp._known_noise(noise_var, len(X))
    observed = predictor.observed(*predictor.latent(X), known_noise)
    lower, upper = predictor.interval(X, observed, level)
    return Prediction(observed.mean, observed.std, lower, upper)
