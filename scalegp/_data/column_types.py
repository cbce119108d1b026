"""What a table's column types say, before conversion to numbers forgets them."""

import warnings
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

# NumPy's codes for kinds of type.
_TIME_KINDS = "mM"
_TEXT_OR_OBJECT_KINDS = "OSUT"


def _require_numbers(cells: Any, label: str, remedy: str) -> None:
    """Dates would pass as counts of whatever unit they are stored in, and text fails obscurely."""
    kind = getattr(getattr(cells, "dtype", None), "kind", "f")
    if kind in _TIME_KINDS:
        raise ValueError(f"{label} holds dates or times. Convert them to numbers, such as days.")
    if kind in _TEXT_OR_OBJECT_KINDS:
        try:
            np.asarray(cells, dtype=float)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{label} is not all numbers ({error}). {remedy}") from None


class _OnlyLikeNumbers(NamedTuple):
    """The names of a table's columns that convert to numbers, but hold something else."""

    categories: list[Any]
    times: list[Any]


def _only_like_numbers(table: Any) -> _OnlyLikeNumbers:
    if isinstance(table, pd.DataFrame):
        types = table.dtypes.items()
        categories = [name for name, dtype in types if isinstance(dtype, pd.CategoricalDtype)]
        # Times in a pandas frame are refused outright.
        return _OnlyLikeNumbers(categories, times=[])
    if not nw.dependencies.is_into_dataframe(table):
        return _OnlyLikeNumbers(categories=[], times=[])
    schema = nw.from_native(table).schema
    return _OnlyLikeNumbers(
        categories=[name for name, dtype in schema.items() if dtype in (nw.Categorical, nw.Enum)],
        times=[name for name, dtype in schema.items() if dtype.is_temporal()],
    )


def warn_of_categories(columns: list[Any], table_name: str) -> None:
    """Warn of these columns of categories, if there are any."""
    if columns:
        warnings.warn(
            f"The columns {columns} of {table_name} hold categories, but their labels are taken as "
            "numbers, so labels that are close count as alike. Make them numeric if they are "
            "quantities. A GP reads them as categories if they were so in its fit.",
            stacklevel=3,
        )


def check_column_types(values: Any, name: str, remedy: str) -> None:
    """Refuse dates and text, and warn of columns that only pass for numbers."""
    if isinstance(values, pd.DataFrame):
        for title, cells in values.items():
            _require_numbers(cells, f"The column {title!r} of {name}", remedy)
    else:
        _require_numbers(values, name, remedy)
    categories, times = _only_like_numbers(values)
    warn_of_categories(categories, name)
    if times:
        warnings.warn(
            f"The columns {times} of {name} hold dates or times, but are taken as counts of the "
            "unit that they are stored in, which may differ between tables. Convert them to "
            "numbers, such as days.",
            stacklevel=2,
        )


def warn_of_reordered_index(X: Any, values: Any, name: str) -> None:
    """Rows are paired by position, as in scikit-learn, where pandas would pair them by label."""
    if not (isinstance(X, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)):
        return
    if X.index.equals(values.index) or not X.index.is_unique:
        return
    has_same_labels = len(X) == len(values) and X.index.isin(values.index).all()
    if has_same_labels:
        warnings.warn(
            f"X and {name} have the same index labels in different orders, and their rows are "
            f"paired by position. To pair them by label, pass {name}.loc[X.index].",
            stacklevel=2,
        )
