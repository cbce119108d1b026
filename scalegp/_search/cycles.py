"""The periods of a series.

Periods are peaks of the periodogram. Weather and drift put much power at long periods, so a peak
counts by how far it stands above the periodogram beside it. Each cycle is removed with its
harmonics before the next is sought.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize_scalar

FEWEST_TIMES = 20
_FEWEST_CYCLES = 1.75
# A peak must stand this many times above the running median. For noise, the chance of that is
# 2^-20 at each frequency.
_PROMINENCE = 20.0
# With fewer cycles, and not of the calendar, it must stand higher, as smooth GPs swell like that.
_FEW_CYCLES = 5
_SLOW_PROMINENCE = 50.0
# A period of the calendar is taken if it slips by under this share of a cycle over the whole
# series, and leaves at most this share more variance.
_CALENDAR_SLIP = 0.05
_MOST_BINS = 2**15
_OVERSAMPLING = 4
# The background is the median over so many independent frequencies.
_BACKGROUND_WIDTH = 31
_CLOSE_FREQUENCIES = 5
_HARMONICS = 4
_LEAST_STEPS_A_CYCLE = 2.5
# A day in seconds, minutes and hours; a week and a year in hours and days; a year in weeks, months
# and years.
_CALENDAR_PERIODS = np.array([86_400, 1440, 24, 168, 8766, 7, 365.25, 365.25 / 7, 12, 1])


@dataclass(frozen=True)
class Cycle:
    """A shape that repeats.

    Attributes:
        period: In the units of the times.
        share: Of y's variance.
        overtones: The share of its own variance that a single sine leaves.
    """

    period: float
    share: float
    overtones: float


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
        # SciPy 1.15's median filter can corrupt memory on a short array.
        mirrored = np.pad(power[::_OVERSAMPLING], _BACKGROUND_WIDTH // 2, mode="reflect")
        background = np.median(sliding_window_view(mirrored, _BACKGROUND_WIDTH), axis=1)
        return power, background.repeat(_OVERSAMPLING)[: len(power)] + 1e-12 * power.max()


def _strongest_frequency(series: _Series, residuals: np.ndarray) -> float | None:
    """In cycles over the series: of the highest peak that stands out, or of its fundamental."""
    power, background = series.periodogram(residuals)
    frequencies = np.arange(len(power)) / _OVERSAMPLING
    in_range = (frequencies >= _FEWEST_CYCLES) & (
        frequencies <= series.n_steps / _LEAST_STEPS_A_CYCLE
    )
    is_peak = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    stands_out = in_range & is_peak & (power > _PROMINENCE * background)
    if not stands_out.any():
        return None
    peak = frequencies[np.where(stands_out, power, 0).argmax()]
    for multiple in range(_HARMONICS, 1, -1):
        fundamental = peak / multiple
        is_apart = peak - fundamental > 3  # from the side lobes of the peak itself
        if is_apart and (stands_out & (np.abs(frequencies - fundamental) < 0.3)).any():
            return fundamental
    return peak


def _prominence(series: _Series, before: np.ndarray, after: np.ndarray, frequency: float) -> float:
    """The most that a harmonic towers over what is left right beside it, once the cycle is removed.

    Where the power falls steeply, the running median is far too low for slow cycles.
    """
    power, _ = series.periodogram(before)
    left, _ = series.periodogram(after)
    frequencies = np.arange(len(power)) / _OVERSAMPLING
    ratios = []
    for harmonic in frequency * np.arange(1, _HARMONICS + 1):
        if harmonic <= frequencies[-1]:
            offsets = np.abs(frequencies - harmonic)
            is_beside = (offsets >= 1) & (offsets <= _CLOSE_FREQUENCIES) & (frequencies >= 1)
            ratios.append(power[offsets.argmin()] / (left[is_beside].mean() + 1e-300))
    return float(max(ratios))


def find_cycles(times: np.ndarray, y: np.ndarray, most: int) -> list[Cycle]:
    """At most `most` cycles of y (n,) in the `times` (n,), from the strongest down."""
    if len(np.unique(times)) < FEWEST_TIMES or not y.var():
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
        found = minimize_scalar(misfit, bounds=window, options={"xatol": 1e-3}).x
        # A few years of weather fix a year's length to some days, and the calendar does better.
        of_calendar = series.extent / _CALENDAR_PERIODS
        nearest = of_calendar[np.abs(of_calendar - found).argmin()]
        is_close = abs(nearest - found) < _CALENDAR_SLIP
        fits_as_well = misfit(nearest) < (1 + _CALENDAR_SLIP) * misfit(found)
        is_calendar = is_close and fits_as_well
        frequencies.append(float(nearest if is_calendar else found))

        phases = 2 * np.pi * frequencies[-1] * series.times
        of_one_sine = 2 * abs(np.mean(residuals * np.exp(1j * phases))) ** 2
        before, residuals = residuals, series.residuals(frequencies)
        if found < _FEWEST_CYCLES:
            break
        may_be_a_swell = found < _FEW_CYCLES and not is_calendar
        needed = _SLOW_PROMINENCE if may_be_a_swell else _PROMINENCE
        if _prominence(series, before, residuals, frequencies[-1]) < needed:
            break
        explained = max(float(before.var() - residuals.var()), 1e-300)
        overtones = float(np.clip(1 - of_one_sine / explained, 0, 1))
        cycles.append(Cycle(series.extent / frequencies[-1], explained / y.var(), overtones))
    return cycles
