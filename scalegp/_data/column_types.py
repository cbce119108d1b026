"""What a table's column types say, before conversion to numbers forgets them."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

_DATES = "holds dates or times. Convert them to numbers, such as days"


def _require_numbers(cells: Any, label: str, remedy: str) -> None:
    """Dates would pass as counts of whatever unit they are stored in, and text fails obscurely."""
    kind = getattr(getattr(cells, "dtype", None), "kind", "f")
    if kind in "mM":
        raise ValueError(f"{label} {_DATES}.")
    if kind in "OSUT":
        try:
            np.asarray(cells, dtype=float)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{label} is not all numbers ({error}). {remedy}") from None


def _other_types(table: Any) -> tuple[list[Any], list[Any]]:
    """The names of a table's columns of categories, and of times."""
    if isinstance(table, pd.DataFrame):
        types = table.dtypes.items()
        return [name for name, dtype in types if isinstance(dtype, pd.CategoricalDtype)], []
    if not nw.dependencies.is_into_dataframe(table):
        return [], []
    schema = nw.from_native(table).schema
    categories = [name for name, dtype in schema.items() if dtype in (nw.Categorical, nw.Enum)]
    return categories, [name for name, dtype in schema.items() if dtype.is_temporal()]


def check_column_types(values: Any, name: str, remedy: str) -> None:
    """Refuse dates and text, and warn of columns that only pass for numbers."""
    if isinstance(values, pd.DataFrame):
        for title, cells in values.items():
            _require_numbers(cells, f"The column {title!r} of {name}", remedy)
    else:
        _require_numbers(values, name, remedy)
    categories, times = _other_types(values)
    if categories:
        warnings.warn(
            f"The columns {categories} of {name} hold categories, but their labels are taken as "
            "numbers, so labels that are close count as alike. Encode them, as with "
            "scikit-learn's TargetEncoder; or, if they are quantities, make them numeric.",
            stacklevel=2,
        )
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
    if len(X) == len(values) and X.index.isin(values.index).all():
        warnings.warn(
            f"X and {name} have the same index labels in different orders, and their rows are "
            f"paired by position. To pair them by label, pass {name}.loc[X.index].",
            stacklevel=2,
        )
