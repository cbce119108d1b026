"""How the rows were sampled: the time, any fixed sites, and the periods of a series.

Periods are peaks of the periodogram. Weather and drift put much power at long periods, so a peak
counts by how far it stands above the periodogram beside it. Each cycle is removed with its
harmonics before the next is sought.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import minimize_scalar

from scalegp._numerics.grid import label_rows
from scalegp._search import thresholds
from scalegp.backends._problem import Problem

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
        found = minimize_scalar(misfit, bounds=window, options={"xatol": 1e-3}).x
        # A few years of weather fix a year's length to some days, and the calendar does better.
        of_calendar = series.extent / _CALENDAR_PERIODS
        nearest = of_calendar[np.abs(of_calendar - found).argmin()]
        is_close = abs(nearest - found) < thresholds.CALENDAR_SLIP
        fits_as_well = misfit(nearest) < thresholds.CALENDAR_MISFIT * misfit(found)
        is_calendar = is_close and fits_as_well
        frequencies.append(float(nearest if is_calendar else found))

        phases = 2 * np.pi * frequencies[-1] * series.times
        of_one_sine = 2 * abs(np.mean(residuals * np.exp(1j * phases))) ** 2
        before, residuals = residuals, series.residuals(frequencies)
        may_be_a_swell = found < thresholds.FEW_CYCLES and not is_calendar
        needed = thresholds.SLOW_PROMINENCE if may_be_a_swell else thresholds.PEAK_PROMINENCE
        if _prominence(series, before, residuals, frequencies[-1]) < needed:
            break
        explained = max(float(before.var() - residuals.var()), 1e-300)
        overtones = float(np.clip(1 - of_one_sine / explained, 0, 1))
        cycles.append(Cycle(series.extent / frequencies[-1], explained / y.var(), overtones))
    return cycles


def kernel_columns(problem: Problem) -> tuple[int, ...] | None:
    """The columns for a kernel that the fit chooses, if not all of them.

    A rare flag is left to a linear trend, which says all that its few rows can. In the kernel it
    would cut those rows off from the others, and too few would be sampled to learn better.
    """
    if problem.trend.size < 2 or problem.kernel_columns is not None:
        return problem.kernel_columns
    X = problem.scaling.decode(problem.sample.X).cpu().numpy()
    columns = []
    for column, values in enumerate(X.T):
        _, sizes = np.unique(values, return_counts=True)
        is_rare_flag = len(sizes) <= 2 and sizes.max() > (1 - thresholds.RARE_FLAG) * len(values)
        is_position = problem.scaling.geographic and column < 2
        if is_position or not is_rare_flag:
            columns.append(column)
    is_sampled = len(X) < problem.rows.count
    return tuple(columns) if is_sampled and 0 < len(columns) < X.shape[1] else None


@dataclass(frozen=True)
class Layout:
    """Some rows, and the roles of their columns.

    Attributes:
        X: The inputs (n, d), in the user's units.
        time: The column of the time, if there is one.
        cyclic: Those of the kernel's columns in which y might have a cycle.
        place: The columns of the place, if there is a time beside them.
        sites: A label (n,) for each row's place, if places repeat.
    """

    X: np.ndarray
    y: np.ndarray
    names: list[str]
    cyclic: list[int]
    time: int | None
    place: list[int]
    sites: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, X: np.ndarray, y: np.ndarray) -> "Layout":
        """For some of the problem's rows, with X in the user's units."""
        columns = _numeric_columns(problem)
        names = list(problem.scaling.names or (f"x{column}" for column in range(X.shape[1])))
        # Longitude and latitude are one position, and no kernel takes either alone.
        cyclic = [column for column in columns if column > 1 or not problem.scaling.geographic]
        time = problem.time_column
        if time is None and len(columns) == 1:
            time = columns[0]
        if time is not None:
            place = [column for column in columns if column != time][:2]
            sites = _sites(X[:, place]) if place else None
            # In a table of many columns, the first two need not be a place at all.
            is_table = problem.is_table and problem.n_kernel_columns > thresholds.MAP_COLUMNS
            if is_table and sites is not None and _is_lattice(X[:, place], sites):
                sites = None
            if is_table and sites is None and not problem.scaling.geographic:
                place = []
            return cls(X, y, names, cyclic, time, place, sites)
        # The time of a network of stations is the column without which the rows repeat the most.
        times = columns[:3] if len(columns) >= 3 else []
        if problem.scaling.geographic:
            times = times[2:]
        layouts = []
        for time in times:
            place = [column for column in columns if column != time][:2]
            sites = _sites(X[:, place])
            if sites is not None and not _is_lattice(X[:, place], sites):
                layouts.append(cls(X, y, names, cyclic, time, place, sites))
        unknown = cls(X, y, names, cyclic, None, [], None)
        return min(layouts, key=lambda layout: layout.n_sites, default=unknown)

    @property
    def n_sites(self) -> int:
        return 0 if self.sites is None else int(self.sites.max()) + 1

    def cycles(self, most: int) -> list[tuple[int, Cycle]]:
        """Those in the time, or without one in any of a few columns; each with its column."""
        y = self.y
        if self.sites is not None:
            y = y - (np.bincount(self.sites, y) / np.bincount(self.sites))[self.sites]
        if self.time is not None:
            return [(self.time, cycle) for cycle in find_cycles(self.X[:, self.time], y, most)]
        found = [
            (column, cycle)
            for column in self.cyclic
            for cycle in find_cycles(self.X[:, column], y, most)
        ]
        return sorted(found, key=lambda pair: -pair[1].share)[:most]


def _numeric_columns(problem: Problem) -> list[int]:
    features = problem.scaling.features
    read = problem.kernel_columns or range(problem.scaling.n_columns)
    if not features:
        return list(read)
    return [features[i].column for i in read if features[i].role in ("number", "straight")]


def _sites(places: np.ndarray) -> np.ndarray | None:
    labels = label_rows(places)
    n_sites = labels.max() + 1
    return labels if 1 < n_sites <= len(labels) / thresholds.LEAST_ROWS_A_SITE else None


def _is_lattice(places: np.ndarray, sites: np.ndarray) -> bool:
    """Whether the places are just the combinations of two columns' few values."""
    n_combinations = np.prod([len(np.unique(column)) for column in places.T])
    return bool(sites.max() + 1 > n_combinations / 2)


def signs_of_structure(problem: Problem) -> list[str]:
    """What a sample shows that one Matérn kernel cannot follow, in sentences."""
    sample = problem.sample
    if len(sample.y) < thresholds.SIGNS_FROM or problem.n_kernel_columns > thresholds.MAP_COLUMNS:
        return []
    X = problem.scaling.decode(sample.X).cpu().numpy()
    layout = Layout.of(problem, X, sample.y.cpu().numpy())
    signs = []
    if layout.sites is not None:
        signs.append("The same places are read at many times, and each may have an effect.")
    if layout.time is not None:
        for column, cycle in layout.cycles(most=1):
            if cycle.share > thresholds.CLEAR_CYCLE:
                name = layout.names[column]
                signs.append(f"y has a cycle of about {cycle.period:.4g} in {name}.")
    return [" ".join(signs)] if signs else []
