"""The report on a classifier: accuracy, and whether its probabilities can be trusted."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._calibration.report import plain_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BINS, _FEWEST_ROWS = 10, 30
# A smaller gap between confidence and accuracy does not matter, however many rows prove it.
_SLACK = 0.03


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
        gap = self.confidence - self.accuracy
        chance = np.sqrt(self.confidence * (1 - self.confidence) / self.n_rows)
        if abs(gap) <= max(_SLACK, 2.5 * chance):
            return f"The probabilities match the outcomes on average: {facts}."
        return (
            f"The model is {'over' if gap > 0 else 'under'}confident: {facts}. Fit more rows like "
            "these, or wrap it in scikit-learn's CalibratedClassifierCV."
        )

    def to_dict(self) -> dict[str, Any]:
        """Every score and the verdict, as plain values that JSON can hold."""
        return plain_values(self)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the reliability curve, on `ax` or a new figure, and return the figure."""
        from scalegp._plots.calibration import plot_reliability

        return plot_reliability(self.predicted, self.observed, self.counts, ax)

    def __repr__(self) -> str:
        titles = {"accuracy": "Accuracy", "log_loss": "Log loss", "brier": "Brier score"}
        lines = [
            f"  {title:<14}{getattr(self, name):.4f} +- {self.standard_errors[name]:.2g}"
            for name, title in titles.items()
        ]
        return "\n".join(
            [f"Report on {self.n_rows:,} rows", *lines, textwrap.fill(self.verdict, 90)]
        )


def score_classes(truth: np.ndarray, probabilities: np.ndarray) -> ClassReport:
    """From the numbers (n,) of the right classes, and probabilities (n, classes)."""
    count, classes = probabilities.shape
    right, top = probabilities[np.arange(count), truth], probabilities.max(1)
    squared = np.square(probabilities).sum(1) - 2 * right + 1
    terms = {
        "accuracy": probabilities.argmax(1) == truth,
        "log_loss": -np.log(right.clip(1e-300)),
        "brier": squared / 2 if classes == 2 else squared,
    }
    stated, happened = (probabilities[:, 1], truth) if classes == 2 else (top, terms["accuracy"])
    bins = np.unique((stated * _BINS).astype(int).clip(max=_BINS - 1), return_inverse=True)[1]
    counts = np.bincount(bins)
    return ClassReport(
        n_rows=count,
        standard_errors={k: float(v.std() / max(count - 1, 1) ** 0.5) for k, v in terms.items()},
        confidence=float(top.mean()),
        predicted=np.bincount(bins, stated) / counts,
        observed=np.bincount(bins, happened) / counts,
        counts=counts,
        **{name: float(values.mean()) for name, values in terms.items()},
    )
