"""Saved models, as the commands use them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp._data.schema import Encoded, Schema
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.loading import load
from scalegp._estimator.regressor import GPRegressor
from scalegp._estimator.statistics import Statistics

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
    outputs = gp._several()
    names = outputs.names if outputs else [schema_of(gp).target_name]
    return [name for name in names if isinstance(name, str)]


def keeps_rows(gp: GPRegressor) -> bool:
    return gp._fitted().kept_rows is not None


@dataclass(frozen=True)
class Question:
    """What `predict` adds to a table."""

    gp: Model
    level: float
    exceed: float | None

    def _statistics(self) -> Statistics:
        assert isinstance(self.gp, GPRegressor)
        return Statistics(self.gp, level=self.level, exceed=self.exceed)

    @property
    def fields(self) -> list[pa.Field]:
        if isinstance(self.gp, GPClassifier):
            if self.exceed is not None:
                raise ValueError("A classifier gives probabilities, so takes no --exceed.")
            chances = [f"probability_{label}" for label in self.gp.classes_]
            label = pa.field("class", pa.array(self.gp.classes_).type)
            return [label, *(pa.field(name, pa.float64()) for name in chances)]
        names = self._statistics().names
        if outputs := self.gp._several():
            names = [f"{name}_{output}" for output in outputs.names for name in names]
        return [pa.field(name, pa.float64()) for name in names]

    def answers(self, inputs: list[pa.Array], extras: dict[str, np.ndarray]) -> list[np.ndarray]:
        """At the inputs of a part of a table, with any `noise_var` or `exposure` (n,)."""
        schema = schema_of(self.gp)
        columns = [schema.column(place).read(one.to_pandas()) for place, one in enumerate(inputs)]
        cells = np.column_stack(columns)
        schema.check_part(cells)
        X: Any = Encoded(schema, schema.encode(cells))
        if isinstance(self.gp, GPRegressor):
            values = np.stack(self._statistics().at(X, **extras), -1)
            return list(values.reshape(len(cells), -1).T.copy())
        if extras:
            raise ValueError("A classifier takes no --noise-var or --exposure.")
        chances = self.gp.predict_proba(X)
        return [self.gp.classes_[chances.argmax(1)], *chances.T.copy()]
