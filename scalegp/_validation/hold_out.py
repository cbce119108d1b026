"""The argument `hold_out`: the folds that it stands for, and what their report speaks for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.periodogram import is_one_series
from scalegp._runtime.devices import on_host
from scalegp._table.scaling import EARTH_RADIUS_KM, embed
from scalegp._table.schema import Schema
from scalegp._validation.folds import Blocks, Discs, Folds, Futures, predictable

# Rows count as taken at sites if this share of them repeat a place.
_REPEATING_SHARE = 0.1
# Fewer distinct places than this are more likely the levels of two switches.
_FEWEST_SITES = 5
_CHOICES = '"sites", "future", a distance between places, or one label for each row'
# On a grid, rounding must not decide about the places that lie exactly at the distance.
_ROUNDING = 1e-9
_KM_DIGITS = 9


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The defaults suit rows that the fit has not seen.

    Attributes:
        held_out: What was left out with each row, if anything.
        if_sound: How the verdict ends when it finds no fault.
        remedy: What it advises when it finds one.
        limits: Sentences that follow either.
        advice: A last one, on a model that would suit y better.
    """

    held_out: str | None = None
    if_sound: str = "Use them as they are."
    remedy: str = "Call calibrate(), best on other held-out rows, and use predict_interval."
    limits: tuple[str, ...] = ()
    advice: str | None = None

    def already_calibrated(self) -> "Scope":
        """For a model that has followed this scope's remedy."""
        remedy = "Calibrating on these very errors has not mended that, so try another kernel."
        return replace(self, remedy=remedy)


ANY_ROWS = Scope()
# For unseen rows, on a model that could also calibrate on its own.
UNSEEN_ROWS = Scope(
    remedy="Call calibrate() with other held-out rows, or else with a hold_out= that imitates "
    "how these differ from the training rows. Then use predict_interval."
)


def _places_repeat(places: np.ndarray) -> bool:
    """Whether rows with these one or two coordinates (n, k) were taken at sites."""
    # As complex numbers, pairs sort many times faster than as rows.
    n_sites = len(np.unique(places[:, 0] + 1j * places[:, -1]))
    return _FEWEST_SITES <= n_sites <= (1 - _REPEATING_SHARE) * len(places)


def scope_of_single_rows(schema: Schema, X: np.ndarray, has_groups: bool = False) -> Scope:
    """For leave-one-out, on a model whose training inputs are like X (n, d)."""
    has_time = schema.time_column is not None
    # Beside one series, other columns are such as a price.
    has_place = schema.geographic or not (has_time and is_one_series(X[:, schema.time_column]))
    places = X[:, schema.place_columns]
    has_sites = has_place and bool(schema.place_columns) and _places_repeat(places)
    is_map = schema.geographic or (has_place and schema.n_columns - has_time == 2)

    limits = []
    calls = []
    if has_sites:
        shared = " and ".join(map(schema.label, schema.place_columns))
        limits.append(
            f"The rows come in groups with the same {shared}, and each was predicted with the help "
            "of its group, so this speaks only for known groups: for new ones, see "
            'loo(hold_out="sites"), which leaves out such groups whole.'
        )
        calls.append('calibrate(hold_out="sites") for new groups')
    elif has_groups:
        limits.append(
            "The rows come in groups of similar ones, and each was predicted with the help of its "
            "group, so this speaks only for known groups: for new ones, see loo(hold_out=labels), "
            "with a label such as the subject of each row. Best give the model that column too."
        )
        calls.append("calibrate(hold_out=labels) for new groups")
    elif is_map:
        limits.append(
            "Each row was predicted from its closest neighbours, so this does not speak for gaps "
            "among the rows: for those, see loo(hold_out=radius), with the radius of a gap."
        )
        calls.append("calibrate(hold_out=radius) for gaps")
    if has_time:
        limits.append(
            "Later rows helped to predict earlier ones, so this does not speak for the future: "
            'for that, see loo(hold_out="future").'
        )
        calls.append('calibrate(hold_out="future") for forecasts')
    if not limits:
        return ANY_ROWS
    return Scope(
        if_sound="That holds for points in among the training rows.",
        remedy=f"Call {', '.join(calls)}, or calibrate() only for points in among the training "
        "rows. Then use predict_interval.",
        limits=tuple(limits),
    )


