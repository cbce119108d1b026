"""The changes that the search may try on its best model. A move proposes, and never judges."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.stats import skew
from sklearn.base import clone

from scalegp._numerics.linalg import FactorisationError
from scalegp._numerics.parameters import as_tensor
from scalegp._search.clusters import FEWEST_CLUSTERS, ROWS_A_GROUP
from scalegp._search.layout import is_lattice
from scalegp._search.starts import PILOT_ROWS
from scalegp._search.trials import MAIN, Judge, Model, Trial
from scalegp._table.scaling import Warp, embed
from scalegp.backends._exact import DensePosterior
from scalegp.kernels import (
    RBF,
    Anova,
    Categorical,
    Clusters,
    Linear,
    Matern,
    Product,
)
from scalegp.kernels._inspection import scaled
from scalegp.kernels._metric import Metric
from scalegp.kernels._ranks import quantiles_of

EFFECT = "an effect of each"
SITES = f"{EFFECT} site"
CLUSTERS = f"{EFFECT} cluster of similar rows"
_SECOND_SCALE = "a second scale"
LINEAR = "a linear term"
LEVEL = "a level"
SLOPE = "a slope"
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


def names_of(trial: Trial, columns: Any) -> str:
    names = trial.prior.scaling.names
    listed = [names[column] if names else f"x{column}" for column in columns]
    return ", ".join(listed if len(listed) <= 4 else [*listed[:3], f"{len(listed) - 3} more"])


def variance_of(trial: Trial) -> float:
    """Of y, under the trial's transform."""
    return trial.prior.scaling.target.variance_unit


def stds_of(trial: Trial) -> np.ndarray:
    """Of the main kernel's columns, in the user's units; on the globe, in km."""
    return trial.prior.scaling.stds[list(trial.model.columns)]


def _is_by_column(model: Model) -> bool:
    """Whether the main kernel has a length scale for each of its columns."""
    main = model.main
    mixes = isinstance(main, Matern) and not (main.rotation is None and main.projection is None)
    return main is not None and not mixes


def without_columns(best: Trial, dropped: Any) -> Model | None:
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
    relevance = stds_of(best) / best.model.main.lengthscale
    for share in _IDLE:
        idle = np.array(best.model.columns)[relevance < share * relevance.max()]
        # A few among many would not be worth a trial.
        if len(idle) > _IDLE[0] * len(relevance) and (model := without_columns(best, idle)):
            yield Proposal(f"without {names_of(best, idle)}", model, "simpler")


