"""Finding how to read each column of a table, which may come in parts; and reading it so."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_numeric_dtype

from scalegp._data.columns import (
    Column,
    Kind,
    as_dates,
    as_series,
    as_whole,
    count_kinds,
    kind_of,
    labels_of,
    loosely,
)
from scalegp._data.dates import DateStyle, clues_in
from scalegp._runtime.devices import on_host

Columns = tuple[Column, ...]
# Applies a function to each part of a table, as a frame of the columns at the given positions.
EachPart = Callable[[Callable[[pd.DataFrame], Any], list[int]], Iterable[Any]]

# Beyond this, the labels alone would take hundreds of megabytes.
_MOST_LEVELS = 2**20


def is_table(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def from_arrow(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    return pd.concat(map(as_series, table.columns, table.schema.names), axis=1)


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, or any array with rows and columns, in pandas's types."""
    if isinstance(X, pd.DataFrame):
        in_arrow = [i for i, dtype in enumerate(X.dtypes) if isinstance(dtype, pd.ArrowDtype)]
        frame = X.copy(deep=False) if in_arrow else X
        for place in in_arrow:
            frame.isetitem(place, as_series(pa.array(X.iloc[:, place])).array)
        return frame
    if is_table(X):
        return from_arrow(nw.from_native(X).to_arrow())
    if hasattr(X, "collect"):
        raise TypeError("X is a lazy table. Call collect() on it.")
    X = on_host(X)
    if np.ndim(X) != 2:
        raise ValueError("X must have rows and columns. For one input, reshape(-1, 1).")
    return pd.DataFrame(X)


def not_numeric(table: Any) -> list[int]:
    """The positions of the columns whose type is not that of a number."""
    if isinstance(table, pd.DataFrame):
        are_numeric = [dtype.kind != "O" and is_numeric_dtype(dtype) for dtype in table.dtypes]
    else:
        dtypes = nw.from_native(table).schema.dtypes()
        are_numeric = [dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes]
    return [place for place, is_numeric in enumerate(are_numeric) if not is_numeric]


def whole_table(frame: pd.DataFrame) -> EachPart:
    """The one part of a table in memory."""
    return lambda function, positions: [function(frame.iloc[:, positions])]


def _counts(part: pd.DataFrame) -> list[Counter[str]]:
    return [count_kinds(cells) for _, cells in as_frame(part).items()]


def _details(kinds: list[Kind], part: pd.DataFrame) -> list[Iterable[Any]]:
    """The labels of each category, and the clues in each column of dates."""
    return [
        labels_of(cells)[1] if kind == "category" else clues_in(as_dates(cells))
        for kind, (_, cells) in zip(kinds, as_frame(part).items(), strict=True)
    ]


def require_one_spelling(title: Any, labels: Iterable[str], otherwise: str) -> None:
    """Refuse labels such as `Clay` and `clay`. `otherwise` is the remedy if that is meant."""
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if (other := spellings.setdefault(loosely(label), label)) != label:
            raise ValueError(
                f"The column {title!r} has both {other!r} and {label!r}, which look like one "
                f"label. Spell them alike; or, if they are different labels, {otherwise}."
            )


def described(each_part: EachPart, titles: Sequence[Any], kinds: dict[int, Kind]) -> Columns:
    """With each category's levels and each time's style. A column without a kind has numbers."""
    columns = [Column(kinds.get(place, "number")) for place in range(len(titles))]
    found: dict[int, set[Any]] = {i: set() for i in kinds if kinds[i] in ("category", "time")}
    details_of = partial(_details, [kinds[place] for place in found])
    for part in each_part(details_of, list(found)) if found else ():
        for (place, details), more in zip(found.items(), part, strict=True):
            details.update(more)
            if len(details) > _MOST_LEVELS:
                raise ValueError(
                    f"The column {titles[place]!r} has over {_MOST_LEVELS:,} different labels, "
                    "as an identifier has. Leave it out, or group its labels."
                )
    for place, details in found.items():
        if kinds[place] == "time":
            columns[place] = Column("time", dates=DateStyle.of(titles[place], details))
        else:
            levels = [
                one for one in details if as_whole(one) == one or as_whole(one) not in details
            ]
            columns[place] = Column("category", tuple(sorted(levels)))
    return tuple(columns)


def survey(
    each_part: EachPart, titles: Sequence[Any], doubtful: list[int], labelled: Collection[int]
) -> Columns:
    """How to read each column.

    Args:
        doubtful: The positions of the columns whose type is not that of a number.
        labelled: Those of the columns that are categories, whatever they hold.
    """
    counts: dict[int, Counter[str]] = {i: Counter() for i in doubtful if i not in labelled}
    for found in each_part(_counts, list(counts)) if counts else ():
        for total, more in zip(counts.values(), found, strict=True):
            total.update(more)
    kinds = {place: kind_of(total) for place, total in counts.items()}
    columns = described(each_part, titles, kinds | dict.fromkeys(labelled, "category"))
    for place, total in counts.items():
        if not total["category"]:
            require_one_spelling(titles[place], columns[place].levels, "list it as categorical")
    return columns


def read_frame(columns: Columns, frame: pd.DataFrame) -> np.ndarray:
    """Its cells as floats (n, d)."""
    values = np.empty((len(frame), len(columns)))
    for place, (_, cells) in enumerate(as_frame(frame).items()):
        values[:, place] = columns[place].read(cells)
        columns[place].warn_of_surprises(cells, values[:, place])
    return values
