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
from scipy.special import ive

from scalegp._data.rows import ArrayRows
from scalegp._data.scaling import embed
from scalegp._numerics.grid import NestedCells
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.progress import Tick
from scalegp._selection import hold_out, pooling, thresholds
from scalegp._selection.cycles import Cycle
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


def _site_spacings(problem: Problem, layout: Layout) -> np.ndarray:
    """The distance from each site to the nearest other, in the units of the places or in km."""
    assert layout.sites is not None
    _, first_rows = np.unique(layout.sites, return_index=True)
    places = as_tensor(layout.X[first_rows][:, layout.place])
    points = embed(places, problem.scaling.geographic).numpy()
    distances, _ = KDTree(points).query(points, [2])
    return distances[:, 0]


def _season(column: int, cycle: Cycle, variance: float) -> Periodic:
    """The kernel whose harmonics are as strong as the cycle's, which has this `variance`.

    Its numbers are held. A likelihood of near neighbours hardly sees a season, and would bend the
    term to fit each day's weather.
    """
    lengthscales = np.geomspace(*thresholds.SEASON_LENGTHSCALES, 20)
    # Harmonic j has the share `ive(j, 1 / lengthscale^2)` of the variance, twice over from j = 1.
    varying = 1 - ive(0, lengthscales**-2)
    overtones = 1 - 2 * ive(1, lengthscales**-2) / varying
    best = np.abs(overtones - cycle.overtones).argmin()
    numbers = cycle.period, float(lengthscales[best]), variance / float(varying[best])
    return Periodic(*numbers, fixed=("period", "lengthscale", "variance"), columns=[column])


def _try_seasons(search: _Search, layout: Layout, variance: float) -> None:
    for column, cycle in layout.cycles(thresholds.MOST_CYCLES):
        season = _season(column, cycle, cycle.share * variance)
        meaning = f"a cycle of {cycle.period:.5g} in {layout.names[column]}"
        is_kept = search.try_adding(_Part(season, meaning))
        if is_kept and layout.place and cycle.share > thresholds.CLEAR_CYCLE:
            fixed = ("lengthscale", "variance")
            by_place = Matern(
                1.5, None, thresholds.SEASON_BY_PLACE, fixed=fixed, columns=layout.place
            )
            search.try_adding(_Part(season * by_place, "how that cycle differs between places"))


def _other_parts(problem: Problem, layout: Layout, variance: float) -> Iterator[_Part]:
    """The terms to try after the seasons."""
    if layout.sites is not None:
        spacings = _site_spacings(problem, layout)
        # So short that no two sites are correlated.
        lengthscale = float(max(spacings.min(), 1e-6 * np.median(spacings)) / 6)
        own = RBF(lengthscale, variance / 50, fixed="lengthscale", columns=layout.place)
        yield _Part(own, "an effect of each site")
        bounds = {"lengthscale": (float(np.median(spacings)), 1e4 * float(spacings.max()))}
        lasting = Matern(0.5, variance=variance / 10, columns=layout.place, bounds=bounds)
        yield _Part(lasting, "lasting differences between regions")
    elif layout.place:
        lasting = Matern(0.5, variance=variance / 10, columns=layout.place)
        yield _Part(lasting, "lasting differences between places")
    yield _Part(problem.matern(1.5, variance=variance / 3), "a second scale")
    if layout.time is not None:
        extent = float(np.ptp(layout.X[:, layout.time])) or 1.0
        bounds = {"lengthscale": (extent, 1000 * extent)}
        trend = RBF(2 * extent, variance, columns=[layout.time], bounds=bounds)
        yield _Part(trend, f"a trend in {layout.names[layout.time]}")


def _search(problem: Problem, tick: Tick) -> tuple[_Candidate, str]:
    data = problem.data
    X = problem.scaling.decode(data.X).cpu().numpy()
    layout = Layout.of(problem, X, data.y.cpu().numpy())
    variance = problem.scaling.target.variance_unit
    search = _Search(problem, layout, tick)
    _try_seasons(search, layout, variance)
    search.try_smoother(0)
    n_parts = len(search.best.parts)
    for part in _other_parts(problem, layout, variance):
        search.try_adding(part)
    if len(search.best.parts) > n_parts:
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
