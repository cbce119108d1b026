"""The outline of y along one column: a level, a slope, passing swings and any cycles.

It is fitted by the filter's exact evidence, which sees a season as no likelihood of neighbours can.
What it has yet to explain shows in its innovations, whose periodogram is otherwise flat. So each
cycle is sought there, after those of the calendar, and stays if it clearly raises the evidence.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
from sklearn.base import clone

from scalegp._numerics.periodogram import FEWEST_CYCLES, HIGHEST_OVERTONE, Periodogram, less_drift
from scalegp._search.starts import filter_roughly
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._state_space.backend import evidence_for
from scalegp.kernels import Matern, Oscillator, RandomWalk
from scalegp.kernels._inspection import scaled, summands

FEWEST_TIMES = 12
_MOST_CYCLES = 4
_OF_DATES = (1, 7, 365.25)
# Numbers may be dates too: a day in seconds, minutes and hours; a week and a year in hours and
# days; a year in weeks, months, quarters and years.
_OF_NUMBERS = (86_400, 1440, 24, 168, 8766, 7, 365.25, 365.25 / 7, 12, 4, 1)
# In nats of evidence. A period that was sought among m frequencies pays `log(m)` on top.
_PRICE = 5.0
# In nats of Whittle's likelihood. Noise alone gains 0.15 for each harmonic.
_PRICE_OF_HARMONIC = 0.5
# Harmonics too faint for the periodogram still add up, so a cycle has at least so many: one
# of the calendar, and one that was sought.
_FEWEST_HARMONICS = (6, 3)
# The most rows times squared states, which is about a 20th of a second for each gradient; but many
# rows may still have so many states.
_STATE_WORK = 3e7
_LEAST_STATES = 64
# Beside a slower cycle, another must explain this share of the innovations.
_LEAST_SHARE = 0.01
# A drift spreads a harmonic over this many cycles for each of its length scales.
_LINE_WIDTH = 3
_FEW_TURNS = 12
# A period of the calendar may slip by this share of a turn over all the rows.
_SLIP = 0.25
_ROWS_BESIDE_JUMP = 3
_JUMPS_TRIED = 16


@dataclass(frozen=True)
class Outline:
    """`terms` are the swings, the level, the slope and then the cycles, at fitted values."""

    problem: Problem
    column: int
    prior: Prior
    evidence: float

    @classmethod
    def fitted(cls, problem: Problem, column: int, terms: list[Any]) -> "Outline":
        prior = problem.bind(reduce(add, terms))
        evidence = filter_roughly(prior, problem)
        return cls(problem, column, prior.frozen(), evidence)

    def refitted(self, problem: Problem) -> "Outline":
        """To the same rows under another transform."""
        factor = problem.scaling.target.variance_unit / self.prior.scaling.target.variance_unit
        terms = [scaled(term, factor) for term in self.terms]
        return self.fitted(problem.changed(warm_noise=factor * self.noise), self.column, terms)

    @property
    def terms(self) -> list[Any]:
        return summands(self.prior.kernel)

    @property
    def cycles(self) -> list[Oscillator]:
        return self.terms[3:]

    @property
    def noise(self) -> float:
        return float(self.prior.noise.in_user_units())

    @cached_property
    def _spectra(self) -> list[Periodogram]:
        """Of the innovations, and of y."""
        evidence = evidence_for(self.prior, self.problem)
        times = self.prior.scaling.decode(evidence.rows.X)[:, self.column].numpy()
        columns = evidence.whitened().residuals, evidence.rows.y.numpy()
        return [Periodogram(times, values) for values in columns]

    @property
    def _spectrum(self) -> Periodogram:
        return self._spectra[0]

    def _gains(self, period: float) -> np.ndarray:
        """About the nats that each harmonic would add, if the times can show it."""
        spectrum = self._spectrum
        # A strong cycle takes up most of the variance, and leaves a low floor beside it.
        ratios = spectrum.power / spectrum.background.clip(max=1)
        frequency = spectrum.extent / period
        n_states = max(math.sqrt(_STATE_WORK / self.problem.rows.count), _LEAST_STATES)
        n_left = n_states / 2 - sum(cycle.harmonics for cycle in self.cycles)
        # Each slower cycle of the calendar may want as many, and any other some.
        most = n_left / (4 / 3 + sum(one > period for one in self._calendar))
        count = int(min(spectrum.highest / frequency + 0.01, most))
        heights = spectrum.at(ratios, frequency * np.arange(1, count + 1)).clip(1)
        return heights - 1 - np.log(heights)

    @property
    def _calendar(self) -> list[float]:
        """The periods of dates that turn often enough within the rows."""
        periods = _OF_DATES if self.column in self.problem.scaling.zones else ()
        return [float(one) for one in periods if self._spectrum.extent > FEWEST_CYCLES * one]

    def _are_known(self, frequencies: np.ndarray) -> np.ndarray:
        """Whether they are overtones of its cycles, as far as a drift spreads those."""
        extent, are_known = self._spectrum.extent, np.zeros(len(frequencies), bool)
        for cycle in self.cycles:
            own = extent / cycle.period
            nearest = own * (frequencies / own).round().clip(1, _LEAST_STATES)
            width = min(max(_LINE_WIDTH * extent / cycle.lengthscale, 2), own / 4)
            are_known |= np.abs(frequencies - nearest) < width
        return are_known

    def _slow_peak(self) -> list[float]:
        """In y itself. A cycle that turns only a few times passes for a slope in innovations."""
        spectrum = self._spectra[1]
        frequencies = spectrum.frequencies
        is_slow = (frequencies >= FEWEST_CYCLES) & (frequencies < _FEW_TURNS)
        heights = spectrum.power * (spectrum.stands_out & is_slow & ~self._are_known(frequencies))
        return [spectrum.peak(heights, FEWEST_CYCLES)] if heights.any() else []

    def _highest_peak(self) -> list[float]:
        """The frequency of that in the innovations, and any alias of it, if it is high enough."""
        spectrum = self._spectrum
        peak = spectrum.peak(spectrum.power * ~self._are_known(spectrum.frequencies), FEWEST_CYCLES)
        is_minor = any(cycle.period > spectrum.extent / peak for cycle in self.cycles)
        least = math.log(spectrum.highest) + 1 + is_minor * _LEAST_SHARE * spectrum.count
        if spectrum.at(spectrum.power, np.array(peak)) < least:
            return []
        return [one for one in dict.fromkeys([spectrum.folded(peak), peak]) if one >= FEWEST_CYCLES]

    def _at_peak(self, peak: float) -> float:
        """The period whose harmonics best explain a peak, and those like it."""
        spectrum = self._spectrum
        multiples = peak * np.array(_OF_NUMBERS) / spectrum.extent
        is_near = np.abs(multiples - multiples.round()) < _SLIP * multiples / peak
        overtones = {*range(1, HIGHEST_OVERTONE + 1), *multiples[is_near].round().tolist()}
        allowed = [k for k in sorted(overtones) if 0 < k <= max(peak / FEWEST_CYCLES, 1)]
        periods = [k * spectrum.extent / peak for k in allowed]
        price = max(_PRICE / 2, self._gains(spectrum.extent / peak).max(initial=0) / 20)

        def worth(period: float) -> float:
            return float((self._gains(period) - price).cumsum().max(initial=0))

        return max(periods, key=worth)

    def _with(self, period: float, is_free: bool) -> "Outline | None":
        """With that cycle, if it is worth its price. A free period was sought, and is learned."""
        spectrum = self._spectrum
        gains = (self._gains(period) - _PRICE_OF_HARMONIC).cumsum()
        if not len(gains) or (gains.max() < _PRICE / 2 and not is_free):
            return None
        swings = self.terms[0]
        variance = min(swings.variance, self.prior.scaling.target.variance_unit)
        variance += sum(cycle.variance or 0.0 for cycle in self.cycles) / 10
        cycle = Oscillator(
            period,
            3 * math.sqrt(spectrum.extent * period),
            variance / 2,
            min(max(int(gains.argmax()) + 1, _FEWEST_HARMONICS[is_free]), len(gains)),
            zone=self.problem.scaling.zones.get(self.column),
            fixed=() if is_free else ("period",),
            columns=swings.columns,
        )
        starts = [self.terms]
        if not self.cycles:
            # The other terms have had to stand in for it, and were the smoother for that.
            starts = [_plain_terms(nu, swings.columns) for nu in sorted({0.5, swings.nu})]
        problem = self.problem.changed(warm_noise=self.noise if self.cycles else None)
        fits = (self.fitted(problem, self.column, [*terms, cycle]) for terms in starts)
        richer = max(fits, key=lambda one: one.evidence)
        price = _PRICE + is_free * math.log(spectrum.highest)
        # What is forgotten within a turn is no cycle.
        is_fleeting = richer.cycles[-1].lengthscale < richer.cycles[-1].period
        if is_fleeting or richer.evidence < self.evidence + price:
            return None
        return richer

    def _with_peak(self, peak: float) -> "Outline | None":
        """With its cycle, or with one twice as long whose two halves differ, as a binary star's."""
        richer = self._with(self._at_peak(peak), is_free=True)
        if richer is None:
            return None
        *others, cycle = richer.terms
        if self._spectrum.extent > 2 * FEWEST_CYCLES * cycle.period:
            count = cycle.harmonics + min(cycle.harmonics, _FEWEST_HARMONICS[True])
            doubled = clone(cycle).set_params(
                period=2 * cycle.period, harmonics=count, falloff=None
            )
            problem = self.problem.changed(warm_noise=richer.noise)
            longer = self.fitted(problem, self.column, [*others, doubled])
            richer = longer if longer.evidence > richer.evidence + 2 * _PRICE else richer
        period = richer._on_calendar()
        return richer if period is None else self._with(period, is_free=False) or richer

    def _on_calendar(self) -> float | None:
        """A few years of weather fix a year's length to some days, and the calendar does better."""
        *others, cycle = self.terms
        period = min(_OF_NUMBERS, key=lambda period: abs(math.log(period / cycle.period)))
        if self._spectrum.extent * abs(1 / period - 1 / cycle.period) > _SLIP:
            return None
        kernel, prior = reduce(add, [*others, clone(cycle).set_params(period=period)]), self.prior
        exact = Prior.held(kernel, self.noise, prior.trend, prior.scaling)
        own, of_calendar = (evidence_for(one, self.problem).value() for one in (prior, exact))
        return float(period) if of_calendar > own - _PRICE / 2 else None

    def with_cycles(self) -> "Outline":
        outline = self
        for period in self._calendar:
            outline = outline._with(period, is_free=False) or outline
        for find_peaks in (Outline._highest_peak, Outline._slow_peak):
            while len(outline.cycles) < _MOST_CYCLES:
                tried = map(outline._with_peak, find_peaks(outline))
                if not (richer := list(filter(None, tried))):
                    break
                outline = max(richer, key=lambda one: one.evidence)
        return outline


