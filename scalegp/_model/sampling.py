"""Draws of the latent function, from a prior or as paths; and the evidence under another prior."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._model.fitted import FittedModel, in_chunks
from scalegp._model.gradient import tensor_features
from scalegp._model.preparation import problem_like
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import require_matrix
from scalegp._search.fitting import fit_backend
from scalegp._search.routes import fit_by_propagation
from scalegp._table.rows import ArrayRows
from scalegp._table.scaling import Scaling, TargetTransform
from scalegp.backends._base import Paths
from scalegp.kernels._covariance import Context
from scalegp.kernels._inspection import missing_hyperparameters
from scalegp.kernels._kernel import bind, check_kernel


def require_hyperparameters(kernel: Any, what: str) -> None:
    """A missing variance may stand for 1, but no other number has a value without the rows."""
    example = "as in Matern(2.5, lengthscale=1.0, variance=1.0)"
    if kernel is None or isinstance(kernel, str):
        raise ValueError(f"{what} needs a kernel that has its numbers, {example}. Or fit first.")
    if missing := sorted(missing_hyperparameters(check_kernel(kernel)) - {"variance"}):
        raise ValueError(f"{what} needs the kernel's {' and '.join(missing)}, {example}.")


def require_draws(n_points: int) -> None:
    remedy = "Ask for fewer points at a time."
    require_matrix(n_points, n_points, copies=5, what="The prior's covariance", remedy=remedy)


@torch.no_grad()
def unfitted_covariance(
    kernel: Any, X: np.ndarray, geographic: bool, names: tuple[str, ...] | None
) -> np.ndarray:
    """(q, q) at inputs (q, d), in the user's units."""
    centre = Scaling.of(ArrayRows(X, np.zeros(len(X))), None, geographic, names).centre
    scaling = Scaling(centre, torch.ones_like(centre), TargetTransform(), geographic, names)
    points = scaling.encode(as_tensor(X))
    return bind(kernel, Context(scaling)).matrix(points, points).numpy()


def draws(covariance: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """(q, n_samples), about 0."""
    root = covariance_root(torch.from_numpy(covariance)).numpy()
    return root @ rng.standard_normal((len(root), n_samples))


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


@dataclass(frozen=True, repr=False)
class SamplePaths:
    """Fixed draws of the latent function, from `GPRegressor.sample_paths`."""

    _model: FittedModel
    _draw: Paths
    # One standard normal number for each draw, by which it departs where an input is missing.
    _in_gaps: np.ndarray

    def __call__(self, X: Any) -> Any:
        """Values (q, n_samples) at X (q, d). A tensor (..., d) gives a differentiable tensor."""
        if isinstance(X, Tensor):
            return self._at_tensor(X)
        X = self._model.schema.inputs(X)
        return self._in_y_units(X, self._latent(X))

    def _in_y_units(self, X: np.ndarray, latent: Any) -> Any:
        model = self._model
        is_same_everywhere = model.is_uniform or model.unasked is None
        observed = model.noise_distribution() if is_same_everywhere else model.predictive(X, {})
        return model.in_y_units(latent, observed)

    def _latent(self, X: np.ndarray) -> np.ndarray:
        """Of the GP's own function, at features (q, D)."""
        model = self._model
        n_samples = len(self._in_gaps)
        require_matrix(len(X), n_samples, copies=2, what="The draws", remedy="Ask for fewer.")
        width = max(model.posterior.width, n_samples)
        values = model.target.inverse(in_chunks(self._draw, model.filled(X), model.scaling, width))
        if model.has_gaps(X):
            values += np.outer(
                np.sqrt(model.imputation_variance(X, model.latent_mean(X))), self._in_gaps
            )
        if model.is_uniform:
            return values
        mean, std_ratio = (column[:, None] for column in model.std_ratio(X))
        return mean + std_ratio * (values - mean)

    def _at_tensor(self, X: Tensor) -> Tensor:
        model = self._model
        model.schema.check_tensor(X)
        features = tensor_features(model.schema, model.filled, X.reshape(-1, X.shape[-1]).double())
        points = model.scaling.encode(features)
        values, inputs = model.target.inverse(self._draw(points)), features.detach().cpu().numpy()
        if not model.is_uniform:
            # The gradient holds the stretch as it is at each point.
            _, std_ratio = model.std_ratio(inputs)
            mean = model.target.inverse(model.posterior.mean(points))[:, None]
            values = mean + torch.from_numpy(std_ratio).to(values)[:, None] * (values - mean)
        values = self._in_y_units(inputs, values)
        return values.reshape(*X.shape[:-1], -1).to(X.device, torch.result_type(X, 1.0))
