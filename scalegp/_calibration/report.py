"""The report on held-out rows: accuracy, and whether the error bars can be trusted."""

import math
import textwrap
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import binomtest
from sklearn.metrics import r2_score

from scalegp._calibration.scores import gaussian_crps

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEVEL = 0.95
_LEVELS = np.append(np.arange(1, 20) / 20, 0.99)
# Departures in coverage smaller than these do not matter, however many rows prove them.
_TAIL_SLACK, _CENTRE_SLACK = 0.015, 0.07
_FEWEST_ROWS = 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """Scores of predictions against observations. Each is a mean over rows, in the units of y.

    Attributes:
        n_rows: How many rows were scored.
        rmse, mae, r2: The accuracy of the mean.
        nll: Negative log predictive density.
        crps: Continuous ranked probability score.
        coverage: The share of rows inside their 95% interval.
        interval_score: The width of that interval, plus 40 times any miss.
        levels, observed: The calibration curve: nominal levels, and the coverage at each.
    """

    n_rows: int
    rmse: float
    mae: float
    r2: float
    nll: float
    crps: float
    coverage: float
    interval_score: float
    levels: np.ndarray
    observed: np.ndarray

    def _departs(self, level: float, slack: float) -> bool:
        """Whether the coverage at `level` is off by more than `slack`, and not by chance."""
        share = float(np.interp(level, self.levels, self.observed))
        chance = binomtest(round(share * self.n_rows), self.n_rows, level).pvalue
        return abs(share - level) > slack and chance < 0.02

    @property
    def verdict(self) -> str:
        """Whether the error bars can be trusted, in plain words."""
        covers = f"95% intervals cover {self.coverage:.1%} of these rows"
        if self._departs(_LEVEL, _TAIL_SLACK):
            if self.coverage < _LEVEL:
                return f"The error bars are too narrow: {covers}, so the model is overconfident."
            return f"The error bars are wider than they need be: {covers}."
        if self.n_rows < _FEWEST_ROWS:
            return f"Too few rows to judge the error bars: use at least {_FEWEST_ROWS}."
        if self._departs(0.5, _CENTRE_SLACK):
            centre = np.interp(0.5, self.levels, self.observed)
            return (
                f"The 95% intervals hold on average ({self.coverage:.1%} covered), but 50% "
                f"intervals cover {centre:.0%}: the errors are not Gaussian, or their size varies "
                "from place to place. Do not rely on other levels."
            )
        return f"The error bars are well calibrated on average: {covers}."

    def to_dict(self) -> dict[str, Any]:
        """Every score and the verdict, as plain values that JSON can hold."""
        values = {f.name: np.asarray(getattr(self, f.name)).tolist() for f in fields(self)}
        return values | {"verdict": self.verdict}

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the calibration curve, on `ax` or a new figure, and return the figure."""
        from scalegp._plots.calibration import plot_calibration

        return plot_calibration(self.levels, self.observed, self.n_rows, ax)

    def __repr__(self) -> str:
        scores = {
            "RMSE": f"{self.rmse:.4g}",
            "MAE": f"{self.mae:.4g}",
            "R^2": f"{self.r2:.4f}",
            "NLL": f"{self.nll:.4g}",
            "CRPS": f"{self.crps:.4g}",
            "95% coverage": f"{self.coverage:.1%}",
            "95% interval score": f"{self.interval_score:.4g}",
        }
        lines = [f"  {name:<20}{value}" for name, value in scores.items()]
        return "\n".join(
            [f"Report on {self.n_rows:,} rows", *lines, textwrap.fill(self.verdict, 90)]
        )


def score_gaussian(y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Report:
    """The report for Gaussian predictions (Gneiting and Raftery, 2007). Arrays are (n,)."""
    error = y - mean
    # An interpolating model has no variance at its training rows, but does have rounding error.
    std = np.maximum(std, 1e-12 * (np.abs(mean).max() or 1.0))
    z = np.abs(error) / std
    width = ndtri(0.5 + _LEVEL / 2)
    return Report(
        n_rows=len(y),
        rmse=float(np.sqrt(np.mean(error**2))),
        mae=float(np.mean(np.abs(error))),
        # R^2 needs two rows; one counts as constant targets, which score 1 if met and else 0.
        r2=float(r2_score(y.astype(float), mean) if len(y) > 1 else error[0] == 0),
        nll=float(np.mean(np.log(std) + 0.5 * z**2) + 0.5 * math.log(2 * math.pi)),
        crps=float(np.mean(gaussian_crps(error, std))),
        coverage=float(np.mean(z <= width)),
        interval_score=float(np.mean(2 * std * (width + (z - width).clip(0) / (1 - _LEVEL)))),
        levels=_LEVELS.copy(),
        observed=np.searchsorted(np.sort(z), ndtri(0.5 + _LEVELS / 2), side="right") / len(y),
    )
