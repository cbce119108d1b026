"""A candidate model, its rough fit, and its score on held-out rows.

A series is filtered. Otherwise few rows are solved exactly, and many by their nearest neighbours.
Hyperparameters are not refitted for each fold. Equal rows are pooled, so none is ever predicted
from its own repeats.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.base import clone

from scalegp._runtime.devices import CPU, on_host
from scalegp._runtime.progress import Tick
from scalegp._search import pooling
from scalegp._search.clusters import find_clusters
from scalegp._search.cycles import Outline, outline_of
from scalegp._search.folds import Design
from scalegp._search.layout import Layout
from scalegp._search.starts import PILOT_ROWS, filter_roughly, fit_roughly, try_starts_of
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp._table.scaling import TargetTransform, Warp
from scalegp._table.trend import Trend
from scalegp.backends import Vecchia
from scalegp.backends._exact import DensePosterior
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._state_space.backend import FILTERED_ROWS, time_axis
from scalegp.backends._state_space.form import StateForm
from scalegp.backends._state_space.passes import StateEvidence
from scalegp.backends._vecchia.backend import Search
from scalegp.backends._vecchia.kriging import Estimate, Kriging
from scalegp.backends._vecchia.likelihood import evidence_of
from scalegp.kernels import Matern, Oscillator, Product
from scalegp.kernels._inspection import restarted, summands

# An exact trial is the truer one, and is worth this many times the work of one by neighbours.
_WORTH_EXACT = 2.0
# A trial by neighbours learns from this many conditionals, and predicts a row from this many rows.
_CONDITIONALS = 2000
NEIGHBOURS = 60
# A longer series is worth trials that take longer in proportion.
_PATIENT_TIMES = 6000
# As a share of a held-out row's variance. From next to none, no gradient could bring it back.
_LEAST_STARTING_NOISE = 0.05
# Of the rows of a pool, this many are scored. Their mean would depend on the transform.
_SCORED_A_POOL = 16
_MOST_VARIANCE = 2.0  # times y's
_LEVELS = (np.arange(32) + 0.5) / 32
MAIN = "the main kernel"


@dataclass(frozen=True)
class Model:
    """A candidate. Its hyperparameters are starting values, in the units of the transformed y.

    Attributes:
        terms: The kernels to add up, by what they stand for. `MAIN` comes first.
        columns: The inputs that the main kernel reads.
        n_hidden: How many more hyperparameters were estimated from y, and are now held.
    """

    terms: dict[str, Any]
    columns: tuple[int, ...]
    noise: float | None = None
    warp: Warp | None = None
    n_hidden: int = 0

    @property
    def kernel(self) -> Any:
        return reduce(add, self.terms.values())

    @property
    def main(self) -> Any:
        """Without any factor by which it is multiplied; or None if it has been dropped."""
        term = self.terms.get(MAIN)
        return term.k1 if isinstance(term, Product) else term

    @property
    def form(self) -> tuple[Any, ...]:
        """What tells it from another candidate, but for the values of the hyperparameters."""
        main = self.main
        has = [
            getattr(main, name, None) is not None for name in ("ranks", "rotation", "projection")
        ]
        kinds = type(main), getattr(main, "nu", None)
        terms = [
            (meaning, type(term), getattr(term, "jumps", None), getattr(term, "zone", None))
            for meaning, term in self.terms.items()
        ]
        return *terms, *has, *kinds, self.columns, bool(has[2] and self.n_hidden), self.warp

    def posed(self, problem: Problem) -> Problem:
        """For the full fit. That goes on learning a rotation with no more angles than columns."""
        has_few_angles = math.comb(len(self.columns), 2) <= len(self.columns)
        kernel = restarted(None, None, self.kernel) if has_few_angles else self.kernel
        return problem.changed(kernel=kernel, warm_noise=self.noise, n_hidden=self.n_hidden)

    def with_term(self, meaning: str, kernel: Any) -> "Model":
        return replace(self, terms=self.terms | {meaning: kernel})

    def with_main(self, kernel: Any, **changes: Any) -> "Model":
        term = self.terms[MAIN]
        term = kernel * term.k2 if isinstance(term, Product) else kernel
        return replace(self.with_term(MAIN, term), **changes)

    def changed_main(self, **settings: Any) -> Any:
        return clone(self.main).set_params(**settings)


@dataclass(frozen=True, eq=False)
class Trial:
    """A model at roughly fitted values.

    Attributes:
        problem: The rows under its transform, pooled.
        search: Its neighbours, unless it was solved exactly or filtered.
        scores: The CRPS, or for classes the log loss, of each row of the design.
        lowest: The least of their lower quantiles, in the user's units.
        overdispersion: How many rows tell as much as one would if their errors were normal.
    """

    model: Model
    problem: Problem
    prior: Prior
    search: Search | None
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    lowest: float = np.inf
    overdispersion: float = 1.0


def _crps(y: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Twice the mean pinball loss of quantiles (..., levels), which any transform keeps."""
    errors = y[..., None] - quantiles
    return 2 * (errors @ _LEVELS - errors.clip(max=0).sum(-1)) / len(_LEVELS)


