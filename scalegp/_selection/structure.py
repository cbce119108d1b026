"""`kernel="auto"`: a greedy search for the terms of a sum (after Duvenaud and others, 2013).

It starts from one Matérn kernel and tries the terms that the layout of the rows suggests, one at a
time. Each candidate is fitted roughly by Vecchia's likelihood, and a term stays only if held-out
rows, places and times are predicted better with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from scalegp._data.rows import ArrayRows
from scalegp._data.scaling import embed
from scalegp._numerics.grid import NestedCells
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.progress import Tick
from scalegp._selection import hold_out, pooling, thresholds
from scalegp._selection.layout import Layout
from scalegp._selection.starts import try_starts_of
from scalegp.backends import Vecchia
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import evidence_of
from scalegp.kernels import RBF, Matern, Periodic
from scalegp.kernels._inspection import summands


@dataclass(frozen=True)
class _Part:
    """A term of the sum, and what it stands for."""

    kernel: Any
    meaning: str


@dataclass(frozen=True)
class _Candidate:
    """Roughly fitted parts, of which the first is the local variation. `noise` is in y's units."""

    parts: list[_Part]
    noise: float
    loss: float

    @property
    def kernel(self) -> Any:
        return reduce(add, [part.kernel for part in self.parts])


def _regions(X: np.ndarray) -> np.ndarray:
    """Labels (n,) of a few dozen square cells, which hold whole clusters if there are any."""
    cells = NestedCells(X)
    level = next(cells.levels(thresholds.MOST_REGIONS))
    labels = np.empty(len(X), np.int64)
    labels[cells.order] = np.arange(len(level.starts)).repeat(np.diff(level.starts, append=len(X)))
    return labels


def _folds(problem: Problem, layout: Layout) -> list[hold_out.Fold]:
    n_rows = problem.rows.count
    size = min(thresholds.SEARCH_HELD_OUT, n_rows)
    rng = np.random.default_rng([problem.seed, 9])
    folds = [hold_out.Fold("single rows", np.sort(rng.choice(n_rows, size, replace=False)))]
    if layout.sites is not None:
        folds += hold_out.groups("sites", layout.sites, size, rng)
    elif problem.n_kernel_columns <= thresholds.MAP_COLUMNS:
        regions = _regions(problem.data.X.cpu().numpy())
        if regions.max() > 0:
            folds += hold_out.groups("regions", regions, size, rng)
    if layout.time is not None:
        folds += hold_out.later_times(layout.X[:, layout.time], size, rng)
    return folds


class _Search:
    """`best` is the best candidate so far."""

    def __init__(self, problem: Problem, layout: Layout, tick: Tick) -> None:
        self._problem = problem
        self._tick = tick
        self._folds = _folds(problem, layout)
        self.held_out = ""
        self.best = self._fit([_Part(problem.matern(0.5), "local variation")], None)

    def _fit(self, parts: list[_Part], noise: float | None) -> _Candidate:
        problem = self._problem.changed(warm_noise=noise)
        learner = Vecchia()._learner(problem, self._tick)
        prior = learner.bind(reduce(add, [part.kernel for part in parts]))
        try_starts_of(learner, prior)
        learner.settle(prior)
        search = learner.search(prior)
        kriging = Kriging(prior, search.rows.data, evidence_of(prior, search.conditionals))
        validation = hold_out.HoldOut(search.rows, self._folds)
        self.held_out = validation.describe()
        loss = validation.scores(kriging, thresholds.SEARCH_NEIGHBOURS).loss
        kernels = summands(prior.covariance.describe())
        fitted = [replace(part, kernel=k) for part, k in zip(parts, kernels, strict=True)]
        return _Candidate(fitted, float(prior.noise.in_user_units()), loss)

    def attempt(self, parts: list[_Part], least_gain: float = thresholds.WORTH_A_TERM) -> bool:
        """Fit these parts, and keep them if they predict better."""
        candidate = self._fit(parts, self.best.noise)
        is_better = candidate.loss < self.best.loss - least_gain
        if is_better:
            self.best = candidate
        return is_better

    def try_adding(self, part: _Part) -> bool:
        return self.attempt([*self.best.parts, part])

    def try_smoother(self, place: int) -> None:
        """Raise the smoothness of one Matérn part for as long as that helps."""
        for nu in thresholds.SMOOTHNESSES[1:]:
            parts = list(self.best.parts)
            old = parts[place].kernel
            if nu <= old.nu:
                continue
            # A smoother kernel is as correlated at short range with a shorter length scale.
            kernel = Matern(nu, None, old.variance, columns=old.columns)
            parts[place] = replace(parts[place], kernel=kernel)
            if not self.attempt(parts, least_gain=0.0):
                break


