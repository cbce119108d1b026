"""The changes that the search may try on its best model. A move proposes, and never judges."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.stats import skew
from sklearn.base import clone

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.parameters import as_tensor
from scalegp._search.clusters import FEWEST_CLUSTERS, ROWS_A_GROUP
from scalegp._search.cycles import FEWEST_TIMES, Outline, clearest_jump, shows_cycle
from scalegp._search.layout import is_lattice
from scalegp._search.starts import PILOT_ROWS
from scalegp._search.trials import MAIN, Judge, Model, Trial
from scalegp._table.dates import clock_offsets, in_words
from scalegp._table.scaling import Warp, embed
from scalegp.backends._exact import DensePosterior
from scalegp.backends._problem import Problem
from scalegp.kernels import (
    RBF,
    Anova,
    Categorical,
    Clusters,
    Constant,
    Linear,
    Matern,
    Oscillator,
    Product,
    RandomWalk,
)
from scalegp.kernels._inspection import scaled
from scalegp.kernels._metric import Metric
from scalegp.kernels._ranks import quantiles_of

EFFECT = "an effect of each"
SITES = f"{EFFECT} site"
CLUSTERS = f"{EFFECT} cluster of similar rows"
_SECOND_SCALE = "a second scale"
_LINEAR = "a linear term"
_LEVEL = "a level"
_SLOPE = "a slope"
SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
# A column may be idle if it adds under this share of what the main one adds to a distance.
_IDLE = (0.1, 0.01)
_MOST_AXES = 30
# About half a half-normal's skewness.
_SKEWED = 0.5
# Components with under this share of the first one's variance are rounding errors.
_LEAST_VARIANCE = 1e-8
# A length scale at which levels have no correlation.
_UNRELATED = 0.02
_LEVEL_EFFECTS = 3
_SEASON_TURNS = 3
# In spans of the times: a cycle that keeps its shape for so long has hardly changed, or not at all.
_LASTING = 30
_ENDLESS = 1e4


class Proposal(NamedTuple):
    """`change` is in the user's words.

    A "rival" must be clearly better than the best model, and a "simpler" one as good. A "safer" one
    guards against a fault of the error bars that the CRPS hardly sees, and must only not be clearly
    worse. One that `has_seen_y` was shaped by all but the design's spare rows.
    """

    change: str
    model: Model
    standing: Literal["rival", "simpler", "safer"] = "rival"
    has_seen_y: bool = False


Move = Callable[[Trial, Judge], Iterator[Proposal]]


def _names(trial: Trial, columns: Any) -> str:
    names = trial.prior.scaling.names
    listed = [names[column] if names else f"x{column}" for column in columns]
    return ", ".join(listed if len(listed) <= 4 else [*listed[:3], f"{len(listed) - 3} more"])


def _variance(trial: Trial) -> float:
    """Of y, under the trial's transform."""
    return trial.prior.scaling.target.variance_unit


def _stds(trial: Trial) -> np.ndarray:
    """Of the main kernel's columns, in the user's units; on the globe, in km."""
    return trial.prior.scaling.stds[list(trial.model.columns)]


def _is_by_column(model: Model) -> bool:
    """Whether the main kernel has a length scale for each of its columns."""
    main = model.main
    mixes = isinstance(main, Matern) and not (main.rotation is None and main.projection is None)
    return main is not None and not mixes


def _without(best: Trial, dropped: Any) -> Model | None:
    """With a main kernel that does not read these inputs; or None if it would read none."""
    model = best.model
    is_kept = ~np.isin(model.columns, list(dropped))
    if model.main is None or not is_kept.any():
        return None
    columns = tuple(np.array(model.columns)[is_kept].tolist())
    own = model.main.get_params()
    sliced = {
        name: own[name][..., is_kept]
        for name in ("lengthscale", "weight", "ranks")
        if np.ndim(own.get(name, 0))
    }
    if not _is_by_column(model):
        sliced |= {"lengthscale": None, "rotation": None, "projection": None}
    main = model.changed_main(columns=best.problem.named(columns), **sliced)
    return model.with_main(main, columns=columns, n_hidden=0)


