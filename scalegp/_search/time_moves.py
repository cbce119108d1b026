"""The moves that need a time, or another column with a cycle: levels, slopes, seasons and jumps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from scalegp._search.cycles import FEWEST_TIMES, Outline, clearest_jump, shows_cycle
from scalegp._search.moves import (
    LEVEL,
    LINEAR,
    SLOPE,
    Proposal,
    adding,
    afresh,
    is_series,
    names_of,
    smoothness,
    spacings_of,
    transform_name,
    transforms,
    variance_of,
    without_columns,
)
from scalegp._search.trials import MAIN, Judge, Model, Trial
from scalegp._table.dates import clock_offsets, in_words
from scalegp._table.scaling import Warp
from scalegp.backends._problem import Problem
from scalegp.kernels import RBF, Constant, Linear, Matern, Oscillator, RandomWalk
from scalegp.kernels._inspection import scaled

_SEASON_TURNS = 3
# In spans of the times: a cycle that keeps its shape for so long has hardly changed, or not at all.
_LASTING = 30
_ENDLESS = 1e4


def _cycle_name(best: Trial, column: int, cycle: Oscillator) -> str:
    unit = (" day" + "s" * (cycle.period != 1)) * (column in best.prior.scaling.zones)
    return f"a cycle of {cycle.period:.5g}{unit} in {names_of(best, [column])}"


def as_series(problem: Problem, swings: Matern, warp: Warp | None) -> Model:
    """With the main kernel on the time alone, and a slope in each of the other columns."""
    time = problem.time_column or 0 if len(problem.columns) > 1 else problem.columns[0]
    terms = {MAIN: clone(swings).set_params(columns=problem.named((time,)))}
    if others := tuple(column for column in problem.columns if column != time):
        terms[LINEAR] = Linear(standardize=True, columns=problem.named(others))
    return Model(terms, (time,), warp=warp)


def _with_growth(best: Trial, judge: Judge, warps: list[Warp | None]) -> tuple[Outline, Any]:
    """The outline of a series under the transform with most evidence, and that transform.

    The CRPS hardly tells a season that grows with the level from one that drifts.
    """
    assert judge.layout.time is not None
    outline, warp = judge.outline(judge.layout.time, best), best.model.warp
    for other in warps[warps.index(warp) + 1 :] if is_series(judge) else ():
        changed = outline.refitted(judge.under(other))
        in_y_units = changed.evidence + judge.log_jacobian(other)
        if in_y_units < outline.evidence + judge.log_jacobian(warp):
            break
        outline, warp = changed, other
    return outline, warp


def _as_outline(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Proposes a whole series: swings, a level, a slope and the cycles found along the time."""
    time = judge.layout.time
    if time is None or len(np.unique(judge.layout.X[:, time])) < FEWEST_TIMES:
        return
    outline, warp = _with_growth(best, judge, warps)
    swings, level, slope, *cycles = outline.terms
    terms = {LEVEL: level, SLOPE: slope} | {_cycle_name(best, time, one): one for one in cycles}
    plain = as_series(best.problem, swings, warp)
    model = replace(plain, terms=plain.terms | terms, noise=outline.noise)
    changes = [*model.terms][1:] + [transform_name(warp)] * (warp != best.model.warp)
    # In place of a kernel of many columns, it is the simpler model and the quicker.
    yield Proposal(", ".join(changes), model, "rival" if is_series(judge) else "simpler")