def _by_time(problem: Problem, times: np.ndarray, y: np.ndarray) -> Problem:
    """A series on the CPU, of the means of y (n,) at each of the times (n,)."""
    _, firsts, labels = np.unique(times, return_index=True, return_inverse=True)
    means = torch.from_numpy(np.bincount(labels, y) / np.bincount(labels))
    rows = ArrayRows.of(Batch(problem.data.X[firsts].cpu(), means, torch.zeros_like(means)))
    rows = ArrayRows.of(rows.sample(FILTERED_ROWS, problem.seed))
    return replace(
        problem,
        rows=rows,
        scaling=replace(problem.scaling, device=CPU),
        trend=Trend.of("constant", rows, ()),
        variance_scale=math.inf,
        noise=None,
        pools=None,
    )


class Judge:
    """Fits and scores candidates on the Gaussian rows of `problem`, whose y is not transformed.

    Attributes:
        under: Gives the problem under a transform, pooled.
        filters: Whether the full fit can take a series as exactly as the filter does.
        first: The trial of the `simplest` model, in whose metric the folds are drawn.
    """

    score_name = "CRPS"

    def __init__(self, problem: Problem, simplest: Model, filters: bool, tick: Tick) -> None:
        rough = replace(
            problem.tuning.vecchia,
            rough_conditionals=_CONDITIONALS,
            most_searches=2,
            rough_tolerance=1e-3,
        )
        self._problem = problem.changed(tuning=replace(problem.tuning, vecchia=rough))
        self._tick = tick
        self.filters = filters
        self._outlines: dict[tuple[int, Warp | None], Outline] = {}
        self._priors: dict[int, tuple[Model, Prior]] = {}
        self.under = cache(self._transformed)
        self._y = problem.scaling.target.inverse(problem.data.y.cpu().numpy())
        self._pools = None if problem.pools else pooling.choose_pools(problem, Vecchia())
        self.problem = self.under(None)
        self.layout = Layout.of(self.problem)
        exactly, by_neighbours = self._costs(simplest)
        self.is_exact = exactly <= _WORTH_EXACT * by_neighbours

        first = self._fit(simplest)
        if first.search is not None:
            # It has come from afar, and its neighbours have yet to follow.
            first = self._fit(first.model)
        points = first.prior.covariance.coordinates(first.problem.data.X).detach().cpu().numpy()
        table = self.layout.X[:, simplest.columns], self.layout.y
        # Cells line up along any idle column, and would pass for clusters.
        are_cells = self.problem.pools is not None and self.problem.pools.cell_width is not None
        may_cluster = self.layout.sites is None and not (are_cells or self.is_filtered(simplest))
        self.clusters = find_clusters(*table, points) if may_cluster else None
        if self.clusters and self.layout.time in np.take(simplest.columns, self.clusters.columns):
            self.clusters = None  # they are stretches of time, which the terms in time follow
        is_dense = self.is_exact and not self.is_filtered(simplest)
        self.design = Design(self.layout, points, self.clusters, is_dense, problem.seed)
        self._scored = self._members(self.design.rows)
        self.first = self._score(first)

    def _members(self, pools: np.ndarray) -> np.ndarray:
        """Some rows (q, m) of each of these pools (q,). Those of a small one repeat."""
        if not isinstance(self._pools, Pools):
            return pools[:, None]
        sizes, by_pool = self._pools.sizes, self._pools.labels.argsort(kind="stable")
        turns = np.arange(min(sizes.max(), _SCORED_A_POOL))
        return by_pool[(sizes.cumsum() - sizes)[pools, None] + turns % sizes[pools, None]]

    def _transformed(self, warp: Warp | None) -> Problem:
        problem = self._problem
        if warp is not None:
            g = warp.forward(self._y.clip(0))
            target = TargetTransform(float(g.mean()), float(g.std()) or 1.0)
            rows = problem.data._replace(y=problem.data.y.new_tensor(target.forward(g)))
            scaling = replace(problem.scaling, target=target)
            problem = replace(problem, rows=ArrayRows.of(rows), scaling=scaling)
        pools = self._pools and Pools(problem.data, self._pools.cell_width)
        return pooling.on_pools(problem, pools)

    def log_jacobian(self, warp: Warp | None) -> float:
        """What takes the log evidence under a transform to y's own units."""
        of_warp = 0.0 if warp is None else float(warp.log_slope(self._y).sum())
        return of_warp + self.under(warp).scaling.target.log_jacobian(len(self._y))

    def _bound(self, model: Model) -> Prior:
        """To read its form from. The search asks many times, and binding measures the rows."""
        if id(model) not in self._priors:
            # The model is kept too, so that no other can come to have its id.
            self._priors[id(model)] = model, self.problem.bind(model.kernel)
        return self._priors[id(model)][1]

    def _axis(self, model: Model) -> int | None:
        may_filter = self.filters and self.layout.time is not None
        return time_axis(self._bound(model).covariance) if may_filter else None

    def is_filtered(self, model: Model) -> bool:
        return self._axis(model) is not None

    def outline(self, column: int, best: Trial) -> Outline:
        """Of y along a column, under the best model's transform."""
        if (column, best.model.warp) not in self._outlines:
            problem, nu = best.problem, getattr(best.model.main, "nu", 0.5)
            if problem.scaling.n_columns > 1 or not self.filters:
                layout = replace(self.layout, y=problem.data.y.cpu().numpy())
                problem, nu = _by_time(problem, layout.X[:, column], layout.along(column)), 0.5
            self._outlines[column, best.model.warp] = outline_of(problem, column, min(nu, 2.5))
        return self._outlines[column, best.model.warp]

    def _capped(self, model: Model) -> Model:
        """Near rows fix only the ratio of the roughest kernel's variance to its length scale.

        Left alone in a series, both can grow a thousandfold, and a forecast's error bars with them.
        """
        main, layout = model.main, self.layout
        is_series = layout.time is not None and (layout.place or len(self.problem.columns) == 1)
        if not (is_series and isinstance(main, Matern)):
            return model
        if main.nu > 1:
            return model.with_main(model.changed_main(bounds=None))
        # A season that stands beside it must not be outweighed by what is only weather.
        total = self.under(model.warp).scaling.target.variance_unit
        cycles = [one for one in model.terms.values() if isinstance(one, Oscillator)]
        of_cycles = sum(cycle.variance or 0.0 for cycle in cycles)
        most = _MOST_VARIANCE * max(total - of_cycles, total / 10)
        variance = main.variance and min(main.variance, most)
        capped = model.changed_main(variance=variance, bounds={"variance": (None, most)})
        return model.with_main(capped)

    def _fit(self, model: Model) -> Trial:
        is_filtered = self.is_filtered(model)
        model = model if is_filtered else self._capped(model)
        problem = self.under(model.warp).changed(warm_noise=model.noise)
        prior, search = problem.bind(model.kernel), None
        if is_filtered:
            filter_roughly(prior, problem)
        elif self.is_exact:
            fit_roughly(prior, problem)
        else:
            learner = Vecchia()._learner(problem, self._tick)
            try_starts_of(learner, prior)
            learner.settle(prior)
            search = learner.search(prior)
        self._tick(1)
        held = prior.frozen()
        terms = dict(zip(model.terms, summands(held.kernel), strict=True))
        fitted = replace(model, terms=terms, noise=float(held.noise.in_user_units()))
        # The angles of a rotation are held from now on.
        n_held = self.n_parameters(model) - self.n_parameters(fitted)
        model = replace(fitted, n_hidden=model.n_hidden + n_held)
        return Trial(model, problem, held, search)

    def _exactly(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        """Rows B, given the others, have the errors `P_BB^-1 (P y)_B` (Dubrule, 1983)."""
        data = trial.problem.data
        posterior = DensePosterior.condition(trial.prior, data)
        inverse, of_trend, weights = map(on_host, (*posterior.precision_roots(), posterior.weights))
        errors, variances = [], []
        for rows, excluded in self.design.folds:
            if excluded is None:
                diagonal = np.vecdot(inverse.T, inverse.T) - np.square(of_trend).sum(0)
                variances.append(1 / diagonal[rows])
                errors.append(weights[rows] * variances[-1])
                continue
            held = np.flatnonzero(excluded)
            own, trend, places = inverse[:, held], of_trend[:, held], held.searchsorted(rows)
            covariance = np.linalg.inv(own.T @ own - trend.T @ trend)
            variances.append(covariance[places, places])
            errors.append(covariance[places] @ weights[held])
        held_out = data.take(self.design.rows)
        noise = trial.prior.noise_of(held_out).cpu().numpy()
        return held_out.y.cpu().numpy() - np.concatenate(errors), np.concatenate(variances) - noise

    def _filtered(self, trial: Trial, axis: int) -> tuple[np.ndarray, np.ndarray]:
        folds, evidence = self.design.folds, StateEvidence(trial.prior, trial.problem.data, axis)
        pairs = zip(evidence.from_others([fold.excluded for fold in folds]), folds, strict=True)
        mean, variance = np.hstack([moments[:, fold.rows] for moments, fold in pairs])
        return mean, variance

    def _kriged(
        self, trial: Trial, search: Search, n_in_gaps: int
    ) -> Iterator[tuple[np.ndarray, Estimate]]:
        """For each fold, the slots (q, k) of its rows' neighbours, and what those predict."""
        near = search.rows
        kriging = Kriging(trial.prior, near.data, evidence_of(trial.prior, search.conditionals))
        slot_of_row = near.in_given_order()
        for rows, excluded in self.design.folds:
            slots = slot_of_row[rows]
            X = near.data.X[slots]
            if excluded is None:
                neighbours = near.outside(slots, NEIGHBOURS, multiscale=near.is_shared)
            else:
                excluded = excluded[near.order]
                neighbours = near.nearest(X, n_in_gaps, multiscale=True, excluded=excluded)
            yield neighbours, kriging.at(X, neighbours)

    def _by_neighbours(self, trial: Trial, search: Search) -> tuple[np.ndarray, np.ndarray]:
        by_fold = self._kriged(trial, search, NEIGHBOURS * 3 // 2)
        moments = [torch.stack(estimate[:2]) for _, estimate in by_fold]
        mean, variance = torch.cat(moments, 1).cpu().numpy()
        return mean, variance

    @torch.no_grad()
    def _score(self, trial: Trial) -> Trial:
        if trial.search is not None:
            mean, variance = self._by_neighbours(trial, trial.search)
        elif (axis := self._axis(trial.model)) is not None:
            mean, variance = self._filtered(trial, axis)
        else:
            mean, variance = self._exactly(trial)
        rows = self._problem.data.take(self._scored)
        std = np.sqrt(variance.clip(0)[:, None] + trial.prior.noise_of(rows).cpu().numpy())
        target, warp = trial.prior.scaling.target, trial.model.warp
        quantiles = target.inverse(mean[:, None, None] + std[..., None] * ndtri(_LEVELS))
        quantiles = warp.inverse(quantiles) if warp else quantiles
        scores = _crps(self._y[self._scored], quantiles)
        # A row of large known noise says little, and would otherwise count the most.
        scores /= np.sqrt(1 + rows.noise_var.cpu().numpy())
        scores = scores.mean(-1) + 1e-12 * self.problem.scaling.target.scale
        singly = slice(len(self.design.folds[0].rows))
        errors = trial.problem.data.y[self.design.rows[singly]].cpu().numpy() - mean[singly]
        squares = (errors / (std[singly, 0] + 1e-100)) ** 2 + 1e-100
        overdispersion = max(float(squares.var() / squares.mean() ** 2) / 2, 1.0)
        least = _LEAST_STARTING_NOISE * float(np.median(std)) ** 2 * target.variance_unit
        model = replace(trial.model, noise=max(trial.model.noise or 0.0, least))
        return replace(
            trial,
            model=model,
            scores=scores,
            lowest=float(quantiles.min()),
            overdispersion=overdispersion,
        )

    def n_parameters(self, model: Model) -> int:
        """How many hyperparameters a trial learns."""
        return self._bound(model).vector(1).size

    def _costs(self, model: Model) -> tuple[float, float]:
        """About the work of a trial, exactly and by neighbours, in gigaflops."""
        prior, n_rows = self._bound(model), self.problem.rows.count
        n_factors = sum(len(term.varying_factors) for term in prior.covariance.terms() or [])
        exactly = (3 + n_factors) * min(n_rows / PILOT_ROWS, 1) ** 2 + (n_rows / 1000) ** 3
        # Each term seeks its own neighbours, and scoring takes a matrix for each hyperparameter.
        return exactly, 1 + 2 * len(model.terms) + n_factors + prior.vector(1).size / 8

    def cost(self, model: Model) -> float:
        if (axis := self._axis(model)) is None:
            return self._costs(model)[not self.is_exact]
        size = StateForm(self._bound(model).covariance, axis).size
        return 1 + min(self.problem.rows.count, _PATIENT_TIMES) * size * (size + 20) / 2e6

    def trial(self, model: Model) -> Trial:
        return self._score(self._fit(model))
