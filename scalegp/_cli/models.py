"""Saved models, as the commands use them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from scalegp._data.schema import Schema
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fitted import FittedModel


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


def _model(gp: GPRegressor) -> FittedModel:
    return fitted_model(gp, "The command")


def schema_of(gp: GPRegressor) -> Schema:
    return _model(gp).schema


def input_names(gp: GPRegressor) -> list[str]:
    """Empty if the model was fitted to an array."""
    return list(_model(gp).schema.names or ())


def target_name(gp: GPRegressor) -> str | None:
    return _model(gp).schema.target_name


def keeps_rows(gp: GPRegressor) -> bool:
    return _model(gp).kept_rows is not None


def predict(
    gp: GPRegressor, inputs: list[pa.Array], noise_var: np.ndarray | None, level: float
) -> Prediction:
    """At the inputs of a part of a table, with any known noise variances (n,)."""
    model = _model(gp)
    schema = model.schema
    columns = [schema.column(place).read(one.to_pandas()) for place, one in enumerate(inputs)]
    cells = np.column_stack(columns)
    schema.check_part(cells)
    X = schema.encode(cells)
    predictive = model.predictive(
        X, model.known_noise(model.likelihood._known(noise_var, None), len(X))
    )
    lower, upper = model.interval(X, predictive, level)
    return Prediction(predictive.mean, predictive.std, lower, upper)
