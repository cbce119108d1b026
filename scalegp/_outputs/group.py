"""Some outputs that are modelled together, and apart from all others."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.scaling import Scaling
from scalegp._data.schema import Schema
from scalegp._model.chunks import in_chunks
from scalegp._model.fitted import FittedModel
from scalegp._model.state import model_from, state_of
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import require_matrix
from scalegp.backends._base import Backend

FEWER_POINTS = "Use return_std=True, which works in chunks, or pass fewer points."
_NO_VARIOGRAM = "A model of principal components has no cross-variograms. Leave out the model."


class Moments(NamedTuple):
    """For each of q points and b outputs, (q, b). The variance is the latent function's."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


class Group(ABC):
    """Of b outputs. It takes complete features, and answers in each output's transformed units.

    Attributes:
        outputs: Their positions among all.
        scaling: Of the inputs.
        width: As for `Posterior`.
        backend: The settings that ran.
        kernels: One for each output.
        noise: (b,), their noise variances.
        scales: (b,), their typical spreads.
    """

    outputs: list[int]
    scaling: Scaling
    width: int
    backend: Backend
    kernels: list[Any]
    noise: np.ndarray
    scales: np.ndarray

    @abstractmethod
    def mean_at(self, points: Tensor) -> Tensor:
        """The latent mean (q, b) at internal inputs (q, d), differentiably."""

    @abstractmethod
    def marginals_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The same with the latent variance."""

    @abstractmethod
    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., q, b) and the covariance (..., q, b, q, b) at (..., q, d)."""

    @abstractmethod
    def correlation(self) -> np.ndarray:
        """Of the latent functions, (b, b)."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What `restore` rebuilds it from."""

    @classmethod
    @abstractmethod
    def restore(cls, state: dict[str, Any], schema: Schema, device: torch.device) -> "Group": ...

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        """The estimated trends (q, b) alone."""
        raise ValueError(_NO_VARIOGRAM)

    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        """The prior's mean cross-semivariances (b, b), with the noise, at pairs (m, 2, D)."""
        raise ValueError(_NO_VARIOGRAM)

    def mean(self, X: np.ndarray) -> np.ndarray:
        """The latent mean (q, b) at features (q, D), as a function of those alone."""
        return in_chunks(self.mean_at, X, self.scaling, self.width)

    def moments(self, X: np.ndarray) -> Moments:
        def stacked(points: Tensor) -> Tensor:
            return torch.stack(self.marginals_at(points), 1)

        both = in_chunks(stacked, X, self.scaling, self.width)
        return Moments(both[:, 0], both[:, 1].clip(0), np.tile(self.noise, (len(X), 1)))

    def _require_joint(self, n_points: int) -> None:
        size = n_points * len(self.outputs)
        what = f"The covariance of {n_points:,} points"
        require_matrix(size, max(size, self.width), copies=5, what=what, remedy=FEWER_POINTS)

    @torch.no_grad()
    def _covariance(self, X: np.ndarray) -> np.ndarray:
        self._require_joint(len(X))
        return self.joint_at(self.scaling.encode(as_tensor(X)))[1].cpu().numpy()

    def covariances(self, X: np.ndarray) -> np.ndarray:
        """Each output's own latent covariance, (q, q, b)."""
        return np.einsum("ajbj->abj", self._covariance(X))

    def errors(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws (q, b, n_samples) of the latent functions, less their means."""
        # In common units, or the smallest output would be lost in the rounding of the largest.
        scales = np.tile(self.scales, len(X))
        covariance = self._covariance(X).reshape(len(scales), -1) / np.outer(scales, scales)
        root = scales[:, None] * covariance_root(as_tensor(covariance + covariance.T) / 2).numpy()
        return (root @ rng.standard_normal((len(scales), n_samples))).reshape(len(X), -1, n_samples)

    def noises(self, X: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of the noise, in the same shape."""
        normal = rng.standard_normal((len(X), len(self.outputs), n_samples))
        return np.sqrt(self.noise)[:, None] * normal


@dataclass
class Alone(Group):
    """An output that no other helps."""

    output: int
    model: FittedModel

    def __post_init__(self) -> None:
        model = self.model
        self.outputs = [self.output]
        self.scaling = model.scaling
        self.width = model.posterior.width
        self.backend = model.backend
        self.kernels = [model.kernel]
        self.noise = np.array([model.noise])
        self.scales = np.array([model.target.scale])

    def mean_at(self, points: Tensor) -> Tensor:
        return self.model.target.inverse(self.model.posterior.mean(points))[:, None]

    def marginals_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        target = self.model.target
        mean, variance = self.model.posterior.marginals(points)
        return target.inverse(mean)[:, None], target.variance_unit * variance[:, None]

    def joint_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        target = self.model.target
        mean, covariance = self.model.posterior.joint(points)
        covariance = target.variance_unit * covariance
        return target.inverse(mean)[..., None], covariance[..., None, :, None]

    def correlation(self) -> np.ndarray:
        return np.ones((1, 1))

    def trend_at(self, X: np.ndarray) -> np.ndarray:
        return self.model.trend_at(X)[:, None]

    def semivariances(self, pairs: np.ndarray) -> np.ndarray:
        return self.model.semivariances(pairs)

    def state(self) -> dict[str, Any]:
        return {"output": self.output, "model": state_of(self.model)}

    @classmethod
    def restore(cls, state: dict[str, Any], schema: Schema, device: torch.device) -> "Alone":
        return cls(state["output"], model_from(state["model"], device))
