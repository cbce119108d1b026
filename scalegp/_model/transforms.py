"""`transform=`: applying one to the rows, and choosing one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from scalegp._data.encoding import kernel_features
from scalegp._data.extent import Extent
from scalegp._data.rows import ArrayRows, Rows
from scalegp._data.schema import Schema
from scalegp._data.warp import Warp
from scalegp._model.advice import has_pile_of_zeros
from scalegp._model.settings import Settings, pose_problem
from scalegp._runtime.checkpoint import Checkpoint
from scalegp._selection import thresholds
from scalegp._selection.routes import fit_problem
from scalegp._selection.thresholds import PILOT_ROWS
from scalegp.backends import Exact
from scalegp.kernels import Matern


def _candidates(low: float, high: float) -> list[list[Warp]]:
    """For targets in this range. Each list leads further from no transform."""
    if low < 0 or low == high:
        return []
    powers = [Warp("sqrt"), Warp(0.25)]
    if low == 0:
        return [[Warp(1.0), *powers]]
    return [[*powers, Warp("log")], *([[Warp("logit")]] if high < 1 else [])]


def _best_warp(
    low: float, high: float, log_evidence: Callable[[Warp | None], float], has_pile: bool
) -> tuple[Warp | None, str]:
    """For y from `low` to `high`, by the evidence of a pilot in y's units; and why.

    With a pile of zeros there must be one, as a chance and a density cannot be compared.
    """
    ways = _candidates(low, high)
    if not ways:
        return None, "No transform, as y has negative values or does not vary."
    if low == 0 and not has_pile:
        return None, "No transform, as y reaches 0 but has no pile of zeros."
    best, best_score = None, -np.inf if has_pile else log_evidence(None) + thresholds.CLEAR_WIN
    for way in ways:
        last_score = -np.inf
        for warp in way:
            score = log_evidence(warp)
            if score > best_score:
                best, best_score = warp, score
            if score < last_score:
                break
            last_score = score
    if best is None:
        return None, "No transform, as none clearly raises the evidence of a pilot."
    return best, f"transform={best.kind!r}, by the evidence of a pilot."


class Warped(NamedTuple):
    """Transformed rows; what that adds to their log evidence; and whether any may be censored."""

    rows: Rows
    log_jacobian: float
    is_censored: bool


def warped(raw: Rows, warp: Warp | None) -> Warped:
    has_marks = raw.reservoir.censored is not None
    if warp is None:
        return Warped(raw, 0.0, has_marks)
    log_jacobian, n_zeros = warp.survey(raw)
    return Warped(raw.mapped(warp), log_jacobian, has_marks or n_zeros > 0)


def choose_warp(schema: Schema, raw: Rows, settings: Settings) -> tuple[Warp | None, list[str]]:
    if settings.transform != "auto":
        return None if settings.transform is None else Warp(settings.transform), []
    sample = raw.sample(PILOT_ROWS, settings.seed)
    # A given kernel, noise or mean is in the units of a transform that is not yet known.
    trend = "constant" if settings.trend == "known" else settings.trend
    columns = None
    if schema.encoding is not None:
        columns = [schema.labels[place] for place in kernel_features(schema.features)]
    changes: dict[str, Any] = {"noise": None, "known_mean": None, "warm_noise": None}
    pilot = replace(
        settings, kernel=Matern(1.5, columns=columns), trend=trend, optimize=True, **changes
    )
    pilot = replace(pilot, n_restarts=0, verbose=False)

    def log_evidence(warp: Warp | None) -> float:
        # A known noise is in the units of the transform too.
        plain = replace(ArrayRows.of(sample), noise_var=None)
        rows, log_jacobian, is_censored = warped(plain, warp)
        problem = replace(pose_problem(schema, rows, pilot, Checkpoint()), is_censored=is_censored)
        internal = fit_problem(problem, rows, Exact()).pseudo.log_evidence
        return internal + problem.scaling.target.log_jacobian(len(sample.y)) + log_jacobian

    low, high = Extent.of(raw, geographic=False).ranges(0)[-1]
    has_pile = low == 0 and has_pile_of_zeros(sample.y.numpy())
    warp, reason = _best_warp(low, high, log_evidence, has_pile)
    return warp, [reason]
