"""Dates, typed or written as text, as days since 1970.

Text may leave three things open: whether the day or the month comes first, the century, and the
zone. A fit settles them from its whole column and remembers them. What stays open is refused.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

# A Series of a datetime type, or trimmed text.
Dates: TypeAlias = pd.Series | pa.Array
# What cells show of their column's style, such as ("zone", "+02:00") or ("day_first", True).
Clues = set[tuple[str, Any]]

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_BEFORE_YEAR = rf"\d\d?[-/.]\d\d?[-/.]|{_DAY}[-/. ]*{_MONTH}[-/, ]*|{_MONTH}[- ]{_DAY}[-, ]+"
_YEAR_FIRST = rf"\d{{4}}[-/.](?:\d\d?|{_MONTH})[-/.]\d\d?"
_MONTH_ALONE = rf"[12]\d{{3}}-(?:0[1-9]|1[0-2])|{_MONTH} \d{{4}}"
DATE = (
    rf"(?i)^{_WEEKDAY}(?:(?:{_BEFORE_YEAR})(?:\d\d)?\d\d|{_YEAR_FIRST})(?:[ T,]+\d.*)?$"
    rf"|^(?:{_MONTH_ALONE})$"
)
_SHORT_YEAR = rf"(?i)^({_WEEKDAY}(?:{_BEFORE_YEAR}))(\d\d)(?!\d)"
_TWO_NUMBERS = rf"(?i)^{_WEEKDAY}(\d\d?)([-/.])(\d\d?)[-/.](\d+)"
_ZONE = r"(?i):\d\d(?:\.\d+)?(?: ?[ap]m)? ?(z|utc|gmt|[+-][01]\d(?::?[0-5]\d)?)$"
# Spreadsheets put the years 30 to 68 in the 1900s, and C in the 2000s. They agree on the others.
_AGREED_YEARS = (1969, 2029)
# A two-digit year in a later table may lie this many years outside those of the fit.
_YEARS_BEYOND = 20
_SEVERAL_ZONES = "several"
# pandas knows the clocks only within some 290 years of 1970.
_FARTHEST_DAY = 100_000


def _typed_if_iso(cells: Dates) -> Dates:
    """Plain ISO dates leave nothing open, and Arrow reads them many times faster."""
    with suppress(pa.ArrowInvalid):
        if isinstance(cells, pa.Array):
            return cells.cast(pa.timestamp("us")).to_pandas()
    return cells


def _distinct(texts: pa.Array) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place (n,) among the distinct texts. Those that are no dates are empty."""
    encoded = texts.fill_null("").dictionary_encode()
    distinct = pd.Series(encoded.dictionary.to_pylist(), dtype=object)
    return encoded.indices.to_numpy(), distinct.where(distinct.str.match(DATE), "")


def _orders(texts: pd.Series) -> tuple[set[bool], pd.Series]:
    """The values of `day_first` that they show; and the texts for which it matters."""
    fields = texts.str.extract(_TWO_NUMBERS).dropna()
    first, second = fields[0].astype(int), fields[2].astype(int)
    shown = {True: ((first > 12) | (fields[1] == ".")).any(), False: (second > 12).any()}
    return {order for order in shown if shown[order]}, texts[first.index[first != second]]


def _with_centuries(texts: pd.Series, first: int, last: int) -> pd.Series:
    """Two digits become the year from `first` to `last` that ends in them, if just one does."""

    def in_full(match: re.Match[str]) -> str:
        years = range(first + (int(match[2]) - first) % 100, last + 1, 100)
        return f"{match[1]}{years[0]}" if len(years) == 1 else match[0]

    return texts.str.replace(_SHORT_YEAR, in_full, regex=True)


def clues_in(cells: Dates) -> Clues:
    cells = _typed_if_iso(cells)
    orders: set[bool] = set()
    if isinstance(cells, pd.Series):
        ends = cells.agg(["min", "max"]).dropna()
        if ends.empty:
            return set()
        zones, years = {pa.array(ends).type.tz}, ends.dt.year
    else:
        texts = _distinct(cells)[1]
        texts = _with_centuries(texts[texts != ""], *_AGREED_YEARS)
        orders = _orders(texts)[0]
        years = texts.str.extract(r"^[^:]*?(\d{4})")[0].dropna()
        zones = {
            pd.Timestamp(f"2000-01-01 00:00 {zone}").isoformat()[-6:] if zone else None
            for zone in texts.str.upper().str.extract(_ZONE)[0].astype("string").fillna("").unique()
        }
    found = {"zone": zones, "day_first": orders, "year": map(int, years.unique())}
    return {(topic, value) for topic, values in found.items() for value in values}


