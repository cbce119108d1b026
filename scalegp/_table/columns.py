"""What a column holds, and its cells as numbers: days for a time, and level numbers for labels.

Python and the command both read their columns here. A column with any number in it is one of
numbers, so other text in it is refused and does not turn it into a category.
"""

import re
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype, is_numeric_dtype

from scalegp._runtime.devices import on_host
from scalegp._table.dates import DATE, Dates, DateStyle, clues_in

Kind = Literal["number", "duration", "time", "category"]

# The label of an empty cell.
NO_LABEL = ""
# A number with either decimal mark.
NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
# One that may have a bound, a currency, thousands separators or a unit: <1.5, 1 022, 12%, 3 kg.
AMOUNT = (
    r"^[<>≤≥=~$€£¥(+\x{2212} -]*[.,]?\d[\d.,'\x{2019}\pZ]*"
    r"([%‰€$£)]|°\pL?|(\pZ|[.,]\d+)[^\d\pZ]{1,6})?$"
)
# Text is taken for numbers, or for dates, if more than these shares of its cells look so.
_AMOUNT_SHARE = 0.8
_DATE_SHARE = 0.5
# What stands for a gap among numbers or dates; and the fewer words that are hardly ever labels.
_GAP = r"(?i)^(na|n/a|#n/a|nan|nat|null|none)?$"
_GAP_LABELS = (NO_LABEL, "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
# By pandas's names for what cells hold. The others are read as text.
_TYPED: dict[str, Kind] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "boolean"), "number"),
    **dict.fromkeys(("timedelta64", "timedelta", "time"), "duration"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "time"),
    "categorical": "category",
}
_REMEDIES = {
    "number": "Write a plain number, or NaN for a gap",
    "duration": "Give it a type of duration",
    "time": "Write dates as 2024-03-31",
}
_EXACT_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
# New levels are numbered below -1, within a range that survives standardising without rounding.
_NEW_LEVELS = 2**24


def without_views(kind: pa.DataType) -> pa.DataType:
    """Few functions of Arrow or pandas take the type `string_view`."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), without_views(kind.value_type))
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def as_series(cells: pa.Array | pa.ChunkedArray, name: Any = None) -> pd.Series:
    """An Arrow column in pandas's own types. Long integers stay exact beside a null."""
    cells = cells.cast(without_views(cells.type))
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if pa.types.is_dictionary(cells.type) and cells.dictionary.null_count:
        cells = cells.dictionary_decode().dictionary_encode()
    exact = _EXACT_INTEGERS.get if cells.null_count else None
    return cells.to_pandas(types_mapper=exact, date_as_object=False).rename(name)


def as_text(cells: pd.Series) -> pa.Array:
    """Trimmed, and null at a gap."""
    texts = pa.array(cells.astype(pd.StringDtype("pyarrow")))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.match_substring_regex(texts, _GAP), None, texts)


def matching(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which cells (n,) match."""
    found = pc.match_substring_regex(texts, pattern)
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def as_dates(cells: pd.Series) -> Dates:
    """Objects go as text, since each may have a zone of its own."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.to_timestamp()
    return cells if cells.dtype.kind == "M" else as_text(cells)


def count_kinds(cells: pd.Series) -> Counter[str]:
    """How many cells are filled, and how many hold each kind. The counts of parts add up."""
    if typed := _TYPED.get(infer_dtype(cells)):
        return Counter(dict.fromkeys(("filled", typed), len(cells)))
    repeats = cells.value_counts(sort=False)
    texts, counts = as_text(repeats.index.to_series()), repeats.to_numpy()
    is_number = matching(texts, NUMBER)
    found = Counter(number=int(counts[is_number].sum()), filled=int(counts[is_number].sum()))
    # A number is no date, and settles that there are numbers, so it need not be matched again.
    texts, counts = texts.filter(~is_number), counts[~is_number]
    for key, pattern in {"filled": "", "amount": AMOUNT, "time": DATE}.items():
        found[key] += int(counts[matching(texts, pattern)].sum())
    return found


def kind_of(counts: Counter[str]) -> Kind:
    """From `count_kinds`. The cells that are not of this kind are refused when they are read."""
    if counts["category"]:
        return "category"
    if counts["time"] > _DATE_SHARE * counts["filled"]:
        return "time"
    if counts["duration"]:
        return "duration"
    are_numbers = counts["number"] or counts["amount"] >= _AMOUNT_SHARE * counts["filled"]
    return "number" if are_numbers else "category"


def label_of(value: Any) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value)).strip()


def as_whole(label: str) -> str:
    """Programs write the label 3 as 3.0 if its column has a gap or a fraction."""
    return label[:-2] if re.fullmatch(r"-?\d+\.0", label) else label


def loosely(label: str) -> str:
    """What is left of a label without its letter case, its letters' width and a final stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label


def labels_of(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's place (n,) in a list of labels, which may name one twice."""
    places, distinct = pd.factorize(cells)
    labels = list(map(label_of, distinct))
    is_empty = places < 0
    return np.where(is_empty, len(labels), places), labels + [NO_LABEL] * bool(is_empty.any())


