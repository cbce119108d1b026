"""What every likelihood `p(y | f)` answers.

A `Likelihood` is plain numbers, like a kernel. Binding it to the training rows gives an
`ObservationModel`, which holds torch parameters and works in internal units.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from torch import Tensor

from scalegp._data.rows import Batch, Rows
from scalegp._data.target import TargetTransform
from scalegp._numerics.parameters import Parameter
from scalegp.likelihoods._predictive import Predictive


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

    def _check_noise(self, noise: float | None, has_known_noise: bool) -> None:
        """Raise if the model's `noise`, or a `noise_var`, makes no sense for this law."""

    def _check_targets(self, y: Tensor) -> None:
        """Raise unless the law can give every value of y (n,), in the user's units."""

    @abstractmethod
    def _bind(self, targets: TrainingTargets) -> "ObservationModel": ...

    def _predictive(
        self, mean: np.ndarray, variance: np.ndarray, noise: np.ndarray | float
    ) -> Predictive:
        """The law of new observations, given the latent moments (n,) in the user's units."""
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
    """

    def __init__(self, likelihood: Likelihood, target: TargetTransform) -> None:
        self.likelihood = likelihood
        self.target = target

    def parameters(self) -> list[Parameter]:
        return []

    def describe(self) -> Likelihood:
        """A new likelihood that holds the current numbers."""
        return type(self.likelihood)(**self.likelihood.get_params())

    def as_gaussian(self, batch: Batch) -> Batch:
        """Stand-in rows, to which a fit with Gaussian noise would find similar length scales."""
        return batch


class Expectation(NamedTuple):
    """`E log p(y | f)` for each row (n,), under independent normal laws of its C latent values.

    `slope` and `curvature` (n, C) are its first derivative in their means, and minus its second.
    """

    value: Tensor
    slope: Tensor
    curvature: Tensor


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
