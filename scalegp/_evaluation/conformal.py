"""Locally adaptive conformal intervals (Lei and others, 2018).

    score = |y - mean| / (std * s(x)),      interval = mean +- q * std * s(x)

`s(x)` is the typical standardised error of the nearest known rows, relative to that of all. Of n
scores, q is the `ceil((n + 1) * level)`-th smallest.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from scalegp._evaluation.fold_search import FoldSearch, Queries
from scalegp._evaluation.folds import Folds
from scalegp._numerics.scores import interval_score
from scalegp._numerics.search import Tree
from scalegp._numerics.trees import build_tree
from scalegp._runtime.memory import spans

_NEIGHBOURS = 20
# The overall error has this share in every local one, so that no interval shrinks to nothing.
_SHRINKAGE = 0.02
# With fewer rows than this, local scales would be noise, and all rows go to the quantile.
_LOCAL_FROM = 200
# A row's own error echoes in the leave-one-out errors of the rows next to it, as a new point's
# cannot. Scaling it by those would flatter it.
_ECHOES = 2
_MOST_SCORES = 100_000
# The rows of a fold tell much the same, and searching round whole folds is slower.
_MOST_SCORES_IN_FOLDS = 20_000
# A point lies wholly in a gap if its std exceeds the usual one by this share.
_GAP_EXCESS = 0.25
_NORMAL_95 = 1.96
_POINTS_AT_ONCE = 2**15
_ROUNDING = 1e-9  # keeps a whole number from being rounded up to the next


def rows_needed(level: float) -> int:
    """How many scores it takes for the quantile at `level` to be one of them."""
    return math.ceil(level / (1 - level) - _ROUNDING)


@dataclass(frozen=True, eq=False)
class LocalErrors:
    """Absolute standardised errors (n,) at points (n, k) whose distances are in length scales."""

    points: np.ndarray
    errors: np.ndarray

    @cached_property
    def _tree(self) -> Tree:
        """It holds the rows in an order of its own, whose positions it calls slots."""
        return build_tree(self.points, np.zeros(len(self.points), np.int64))

    @cached_property
    def _errors_by_slot(self) -> np.ndarray:
        return self.errors[self._tree.order]

    @cached_property
    def _overall_error(self) -> float:
        return float(self.errors.mean()) or 1.0

    def _nearest_sum(self, points: np.ndarray, own_slots: np.ndarray, count: int) -> np.ndarray:
        """The summed errors (q,) of the `count` rows nearest each point, other than its own."""
        sums = np.empty(len(points))
        for part in spans(len(points), _POINTS_AT_ONCE):
            own = own_slots[part]
            nearest = self._tree.nearest(points[part], count, skip=(own, own + 1))
            sums[part] = self._errors_by_slot[nearest].sum(1)
        return sums

    def _scale_of(self, sums: np.ndarray) -> np.ndarray:
        return (1 - _SHRINKAGE) * sums / _NEIGHBOURS / self._overall_error + _SHRINKAGE

    def scale(self, points: np.ndarray) -> np.ndarray:
        """`s(x)` (q,) at new points (q, k)."""
        no_slots = np.full(len(points), -1)
        return self._scale_of(self._nearest_sum(self._tree.snap(points), no_slots, _NEIGHBOURS))

    def own_scales(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The errors of `count` of its rows, and `s(x)` at each from the others."""
        n_rows = len(self.errors)
        slots = np.sort(rng.choice(n_rows, min(count, n_rows), replace=False))
        points = self.points[self._tree.order[slots]]
        with_echoes = self._nearest_sum(points, slots, _NEIGHBOURS + _ECHOES)
        echoes = self._nearest_sum(points, slots, _ECHOES)
        return self._errors_by_slot[slots], self._scale_of(with_echoes - echoes)

    def scales_outside(
        self, folds: Folds, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `own_scales`, from the rows that each does not bar. Whole folds are the echoes."""
        n_rows = len(self.errors)
        rows = np.sort(rng.choice(n_rows, min(count, n_rows), replace=False))
        search = FoldSearch(folds, np.arange(n_rows), self.points)
        echoes = np.empty((len(rows), 0), np.int64)
        # A row cannot echo in the errors of earlier ones, which were predicted without it.
        for _ in range(0 if folds.is_nested else _ECHOES):
            nearest = search.nearest(Queries(rows, self.points[rows], echoes), 1)
            echoes = np.hstack([echoes, np.where(nearest < 0, -1, folds.number[nearest])])
        nearest = search.nearest(Queries(rows, self.points[rows], echoes), _NEIGHBOURS)
        errors = np.where(nearest < 0, self._overall_error, self.errors[nearest])
        return self.errors[rows], self._scale_of(errors.sum(1))


def _scales_help(errors: np.ndarray, scales: np.ndarray) -> bool:
    """Whether they give better 95% intervals. Where the errors are even, they only add noise."""

    def loss(scale: np.ndarray | float) -> float:
        half_width = np.quantile(errors / scale, 0.95) * scale
        return float(interval_score(errors, -half_width, half_width, 0.95).mean())

    return loss(scales) < loss(1.0)


@dataclass(frozen=True, eq=False)
class Calibration:
    """The errors to which intervals were fitted.

    Attributes:
        scores: Sorted.
        local: The errors that scale them, if any do.
        held_out: Whether they are of rows that the fit had not seen.
        barred: If not, what was left out with each row, in words. None is nothing.
        usual_std: If they are training rows, the stationary std that few of them exceed.
    """

    scores: np.ndarray
    local: LocalErrors | None
    held_out: bool
    barred: str | None = None
    usual_std: float | None = None

    @classmethod
    def fit(
        cls, points: np.ndarray, errors: np.ndarray, *, held_out: bool, folds: Folds | None = None
    ) -> "Calibration":
        """From absolute standardised errors (n,) at points (n, k), in length scales.

        Held-out rows are split, as the guarantee needs scales that owe nothing to the scores.
        Training rows that were left out in `folds` take no scale from the rows that they bar.
        """
        count = len(errors)
        needed = rows_needed(0.95)
        if count < needed:
            raise ValueError(
                f"Calibrating 95% intervals takes at least {needed} rows, and there are {count}."
            )
        if count < _LOCAL_FROM:
            return cls(np.sort(errors), None, held_out)

        rng = np.random.default_rng([count, 4])
        order = rng.permutation(count)
        n_set_aside = min(count // 2, _MOST_SCORES) if held_out else 0
        set_aside = order[:n_set_aside]
        for_scales = np.sort(order[n_set_aside:])
        local = LocalErrors(points[for_scales], errors[for_scales])
        if folds is None:
            own_errors, own_scales = local.own_scales(_MOST_SCORES, rng)
        else:
            own_errors, own_scales = local.scales_outside(folds, _MOST_SCORES_IN_FOLDS, rng)

        scores = errors[set_aside] if held_out else own_errors
        if not _scales_help(own_errors, own_scales):
            return cls(np.sort(scores), None, held_out)
        scales = local.scale(points[set_aside]) if held_out else own_scales
        return cls(np.sort(scores / scales), local, held_out)

    def scale(self, points: np.ndarray) -> np.ndarray | float:
        """`s(x)` (q,) at points (q, k), or 1 if it is the same everywhere."""
        return 1.0 if self.local is None else self.local.scale(points)

    def expected_error(self, points: np.ndarray, std: np.ndarray) -> np.ndarray:
        """`std * s(x)` (q,). In gaps, of which training rows say nothing, it is not let shrink."""
        error = std * self.scale(points)
        if self.usual_std is None:
            return error
        in_gap = ((std / self.usual_std - 1) / _GAP_EXCESS).clip(0, 1)
        as_textbook = std * _NORMAL_95 / (self.quantile(0.95) or _NORMAL_95)
        return error + in_gap * (as_textbook - error).clip(0)

    def quantile(self, level: float) -> float:
        """q, for intervals that hold a share `level` of new rows."""
        count = len(self.scores)
        needed = rows_needed(level)
        if needed > _MOST_SCORES:
            raise ValueError(
                f"Calibrated intervals reach a level of {1 - 1 / _MOST_SCORES} at most."
            )
        if count < needed:
            would_be_split = self.held_out and needed > _LOCAL_FROM // 2
            rows = 2 * needed if would_be_split else needed
            raise ValueError(
                f"A calibrated interval at level {level} takes at least {rows:,} "
                f"calibration rows, but the quantile rests on {count:,}. Calibrate on more rows, "
                "or ask for a lower level."
            )
        rank = max(math.ceil((count + 1) * level - _ROUNDING), 1)
        return float(self.scores[rank - 1])

    def least_level(self, scores: np.ndarray) -> np.ndarray:
        """For each score (n,), the level above which its interval holds it."""
        return np.searchsorted(self.scores, scores) / (len(self.scores) + 1)

    def state(self) -> dict[str, Any]:
        local = None
        if self.local is not None:
            local = {"points": self.local.points, "errors": self.local.errors}
        return {
            "scores": self.scores,
            "local": local,
            "held_out": self.held_out,
            "barred": self.barred,
            "usual_std": self.usual_std,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Calibration":
        local = None if state["local"] is None else LocalErrors(**state["local"])
        return cls(state["scores"], local, state["held_out"], state["barred"], state["usual_std"])
