"""What every likelihood `p(y | f)` answers.

A `Likelihood` holds plain parameter values, like a kernel, and works in the user's units. Its one
`_log_density` serves both solvers, through the two averages of `_quadrature.py`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator

from scalegp._numerics.parameters import Parameter
from scalegp._runtime.arguments import is_number
from scalegp._table.rows import Batch, Extras, Rows
from scalegp._table.scaling import TargetTransform
from scalegp.likelihoods._predictive import PerRow, Predictive
from scalegp.likelihoods._quadrature import Average, LogLikelihood, Normal, expectation

# Of a log rate. Rows that show more outweigh the prior on the kernel, as they are many.
_TREND_VARIANCE = 6.0
_KERNEL_VARIANCE = 2.0
# How far a pseudo-observation may lie beyond the tilted mean, in internal units.
_FARTHEST_SITE = 4.0


class Outcomes(NamedTuple):
    """What was observed of n rows: these fields of a `Batch`, in NumPy and in the user's units."""

    y: np.ndarray
    noise_var: np.ndarray
    exposure: np.ndarray
    censored: np.ndarray

    @classmethod
    def of(cls, rows: Batch) -> "Outcomes":
        return cls(*(rows.filled(name).cpu().numpy() for name in cls._fields))

    @classmethod
    def plain(cls, y: np.ndarray, exposure: np.ndarray | float = 1.0) -> "Outcomes":
        return cls(y, np.zeros(len(y)), np.ones(len(y)) * exposure, np.zeros(len(y)))

    def take(self, index: slice | np.ndarray) -> "Outcomes":
        return Outcomes(*(values[index] for values in self))


@dataclass(frozen=True)
class TrainingTargets:
    """What a likelihood may look at when it binds itself.

    Attributes:
        rows: All the rows, in the user's units.
        sample: A random part of them.
        standardised: The transform that gives y a mean of 0 and a variance of 1.
        mean_known: Whether the centre of that transform is the user's own mean, and must stay.
        learn: Whether parameters that were given, and are not `fixed`, are to be learned.
    """

    rows: Rows
    sample: Batch
    standardised: TargetTransform
    mean_known: bool
    learn: bool


class LinkPrior(NamedTuple):
    """What is plausible for a latent function behind a link, as variances in internal units.

    A count of 0, or a class, bounds its latent value on one side only. The evidence alone would let
    the other side run off, and under a log link the mean `exp(m + v / 2)` with it.

    Attributes:
        trend_variance: Of the trend at any one level, or at a typical row.
        kernel_variance: The scale of a half-normal prior on `k(x, x)`.
    """

    trend_variance: float = 100.0
    kernel_variance: float = np.inf

    @classmethod
    def for_log_link(cls, log_rates: np.ndarray) -> "LinkPrior":
        """The trend is within a factor of about 10, or more if the rows above 0 (n,) vary more."""
        seen = float(log_rates.var()) if len(log_rates) else 0.0
        return cls(trend_variance=_TREND_VARIANCE + seen, kernel_variance=_KERNEL_VARIANCE)


class Range(NamedTuple):
    """Of a likelihood's parameter: its start, the range that is searched, and what is allowed."""

    start: float
    least: float
    most: float
    above: float = 0.0
    below: float = np.inf