def _numbers(texts: pa.Array, decimal_mark: str) -> np.ndarray:
    is_number = matching(texts, NUMBER.replace("[.,]", f"[{decimal_mark}]"))
    plain = pc.replace_substring(pc.if_else(is_number, texts, None), ",", ".")
    return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Column:
    """How one input is read. A category has its `levels`, and a time its `dates`.

    If it `is_closed`, as a `kernels.Precomputed` reads it, any other level is refused.
    """

    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    dates: DateStyle | None = None
    is_closed: bool = False

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Column":
        return replace(cls(**state), dates=state["dates"] and DateStyle(**state["dates"]))

    @property
    def zone(self) -> str | None:
        """That in which to show its times."""
        return None if self.dates is None else self.dates.one_zone

    @cached_property
    def _places(self) -> dict[str, int]:
        own = {label: place for place, label in enumerate(self.levels)}
        return {as_whole(label): place for label, place in own.items()} | own

    @cached_property
    def has_numeric_labels(self) -> bool:
        """True too if it has no labels."""
        return not Column().parse(pd.Series(self.levels, dtype=object))[1].any()

    def _level_number(self, label: str) -> float:
        """A new label has a negative number of its own, which is the same in every table."""
        if label not in self._places:
            label = NO_LABEL if label in _GAP_LABELS else as_whole(label)
        if label in self._places:
            return self._places[label]
        if self.is_closed:
            raise ValueError(f"Precomputed's matrix lacks the level {label!r}. Add it there.")
        if label == NO_LABEL:
            return np.nan
        return -2 - zlib.crc32(label.encode(errors="replace")) % _NEW_LEVELS

    def _values(self, cells: pd.Series, decimal_mark: str) -> np.ndarray:
        if self.kind == "category":
            places, labels = labels_of(cells)
            return np.array([self._level_number(label) for label in labels], float)[places]
        if self.kind == "time":
            return (self.dates or DateStyle()).days(as_dates(cells))
        if self.kind == "duration":
            if cells.dtype.kind != "m":
                texts = as_text(cells)
                cells = pc.if_else(matching(texts, NUMBER), None, texts).to_pandas()
            days = pd.to_timedelta(cells, errors="coerce") / pd.Timedelta(days=1)
            return days.to_numpy(float, na_value=np.nan)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.astype(object)
        if _TYPED.get(infer_dtype(cells)) == "number":
            return cells.to_numpy(float, na_value=np.nan)
        return _numbers(as_text(cells), decimal_mark)

    def parse(self, cells: pd.Series, decimal_mark: str = ".") -> tuple[np.ndarray, np.ndarray]:
        """Floats (n,), and which cells (n,) are NaN there for holding something else than a gap."""
        try:
            values = self._values(cells, decimal_mark)
        except ValueError as error:
            raise ValueError(f"In the column {cells.name!r}, {error}") from None
        is_unreadable = np.isnan(values) & (self.kind != "category")
        if is_unreadable.any():
            is_unreadable[is_unreadable] = matching(as_text(cells[is_unreadable]), ".")
        return values, is_unreadable

    def read(self, cells: pd.Series) -> np.ndarray:
        """Floats (n,), with NaN for a gap. A cell of another kind is refused."""
        values, is_unreadable = self.parse(cells)
        if is_unreadable.any():
            row, cell = next(iter(cells[is_unreadable].items()))
            raise ValueError(
                f"The column {cells.name!r} is read as a {self.kind}, but has {str(cell)!r} in row "
                f"{row}. {_REMEDIES[self.kind]}. If it holds labels, fit with it in categorical=."
            )
        return values

    def warn_of_surprises(self, cells: pd.Series, values: np.ndarray) -> None:
        """Of new levels, or of labels that are read as numbers. `values` are the cells as read."""
        if self.kind == "number" and isinstance(cells.dtype, pd.CategoricalDtype):
            warnings.warn(
                f"The column {cells.name!r} holds categories, but its labels are taken as numbers, "
                "so labels that are close count as alike. Make them numeric if they are "
                "quantities. A GP reads them as categories if they were so in its fit.",
                stacklevel=3,
            )
        if self.levels and (values < 0).any():
            new = labels_of(cells[values < 0])[1]
            known = {loosely(level).lstrip("0"): level for level in self.levels}
            alike = [known.get(loosely(label).lstrip("0")) for label in new]
            warnings.warn(
                f"The column {cells.name!r} has {len(new):,} new level(s), such as {new[:5]}. "
                "They are predicted as an average level, with a wider std. The fit had labels like "
                f"{(list(filter(None, alike)) or list(self.levels))[:5]}.",
                stacklevel=3,
            )


Columns = tuple[Column, ...]
# Applies a function to each part of a table, as a frame of the columns at the given positions.
EachPart = Callable[[Callable[[pd.DataFrame], Any], list[int]], Iterable[Any]]

# Beyond this, the labels alone would take hundreds of megabytes.
_MOST_LEVELS = 2**20


def is_table(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def from_arrow(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    return pd.concat(map(as_series, table.columns, table.schema.names), axis=1)


def are_times(X: Any) -> bool:
    """Whether it is a single column of dates or durations, such as a `DatetimeIndex`."""
    if nw.dependencies.is_polars_series(X):
        return X.dtype.is_temporal()
    if getattr(X, "ndim", 2) != 1 or not isinstance(X, pd.Series | pd.Index | np.ndarray):
        return False
    return X.dtype.kind in "mMO" and kind_of(count_kinds(pd.Series(X))) in ("time", "duration")


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, or any array with rows and columns, in pandas's types."""
    if are_times(X):
        X = pd.Series(X).to_frame() if isinstance(X, np.ndarray) else X.to_frame()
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


def position_of(column: Any, names: Sequence[Any], count: int, argument: str) -> int:
    """Of one of `count` columns, which the user's `argument` gives by name or position."""
    if isinstance(column, str) and column in names:
        return names.index(column)
    if np.issubdtype(type(column), np.integer) and -count <= column < count:
        return int(column) % count
    known = f"one of the names {list(names)}, or " if names else ""
    raise ValueError(
        f"{argument}={column!r} is not a column of X. Give {known}a position from 0 to {count - 1}."
    )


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
            # "3.0" is no level of its own if "3" is one.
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


def read_as_frame(columns: Columns, frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(read_frame(columns, frame), frame.index, frame.columns)
