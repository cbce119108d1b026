"""A fitted model as a BoTorch `Model`.

Fantasies need no backend: conditioning on m more points is Gaussian algebra on the joint posterior
of those points and the ones asked for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from scalegp._data.schema import Schema
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import tensor_features
from scalegp._numerics.linalg import cholesky_each, solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import SeveralOutputs
from scalegp._runtime.memory import chunk_rows, require_matrix, spans

# The latent mean (..., m) and covariance (..., m, m), in the user's units. For t outputs at q
# points, m is q t, and each point's outputs stand together.
Moments = tuple[Tensor, Tensor]
# As a share of y's variance. BoTorch's own jitter and floors are absolute.
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class _OfModel:
    """The moments at X (..., q, d), given the training rows."""

    model: FittedModel

    def __call__(self, X: Tensor) -> Moments:
        scaling = self.model.scaling
        set_size, n_columns = X.shape[-2:]
        sets = scaling.encode(
            tensor_features(
                self.model.schema, self.model.filled, X.reshape(-1, set_size, n_columns)
            )
        )
        require_matrix(
            len(sets) * set_size,
            set_size,
            copies=6,
            what="A batch of posteriors",
            remedy="Use fewer points, or a smaller batch_limit.",
        )
        points_at_once = 4 * chunk_rows(self.model.posterior.width, scaling.device)
        parts = spans(len(sets), max(points_at_once // set_size, 1))
        means, covariances = zip(*(self._internal(sets[part]) for part in parts), strict=True)
        mean = torch.cat(means).reshape(X.shape[:-1])
        covariance = torch.cat(covariances).reshape(*X.shape[:-1], set_size)
        target = self.model.target
        return target.inverse(mean).to(X), covariance.to(X) * target.variance_unit

    def _internal(self, sets: Tensor) -> Moments:
        if sets.shape[1] > 1:
            return self.model.posterior.joint(sets)
        mean, variance = self.model.posterior.marginals(sets[:, 0])
        return mean, variance.clamp_min(_LEAST_VARIANCE)


@dataclass(frozen=True)
class _OfOutputs:
    """The same for several outputs."""

    model: SeveralOutputs

    def __call__(self, X: Tensor) -> Moments:
        size = X.shape[-2] * len(self.model.names)
        remedy = "Use fewer points, or a smaller batch_limit."
        n_rows = X.shape[:-2].numel() * size
        require_matrix(n_rows, size, copies=8, what="A batch of posteriors", remedy=remedy)
        mean, covariance = self.model.joint(
            tensor_features(self.model.schema, self.model.filled, X)
        )
        return mean.flatten(-2), covariance.flatten(-2).flatten(-3, -2)


@dataclass(frozen=True)
class _Outputs:
    """What a surrogate knows besides its moments.

    Attributes:
        units: (t,), the variances of the training targets.
        noise: (t,), or None if it is not Gaussian.
        shown: Those that the surrogate has, of all that the moments are of.
    """

    schema: Schema
    units: Tensor
    noise: Tensor | None
    shown: list[int]

    def places(self, n_points: int) -> list[int]:
        """Where the shown outputs stand among the moments of so many points."""
        return [
            point * len(self.units) + output for point in range(n_points) for output in self.shown
        ]

    def among(self, indices: list[int]) -> "_Outputs":
        return replace(self, shown=[self.shown[index] for index in indices])

    def root(self, covariance: Tensor) -> Tensor:
        """The lower factor of that of the shown outputs, whose units may differ wildly."""
        scales = self.units[self.shown].sqrt().to(covariance)
        scales = scales.repeat(covariance.shape[-1] // len(scales))
        return scales[:, None] * cholesky_each(covariance / scales[:, None] / scales, 1.0)


@dataclass(frozen=True)
class _Conditioned:
    """The moments `before`, given y (..., m) of the shown `outputs` at X, with this noise (..., m).

    Batches broadcast.
    """

    before: Callable[[Tensor], Moments]
    X: Tensor
    y: Tensor
    noise: Tensor
    outputs: _Outputs

    def __call__(self, X: Tensor) -> Moments:
        batch_shape = torch.broadcast_shapes(X.shape[:-2], self.X.shape[:-2])
        both = torch.cat([points.expand(*batch_shape, -1, -1) for points in (self.X, X)], -2)
        mean, covariance = self.before(both)
        seen = self.outputs.places(self.X.shape[-2])
        asked = slice(self.X.shape[-2] * len(self.outputs.units), None)
        of_seen = covariance[..., seen, :]
        factor = self.outputs.root(of_seen[..., seen] + self.noise.diag_embed())
        explained = solve_lower(factor, of_seen[..., asked])
        surprise = solve_lower(factor, (self.y - mean[..., seen])[..., None])
        mean = mean[..., asked] + (explained * surprise).sum(-2)
        covariance = covariance[..., asked, asked] - explained.mT @ explained
        return mean, covariance.expand(*mean.shape, -1)


class _Surrogate(Model, FantasizeMixin):
    def __init__(
        self, moments: Callable[[Tensor], Moments], outputs: _Outputs, batch_shape: torch.Size
    ) -> None:
        super().__init__()
        self._moments = moments
        self._outputs = outputs
        self._batch_shape = batch_shape
        self.likelihood = None  # FantasizeMixin looks for one

    @property
    def num_outputs(self) -> int:
        return len(self._outputs.shown)

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape

    def _noise(self, given: Tensor | None, X: Tensor) -> Tensor:
        """Variances (..., q t) at X (..., q, d). Given ones (..., q, t) replace the model's own."""
        outputs = self._outputs
        if outputs.noise is None:
            raise ValueError(
                'Noisy posteriors and fantasies need likelihood="gaussian", which every backend '
                "takes. With this likelihood, use LogEI, UCB, qLogEI or qLogNEI."
            )
        noise = outputs.noise[outputs.shown] if given is None else given
        shape = torch.broadcast_shapes(noise.shape, (*X.shape[:-1], self.num_outputs))
        return noise.to(X.device, torch.float64).expand(shape).flatten(-2)

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        if output_indices is not None:
            subset = self.subset_output(output_indices)
            return subset.posterior(X, None, observation_noise, posterior_transform)
        outputs = self._outputs
        outputs.schema.check_tensor(X)
        mean, covariance = self._moments(X.double())
        if outputs.shown != list(range(len(outputs.units))):
            places = outputs.places(X.shape[-2])
            mean, covariance = mean[..., places], covariance[..., places, :][..., places]
        if observation_noise is not False:
            given = observation_noise if isinstance(observation_noise, Tensor) else None
            covariance = covariance + self._noise(given, X).diag_embed()
        if mean.shape[-1] == 1:
            least = _LEAST_VARIANCE * float(outputs.units[outputs.shown[0]])
            operator = DenseLinearOperator(covariance.clamp_min(least).to(X))
        else:
            operator = CholLinearOperator(TriangularLinearOperator(outputs.root(covariance).to(X)))
        if self.num_outputs == 1:
            posterior = _Posterior(MultivariateNormal(mean.to(X), operator))
        else:
            by_output = mean.to(X).unflatten(-1, (-1, self.num_outputs))
            posterior = _Posterior(MultitaskMultivariateNormal(by_output, operator))
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> "_Surrogate":
        outputs = self._outputs
        outputs.schema.check_tensor(X)
        n_points = X.shape[-2]
        if Y.shape[-2:] != (n_points, self.num_outputs) or not Y.isfinite().all():
            raise ValueError(
                f"Y must be finite, with shape (..., {n_points}, {self.num_outputs}), not "
                f"{tuple(Y.shape)}."
            )
        variances = self._noise(noise, X)
        moments = self._moments
        if n_points:
            moments = _Conditioned(moments, X.double(), Y.flatten(-2).double(), variances, outputs)
        shape = torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])
        return _Surrogate(moments, outputs, shape)

    def subset_output(self, idcs: list[int]) -> "_Surrogate":
        return _Surrogate(self._moments, self._outputs.among(idcs), self.batch_shape)


