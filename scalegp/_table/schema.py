"""A model's description of its columns, through which it reads every kind of table."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._table import arrays, columns
from scalegp._table.columns import Column, Columns, Kind, as_frame, position_of
from scalegp._table.dates import in_words
from scalegp._table.encoding import Encoding, Feature
from scalegp._table.fill_values import refuse_codes
from scalegp._table.rows import Batch
from scalegp._table.scaling import Extent

_NUMBER = Column()


@cache
def _empty_estimator(owner: str) -> type[BaseEstimator]:
    """Scikit-learn's checks keep the columns on an estimator, and name its class in messages."""
    return type(owner, (BaseEstimator,), {})


class Encoded(NamedTuple):
    """Features (n, D) that `schema` has made, to be passed wherever a table can be."""

    schema: "Schema"
    X: np.ndarray


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns that a model was fitted to.

    A table's d columns are read as *cells*, which are floats, and those are encoded as the model's
    D *features*. For a complete table of numbers, all three are the same.

    Attributes:
        owner: The name of the estimator's class, for messages.
        names: Of the inputs, if the table had any.
        geographic: Whether the first two inputs are longitude and latitude.
        classes: A classifier's labels, in the order in which it numbers them.
        time_column: The position of the input that holds the time, if there is one.
        needs_time: Whether a row without it is refused: if the user named it, or it is all of X.
        columns: How each input is read, unless all are of a numeric type.
        encoding: None if the features are the cells.
        ranges: The least and the greatest value (d + 1, 2) of each input and then of y, by which
            a code such as -9999 in a later row is told from a value. Infinite where none is sought.
    """

    owner: str
    n_columns: int
    names: tuple[str, ...] | None
    geographic: bool
    target_name: str | None = None
    exposure_name: str | None = None
    classes: np.ndarray | None = None
    time_column: int | None = None
    needs_time: bool = True
    columns: Columns | None = None
    encoding: Encoding | None = None
    ranges: np.ndarray | None = None

    @classmethod
    def of_numbers(cls, owner: str, X: Any, geographic: bool) -> tuple["Schema", np.ndarray]:
        """The schema of numeric training inputs in memory, and their checked cells (n, d)."""
        estimator = _empty_estimator(owner)()
        cells = arrays.check_inputs(estimator, X, reset=True, geographic=geographic, gaps=True)
        names = tuple(getattr(estimator, "feature_names_in_", ())) or None
        return cls(owner, estimator.n_features_in_, names, geographic), cells

    @classmethod
    def of_titles(cls, owner: str, titles: Sequence[Any], geographic: bool) -> "Schema":
        """That of a table with this header, whose columns are yet to be surveyed."""
        return cls.of_numbers(owner, _example_row(titles), geographic)[0]

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Schema":
        """From `dataclasses.asdict`."""
        saved, encoding = state["columns"], state["encoding"]
        return replace(
            cls(**state),
            columns=saved and tuple(map(Column.restore, saved)),
            encoding=encoding and Encoding.restore(encoding),
        )

    def position(self, column: Any, argument: str) -> int:
        """Of an input that the user's `argument` gives by name or position."""
        return position_of(column, self.names or (), self.n_columns, argument)

    def of_kind(self, *kinds: Kind) -> list[int]:
        """The positions of such inputs."""
        return [place for place in range(self.n_columns) if self.column(place).kind in kinds]

    def column(self, place: int) -> Column:
        return self.columns[place] if self.columns else _NUMBER

    @property
    def readers(self) -> Columns:
        return self.columns or (_NUMBER,) * self.n_columns

    @property
    def is_mixed(self) -> bool:
        """Whether it has dates or categories."""
        return bool(self.of_kind("time", "category"))

    @property
    def features(self) -> tuple[Feature, ...]:
        if self.encoding is not None:
            return self.encoding.features
        return tuple(Feature(self.label(i), i, "number") for i in range(self.n_columns))

    @property
    def owners(self) -> np.ndarray:
        """The column (D,) of each feature."""
        return np.array([feature.column for feature in self.features])

    @property
    def labels(self) -> list[str]:
        """The names of the features."""
        return [feature.name for feature in self.features]

    def label(self, column: int) -> str:
        """The input's name, or one made up from its position."""
        return self.names[column] if self.names else f"x{column}"

    def in_words(self, feature: int, value: float) -> str:
        """One of a feature's values, as a date if it is one."""
        column = self.column(feature) if feature < self.n_columns else _NUMBER
        if column.kind == "time":
            return in_words(value, column.zone)
        return f"{value:.6g}"

    def axes(self, features: Sequence[int]) -> tuple[int, ...]:
        """The internal inputs that stand for these. On the globe, the position has three."""
        if not self.geographic:
            return tuple(features)
        if (0 in features) != (1 in features):
            raise ValueError(
                "With geographic=True, longitude and latitude are one position. List both in "
                "mean=, or neither. For a slope in latitude alone, add a copy of that column."
            )
        internal = {0: [0, 1, 2], 1: []}
        return tuple(axis for place in features for axis in internal.get(place, [place + 1]))

    def with_time(self, time: Any) -> "Schema":
        """With the user's argument `time`. None is the column of dates, if there is just one."""
        dates = self.of_kind("time")
        if time is None:
            if len(dates) != 1 or self.n_gaps[dates[0]]:
                return self
            return replace(self, time_column=dates[0], needs_time=self.n_columns == 1)
        column = self.position(time, "time")
        if self.geographic and column < 2:
            raise ValueError(
                f"time={time!r} is one of the first two columns, which with geographic=True are "
                "longitude and latitude. Put the time after them."
            )
        if column in self.of_kind("category"):
            raise ValueError(
                f"time={time!r} holds labels. Convert it to numbers, or with pandas.to_datetime."
            )
        return replace(self, time_column=column, needs_time=True)

    def given_gaps(self, n_gaps: Sequence[int]) -> "Schema":
        """For training rows that lack each input so often. Dates with gaps are not the time."""
        self._require_places_and_times(n_gaps)
        is_incomplete = self.time_column is not None and n_gaps[self.time_column]
        return replace(self, time_column=None) if is_incomplete else self

    def with_levels(self, place: int, labels: tuple[str, ...]) -> "Schema":
        """A category that takes just these labels. Those that it has keep their numbers."""
        column = self.column(place)
        closed = Column("category", labels, is_closed=True)
        seen = set(closed.read(pd.Series(column.levels, name=self.label(place))).tolist())
        more = tuple(label for number, label in enumerate(labels) if number not in seen)
        readers = list(self.readers)
        readers[place] = replace(closed, levels=column.levels + more)
        return replace(self, columns=tuple(readers))

    @property
    def place_columns(self) -> list[int]:
        """The inputs that say where a row lies: the first two of numbers that are not the time."""
        return [column for column in self.of_kind("number") if column != self.time_column][:2]

    def attributes(self) -> dict[str, Any]:
        """The columns, as scikit-learn's estimators show them."""
        found: dict[str, Any] = {"n_features_in_": self.n_columns}
        if self.names:
            found["feature_names_in_"] = np.array(self.names, dtype=object)
        return found

    @property
    def n_gaps(self) -> tuple[int, ...]:
        """How many training rows lacked each input."""
        return (0,) * self.n_columns if self.encoding is None else self.encoding.n_gaps

    @property
    def takes_gaps(self) -> bool:
        """In a plain array, an unforeseen NaN is more likely a fault than a gap."""
        return bool(self.names or self.columns or any(self.n_gaps))

    def _check_numbers(self, X: Any) -> np.ndarray:
        estimator = _empty_estimator(self.owner)()
        vars(estimator).update(self.attributes())
        return arrays.check_inputs(
            estimator, X, reset=False, geographic=self.geographic, gaps=self.takes_gaps
        )

    def check_titles(self, titles: Sequence[Any]) -> None:
        """Raise unless a table with this header has these columns."""
        self._check_numbers(_example_row(titles))

    def cells(self, X: Any) -> np.ndarray:
        """X in memory as floats (n, d), if it has these columns. A gap is NaN."""
        if self.columns is None:
            return self._check_numbers(X)
        arrays.require_in_memory(X)
        if self.n_columns == 1 and isinstance(X, list | tuple | np.ndarray) and np.ndim(X) == 1:
            X = pd.Series(X)  # in which dates may be text or objects
        frame = as_frame(X)
        if columns.are_times(X) and self.n_columns == 1:
            frame.columns = pd.Index(self.names or [0])
        self.check_titles(frame.columns)
        cells = columns.read_frame(self.columns, frame)
        arrays.check_cells(cells, geographic=self.geographic, gaps=True)
        return cells

    def _require_places_and_times(self, has_gaps: Sequence[int] | np.ndarray) -> None:
        """Raise if `has_gaps` marks an input without which a row is nowhere."""
        needed = {0: "longitude", 1: "latitude"} if self.geographic else {}
        if self.time_column is not None and self.needs_time:
            needed[self.time_column] = "time"
        for column, meaning in needed.items():
            if has_gaps[column]:
                raise ValueError(
                    f"The column {self.label(column)!r} has NaN or missing values, but is the "
                    f"{meaning}, which every row needs. Drop or fill those rows."
                )

    def widened(self, added: Extent) -> "Schema":
        """With the ranges of the inputs extended to those of more rows."""
        if self.ranges is None:
            return self
        ranges, more = self.ranges.copy(), added.ranges(self.n_columns)
        ranges[:-1, 0] = np.fmin(ranges[:-1, 0], more[:-1, 0])
        ranges[:-1, 1] = np.fmax(ranges[:-1, 1], more[:-1, 1])
        return replace(self, ranges=ranges)

    def for_target(self, y_range: np.ndarray) -> "Schema":
        """For one of several outputs, whose least and greatest values are these (2,)."""
        if self.ranges is None:
            return self
        return replace(self, ranges=np.vstack([self.ranges[:-1], y_range]))

    def title(self, column: int) -> str:
        """What a message calls an input, or y, which follows the inputs."""
        if column == self.n_columns:
            return "y"
        return f"The column {self.names[column] if self.names else column!r} of X"

    def refuse_fill_values(self, cells: np.ndarray, y: np.ndarray | None = None) -> None:
        """Raise if new rows (n, d), or their y (n,), have a code for a missing value."""
        if self.ranges is None:
            return
        refuse_codes(cells, self.ranges[:-1], self.title)
        if y is not None:
            refuse_codes(y[:, None], self.ranges[-1:], lambda _: "y")

    def encode(self, cells: np.ndarray) -> np.ndarray:
        """The features (n, D) of new rows. They are NaN at a gap or a new level."""
        self.refuse_fill_values(cells)
        has_gaps = arrays.columns_with_gaps(cells) if self.takes_gaps else np.zeros(1)
        if has_gaps.any():
            self._require_places_and_times(has_gaps)
            places = np.flatnonzero(has_gaps).tolist()
            unforeseen = [self.label(place) for place in places if not self.n_gaps[place]]
            if unforeseen:
                warnings.warn(
                    f"The columns {unforeseen} have missing values here, but had none in the "
                    "training rows. Those predictions have a wider std.",
                    stacklevel=2,
                )
        return self.features_of(cells)

    def features_of(self, cells: Any) -> Any:
        """The same, unchecked."""
        if self.encoding is None:
            return cells
        # Nothing is known of what a value does in a column that never had one.
        was_empty = np.equal(self.n_gaps, self.encoding.n_rows)
        return self.encoding(np.where(was_empty, np.nan, cells) if was_empty.any() else cells)

    def encode_rows(self, rows: Batch) -> Batch:
        """The same for a batch."""
        features = np.ascontiguousarray(self.encode(rows.X.numpy()))
        return rows._replace(X=torch.from_numpy(features))

    def inputs(self, X: Any) -> np.ndarray:
        """The features (n, D) of X in memory, if it has these columns."""
        return X.X if isinstance(X, Encoded) else self.encode(self.cells(X))

    def new_levels(self, X: Any, features: np.ndarray) -> np.ndarray:
        """Numbers (n,) that rows of X share if they have the same new levels, or -1 for none."""
        categories = self.of_kind("category")
        is_new = np.isnan(features[:, categories])
        if not is_new.any() or isinstance(X, Encoded):
            return np.where(is_new.any(axis=1), 0, -1)
        labels = np.where(is_new, as_frame(X).iloc[:, categories].to_numpy(str), "")
        _, numbers = np.unique(labels, axis=0, return_inverse=True)
        return np.where(is_new.any(axis=1), numbers.ravel(), -1)

    def tensor_cells(self, X: Tensor) -> np.ndarray:
        """Those (n, d) of X (..., d), in which a time is in days and a level is its own label."""
        cells = X.detach().reshape(-1, self.n_columns).double().cpu().numpy().copy()
        for place in self.of_kind("category"):
            cells[:, place] = self.column(place).read(pd.Series(cells[:, place]))
        return cells

    def check_tensor(self, X: Tensor) -> None:
        """Raise unless X (..., d) is finite and can stand for these columns."""
        if X.shape[-1] != self.n_columns:
            raise ValueError(
                f"X has {X.shape[-1]} columns, but the model was fitted on {self.n_columns}."
            )
        if not X.isfinite().all():
            raise ValueError("X has NaN or infinite values. Drop or fill those rows.")
        for place, column in enumerate(self.columns or ()):
            if not column.has_numeric_labels:
                raise ValueError(
                    f"A tensor cannot hold the words of the column {self.label(place)!r}. Number "
                    "its levels, list it in categorical=, and fit again."
                )

    def encoded_part(self, cells: np.ndarray) -> Encoded:
        """The features of cells (n, d) from somewhere in a longer table, if they are possible."""
        arrays.check_cells(cells, geographic=False, gaps=self.takes_gaps)
        if self.geographic:
            arrays.check_angles(cells, located=False)
        return Encoded(self, self.encode(cells))


def _example_row(titles: Sequence[Any]) -> pd.DataFrame:
    """A table with the columns of one that is not at hand as numbers."""
    return pd.DataFrame(np.zeros((1, len(titles))), columns=list(titles))
