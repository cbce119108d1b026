"""Finding how to read each column of a table, which may come in parts; and reading it so."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from scalegp._data.columns import NO_LABEL, Column, Kind, kind_of, labels_of
from scalegp._runtime.devices import on_host

Columns = tuple[Column, ...]
# Applies a function to each part of a table, as a frame of the columns at the given positions.
EachPart = Callable[[Callable[[pd.DataFrame], Any], list[int]], Iterable[Any]]

# Beyond this, the labels alone would take hundreds of megabytes.
_MOST_LEVELS = 2**20
# Parts that disagree are read as the later of these.
_KINDS: tuple[Kind, ...] = ("number", "duration", "time", "category")
# Text with this many levels, nearly all of one such form, was hardly meant as labels.
_SUSPECT_FROM = 10
_SUSPECT_SHARE = 0.8
_NUMBER = re.compile(r"[+-]?\d[\d,.]*")
_DATE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}\b.*")


def is_table(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, or any array with rows and columns, in pandas."""
    if isinstance(X, pd.DataFrame):
        return X
    if is_table(X):
        return nw.from_native(X).to_pandas()
    if hasattr(X, "collect"):
        raise TypeError("X is a lazy table. Call collect() on it.")
    X = on_host(X)
    if np.ndim(X) != 2:
        raise ValueError("X must have rows and columns. For one input, reshape(-1, 1).")
    return pd.DataFrame(X)


def not_numeric(table: Any) -> list[int]:
    """The positions of the columns whose type is not that of a number."""
    if isinstance(table, pd.DataFrame):
        return [place for place, dtype in enumerate(table.dtypes) if not is_numeric_dtype(dtype)]
    dtypes = nw.from_native(table).schema.dtypes()
    return [
        place
        for place, dtype in enumerate(dtypes)
        if not (dtype.is_numeric() or dtype == nw.Boolean)
    ]


def whole_table(frame: pd.DataFrame) -> EachPart:
    """The one part of a table in memory."""
    return lambda function, positions: [function(frame.iloc[:, positions])]


def _kinds(part: pd.DataFrame) -> list[int]:
    return [_KINDS.index(kind_of(cells)) for _, cells in part.items()]


def _labels(part: pd.DataFrame) -> list[list[str]]:
    return [labels_of(cells)[1] for _, cells in part.items()]


def _levels(each_part: EachPart, positions: list[int], titles: Sequence[Any]) -> list[set[str]]:
    levels: list[set[str]] = [set() for _ in positions]
    for found in each_part(_labels, positions) if positions else ():
        for position, known, labels in zip(positions, levels, found, strict=True):
            known.update(labels)
            if len(known) > _MOST_LEVELS:
                raise ValueError(
                    f"The column {titles[position]!r} has over {_MOST_LEVELS:,} different labels, "
                    "as an identifier has. Leave it out, or group its labels."
                )
    return levels


def _warn_of_misread_text(title: Any, levels: Sequence[str]) -> None:
    labels = [label for label in levels if label != NO_LABEL][:1000]
    if len(labels) < _SUSPECT_FROM:
        return
    enough = _SUSPECT_SHARE * len(labels)
    if sum(map(bool, map(_DATE.fullmatch, labels))) >= enough:
        remedy = "Convert it, as with pandas.to_datetime"
        looks_like = "dates"
    elif sum(map(bool, map(_NUMBER.fullmatch, labels))) >= enough:
        odd = next(label for label in reversed(levels) if kind_of(pd.Series([label])) != "number")
        remedy = f"Mend cells such as {odd!r}, or make them NaN"
        looks_like = "numbers"
    else:
        return
    warnings.warn(
        f"The column {title!r} looks like {looks_like}, but is text, so it is read as a category. "
        f"{remedy}; or, if these are labels, list it in categorical=.",
        stacklevel=2,
    )


def survey(
    each_part: EachPart, titles: Sequence[Any], doubtful: list[int], labelled: Collection[int]
) -> Columns | None:
    """How to read each column, or None if all hold plain numbers.

    Args:
        doubtful: The positions of the columns whose type is not that of a number.
        labelled: Those of the columns that are categories, whatever they hold.
    """
    if not doubtful and not labelled:
        return None
    kinds: list[Kind] = ["category" if i in labelled else "number" for i in range(len(titles))]
    unknown = [position for position in doubtful if position not in labelled]
    if unknown:
        found = np.max(list(each_part(_kinds, unknown)), axis=0)
        for position, place in zip(unknown, found, strict=True):
            kinds[position] = _KINDS[place]
    columns = [Column(kind) for kind in kinds]
    categories = [position for position, kind in enumerate(kinds) if kind == "category"]
    for position, levels in zip(categories, _levels(each_part, categories, titles), strict=True):
        columns[position] = Column("category", tuple(sorted(levels)))
        if position not in labelled:
            _warn_of_misread_text(titles[position], columns[position].levels)
    return tuple(columns)


def stored_categories(frame: pd.DataFrame) -> set[int]:
    """The positions of the columns whose type says that they are categories."""
    return {i for i, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.CategoricalDtype)}


def read_frame(columns: Columns, frame: pd.DataFrame) -> np.ndarray:
    """Its cells as floats (n, d)."""
    pairs = zip(columns, frame.items(), strict=True)
    return np.column_stack([column.read(cells) for column, (_, cells) in pairs])


def _read_partition(columns: Columns, frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(read_frame(columns, frame), frame.index, frame.columns)


def dask_frame(X: Any) -> Any:
    """A Dask frame or array as a frame."""
    import dask.dataframe

    return X if hasattr(X, "columns") else dask.dataframe.from_dask_array(X)


def dask_parts(X: Any) -> EachPart:
    """The partitions of a Dask collection, on which the workers run the function."""
    import dask

    def each_part(function: Callable[[pd.DataFrame], Any], positions: list[int]) -> Iterable[Any]:
        partitions = dask_frame(X).iloc[:, positions].to_delayed()
        return dask.compute(*map(dask.delayed(function), partitions))

    return each_part


def read_dask(columns: Columns | None, X: Any) -> Any:
    """A Dask collection of floats, in which nothing is computed yet."""
    if columns is None:
        return X
    frame = dask_frame(X)
    meta = pd.DataFrame(np.empty((0, len(columns))), frame._meta.index, frame.columns)
    return frame.map_partitions(partial(_read_partition, columns), meta=meta)
