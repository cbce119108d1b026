"""A model as its parts, each of which predicts one output or several that are modelled together.

Every output has a `FittedModel`, which turns its latent moments into observations. Its part
supplies those moments. So each prediction is written once, for any number of outputs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch

from scalegp._numerics.linalg import covariance_root
from scalegp._runtime.memory import require_matrix
from scalegp._search.local_scale import Shape
from scalegp._table.rows import Extras
from scalegp._table.scaling import TargetTransform
from scalegp._table.schema import Schema
from scalegp.likelihoods._predictive import Predictive

if TYPE_CHECKING:
    from scalegp._model.fitted import FittedModel

T = TypeVar("T")
# The covariance (..., q, q) of c independent functions, and the loadings (c, b) that mix them.
Term = tuple[np.ndarray, np.ndarray]
# The distribution of each new observation, and the latent covariance (q, q).
Joint = tuple[Predictive, np.ndarray]


class Latent(NamedTuple):
    """One output's stationary latent moments (q,), and the shape of its error bars."""

    mean: np.ndarray
    variance: np.ndarray
    shape: Shape | None


def normal_draws(covariance: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """(q, n_samples), about 0."""
    root = covariance_root(torch.from_numpy(covariance)).numpy()
    return root @ rng.standard_normal((len(root), n_samples))


def mixed_draws(terms: list[Term], n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """(q, b, n_samples) of the terms' sum, about 0."""
    total = np.zeros((len(terms[0][0]), terms[0][1].shape[1], n_samples))
    for covariance, loadings in terms:
        own = normal_draws((covariance + covariance.T) / 2, len(loadings) * n_samples, rng)
        total += loadings.T @ own.reshape(len(own), -1, n_samples)
    return total


@dataclass(frozen=True, eq=False)
class Part:
    """An output that stands alone, so that b is 1. `Joined` answers alike for b related ones.

    X are features (q, D), with NaN in gaps. Each list has an entry for each of the b outputs.

    Attributes:
        outputs: Their positions among all.
    """

    outputs: list[int]
    models: list[FittedModel]

    @property
    def first(self) -> FittedModel:
        """It speaks for all in what concerns the inputs."""
        return self.models[0]

    @property
    def posterior(self) -> Any:
        """What has a `Posterior`'s `width`, `mean`, `marginals` and `paths`."""
        return self.first.posterior

    @property
    def target(self) -> TargetTransform:
        """Its inverse takes the posterior's values to the latent scale."""
        return self.first.target

    @property
    def background(self) -> np.ndarray | None:
        return self.first.background

    def own(self, of_all: list[T]) -> list[T]:
        """From a list for all the model's outputs."""
        return [of_all[output] for output in self.outputs]

    def latent_means(self, X: np.ndarray) -> np.ndarray:
        """(q, b)."""
        return self.first.latent_mean(X)[:, None]

    def imputation_variance(self, X: np.ndarray) -> np.ndarray:
        """What gaps add to the variances (q, b)."""
        variance = np.zeros((len(X), len(self.models)))
        if self.first.has_gaps(X):
            rows = np.isnan(X).any(axis=1)
            means = self.latent_means(X[rows])
            variance[rows] = self.first.imputation_variance(X[rows], means, self.latent_means)
        return variance

    def latents(
        self, X: np.ndarray, verbose: bool | str = False, *, as_new: bool = False
    ) -> list[Latent]:
        """With `as_new`, a point at a training row does not share that row's noise."""
        return [self.first.latent(X, verbose)]

    def joints(
        self, X: np.ndarray, extras: list[Extras], new_levels: np.ndarray, what: str, remedy: str
    ) -> list[Joint]:
        """As `FittedModel.joint` gives them."""
        return [self.first.joint(X, extras[0], new_levels, what, remedy)]

    def draws(
        self,
        X: np.ndarray,
        extras: list[Extras] | None,
        new_levels: np.ndarray,
        n_samples: int,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        """Joint draws (q, n_samples) of observations, or without `extras` of the function."""
        remedy = "Pass fewer points, or use sample_paths, whose cost is linear in them."
        own = extras[0] if extras else {}
        predictive, covariance = self.first.joint(X, own, new_levels, "A joint draw", remedy)
        f = predictive.latent_mean[:, None] + normal_draws(covariance, n_samples, rng)
        return [predictive.observe(f, rng) if extras else self.first.in_y_units(f, predictive)]

    def trends(self, X: np.ndarray) -> np.ndarray:
        """The estimated trends (q, b) alone."""
        model, coefficients = self.first, self.posterior.coefficients
        trend = model.in_chunks(lambda points: model.prior.trend(points) @ coefficients, X)
        return self.target.inverse(trend)[:, None]

    def prior_terms(self, X: np.ndarray) -> list[Term]:
        """Those whose sum is the prior, within sets of complete points (..., q, D)."""
        return [(self.first.prior_covariance(X), np.ones((1, 1)))]

    def noise_covariance(self) -> np.ndarray:
        """(b, b), within a row."""
        return np.full((1, 1), self.first.noise_distribution().noise_variance)


class Outputs(ABC):
    """A model of t outputs. Its methods are those of `Part`, with an entry for each of the t.

    Attributes:
        names: Of the outputs, or their positions. It is empty if y was one column.
    """

    schema: Schema
    names: tuple[str | int, ...] = ()

    @property
    @abstractmethod
    def parts(self) -> list[Part]: ...

    @abstractmethod
    def filled(self, X: np.ndarray) -> np.ndarray:
        """With the likeliest value in each gap."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Outputs:
        """It never changes."""
        return self

    def each(self, answer: Callable[[Part], Iterable[T]]) -> list[T]:
        """What the parts answer for their own outputs, in the order of all."""
        found: dict[int, T] = {}
        for part in self.parts:
            found |= zip(part.outputs, answer(part), strict=True)
        return [found[output] for output in range(len(found))]

    def stacked(self, each: Iterable[np.ndarray], axis: int = -1) -> np.ndarray:
        """As the user gets them: with an axis of outputs only if y had one."""
        arrays = list(each)
        return np.stack(arrays, axis) if self.names else arrays[0]

    @property
    def models(self) -> list[FittedModel]:
        return self.each(lambda part: part.models)

    def latents(self, X: np.ndarray, verbose: bool | str = False) -> list[Latent]:
        require_matrix(len(X), len(self.names), copies=8, what="The means", remedy="Pass fewer.")
        return self.each(lambda part: part.latents(X, verbose))

    def predictives(
        self, X: np.ndarray, extras: list[Extras], verbose: bool | str = False
    ) -> list[Predictive]:
        """The distribution of a new observation at each point."""
        each = zip(self.models, self.latents(X, verbose), extras, strict=True)
        return [model.observed(*latent[:2], own, latent.shape) for model, latent, own in each]

    def joints(
        self, X: np.ndarray, extras: list[Extras], new_levels: np.ndarray, what: str, remedy: str
    ) -> list[Joint]:
        of_all = f"{what} of {len(X):,} points"
        require_matrix(len(X) * len(self.names), len(X), copies=5, what=of_all, remedy=remedy)
        return self.each(lambda part: part.joints(X, part.own(extras), new_levels, what, remedy))

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        """(q,) or (q, t), on the latent scale."""
        return self.stacked(self.each(lambda part: part.trends(X).T))

    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        """The prior's mean cross-semivariances (t, t), with the noise, at pairs (m, 2, D)."""
        found = np.zeros((len(self.models),) * 2)
        for part in self.parts:
            among = part.noise_covariance()
            for covariances, loadings in part.prior_terms(pairs):
                ends = covariances.mean(0)
                among += (ends.trace() / 2 - ends[0, 1]) * loadings.T @ loadings
            found[np.ix_(part.outputs, part.outputs)] = among
        return found
