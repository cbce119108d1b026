"""The report on a classifier: accuracy, and whether its probabilities can be trusted.

    log loss = -log p_t,      Brier score = sum_c (p_c - [c = t])^2      (Brier, 1950)

for a row with probabilities p and true class t.
"""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._evaluation.report import plain_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BINS = 10
_FEWEST_ROWS = 30
# Confidence and accuracy may differ by this much, however many rows prove it.
_SLACK = 0.03
_STANDARD_ERRORS_BY_CHANCE = 2.5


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

    @property
    def verdict(self) -> str:
        """Whether the probabilities can be trusted, and what to do next, in plain words."""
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
        return plain_values(self)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the reliability curve, on `ax` or a new figure, and return the figure."""
        from scalegp._plots.calibration import plot_reliability

        return plot_reliability(self.predicted, self.observed, self.counts, ax)

    def __repr__(self) -> str:
        titles = {"accuracy": "Accuracy", "log_loss": "Log loss", "brier": "Brier score"}
        lines = [f"Report on {self.n_rows:,} rows"]
        for name, title in titles.items():
            score = getattr(self, name)
            lines.append(f"  {title:<14}{score:.4f} +- {self.standard_errors[name]:.2g}")
        lines.append(textwrap.fill(self.verdict, 90))
        return "\n".join(lines)


def score_classes(truth: np.ndarray, probabilities: np.ndarray) -> ClassReport:
    """From the numbers (n,) of the right classes, and probabilities (n, classes)."""
    n_rows, n_classes = probabilities.shape
    of_truth = probabilities[np.arange(n_rows), truth]
    of_predicted = probabilities.max(1)
    is_right = probabilities.argmax(1) == truth
    brier = np.square(probabilities).sum(1) - 2 * of_truth + 1
    if n_classes == 2:
        brier = brier / 2
        stated = probabilities[:, 1]
        happened = truth == 1
    else:
        stated = of_predicted
        happened = is_right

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
        **scores,
    )
