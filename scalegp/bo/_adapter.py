"""A fitted model as a BoTorch `Model`.

Fantasies need no backend: conditioning on m more points is Gaussian algebra on the joint posterior
of those points and the ones asked for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import tensor_features
from scalegp._numerics.linalg import cholesky_each, solve_lower
from scalegp._runtime.memory import chunk_rows, require_matrix, spans

# The latent mean (..., q) and covariance (..., q, q), in the user's units.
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
        sets = scaling.encode(tensor_features(self.model, X.reshape(-1, set_size, n_columns)))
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
class _Conditioned:
    """The moments `before`, given y (..., m) at X (..., m, d) with this noise (..., m).

    Batches broadcast. `unit` is the variance of the training targets.
    """

    before: Callable[[Tensor], Moments]
    X: Tensor
    y: Tensor
    noise: Tensor
    unit: float

    def __call__(self, X: Tensor) -> Moments:
        batch_shape = torch.broadcast_shapes(X.shape[:-2], self.X.shape[:-2])
        both = torch.cat([points.expand(*batch_shape, -1, -1) for points in (self.X, X)], -2)
        mean, covariance = self.before(both)
        seen = slice(self.X.shape[-2])
        asked = slice(seen.stop, None)
        factor = cholesky_each(covariance[..., seen, seen] + self.noise.diag_embed(), self.unit)
        explained = solve_lower(factor, covariance[..., seen, asked])
        surprise = solve_lower(factor, (self.y - mean[..., seen])[..., None])
        mean = mean[..., asked] + (explained * surprise).sum(-2)
        covariance = covariance[..., asked, asked] - explained.mT @ explained
        return mean, covariance.expand(*mean.shape, -1)


class _Surrogate(Model, FantasizeMixin):
    def __init__(
        self, moments: Callable[[Tensor], Moments], fitted: FittedModel, batch_shape: torch.Size
    ) -> None:
        super().__init__()
        self._moments = moments
        self._fitted = fitted
        self._batch_shape = batch_shape
        self._unit = fitted.target.variance_unit
        self.likelihood = None  # FantasizeMixin looks for one

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape

    def _noise(self, given: Tensor | None, like: Tensor) -> Tensor:
        """Variances in the shape of `like` (..., q). Given ones replace the model's own."""
        if not self._fitted.likelihood._conjugate:
            raise ValueError(
                'Noisy posteriors and fantasies need likelihood="gaussian", which every backend '
                "takes. With this likelihood, use LogEI, UCB, qLogEI or qLogNEI."
            )
        if given is not None:
            return given[..., 0].to(like)
        # As in BoTorch, a new point is taken to have the mean known noise of the training rows.
        return torch.full_like(like, self._fitted.noise + self._fitted.mean_noise_var)

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        self._fitted.schema.check_tensor(X)
        mean, covariance = self._moments(X.double())
        if observation_noise is not False:
            given = observation_noise if isinstance(observation_noise, Tensor) else None
            covariance = covariance + self._noise(given, mean).expand_as(mean).diag_embed()
        if X.shape[-2] == 1:
            operator = DenseLinearOperator(covariance.clamp_min(_LEAST_VARIANCE * self._unit).to(X))
        else:
            factor = cholesky_each(covariance, self._unit).to(X)
            operator = CholLinearOperator(TriangularLinearOperator(factor))
        posterior = _Posterior(MultivariateNormal(mean.to(X), operator))
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> "_Surrogate":
        self._fitted.schema.check_tensor(X)
        n_points = X.shape[-2]
        if Y.shape[-2:] != (n_points, 1) or not Y.isfinite().all():
            raise ValueError(
                f"Y must be finite, with shape (..., {n_points}, 1), not {tuple(Y.shape)}."
            )
        variances = self._noise(noise, X[..., 0].double())
        moments = self._moments
        if n_points:
            moments = _Conditioned(moments, X.double(), Y[..., 0].double(), variances, self._unit)
        shape = torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])
        return _Surrogate(moments, self._fitted, shape)

    def subset_output(self, idcs: list[int]) -> "_Surrogate":
        return self


class _Posterior(GPyTorchPosterior):
    @property
    def variance(self) -> Tensor:
        """Without GPyTorch's floor, which takes no account of the units of y."""
        return self.distribution.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)[..., None]


def as_botorch(gp: GPRegressor) -> Model:
    """The fitted `gp` as a BoTorch `Model` of its latent function, in the user's units.

    It is batched, differentiable in its inputs, and can be conditioned and fantasised. It never
    negates, so BoTorch maximises y. Later changes to `gp` do not reach it.
    """
    model = fitted_model(gp, "as_botorch").without_sample()
    return _Surrogate(_OfModel(model), model, torch.Size())
