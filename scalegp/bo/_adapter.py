"""A fitted model as a BoTorch `Model`."""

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

from scalegp._estimator.predictions import check_tensor
from scalegp._estimator.regressor import GPRegressor, require_regressor
from scalegp._numerics.linalg import JITTERS, add_diagonal, solve_lower
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp.backends._base import Posterior

Moments = tuple[Tensor, Tensor]
# BoTorch's own jitter and floors are absolute, so ours follow the scale of y.
_LEAST_VARIANCE = 1e-12


def _factor(covariance: Tensor, unit: float) -> Tensor:
    """Cholesky factors. Each matrix gets the jitter that it needs, whatever its company."""
    with torch.no_grad():
        jitter = torch.zeros_like(covariance[..., 0, :1])
        scale = covariance.diagonal(dim1=-2, dim2=-1).amax(-1, keepdim=True).clamp_min(unit)
        for share in (_LEAST_VARIANCE, *JITTERS):
            failed = torch.linalg.cholesky_ex(add_diagonal(covariance, jitter)).info > 0
            if not failed.any():
                break
            jitter = torch.where(failed[..., None], share * scale, jitter)
    return torch.linalg.cholesky(add_diagonal(covariance, jitter))


@dataclass(frozen=True)
class _Fitted:
    """The latent mean (..., q) and covariance (..., q, q) in the user's units."""

    posterior: Posterior

    def __call__(self, X: Tensor) -> Moments:
        scaling, (size, width) = self.posterior.prior.scaling, X.shape[-2:]
        sets = scaling.encode(X.reshape(-1, size, width))
        what, remedy = "A batch of posteriors", "Use fewer points, or a smaller batch_limit."
        require_matrix(len(sets) * size, size, copies=6, what=what, remedy=remedy)
        together = max(4 * chunk_rows(self.posterior.width, scaling.device) // size, 1)
        parts = [self._of(sets[part]) for part in spans(len(sets), together)]
        mean, covariance = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        mean = mean.reshape(X.shape[:-1]) * scaling.y_scale + scaling.y_centre
        return mean.to(X), covariance.reshape(*X.shape[:-1], size).to(X) * scaling.y_scale**2

    def _of(self, sets: Tensor) -> Moments:
        if sets.shape[1] > 1:
            return self.posterior.joint(sets)
        mean, variance = self.posterior.marginals(sets[:, 0])
        return mean, variance.clamp_min(_LEAST_VARIANCE)


@dataclass(frozen=True)
class _Conditioned:
    """`prior`, given y (..., m) at X (..., m, d) with this noise (..., m). Batches broadcast."""

    prior: Callable[[Tensor], Moments]
    X: Tensor
    y: Tensor
    noise: Tensor
    unit: float

    def __call__(self, X: Tensor) -> Moments:
        batch, m = torch.broadcast_shapes(X.shape[:-2], self.X.shape[:-2]), self.X.shape[-2]
        mean, covariance = self.prior(
            torch.cat([p.expand(*batch, -1, -1) for p in (self.X, X)], -2)
        )
        factor = _factor(covariance[..., :m, :m] + self.noise.diag_embed(), self.unit)
        explained = solve_lower(factor, covariance[..., :m, m:])
        surprise = solve_lower(factor, (self.y - mean[..., :m])[..., None])
        mean = mean[..., m:] + (explained * surprise).sum(-2)
        covariance = covariance[..., m:, m:] - explained.mT @ explained
        return mean, covariance.expand(*mean.shape, -1)


class _Surrogate(Model, FantasizeMixin):
    def __init__(
        self,
        moments: Callable[[Tensor], Moments],
        gp: GPRegressor,
        batch_shape: torch.Size,
    ) -> None:
        super().__init__()
        self._moments, self._gp, self._batch_shape = moments, gp, batch_shape
        self._unit = gp._scaling.y_scale**2
        self.likelihood = None  # FantasizeMixin looks for one

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape

    def _noise(self, given: Tensor | None, like: Tensor) -> Tensor:
        """Variances in the shape of `like` (..., q). Given ones replace the model's own."""
        if self._gp._predictor.likelihood != "gaussian":
            raise ValueError(
                'Noisy posteriors and fantasies need likelihood="gaussian", which every backend '
                "takes. With this likelihood, use LogEI, UCB, qLogEI or qLogNEI."
            )
        if given is not None:
            return given[..., 0].to(like)
        # As in BoTorch, a new point is taken to have the mean known noise of the training rows.
        return torch.full_like(like, self._gp.noise_ + self._gp._mean_noise_var)

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        check_tensor(X, self._gp.n_features_in_)
        mean, covariance = self._moments(X.double())
        if observation_noise is not False:
            given = observation_noise if isinstance(observation_noise, Tensor) else None
            covariance = covariance + self._noise(given, mean).expand_as(mean).diag_embed()
        if X.shape[-2] == 1:
            operator = DenseLinearOperator(covariance.clamp_min(_LEAST_VARIANCE * self._unit).to(X))
        else:
            operator = CholLinearOperator(
                TriangularLinearOperator(_factor(covariance, self._unit).to(X))
            )
        posterior = _Posterior(MultivariateNormal(mean.to(X), operator))
        return (
            posterior
            if posterior_transform is None
            else posterior_transform(posterior=posterior, X=X)
        )

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> "_Surrogate":
        check_tensor(X, self._gp.n_features_in_)
        if Y.shape[-2:] != (X.shape[-2], 1) or not Y.isfinite().all():
            raise ValueError(
                f"Y must be finite, with shape (..., {X.shape[-2]}, 1), not {tuple(Y.shape)}."
            )
        variances = self._noise(noise, X[..., 0].double())
        given = _Conditioned(self._moments, X.double(), Y[..., 0].double(), variances, self._unit)
        shape = torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])
        return _Surrogate(given if X.shape[-2] else self._moments, self._gp, shape)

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
    require_regressor(gp, "as_botorch")
    return _Surrogate(_Fitted(gp._posterior), gp._bare(), torch.Size())
