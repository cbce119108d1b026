"""What a column holds, and its cells as numbers: days for a time, and level numbers for labels."""

import unicodedata
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

Kind = Literal["number", "duration", "time", "category"]

# The label of an empty cell.
NO_LABEL = ""

_DAY = pd.Timedelta(days=1)
_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")
# By pandas's names for what cells hold.
_TIMES = ("datetime64", "datetime", "date", "period")
_DURATIONS = ("timedelta64", "timedelta", "time")
# New levels are numbered below -1, within a range that survives standardising without rounding.
_NEW_LEVELS = 2**24


def _label(value: Any) -> str:
    """One spelling for a level, as whole numbers turn into floats beside a gap."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value)).strip()


def _loosely(label: str) -> str:
    """What is left of a label without its letter case, a final stop and leading zeros."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".").lstrip("0") or label


def labels_of(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's place (n,) in a list of labels, which may name one twice."""
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    pairs = zip(distinct, pd.isna(distinct), strict=True)
    return places, [NO_LABEL if is_empty else _label(value) for value, is_empty in pairs]


def _as_numbers(cells: pd.Series) -> np.ndarray:
    if is_numeric_dtype(cells.dtype):
        return cells.to_numpy(float, na_value=np.nan)
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    pairs = zip(distinct, pd.isna(distinct), strict=True)
    numbers = [
        np.nan if is_empty or _label(value) == NO_LABEL else float(value)
        for value, is_empty in pairs
    ]
    return np.array(numbers)[places]


def _as_days_since_1970(cells: pd.Series) -> np.ndarray:
    if is_numeric_dtype(cells.dtype):
        raise ValueError("it holds plain numbers")
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    # One unit, so that equal times give equal days whichever they came in.
    times = pd.to_datetime(cells, utc=True, format="ISO8601").astype("datetime64[us, UTC]")
    return ((times - _EPOCH) / _DAY).to_numpy(float, na_value=np.nan)


def _as_days(cells: pd.Series) -> np.ndarray:
    if is_numeric_dtype(cells.dtype):
        raise ValueError("it holds plain numbers")
    if infer_dtype(cells) == "time":
        cells = cells.map(str, na_action="ignore")
    return (pd.to_timedelta(cells) / _DAY).to_numpy(float, na_value=np.nan)


def kind_of(cells: pd.Series) -> Kind:
    """Text is a category, unless every cell of it is a number."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    holds = infer_dtype(cells)
    if holds in _TIMES:
        return "time"
    if holds in _DURATIONS:
        return "duration"
    with suppress(TypeError, ValueError):
        _as_numbers(cells)
        return "number"
    return "category"


@dataclass(frozen=True)
class Column:
    """How one input is read. A category has its sorted `levels`."""

    kind: Kind = "number"
    levels: tuple[str, ...] = ()

    @cached_property
    def _places(self) -> dict[str, int]:
        return {label: place for place, label in enumerate(self.levels)}

    @cached_property
    def has_numeric_labels(self) -> bool:
        """True too if it has no labels."""
        return kind_of(pd.Series(self.levels, dtype=object)) == "number"

    def _level_number(self, label: str) -> float:
        """A new label has a negative number of its own, which is the same in every table."""
        if label in self._places:
            return self._places[label]
        if label == NO_LABEL:
            return np.nan
        return -2 - zlib.crc32(label.encode(errors="replace")) % _NEW_LEVELS

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {_loosely(level): level for level in self.levels}

    def _warn_of_misspelling(self, name: Any, labels: list[str]) -> None:
        for label in labels:
            if label not in self._places and _loosely(label) in self._spellings:
                warnings.warn(
                    f"The column {name!r} has {label!r}, which is taken as a new level, though the "
                    f"fit had {self._spellings[_loosely(label)]!r}. If that is meant, spell it so.",
                    stacklevel=2,
                )
                return

    def _converted(self, cells: pd.Series) -> np.ndarray:
        if self.kind == "category":
            places, labels = labels_of(cells)
            self._warn_of_misspelling(cells.name, labels)
            return np.array([self._level_number(label) for label in labels], float)[places]
        if cells.isna().all():
            return np.full(len(cells), np.nan)
        if self.kind == "time":
            return _as_days_since_1970(cells)
        return _as_days(cells) if self.kind == "duration" else _as_numbers(cells)

    def read(self, cells: pd.Series) -> np.ndarray:
        """Floats (n,), with NaN for a gap. A time without a zone is taken as UTC."""
        try:
            return self._converted(cells)
        except (TypeError, ValueError) as error:
            cause = str(error).splitlines()[0].partition(". You might")[0]
            remedy = "Write dates as 2024-03-31" if self.kind == "time" else "Give it that type"
            raise ValueError(
                f"The column {cells.name!r} held a {self.kind} in each row of the fit, but cannot "
                f"be read so here ({cause}). {remedy}."
            ) from None
