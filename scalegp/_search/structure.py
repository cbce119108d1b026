"""`kernel="auto"`: a greedy search for the terms of a sum (after Duvenaud and others, 2013).

It starts from one Matérn kernel and tries the terms that the layout of the rows suggests, one at a
time. Each candidate is fitted roughly by Vecchia's likelihood, and a term stays only if held-out
rows, places and times are predicted better with it. At the end, any that later ones have made
needless are dropped.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ive

from scalegp._numerics.grid import NestedCells
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.progress import Tick
from scalegp._search import hold_out, pooling, thresholds
from scalegp._search.default_kernel import can_rotate
from scalegp._search.layout import Cycle, Layout, kernel_columns, signs_of_structure
from scalegp._search.starts import fit_pilot, try_starts_of
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import embed
from scalegp.backends import Vecchia
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia.kriging import Kriging
from scalegp.backends._vecchia.likelihood import evidence_of
from scalegp.kernels import RBF, Categorical, Matern, Periodic
from scalegp.kernels._inspection import summands

# A length scale at which levels have no correlation.
_UNRELATED = 0.02


@dataclass(frozen=True)
class Part:
    """A term of the sum, and what it stands for.

    `is_plain` marks one Matérn kernel on all the columns, which is what `kernel=None` would fit.
    `nu` is the smoothness of local variation, and infinite for any other part.
    """

    kernel: Any
    meaning: str
    is_plain: bool = False
    nu: float = math.inf


class Parts:
    """Those that suit one layout of rows.

    The local variation reads the problem's `kernel_columns`, if any are left, and differs between
    the levels of the categories in `factors`.
    """

    def __init__(self, problem: Problem, layout: Layout, factors: tuple[int, ...] = ()) -> None:
        self._factors = factors
        self._problem = problem
        self._layout = layout
        self._variance = problem.scaling.target.variance_unit

    def _bounds(self, nu: float) -> dict[str, Any]:
        """Near rows fix only the ratio of the roughest kernel's variance to its length scale.

        Left alone, both can grow a thousandfold, and a forecast's error bars with them.
        """
        runs_away = nu == thresholds.SMOOTHNESSES[0] and self._layout.time is not None
        # Among many columns no rows are near, and a long length scale is how y comes out linear.
        if not runs_away or self._problem.is_wide:
            return {}
        return {"variance": (None, thresholds.MOST_VARIANCE * self._variance)}

    def local(self, nu: float = thresholds.SMOOTHNESSES[0], **settings: Any) -> Part:
        kernel = self._problem.matern(nu, bounds=self._bounds(nu) or None, **settings)
        if not self._factors:
            return Part(kernel, "local variation", self._reads_every_code(), nu)
        names = self._problem.named(self._factors)
        meaning = f"local variation that differs by {', '.join(map(str, names))}"
        if not self.has_columns:
            return Part(Categorical(columns=names), meaning)
        by_level = Categorical(variance=1.0, fixed="variance", columns=names)
        return Part(kernel * by_level, meaning, nu=nu)

    @property
    def has_columns(self) -> bool:
        """Whether anything but labels is left to read."""
        return self._problem.kernel_columns != ()

    def _reads_every_code(self) -> bool:
        return set(self._problem.scaling.level_numbers) <= set(self._problem.kernel_columns or ())

    def _without(self, columns: Collection[int], factors: tuple[int, ...]) -> "Parts":
        features = self._problem.scaling.features
        read = self._problem.kernel_columns
        read = tuple(range(len(features))) if read is None else read
        kept = tuple(place for place in read if features[place].column not in columns)
        return Parts(self._problem.changed(kernel_columns=kept), self._layout, factors)

    def without(self, columns: Collection[int]) -> "Parts":
        """Those that read no feature of these columns."""
        return self._without(columns, self._factors)

    def by_levels(self, categories: tuple[int, ...]) -> "Parts":
        """Those that read these categories as labels. Beside a label, a code would leak y."""
        return self._without(categories, categories)

    def coded_categories(self) -> list[int]:
        """Those whose learned codes the local variation reads, from the one with most levels."""
        features = self._problem.scaling.features
        read = self._problem.kernel_columns or ()
        coded = {
            features[place].column for place in read if features and features[place].is_learned
        }
        return sorted(coded, key=lambda column: (-features[column].n_levels, column))

    def level_effect(self, column: int) -> Part:
        names = self._problem.named((column,))
        kernel = Categorical(_UNRELATED, self._variance / 5, fixed="lengthscale", columns=names)
        return Part(kernel, f"an effect of each level of {names[0]}")

    def rotated(self, local: Part) -> Part:
        """An axis that leans from time into space is a pattern on the move, as weather is."""
        old = local.kernel
        fresh = self.local(old.nu, lengthscale=old.lengthscale, rotation="learn")
        if self._layout.time is None:
            return fresh
        return replace(fresh, meaning="local variation that drifts")

    def separable(self, local: Part) -> Part:
        layout, nu = self._layout, local.nu
        assert layout.time is not None
        in_space = Matern(nu, columns=layout.place, bounds=self._bounds(nu) or None)
        in_time = Matern(nu, variance=1.0, fixed="variance", columns=[layout.time])
        return Part(in_space * in_time, "local variation, as space times time", nu=nu)

    def second_scale(self) -> Part:
        kernel = self._problem.matern(1.5, variance=self._variance / 3)
        return Part(kernel, "variation on a second scale", self._reads_every_code(), 1.5)

    def season(self, column: int, cycle: Cycle) -> Part:
        """The kernel whose harmonics are as strong as the cycle's.

        Its numbers are held. A likelihood of near neighbours hardly sees a season, and would bend
        the term to fit each day's weather.
        """
        lengthscales = np.geomspace(*thresholds.SEASON_LENGTHSCALES, 20)
        # Harmonic j has the share `ive(j, 1 / lengthscale^2)` of the variance, twice from j = 1.
        varying = 1 - ive(0, lengthscales**-2)
        overtones = 1 - 2 * ive(1, lengthscales**-2) / varying
        best = np.abs(overtones - cycle.overtones).argmin()
        kernel = Periodic(
            cycle.period,
            lengthscale=float(lengthscales[best]),
            variance=cycle.share * self._variance / float(varying[best]),
            fixed=("period", "lengthscale", "variance"),
            columns=[column],
        )
        return Part(kernel, f"a cycle of {cycle.period:.5g} in {self._layout.names[column]}")

    def by_place(self, season: Part) -> Part:
        share = Matern(
            1.5,
            variance=thresholds.SEASON_BY_PLACE,
            fixed=("lengthscale", "variance"),
            columns=self._layout.place,
        )
        return Part(season.kernel * share, f"how {season.meaning} differs between places")

    def _site_spacings(self) -> np.ndarray:
        """The distance from each site to the nearest other, in the places' units or in km."""
        layout = self._layout
        assert layout.sites is not None
        _, first_rows = np.unique(layout.sites, return_index=True)
        places = as_tensor(layout.X[first_rows][:, layout.place])
        points = embed(places, self._problem.scaling.geographic).numpy()
        distances, _ = KDTree(points).query(points, [2])
        return distances[:, 0]

    def site_effect(self) -> Part:
        spacings = self._site_spacings()
        # So short that no two sites are correlated.
        lengthscale = float(max(spacings.min(), 1e-6 * np.median(spacings)) / 6)
        variance = self._variance / 50
        kernel = RBF(lengthscale, variance, fixed="lengthscale", columns=self._layout.place)
        return Part(kernel, "an effect of each site")

    def lasting(self) -> Part:
        """Among sites it must reach from one to the next, or it would be their effects again."""
        bounds = self._bounds(0.5)
        if self._layout.sites is not None:
            spacings = self._site_spacings()
            bounds["lengthscale"] = float(np.median(spacings)), 1e4 * float(spacings.max())
        variance = self._variance / 10
        kernel = Matern(0.5, variance=variance, columns=self._layout.place, bounds=bounds)
        return Part(kernel, "lasting differences between regions")

    def trend(self) -> Part:
        time = self._layout.time
        assert time is not None
        extent = float(np.ptp(self._layout.X[:, time])) or 1.0
        bounds = {"lengthscale": (extent, 1000 * extent)}
        kernel = RBF(2 * extent, self._variance, columns=[time], bounds=bounds)
        return Part(kernel, f"a trend in {self._layout.names[time]}")

    def _in_time(self, lengthscale: float, meaning: str) -> Part:
        time = self._layout.time
        assert time is not None
        kernel = Matern(0.5, lengthscale, self._variance / 20, columns=[time])
        return Part(kernel, f"{meaning} in {self._layout.names[time]}")

    def _time_steps(self) -> np.ndarray:
        return np.diff(np.unique(self._layout.X[:, self._layout.time]))

    def passing(self) -> Part:
        """What rows that are adjacent in time share, whatever their other columns."""
        return self._in_time(3 * float(np.median(self._time_steps())), "passing swings")

    def drift(self) -> Part:
        return self._in_time(float(self._time_steps().sum()) / 5, "a drift of the level")


