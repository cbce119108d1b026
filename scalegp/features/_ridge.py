"""Kernel ridge regression (Saunders, Gammerman and Vovk, 1998).

    exactly:       f(x) = k(x, X) (K + alpha I)^-1 y
    on features:   f(x) = phi(x)' (Phi' Phi + alpha I)^-1 Phi' y

where K (n, n) is the kernel matrix of the training rows, and Phi (n, M) holds their features.
"""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from scalegp._bases.fourier import FourierBasis
from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import add_diagonal, cholesky, lower_product
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime import arguments
from scalegp._runtime.devices import on_host, serial_blas
from scalegp._runtime.memory import require_matrix
from scalegp._table import arrays
from scalegp.features._maps import Map, Nystrom, bind_to_rows, fitted_map, wants_exact
from scalegp.features._solvers import (
    KernelExpansion,
    Solution,
    evaluate_waves,
    solve_doubly_stochastic,
    solve_eigenpro,
    solve_falkon,
)

_FALKON_FROM = 4096
_STOCHASTIC = ("eigenpro", "doubly_stochastic")
_SOLVERS = ("auto", "direct", "falkon", *_STOCHASTIC)


def _solve_penalised(matrix: Tensor, alpha: float, right: Tensor) -> Tensor:
    """`(matrix + alpha I)^-1 right`, from the lower triangle of `matrix`."""
    factor, _ = cholesky(add_diagonal(matrix, alpha))
    return torch.cholesky_solve(right, factor)


