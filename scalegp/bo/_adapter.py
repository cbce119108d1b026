"""A fitted model as a BoTorch `Model`.

Fantasies need no backend: conditioning on m more points is Gaussian algebra on the joint posterior
of those points and the ones asked for.

Behind a transform or a link, BoTorch gets the normal distribution with the mean and covariance of
`m(f) = E[y | f]`. For latent values of correlation rho, Mehler's formula gives

    cov(m_i, m_j) = sum_k a_ik a_jk rho_ij^k,      a_ik = E[m_i(f) He_k(z)] / sqrt(k!)
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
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

from scalegp._estimator.regressor import GPRegressor, fitted_outputs
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import tensor_features
from scalegp._model.parts import Outputs, Part
from scalegp._numerics.linalg import cholesky_each, solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import Joined
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, require_matrix
from scalegp._table.schema import Schema
from scalegp.likelihoods._quadrature import normal_rule

# As a share of y's variance. BoTorch's own jitter and floors are absolute.
_LEAST_VARIANCE = 1e-12
_NODES, _WEIGHTS = normal_rule(32)
_MEHLER_TERMS = 16


class Moments(NamedTuple):
    """The mean (..., m) and covariance (..., m, m) of the function, and the noise (..., m).

    For t outputs at q points, m is q t, and each point's outputs stand together.
    """

    mean: Tensor
    covariance: Tensor
    noise: Tensor


def _in_units_of_y(mean: Tensor, covariance: Tensor, given_latent: Callable) -> Moments:
    """From the latent moments. The nodes are held, and gradients pass through their weights."""
    least_variance = (1e-8 * mean.detach()).square() + 1e-200  # or rounding would swamp the nodes
    std = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(least_variance).sqrt()
    nodes, weights = mean.new_tensor(_NODES), mean.new_tensor(_WEIGHTS)
    f = (mean[..., None] + std[..., None] * nodes).detach()
    values, noises = mean.new_tensor(given_latent(on_host(f)))
    z = (f - mean[..., None]) / std[..., None]
    weights = torch.softmax(weights.log() + (nodes**2 - z**2) / 2, -1)
    y_mean = (weights * values).sum(-1)
    weighted = weights * (values - y_mean[..., None])

    correlation = (covariance / std[..., None] / std[..., None, :]).clamp(-1, 1)
    y_covariance = torch.zeros_like(covariance)
    previous, hermite = torch.ones_like(z), z
    for k in range(1, _MEHLER_TERMS + 1):
        a = (weighted * hermite).sum(-1)
        y_covariance = y_covariance + a[..., None] * a[..., None, :] * correlation**k
        previous, hermite = hermite, (z * hermite - k**0.5 * previous) / (k + 1) ** 0.5
    return Moments(y_mean, y_covariance, (weights * noises).sum(-1))


def _given_latent(
    models: list[FittedModel], noise: np.ndarray, gain: np.ndarray, f: np.ndarray
) -> np.ndarray:
    """y's mean and variance (2, ..., m, nodes), at latent values f (..., m, nodes) of t outputs.

    `noise` and `gain`, which is that of `FunctionPredictive`, are (n, t).
    """
    by_output = f.reshape(*noise.shape, -1)
    found = np.empty((2, *by_output.shape))
    for place, model in enumerate(models):
        at, own_gain = by_output[:, place].ravel(), gain[:, place].repeat(len(_NODES))
        y = model.likelihood._predictive(at, 0 * at, noise[:, place].repeat(len(_NODES)), 1.0)
        y = model.unwarped(y, np.array(model.mean_noise_var))
        mean = own_gain * y.mean + (1 - own_gain) * getattr(model.warp, "floor", 0.0)
        found[:, :, place] = np.reshape([mean, (own_gain * y.std) ** 2], (2, -1, len(_NODES)))
    return found.reshape(2, *f.shape)


def _unit(model: FittedModel) -> Tensor:
    """(1,), about the variance of the function in the units of y."""
    given_latent = partial(_given_latent, [model], np.full((1, 1), model.noise), np.ones((1, 1)))
    centre, variance = as_tensor([model.target.centre]), as_tensor([[model.target.scale**2]])
    return _in_units_of_y(centre, variance, given_latent).covariance[0]


def _observed(
    models: list[FittedModel], mean: Tensor, covariance: Tensor, features: Tensor | None = None
) -> Moments:
    """From the stationary latent moments of some outputs, with the error bars of `predict`.

    Those are local only with the points' `features`. The gradient holds them as they are.
    """
    variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)
    means, variances = (on_host(one).reshape(-1, len(models)) for one in (mean, variance))
    noise, stretch, gain = np.ones((3, *means.shape))
    for place, model in enumerate(models):
        if not model.is_uniform:
            at = means[:, place], variances[:, place]
            local = None if features is None else model.shape(on_host(features.flatten(0, 1)), *at)
            noise[:, place], _, stretch[:, place] = model.final_shape(at[1], local)
            gain[:, place] = getattr(model.function(model.observed(*at, {}, local)), "gain", 1.0)
    noise = noise**2 * [one.noise for one in models] + [one.latent_noise_var for one in models]
    if not all(model.is_uniform for model in models):
        ratio = mean.new_tensor(stretch).view_as(mean)
        covariance = covariance * ratio[..., None] * ratio[..., None, :]
    if all(model.likelihood._conjugate and model.warp is None for model in models):
        return Moments(mean, covariance, mean.new_tensor(noise).view_as(mean))
    return _in_units_of_y(mean, covariance, partial(_given_latent, models, noise, gain))


def _of_model(model: FittedModel, X: Tensor) -> Moments:
    """The moments at X (..., q, d), given the training rows."""
    set_size, n_columns = X.shape[-2:]
    features = tensor_features(model.schema, model.filled, X.reshape(-1, set_size, n_columns))

    def internal(sets: Tensor) -> tuple[Tensor, Tensor]:
        if set_size > 1:
            return model.posterior.joint(sets)
        mean, variance = model.posterior.marginals(sets[:, 0])
        return mean, variance.clamp_min(_LEAST_VARIANCE)

    points_at_once = 4 * chunk_rows(model.posterior.width, model.scaling.device)
    parts = model.scaling.encode(features).split(max(points_at_once // set_size, 1))
    mean, covariance = map(torch.cat, zip(*map(internal, parts), strict=True))
    mean = model.target.inverse(mean.reshape(X.shape[:-1])).to(X)
    covariance = covariance.reshape(*X.shape[:-1], set_size).to(X) * model.target.variance_unit
    return _observed([model], mean, covariance, features)


def _of_part(part: Part, X: Tensor) -> Moments:
    """The same for a part's outputs."""
    if not isinstance(part, Joined):
        return _of_model(part.first, X)
    points = part.group.scaling.encode(tensor_features(part.first.schema, part.first.filled, X))
    means, among = (moment.to(X) for moment in part.group.joint_at(points))
    return _observed(part.models, means.flatten(-2), among.flatten(-2).flatten(-3, -2))