def _sum_of(parts: list[Part]) -> Any:
    return reduce(add, [part.kernel for part in parts])


@dataclass(frozen=True)
class _Candidate:
    """Roughly fitted parts, of which the first is the local variation. `noise` is in y's units."""

    parts: list[Part]
    noise: float
    scores: hold_out.Scores

    @classmethod
    def of(cls, parts: list[Part], prior: Prior, scores: hold_out.Scores) -> "_Candidate":
        """With the numbers that `prior`, which is the sum of the parts, has now."""
        kernels = summands(prior.covariance.describe())
        fitted = [replace(part, kernel=k) for part, k in zip(parts, kernels, strict=True)]
        return cls(fitted, float(prior.noise.in_user_units()), scores)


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
            kind = "regions" if problem.n_kernel_columns > 1 else "stretches"
            folds += hold_out.groups(kind, regions, size, rng)
    if layout.time is not None:
        folds += hold_out.later_times(layout.X[:, layout.time], size, rng)
    return folds


class _Search:
    """`best` is the best candidate so far."""

    def __init__(self, problem: Problem, layout: Layout, tick: Tick) -> None:
        self._problem = problem
        self._layout = layout
        self._tick = tick
        self._parts = Parts(problem, layout)
        self.folds = _folds(problem, layout)
        self.best = self._fit([self._parts.local()], None)

    def _fit(self, parts: list[Part], noise: float | None) -> _Candidate:
        learner = Vecchia()._learner(self._problem.changed(warm_noise=noise), self._tick)
        prior = learner.bind(_sum_of(parts))
        try_starts_of(learner, prior)
        learner.settle(prior)
        search = learner.search(prior)
        kriging = Kriging(prior, search.rows.data, evidence_of(prior, search.conditionals))
        validation = hold_out.HoldOut(search.rows, self.folds)
        scores = validation.scores(kriging, thresholds.SEARCH_NEIGHBOURS)
        return _Candidate.of(parts, prior, scores)

    def _refit(self, parts: list[Part]) -> _Candidate:
        # From next to no noise, the gradient could never bring it back.
        least_noise = thresholds.LEAST_STARTING_NOISE * self._problem.scaling.target.variance_unit
        return self._fit(parts, max(self.best.noise, least_noise))

    def _attempt(self, parts: list[Part], least_gain: float = thresholds.WORTH_A_TERM) -> bool:
        """Fit these parts, and keep them if they predict better."""
        candidate = self._refit(parts)
        is_better = candidate.scores.loss < self.best.scores.loss - least_gain
        if is_better:
            self.best = candidate
        return is_better

    def _try_adding(self, part: Part) -> None:
        self._attempt([*self.best.parts, part])

    def _try_reading(self, parts: Parts, *more: Part) -> None:
        """Let the local variation read what `parts` do, and keep them if that is better."""
        local, *others = self.best.parts
        if self._attempt([parts.local(local.nu), *others, *more]):
            self._parts = parts

    def _try_labels(self) -> None:
        """A code is only an estimate of a level's effect, and a label lets the GP find it."""
        if not self._problem.keeps_rows:
            return
        features = self._problem.scaling.features
        fewest = thresholds.MANY_LEVELS if self._problem.is_wide else 0
        for column in self._parts.coded_categories()[: thresholds.MOST_LEVEL_EFFECTS]:
            uncoded = self._parts.without([column])
            if features[column].n_levels >= fewest and uncoded.has_columns:
                self._try_reading(uncoded, uncoded.level_effect(column))
        categories = tuple(sorted(self._parts.coded_categories()))
        if 0 < len(categories) <= thresholds.MOST_FACTORS and not self._problem.is_wide:
            self._try_reading(self._parts.by_levels(categories))

    def _try_time_alone(self) -> None:
        """In a table, time often just moves the level, while the other columns give the shape."""
        layout = self._layout
        has_other_columns = self._problem.n_kernel_columns > 1 and not layout.place
        if layout.time is None or not has_other_columns:
            return
        times = layout.X[:, layout.time]
        if len(np.unique(times)) < thresholds.FEWEST_TIMES or not self._errors_last(times):
            return
        timeless = self._parts.without([layout.time])
        if timeless.has_columns:
            self._try_reading(timeless, timeless.drift())
        self._try_adding(self._parts.passing())

    def _errors_last(self, times: np.ndarray) -> bool:
        """Whether y is alike in rows that are adjacent in time. Only a wide table asks."""
        if not self._problem.is_wide:
            return True
        # Rows of one time may have been listed by anything.
        ties = np.random.default_rng(self._problem.seed).random(len(times))
        y = self._layout.y[np.lexsort([ties, times])]
        return bool(np.corrcoef(y[1:], y[:-1])[0, 1] > thresholds.LASTING_CORRELATION)

    def _try_seasons(self) -> None:
        for column, cycle in self._layout.cycles(thresholds.MOST_CYCLES):
            season = self._parts.season(column, cycle)
            # Without the season, the local variation may have stretched to cover it.
            is_kept = self._attempt([self._parts.local(), *self.best.parts[1:], season])
            if is_kept and self._layout.place and cycle.share > thresholds.CLEAR_CYCLE:
                self._try_adding(self._parts.by_place(season))

    def _try_smoother(self) -> None:
        """Raise the local smoothness for as long as that helps, and harms no kind of prediction."""
        for nu in thresholds.SMOOTHNESSES:
            local, *others = self.best.parts
            if nu <= local.nu:
                continue
            candidate = self._refit([self._parts.local(nu), *others])
            rises = candidate.scores.losses - self.best.scores.losses
            helps = rises.mean() < -thresholds.WORTH_A_TERM
            if not helps or rises.max() > thresholds.WORTH_A_TERM:
                break
            self.best = candidate

    def _try_other_shapes(self) -> None:
        """Of the local variation."""
        local, *others = self.best.parts
        n_other_columns = self._problem.n_kernel_columns - len(self._layout.place) - 1
        is_space_and_time = self._layout.place and n_other_columns <= 0
        if is_space_and_time:
            self._attempt([self._parts.separable(local), *others])
        if can_rotate(self._problem) and len(self.best.parts) > 1:
            self._attempt([self._parts.rotated(local), *others])

    def _drop_needless(self) -> None:
        """The last term was judged beside all the others, and so is needed."""
        for place in reversed(range(len(self.best.parts) - 1)):
            parts = self.best.parts
            self._attempt(parts[:place] + parts[place + 1 :], least_gain=-thresholds.WORTH_A_TERM)

    def _try_smoother_exactly(self) -> None:
        """In many columns, a few neighbours favour the roughest kernel. The exact GP may not."""
        problem = self._problem
        local, *others = self.best.parts
        has_many_columns = problem.is_table and problem.n_kernel_columns > thresholds.MAP_COLUMNS
        is_roughest = local.nu == thresholds.SMOOTHNESSES[0] and self._parts.has_columns
        is_small = problem.rows.count <= thresholds.EXACT_UP_TO
        # A lone kernel has its smoothness chosen later.
        if not (has_many_columns and is_roughest and is_small and others):
            return
        best_score = -np.inf
        for nu in thresholds.SMOOTHNESSES[:-1]:
            parts = [self._parts.local(nu), *others]
            prior = problem.bind(_sum_of(parts))
            score = fit_pilot(prior, problem)
            if score < best_score + thresholds.CLEAR_WIN:
                return
            best_score = score
            if nu > local.nu:
                self.best = _Candidate.of(parts, prior, self.best.scores)

    def run(self) -> _Candidate:
        self._try_labels()
        self._try_seasons()
        if self._layout.sites is not None:
            self._try_adding(self._parts.site_effect())
        self._try_smoother()
        if self._problem.is_wide:
            self._try_time_alone()
            return self.best
        n_parts = len(self.best.parts)
        self._try_time_alone()
        if self._layout.place:
            self._try_adding(self._parts.lasting())
        if self._layout.time is not None:
            self._try_adding(self._parts.trend())
        if self._parts.has_columns:
            two_scales = [*self.best.parts, self._parts.second_scale()]
            self._attempt(two_scales, thresholds.WORTH_A_SECOND_SCALE)
        if len(self.best.parts) > n_parts:
            self._try_smoother()
        self._try_other_shapes()
        self._drop_needless()
        self._try_smoother_exactly()
        return self.best