@dataclass(eq=False, repr=False)
class KernelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Minimises `|y - f(X)|^2 + alpha |f|^2`. As in scikit-learn, there is no intercept.

    Args:
        kernel: As for `Nystrom`. If given, it replaces the kernel of `features`.
        alpha: The penalty.
        features: `"exact"`; a `RandomFourier` or `Nystrom`, which makes the fit linear in n; any
            scikit-learn transformer, whose features take the place of the kernel; or `"auto"`,
            which is exact up to 2,000 rows and `Nystrom()` beyond.
        solver: `"direct"`; `"falkon"`, preconditioned conjugate gradients on M Nyström landmarks,
            at O(n M) an iteration in place of O(n M^2); or `"auto"`, which is Falkon from 4,096.
            `"eigenpro"` and `"doubly_stochastic"` take the exact kernel in O(n) memory, by
            stochastic gradients.
        max_iter: The most passes over the rows; or the steps of `"doubly_stochastic"`.
        tol: The relative residual at which passes stop. `None` is 1e-6, and for EigenPro 1e-3.
        random_state: Seeds the landmarks of `"auto"`, and the stochastic solvers.

    Attributes:
        kernel_: The kernel, with every number filled in.
        n_iter_: The solver's iterations; 1 for the direct one.
    """

    kernel: Any = None
    _: KW_ONLY
    alpha: float = 1.0
    features: Any = "auto"
    solver: str = "auto"
    max_iter: int = 200
    tol: float | None = None
    random_state: Any = 0

    def fit(self, X: ArrayLike, y: Any) -> Self:
        """Learn from inputs (n, d) and targets (n,) or (n, t)."""
        arguments.check_positive("alpha", self.alpha)
        if self.tol is not None:
            arguments.check_positive("tol", self.tol)
        arguments.check_count("max_iter", self.max_iter)
        arrays.require_target(y)
        if self.solver not in _SOLVERS:
            raise ValueError(f"solver must be one of {list(_SOLVERS)}, not {self.solver!r}.")
        inputs = arrays.check_inputs(self, X, reset=True, geographic=False)
        y = check_array(on_host(y), ensure_2d=False, dtype=np.float64, input_name="y")
        arrays.require_length(y, len(inputs))
        targets = as_tensor(y).reshape(len(y), -1)

        self.n_iter_ = 1
        # The weights multiply whichever of these there is, or else the terms of `_expansion`.
        self._waves: FourierBasis | None = None
        self._map: Map | None = None
        with torch.no_grad(), serial_blas():
            if self.solver in _STOCHASTIC:
                weights = self._solve_stochastically(inputs, targets)
            elif wants_exact(self.features, len(y)) and self.solver != "falkon":
                weights = self._solve_exactly(inputs, targets)
            else:
                features = fitted_map(self, X, targets[:, 0], len(y))
                weights = self._solve_on_features(features, inputs, targets)
        self._weights = weights.reshape(-1, *y.shape[1:])
        return self

    def _solve_exactly(self, X: np.ndarray, targets: Tensor) -> Tensor:
        """The weights (n, t) of the kernels at the training rows."""
        remedy = "Use features=Nystrom(), which is linear in the rows."
        require_matrix(len(X), len(X), copies=4, what="Exact kernel ridge", remedy=remedy)
        self._expand_at(X)
        points = self._expansion.points
        matrix = self._expansion.covariance.matrix(points, points)
        return _solve_penalised(matrix, self.alpha, targets)

    def _expand_at(self, X: np.ndarray) -> None:
        covariance, scaling, rows = bind_to_rows(self, self.kernel, X, y=None, seed=0)
        self._expansion = KernelExpansion(covariance, scaling, rows.load().X)
        self.kernel_ = covariance.describe()

    def _solve_stochastically(self, X: np.ndarray, targets: Tensor) -> Tensor:
        if not (isinstance(self.features, str) and self.features in ("auto", "exact")):
            raise ValueError(f'solver="{self.solver}" takes the exact kernel. Leave features= out.')
        self._expand_at(X)
        expansion = self._expansion
        rng = np.random.default_rng(arguments.draw_seed(self.random_state))
        shared: dict[str, Any] = {"alpha": self.alpha, "max_iter": self.max_iter, "rng": rng}
        if self.solver == "eigenpro":
            solution = solve_eigenpro(expansion, targets, tol=self.tol or 1e-3, **shared)
            return self._weights_of(solution, "EigenPro had not reached tol")
        self._waves, solution = solve_doubly_stochastic(
            expansion.covariance, expansion.points, targets, **shared
        )
        return self._weights_of(solution, "The doubly stochastic fit was still improving")

    def _weights_of(self, solution: Solution, unfinished: str) -> Tensor:
        self.n_iter_ = solution.n_iterations
        if not solution.converged:
            warnings.warn(
                f"{unfinished} after {self.max_iter} iterations. Raise max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return solution.weights

    def _solve_on_features(self, features: Map, X: np.ndarray, targets: Tensor) -> Tensor:
        """The weights (M, t) of Fourier features, or of the kernels at Nyström's landmarks."""
        self.kernel_ = features.kernel_
        if not isinstance(features, Nystrom):
            if self.solver == "falkon":
                raise ValueError(
                    'solver="falkon" needs features=Nystrom(...), or use solver="direct".'
                )
            self._map = features
            return self._solve_directly(features, X, targets)

        basis = features._basis
        assert isinstance(basis, NystromBasis)
        # With the whitener folded into the weights, a prediction costs O(M) and not O(M^2).
        self._expansion = KernelExpansion(basis.covariance, features._scaling, basis.points)
        falkon_pays = self.solver == "auto" and basis.size >= _FALKON_FROM
        if self.solver == "falkon" or falkon_pays:
            return self._solve_iteratively(basis.whitener, X, targets)
        return basis.whitener.T @ self._solve_directly(features, X, targets)

    def _solve_directly(self, features: Map, X: np.ndarray, targets: Tensor) -> Tensor:
        """`(Phi' Phi + alpha I)^-1 Phi' y`, (M, t), from one pass over the rows."""
        size = features._n_features_out
        require_matrix(size, size, copies=4, what="The direct solver", remedy="Use fewer features.")
        gram = targets.new_zeros(size, size)
        right = targets.new_zeros(size, targets.shape[1])
        for part, values in features._chunks(X):
            gram += lower_product(values, values)
            right += values.T @ targets[part]
        return _solve_penalised(gram, self.alpha, right)

    def _solve_iteratively(self, whitener: Tensor, X: np.ndarray, targets: Tensor) -> Tensor:
        solution = solve_falkon(
            self._expansion,
            whitener,
            X,
            targets,
            alpha=self.alpha,
            tol=self.tol or 1e-6,
            max_iter=self.max_iter,
        )
        return self._weights_of(solution, "Falkon had not reached tol")

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predictions (q,) or (q, t) at inputs (q, d)."""
        check_is_fitted(self, "_weights")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        if self._waves is not None:
            points = self._expansion.scaling.encode(as_tensor(X))
            return evaluate_waves(self._waves, points, self._weights).numpy()
        if self._map is None:
            return self._expansion.evaluate(X, self._weights)
        parts = [values @ self._weights for _, values in self._map._chunks(X)]
        return torch.cat(parts).numpy()