def dates_of(days: np.ndarray, zone: str | None) -> pd.DatetimeIndex:
    """The opposite of `DateStyle.days` for days (n,), to the millisecond."""
    times = pd.DatetimeIndex(np.rint(days * 86_400_000).astype("int64").view("datetime64[ms]"))
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def in_words(day: float, zone: str | None, exactly: bool = False) -> str:
    """Such as "2024-03-31" or "2024-03-31 14:30"; or `exactly`, with any zone's offset."""
    time = dates_of(np.array([day]), zone)[0]
    if exactly and (zone or time.microsecond):
        return time.isoformat(" ")
    text = time.tz_localize(None).round("s").isoformat(" ")
    return text.removesuffix(":00").removesuffix(" 00:00")


def clock_offsets(days: np.ndarray, zone: str) -> np.ndarray:
    """How far a zone's clock is ahead of UTC at these times, in days."""
    times = dates_of(days.ravel().clip(-_FARTHEST_DAY, _FARTHEST_DAY), zone)
    ahead = (times.tz_localize(None) - times.tz_convert(None)) / pd.Timedelta(days=1)
    return ahead.to_numpy(copy=True).reshape(days.shape)


def is_duration(value: Any) -> bool:
    return isinstance(value, timedelta | np.timedelta64)


@dataclass(frozen=True)
class DateStyle:
    """How a column wrote its dates in the fit.

    Attributes:
        zone: A name, an offset or "several"; or None if its times had no zone.
        day_first: None if it did not show that.
        years: The first and the last that two digits can stand for.
    """

    zone: str | None = None
    day_first: bool | None = None
    years: tuple[int, int] = _AGREED_YEARS

    @classmethod
    def of(cls, title: object, clues: Clues) -> "DateStyle":
        zones, orders, years = (
            {value for about, value in clues if about == topic}
            for topic in ("zone", "day_first", "year")
        )
        if len(orders) > 1:
            raise ValueError(
                f"The column {title!r} has the day first in some dates, and the month in others. "
                "Write them as 2024-03-31."
            )
        return cls(
            _SEVERAL_ZONES if len(zones) > 1 else next(iter(zones), None),
            next(iter(orders), None),
            (min(years) - _YEARS_BEYOND, max(years) + _YEARS_BEYOND) if years else _AGREED_YEARS,
        )

    @property
    def one_zone(self) -> str | None:
        """The zone in which to show its times."""
        return "UTC" if self.zone == _SEVERAL_ZONES else self.zone

    def days(self, cells: Dates) -> np.ndarray:
        """Days since 1970 (n,), in UTC if the fit had a zone. NaN where a cell holds no date."""
        cells = _typed_if_iso(cells)
        if isinstance(cells, pd.Series):
            return self._since_1970(cells)
        places, texts = _distinct(cells)
        times = pd.to_datetime(self._unambiguous(texts), format="mixed", utc=True, errors="coerce")
        has_zone = texts.str.extract(_ZONE)[0].notna()
        with_zone = self._since_1970(times.where(has_zone))
        without_zone = self._since_1970(times.dt.tz_localize(None).mask(has_zone))
        return np.where(has_zone, with_zone, without_zone)[places]

    def _unambiguous(self, texts: pd.Series) -> pd.Series:
        """With four digits in each year, and the year first where the month is a number."""
        orders, depending = _orders(texts)
        orders |= set() if self.day_first is None else {self.day_first}
        if len(depending) and len(orders) != 1:
            rest = " throughout, and as in the fit" if orders else ""
            raise ValueError(
                f"dates such as {depending.iloc[0]!r} do not show whether the day or the month "
                f"comes first{rest}. Write them as 2024-03-31."
            )
        texts = _with_centuries(texts, *self.years)
        if len(short := texts[texts.str.match(_SHORT_YEAR)]):
            raise ValueError(
                f"{short.iloc[0]!r} does not show its century. Write the years with four digits."
            )
        in_order = r"\4-\3-\1" if True in orders else r"\4-\1-\3"
        return texts.str.replace(_TWO_NUMBERS, in_order, regex=True)

    def _since_1970(self, times: pd.Series) -> np.ndarray:
        if pd.isna(times.array).all():
            return np.full(len(times), np.nan)
        has_zone = times.dt.tz is not None
        if has_zone and self.zone is None:
            raise ValueError(
                "its times have a zone, but those of the fit had none. Give them as the fit's "
                "clock would show them, without a zone."
            )
        if not has_zone and self.zone is not None:
            times = self._in_own_zone(times)
        if self.zone is not None:
            times = times.dt.tz_convert(None)
        # One unit, so that equal times give equal days whichever they came in.
        elapsed = times.to_numpy("datetime64[us]") - np.datetime64(0, "us")
        return elapsed / np.timedelta64(1, "D")

    def _in_own_zone(self, times: pd.Series) -> pd.Series:
        if self.zone == _SEVERAL_ZONES:
            unclear, cause = times.dropna(), "the fit's times were in several zones"
        else:
            placed = times.dt.tz_localize(self.zone, ambiguous="NaT", nonexistent="NaT")
            unclear, cause = times[placed.isna()].dropna(), f"the clocks change then in {self.zone}"
            if unclear.empty:
                return placed
        raise ValueError(
            f"{unclear.iloc[0]} has no zone, and {cause}. Give each time its zone or its offset."
        )