def _moments(model: Outputs, X: Tensor) -> Moments:
    """The same for all the outputs."""
    n_outputs = len(model.models)
    n_rows, size = X.shape[:-1].numel() * n_outputs, X.shape[-2] * n_outputs
    remedy = "Use fewer points, or a smaller batch_limit."
    require_matrix(n_rows, size, copies=8, what="A batch of posteriors", remedy=remedy)
    parts = [(part.outputs, _of_part(part, X)) for part in model.parts]
    if n_outputs == 1:
        return parts[0][1]
    mean, noise = (X.new_zeros(*X.shape[:-2], size) for _ in range(2))
    covariance = X.new_zeros(*mean.shape, size)
    for outputs, own in parts:
        places = torch.arange(size).view(-1, n_outputs)[:, outputs].flatten()
        mean[..., places], noise[..., places] = own.mean, own.noise
        covariance[..., places[:, None], places] = own.covariance
    return Moments(mean, covariance, noise)


@dataclass(frozen=True)
class _Outputs:
    """What a surrogate knows besides its moments.

    Attributes:
        units: (t,), about the variances of the functions.
        shown: Those that the surrogate has, of all that the moments are of.
    """

    schema: Schema
    units: Tensor
    shown: list[int]

    def places(self, n_points: int) -> list[int]:
        """Where the shown outputs stand among the moments of so many points."""
        return [
            point * len(self.units) + output for point in range(n_points) for output in self.shown
        ]

    def root(self, covariance: Tensor) -> Tensor:
        """The lower factor of that of the shown outputs, whose units may differ wildly."""
        scales = self.units[self.shown].sqrt().to(covariance)
        scales = scales.repeat(covariance.shape[-1] // len(scales))
        return scales[:, None] * cholesky_each(covariance / scales[:, None] / scales, 1.0)


@dataclass(frozen=True)
class _Conditioned:
    """The moments `before`, given y (..., m) of the shown `outputs` at X, with this noise (..., m).

    Without one, it is the model's own. Batches broadcast.
    """

    before: Callable[[Tensor], Moments]
    X: Tensor
    y: Tensor
    noise: Tensor | None
    outputs: _Outputs

    def __call__(self, X: Tensor) -> Moments:
        batch_shape = torch.broadcast_shapes(X.shape[:-2], self.X.shape[:-2])
        both = torch.cat([points.expand(*batch_shape, -1, -1) for points in (self.X, X)], -2)
        mean, covariance, noise = self.before(both)
        seen = self.outputs.places(self.X.shape[-2])
        asked = slice(self.X.shape[-2] * len(self.outputs.units), None)
        of_seen = covariance[..., seen, :]
        seen_noise = noise[..., seen] if self.noise is None else self.noise
        factor = self.outputs.root(of_seen[..., seen] + seen_noise.diag_embed())
        explained = solve_lower(factor, of_seen[..., asked])
        surprise = solve_lower(factor, (self.y - mean[..., seen])[..., None])
        mean = mean[..., asked] + (explained * surprise).sum(-2)
        covariance = covariance[..., asked, asked] - explained.mT @ explained
        return Moments(mean, covariance.expand(*mean.shape, -1), noise[..., asked].expand_as(mean))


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

    def _given_noise(self, noise: Tensor, X: Tensor) -> Tensor:
        """Variances (..., q t) at X (..., q, d), from ones that broadcast to (..., q, t)."""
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
        mean, covariance, noise = self._moments(X.double())
        if outputs.shown != list(range(len(outputs.units))):
            places = outputs.places(X.shape[-2])
            mean, covariance = mean[..., places], covariance[..., places, :][..., places]
            noise = noise[..., places]
        if isinstance(observation_noise, Tensor):
            noise = self._given_noise(observation_noise, X)
        if observation_noise is not False:
            covariance = covariance + noise.diag_embed()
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
        variances = None if noise is None else self._given_noise(noise, X)
        moments = self._moments
        if n_points:
            moments = _Conditioned(moments, X.double(), Y.flatten(-2).double(), variances, outputs)
        shape = torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])
        return _Surrogate(moments, outputs, shape)

    def subset_output(self, idcs: list[int]) -> "_Surrogate":
        outputs = replace(self._outputs, shown=[self._outputs.shown[index] for index in idcs])
        return _Surrogate(self._moments, outputs, self.batch_shape)


class _Posterior(GPyTorchPosterior):
    @property
    def variance(self) -> Tensor:
        """Without GPyTorch's floor, which takes no account of the units of y."""
        variance = self.distribution.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return variance.reshape(self.mean.shape)


def as_botorch(gp: GPRegressor) -> Model:
    """The fitted `gp` as a BoTorch `Model` in the units of y, with the error bars of `predict`.

    It is batched, differentiable in its inputs, and can be conditioned and fantasised. It never
    negates, so BoTorch maximises y. Later changes to `gp` do not reach it. Several outputs give a
    multi-output model.
    """
    model = fitted_outputs(gp, "as_botorch")
    outputs = _Outputs(
        model.schema, torch.cat(list(map(_unit, model.models))), list(range(len(model.models)))
    )
    return _Surrogate(partial(_moments, model), outputs, torch.Size())