def smoothness(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model = best.model
    if isinstance(model.main, Matern):
        here = SMOOTHNESSES.index(model.main.nu)
        for nu in (*SMOOTHNESSES[here + 1 : here + 2], *SMOOTHNESSES[:here][-1:]):
            # The filter lacks the smoothest, and neighbours could not learn the rest of a series.
            if nu < math.inf or judge.is_exact or LEVEL not in model.terms:
                changed = model.with_main(model.changed_main(nu=nu))
                yield Proposal(f"smoothness nu={nu:g}", changed)


def _within_reach(best: Trial) -> Model:
    """With no column all but idle, as no gradient would bring it back from there."""
    model = best.model
    if not _is_by_column(model):
        return model
    in_stds = model.main.lengthscale / stds_of(best)
    lengthscale = in_stds.clip(max=in_stds.min() / _IDLE[0]) * stds_of(best)
    return model.with_main(model.changed_main(lengthscale=lengthscale))


def transform_name(warp: Warp | None) -> str:
    return "y as it is" if warp is None else f"the transform {warp.kind!r}"


def transforms(warps: list[Warp | None], best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The next stronger and the next milder of `warps`."""
    if len(warps) == 1 or (is_series(judge) and LEVEL in best.model.terms and best.lowest > 0):
        return
    # A hot spot can decide the length scales of y, and not those of its logarithm.
    model = _within_reach(best)
    here = warps.index(model.warp)
    # Plain error bars may reach below zero among the rows, or far from them.
    plain = judge.problem.scaling.target
    is_skewed = model.warp is None and skew(judge.layout.y) > _SKEWED
    reaches_below_zero = is_skewed and min(best.lowest, plain.centre - 2 * plain.scale) < 0
    for warp in (*warps[here + 1 : here + 2], *warps[:here][-1:]):
        factor = judge.under(warp).scaling.target.variance_unit / variance_of(best)
        terms = {meaning: scaled(kernel, factor) for meaning, kernel in model.terms.items()}
        changed = replace(model, terms=terms, noise=model.noise and factor * model.noise, warp=warp)
        yield Proposal(transform_name(warp), changed, "safer" if reaches_below_zero else "rival")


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


def may_mix(best: Trial) -> bool:
    model = best.model
    on_globe = best.prior.scaling.geographic and 0 in model.columns
    return isinstance(model.main, Matern) and len(model.columns) > 1 and not on_globe


def metric_of(trial: Trial) -> Metric:
    factor = (trial.prior.covariance.terms() or [])[0].stationary[0]
    assert isinstance(factor, Metric)
    return factor


def _projected(best: Trial, projection: np.ndarray, n_hidden: int = 0) -> Model:
    main = best.model.changed_main(projection=projection, rotation=None, lengthscale=None)
    return best.model.with_main(main, n_hidden=n_hidden)


def whitening(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The first principal components, at equal variance. It serves spectra."""
    if not may_mix(best) or best.model.main.projection is not None:
        return
    if best.model.main.ranks is None and not best.prior.scaling.geographic:
        # Columns that seemed idle one by one may matter together.
        columns = _unlabelled(best, best.problem.columns)
        main = best.model.changed_main(
            columns=best.problem.named(columns), lengthscale=None, rotation=None
        )
        model = best.model.with_main(main, columns=columns)
        best = replace(best, model=model, prior=best.problem.bind(model.kernel))
    Z = metric_of(best).selected(best.problem.sample.X).cpu().numpy()
    variances, axes = np.linalg.eigh(np.cov(Z.T))
    kept = np.flatnonzero(variances > _LEAST_VARIANCE * variances[-1])[::-1][:_MOST_AXES]
    # With uncorrelated columns it would change nothing but the axes.
    if len(kept) and variances[kept[-1]] < _IDLE[0] * variances[-1]:
        projection = (axes[:, kept] / np.sqrt(variances[kept])).T / stds_of(best)
        yield Proposal("whitened columns", _projected(best, projection))


def rotation(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Every angle is learned. An axis that leans from time into space is a pattern on the move."""
    model = best.model
    if may_mix(best) and _is_by_column(model):
        yield Proposal("a rotation", model.with_main(model.changed_main(rotation="learn")))


def learned_metric(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Axes from the mean outer product of the mean's gradients (Radhakrishnan and others, 2024)."""
    if not may_mix(best) or best.model.main.rotation is not None or len(best.model.columns) <= 3:
        return
    metric, seen = metric_of(best), np.flatnonzero(~judge.design.is_spare)
    pilot = DensePosterior.condition(best.prior, best.problem.data.take(seen[: 2 * PILOT_ROWS]))
    with torch.enable_grad():
        X = pilot.data.X.clone().requires_grad_()
        (by_inputs,) = torch.autograd.grad(pilot.mean(X).sum(), X)
        (stretch,) = torch.autograd.grad(metric.selected(X).sum(), X)
    gradients = (by_inputs / stretch).nan_to_num(0, 0, 0)[:, metric.inputs].cpu().numpy()
    basis = np.eye(gradients.shape[1])
    if best.model.main.projection is not None:
        basis = best.model.main.projection * stds_of(best)
    gradients = gradients @ np.linalg.pinv(basis)
    variances, axes = np.linalg.eigh(gradients.T @ gradients)
    if variances[-1] > 0:
        shares = (variances / variances[-1]).clip(_LEAST_VARIANCE)[::-1][:_MOST_AXES]
        projection = (axes[:, ::-1][:, :_MOST_AXES] * shares**0.25).T @ basis / stds_of(best)
        # Each axis that matters took a hyperparameter for each column.
        n_hidden = round(len(basis) * shares.sum())
        if 2 * n_hidden < len(judge.layout.y):
            model = _projected(best, projection, n_hidden)
            yield Proposal("a learned metric", model, has_seen_y=True)


def anova(best: Trial, judge: Judge) -> Iterator[Proposal]:
    model = best.model
    if may_mix(best):
        main = Anova(ranks=_quantiles(best, judge), columns=model.main.columns)
        yield Proposal("effects of single columns first", model.with_main(main, n_hidden=0))


def adding(best: Trial, meaning: str, kernel: Any) -> Iterator[Proposal]:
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
    if columns and problem.trend.size <= 1 and SLOPE not in best.model.terms:
        variance = variance_of(best) / len(columns) / 10
        kernel = Linear(variance, standardize=True, columns=problem.named(columns))
        yield from adding(best, LINEAR, kernel)


def second_scale(best: Trial, judge: Judge) -> Iterator[Proposal]:
    columns = _unlabelled(best, best.problem.columns)
    if columns and not (is_series(judge) and LEVEL in best.model.terms):
        kernel = Matern(1.5, variance=variance_of(best) / 3, columns=best.problem.named(columns))
        yield from adding(best, _SECOND_SCALE, kernel)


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
        return without_columns(
            best, [i for i in best.model.columns if features[i].column in columns]
        )

    if categories and not isinstance(best.model.terms[MAIN], Product):
        names = best.problem.named(tuple(sorted(categories)))
        meaning = f"a function for each level of {names_of(best, sorted(categories))}"
        if model := without(categories):
            by_level = Categorical(variance=1.0, fixed="variance", columns=names)
            # A vast variance and length scale make a plane. Levels would differ as vastly.
            yield Proposal(meaning, model.with_term(MAIN, afresh(model).main * by_level))
        else:
            others = {name: term for name, term in best.model.terms.items() if name != MAIN}
            terms = {meaning: Categorical(columns=names)} | others
            yield Proposal(meaning, replace(best.model, terms=terms, columns=(), n_hidden=0))
    for column in categories[:_LEVEL_EFFECTS]:
        names = best.problem.named((column,))
        effect = Categorical(_UNRELATED, variance_of(best) / 5, fixed="lengthscale", columns=names)
        meaning = f"{EFFECT} level of {names[0]}"
        if model := without([column]):
            yield Proposal(meaning, model.with_term(meaning, effect))


def afresh(model: Model) -> Model:
    """Without a term, the main kernel may have stretched to cover it."""
    if model.main is None:
        return model
    return model.with_main(model.changed_main(lengthscale=None, variance=None))


def is_series(judge: Judge) -> bool:
    """Whether the filter takes the rows, and they have nothing but a time."""
    return judge.filters and judge.layout.time is not None and len(judge.problem.columns) == 1


def spacings_of(places: np.ndarray, geographic: bool) -> np.ndarray:
    """The distance from each distinct place to the nearest other, in its units or in km."""
    points = embed(as_tensor(np.unique(places, axis=0)), geographic).numpy()
    return KDTree(points).query(points, [2])[0][:, 0]


def group_effects(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """Without one, a new site or subject is taken to be as well known as the old ones."""
    layout, clusters, problem = judge.layout, judge.clusters, judge.problem
    if any(meaning in best.model.terms for meaning in (SITES, CLUSTERS)):
        return

    def of_each(columns: tuple[int, ...], variance: float) -> RBF:
        spacings = spacings_of(layout.X[:, columns], problem.scaling.geographic)
        # So short that no two places are correlated.
        short = float(max(spacings.min(), 1e-6 * np.median(spacings)) / 6)
        return RBF(short, variance, fixed="lengthscale", columns=problem.named(columns))

    model, variance, n_groups = afresh(best.model), variance_of(best), len(layout.y)
    if layout.sites is not None:
        yield Proposal(SITES, model.with_term(SITES, of_each(layout.place, variance / 10)), "safer")
        return
    effect: RBF | Clusters
    pools = problem.pools
    n_equal = pools.n_rows if pools and pools.cell_width is None and pools.has_scatter else 0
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


def needless_terms(best: Trial, judge: Judge) -> Iterator[Proposal]:
    """The last term was judged beside all the others, and so is needed."""
    model = best.model
    for meaning in list(model.terms)[-2::-1]:
        if meaning == CLUSTERS:
            continue  # no fold predicts a row from its repeats, which is where the effect helps
        if LEVEL in model.terms and "period" in getattr(model.terms[meaning], "fixed", ()):
            continue  # the evidence has vouched for a cycle of the calendar
        if LEVEL in model.terms and meaning in (MAIN, LEVEL, SLOPE):
            continue  # they guard far forecasts, of which the folds see too little
        terms = {name: term for name, term in model.terms.items() if name != meaning}
        # The main kernel is what leaves room for the unforeseen, so it goes only if it harms.
        is_main = meaning == MAIN
        fewer = replace(model, terms=terms, columns=() if is_main else model.columns)
        yield Proposal(f"without {meaning}", fewer, "rival" if is_main else "simpler")