def series_terms(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """All at once, as a season hides a slope, and a trend a season."""
    if is_series(judge) and LEVEL not in best.model.terms:
        # Any smooth curve would pass for a cycle beside a kernel that is too rough.
        others = smoothness(best, judge)
        yield from (one for one in others if judge.is_exact or judge.is_filtered(one.model))
        yield from _as_outline(warps, best, judge)


def covariates(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Try a dated table as a series, with a slope in each other column, such as a price.

    Once such a model is the best, try the other transforms on it.
    """
    is_dated = judge.problem.time_column is not None and not judge.layout.is_network
    if judge.filters and is_dated and not is_series(judge):
        move = transforms if LEVEL in best.model.terms else _as_outline
        yield from move(warps, best, judge)


def steadier_slope(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The evidence looks one step ahead, and lets a slope follow swings that will not last."""
    slope = best.model.terms.get(SLOPE)
    if isinstance(slope, RandomWalk):
        steady = Linear(standardize=True, columns=slope.columns)
        level = clone(best.model.terms[LEVEL]).set_params(variance=None)
        model = best.model.with_term(SLOPE, steady).with_term(LEVEL, level)
        yield Proposal("a steady slope", model)


def changing_cycles(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Other ways for the cycles of a series to drift; and by the sun's time, not by the clock's."""
    model, time = best.model, judge.layout.time
    if LEVEL not in model.terms:
        return
    times = judge.layout.X[:, time]
    for meaning, cycle in model.terms.items():
        if not isinstance(cycle, Oscillator):
            continue
        if cycle.zone and np.ptp(clock_offsets(times, cycle.zone)):
            by_sun = clone(cycle).set_params(zone=None)
            yield Proposal(f"{meaning}, without summer time", model.with_term(meaning, by_sun))
        others = {name: term for name, term in model.terms.items() if name != meaning}
        factor: Any = None
        if cycle.lengthscale < np.ptp(times):
            name = f"{meaning} that changes smoothly"
            scale = math.sqrt(cycle.lengthscale * cycle.period)
            factor = Matern(1.5, scale, 1.0, fixed="variance", columns=cycle.columns)
            fixed = (*cycle.fixed, "lengthscale")
            cycle = clone(cycle).set_params(lengthscale=_ENDLESS * np.ptp(times), fixed=fixed)
        elif model.warp is None and cycle.lengthscale < _LASTING * np.ptp(times):
            name = f"{meaning} that grows"
            growth = Linear(0.1, standardize=True, columns=cycle.columns)
            factor = Constant(1.0, fixed="variance") + growth
        if factor is not None:
            yield Proposal(name, replace(model, terms=others | {name: cycle * factor}))


def lasting_jump(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model, time = best.model, judge.layout.time
    if time is None or not judge.is_filtered(model):
        return
    if (day := clearest_jump(best.prior, best.problem, time)) is None:
        return
    zones = best.prior.scaling.zones
    jump = in_words(day, zones[time], exactly=True) if time in zones else day
    level = model.terms.get(LEVEL)
    if level is None:
        model, level = afresh(model), RandomWalk(columns=best.problem.named((time,)))
    level = clone(level).set_params(jumps=(*level.jumps, jump))
    change = f"a lasting jump at {jump if time in zones else format(day, '.6g')}"
    yield Proposal(change, model.with_term(LEVEL, level))


def seasons(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Beside other columns. Each is learned along its own, and held: neighbours hardly see it."""
    layout, plain = judge.layout, judge.first
    if is_series(judge):
        return
    for column in layout.cyclic:
        values = layout.X[:, column]
        has_times = column == layout.time and len(np.unique(values)) >= FEWEST_TIMES
        if not (has_times or shows_cycle(values, layout.y)):
            continue
        cycles = judge.outline(column, plain).cycles
        # One that is soon forgotten is weather, which the main kernel follows better.
        for cycle in (one for one in cycles if one.lengthscale > _SEASON_TURNS * one.period):
            meaning = _cycle_name(best, column, cycle)
            if meaning not in best.model.terms:
                season = scaled(cycle, variance_of(best) / variance_of(plain))
                season.set_params(fixed=("period", "lengthscale", "variance", "falloff"))
                yield Proposal(meaning, afresh(best.model).with_term(meaning, season))
            elif place := layout.place:
                share = Matern(1.5, variance=0.05, fixed=("lengthscale", "variance"), columns=place)
                yield from adding(best, f"{meaning}, by place", best.model.terms[meaning] * share)


def terms_in_time(best: Trial, judge: Judge) -> Iterator[Proposal]:
    layout, variance = judge.layout, variance_of(best)
    if layout.time is None or is_series(judge):
        return
    time, name = [layout.time], names_of(best, [layout.time])
    steps = np.diff(np.unique(layout.X[:, time]))
    if len(steps) < FEWEST_TIMES:
        return
    extent = float(steps.sum())
    drift = f"a drift of the level in {name}"
    wandering = Matern(0.5, extent / 5, variance / 20, columns=time)
    if not layout.place and len(best.problem.columns) > 1:
        # In a table, time often just moves the level, while the other columns give the shape.
        if layout.time in best.model.columns and (timeless := without_columns(best, time)):
            yield Proposal(drift, timeless.with_term(drift, wandering))
        passing = Matern(0.5, 3 * float(np.median(steps)), variance / 20, columns=time)
        yield from adding(best, f"passing swings in {name}", passing)
    else:
        yield from adding(best, drift, wandering)
    slow = {"lengthscale": (extent, 1000 * extent)}
    yield from adding(
        best, f"a trend in {name}", RBF(2 * extent, variance, columns=time, bounds=slow)
    )


def space_and_time(best: Trial, judge: Judge) -> Iterator[Proposal]:
    layout, model = judge.layout, best.model
    if layout.time is None or not layout.place:
        return
    bounds = None
    if layout.sites is not None:
        # It must reach from one site to the next, or it would be their effects again.
        spacings = spacings_of(layout.X[:, layout.place], best.prior.scaling.geographic)
        bounds = {"lengthscale": (float(np.median(spacings)), 1e4 * float(spacings.max()))}
    lasting = Matern(0.5, variance=variance_of(best) / 10, columns=layout.place, bounds=bounds)
    yield from adding(best, "lasting differences between regions", lasting)
    is_joint = isinstance(model.terms.get(MAIN), Matern)
    if is_joint and set(model.columns) == {*layout.place, layout.time}:
        in_time = Matern(model.main.nu, variance=1.0, fixed="variance", columns=[layout.time])
        product = Matern(model.main.nu, columns=layout.place) * in_time
        separable = replace(model.with_term(MAIN, product), columns=layout.place)
        yield Proposal("space times time", separable)
