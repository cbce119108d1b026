"""What every backend's posterior answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._evaluation.folds import Folds
from scalegp._numerics.optimize import Trace
from scalegp.backends._prior import Prior

# Fixed draws of the latent function: (q, d) to (q, n_samples), differentiably.
Paths = Callable[[Tensor], Tensor]
# The means of several targets: (q, d) to (q, c), differentiably.
Means = Callable[[Tensor], Tensor]
# Tensors and plain numbers, by name.
State = dict[str, Any]
NOT_TRAINING_ROWS = (
    "These are not the training rows, so they cannot be left out. For held-out rows, use evaluate."
)


class Posterior(ABC):
    """An immutable posterior over the latent function, trend included, in internal units.

    Inputs are (..., q, d), and results are differentiable in them.

    Attributes:
        count: How many rows it is conditioned on.
        coefficients: The trend's estimated coefficients.
        log_evidence: At those coefficients; or the backend's bound on it.
        jitter: The variance that had to be added to the noise of the training rows.
        trace: How conditioning went, if it had to iterate.
    """

    prior: Prior
    count: int
    coefficients: Tensor
    log_evidence: float
    jitter: float = 0.0
    trace: Trace | None = None

    @property
    @abstractmethod
    def width(self) -> int:
        """How many numbers one query point needs at a time, which sets the size of chunks."""

    @abstractmethod
    def mean(self, X: Tensor) -> Tensor:
        """The mean (..., q)."""

    @abstractmethod
    def marginals(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance (..., q). Rounding may leave the variance just below 0."""

    def quick_marginals(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The same for a few points (q, d) in NumPy, where there is such a shortcut."""
        return None

    def marginals_beside(self, others: Sequence["Posterior"], X: Tensor) -> tuple[Tensor, Tensor]:
        """Its own and those of others with the same prior and settings, (q, C), at X (q, d)."""
        means, variances = zip(*(each.marginals(X) for each in (self, *others)), strict=True)
        return torch.stack(means, -1), torch.stack(variances, -1).clamp_min(0)

    @abstractmethod
    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and covariance (..., q, q)."""

    @abstractmethod
    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The means and variances (q, 1 + t) of the trend and of the kernel's t summands.

        X is (q, d). The means add up to `mean`.
        """

    @abstractmethod
    def paths(self, n_samples: int, rng: np.random.Generator) -> Paths: ...

    @property
    def training_rows(self) -> Batch | None:
        """The rows, in the order in which they were given, if it keeps them."""
        return None

    def some_rows(self, count: int) -> Batch | None:
        """From `count` to twice as many of those, from all over; or all if they are fewer."""
        rows = self.training_rows
        return rows and rows.spread(count)

    @abstractmethod
    def leave_one_out(self, rows: Batch | None) -> tuple[Tensor, Tensor]:
        """The mean and variance (n,) of each observation, given all the others.

        `rows` are some of the training rows; None stands for `training_rows`.
        """

    def without(self, is_held: np.ndarray) -> tuple[Tensor, Tensor]:
        """The latent mean and variance (n,) at each row, from the others but those that are held.

        It must keep its rows. Those that are not held may be predicted roughly.
        """
        rows = self.training_rows
        assert rows is not None
        held, kept = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        rest = rows.take(kept)
        posterior = self.given(rest)
        mean, variance = rows.y.clone(), rows.y.clone()
        mean[kept], variance[kept] = posterior.leave_one_out(None)
        variance[kept] -= self.prior.noise_of(rest)
        mean[held], variance[held] = posterior.marginals(rows.X[held])
        return mean, variance

    @abstractmethod
    def coefficient_covariance(self) -> Tensor:
        """Of the trend's coefficients, (p, p)."""

    def means_for(self, rows: Batch, Y: Tensor) -> Means:
        """The means if each column of Y (n, c) had been y. For a prior whose mean is known.

        `rows` are all the training rows, in the order given.
        """
        raise NotImplementedError

    @abstractmethod
    def given(self, data: Batch) -> "Posterior":
        """With the same prior and settings, given these rows instead."""

    @abstractmethod
    def held_out(self, data: Batch, folds: Folds, predicted: np.ndarray) -> tuple[Tensor, Tensor]:
        """The latent mean and variance (q,) at some training rows, each without those it bars.

        `data` are all the training rows, and are `training_rows` if it keeps those. `folds` and the
        sorted positions `predicted` (q,) refer to them. The trend is estimated anew for each fold.
        """

    @abstractmethod
    def update(self, rows: Rows) -> "Posterior":
        """The posterior given `rows` as well, with the same prior."""

    @abstractmethod
    def state(self) -> State:
        """What `Backend._restore` rebuilds it from."""

    def settings(self) -> dict[str, int]:
        """The backend's settings that are capped by the number of rows, as they now stand."""
        return {}

    @property
    def has_finite_rank(self) -> bool:
        """Whether all its variance is that of a few weights, which many rows can use up."""
        return False

    def evidence_gap(self) -> float | None:
        """How far the exact GP's log evidence can lie above `log_evidence`, if that is known."""
        return None
