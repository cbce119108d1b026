"""What every likelihood `p(y | f)` answers.

A `Likelihood` is plain numbers, like a kernel. Binding it to the training rows gives an
`ObservationModel`, which holds torch parameters and works in internal units.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import Parameter
from scalegp._runtime.arguments import is_number
from scalegp.likelihoods._predictive import Predictive
from scalegp.likelihoods._quadrature import Expectation
from scalegp.likelihoods._tilted import Normal, Outcomes, Tilt

# Of a log rate. Rows that show more outweigh the prior on the kernel, as they are many.
_TREND_VARIANCE = 6.0
_KERNEL_VARIANCE = 2.0


@dataclass(frozen=True)
class TrainingTargets:
    """What a likelihood may look at when it binds itself.

    Attributes:
        rows: All the rows, in the user's units.
        sample: A random part of them.
        standardised: The transform that gives y a mean of 0 and a variance of 1.
        mean_known: Whether the centre of that transform is the user's own mean, and must stay.
        learn: Whether numbers that were given, and are not `fixed`, are to be learned.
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


class Number(NamedTuple):
    """One of a likelihood's own: its start, the range that is searched, and what is allowed."""

    start: float
    least: float
    most: float
    above: float = 0.0
    below: float = np.inf


class Likelihood(BaseEstimator, ABC):
    """The law of an observation y, given the latent function f at its input."""

    name: ClassVar[str]
    # Whether a Gaussian prior gives a Gaussian posterior, so that every backend can solve it.
    _conjugate: ClassVar[bool] = False
    # Whether the model's `noise` and the rows' `noise_var` mean anything.
    _has_noise: ClassVar[bool] = True
    # Whether the mean of y is f itself.
    _identity_link: ClassVar[bool] = True
    # Whether outliers are expected. The log density is then not concave in f.
    _heavy_tailed: ClassVar[bool] = False
    # Whether it binds to a `NonGaussianModel`, which SVGP can learn from minibatches.
    _variational: ClassVar[bool] = False
    # Whether each row has an exposure. It then has no noise, and travels in place of `noise_var`.
    _takes_exposure: ClassVar[bool] = False
    # Its own numbers, by the names of its arguments.
    _numbers: ClassVar[dict[str, Number]] = {}
    # Those that keep their given values.
    fixed: str | tuple[str, ...] = ()

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        """Raise if the model's `noise`, or a `noise_var`, makes no sense for this law."""

    def _known(self, noise_var: Any, exposure: Any) -> Any:
        """Whichever of the user's two arguments this law takes. The other is refused."""
        self._check_noise(None, noise_var is not None)
        if exposure is not None and not self._takes_exposure:
            raise ValueError(
                f'exposure= multiplies a rate, which likelihood="{self.name}" does not have. For '
                'counts use likelihood="poisson" or "negative_binomial".'
            )
        return exposure if self._takes_exposure else noise_var

    def _check_targets(self, rows: Batch) -> None:
        """Raise unless the law can give the target of every row, in the user's units."""

    def _free_numbers(self, learn: bool) -> list[str]:
        """Check its own numbers, and name those to learn. Missing ones always are."""
        kind = type(self).__name__
        fixed = [self.fixed] if isinstance(self.fixed, str) else list(self.fixed or ())
        if set(fixed) - set(self._numbers):
            known = " and ".join(f'"{name}"' for name in self._numbers)
            only = "only number is" if len(self._numbers) == 1 else "numbers are"
            raise ValueError(f"{kind} has {fixed} in fixed=, but its {only} {known}.")
        free = []
        for name, number in self._numbers.items():
            value = getattr(self, name)
            if value is None and name in fixed:
                raise ValueError(
                    f"{kind}'s {name} is fixed, but not given. Give it, as in "
                    f"{kind}({name}={number.start:g})."
                )
            if value is not None and not (is_number(value) and number.above < value < number.below):
                upper = f" and below {number.below:g}" if number.below < np.inf else ""
                raise ValueError(
                    f"{kind}'s {name} must be a number above {number.above:g}{upper}, or None to "
                    f"learn it, not {value!r}."
                )
            if value is None or (learn and name not in fixed):
                free.append(name)
        return free

    def _first_numbers(self, outcomes: Outcomes) -> dict[str, float]:
        """Where those that are missing start."""
        return {name: number.start for name, number in self._numbers.items()}

    def _is_sharp(self, y: Tensor) -> bool:
        """Whether each of these targets (n,) all but fixes its latent value."""
        return False

    @abstractmethod
    def _first_sites(self, outcomes: Outcomes, target: TargetTransform) -> Normal:
        """Gaussian observations of the latent values that roughly stand for the rows."""

    @abstractmethod
    def _tilt(self, outcomes: Outcomes, cavity: Normal, noise: float) -> Tilt:
        """As in `_tilted.py`. For Gaussian noise the cavity is that of the noisy value."""

    @abstractmethod
    def _bind(self, targets: TrainingTargets) -> "ObservationModel": ...

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: float, known: np.ndarray | float
    ) -> Predictive:
        """The law of new observations, given the latent moments (n,) in the user's units.

        `known` is as in `Outcomes`, and 0 where nothing was given.
        """
        raise TypeError(f"The observations of {type(self).__name__} are not numbers.")

    @abstractmethod
    def _in_words(self, noise: float) -> str:
        """For a model's summary."""

    def _attributes(self) -> dict[str, float]:
        """Its fitted numbers, by the names under which the estimator shows them."""
        return {}


class ObservationModel:
    """A likelihood bound to one data set. This one has nothing to learn or to approximate.

    Attributes:
        likelihood: What it was bound from.
        target: The transform of y that suits the latent function.
        link_prior: None if y is the latent function plus noise.
    """

    def __init__(
        self, likelihood: Likelihood, target: TargetTransform, link_prior: LinkPrior | None = None
    ) -> None:
        self.likelihood = likelihood
        self.target = target
        self.link_prior = link_prior

    def parameters(self) -> list[Parameter]:
        return []

    def describe(self) -> Likelihood:
        """A new likelihood that holds the current numbers."""
        return type(self.likelihood)(**self.likelihood.get_params())

    def as_gaussian(self, batch: Batch) -> Batch:
        """Stand-in rows, to which a fit with Gaussian noise would find similar length scales."""
        return batch


class NonGaussianModel(ObservationModel, ABC):
    """One whose posterior has to be approximated."""

    def first_latent(self, batch: Batch) -> Tensor:
        """Rough latent values (n, C), from which to start."""
        return self.as_gaussian(batch).y[:, None]

    @abstractmethod
    def expectation(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Expectation:
        """At targets and noises (n,), and latent moments (n, C).

        Only `value` is differentiable, in the noise and in the likelihood's own parameters.
        """