class _Posterior(GPyTorchPosterior):
    @property
    def variance(self) -> Tensor:
        """Without GPyTorch's floor, which takes no account of the units of y."""
        variance = self.distribution.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return variance.reshape(self.mean.shape)


def as_botorch(gp: GPRegressor) -> Model:
    """The fitted `gp` as a BoTorch `Model` of its latent function, in the user's units.

    It is batched, differentiable in its inputs, and can be conditioned and fantasised. It never
    negates, so BoTorch maximises y. Later changes to `gp` do not reach it. Several outputs give a
    multi-output model.
    """
    # As in BoTorch, a new point is taken to have the mean known noise of the training rows.
    if isinstance(gp, GPRegressor) and (several := gp._several()):
        noises = as_tensor(several.noise + several.mean_noise_var)
        shown = list(range(len(noises)))
        outputs = _Outputs(several.schema, as_tensor(several.scales**2), noises, shown)
        return _Surrogate(_OfOutputs(several), outputs, torch.Size())
    model = fitted_model(gp, "as_botorch").without_sample()
    noise = as_tensor([model.noise + model.mean_noise_var]) if model.likelihood._conjugate else None
    outputs = _Outputs(model.schema, as_tensor([model.target.variance_unit]), noise, [0])
    return _Surrogate(_OfModel(model), outputs, torch.Size())