def _site_effect(problem: Problem, layout: Layout, variance: float) -> RBF:
    """A kernel so short that no two sites are correlated."""
    assert layout.sites is not None
    _, first_rows = np.unique(layout.sites, return_index=True)
    places = as_tensor(layout.X[first_rows][:, layout.place])
    points = embed(places, problem.scaling.geographic).numpy()
    distances, _ = KDTree(points).query(points, [2])
    lengthscale = max(distances.min(), 1e-6 * np.median(distances)) / 6
    return RBF(lengthscale, variance, fixed="lengthscale", columns=layout.place)


def _season(column: int, period: float, variance: float) -> Periodic:
    # Left free, a season would turn so sharp that it stood for each day's weather.
    bounds = {"period": (0.97 * period, 1.03 * period), "lengthscale": (0.25, 10.0)}
    return Periodic(period, 1.0, variance, columns=[column], bounds=bounds)


def _slow_parts(problem: Problem, layout: Layout, variance: float) -> Iterator[_Part]:
    """The terms to try after the seasons."""
    place_names = ", ".join(layout.names[column] for column in layout.place)
    if layout.place:
        kernel = Matern(0.5, variance=variance / 4, columns=layout.place)
        yield _Part(kernel, f"lasting differences between places ({place_names})")
    if layout.sites is not None:
        yield _Part(_site_effect(problem, layout, variance / 20), "an effect of each site")
    if layout.time is not None:
        name = layout.names[layout.time]
        extent = float(np.ptp(layout.X[:, layout.time])) or 1.0
        bounds = {"lengthscale": (extent / 3, 1000 * extent)}
        trend = RBF(2 * extent, variance, columns=[layout.time], bounds=bounds)
        yield _Part(trend, f"a trend in {name}")
    yield _Part(problem.matern(1.5, variance=variance / 3), "a second scale")


def _search(problem: Problem, tick: Tick) -> tuple[_Candidate, str]:
    data = problem.data
    X = problem.scaling.decode(data.X).cpu().numpy()
    layout = Layout.of(problem, X, data.y.cpu().numpy())
    variance = problem.scaling.target.variance_unit
    search = _Search(problem, layout, tick)
    search.try_smoother(0)

    for column, cycle in layout.cycles(thresholds.MOST_CYCLES):
        share = max(cycle.share, 0.01) * variance
        meaning = f"a cycle of {cycle.period:.4g} in {layout.names[column]}"
        is_kept = search.try_adding(_Part(_season(column, cycle.period, share), meaning))
        if is_kept and layout.place and cycle.share > thresholds.CLEAR_CYCLE:
            shared = search.best.parts[-1].kernel
            held = Periodic(shared.period, 1.5, 1.0, fixed=("period", "variance"), columns=[column])
            by_place = Matern(1.5, variance=share / 10, columns=layout.place) * held
            search.try_adding(_Part(by_place, "how that cycle differs between places"))
    for part in _slow_parts(problem, layout, variance):
        search.try_adding(part)
    if len(search.best.parts) > 1:
        search.try_smoother(0)
    if layout.time is not None and layout.place and problem.n_kernel_columns <= 3:
        local, *others = search.best.parts
        in_space = Matern(local.kernel.nu, variance=local.kernel.variance, columns=layout.place)
        in_time = Matern(local.kernel.nu, variance=1.0, fixed="variance", columns=[layout.time])
        separable = _Part(in_space * in_time, "local variation, as space times time")
        search.attempt([separable, *others])
    return search.best, search.held_out


def _for_search(problem: Problem) -> Problem:
    """Stand-in rows with Gaussian noise, not too many and pooled, for quick rough fits."""
    problem = problem.as_gaussian().within("structure")
    if problem.rows.count > thresholds.SEARCH_ROWS:
        sample = problem.rows.sample(thresholds.SEARCH_ROWS, problem.seed)
        problem = problem.changed(rows=ArrayRows.of(sample))
    quick = replace(
        problem.tuning.vecchia,
        rough_conditionals=thresholds.SEARCH_CONDITIONALS,
        most_searches=thresholds.SEARCH_ROUNDS,
    )
    problem = problem.changed(tuning=replace(problem.tuning, vecchia=quick))
    return pooling.on_pools(problem, pooling.choose_pools(problem, Vecchia(pooling="equal")))


def find_structure(problem: Problem) -> tuple[Problem, list[str]]:
    """The problem with the kernel that was found, at rough values; and that in words."""
    searched = _for_search(problem)
    if searched.rows.count < thresholds.SEARCH_FROM:
        return problem, ["One Matérn kernel, as the rows are too few to show more structure."]
    with problem.progress.stage("Searching for structure") as tick:
        best, held_out = _search(searched, tick)
    if len(best.parts) == 1 and best.parts[0].meaning == "local variation":
        return problem, [f"One Matérn kernel, as no other term helped when {held_out}."]
    *others, last = [part.meaning for part in best.parts]
    found = f"{'; '.join(others)}; and {last}" if others else last
    problem = problem.changed(kernel=best.kernel, warm_noise=best.noise)
    return problem, [f"The kernel stands for {found}. Each helped when {held_out}."]
