"""Whether the hyperparameters that `partial_fit` holds still fit the rows that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from scipy.stats import binom

from scalegp._model.preparation import problem_like
from scalegp._search.starts import fit_exactly
from scalegp._table.rows import ArrayRows, Batch, Rows, merged_sample
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._problem import SAMPLE_ROWS, Prior
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.likelihoods import Gaussian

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


def _undercoverage(n_covered: int, n_rows: int) -> str | None:
    if binom.cdf(n_covered, n_rows, _LEAST_COVERAGE) > _BY_CHANCE:
        return None
    return f"95% intervals cover {n_covered / n_rows:.0%} of them"


def _poor_evidence(held: Prior, rows: Batch, kernel: Any, noise: Any) -> str | None:
    problem = problem_like(held, rows, Gaussian(), kernel=kernel, noise=noise)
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

    def after(
        self,
        added: Rows,
        pseudo: PseudoObservations,
        n_covered: Callable[[Batch], int],
        kernel: Any,
        noise: Any,
    ) -> tuple["Watch | None", str | None]:
        """The next watch; or None, and what to warn of.

        `pseudo` includes the `added` rows. `n_covered` counts the training rows that lie in their
        leave-one-out 95% intervals. `kernel` and `noise` are the user's arguments.
        """
        count = pseudo.count
        unseen = count - self.looked_at
        if self.recent is None:
            recent = added.sample(_SAMPLE_ROWS, count)
        else:
            recent = merged_sample(self.recent, unseen - added.count, added, _SAMPLE_ROWS)
        if unseen < max(_FEWEST_ROWS, _GROWTH * self.looked_at):
            return replace(self, recent=recent), None
        fault = _undercoverage(n_covered(recent), len(recent.y))
        learned_from = self.learned_from
        if fault is None and min(count, _SAMPLE_ROWS) >= _TIMES_THE_ROWS * learned_from:
            if not pseudo.is_gaussian:
                few = f"only {learned_from} of these {count:,} rows"
                return None, f"The hyperparameters were learned from {few}. {_REMEDY}"
            kept = pseudo.some_rows(SAMPLE_ROWS) or added.sample(SAMPLE_ROWS, 0)
            sample = ArrayRows.of(kept).sample(_SAMPLE_ROWS, count)
            fault = _poor_evidence(pseudo.prior, sample, kernel, noise)
            learned_from = len(sample.y)
        if fault is None:
            return Watch(learned_from, count), None
        return None, f"The hyperparameters no longer fit the new rows: {fault}. {_REMEDY}"
