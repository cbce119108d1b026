"""The periodogram of values at any times, by a Fourier transform of their sums in fine bins."""

from functools import cached_property

import numpy as np
from scipy import fft

FEWEST_CYCLES = 1.75
_MOST_CYCLES = 2**16
_OVERSAMPLING = 4
# Uneven times can show a cycle that is shorter than their usual step, down to this share of it.
_SHORTEST_PERIOD = 0.25
_BINS_A_CYCLE = 4
# Times lie on a lattice if nearly all their steps are this near to a multiple of a short one.
_SLACK = 0.15
# The background is the median in bands, each this much higher than the last, and at least so wide.
_BAND_RATIO = 1.5
_BAND_CYCLES = 8
# Times come in bursts if the mean of their phases is this long at some frequency.
_BURSTS = 0.5
# A peak may be an overtone, up to this one.
HIGHEST_OVERTONE = 4


def _lattice(distinct: np.ndarray) -> int | None:
    """How many even steps the sorted times span, if they keep to such, as months nearly do."""
    steps = np.diff(distinct)
    multiples = steps / np.quantile(steps, 0.1, method="lower")
    whole = multiples.round().clip(1)
    if np.mean(np.abs(multiples - whole) < _SLACK) < 0.95:
        return None
    return round((distinct[-1] - distinct[0]) / steps[whole == 1].mean())


def is_one_series(times: np.ndarray) -> bool:
    """Whether there is one row at each of some even times, though some may be missing."""
    distinct = np.unique(times)
    return len(distinct) == len(times) > 2 and _lattice(distinct) is not None


class Periodogram:
    """Of values (n,) less their best line, at times (n,) of which at least two differ.

    Frequencies are in cycles over the `extent` of the times.

    Attributes:
        highest: The highest frequency that it shows, at most `most`.
        power: At each of the `frequencies`, in units in which white noise has a mean of 1.
    """

    def __init__(self, times: np.ndarray, values: np.ndarray, most: int = _MOST_CYCLES) -> None:
        distinct, self.count = np.unique(times), len(times)
        self.extent = float(distinct[-1] - distinct[0])
        n_bins = _lattice(distinct)
        if n_bins is None or n_bins > 2 * _MOST_CYCLES:
            usual = float(np.median(np.diff(distinct)))
            self.highest = min(self.extent / usual / _SHORTEST_PERIOD, most)
            n_bins = int(_BINS_A_CYCLE * self.highest)
        else:
            self.highest = n_bins / 2
        places = (times - distinct[0]) / self.extent
        residuals = values - np.polyval(np.polyfit(places, values, 1), places)
        self._bins = np.rint(places * n_bins).astype(int)
        self._length = 2 * fft.next_fast_len(_OVERSAMPLING * n_bins // 2, real=True)
        frequencies = np.arange(self._length // 2 + 1) * n_bins / self._length
        self.frequencies = frequencies[frequencies <= self.highest]
        self.power = self._amplitudes(residuals) ** 2 / (residuals @ residuals + 1e-300) + 1e-12

    def _amplitudes(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self._bins, values)
        return np.abs(fft.rfft(sums, self._length)[: len(self.frequencies)])

    def folded(self, frequency: float) -> float:
        """Its slowest alias, if the times come in bursts, such as one each night."""
        window = self._amplitudes(np.ones(self.count)) * (self.frequencies > _BAND_CYCLES)
        if window.max() < _BURSTS * self.count:
            return frequency
        of_bursts = self.frequencies[window.argmax()]
        return float(abs(frequency - round(frequency / of_bursts) * of_bursts))

    @cached_property
    def background(self) -> np.ndarray:
        """The power that a spectrum without peaks would have: a power law in each band."""
        edges = [1.0]
        while edges[-1] < self.highest:
            edges.append(max(edges[-1] * _BAND_RATIO, edges[-1] + _BAND_CYCLES))
        cuts = self.frequencies.searchsorted(edges[: max(len(edges) - 2, 1)])
        cuts = cuts.clip(max=len(self.power) - 1)
        logs = np.log(self.frequencies.clip(1))
        centres, levels = (
            np.array([np.median(band) for band in np.split(values, cuts)[1:]])
            for values in (logs, np.log(self.power / np.log(2)))
        )
        if len(centres) > 1:
            # A drift's power goes on rising towards the lowest frequencies.
            fall = max((levels[0] - levels[1]) / (centres[1] - centres[0]), 0)
            centres, levels = np.r_[0, centres], np.r_[levels[0] + fall * centres[0], levels]
        return np.exp(np.interp(logs, centres, levels))

    @cached_property
    def stands_out(self) -> np.ndarray:
        """Where the power clearly exceeds that. Noise reaches the log of the frequencies' count."""
        return self.power > (2 * np.log(self.highest + 1) + 4) * self.background

    def at(self, heights: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """`heights`, such as the power, at other frequencies."""
        return np.interp(frequencies, self.frequencies, heights)

    def peak(self, heights: np.ndarray, lowest: float, highest: float = np.inf) -> float:
        """The frequency within a range at which `heights` is greatest, to a share of a bin."""
        frequencies = self.frequencies
        is_allowed = (frequencies >= lowest) & (frequencies <= highest)
        if not is_allowed.any():
            return min(lowest, highest)
        # The shoulder of a higher one beyond the range is no peak.
        padded = np.pad(self.power, 1, mode="reflect")
        is_top = (self.power >= padded[:-2]) & (self.power >= padded[2:])
        place = int(np.where(is_allowed, heights * (is_top + 1e-9), -np.inf).argmax())
        before, here, after = padded[place : place + 3]
        bend = before - 2 * here + after
        offset = np.clip((before - after) / (2 * bend), -1, 1) if bend < 0 else 0.0
        return float(np.clip(frequencies[place] + offset * frequencies[1], lowest, highest))


def less_drift(times: np.ndarray, y: np.ndarray) -> np.ndarray:
    """y (n,) less a smooth curve. At uneven or rounded times, that leaks into high frequencies."""
    powers = np.polynomial.chebyshev.chebvander((times - times.min()) * 2 / np.ptp(times) - 1, 8)
    return y - powers @ np.linalg.lstsq(powers, y)[0]


def strongest_period(times: np.ndarray, y: np.ndarray, shortest: float, longest: float) -> float:
    """Within a range: that of the highest peak, or of its fundamental.

    Peaks that stand out go first, as a drift has more power than many a cycle.
    """
    if not np.ptp(times):
        return 1.0
    spectrum = Periodogram(times, y)
    lowest = max(1.0, spectrum.extent / longest)
    highest = spectrum.extent / shortest if shortest else np.inf
    frequencies = spectrum.frequencies
    in_range = (frequencies >= max(lowest, FEWEST_CYCLES)) & (frequencies <= highest)
    if not spectrum.stands_out[in_range].any():
        of_rest = Periodogram(times, less_drift(times, y))
        spectrum = of_rest if of_rest.stands_out[in_range].any() else spectrum
    stands_out = spectrum.stands_out & in_range
    peak = spectrum.peak(spectrum.power * (stands_out if stands_out.any() else 1), lowest, highest)
    lower = peak / np.arange(1, HIGHEST_OVERTONE + 1)
    is_there = spectrum.at(stands_out, lower) > 0
    # Too near the peak, it would be one of its side lobes.
    is_fundamental = is_there & (lower >= lowest) & (peak - lower > 2 * FEWEST_CYCLES)
    return spectrum.extent / float(lower[is_fundamental].min(initial=peak))
