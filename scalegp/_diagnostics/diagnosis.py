"""`scalegp.diagnose`."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scalegp._data import arrays
from scalegp._diagnostics import checks
from scalegp._estimator.regressor import GPRegressor, require_regressor
from scalegp._runtime import arguments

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

    findings: dict[str, checks.Finding]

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


def diagnose(gp: GPRegressor, X: Any, y: Any, *, random_state: Any = 0) -> Diagnosis:
    """Is the kernel sensible, and is the approximation big enough?

    It refits copies of the model to samples of the training rows X (n, d) and y (n,), with the
    hyperparameters held, and leaves the model as it is.
    """
    require_regressor(gp, "diagnose")
    X = gp._inputs(X)
    y = arrays.check_target(y, len(X))
    if len(y) < _FEWEST_ROWS:
        raise ValueError(f"diagnose needs at least {_FEWEST_ROWS} rows, and there are {len(y)}.")
    subject = checks.Subject(gp, X, y, arguments.draw_seed(random_state))
    findings = checks.check_fill_values(gp, X, y) | checks.check_kernel(subject)
    if gp.backend_._size is not None and gp._predictor.likelihood == "gaussian":
        findings |= checks.check_against_exact(subject) | checks.check_bounds(subject)
    return Diagnosis(findings | checks.check_size(subject))
