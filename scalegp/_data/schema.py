"""A model's description of its columns, through which it reads every kind of table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._data import arrays
from scalegp._data.column_types import check_column_types, warn_of_reordered_index
from scalegp._data.dask_arrays import is_dask
from scalegp._data.dask_rows import DaskRows
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp.sources import Parquet

CheckInputs = Callable[[Any], np.ndarray]


@cache
def _stand_in(owner: str) -> type[BaseEstimator]:
    """Scikit-learn's checks keep the columns on an estimator, and name its class in messages."""
    return type(owner, (BaseEstimator,), {})


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns that a model was fitted to.

    Attributes:
        owner: The name of the estimator's class, for messages.
        names: Of the inputs, if the table had any.
        geographic: Whether the first two inputs are longitude and latitude.
        classes: A classifier's labels, in the order in which it numbers them.
        time_column: The position of the input that holds the time, if one was named.
    """

    owner: str
    n_columns: int
    names: tuple[str, ...] | None
    geographic: bool
    target_name: str | None = None
    classes: np.ndarray | None = None
    time_column: int | None = None

    @classmethod
    def _recorded_on(cls, estimator: BaseEstimator, geographic: bool) -> "Schema":
        names = tuple(getattr(estimator, "feature_names_in_", ())) or None
        return cls(type(estimator).__name__, estimator.n_features_in_, names, geographic)

    @classmethod
    def of_inputs(cls, owner: str, X: Any, geographic: bool) -> tuple["Schema", np.ndarray]:
        """The schema of training inputs in memory, and those as a checked array (n, d)."""
        estimator = _stand_in(owner)()
        checked = arrays.check_inputs(estimator, X, reset=True, geographic=geographic)
        return cls._recorded_on(estimator, geographic), checked

    @classmethod
    def of_rows(
        cls, owner: str, X: Any, y: Any, noise_var: Any, *, geographic: bool, seed: int
    ) -> tuple["Schema", Rows]:
        """The schema of training data of any kind, and those as checked rows."""
        estimator = _stand_in(owner)()
        check = partial(arrays.check_inputs, estimator, reset=True, geographic=geographic)
        rows = _open_rows(X, y, noise_var, check, None, geographic, seed)
        schema = cls._recorded_on(estimator, geographic)
        return replace(schema, target_name=_target_name(X, y)), rows

    def position(self, column: Any, argument: str) -> int:
        """Of an input that the user's `argument` gives by name or position."""
        names = self.names or ()
        if isinstance(column, str) and column in names:
            return names.index(column)
        if np.issubdtype(type(column), np.integer) and -self.n_columns <= column < self.n_columns:
            return int(column) % self.n_columns
        known = f"one of the names {list(names)}, or " if names else ""
        raise ValueError(
            f"{argument}={column!r} is not a column of X. Give {known}a position from 0 to "
            f"{self.n_columns - 1}."
        )

    def axes(self, columns: Sequence[int]) -> tuple[int, ...]:
        """The internal inputs that stand for these. On the globe, the position has three."""
        if not self.geographic:
            return tuple(columns)
        if (0 in columns) != (1 in columns):
            raise ValueError(
                "With geographic=True, longitude and latitude are one position. List both in "
                "mean=, or neither. For a slope in latitude alone, add a copy of that column."
            )
        internal = {0: [0, 1, 2], 1: []}
        return tuple(axis for column in columns for axis in internal.get(column, [column + 1]))

    def with_time(self, time: Any) -> "Schema":
        """With the user's argument `time`: the name or position of an input, or None."""
        if time is None:
            return self
        column = self.position(time, "time")
        if self.geographic and column < 2:
            raise ValueError(
                f"time={time!r} is one of the first two columns, which with geographic=True are "
                "longitude and latitude. Put the time after them."
            )
        return replace(self, time_column=column)

    @property
    def place_columns(self) -> list[int]:
        """The inputs that say where a row lies: the first two that are not the time."""
        return [column for column in range(self.n_columns) if column != self.time_column][:2]

    def attributes(self) -> dict[str, Any]:
        """The columns, as scikit-learn's estimators show them."""
        found: dict[str, Any] = {"n_features_in_": self.n_columns}
        if self.names:
            found["feature_names_in_"] = np.array(self.names, dtype=object)
        return found

    def inputs(self, X: Any) -> np.ndarray:
        """X as a finite array (n, d), if it has these columns."""
        estimator = _stand_in(self.owner)()
        vars(estimator).update(self.attributes())
        return arrays.check_inputs(estimator, X, reset=False, geographic=self.geographic)

    def rows(self, X: Any, y: Any, noise_var: Any) -> Rows:
        """Checked rows in the user's units. Nothing large is copied or loaded."""
        return _open_rows(X, y, noise_var, self.inputs, self.names, self.geographic, seed=0)

    def check_dask(self, X: Any) -> None:
        """Raise unless a Dask collection has these columns."""
        self.inputs(_example_row(_dask_columns(X)))

    def check_tensor(self, X: Tensor) -> None:
        """Raise unless X (..., d) is finite and has these columns."""
        if X.shape[-1] != self.n_columns:
            raise ValueError(
                f"X has {X.shape[-1]} columns, but the model was fitted on {self.n_columns}."
            )
        if not X.isfinite().all():
            raise ValueError("X has NaN or infinite values. Drop or fill those rows.")

    def check_part(self, X: np.ndarray) -> None:
        """Raise unless finite rows (n, d), from somewhere in a longer table, are possible."""
        if self.geographic:
            arrays.check_angles(X, located=False)

    def as_table(self, X: np.ndarray) -> Any:
        """An array (n, d) in the form in which the model was fitted."""
        import pandas as pd

        return pd.DataFrame(X, columns=self.names, copy=False) if self.names else X

    def label(self, column: int) -> str:
        """The input's name, or one made up from its position."""
        return self.names[column] if self.names else f"x{column}"


