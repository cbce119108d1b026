"""The inducing-point backends: FITC, VFE and SVGP."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._bases.landmarks import ROWS_PER_LANDMARK, kmeans_landmarks, spacing
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import Parameter, as_tensor
from scalegp.backends._low_rank import LowRank
from scalegp.backends._problem import Model, Problem
from scalegp.backends._stochastic import Schedule, train_on_minibatches
from scalegp.backends._weight_objective import Learnable

# A move of this many gaps between inducing points counts as much as a factor e in a length scale.
_STEP_IN_GAPS = 3.0


class _Inducing(LowRank):
    def __init__(
        self,
        *,
        n_inducing: int = 512,
        inducing: str | ArrayLike = "kmeans",
        max_iter: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.n_inducing = n_inducing
        self.inducing = inducing
        self.max_iter = max_iter
        self.precision = precision

    def _check(self, problem: Problem, model: Model) -> int:
        self._require_counts("n_inducing")
        if not isinstance(self.inducing, str):
            return len(self._given_points(problem))
        if self.inducing != "kmeans":
            raise ValueError(
                f'inducing must be "kmeans" or an array of points, not {self.inducing!r}.'
            )
        return min(self.n_inducing, problem.rows.count)

    def _given_points(self, problem: Problem) -> Tensor:
        names, width = problem.scaling.names, problem.scaling.n_columns
        if names and tuple(getattr(self.inducing, "columns", names)) != names:
            raise ValueError(f"inducing must have the columns of X, in their order: {names}.")
        points = as_tensor(self.inducing)
        if points.ndim != 2 or points.shape[1] != width or not len(points):
            raise ValueError(
                f"inducing has shape {tuple(points.shape)}. Give one row per point and the "
                f"{width} columns of X."
            )
        if not points.isfinite().all():
            raise ValueError("inducing has NaN or infinite values. Remove those points.")
        return problem.scaling.encode(points)

    def _learnable(self, problem: Problem, model: Model) -> Learnable:
        if isinstance(self.inducing, str):
            X = problem.rows.sample(ROWS_PER_LANDMARK * self.n_inducing, problem.seed).X
            coordinates = model.covariance.coordinates(X).detach()
            start = kmeans_landmarks(X, coordinates, self.n_inducing, problem.seed)
            # Points at every distinct row make the model exact, so moving them gains nothing.
            movable = len(start) < len(coordinates.unique(dim=0)) or len(X) < problem.rows.count
        else:
            start, movable = self._given_points(problem), True
        points = Parameter(start.requires_grad_(problem.optimize and movable), "points")
        if points.free:
            gaps = spacing(start.detach(), model.covariance.coordinates(start).detach())
            points.step = _STEP_IN_GAPS * gaps

        def make_basis(dtype: torch.dtype) -> Basis:
            return NystromBasis.at(model.covariance, model.scaling.project(points.value), dtype)

        return Learnable(model, make_basis, self._absorbs, [points])

    def _settled(self, learnable: Learnable) -> "_Inducing":
        (points,) = learnable.basis_parameters
        if points.free or isinstance(self.inducing, str):
            inducing = learnable.model.scaling.decode(points.value.detach()).numpy()
        else:
            inducing = np.array(self.inducing, dtype=float)
        return self._changed(n_inducing=len(inducing), inducing=inducing)

    def _restore_basis(self, model: Model, state: dict[str, Tensor]) -> Basis:
        return NystromBasis(model.covariance, state["points"], state["whitener"])


class VFE(_Inducing):
    """Titsias's variational bound on M inducing points. O(n M^2) time, O(M^2) memory.

    Args:
        n_inducing: M, capped at the number of distinct rows.
        inducing: `"kmeans"`, or starting points (M, d) in the user's units, which then set M.
        max_iter: The most L-BFGS iterations over all rows. `None` allows fewer as the rows grow,
            and none beyond 200,000, where minibatches do the learning.
        precision: `"auto"` computes the bulk products of a large fit in float32 if a probe
            against float64 passes. `"float64"` never does.
    """

    name = "vfe"


class FITC(_Inducing):
    """Inducing points, with the variance that they miss treated as extra noise in each row.

    It tends to underestimate the noise. The settings are those of `VFE`.
    """

    name = "fitc"
    _absorbs = True


class SVGP(_Inducing):
    """The bound of `VFE`, learned on minibatches, then one closed-form pass over all rows.

    Args:
        n_inducing, inducing, precision: As for `VFE`.
        batch_size: Rows per step.
        max_iter: The most steps. The fit stops earlier once the bound levels off.
        learning_rate: Adam's rate, for the kernel, the noise and the inducing points.
        natural_rate: The natural-gradient rate, for the variational parameters.
    """

    name = "svgp"

    def __init__(
        self,
        *,
        n_inducing: int = 512,
        inducing: str | ArrayLike = "kmeans",
        batch_size: int = Schedule.batch_size,
        max_iter: int = Schedule.max_iter,
        learning_rate: float = Schedule.learning_rate,
        natural_rate: float = Schedule.natural_rate,
        precision: str = "auto",
    ) -> None:
        super().__init__(
            n_inducing=n_inducing, inducing=inducing, max_iter=max_iter, precision=precision
        )
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.natural_rate = natural_rate

    def _check(self, problem: Problem, model: Model) -> int:
        self._require_counts("batch_size")
        self._require_rates("learning_rate", "natural_rate")
        return super()._check(problem, model)

    def _learn(self, learnable: Learnable, problem: Problem) -> Trace:
        steps = self.max_iter or Schedule.max_iter
        schedule = Schedule(self.batch_size, steps, self.learning_rate, self.natural_rate)
        with problem.progress.stage("Learning hyperparameters") as tick:
            return train_on_minibatches(learnable, problem, schedule, self.precision, tick)
