"""What the user's arguments leave to the search, and the problem that comes of its choice."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalegp._model.fit_warnings import has_pile_of_zeros
from scalegp._model.preparation import (
    Settings,
    filled_rows,
    pose_problem,
    warped,
    with_noise_of_gaps,
)
from scalegp._runtime.progress import Checkpoint
from scalegp._search import moves, time_moves
from scalegp._search.classes import search_for_classes
from scalegp._search.fitting import require_able
from scalegp._search.loop import MOST_ROWS, SHAPE_MOVES, Found, all_moves, search
from scalegp._search.pooling import in_cells_if_any
from scalegp._search.routes import as_gaussian
from scalegp._table.encoding import Gaps
from scalegp._table.rows import ArrayRows, Rows
from scalegp._table.scaling import Extent, Warp
from scalegp._table.schema import Schema
from scalegp.backends._problem import SAMPLE_ROWS, Problem

_EFFORT_OF_AUTO = 4.0
# A column of two values is a rare flag if one has less than this share of the rows.
_RARE = 0.02


class Posed(NamedTuple):
    """A problem, and its `raw` rows: transformed and filled, but not standardised."""

    problem: Problem
    raw: Rows
    gaps: Gaps | None
    warp: Warp | None
    log_jacobian: float


def _pose(
    schema: Schema,
    raw: Rows,
    gaps: Gaps | None,
    settings: Settings,
    checkpoint: Checkpoint,
    warp: Warp | None,
) -> Posed:
    warp = warp and warp.widened(raw)
    raw, log_jacobian, is_censored = warped(raw, warp)
    gaps = with_noise_of_gaps(schema, raw, gaps, settings)
    raw = filled_rows(schema, raw, gaps)
    problem = replace(pose_problem(schema, raw, settings, checkpoint), is_censored=is_censored)
    if settings.backend is not None:
        problem = settings.backend._with_own_kernel(problem)
    return Posed(problem, raw, gaps, warp, log_jacobian)


def _some_targets(raw: Rows, seed: int) -> np.ndarray:
    """A sample of y, and then its least and its greatest value."""
    extremes = Extent.of(raw, geographic=False).ranges(0)[-1]
    return np.r_[raw.sample(SAMPLE_ROWS, seed).y.numpy(), extremes]


def choose_warp(schema: Schema, raw: Rows, settings: Settings) -> Found:
    """For `transform="auto"`, on rows without gaps."""
    y = _some_targets(raw, settings.seed)
    low, high = y[-2:]
    has_pile = has_pile_of_zeros(y[:-2])
    if low < 0 or low == high or (low == 0 and not has_pile):
        return Found()
    # With a pile of zeros there must be one, which gives 0 a chance of its own.
    mildest, strongest = (Warp(1.0), Warp(0.25)) if has_pile else (None, Warp("log"))
    warps = [mildest, Warp("sqrt"), strongest]
    if low > 0 and high < 1:
        warps.insert(0, Warp("logit"))
    # A given kernel, noise or mean is in the units of a transform that is not yet known.
    unknown: dict[str, Any] = dict.fromkeys(["kernel", "noise", "known_mean", "warm_noise"])
    trend = "constant" if settings.trend == "known" else settings.trend
    pilot = replace(settings, trend=trend, optimize=True, **unknown)
    plain = replace(ArrayRows.of(raw.sample(SAMPLE_ROWS, settings.seed)), noise_var=None)
    problem = pose_problem(schema, plain, pilot, Checkpoint())
    # A season that grows with the level shows only beside the terms of a series.
    of_series = () if has_pile else (partial(time_moves.series_terms, warps),)
    steps = *of_series, moves.smoothness, partial(moves.transforms, warps)
    return search(problem, steps, mildest)


def _unasked_warps(raw: Rows, settings: Settings) -> list[Warp | None]:
    """Those that the search may try, from the mildest on."""
    is_plain = settings.likelihood._conjugate and not raw.reservoir.extras
    is_open = settings.transform is None and settings.noise is None and settings.trend == "constant"
    if not (is_plain and is_open):
        return [None]
    y = _some_targets(raw, settings.seed)
    if y.min() < 0 or not np.ptp(y):
        return [None]
    kinds = ["sqrt", "log"] if y.min() > 0 else ["sqrt"]
    return [None, *(Warp.unasked(kind, y) for kind in kinds)]


def _without_rare_flags(problem: Problem) -> Problem:
    """A linear trend says all that the few rows of a rare flag can.

    In the kernel it would cut those rows off from the others, and too few would be sampled.
    """
    X = problem.sample.X.cpu().numpy()
    if problem.trend.size < 2 or problem.kernel_columns or len(X) == problem.rows.count:
        return problem
    counts = [np.unique(values, return_counts=True)[1] for values in X.T[-len(problem.columns) :]]
    is_rare = [len(count) <= 2 and count.max() > (1 - _RARE) * len(X) for count in counts]
    kept = tuple(np.flatnonzero(np.logical_not(is_rare)).tolist())
    return problem.changed(kernel_columns=kept) if 0 < len(kept) < len(counts) else problem


def pose_best(
    schema: Schema, raw: Rows, gaps: Gaps | None, settings: Settings, checkpoint: Checkpoint
) -> tuple[Posed, Found]:
    """With whatever kernel and transform the user left open, at rough values."""
    if settings.transform == "auto":
        found = choose_warp(schema, filled_rows(schema, raw, gaps), settings)
        warp = found.warp
    else:
        found, warp = Found(), Warp.named(settings.transform)
    posed = _pose(schema, raw, gaps, settings, checkpoint, warp)
    problem = posed.problem
    if not (problem.optimize and (problem.kernel is None or isinstance(problem.kernel, str))):
        return posed, found

    posed = posed._replace(problem=_without_rare_flags(problem))
    rough = as_gaussian(replace(posed.problem, kernel=None), posed.raw)
    if settings.backend is not None and problem.likelihood._conjugate:
        require_able(settings.backend, rough)
    earlier = found.tried
    takes_cells = settings.backend is None or settings.backend._pooling == "auto"
    if takes_cells and rough.rows.count > MOST_ROWS and rough.observations is problem.observations:
        # Under heavy noise, the means of cells show detail that no sample of the rows could.
        rough = in_cells_if_any(rough)
    warps: list[Warp | None] = [None] if rough.pools else _unasked_warps(raw, settings)
    steps = SHAPE_MOVES if problem.kernel == "matern" else all_moves(warps)
    effort = _EFFORT_OF_AUTO if problem.kernel == "auto" else 1.0
    if schema.classes is None:
        found = search(rough, steps, None, settings.backend, effort)
    else:
        found = search_for_classes(rough, steps, settings.backend, effort)
    model = found.model
    assert model is not None
    if model.warp is not None:
        posed = _pose(schema, raw, gaps, settings, checkpoint, model.warp)
    return posed._replace(problem=model.posed(posed.problem)), replace(
        found, tried=earlier + found.tried
    )
