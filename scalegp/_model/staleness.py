"""Whether the hyperparameters that `partial_fit` holds still fit the rows that it is given."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.stats import binom

from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.samples import merged_sample
from scalegp._selection.starts import fit_exactly
from scalegp._selection.thresholds import TUNING
from scalegp.backends._exact.posterior import ExactEvidence
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import ObservationModel

# A look costs about as much as adding this many rows, so it waits for enough of them.
_SAMPLE_ROWS = 300
_FEWEST_ROWS = 50
_GROWTH = 0.1
# Sound fits to real data cover 92% or more, so 95% intervals must fall clearly below this.
_LEAST_COVERAGE = 0.9
_BY_CHANCE = 1e-3
# Error bars can hold while the mean is poor, as when a few rows were taken for noise. A fresh fit
# shows that, once the sample has this many times the rows that were learned from.
_TIMES_THE_ROWS = 4
# In nats a row. Error bars half as wide again as they need be cost 0.13; sound fits lose under 0.1.
_CLEAR_GAIN = 0.15

_REMEDY = "partial_fit holds them, so call fit on all the rows, or begin with more of them."


@torch.no_grad()
def _undercoverage(posterior: Posterior, rows: Batch) -> str | None:
    mean, variance = posterior.leave_one_out(rows)
    covered = int(((rows.y - mean).square() <= 1.96**2 * variance).sum())
    if binom.cdf(covered, len(rows.y), _LEAST_COVERAGE) > _BY_CHANCE:
        return None
    return f"95% intervals cover {covered / len(rows.y):.0%} of them"


def _poor_evidence(posterior: Posterior, rows: Batch, kernel: Any, noise: Any) -> str | None:
    held = posterior.prior
    problem = Problem(
        rows=ArrayRows.of(rows),
        scaling=held.scaling,
        trend=held.trend,
        observations=ObservationModel(Gaussian(), held.scaling.target),
        tuning=TUNING,
        kernel=kernel,
        noise=noise,
    )
    fresh = problem.bind(problem.given_kernel)
    fit_exactly(fresh, problem)
    overfitting = fresh.vector(len(rows.y)).size  # as in Akaike's criterion
    of_fresh, of_held = (ExactEvidence(prior, rows).value() for prior in (fresh, held))
    gain = (of_fresh - overfitting - of_held) / len(rows.y)
    if gain < _CLEAR_GAIN:
        return None
    return f"a fresh fit raises their log evidence by {gain:.2g} a row"


@dataclass(frozen=True)
class Watch:
    """Keeps a sample of the rows added since its last look, in internal units.

    Attributes:
        learned_from: How many rows the hyperparameters were learned from, or last confirmed on.
        looked_at: How many rows there were at the last look.
    """

    learned_from: int
    looked_at: int
    recent: Batch | None = None

    def state(self) -> dict[str, int]:
        """Without the sample, as a file of inducing points must not give rows away."""
        return {"learned_from": self.learned_from, "looked_at": self.looked_at}

    @classmethod
    def restore(cls, state: dict[str, int]) -> "Watch":
        return cls(state["learned_from"], state["looked_at"])

    def after(
        self, added: Rows, posterior: Posterior, kept: Batch, kernel: Any, noise: Any
    ) -> tuple["Watch | None", str | None]:
        """The next watch; or None, and what to warn of.

        `posterior` includes the `added` rows, and `kept` is a sample of all its rows. `kernel`
        and `noise` are the user's arguments.
        """
        unseen = posterior.count - self.looked_at
        if self.recent is None:
            recent = added.sample(_SAMPLE_ROWS, posterior.count)
        else:
            recent = merged_sample(self.recent, unseen - added.count, added, _SAMPLE_ROWS)
        if unseen < max(_FEWEST_ROWS, _GROWTH * self.looked_at):
            return replace(self, recent=recent), None
        fault = _undercoverage(posterior, recent)
        learned_from = self.learned_from
        if fault is None and min(posterior.count, _SAMPLE_ROWS) >= _TIMES_THE_ROWS * learned_from:
            sample = ArrayRows.of(kept).sample(_SAMPLE_ROWS, posterior.count)
            fault = _poor_evidence(posterior, sample, kernel, noise)
            learned_from = len(sample.y)
        if fault is None:
            return Watch(learned_from, posterior.count), None
        return None, f"The hyperparameters no longer fit the new rows: {fault}. {_REMEDY}"