def idle_columns(best: Trial, judge: Judge) -> Iterator[Proposal]:
    if not _is_by_column(best.model):
        return
    relevance = _stds(best) / best.model.main.lengthscale
    for share in _IDLE:
        idle = np.array(best.model.columns)[relevance < share * relevance.max()]
        # A few among many would not be worth a trial.
        if len(idle) > _IDLE[0] * len(relevance) and (model := _without(best, idle)):
            yield Proposal(f"without {_names(best, idle)}", model, "simpler")


def smoothness(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model = best.model
    if isinstance(model.main, Matern):
        here = SMOOTHNESSES.index(model.main.nu)
        for nu in (*SMOOTHNESSES[here + 1 : here + 2], *SMOOTHNESSES[:here][-1:]):
            # The filter lacks the smoothest, and neighbours could not learn the rest of a series.
            if nu < math.inf or judge.is_exact or _LEVEL not in model.terms:
                changed = model.with_main(model.changed_main(nu=nu))
                yield Proposal(f"smoothness nu={nu:g}", changed)


def _within_reach(best: Trial) -> Model:
    """With no column all but idle, as no gradient would bring it back from there."""
    model = best.model
    if not _is_by_column(model):
        return model
    in_stds = model.main.lengthscale / _stds(best)
    lengthscale = in_stds.clip(max=in_stds.min() / _IDLE[0]) * _stds(best)
    return model.with_main(model.changed_main(lengthscale=lengthscale))


def _transform_name(warp: Warp | None) -> str:
    return "y as it is" if warp is None else f"the transform {warp.kind!r}"


def transforms(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The next stronger and the next milder of `warps`."""
    if len(warps) == 1 or (_is_series(judge) and _LEVEL in best.model.terms and best.lowest > 0):
        return
    # A hot spot can decide the length scales of y, and not those of its logarithm.
    model = _within_reach(best)
    here = warps.index(model.warp)
    # Plain error bars may reach below zero among the rows, or far from them.
    plain = judge.problem.scaling.target
    is_skewed = model.warp is None and skew(judge.layout.y) > _SKEWED
    reaches_below_zero = is_skewed and min(best.lowest, plain.centre - 2 * plain.scale) < 0
    for warp in (*warps[here + 1 : here + 2], *warps[:here][-1:]):
        factor = judge.under(warp).scaling.target.variance_unit / _variance(best)
        terms = {meaning: scaled(kernel, factor) for meaning, kernel in model.terms.items()}
        changed = replace(model, terms=terms, noise=model.noise and factor * model.noise, warp=warp)
        yield Proposal(_transform_name(warp), changed, "safer" if reaches_below_zero else "rival")


def _quantiles(best: Trial, judge: Judge) -> np.ndarray | None:
    """For the main kernel's `ranks`; or None if it reads nothing but a time and a place."""
    layout, columns = judge.layout, best.model.columns
    on_globe = (0, 1) if best.prior.scaling.geographic else ()
    straight = {layout.time, *layout.place, *on_globe}
    is_ranked = np.array([column not in straight for column in columns])
    # Equal quantiles leave a column straight.
    return quantiles_of(layout.X[:, columns]) * is_ranked if is_ranked.any() else None


def ranked_columns(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model = best.model
    if _is_by_column(model) and model.main.ranks is None:
        main = model.changed_main(ranks=_quantiles(best, judge))
        yield Proposal("ranked columns", model.with_main(main))


def _may_mix(best: Trial) -> bool:
    model = best.model
    on_globe = best.prior.scaling.geographic and 0 in model.columns
    return isinstance(model.main, Matern) and len(model.columns) > 1 and not on_globe


def _metric_of(trial: Trial) -> Metric:
    factor = (trial.prior.covariance.terms() or [])[0].stationary[0]
    assert isinstance(factor, Metric)
    return factor


def _projected(best: Trial, projection: np.ndarray, n_hidden: int = 0) -> Model:
    main = best.model.changed_main(projection=projection, rotation=None, lengthscale=None)
    return best.model.with_main(main, n_hidden=n_hidden)


def whitening(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The first principal components, at equal variance. It serves spectra."""
    if not _may_mix(best) or best.model.main.projection is not None:
        return
    if best.model.main.ranks is None and not best.prior.scaling.geographic:
        # Columns that seemed idle one by one may matter together.
        columns = _unlabelled(best, best.problem.columns)
        main = best.model.changed_main(
            columns=best.problem.named(columns), lengthscale=None, rotation=None
        )
        model = best.model.with_main(main, columns=columns)
        best = replace(best, model=model, prior=best.problem.bind(model.kernel))
    Z = _metric_of(best).selected(best.problem.sample.X).cpu().numpy()
    variances, axes = np.linalg.eigh(np.cov(Z.T))
    kept = np.flatnonzero(variances > _LEAST_VARIANCE * variances[-1])[::-1][:_MOST_AXES]
    # With uncorrelated columns it would change nothing but the axes.
    if len(kept) and variances[kept[-1]] < _IDLE[0] * variances[-1]:
        projection = (axes[:, kept] / np.sqrt(variances[kept])).T / _stds(best)
        yield Proposal("whitened columns", _projected(best, projection))


def rotation(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Every angle is learned. An axis that leans from time into space is a pattern on the move."""
    model = best.model
    if _may_mix(best) and _is_by_column(model):
        yield Proposal("a rotation", model.with_main(model.changed_main(rotation="learn")))


def learned_metric(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Axes from the mean outer product of the mean's gradients (Radhakrishnan and others, 2024)."""
    if not _may_mix(best) or best.model.main.rotation is not None or len(best.model.columns) <= 3:
        return
    metric, seen = _metric_of(best), np.flatnonzero(~judge.design.is_spare)
    pilot = DensePosterior.condition(best.prior, best.problem.data.take(seen[: 2 * PILOT_ROWS]))
    with torch.enable_grad():
        X = pilot.data.X.clone().requires_grad_()
        (by_inputs,) = torch.autograd.grad(pilot.mean(X).sum(), X)
        (stretch,) = torch.autograd.grad(metric.selected(X).sum(), X)
    gradients = (by_inputs / stretch).nan_to_num(0, 0, 0)[:, metric.inputs].cpu().numpy()
    basis = np.eye(gradients.shape[1])
    if best.model.main.projection is not None:
        basis = best.model.main.projection * _stds(best)
    gradients = gradients @ np.linalg.pinv(basis)
    variances, axes = np.linalg.eigh(gradients.T @ gradients)
    if variances[-1] > 0:
        shares = (variances / variances[-1]).clip(_LEAST_VARIANCE)[::-1][:_MOST_AXES]
        projection = (axes[:, ::-1][:, :_MOST_AXES] * shares**0.25).T @ basis / _stds(best)
        # Each axis that matters took a hyperparameter for each column.
        n_hidden = round(len(basis) * shares.sum())
        if 2 * n_hidden < len(judge.layout.y):
            model = _projected(best, projection, n_hidden)
            yield Proposal("a learned metric", model, has_seen_y=True)


def anova(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model = best.model
    if _may_mix(best):
        main = Anova(ranks=_quantiles(best, judge), columns=model.main.columns)
        yield Proposal("effects of single columns first", model.with_main(main, n_hidden=0))


def _adding(best: Trial, meaning: str, kernel: Any) -> Iterator[Proposal]:
    if meaning not in best.model.terms:
        yield Proposal(meaning, best.model.with_term(meaning, kernel))


def _unlabelled(best: Trial, columns: Any) -> tuple[int, ...]:
    """Less the codes of categories that a term reads as labels, beside which they would leak y."""
    scaling = best.prior.scaling
    labelled = best.model.kernel._labelled(scaling)
    return tuple(i for i in columns if not labelled or scaling.features[i].column not in labelled)


def linear_term(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Beside a plane across a map, the kernel would give up the long range that fills gaps."""
    problem = best.problem
    starts_with_place = problem.scaling.geographic or len(problem.columns) == 2
    columns = _unlabelled(best, problem.columns[2 * starts_with_place :])
    if columns and problem.trend.size <= 1 and _SLOPE not in best.model.terms:
        variance = _variance(best) / len(columns) / 10
        kernel = Linear(variance, standardize=True, columns=problem.named(columns))
        yield from _adding(best, _LINEAR, kernel)


def second_scale(best: Trial, judge: Judge) -> Iterator[Proposal]:
    columns = _unlabelled(best, best.problem.columns)
    if columns and not (_is_series(judge) and _LEVEL in best.model.terms):
        kernel = Matern(1.5, variance=_variance(best) / 3, columns=best.problem.named(columns))
        yield from _adding(best, _SECOND_SCALE, kernel)


def with_longer_scale_held(model: Model) -> Model:
    """For a fit to denser rows, whose likelihood would spend both scales on the finest detail."""
    if _SECOND_SCALE not in model.terms or not isinstance(model.terms.get(MAIN), Matern):
        return model
    longer = max(MAIN, _SECOND_SCALE, key=lambda name: np.log(model.terms[name].lengthscale).mean())
    held = clone(model.terms[longer]).set_params(fixed=("lengthscale", "variance"))
    return model.with_term(longer, held)


def level_effects(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """A code is only an estimate of a level's effect, and a label lets the GP find it."""
    features = best.prior.scaling.features
    coded = [i for i in best.model.columns if features and features[i].is_learned]
    categories = sorted({features[i].column for i in coded}, key=lambda i: -features[i].n_levels)

    def without(columns: list[int]) -> Model | None:
        return _without(best, [i for i in best.model.columns if features[i].column in columns])

    if categories and not isinstance(best.model.terms[MAIN], Product):
        names = best.problem.named(tuple(sorted(categories)))
        meaning = f"a function for each level of {_names(best, sorted(categories))}"
        if model := without(categories):
            by_level = Categorical(variance=1.0, fixed="variance", columns=names)
            yield Proposal(meaning, model.with_term(MAIN, model.main * by_level))
        else:
            others = {name: term for name, term in best.model.terms.items() if name != MAIN}
            terms = {meaning: Categorical(columns=names)} | others
            yield Proposal(meaning, replace(best.model, terms=terms, columns=(), n_hidden=0))
    for column in categories[:_LEVEL_EFFECTS]:
        names = best.problem.named((column,))
        effect = Categorical(_UNRELATED, _variance(best) / 5, fixed="lengthscale", columns=names)
        meaning = f"{EFFECT} level of {names[0]}"
        if model := without([column]):
            yield Proposal(meaning, model.with_term(meaning, effect))


def _afresh(model: Model) -> Model:
    """Without a term, the main kernel may have stretched to cover it."""
    if model.main is None:
        return model
    return model.with_main(model.changed_main(lengthscale=None, variance=None))


def _is_series(judge: Judge) -> bool:
    """Whether the filter takes the rows, and they have nothing but a time."""
    return judge.filters and judge.layout.time is not None and len(judge.problem.columns) == 1


def _cycle_name(best: Trial, column: int, cycle: Oscillator) -> str:
    unit = (" day" + "s" * (cycle.period != 1)) * (column in best.prior.scaling.zones)
    return f"a cycle of {cycle.period:.5g}{unit} in {_names(best, [column])}"


def as_series(problem: Problem, swings: Matern, warp: Warp | None) -> Model:
    """With the main kernel on the time alone, and a slope in each of the other columns."""
    time = problem.time_column or 0 if len(problem.columns) > 1 else problem.columns[0]
    terms = {MAIN: clone(swings).set_params(columns=problem.named((time,)))}
    if others := tuple(column for column in problem.columns if column != time):
        terms[_LINEAR] = Linear(standardize=True, columns=problem.named(others))
    return Model(terms, (time,), warp=warp)


def _with_growth(best: Trial, judge: Judge, warps: list[Warp | None]) -> tuple[Outline, Any]:
    """The outline of a series under the transform with most evidence, and that transform.

    The CRPS hardly tells a season that grows with the level from one that drifts.
    """
    assert judge.layout.time is not None
    outline, warp = judge.outline(judge.layout.time, best), best.model.warp
    for other in warps[warps.index(warp) + 1 :] if _is_series(judge) else ():
        changed = outline.refitted(judge.under(other))
        if changed.evidence + judge.log_jacobian(other) < outline.evidence + judge.log_jacobian(
            warp
        ):
            break
        outline, warp = changed, other
    return outline, warp


def _as_outline(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    time = judge.layout.time
    if time is None or len(np.unique(judge.layout.X[:, time])) < FEWEST_TIMES:
        return
    outline, warp = _with_growth(best, judge, warps)
    swings, level, slope, *cycles = outline.terms
    terms = {_LEVEL: level, _SLOPE: slope} | {_cycle_name(best, time, one): one for one in cycles}
    plain = as_series(best.problem, swings, warp)
    model = replace(plain, terms=plain.terms | terms, noise=outline.noise)
    changes = [*model.terms][1:] + [_transform_name(warp)] * (warp != best.model.warp)
    # In place of a kernel of many columns, it is the simpler model and the quicker.
    yield Proposal(", ".join(changes), model, "rival" if _is_series(judge) else "simpler")


def series_terms(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """All at once, as a season hides a slope, and a trend a season."""
    if _is_series(judge) and _LEVEL not in best.model.terms:
        # Any smooth curve would pass for a cycle beside a kernel that is too rough.
        others = smoothness(best, judge)
        yield from (one for one in others if judge.is_exact or judge.is_filtered(one.model))
        yield from _as_outline(warps, best, judge)


def covariates(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """A table with a time may be a series in which a price or a holiday has a slope."""
    is_dated = judge.problem.time_column is not None and not judge.layout.is_network
    if judge.filters and is_dated and not _is_series(judge):
        move = transforms if _LEVEL in best.model.terms else _as_outline
        yield from move(warps, best, judge)


def steadier_slope(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The evidence looks one step ahead, and lets a slope follow swings that will not last."""
    slope = best.model.terms.get(_SLOPE)
    if isinstance(slope, RandomWalk):
        steady = Linear(standardize=True, columns=slope.columns)
        level = clone(best.model.terms[_LEVEL]).set_params(variance=None)
        model = best.model.with_term(_SLOPE, steady).with_term(_LEVEL, level)
        yield Proposal("a steady slope", model)


def changing_cycles(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Other ways for the cycles of a series to drift; and by the sun's time, not by the clock's."""
    model, time = best.model, judge.layout.time
    if _LEVEL not in model.terms:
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
    level = model.terms.get(_LEVEL)
    if level is None:
        model, level = _afresh(model), RandomWalk(columns=best.problem.named((time,)))
    level = clone(level).set_params(jumps=(*level.jumps, jump))
    change = f"a lasting jump at {jump if time in zones else format(day, '.6g')}"
    yield Proposal(change, model.with_term(_LEVEL, level))


def seasons(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Beside other columns. Each is learned along its own, and held: neighbours hardly see it."""
    layout, plain = judge.layout, judge.first
    if _is_series(judge):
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
                season = scaled(cycle, _variance(best) / _variance(plain))
                season.set_params(fixed=("period", "lengthscale", "variance", "falloff"))
                yield Proposal(meaning, _afresh(best.model).with_term(meaning, season))
            elif place := layout.place:
                share = Matern(1.5, variance=0.05, fixed=("lengthscale", "variance"), columns=place)
                yield from _adding(best, f"{meaning}, by place", best.model.terms[meaning] * share)


def _spacings(places: np.ndarray, geographic: bool) -> np.ndarray:
    """The distance from each distinct place to the nearest other, in its units or in km."""
    points = embed(as_tensor(np.unique(places, axis=0)), geographic).numpy()
    return KDTree(points).query(points, [2])[0][:, 0]


def group_effects(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Without one, a new site or subject is taken to be as well known as the old ones."""
    layout, clusters, problem = judge.layout, judge.clusters, judge.problem
    if any(meaning in best.model.terms for meaning in (SITES, CLUSTERS)):
        return

    def of_each(columns: tuple[int, ...], variance: float) -> RBF:
        spacings = _spacings(layout.X[:, columns], problem.scaling.geographic)
        # So short that no two places are correlated.
        short = float(max(spacings.min(), 1e-6 * np.median(spacings)) / 6)
        return RBF(short, variance, fixed="lengthscale", columns=problem.named(columns))

    model, variance, n_groups = _afresh(best.model), _variance(best), len(layout.y)
    if layout.sites is not None:
        yield Proposal(SITES, model.with_term(SITES, of_each(layout.place, variance / 10)), "safer")
        return
    effect: RBF | Clusters
    pools = problem.pools
    n_equal = pools.n_rows if pools and pools.cell_width is None else 0
    if clusters is not None and not problem.scaling.geographic:
        names = problem.named(tuple(problem.columns[i] for i in clusters.columns))
        effect = Clusters(clusters.centres, clusters.radius, variance / 3, columns=names)
        n_groups = len(clusters.centres)
    elif FEWEST_CLUSTERS <= n_groups <= n_equal / ROWS_A_GROUP and not is_lattice(layout.X):
        effect = of_each(problem.columns, variance / 3)
    else:
        return
    # A rough main kernel would pass for the effect, so that is learned beside a smooth one, and
    # held. Hyperparameters fit a few groups too well, as in `stretch_for_learning`.
    model = model.with_main(model.changed_main(nu=2.5)).with_term(CLUSTERS, effect)
    stretch = 1 + judge.n_parameters(model) / n_groups
    try:
        learned = scaled(judge.trial(model).model.terms[CLUSTERS], stretch**2)
    except (FactorisationError, np.linalg.LinAlgError):
        return
    held = learned.set_params(fixed=("lengthscale", "variance"))
    yield Proposal(CLUSTERS, model.with_term(CLUSTERS, held), "safer")


def terms_in_time(best: Trial, judge: Judge) -> Iterator[Proposal]:
    layout, variance = judge.layout, _variance(best)
    if layout.time is None or _is_series(judge):
        return
    time, name = [layout.time], _names(best, [layout.time])
    steps = np.diff(np.unique(layout.X[:, time]))
    if len(steps) < FEWEST_TIMES:
        return
    extent = float(steps.sum())
    drift = f"a drift of the level in {name}"
    wandering = Matern(0.5, extent / 5, variance / 20, columns=time)
    if not layout.place and len(best.problem.columns) > 1:
        # In a table, time often just moves the level, while the other columns give the shape.
        if layout.time in best.model.columns and (timeless := _without(best, time)):
            yield Proposal(drift, timeless.with_term(drift, wandering))
        passing = Matern(0.5, 3 * float(np.median(steps)), variance / 20, columns=time)
        yield from _adding(best, f"passing swings in {name}", passing)
    else:
        yield from _adding(best, drift, wandering)
    slow = {"lengthscale": (extent, 1000 * extent)}
    yield from _adding(
        best, f"a trend in {name}", RBF(2 * extent, variance, columns=time, bounds=slow)
    )


def space_and_time(best: Trial, judge: Judge) -> Iterator[Proposal]:
    layout, model = judge.layout, best.model
    if layout.time is None or not layout.place:
        return
    bounds = None
    if layout.sites is not None:
        # It must reach from one site to the next, or it would be their effects again.
        spacings = _spacings(layout.X[:, layout.place], best.prior.scaling.geographic)
        bounds = {"lengthscale": (float(np.median(spacings)), 1e4 * float(spacings.max()))}
    lasting = Matern(0.5, variance=_variance(best) / 10, columns=layout.place, bounds=bounds)
    yield from _adding(best, "lasting differences between regions", lasting)
    is_joint = isinstance(model.terms.get(MAIN), Matern)
    if is_joint and set(model.columns) == {*layout.place, layout.time}:
        in_time = Matern(model.main.nu, variance=1.0, fixed="variance", columns=[layout.time])
        product = Matern(model.main.nu, columns=layout.place) * in_time
        separable = replace(model.with_term(MAIN, product), columns=layout.place)
        yield Proposal("space times time", separable)


def needless_terms(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The last term was judged beside all the others, and so is needed."""
    model = best.model
    for meaning in list(model.terms)[-2::-1]:
        if meaning == CLUSTERS:
            continue  # no fold predicts a row from its repeats, which is where the effect helps
        if _LEVEL in model.terms and "period" in getattr(model.terms[meaning], "fixed", ()):
            continue  # the evidence has vouched for a cycle of the calendar
        if _LEVEL in model.terms and meaning in (MAIN, _LEVEL, _SLOPE):
            continue  # they guard far forecasts, of which the folds see too little
        terms = {name: term for name, term in model.terms.items() if name != meaning}
        # The main kernel is what leaves room for the unforeseen, so it goes only if it harms.
        is_main = meaning == MAIN
        fewer = replace(model, terms=terms, columns=() if is_main else model.columns)
        yield Proposal(f"without {meaning}", fewer, "rival" if is_main else "simpler")


# For `kernel="matern"`.
SHAPE_MOVES: tuple[Move, ...] = (smoothness, rotation, smoothness)


def all_moves(warps: list[Warp | None]) -> tuple[Move, ...]:
    """Cheap and valuable ones come first."""
    return (
        partial(series_terms, warps),
        seasons,
        group_effects,
        smoothness,
        partial(transforms, warps),
        idle_columns,
        terms_in_time,
        seasons,
        terms_in_time,
        ranked_columns,
        smoothness,
        level_effects,
        rotation,
        whitening,
        learned_metric,
        anova,
        linear_term,
        space_and_time,
        partial(covariates, warps),
        steadier_slope,
        changing_cycles,
        lasting_jump,
        second_scale,
        smoothness,
        needless_terms,
    )
