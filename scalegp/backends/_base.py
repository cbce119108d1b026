"""What every backend does: check a problem, learn a prior, and condition it on the rows.

`_selection/fitting.py` takes a backend through these steps, and finds the start in between.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator

from scalegp._numerics.optimize import Trace
from scalegp._runtime.progress import Tick
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem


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


class Backend(BaseEstimator, ABC):
    """The settings of one method of inference."""

    name: ClassVar[str]
    # It only records what a fit chose. The error bars are made above the backends.
    error_bars: str | None = None
    # Whether it has a variational solver of its own for likelihoods that are not Gaussian.
    _variational: ClassVar[bool] = False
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
