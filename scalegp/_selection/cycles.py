"""Finding the periods of a series, from the peaks of its periodogram.

Weather and drift put much power at long periods, so a peak counts by how far it stands above the
periodogram beside it. Each cycle is removed with its harmonics before the next is sought.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import minimize_scalar

from scalegp._selection import thresholds

_MOST_BINS = 2**15
_OVERSAMPLING = 4
# The background is the median over so many independent frequencies.
_BACKGROUND_WIDTH = 31
_HARMONICS = 4
_LEAST_STEPS_A_CYCLE = 2.5


@dataclass(frozen=True)
class Cycle:
    """`period` is in the units of the times, and `share` is that of y's variance."""

    period: float
    share: float


class _Series:
    """The means of y in equal steps of time, which runs from 0 to 1. Empty steps are dropped."""

    def __init__(self, times: np.ndarray, y: np.ndarray) -> None:
        distinct = np.unique(times)
        self.extent = float(distinct[-1] - distinct[0])
        usual_step = np.median(np.diff(distinct))
        self.n_steps = int(min(round(self.extent / usual_step), _MOST_BINS))
        steps = np.rint((times - distinct[0]) / self.extent * self.n_steps).astype(int)
        sizes = np.bincount(steps)
        self.steps = np.flatnonzero(sizes)
        self.times = self.steps / self.n_steps
        self.values = np.bincount(steps, y)[self.steps] / sizes[self.steps]

    def columns(self, frequencies: list[float], n_harmonics: int) -> np.ndarray:
        """A parabola, and the harmonics of each frequency that the steps can resolve."""
        columns = [self.times**power for power in range(3)]
        for frequency in frequencies:
            for harmonic in frequency * np.arange(1, n_harmonics + 1):
                if harmonic <= self.n_steps / 2:
                    phases = 2 * np.pi * harmonic * self.times
                    columns += [np.cos(phases), np.sin(phases)]
        return np.column_stack(columns)

    def residuals(self, frequencies: list[float], n_harmonics: int = _HARMONICS) -> np.ndarray:
        columns = self.columns(frequencies, n_harmonics)
        return self.values - columns @ np.linalg.lstsq(columns, self.values, rcond=1e-8)[0]

    def periodogram(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The power, and its background, at `j / _OVERSAMPLING` cycles for each j."""
        filled = np.zeros(_OVERSAMPLING * self.n_steps)
        filled[self.steps] = values
        power = np.abs(np.fft.rfft(filled)) ** 2
        background = median_filter(power[::_OVERSAMPLING], _BACKGROUND_WIDTH, mode="mirror")
        return power, background.repeat(_OVERSAMPLING)[: len(power)] + 1e-12 * power.max()


def _strongest_frequency(series: _Series, residuals: np.ndarray) -> float | None:
    """In cycles over the series: of the highest peak that stands out, or of its fundamental."""
    power, background = series.periodogram(residuals)
    frequencies = np.arange(len(power)) / _OVERSAMPLING
    in_range = (frequencies >= thresholds.FEWEST_CYCLES) & (
        frequencies <= series.n_steps / _LEAST_STEPS_A_CYCLE
    )
    is_peak = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    stands_out = in_range & is_peak & (power > thresholds.PEAK_PROMINENCE * background)
    if not stands_out.any():
        return None
    peak = frequencies[np.where(stands_out, power, 0).argmax()]
    for multiple in range(_HARMONICS, 1, -1):
        fundamental = peak / multiple
        is_apart = peak - fundamental > 3  # from the side lobes of the peak itself
        if is_apart and (stands_out & (np.abs(frequencies - fundamental) < 0.3)).any():
            return fundamental
    return peak


def find_cycles(times: np.ndarray, y: np.ndarray, most: int) -> list[Cycle]:
    """At most so many cycles of y (n,) in the `times` (n,), from the strongest down."""
    if len(np.unique(times)) < thresholds.FEWEST_TIMES or not y.var():
        return []
    series = _Series(times, y)
    frequencies: list[float] = []
    cycles: list[Cycle] = []
    residuals = series.residuals([])
    while len(cycles) < most:
        rough = _strongest_frequency(series, residuals)
        if rough is None:
            break

        def misfit(frequency: float) -> float:
            return float(series.residuals([*frequencies, frequency]).var())

        window = rough - 1 / _OVERSAMPLING, rough + 1 / _OVERSAMPLING
        frequencies.append(minimize_scalar(misfit, bounds=window, options={"xatol": 1e-3}).x)
        before, residuals = residuals, series.residuals(frequencies)
        share = float((before.var() - residuals.var()) / y.var())
        cycles.append(Cycle(series.extent / frequencies[-1], share))
    return cycles
