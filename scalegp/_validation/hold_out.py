"""The argument `hold_out`: the folds that it stands for, and what their report speaks for."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host
from scalegp._table.scaling import EARTH_RADIUS_KM, embed
from scalegp._table.schema import Schema
from scalegp._validation.folds import Blocks, Discs, Folds, Futures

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

    @classmethod
    def of_hold_out(cls, held_out: str, argument: str, *, speaks_for: str) -> "Scope":
        """`argument` is the value of `hold_out`, as the user would type it."""
        return cls(
            held_out=held_out,
            if_sound=f"Use them as they are for {speaks_for}.",
            remedy=f"Call calibrate(hold_out={argument}), and use predict_interval.",
            limits=(f"Each row was held out with {held_out}.",),
        )

    def already_calibrated(self) -> "Scope":
        """For a model that has followed this scope's remedy."""
        remedy = "Calibrating on these very errors has not mended that, so try another kernel."
        return replace(self, remedy=remedy)

    def without_earliest(self, count: int) -> "Scope":
        """For a report that could not score the first `count` rows in time."""
        rows = "earliest row has" if count == 1 else f"{count:,} earliest rows have"
        note = f"The {rows} too little past to be scored, and NaN in residuals."
        return replace(self, limits=(*self.limits, note))


ANY_ROWS = Scope()
# For unseen rows, on a model that could also calibrate on its own.
UNSEEN_ROWS = Scope(
    remedy="Call calibrate() with other held-out rows, or else with a hold_out= that imitates "
    'these, such as "sites" or a distance. Then use predict_interval.'
)


def _places_repeat(places: np.ndarray) -> bool:
    """Whether rows with these one or two coordinates (n, k) were taken at sites."""
    # As complex numbers, pairs sort many times faster than as rows.
    n_sites = len(np.unique(places[:, 0] + 1j * places[:, -1]))
    return _FEWEST_SITES <= n_sites <= (1 - _REPEATING_SHARE) * len(places)


def scope_of_single_rows(schema: Schema, X: np.ndarray, has_groups: bool = False) -> Scope:
    """For leave-one-out, on a model whose training inputs are like X (n, d)."""
    has_time = schema.time_column is not None
    has_sites = bool(schema.place_columns) and _places_repeat(X[:, schema.place_columns])
    is_map = schema.geographic or schema.n_columns - has_time == 2

    limits = []
    calls = []
    if has_sites:
        limits.append(
            "The rows come in groups, and each was predicted with the help of others at its place, "
            'so this speaks only for known sites: for new ones, see loo(hold_out="sites").'
        )
        calls.append('calibrate(hold_out="sites") for new sites')
    elif has_groups:
        limits.append(
            "The rows come in groups of similar ones, and each was predicted with the help of its "
            "group, so this speaks only for known groups: for new ones, see loo(hold_out=labels), "
            "with a label such as the subject of each row."
        )
        calls.append("calibrate(hold_out=labels) for new groups")
    elif is_map:
        limits.append(
            "Each row was predicted from its closest neighbours, so this does not speak for gaps "
            "in a map: for those, see loo(hold_out=distance)."
        )
        calls.append("calibrate(hold_out=distance) for gaps")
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


class HoldOut(ABC):
    """What is left out with each row."""

    @abstractmethod
    def folds(self, X: np.ndarray, scored: np.ndarray) -> Folds:
        """For all the training inputs X (n, d), in the user's units, of which some are `scored`."""

    @property
    @abstractmethod
    def scope(self) -> Scope:
        """What a report on such folds speaks for."""


def _numbered(keys: np.ndarray) -> np.ndarray:
    """The rank (n,) of each row of `keys` (n, k) among the distinct ones."""
    order = np.lexsort(keys.T)
    is_new = (np.diff(keys[order], axis=0) != 0).any(1)
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.r_[0, is_new.cumsum()]
    return numbers


def _places(schema: Schema, X: np.ndarray) -> np.ndarray:
    """Where each row lies (n, k). On the globe these are positions in km, a chord apart."""
    places = X[:, schema.place_columns]
    if not schema.geographic:
        return places
    # Rounding joins the many names of a pole, and the longitudes -180 and 180.
    return embed(as_tensor(places), geographic=True).numpy().round(_KM_DIGITS)


@dataclass(frozen=True)
class _Sites(HoldOut):
    schema: Schema

    def folds(self, X: np.ndarray, scored: np.ndarray) -> Folds:
        return Blocks(_numbered(_places(self.schema, X)))

    @property
    def scope(self) -> Scope:
        return Scope.of_hold_out("its whole site", '"sites"', speaks_for="new sites")


@dataclass(frozen=True)
class _Within(HoldOut):
    schema: Schema
    distance: float

    def folds(self, X: np.ndarray, scored: np.ndarray) -> Folds:
        places = _places(self.schema, X)
        radius = self.distance
        if self.schema.geographic:
            angle = min(self.distance / EARTH_RADIUS_KM, math.pi)
            radius = 2 * EARTH_RADIUS_KM * math.sin(angle / 2)
        return Discs(_numbered(places), places, radius * (1 + _ROUNDING))

    @property
    def scope(self) -> Scope:
        distance = f"{self.distance:g}" + (" km" if self.schema.geographic else "")
        return Scope.of_hold_out(
            f"all rows within {distance} of its place",
            f"{self.distance:g}",
            speaks_for="places that far from any row",
        )


@dataclass(frozen=True)
class _Future(HoldOut):
    time_column: int

    def folds(self, X: np.ndarray, scored: np.ndarray) -> Folds:
        return Futures(_numbered(X[:, [self.time_column]]))

    @property
    def scope(self) -> Scope:
        return Scope.of_hold_out(
            "all rows from its time on", '"future"', speaks_for="forecasts one step ahead"
        )


@dataclass(frozen=True, eq=False)
class _Labels(HoldOut):
    labels: np.ndarray

    def folds(self, X: np.ndarray, scored: np.ndarray) -> Folds:
        if len(self.labels) != len(scored):
            raise ValueError(
                f"hold_out has {len(self.labels):,} labels for {len(scored):,} rows. Give one for "
                "each training row in the order of fitting, or for each row of X if you pass it."
            )
        _, codes = np.unique(self.labels, return_inverse=True)
        # The rows that have no label form a fold that is never predicted, and so never excluded.
        keys = np.full(len(X), -1)
        keys[scored] = codes
        return Blocks(_numbered(keys[:, None]))

    @property
    def scope(self) -> Scope:
        return Scope.of_hold_out("all rows with its label", "labels", speaks_for="new labels")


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
        return _Sites(schema)
    if isinstance(hold_out, str) and hold_out == "future":
        if schema.time_column is None:
            raise ValueError(
                'hold_out="future" needs to know which column is the time. Name it in the model, '
                'as in GPRegressor(time="day") or time=2, and fit again.'
            )
        return _Future(schema.time_column)
    if isinstance(hold_out, Real) and not isinstance(hold_out, bool):
        if not 0 <= float(hold_out) < math.inf:
            raise ValueError(f"A distance in hold_out must be finite and >= 0, not {hold_out!r}.")
        _require_places(schema, hold_out)
        return _Within(schema, float(hold_out))
    return _Labels(_checked_labels(hold_out))
