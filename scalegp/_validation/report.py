"""The reports on held-out rows: accuracy, and whether error bars or probabilities can be trusted.

For a classifier's row with probabilities p and true class t,

    log loss = -log p_t,      Brier score = sum_c (p_c - [c = t])^2      (Brier, 1950)
"""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import binomtest

from scalegp._validation.hold_out import ANY_ROWS, Scope

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEVEL = 0.95
# Departures in coverage smaller than these do not matter, however many rows prove them.
_TAIL_SLACK = 0.015  # of 95% intervals, over all rows
_GROUP_SLACK = 0.04  # of 95% intervals, in one group
_CENTRE_SLACK = 0.07  # of 50% intervals
_BY_CHANCE = 0.02  # the p-value below which a departure is believed
_FEWEST_ROWS = 30
# With an RMSE of so many times y's std, right coverage only shows that the error bars are huge too.
_USELESS_RMSE = 2.0
_MOST_PRINTED = 20  # groups
# The groupings that a report makes by itself, and their headings.
_AUTOMATIC = {"spread": "the width of the interval", "region": "region"}
_BINS = 10
# Confidence and accuracy may differ by this much, however many rows prove it.
_SLACK = 0.03
_STANDARD_ERRORS_BY_CHANCE = 2.5


def _plain_values(report: Report | ClassReport) -> dict[str, Any]:
    """Its fields and its verdict, as values that JSON can hold."""
    values = {
        name: np.asarray(value).tolist() if isinstance(value, np.ndarray | tuple) else value
        for name, value in asdict(report).items()
    }
    return values | {"verdict": report.verdict}


def _departs(share: float, n_rows: int, level: float, slack: float, tests: int = 1) -> bool:
    """Whether a coverage is off by more than `slack`, and not by chance in so many `tests`."""
    if abs(share - level) <= slack:
        return False
    n_covered = round(share * n_rows)
    return binomtest(n_covered, n_rows, level).pvalue < _BY_CHANCE / tests


