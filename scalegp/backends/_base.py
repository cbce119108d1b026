"""What every backend does, and what its posterior answers.

A backend checks a problem, learns a prior, and conditions it on the rows. `_search/fitting.py`
takes it through these steps. Each estimates the trend's coefficients by generalised least squares.
For `y ~ N(H beta, C)` and any W with `W'W = C^-1` (Rasmussen and Williams, 2006, section 2.7):

    F F' = (W H)'(W H),      beta = (F F')^-1 (W H)'(W y),      misfit = |W (y - H beta)|^2
    log evidence = -(misfit + log det C + n log 2 pi) / 2

Integrating beta out under a flat prior subtracts `log det F` (REML; Harville, 1974). A normal prior
on beta enters as a few more rows of `W [H, y]`, and the same subtraction integrates it out.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._numerics.linalg import cholesky, solve_lower, solve_lower_transposed
from scalegp._numerics.optimize import Trace
from scalegp._runtime.progress import Tick
from scalegp._table.rows import Batch, Rows
from scalegp._table.trend import Trend
from scalegp._validation.folds import Folds
from scalegp.backends._problem import Prior, Problem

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

    def marginals_beside(self, others: Sequence[Self], X: Tensor) -> tuple[Tensor, Tensor]:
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

    def without(self, folds: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        """For each mask, the latent mean and variance (n,) at each row from the unmasked others.

        It must keep its rows. Those that are not masked may be predicted roughly.
        """
        raise NotImplementedError

    def n_independent_errors(self) -> float:
        """How many independent errors its leave-one-out errors are worth."""
        return self.count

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
        """The latent mean and variance (q,) at some training rows, each without those excluded.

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


def trend_and_target(prior: Prior, data: Batch) -> Tensor:
    """The columns `[H, y]`, (n, p + 1)."""
    return torch.cat([prior.trend(data.X), data.y[:, None]], 1)


def log_density(misfit: float, log_determinant: float, n_rows: float) -> float:
    """Of a normal vector, from its squared whitened residual and its covariance's determinant."""
    return -float(misfit + log_determinant + n_rows * math.log(2 * math.pi)) / 2


@dataclass(frozen=True)
class TrendEstimate:
    """In internal units.

    Attributes:
        trend_factor: F, (p, p), a lower-triangular root of the coefficients' precision.
        coefficients: beta, (p,).
        log_evidence: At those coefficients.
    """

    trend_factor: Tensor
    coefficients: Tensor
    log_evidence: float

    @property
    def restricted(self) -> float:
        """The log evidence with the trend integrated out."""
        return self.log_evidence - float(self.trend_factor.diagonal().abs().log().sum())

    def reported(self, trend: Trend) -> float:
        """A posterior's log evidence. A flat prior has no scale, so it cannot be integrated out."""
        return self.restricted if trend.has_prior else self.log_evidence


def from_gram(trend: Trend, gram: Tensor, log_determinant: float, n_rows: float) -> TrendEstimate:
    """From the gram matrix (p + 1, p + 1) of `W [H, y]`, where the columns were never kept."""
    prior_rows = trend.prior_rows(gram)
    precision = (gram + prior_rows.T @ prior_rows)[:-1, :-1]
    factor = cholesky(precision)[0] if len(precision) > 0 else precision
    along = solve_lower(factor, gram[:-1, -1:])[:, 0]
    misfit = float(gram[-1, -1] - along.square().sum())
    coefficients = solve_lower_transposed(factor, along[:, None])[:, 0]
    return TrendEstimate(factor, coefficients, log_density(misfit, log_determinant, n_rows))


@dataclass(frozen=True)
class Learned:
    """What learning hands to conditioning.

    Attributes:
        prior: At its best values.
        backend: The settings, with anything that was learned, such as inducing points.
        state: Whatever else saves conditioning some work.
    """

    prior: Prior
    backend: "Backend"
    trace: Trace = field(default_factory=Trace)
    state: State = field(default_factory=dict)


class Learner(ABC):
    """Maximises one backend's objective on one problem. `tick` counts its steps."""

    # Whether that objective is the exact evidence.
    is_exact: ClassVar[bool] = False

    def __init__(self, problem: Problem, tick: Tick) -> None:
        self.problem = problem
        self.tick = tick

    def bind(self, kernel: Any) -> Prior:
        """A prior at its starting values, within what this backend can learn."""
        return self.problem.bind(kernel)

    def is_slow(self, prior: Prior) -> bool:
        """Whether each step costs so much that a pilot fit to a few rows should come first."""
        return True

    def start_score(self, prior: Prior) -> Callable[[], float] | None:
        """The objective at the prior's current values, if it is fit to compare starts by."""
        return None

    @abstractmethod
    def learn(self, prior: Prior) -> Learned:
        """Move the prior from its current values to the nearest maximum."""


@dataclass(kw_only=True, eq=False, repr=False)
class Backend(BaseEstimator, ABC):
    """The settings of one method of inference. They are fields, which scikit-learn shows."""

    name: ClassVar[str]
    # These only record what a fit chose. The error bars are made above the backends.
    error_bars: str | None = None
    stretch: float = 1.0
    # Whether it holds every row in memory, and so can follow the finest detail in them.
    _keeps_rows: ClassVar[bool] = False
    # Whether it can solve for several outputs that depend on each other.
    _joins_outputs: ClassVar[bool] = True
    # Whether its posterior can lie on a GPU.
    _takes_gpu: ClassVar[bool] = True
    # The setting that says how good the approximation is. Only an exact method has none.
    _size: ClassVar[str | None] = None

    @property
    def _pooling(self) -> str | float:
        """Which rows to pool, as for `Vecchia`. Sums over the rows have no need of it."""
        return "none"

    def _refusal(self, problem: Problem) -> str | None:
        """Why this method cannot fit such a model, or None if it can."""
        return None

    def _with_own_kernel(self, problem: Problem) -> Problem:
        """The problem with the kernel that these settings bring, if they bring one."""
        return problem

    def _for_sites(self) -> "Backend":
        """The settings that solve for the Gaussian sites of another likelihood."""
        return self

    @abstractmethod
    def _check(self, problem: Problem) -> None:
        """Raise if the settings are wrong, or if the fit would not find room in memory."""

    def _adapt(self, problem: Problem) -> tuple[Problem, list[str]]:
        """The nearest problem that this method can solve, and a warning for each change."""
        return problem, []

    @abstractmethod
    def _learner(self, problem: Problem, tick: Tick) -> Learner: ...

    @abstractmethod
    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        """The posterior given all the rows. It may put a last touch to a free noise."""

    @abstractmethod
    def _restore(self, prior: Prior, state: State) -> Posterior:
        """The posterior whose `state()` this was."""

    def _changed(self, **settings: object) -> Self:
        changed = copy.deepcopy(self)
        changed.__dict__.update(settings)
        return changed

    def _resized(self, size: int) -> Self:
        """These settings, with a fresh approximation of this size."""
        return self._changed(**{str(self._size): size})

    def _require_counts(self, *names: str, optional: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            if optional and value is None:
                continue
            is_whole = isinstance(value, Integral) and not isinstance(value, bool)
            if not (is_whole and value >= 1):
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be a whole number of at least 1, "
                    f"not {value!r}."
                )

    def _require_rates(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) <= 1:
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be above 0 and at most 1, not {value!r}."
                )
