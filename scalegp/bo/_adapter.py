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

from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._model.fitted import FittedModel
from scalegp._model.gradient import tensor_features
from scalegp._numerics.linalg import cholesky_each, solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._outputs.model import Group, SeveralOutputs
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._search.local_scale import Shape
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


# From latent values (..., m, nodes) to the mean and the variance of y at each.
_GivenLatent = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _in_units_of_y(mean: Tensor, covariance: Tensor, given_latent: _GivenLatent) -> Moments:
    """From the latent moments. The nodes are held, and gradients pass through their weights."""
    least_variance = (1e-8 * mean.detach()).square() + 1e-200  # or rounding would swamp the nodes
    std = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(least_variance).sqrt()
    nodes, weights = mean.new_tensor(_NODES), mean.new_tensor(_WEIGHTS)
    f = (mean[..., None] + std[..., None] * nodes).detach()
    values, noises = map(mean.new_tensor, given_latent(f.cpu().numpy()))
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


def _units(centres: Tensor, scales: Tensor, given_latent: _GivenLatent) -> Tensor:
    """The variances (t,) of y's means, if the latent values have these means and stds (t,)."""
    return _in_units_of_y(centres, scales.square().diag(), given_latent).covariance.diagonal()


@dataclass(frozen=True)
class _OfModel:
    """The moments at X (..., q, d), given the training rows."""

    model: FittedModel

    def __call__(self, X: Tensor) -> Moments:
        scaling = self.model.scaling
        set_size, n_columns = X.shape[-2:]
        in_sets = X.reshape(-1, set_size, n_columns)
        features = tensor_features(self.model.schema, self.model.filled, in_sets)
        sets = scaling.encode(features)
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
        mean, covariance = target.inverse(mean).to(X), covariance.to(X) * target.variance_unit
        noise, gain = torch.full_like(mean, self.model.noise), np.ones(mean.shape)
        if not self.model.is_uniform:
            # The gradient holds the local error bars as they are at each point.
            variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)
            points = features.detach().flatten(0, 1).cpu().numpy()
            at, spread = (one.detach().cpu().numpy().ravel() for one in (mean, variance))
            local = self.model.shape(points, at, spread)
            shape = self.model.final_shape(spread, local)
            gain = self._gain(at, spread, local).reshape(mean.shape)
            stretch = mean.new_tensor(shape.latent_ratio).view_as(mean)
            covariance = covariance * stretch[..., None] * stretch[..., None, :]
            noise = noise * mean.new_tensor(shape.noise_ratio).view_as(mean) ** 2
        noise = noise + self.model.latent_noise_var
        if self.model.likelihood._conjugate and self.model.warp is None:
            return Moments(mean, covariance, noise)
        given_latent = partial(self._given_latent, noise.cpu().numpy(), gain)
        return _in_units_of_y(mean, covariance, given_latent)

    def units(self) -> Tensor:
        """(1,), about the variance of the function in the units of y."""
        target = self.model.target
        given_latent = partial(self._given_latent, np.full(1, self.model.noise), np.ones(1))
        return _units(as_tensor([target.centre]), as_tensor([target.scale]), given_latent)

    def _gain(self, mean: np.ndarray, variance: np.ndarray, shape: Shape | None) -> np.ndarray:
        """That of `FunctionPredictive`, from the stationary moments (n,)."""
        function = self.model.function(self.model.observed(mean, variance, {}, shape))
        return getattr(function, "gain", np.ones(len(mean)))

    def _given_latent(
        self, noise: np.ndarray, gain: np.ndarray, f: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        known = np.broadcast_to(noise[..., None], f.shape).ravel()
        distribution = self.model.likelihood._predictive(f.ravel(), np.zeros(f.size), known, 1.0)
        distribution = self.model.unwarped(distribution, np.array(self.model.mean_noise_var))
        mean, std = (
            gain[..., None] * one.reshape(f.shape) for one in (distribution.mean, distribution.std)
        )
        return mean + (1 - gain[..., None]) * getattr(self.model.warp, "floor", 0.0), std**2

    def _internal(self, sets: Tensor) -> tuple[Tensor, Tensor]:
        if sets.shape[1] > 1:
            return self.model.posterior.joint(sets)
        mean, variance = self.model.posterior.marginals(sets[:, 0])
        return mean, variance.clamp_min(_LEAST_VARIANCE)


@dataclass(frozen=True)
class _OfOutputs:
    """The same for several outputs."""

    model: SeveralOutputs

    def __call__(self, X: Tensor) -> Moments:
        n_outputs = len(self.model.names)
        size = X.shape[-2] * n_outputs
        remedy = "Use fewer points, or a smaller batch_limit."
        n_rows = X.shape[:-2].numel() * size
        require_matrix(n_rows, size, copies=8, what="A batch of posteriors", remedy=remedy)
        parts = [([output], _OfModel(one)(X)) for output, one in self.model.alone.items()]
        parts += [(group.outputs, self._of_group(group, X)) for group in self.model.groups]
        mean, noise = (X.new_zeros(*X.shape[:-2], size) for _ in range(2))
        covariance = X.new_zeros(*mean.shape, size)
        for outputs, own in parts:
            places = torch.arange(size).view(-1, n_outputs)[:, outputs].flatten()
            mean[..., places], noise[..., places] = own.mean, own.noise
            covariance[..., places[:, None], places] = own.covariance
        return Moments(mean, covariance, noise)

    def units(self) -> Tensor:
        """(t,), as for one."""
        return torch.cat([_OfModel(one).units() for one in self.model.models])

    def _of_group(self, group: Group, X: Tensor) -> Moments:
        models = [self.model.models[output] for output in group.outputs]
        features = tensor_features(self.model.schema, self.model.filled, X)
        mean, covariance = (part.to(X) for part in group.joint_at(group.scaling.encode(features)))
        covariance = covariance.flatten(-2).flatten(-3, -2)
        variances = covariance.diagonal(dim1=-2, dim2=-1).detach().clamp_min(0).cpu().numpy()
        pairs = zip(models, variances.reshape(-1, len(models)).T, strict=True)
        stretches = [model.final_shape(variance, None).latent_ratio for model, variance in pairs]
        stretch = np.column_stack(stretches)
        noise = stretch**2 * [one.noise for one in models] + [
            one.latent_noise_var for one in models
        ]
        ratio = mean.new_tensor(stretch.reshape(variances.shape))
        covariance = covariance * ratio[..., None] * ratio[..., None, :]
        mean, noise = mean.flatten(-2), noise.reshape(variances.shape)
        if not any(model.warp for model in models):
            return Moments(mean, covariance, mean.new_tensor(noise))

        def given_latent(f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            means, spreads = np.empty_like(f), np.empty_like(f)
            for place, model in enumerate(models):
                own = slice(place, None, len(models))
                one, at = _OfModel(model), mean[..., own].detach().cpu().numpy()
                gain = one._gain(at.ravel(), variances[..., own].ravel(), None).reshape(at.shape)
                found = one._given_latent(noise[..., own], gain, f[..., own, :])
                means[..., own, :], spreads[..., own, :] = found
            return means, spreads

        return _in_units_of_y(mean, covariance, given_latent)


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
        return _Surrogate(self._moments, self._outputs.among(idcs), self.batch_shape)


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
    has_several = isinstance(gp, GPRegressor) and gp._output_names()
    model = gp._record() if has_several else fitted_model(gp, "as_botorch")
    moments = _OfModel(model) if isinstance(model, FittedModel) else _OfOutputs(model)
    units = moments.units()
    return _Surrogate(moments, _Outputs(model.schema, units, list(range(len(units)))), torch.Size())