def _for_search(problem: Problem) -> Problem:
    """Gaussian pseudo-observations, not too many and pooled, for quick rough fits."""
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


def _find_structure(problem: Problem) -> tuple[Problem, list[str]]:
    """The problem with the kernel that was found, at rough values; and that in words."""
    searched = _for_search(problem)
    if searched.rows.count < thresholds.SEARCH_FROM:
        return problem, ["One Matérn kernel, as the rows are too few to show more structure."]
    X = searched.scaling.decode(searched.data.X).cpu().numpy()
    layout = Layout.of(searched, X, searched.data.y.cpu().numpy())
    with problem.progress.stage("Searching for structure") as tick:
        search = _Search(searched, layout, tick)
        best = search.run()
    held_out = hold_out.describe(search.folds)
    if len(best.parts) == 1 and best.parts[0].is_plain:
        if problem.is_wide:
            problem = problem.changed(kernel=best.parts[0].kernel, warm_noise=best.noise)
        return problem, [f"One Matérn kernel, as no other term helped when {held_out}."]
    *others, last = [part.meaning for part in best.parts]
    found = f"{'; '.join(others)}; and {last}" if others else last
    problem = problem.changed(kernel=_sum_of(best.parts), warm_noise=best.noise)
    return problem, [f"The kernel stands for {found}. Each helped when {held_out}."]


def with_structure(problem: Problem) -> tuple[Problem, list[str]]:
    """The problem with a kernel in place of "auto"; and what was found, or should be tried."""
    problem = replace(problem, kernel_columns=kernel_columns(problem))
    if isinstance(problem.kernel, str):
        return _find_structure(replace(problem, kernel=None))
    signs = signs_of_structure(problem) if problem.chooses_kernel else []
    return problem, [f'{sign} Try kernel="auto".' for sign in signs]
