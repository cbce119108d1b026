"""Questions about a prior: draws from it, and the evidence of a model's rows under another."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from scalegp._data.rows import ArrayRows
from scalegp._data.scaling import Scaling
from scalegp._data.target import TargetTransform
from scalegp._model.fitted import FittedModel
from scalegp._numerics.linalg import covariance_root
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.memory import require_matrix
from scalegp._selection.fitting import fit_backend
from scalegp._selection.propagation import fit_by_propagation
from scalegp.backends._problem import Problem
from scalegp.kernels._covariance import Context
from scalegp.kernels._inspection import missing_numbers
from scalegp.kernels._kernel import bind, check_kernel
from scalegp.likelihoods._base import ObservationModel


def require_numbers(kernel: Any, what: str) -> None:
    """A missing variance may stand for 1, but no other number has a value without the rows."""
    example = "as in Matern(2.5, lengthscale=1.0, variance=1.0)"
    if kernel is None or isinstance(kernel, str):
        raise ValueError(f"{what} needs a kernel that has its numbers, {example}. Or fit first.")
    if missing := sorted(missing_numbers(check_kernel(kernel)) - {"variance"}):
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
    problem = Problem(
        rows=ArrayRows.of(rows),
        scaling=model.scaling,
        trend=model.prior.trend,
        observations=ObservationModel(model.likelihood, model.target),
        kernel=bind(kernel, context).describe(),
        noise=noise,
        optimize=False,
        seed=seed,
    )
    if model.pseudo.is_gaussian:
        fit = fit_backend(problem, model.backend)
    else:
        fit = fit_by_propagation(problem, rows, model.backend)
    return replace(model, pseudo=fit.pseudo).log_evidence
