"""`scalegp.diagnose`."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._data.arrays import check_target
from scalegp._data.extent import Extent
from scalegp._data.opening import rows_as_fitted
from scalegp._data.rows import ArrayRows
from scalegp._diagnostics.approximation_checks import check_against_exact, check_bounds, check_size
from scalegp._diagnostics.kernel_checks import check_kernel
from scalegp._diagnostics.subject import Finding, Subject
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fit_warnings import fill_value_warnings
from scalegp._model.fitted import FittedModel
from scalegp._runtime.arguments import draw_seed
from scalegp.backends._problem import SAMPLE_ROWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it, or plot it.

    Attributes:
        findings: By topic, each with `ok`, a `text` and a dict of `numbers`. The topics are those
            that apply of "fill values", "length scales", "spectrum", "against exact",
            "starvation", "bounds", "seeds" and "size".
    """

    findings: dict[str, Finding]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(finding.ok for finding in self.findings.values())

    def plot(self) -> "Figure":
        """Draw the correlations, the spectrum, the match with the exact GP, and the sweep."""
        from scalegp._plots.diagnosis import plot_diagnosis

        return plot_diagnosis({topic: found.numbers for topic, found in self.findings.items()})

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(
                finding.text,
                100,
                initial_indent=f"{'ok' if finding.ok else 'CHECK':<7}{topic:<15}",
                subsequent_indent=" " * 22,
            )
            for topic, finding in self.findings.items()
        )


def _check_fill_values(model: FittedModel, X: np.ndarray, y: np.ndarray) -> dict[str, Finding]:
    rows = ArrayRows(X, y) if model.warp is None else ArrayRows(X, y).mapped(model.warp)
    extent = Extent.of(rows, geographic=False)
    texts = fill_value_warnings(model, rows, rows.sample(SAMPLE_ROWS, 0), extent)
    return {"fill values": Finding(False, " ".join(texts), {})} if texts else {}


def diagnose(gp: GPRegressor, X: Any, y: Any, *, random_state: Any = 0) -> Diagnosis:
    """Is the kernel sensible, and is the approximation big enough?

    It refits copies of the model to samples of the training rows X (n, d) and y (n,), with the
    hyperparameters held, and leaves the model as it is.
    """
    model = fitted_model(gp, "diagnose")
    if model.has_exposure:
        raise ValueError("diagnose refits the rows without their exposure. Use loo() instead.")
    rows = rows_as_fitted(model.schema, X, y, {}) if model.schema.encoding else None
    X = model.filled(model.schema.inputs(X) if rows is None else rows.load().X.numpy())
    y = check_target(y, len(X))
    if len(y) < _FEWEST_ROWS:
        raise ValueError(f"diagnose needs at least {_FEWEST_ROWS} rows, and there are {len(y)}.")
    subject = Subject(gp, X, y, draw_seed(random_state))
    findings = _check_fill_values(model, X, y) | check_kernel(subject)
    approximates = model.backend._size is not None
    if approximates and model.likelihood._conjugate:
        findings |= check_against_exact(subject) | check_bounds(subject)
    return Diagnosis(findings | check_size(subject))
