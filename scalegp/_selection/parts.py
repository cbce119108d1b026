"""The terms that `kernel="auto"` can try, each at a good start and with its meaning in words."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ive

from scalegp._data.scaling import embed
from scalegp._numerics.parameters import as_tensor
from scalegp._selection import thresholds
from scalegp._selection.cycles import Cycle
from scalegp._selection.layout import Layout
from scalegp.backends._problem import Problem
from scalegp.kernels import RBF, Matern, Periodic


@dataclass(frozen=True)
class Part:
    """A term of the sum, and what it stands for.

    `is_plain` marks one Matérn kernel on all the columns, which is what `kernel=None` would fit.
    """

    kernel: Any
    meaning: str
    is_plain: bool = False


class Parts:
    """Those that suit one layout of rows."""

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._problem = problem
        self._layout = layout
        self._variance = problem.scaling.target.variance_unit

    def _bounds(self, nu: float) -> dict[str, Any]:
        """Near rows fix only the ratio of the roughest kernel's variance to its length scale.

        Left alone, both can grow a thousandfold, and a forecast's error bars with them.
        """
        runs_away = nu == thresholds.SMOOTHNESSES[0] and self._layout.time is not None
        return {"variance": (None, thresholds.MOST_VARIANCE * self._variance)} if runs_away else {}

    def local(self, nu: float = thresholds.SMOOTHNESSES[0], **settings: Any) -> Part:
        kernel = self._problem.matern(nu, bounds=self._bounds(nu) or None, **settings)
        return Part(kernel, "local variation", is_plain=True)

    def rotated(self, local: Part) -> Part:
        """An axis that leans from time into space is a pattern on the move, as weather is."""
        old = local.kernel
        fresh = self.local(old.nu, lengthscale=old.lengthscale, rotation="learn")
        if self._layout.time is None:
            return fresh
        return replace(fresh, meaning="local variation that drifts")

    def separable(self, local: Part) -> Part:
        layout, nu = self._layout, local.kernel.nu
        assert layout.time is not None
        in_space = Matern(nu, columns=layout.place, bounds=self._bounds(nu) or None)
        in_time = Matern(nu, variance=1.0, fixed="variance", columns=[layout.time])
        return Part(in_space * in_time, "local variation, as space times time")

    def second_scale(self) -> Part:
        kernel = self._problem.matern(1.5, variance=self._variance / 3)
        return Part(kernel, "variation on a second scale", is_plain=True)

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