@dataclass(frozen=True, kw_only=True)
class Group:
    """Some of a report's rows. `by` is "spread", "region", "label" or a backtest's "lead time".

    `coverage` is that of the 95% intervals, and `standard_error` is the coverage's.
    """

    by: str
    label: str
    n_rows: int
    coverage: float
    standard_error: float
    rmse: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """Scores of predictions against observations. Each is a mean over rows, in the units of y.

    Attributes:
        n_rows: How many rows were scored.
        rmse: The root mean squared error of the mean.
        mae: Its mean absolute error.
        r2: The share of y's variance that it explains.
        y_std: The standard deviation of y in these rows.
        nll: Negative log predictive density.
        crps: Continuous ranked probability score.
        coverage: The share of rows inside their 95% interval.
        interval_score: The width of that interval, plus 40 times any miss.
        standard_errors: Of those scores but `r2`, by name, if the rows are independent.
        levels: The nominal levels of the calibration curve.
        observed: The coverage at each.
        pit: The share of rows in each twentieth of their predictive distribution.
        groups: The coverage by group: each has `by`, `label`, `n_rows`, `coverage`,
            `standard_error` and `rmse`.
        calibrated: Whether the intervals came from `calibrate`.
        residuals: y minus the mean, in the order of the rows; NaN for any that had no past to be
            predicted from. It is None if the rows were streamed, or are only a sample.
        scope: The words in which the verdict says what these rows speak for. Its `held_out` is
            what was left out with each row, if anything.
    """

    n_rows: int
    rmse: float
    mae: float
    r2: float
    y_std: float
    nll: float
    crps: float
    coverage: float
    interval_score: float
    standard_errors: dict[str, float]
    levels: np.ndarray
    observed: np.ndarray
    pit: np.ndarray
    groups: tuple[Group, ...]
    calibrated: bool
    residuals: np.ndarray | None = None
    scope: Scope = ANY_ROWS

    def _observed_at(self, level: float) -> float:
        return float(np.interp(level, self.levels, self.observed))

    def _fault(self) -> str | None:
        """The gravest thing that is wrong with the error bars, as a sentence."""
        covers = f"95% intervals cover {self.coverage:.1%} of these rows"
        # The curve, unlike the coverage, allows for intervals of counts being rounded outwards.
        tail = self._observed_at(LEVEL)
        if _departs(tail, self.n_rows, LEVEL, _TAIL_SLACK):
            if tail < LEVEL:
                return f"The error bars are too narrow: {covers}, so the model is overconfident."
            return f"The error bars are wider than they need be: {covers}."
        average = f"The 95% intervals hold on average ({self.coverage:.1%} covered), but"
        for group in sorted(self.groups, key=lambda group: group.coverage):
            falls_short = group.coverage < LEVEL and _departs(
                group.coverage, group.n_rows, LEVEL, _GROUP_SLACK, tests=len(self.groups)
            )
            if falls_short:
                return f"{average} cover only {group.coverage:.0%} of the group '{group.label}'."
        centre = self._observed_at(0.5)
        if _departs(centre, self.n_rows, 0.5, _CENTRE_SLACK):
            return (
                f"{average} 50% intervals cover {centre:.0%}: the errors are not Gaussian, or "
                "their size varies from place to place."
            )
        return None

    def _finding(self) -> str:
        fault = self._fault()
        if fault is None:
            if self.n_rows < _FEWEST_ROWS:
                return f"Too few rows to judge the error bars: use at least {_FEWEST_ROWS}."
            if self.rmse > _USELESS_RMSE * self.y_std:
                return (
                    f"The errors are far larger than y's own spread: the RMSE is {self.rmse:.3g}, "
                    f"and the std of y in these rows {self.y_std:.3g}. The 95% intervals cover "
                    f"{self.coverage:.1%}, but the mean says nothing useful about these rows."
                )
            return (
                f"The error bars are well calibrated: 95% intervals cover {self.coverage:.1%} of "
                f"these rows, and no group falls clearly short. {self.scope.if_sound}"
            )
        # With limits to its scope, the calibration may simply be meant for other rows.
        if self.calibrated and not self.scope.limits:
            return f"{fault} Calibrate again, on more held-out rows that are like these."
        return f"{fault} {self.scope.remedy}"

    @property
    def verdict(self) -> str:
        """Whether the error bars can be trusted, for what, and what to do next, in plain words."""
        return " ".join(filter(None, [self._finding(), *self.scope.limits, self.scope.advice]))

    def to_dict(self) -> dict[str, Any]:
        """Every score and the verdict, as plain values that JSON can hold. No residuals."""
        values = _plain_values(replace(self, residuals=None))
        del values["residuals"], values["scope"]
        return values

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the calibration curve, the PIT histogram and the groups, and return the figure.

        Given `ax`, it draws only the curve there.
        """
        from scalegp._plots import plot_calibration, plot_report

        if ax is not None:
            return plot_calibration(self.levels, self.observed, self.n_rows, ax)
        groups = [(g.label, g.coverage, g.standard_error) for g in self._shown_groups()]
        return plot_report(self.levels, self.observed, self.n_rows, self.pit, groups)

    def _shown_groups(self) -> list[Group]:
        """The worst few, without any automatic group that merely holds every row."""
        groups = [g for g in self.groups if g.n_rows < self.n_rows or g.by not in _AUTOMATIC]
        if len(groups) > _MOST_PRINTED:
            return sorted(groups, key=lambda group: group.coverage)[:_MOST_PRINTED]
        return groups

    def _score_lines(self) -> list[str]:
        def score(name: str) -> str:
            return f"{getattr(self, name):.4g} +- {self.standard_errors[name]:.2g}"

        scores = {
            "RMSE": score("rmse"),
            "MAE": score("mae"),
            "R^2": f"{self.r2:.4f}",
            "NLL": score("nll"),
            "CRPS": score("crps"),
            "95% coverage": f"{self.coverage:.1%} +- {self.standard_errors['coverage']:.1%}",
            "95% interval score": score("interval_score"),
        }
        return [f"  {name:<20}{value}" for name, value in scores.items()]

    def _group_lines(self) -> list[str]:
        groups = self._shown_groups()
        note = " (the lowest)" if len(self.groups) > _MOST_PRINTED else ""
        lines = []
        for by in dict.fromkeys(group.by for group in groups):
            lines.append(f"Coverage by {_AUTOMATIC.get(by, by)}{note}")
            lines += [
                f"  {g.coverage:>6.1%} +- {g.standard_error:<6.1%}{g.n_rows:>9,} rows  {g.label}"
                for g in groups
                if g.by == by
            ]
        return lines

    def __repr__(self) -> str:
        title = f"Report on {self.n_rows:,} rows"
        if self.calibrated:
            title += ", with calibrated intervals"
        verdict = textwrap.fill(self.verdict, 90)
        return "\n".join([title, *self._score_lines(), *self._group_lines(), verdict])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassReport:
    """Scores of predicted probabilities. Each is a mean over rows.

    Attributes:
        n_rows: How many rows were scored.
        accuracy: The share whose most probable class is right.
        log_loss: Minus the log of the right class's probability.
        brier: The squared error of the probabilities, summed over the classes; halved for two.
        standard_errors: Of those three, by name.
        confidence: The mean probability of the predicted class.
        predicted: The reliability curve: the mean probability in each bin that has rows. With two
            classes it is that of the second, and with more that of the predicted one.
        observed: How often that class was right.
        counts: The rows in each bin.
        scope: What the rows were, and so what the verdict can speak for.
    """

    n_rows: int
    accuracy: float
    log_loss: float
    brier: float
    standard_errors: dict[str, float]
    confidence: float
    predicted: np.ndarray
    observed: np.ndarray
    counts: np.ndarray
    scope: Scope = ANY_ROWS

    @property
    def verdict(self) -> str:
        """Whether the probabilities can be trusted, and what to do next, in plain words."""
        return " ".join([self._finding(), *self.scope.limits])

    def _finding(self) -> str:
        if self.n_rows < _FEWEST_ROWS:
            return f"Too few rows to judge the probabilities: use at least {_FEWEST_ROWS}."
        facts = f"it is {self.confidence:.1%} sure, and right {self.accuracy:.1%} of the time"
        overconfidence = self.confidence - self.accuracy
        standard_error = np.sqrt(self.confidence * (1 - self.confidence) / self.n_rows)
        if abs(overconfidence) <= max(_SLACK, _STANDARD_ERRORS_BY_CHANCE * standard_error):
            return f"The probabilities match the outcomes on average: {facts}."
        fault = "overconfident" if overconfidence > 0 else "underconfident"
        return f"The model is {fault}: {facts}. Fit more rows like these, or call calibrate."

    def to_dict(self) -> dict[str, Any]:
        """Every score and the verdict, as plain values that JSON can hold."""
        return _plain_values(self)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the reliability curve, on `ax` or a new figure, and return the figure."""
        from scalegp._plots import plot_reliability

        return plot_reliability(self.predicted, self.observed, self.counts, ax)

    def __repr__(self) -> str:
        titles = {"accuracy": "Accuracy", "log_loss": "Log loss", "brier": "Brier score"}
        lines = [f"Report on {self.n_rows:,} rows"]
        for name, title in titles.items():
            score = getattr(self, name)
            lines.append(f"  {title:<14}{score:.4f} +- {self.standard_errors[name]:.2g}")
        lines.append(textwrap.fill(self.verdict, 90))
        return "\n".join(lines)


