"""Saved models, as the commands use them."""

from pathlib import Path

from scalegp._data.schema import Schema
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor
from scalegp._model.fitted import FittedModel

Model = GPRegressor | GPClassifier


def load_model(path: Path) -> Model:
    return load(path).set_params(verbose="auto")


def schema_of(gp: Model) -> Schema:
    return gp._record().schema


def input_names(gp: Model) -> list[str]:
    """Empty if the model was fitted to an array."""
    return list(schema_of(gp).names or ())


def target_names(gp: Model) -> list[str]:
    """Empty if y had no names."""
    names = gp._output_names() or [schema_of(gp).target_name]
    return [name for name in names if isinstance(name, str)]


def keeps_rows(gp: Model) -> bool:
    model = gp._record()
    alone = [model] if isinstance(model, FittedModel) else model.alone.values()
    return all(one.pseudo.kept_rows is not None for one in alone)
