"""What a report's rows speak for, and what they do not, in the words of its verdict."""

from dataclasses import dataclass, replace

import numpy as np

from scalegp._data.schema import Schema

# Rows count as taken at sites if this share of them repeat a place.
_REPEATING_SHARE = 0.1
# Fewer distinct places than this are more likely the levels of two switches.
_FEWEST_SITES = 5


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


def scope_of_single_rows(schema: Schema, X: np.ndarray) -> Scope:
    """For leave-one-out, on a model whose training inputs are like X (n, d)."""
    has_time = schema.time_column is not None
    has_sites = bool(schema.place_columns) and _places_repeat(X[:, schema.place_columns])
    is_map = schema.geographic or schema.n_columns - has_time == 2

    limits = []
    calls = []
    if has_sites:
        limits.append(
            "Each row was predicted with the help of others at its place, so this speaks only for "
            'known sites: for new ones, see loo(hold_out="sites").'
        )
        calls.append('calibrate(hold_out="sites") for new sites')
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