class Likelihood(BaseEstimator, ABC):
    """The distribution of an observation y, given the latent function f at its input.

    In its methods, y, f and `size` broadcast. A row's size is its exposure, or its whole noise.
    """

    name: ClassVar[str]
    # Whether a Gaussian prior gives a Gaussian posterior, so that every backend can solve it.
    _conjugate: ClassVar[bool] = False
    # Whether the model's `noise` and the rows' `noise_var` mean anything.
    _has_noise: ClassVar[bool] = True
    # Whether the mean of y is f itself.
    _identity_link: ClassVar[bool] = True
    # Whether outliers are expected. The log density is then not concave in f.
    _heavy_tailed: ClassVar[bool] = False
    # Whether backend="svgp" takes its own solver even for rows that make just one batch.
    _prefers_minibatches: ClassVar[bool] = False
    # Whether each row has an exposure.
    _takes_exposure: ClassVar[bool] = False
    # Its own parameters, by the names of its arguments.
    _parameters: ClassVar[dict[str, Range]] = {}
    # Those that keep their given values.
    fixed: str | tuple[str, ...] = ()

    @property
    def _n_functions(self) -> int:
        """How many latent functions it has."""
        return 1

    @abstractmethod
    def _log_density(self, y: np.ndarray, f: np.ndarray, size: np.ndarray) -> np.ndarray:
        """`log p(y | f)`, with its constants."""

    def _log_tail(self, y: np.ndarray, f: np.ndarray, size: np.ndarray, side: int) -> np.ndarray:
        """The log chance of a value of at most y, for the side -1, or of at least y, for 1."""
        raise ValueError(f"{self.name} has only a density, so it cannot take censored rows.")

    def _size(self, outcomes: Outcomes, noise: float) -> np.ndarray:
        return noise + outcomes.noise_var if self._has_noise else outcomes.exposure

    def _rough_latent(self, outcomes: Outcomes) -> np.ndarray | None:
        """About each row's latent value (n,), if one row can tell it."""
        return outcomes.y if self._identity_link else None

    def _log_likelihood(self, outcomes: Outcomes, noise: float) -> LogLikelihood:
        """Of each row: its density, or if it is censored, the chance of its tail."""
        y, size = outcomes.y[:, None], self._size(outcomes, noise)[:, None]

        def at(f: np.ndarray) -> np.ndarray:
            values = self._log_density(y, f, size)
            for side in (-1, 1):
                if (rows := outcomes.censored == side).any():
                    values[rows] = self._log_tail(y[rows], f[rows], size[rows], side)
            return values

        return at

    def _expectation(self, outcomes: Outcomes, latent: Normal, noise: float) -> Average:
        """`E log p(y | f)`."""
        return expectation(self._log_likelihood(outcomes, noise), latent)

    @abstractmethod
    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Average:
        """`log E p(y | f)`. For Gaussian noise the cavity is that of the noisy value."""

    def _pseudo_observations(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        """Gaussian observations of the latent values, from which a fit starts. They lack any noise.

        These are the sites of cavities at the overall level, as the log of a 0 would overshoot.
        """
        unit = np.full(len(outcomes.y), target.variance_unit)
        _, slope, curvature = self._tilt(outcomes, Normal(target.centre + 0 * unit, unit), 0.0)
        # Where the log density is all but straight, a site would lie absurdly far out.
        shift = np.abs(slope) * target.scale
        least = np.maximum(shift / (shift + _FARTHEST_SITE), 1e-3)
        curvature = (curvature * unit).clip(least, 1 - 1e-12) / unit
        return Normal(target.centre + slope / curvature, 1 / curvature - unit)

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: PerRow, exposure: PerRow
    ) -> Predictive:
        """The distribution of new observations, given the latent moments (n,).

        `noise` is the whole of it: the model's and any `noise_var`.
        """
        raise TypeError(f"The observations of {type(self).__name__} are not numbers.")

    @abstractmethod
    def _bind(self, targets: TrainingTargets) -> "ObservationModel": ...

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        """Raise if the model's `noise`, or a `noise_var`, makes no sense for it."""

    def _check_extras(self, extras: Extras) -> None:
        """Raise if the rows have one that means nothing to it."""
        self._check_noise(None, "noise_var" in extras)
        if "exposure" in extras and not self._takes_exposure:
            raise ValueError(
                f'exposure= multiplies a rate, which likelihood="{self.name}" does not have. For '
                'counts use likelihood="poisson" or "negative_binomial".'
            )

    def _check_targets(self, rows: Batch) -> None:
        """Raise unless it can give the target of every row."""

    def _free_parameters(self, learn: bool) -> list[str]:
        """Check its own parameters, and name those to learn. Missing ones always are."""
        kind = type(self).__name__
        fixed = [self.fixed] if isinstance(self.fixed, str) else list(self.fixed or ())
        if set(fixed) - set(self._parameters):
            known = " and ".join(f'"{name}"' for name in self._parameters)
            only = "only parameter is" if len(self._parameters) == 1 else "parameters are"
            raise ValueError(f"{kind} has {fixed} in fixed=, but its {only} {known}.")
        free = []
        for name, allowed in self._parameters.items():
            value = getattr(self, name)
            if value is None and name in fixed:
                raise ValueError(
                    f"{kind}'s {name} is fixed, but not given. Give it, as in "
                    f"{kind}({name}={allowed.start:g})."
                )
            is_allowed = is_number(value) and allowed.above < value < allowed.below
            if value is not None and not is_allowed:
                upper = f" and below {allowed.below:g}" if allowed.below < np.inf else ""
                raise ValueError(
                    f"{kind}'s {name} must be a number above {allowed.above:g}{upper}, or None to "
                    f"learn it, not {value!r}."
                )
            if value is None or (learn and name not in fixed):
                free.append(name)
        return free

    def _first_parameters(self, outcomes: Outcomes) -> dict[str, float]:
        """Where those that are missing start."""
        return {name: allowed.start for name, allowed in self._parameters.items()}

    def _started(self, outcomes: Outcomes) -> Self:
        """A copy in which every parameter has a value."""
        first = self._first_parameters(outcomes)
        return self._changed(**{name: first[name] for name in first if getattr(self, name) is None})

    def _changed(self, **values: float) -> Self:
        return type(self)(**self.get_params() | values)

    def _stepped(self, values: dict[str, float], typical_y: float) -> Self:
        """The same for a learner, whose `values` must move alike in any unit of y."""
        return self._changed(**values)

    def _value(self, name: str) -> float:
        """Of a parameter that has one by now."""
        return float(getattr(self, name))

    @abstractmethod
    def _in_words(self, noise: float) -> str:
        """For a model's summary."""

    def _attributes(self) -> dict[str, float]:
        """Its fitted parameters, by the names under which the estimator shows them."""
        return {}


@dataclass(eq=False)
class ObservationModel:
    """A likelihood bound to one data set. SVGP has a subclass that learns its parameters.

    Attributes:
        target: The transform of y that suits the latent function.
        link_prior: None if y is the latent function plus noise.
    """

    likelihood: Likelihood
    target: TargetTransform
    link_prior: LinkPrior | None = None

    def parameters(self) -> list[Parameter]:
        return []

    def describe(self) -> Likelihood:
        """A new likelihood that holds the current parameters."""
        return self.likelihood._changed()

    def as_gaussian(self, batch: Batch) -> Batch:
        """Rows to which a fit with Gaussian noise would find similar length scales."""
        return batch