def _example_row(names: Sequence[Any]) -> Any:
    """A table with the columns of one that is not in memory."""
    import pandas as pd

    return pd.DataFrame(np.zeros((1, len(names))), columns=list(names))


def _dask_columns(X: Any) -> Sequence[Any]:
    if X.ndim != 2:
        raise ValueError("X must have rows and columns. For one input, reshape(-1, 1).")
    check_column_types(X._meta, "X", "Leave it out, or encode it as numbers.")
    return X.columns if hasattr(X, "columns") else range(X.shape[1])


def _on_the_globe(batch: Batch) -> Batch:
    arrays.check_angles(batch.X.numpy(), located=False)
    return batch


def _open_parquet(source: Parquet, known_names: Sequence[str] | None, seed: int) -> Any:
    from scalegp._data.parquet_rows import ParquetRows

    inputs = [source.inputs] if isinstance(source.inputs, str) else source.inputs
    outputs = [source.target] if source.noise_var is None else [source.target, source.noise_var]
    named = outputs if inputs is None else [*inputs, *outputs]
    if len(set(named)) < len(named):
        raise ValueError(f"The inputs and the target must all be different columns, not {named}.")
    if inputs is None:
        inputs = known_names
    return ParquetRows.open(source.path, None if inputs is None else list(inputs), outputs, seed)


def _open_rows(
    X: Any,
    y: Any,
    noise_var: Any,
    check_inputs: CheckInputs,
    known_names: Sequence[str] | None,
    geographic: bool,
    seed: int,
) -> Rows:
    if isinstance(X, Parquet):
        if y is not None or noise_var is not None:
            raise ValueError("Pass a Parquet source alone: it names its own target and noise_var.")
        streamed = _open_parquet(X, known_names, seed)
        check_inputs(_example_row(streamed.names))
    elif is_dask(X) and y is not None:
        check_inputs(_example_row(_dask_columns(X)))
        check_column_types(getattr(y, "_meta", y), "y", "For classes, use GPClassifier.")
        streamed = DaskRows.open(X, y, noise_var, seed)
    else:
        arrays.require_target(y)
        warn_of_reordered_index(X, y, "y")
        warn_of_reordered_index(X, noise_var, "noise_var")
        X = check_inputs(X)
        y = arrays.check_target(y, len(X))
        return ArrayRows(X, y, arrays.check_noise_var(noise_var, len(X)))
    return streamed.mapped(_on_the_globe) if geographic else streamed


def _target_name(X: Any, y: Any) -> str | None:
    name = X.target if isinstance(X, Parquet) else getattr(y, "name", None)
    # A Dask array's name is a key of its graph.
    return name if isinstance(name, str) and not hasattr(y, "chunks") else None
