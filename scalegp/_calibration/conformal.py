"""Locally adaptive conformal intervals (Lei and others, 2018).

A row's score is `|y - mean| / (std * s(x))`, where `s(x)` is the typical standardised error of the
nearest known rows. The interval at any level is a quantile of those scores.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from scalegp._calibration.scores import interval_score
from scalegp._numerics.linalg import spans

_NEIGHBOURS = 20
# The overall error has this share in every local one, so that no interval shrinks to nothing.
_SHRINKAGE = 0.02
# With fewer rows than this, local scales would be noise, and all rows go to the quantile.
_LOCAL_FROM = 200
# A row's own error echoes in the leave-one-out errors of the rows next to it, as a new point's
# cannot. Scaling it by those would flatter it.
_ECHOES = 2
_MOST_SCORES = 100_000


def rows_needed(level: float) -> int:
    """How many scores it takes for the quantile at `level` to be one of them."""
    return math.ceil(level / (1 - level) - 1e-9)


@dataclass(frozen=True, eq=False)
class LocalErrors:
    """Absolute standardised errors (n,) at points (n, k) whose distances are in length scales."""

    points: np.ndarray
    errors: np.ndarray

    @cached_property
    def _search(self) -> tuple[Any, np.ndarray, float]:
        from scalegp._numerics.trees import build_tree

        tree = build_tree(self.points, np.zeros(len(self.points), np.int64))
        return tree, self.errors[tree.order], float(self.errors.mean()) or 1.0

    def _scale(self, points: np.ndarray, slots: np.ndarray, passed_over: int) -> np.ndarray:
        """From the rows nearest each point, but not its own slot or the very nearest few."""
        (tree, errors, overall), sums = self._search, np.zeros(len(points))
        for part in spans(len(points), 2**15):
            skip = slots[part], slots[part] + 1
            for count, sign in ((_NEIGHBOURS + passed_over, 1), (passed_over, -1)):
                if count:
                    sums[part] += sign * errors[tree.nearest(points[part], count, skip=skip)].sum(1)
        return (1 - _SHRINKAGE) * sums / _NEIGHBOURS / overall + _SHRINKAGE

    def scale(self, points: np.ndarray) -> np.ndarray:
        """`s(x)` at new points."""
        return self._scale(self._search[0].snap(points), np.full(len(points), -1), 0)

    def own_scales(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The errors of `count` of its rows, and `s(x)` at each from the others."""
        tree, errors, _ = self._search
        slots = np.sort(rng.choice(len(errors), min(count, len(errors)), replace=False))
        return errors[slots], self._scale(self.points[tree.order[slots]], slots, _ECHOES)


def _scales_help(errors: np.ndarray, scales: np.ndarray) -> bool:
    """Whether they give better 95% intervals. Where the errors are even, they only add noise."""

    def loss(scale: np.ndarray | float) -> float:
        reach = np.quantile(errors / scale, 0.95) * scale
        return float(interval_score(errors, -reach, reach, 0.95).mean())

    return loss(scales) < loss(1.0)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Sorted scores, the errors that scale them if any, and whether they were held out."""

    scores: np.ndarray
    local: LocalErrors | None
    held_out: bool

    @classmethod
    def fit(cls, points: np.ndarray, errors: np.ndarray, *, held_out: bool) -> "Calibration":
        """Held-out rows are split, as the guarantee needs scales that owe nothing to the scores."""
        count, rng = len(errors), np.random.default_rng([len(errors), 4])
        if count < (needed := rows_needed(0.95)):
            raise ValueError(
                f"Calibrating 95% intervals takes at least {needed} rows, and there are {count}."
            )
        if count < _LOCAL_FROM:
            return cls(np.sort(errors), None, held_out)
        order, cut = rng.permutation(count), min(count // 2, _MOST_SCORES) * held_out
        scored, others = order[:cut], np.sort(order[cut:])
        local = LocalErrors(points[others], errors[others])
        own, scales = local.own_scales(_MOST_SCORES, rng)
        if not _scales_help(own, scales):
            return cls(np.sort(errors[scored] if held_out else own), None, held_out)
        scores = errors[scored] / local.scale(points[scored]) if held_out else own / scales
        return cls(np.sort(scores), local, held_out)

    def scale(self, points: np.ndarray) -> np.ndarray | float:
        return 1.0 if self.local is None else self.local.scale(points)

    def quantile(self, level: float) -> float:
        count, needed = len(self.scores), rows_needed(level)
        if needed > _MOST_SCORES:
            raise ValueError(
                f"Calibrated intervals reach a level of {1 - 1 / _MOST_SCORES} at most."
            )
        if count < needed:
            split = self.held_out and needed > _LOCAL_FROM // 2
            raise ValueError(
                f"A calibrated interval at level {level} takes at least {needed * (1 + split):,} "
                f"calibration rows, but the quantile rests on {count:,}. Calibrate on more rows, "
                "or ask for a lower level."
            )
        return float(self.scores[max(math.ceil((count + 1) * level - 1e-9), 1) - 1])

    def least_level(self, scores: np.ndarray) -> np.ndarray:
        """For each score, the level above which its interval holds it."""
        return np.searchsorted(self.scores, scores) / (len(self.scores) + 1)

    def state(self) -> dict[str, Any]:
        local = None if self.local is None else [self.local.points, self.local.errors]
        return {"scores": self.scores, "local": local, "held_out": self.held_out}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Calibration":
        local = None if state["local"] is None else LocalErrors(*state["local"])
        return cls(state["scores"], local, state["held_out"])
