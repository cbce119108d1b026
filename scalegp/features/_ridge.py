"""Kernel ridge regression, and products with a kernel matrix that is never held whole."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from scalegp._bases.nystrom import NystromBasis
from scalegp._data.scaling import Scaling
from scalegp._estimator import validation
from scalegp._numerics.linalg import add_diagonal, cholesky, lower_product, solve_lower, spans
from scalegp._numerics.memory import chunk_rows, require_matrix
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.threads import serial_blas
from scalegp.features._maps import FeatureMap, bound_kernel, fitted_map, wants_exact
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._kernel import bind_alone

_TILE = 4096
_FALKON_FROM = 4096
_ROWS_PER_LANDMARK = 16


def _tiles(
    covariance: Covariance, scaling: Scaling, X: np.ndarray, points: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """The kernel between the user's inputs X and internal `points`, a few rows at a time."""
    for part in spans(len(X), chunk_rows(len(points))):
        yield part, covariance.matrix(scaling.encode(as_tensor(X[part])), points)


@torch.no_grad()
def _product(
    covariance: Covariance, scaling: Scaling, X: np.ndarray, points: Tensor, weights: Tensor
) -> np.ndarray:
    result = weights.new_zeros(len(X), *weights.shape[1:])
    for columns in spans(len(points), _TILE):
        for rows, tile in _tiles(covariance, scaling, X, points[columns]):
            result[rows] += tile @ weights[columns]
    return result.numpy()


def kernel_product(kernel: Any, A: ArrayLike, B: ArrayLike, V: ArrayLike) -> np.ndarray:
    """`kernel(A, B) @ V` for A (n, d), B (m, d) and V (m,) or (m, t), in memory linear in n + m."""
    left, right, weights = check_array(A), check_array(B), check_array(V, ensure_2d=False)
    if left.shape[1] != right.shape[1] or len(right) != len(weights):
        raise ValueError(
            "A and B need the same columns, and V a row for each of B's, but the shapes are "
            f"{left.shape}, {right.shape} and {weights.shape}."
        )
    points = as_tensor(right)
    covariance, scaling = bind_alone(kernel, points, tuple(getattr(A, "columns", ())) or None)
    return _product(covariance, scaling, left, scaling.encode(points), as_tensor(weights))


class KernelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Minimises `|y - f(X)|^2 + alpha |f|^2`. As in scikit-learn, there is no intercept.

    Args:
        kernel: As for `Nystrom`. If given, it replaces the kernel of `features`.
        alpha: The penalty.
        features: `"exact"`; a `RandomFourier` or `Nystrom`, which makes the fit linear in n; or
            `"auto"`, which is exact up to 2,000 rows and `Nystrom()` beyond.
        solver: `"direct"`; `"falkon"`, preconditioned conjugate gradients on M Nyström landmarks,
            at O(n M) an iteration in place of O(n M^2); or `"auto"`, which is Falkon from 4,096.
        max_iter: The most Falkon iterations.
        tol: The relative residual at which they stop.
        random_state: Seeds the landmarks of `"auto"`.

    Attributes:
        kernel_: The kernel, with every number filled in.
        n_iter_: Falkon's iterations; otherwise 1.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        alpha: float = 1.0,
        features: str | FeatureMap = "auto",
        solver: str = "auto",
        max_iter: int = 200,
        tol: float = 1e-6,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.features = features
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any) -> Self:
        """Learn from inputs (n, d) and targets (n,) or (n, t)."""
        validation.check_positive("alpha", self.alpha)
        validation.check_positive("tol", self.tol)
        validation.check_count("max_iter", self.max_iter)
        validation.require_target(y)
        if self.solver not in ("auto", "direct", "falkon"):
            raise ValueError(f'solver must be "auto", "direct" or "falkon", not {self.solver!r}.')
        inputs = validation.check_inputs(self, X, reset=True, geographic=False)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        validation.require_length(y, len(inputs))
        targets, self.n_iter_ = as_tensor(y).reshape(len(y), -1), 1
        self._map: FeatureMap | None = None
        with torch.no_grad(), serial_blas():
            if wants_exact(self.features, len(y)) and self.solver != "falkon":
                weights = self._solve_exactly(inputs, targets)
            else:
                weights = self._solve_on(
                    fitted_map(self, X, targets[:, 0], len(y)), inputs, targets
                )
        self._weights = weights.reshape(-1, *y.shape[1:])
        return self

    def _solve_exactly(self, X: np.ndarray, targets: Tensor) -> Tensor:
        remedy = "Use features=Nystrom(), which is linear in the rows."
        require_matrix(len(X), len(X), copies=4, what="Exact kernel ridge", remedy=remedy)
        covariance, scaling, rows = bound_kernel(self, self.kernel, X, None, 0)
        self._expansion, self.kernel_ = (covariance, scaling, rows.load().X), covariance.describe()
        matrix = covariance.matrix(self._expansion[2], self._expansion[2])
        return torch.cholesky_solve(targets, cholesky(add_diagonal(matrix, self.alpha))[0])

    def _solve_on(self, features: FeatureMap, X: np.ndarray, targets: Tensor) -> Tensor:
        basis, size, self.kernel_ = features._basis, features._n_features_out, features.kernel_
        if isinstance(basis, NystromBasis):
            self._expansion = basis.covariance, features._scaling, basis.points
            if self.solver == "falkon" or (self.solver == "auto" and size >= _FALKON_FROM):
                return self._falkon(basis, features._scaling, X, targets)
        elif self.solver == "falkon":
            raise ValueError('solver="falkon" needs features=Nystrom(...), or use solver="direct".')
        require_matrix(size, size, copies=4, what="The direct solver", remedy="Use fewer features.")
        gram, right = targets.new_zeros(size, size), targets.new_zeros(size, targets.shape[1])
        for part, values in features._chunks(X):
            gram += lower_product(values, values)
            right += values.T @ targets[part]
        weights = torch.cholesky_solve(right, cholesky(add_diagonal(gram, self.alpha))[0])
        if isinstance(basis, NystromBasis):
            return basis.whitener.T @ weights
        self._map = features
        return weights

    def _falkon(
        self, basis: NystromBasis, scaling: Scaling, X: np.ndarray, targets: Tensor
    ) -> Tensor:
        """Rudi, Carratino and Rosasco (2017), with each landmark weighted by the rows near it."""
        covariance, points, W, size = basis.covariance, basis.points, basis.whitener, basis.size
        sample = X[
            np.random.default_rng(0).choice(len(X), min(len(X), _ROWS_PER_LANDMARK * size), False)
        ]
        centres = covariance.coordinates(points)
        places = covariance.coordinates(scaling.encode(as_tensor(sample))).split(chunk_rows(size))
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in places])
        shares = nearest.bincount(minlength=size).double() + 0.5
        # The landmarks' own features, scaled to stand for all the rows.
        stand_ins = solve_lower(W, torch.eye(size, dtype=W.dtype))
        stand_ins *= (shares * len(X) / shares.sum()).sqrt()[:, None]
        factor, _ = cholesky(add_diagonal(lower_product(stand_ins, stand_ins), self.alpha))

        def normal_equations(vector: np.ndarray) -> np.ndarray:
            weights = W.T @ as_tensor(vector)
            total = sum(
                tile.T @ (tile @ weights) for _, tile in _tiles(covariance, scaling, X, points)
            )
            self.n_iter_ += 1
            return (W @ total).numpy() + self.alpha * vector

        def precondition(vector: np.ndarray) -> np.ndarray:
            half = solve_lower(factor, as_tensor(vector)[:, None])
            return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0].numpy()

        A, M = (
            LinearOperator((size, size), f, dtype=float) for f in (normal_equations, precondition)
        )
        right = W @ sum(
            tile.T @ targets[part] for part, tile in _tiles(covariance, scaling, X, points)
        )
        results = [cg(A, b.numpy(), rtol=self.tol, maxiter=self.max_iter, M=M) for b in right.T]
        self.n_iter_ = max((self.n_iter_ - 1) // len(results), 1)
        if any(unfinished for _, unfinished in results):
            message = (
                f"Falkon had not reached tol after {self.max_iter} iterations. Raise max_iter."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return W.T @ as_tensor([solution for solution, _ in results]).T

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predictions (q,) or (q, t) at inputs (q, d)."""
        check_is_fitted(self, "_weights")
        X = validation.check_inputs(self, X, reset=False, geographic=False)
        if self._map is not None:
            return torch.cat([values @ self._weights for _, values in self._map._chunks(X)]).numpy()
        covariance, scaling, points = self._expansion
        return _product(covariance, scaling, X, points, self._weights)
