"""Draws of the latent function, from a prior or as paths; and the evidence under another prior."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._model.fitted import FittedModel, in_chunks
from scalegp._model.gradient import tensor_features
from scalegp._model.parts import Outputs, Part, mixed_draws, normal_draws
from scalegp._model.preparation import problem_like
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import require_matrix
from scalegp._search.fitting import fit_backend
from scalegp._search.routes import fit_by_propagation
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Scaling, TargetTransform
from scalegp._table.schema import Schema
from scalegp.backends._base import Paths
from scalegp.kernels._covariance import Context
from scalegp.kernels._inspection import missing_hyperparameters
from scalegp.kernels._kernel import bind, check_kernel

FEWER_DRAWS = "Ask for fewer."


def require_hyperparameters(kernel: Any, what: str) -> None:
    """A missing variance may stand for 1, but no other number has a value without the rows."""
    example = "as in Matern(2.5, lengthscale=1.0, variance=1.0)"
    if kernel is None or isinstance(kernel, str):
        raise ValueError(f"{what} needs a kernel that has its numbers, {example}. Or fit first.")
    if missing := sorted(missing_hyperparameters(check_kernel(kernel)) - {"variance"}):
        raise ValueError(f"{what} needs the kernel's {' and '.join(missing)}, {example}.")


def _require_draws(n_points: int) -> None:
    remedy = "Ask for fewer points at a time."
    require_matrix(n_points, n_points, copies=5, what="The prior's covariance", remedy=remedy)


@torch.no_grad()
def unfitted_draws(
    kernel: Any, schema: Schema, X: np.ndarray, n_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """(q, n_samples) about 0, at inputs (q, d) in the user's units."""
    _require_draws(len(X))
    columns = schema.geographic, schema.names
    centre = Scaling.of(ArrayRows(X, np.zeros(len(X))), None, *columns).centre
    scaling = Scaling(centre, torch.ones_like(centre), TargetTransform(), *columns)
    points = scaling.encode(as_tensor(X))
    covariance = bind(kernel, Context(scaling)).matrix(points, points)
    return normal_draws(covariance.numpy(), n_samples, rng)


def prior_draws(
    model: Outputs, X: np.ndarray, n_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """(q, n_samples) or (q, t, n_samples) about the estimated trend, at features (q, D)."""
    _require_draws(len(X))

    def of_part(part: Part) -> list[np.ndarray]:
        terms = part.prior_terms(part.first.filled(X))
        values = part.trends(X)[..., None] + mixed_draws(terms, n_samples, rng)
        pairs = zip(part.models, values.swapaxes(0, 1), strict=True)
        return [one.in_y_units(f, one.noise_distribution()) for one, f in pairs]

    return model.stacked(model.each(of_part), 1)


def evidence_under(model: FittedModel, kernel: Any, noise: float, seed: int) -> float:
    """The log evidence of the model's rows, with this kernel and noise in place of its own."""
    rows = model.pseudo.kept_rows
    if rows is None or not model.pseudo.keeps_rows:
        raise ValueError(
            f'This "{model.backend.name}" model keeps no rows. Fit another with optimize=False at '
            "those numbers, and read its log_evidence_."
        )
    # Binding it apart from the rows gives a missing variance its 1.
    context = Context(model.scaling, unit=model.target.variance_unit)
    held = {"kernel": bind(kernel, context).describe(), "noise": noise, "optimize": False}
    problem = problem_like(model.prior, rows, model.likelihood, seed=seed, **held)
    if model.pseudo.is_gaussian:
        fit = fit_backend(problem, model.backend)
    else:
        fit = fit_by_propagation(problem, rows, model.backend)
    return replace(model, pseudo=fit.pseudo).log_evidence


class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    def __init__(self, model: Outputs, n_samples: int, rng: np.random.Generator) -> None:
        self._model = model
        # Where an input is missing, each draw departs by a standard normal number of its own.
        self._draws: dict[int, tuple[Paths, np.ndarray]] = {
            part.outputs[0]: (
                part.posterior.paths(n_samples, rng),
                rng.standard_normal((len(part.outputs), n_samples)),
            )
            for part in model.parts
        }

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        model, schema = self._model, self._model.schema
        if not isinstance(X, Tensor):
            return self._values(schema.inputs(X), in_y_units=True).numpy()
        schema.check_tensor(X)
        features = tensor_features(schema, model.filled, X.reshape(-1, X.shape[-1]).double())
        values = self._values(features, in_y_units=True)
        return values.reshape(*X.shape[:-1], *values.shape[1:]).to(
            X.device, torch.result_type(X, 1.0)
        )

    def _latent(self, X: np.ndarray) -> np.ndarray:
        """Of the GP's own function, at features (q, D)."""
        return self._values(X, in_y_units=False).numpy()

    def _values(self, X: np.ndarray | Tensor, in_y_units: bool) -> Tensor:
        each = self._model.each(lambda part: self._of_part(part, X, in_y_units))
        return torch.stack(each, 1) if self._model.names else each[0]

    def _of_part(self, part: Part, X: np.ndarray | Tensor, in_y_units: bool) -> Iterator[Tensor]:
        """(q, n_samples) for each of its outputs."""
        draw, in_gaps = self._draws[part.outputs[0]]
        first, points = part.first, None
        if isinstance(X, Tensor):
            points, X = first.scaling.encode(X), X.detach().cpu().numpy()
            values = draw(points)
        else:
            require_matrix(len(X), in_gaps.size, copies=2, what="The draws", remedy=FEWER_DRAWS)
            width = max(part.posterior.width, in_gaps.size)
            values = torch.from_numpy(in_chunks(draw, first.filled(X), first.scaling, width))
        values = part.target.inverse(values).reshape(len(X), *in_gaps.shape)
        if first.has_gaps(X):
            values += torch.from_numpy(np.sqrt(part.imputation_variance(X))[..., None] * in_gaps)

        if not all(model.is_uniform for model in part.models):
            latents = part.latents(X, as_new=True)
            means = as_tensor([latent.mean for latent in latents])
            if points is not None:
                # The gradient follows the mean, and holds the stretch as it is at each point.
                means = part.target.inverse(part.posterior.mean(points)).reshape(len(X), -1).T
        for place, (model, f) in enumerate(zip(part.models, values.unbind(1), strict=True)):
            observed = model.noise_distribution()
            if not model.is_uniform:
                mean, variance, shape = latents[place]
                observed, centre = model.observed(mean, variance, {}, shape), means[place, :, None]
                ratio = f.new_tensor(model.final_shape(variance, shape).latent_ratio)
                f = centre + ratio[:, None] * (f - centre)
            yield model.in_y_units(f, observed) if in_y_units else f
