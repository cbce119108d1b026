"""The terms that `kernel="auto"` can try, each at a good start and with its meaning in words."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ive

from scalegp._data.globe import embed
from scalegp._numerics.parameters import as_tensor
from scalegp._selection import thresholds
from scalegp._selection.cycles import Cycle
from scalegp._selection.layout import Layout
from scalegp.backends._problem import Problem
from scalegp.kernels import RBF, Categorical, Matern, Periodic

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
