"""The columns of a table that hold no numbers: labels, and dates as people write them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scalegp._cli import cells
from scalegp._data.columns import Kind, labels_of

TYPES: dict[Kind, pa.DataType] = {
    "number": pa.float64(),
    "duration": pa.duration("us"),
    "time": pa.timestamp("us", "UTC"),
    "category": pa.dictionary(pa.int32(), pa.string()),
}

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?i)^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    rf"|\d\d?[-. ]+{_MONTH}[-, ]+\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([ T,].*)?$"
)
_DAY_OR_MONTH_FIRST = r"^(\d\d?)([-/.])(\d\d?)[-/.]"
_MISSING = r"(?i)^(na|n/a|#n/a|nan|nat|null|none)?$"


def is_gap(values: pa.Array) -> np.ndarray:
    """Which cells (n,) of numbers or dates are empty, or say that they are."""
    if cells.is_text(values):
        return cells.matching(values.fill_null(""), _MISSING)
    return values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def kind_of(values: pa.Array) -> Kind:
    """By what most cells hold, so that a slip in a column of numbers is still reported."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return "time"
    if pa.types.is_duration(values.type):
        return "duration"
    if not cells.is_text(values):
        return "number"
    filled = values.filter(pa.array(~is_gap(values)))
    if cells.matching(filled, _DATE).sum() > len(filled) / 2:
        return "time"
    are_numbers = cells.written_as_number(filled) | cells.in_another_style(filled, ".")
    return "number" if are_numbers.sum() >= len(filled) / 2 else "category"


def as_labels(values: pa.Array) -> pa.Array:
    """With null for an empty cell."""
    places, labels = labels_of(values.to_pandas())
    # A program that meets a gap among whole numbers writes them as 3.0.
    whole = pc.replace_substring_regex(pa.array(labels, pa.string()), r"^(-?\d+)\.0$", r"\1")
    return pc.if_else(pc.equal(whole, ""), None, whole).take(places).dictionary_encode()


class Dates:
    """Reads a column of dates a chunk at a time. The first chunk shows which field is the day."""

    def __init__(self) -> None:
        self._day_first: bool | None = None

    def _settle_order(self, texts: pd.Series) -> bool:
        fields = texts.str.extract(_DAY_OR_MONTH_FIRST).dropna()
        first, second = fields[0].astype(int), fields[2].astype(int)
        orders = {self._day_first} - {None}
        if (first > 12).any() or (fields[1] == ".").any():
            orders.add(True)
        if (second > 12).any():
            orders.add(False)
        if len(orders) > 1 or (not orders and (first != second).any()):
            example = texts[(first != second).idxmax()]
            raise ValueError(
                f"dates such as {example!r} do not show whether the day or the month comes first. "
                "Write them as 2024-03-31."
            )
        self._day_first = orders.pop() if orders else None
        return bool(self._day_first)

    def __call__(self, values: pa.Array) -> pa.Array:
        """With null where a cell holds no date. One without a zone is taken as UTC."""
        if not cells.is_text(values):
            if not (pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)):
                return pa.nulls(len(values), TYPES["time"])
            return values.cast(TYPES["time"], safe=False)
        is_date = cells.matching(values, _DATE)
        texts = pc.utf8_trim_whitespace(values).to_pandas().where(is_date)
        is_iso = texts.str.match(r"\d{4}", na=False)
        times = pd.to_datetime(texts.where(is_iso), format="mixed", utc=True, errors="coerce")
        times = times.astype("datetime64[us, UTC]")
        others = texts[is_date & ~is_iso]
        if len(others):
            day_first = self._settle_order(others)
            found = pd.to_datetime(
                others, format="mixed", dayfirst=day_first, utc=True, errors="coerce"
            )
            times[others.index] = found.astype(times.dtype)
        return pa.array(times, TYPES["time"])
