"""A model's times as the user knows them, their usual step, and the times within a horizon."""

import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from scalegp._model.fitted import FittedModel
from scalegp._runtime.memory import require_matrix
from scalegp._table.columns import Column
from scalegp._table.dates import dates_of, is_duration

_DAY = pd.Timedelta(days=1)
_MONTH_DAYS = 365.25 / 12
_SHORTEST_MONTH = 27.5
# The usual step is that of the latest times.
_RECENT_TIMES = 500
_MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
_HORIZONS = 'a whole number of steps, such as 28, or a duration, such as "36h" or "6 months"'


def _calendar_step(times: pd.DatetimeIndex) -> Any:
    """Months and days go by the local calendar, so that they keep their hour."""
    local = times.tz_localize(None)
    usual = (local[1:] - local[:-1]).to_series().quantile(0.5, interpolation="lower")
    if usual / _DAY > _SHORTEST_MONTH:
        months = round(usual / _DAY / _MONTH_DAYS)
        if local.is_month_end.all():
            return pd.offsets.MonthEnd(months)
        if local.day.nunique() == 1:
            return pd.DateOffset(months=months)
    if usual == _DAY and local.day_of_week.max() < 5 and len(local) > 5:
        return pd.offsets.BusinessDay()
    return usual if usual % _DAY else pd.DateOffset(days=usual.days)


def _duration(horizon: Any) -> Any:
    if isinstance(horizon, pd.offsets.BaseOffset):
        return horizon
    if is_duration(horizon):
        return pd.Timedelta(horizon)
    if isinstance(horizon, str):
        if found := re.fullmatch(r"(?i)\s*(\d+) *(month|quarter|year|week)s?\s*", horizon):
            count, unit = int(found[1]), found[2].lower()
            in_months = _MONTHS_IN.get(unit, 0) * count
            return pd.DateOffset(months=in_months) if in_months else pd.DateOffset(weeks=count)
        try:
            if re.search("[a-zA-Z]", horizon):  # pandas takes a bare number for nanoseconds
                return pd.Timedelta(horizon)
        except ValueError:
            pass
    raise ValueError(f"The horizon must be {_HORIZONS}, not {horizon!r}.")


@dataclass(frozen=True)
class Timeline:
    """The model reads its times as numbers, which for dates and durations are days.

    Attributes:
        place: The position of the time among the columns.
        X: The features (n, D) of the training rows that it keeps.
    """

    model: FittedModel
    place: int
    X: np.ndarray

    @classmethod
    def of(cls, model: FittedModel, what: str) -> "Timeline":
        schema, rows = model.schema, model.pseudo.kept_rows
        place = 0 if schema.n_columns == 1 else schema.time_column
        if place is None or schema.column(place).kind == "category":
            raise ValueError(
                f"{what} needs to know which column is the time. Name it in the model, as in "
                'GPRegressor(time="day"), and fit again.'
            )
        if rows is None:
            raise ValueError(
                f'A saved "{model.backend.name}" model keeps no rows, and so not their steps in '
                "time. Pass the times that you want to predict."
            )
        return cls(model, place, model.scaling.exactly_decoded(rows.X).cpu().numpy())

    @property
    def column(self) -> Column:
        return self.model.schema.column(self.place)

    @property
    def times(self) -> np.ndarray:
        return self.X[:, self.place]

    @property
    def last(self) -> float:
        return float(self.model.extent.inputs[1, self.place])

    def shown(self, numbers: Any) -> pd.Index:
        """As dates or durations, if they were such."""
        numbers, column = np.atleast_1d(numbers), self.column
        name = self.model.schema.label(self.place) if self.model.schema.names else "time"
        if column.kind == "time":
            return dates_of(numbers, column.zone).rename(name)
        if column.kind == "duration":
            return pd.to_timedelta(numbers, unit="D").round("us").rename(name)
        return pd.Index(numbers, name=name)

    def numbers(self, shown: Any) -> np.ndarray:
        return self.column.read(pd.Series(shown, name=self.model.schema.label(self.place)))

    @cached_property
    def step(self) -> Any:
        """What `shown` times differ by: a number, a duration, or an offset such as a month."""
        recent = self.shown(np.unique(self.times)[-_RECENT_TIMES:]).unique()
        if len(recent) < 2:
            raise ValueError("The rows all have the same time, so they show no step.")
        if isinstance(recent, pd.DatetimeIndex):
            return _calendar_step(recent)
        usual = (recent[1:] - recent[:-1]).to_series().quantile(0.5, interpolation="lower")
        return usual if isinstance(usual, pd.Timedelta) else float(f"{usual:.10g}")

    def reach(self, horizon: Any) -> float:
        """How far beyond the last time the user's `horizon` ends, as a number."""
        last = self.shown(self.last)[0]
        if isinstance(horizon, bool):
            raise ValueError(f"The horizon must be {_HORIZONS}, not {horizon!r}.")
        if isinstance(horizon, Integral):
            end = self.numbers([last + int(horizon) * self.step])[0]
        elif isinstance(horizon, Real):
            end = self.last + float(horizon)
        elif self.column.kind == "number":
            raise ValueError(
                f"The model's times are plain numbers, so the horizon cannot be {horizon!r}. Give "
                "a whole number of steps, or a float in the times' own units."
            )
        else:
            end = self.numbers([last + _duration(horizon)])[0]
        if not self.last < end < np.inf:
            raise ValueError(f"The horizon must be above 0 and finite, not {horizon!r}.")
        return float(end - self.last)

    def ahead(self, horizon: Any) -> pd.Index:
        """The steps that follow the last time, within the horizon."""
        reach, length = self.reach(horizon), self.reach(1)
        count = int(horizon) if isinstance(horizon, Integral) else int(1.2 * reach / length) + 3
        remedy = "Ask for a shorter horizon."
        require_matrix(count, self.X.shape[1] + 4, copies=8, what="The forecast", remedy=remedy)
        last, multiples = self.shown(self.last), np.arange(1, count + 1)
        if isinstance(self.step, pd.offsets.BaseOffset):
            times = pd.Index([last[0] + int(k) * self.step for k in multiples], name=last.name)
        else:
            times = (last.repeat(count) + multiples * self.step).rename(last.name)
        if not isinstance(horizon, Integral):
            times = times[self.numbers(times) < self.last + reach + length / 1000]
        if not len(times):
            raise ValueError(
                f"The horizon {horizon!r} is shorter than the rows' step, {self.step}."
            )
        return times