def _plain_terms(nu: float, columns: Any) -> list[Any]:
    walks = [RandomWalk(order, columns=columns) for order in (1, 2)]
    return [Matern(nu, columns=columns), *walks]


def outline_of(problem: Problem, column: int, nu: float) -> Outline:
    """Of Gaussian rows on the CPU, whose passing swings have the smoothness `nu`."""
    plain = _plain_terms(nu, problem.named((column,)))
    return Outline.fitted(problem.changed(warm_noise=None), column, plain).with_cycles()


def shows_cycle(values: np.ndarray, y: np.ndarray) -> bool:
    """A quick look along a column (n,) that is no time. A few swings are just its effect."""
    if len(np.unique(values)) < FEWEST_TIMES:
        return False
    spectrum = Periodogram(values, less_drift(values, y), most=len(y))
    return bool(spectrum.stands_out[spectrum.frequencies > 2 * FEWEST_CYCLES].any())


def clearest_jump(prior: Prior, problem: Problem, column: int) -> float | None:
    """The time from which on a step would clearly raise the evidence of a series, if any."""
    evidence = evidence_for(prior, problem)
    whitened = evidence.whitened()
    times = prior.scaling.exactly_decoded(evidence.rows.X)[:, column].numpy()
    # The evidence's slope in a step's height. A few rows at either end may just be outliers.
    slopes = whitened.weights[::-1].cumsum()[::-1]
    starts = np.flatnonzero(np.diff(times) > 0)[_ROWS_BESIDE_JUMP - 1 : 1 - _ROWS_BESIDE_JUMP] + 1
    starts = starts[np.abs(slopes[starts]).argsort()[-_JUMPS_TRIED:]]
    steps = (np.arange(len(times))[:, None] >= starts).astype(float)
    gains = slopes[starts] ** 2 / whitened.gram(steps).diagonal() / 2
    # Where single rows stray further, as on holidays, so large a gain is no surprise.
    least = max(_PRICE / 2 + math.log(len(times)), 0.45 * np.square(whitened.residuals).max())
    is_clear = gains.max(initial=0) > least
    return float(times[starts[gains.argmax()]]) if is_clear else None