class HoldOut(NamedTuple):
    """What is left out with each row.

    Attributes:
        folds: Of all the training inputs (n, d), in the user's units, and the rows wanted of them.
        held_out: The same in words.
        argument: The value of `hold_out`, as the user would type it.
    """

    folds: Callable[[np.ndarray, np.ndarray], Folds]
    held_out: str
    argument: str
    speaks_for: str

    def plan(
        self, X: np.ndarray, wanted: np.ndarray, trend: np.ndarray
    ) -> tuple[Folds, np.ndarray, Scope]:
        """The folds; the mask that `predictable` gives; and what a report on them speaks for."""
        folds = self.folds(X, wanted)
        is_scored = predictable(folds, wanted, trend)
        limits = [f"Each row was held out with {self.held_out}."]
        if count := int((~is_scored).sum()):
            rows = "earliest row has" if count == 1 else f"{count:,} earliest rows have"
            limits.append(f"The {rows} too little past to be scored, and NaN in residuals.")
        scope = Scope(
            held_out=self.held_out,
            if_sound=f"Use them as they are for {self.speaks_for}.",
            remedy=f"Call calibrate(hold_out={self.argument}), and use predict_interval.",
            limits=tuple(limits),
        )
        return folds, is_scored, scope


def _numbered(keys: np.ndarray) -> np.ndarray:
    """The rank (n,) of each row of `keys` (n, k) among the distinct ones."""
    order = np.lexsort(keys.T)
    is_new = (np.diff(keys[order], axis=0) != 0).any(1)
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.r_[0, is_new.cumsum()]
    return numbers


def _by_place(schema: Schema, radius: float | None, X: np.ndarray, wanted: np.ndarray) -> Folds:
    """Each place is a fold, which excludes any others within `radius`."""
    places = X[:, schema.place_columns]
    if schema.geographic:
        # Rounding joins the many names of a pole, and the longitudes -180 and 180.
        places = embed(as_tensor(places), geographic=True).numpy().round(_KM_DIGITS)
    if radius is None:
        return Blocks(_numbered(places))
    if schema.geographic:
        # Positions on the globe lie a chord apart.
        radius = 2 * EARTH_RADIUS_KM * math.sin(min(radius / EARTH_RADIUS_KM, math.pi) / 2)
    return Discs(_numbered(places), places, radius * (1 + _ROUNDING))


def _futures(time_column: int, X: np.ndarray, wanted: np.ndarray) -> Folds:
    return Futures(_numbered(X[:, [time_column]]))


def require_label_for_each(labels: Any, n_rows: int) -> None:
    if len(labels) != n_rows:
        raise ValueError(
            f"hold_out has {len(labels):,} labels for {n_rows:,} rows. Give one for each "
            "training row in the order of fitting, or for each row of X if you pass it."
        )


def _labelled(labels: np.ndarray, X: np.ndarray, wanted: np.ndarray) -> Folds:
    require_label_for_each(labels, len(wanted))
    # The rows that have no label form a fold that is never predicted, and so never excluded.
    keys = np.full(len(X), -1)
    keys[wanted] = np.unique(labels, return_inverse=True)[1]
    return Blocks(_numbered(keys[:, None]))


def _checked_labels(hold_out: Any) -> np.ndarray:
    import pandas as pd

    labels = np.asarray(on_host(hold_out))
    if labels.ndim != 1:
        given = repr(hold_out) if labels.ndim == 0 else f"an array of shape {labels.shape}"
        raise ValueError(f"hold_out must be {_CHOICES}, not {given}.")
    missing = np.flatnonzero(pd.isna(labels))
    if len(missing):
        raise ValueError(f"hold_out has no label for row {missing[0]} (from 0). Give each row one.")
    # Mixed objects cannot be sorted.
    return labels.astype(str) if labels.dtype == object else labels


def _require_places(schema: Schema, hold_out: Any) -> None:
    if not schema.place_columns:
        raise ValueError(
            f"hold_out={hold_out!r} needs a place, but the only column of X is the time. Use "
            'hold_out="future", or labels for stretches of time.'
        )


def check_hold_out(hold_out: Any, schema: Schema) -> HoldOut:
    """The user's argument, for a model with these columns."""
    if isinstance(hold_out, str) and hold_out == "sites":
        _require_places(schema, hold_out)
        return HoldOut(partial(_by_place, schema, None), "its whole site", '"sites"', "new sites")
    if isinstance(hold_out, str) and hold_out == "future":
        if schema.time_column is None:
            raise ValueError(
                'hold_out="future" needs to know which column is the time. Name it in the model, '
                'as in GPRegressor(time="day") or time=2, and fit again.'
            )
        folds = partial(_futures, schema.time_column)
        return HoldOut(folds, "all rows from its time on", '"future"', "forecasts one step ahead")
    if isinstance(hold_out, Real) and not isinstance(hold_out, bool):
        if not 0 <= float(hold_out) < math.inf:
            raise ValueError(f"A distance in hold_out must be finite and >= 0, not {hold_out!r}.")
        _require_places(schema, hold_out)
        folds, distance = partial(_by_place, schema, float(hold_out)), f"{float(hold_out):g}"
        held_out = f"all rows within {distance}{' km' if schema.geographic else ''} of its place"
        return HoldOut(folds, held_out, distance, "places that far from any row")
    folds = partial(_labelled, _checked_labels(hold_out))
    return HoldOut(folds, "all rows with its label", "labels", "new labels")