def score_classes(
    truth: np.ndarray, probabilities: np.ndarray, scope: Scope = ANY_ROWS
) -> ClassReport:
    """From the numbers (n,) of the right classes, and probabilities (n, classes)."""
    n_rows, n_classes = probabilities.shape
    of_truth = probabilities[np.arange(n_rows), truth]
    of_predicted = probabilities.max(1)
    is_right = probabilities.argmax(1) == truth
    brier = np.square(probabilities).sum(1) - 2 * of_truth + 1
    if n_classes == 2:
        brier, stated, happened = brier / 2, probabilities[:, 1], truth == 1
    else:
        stated, happened = of_predicted, is_right

    terms = {"accuracy": is_right, "log_loss": -np.log(of_truth.clip(1e-300)), "brier": brier}
    scores = {name: float(values.mean()) for name, values in terms.items()}
    root_n = max(n_rows - 1, 1) ** 0.5
    standard_errors = {name: float(values.std() / root_n) for name, values in terms.items()}

    bins = (stated * _BINS).astype(int).clip(max=_BINS - 1)
    _, bins = np.unique(bins, return_inverse=True)  # numbered without the empty ones
    counts = np.bincount(bins)
    return ClassReport(
        n_rows=n_rows,
        standard_errors=standard_errors,
        confidence=float(of_predicted.mean()),
        predicted=np.bincount(bins, stated) / counts,
        observed=np.bincount(bins, happened) / counts,
        counts=counts,
        scope=scope,
        **scores,
    )
