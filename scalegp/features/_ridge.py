"""Kernel ridge regression (Saunders, Gammerman and Vovk, 1998).

    exactly:       f(x) = k(x, X) (K + alpha I)^-1 y
    on features:   f(x) = phi(x)' (Phi' Phi + alpha I)^-1 Phi' y

where K (n, n) is the kernel matrix of the training rows, and Phi (n, M) holds their features.
"""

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

from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import add_diagonal, cholesky, lower_product
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime import arguments
from scalegp._runtime.devices import on_host, serial_blas
from scalegp._runtime.memory import require_matrix
from scalegp._table import arrays
from scalegp.features._maps import Map, bind_to_rows, fitted_map, wants_exact
from scalegp.features._solvers import (
    KernelExpansion,
    Settings,
    Solution,
    solve_doubly_stochastic,
    solve_eigenpro,
    solve_falkon,
)

_FALKON_FROM = 4096
_STOCHASTIC = ("eigenpro", "doubly_stochastic")
_UNFINISHED = {
    "falkon": "Falkon had not reached tol",
    "eigenpro": "EigenPro had not reached tol",
    "doubly_stochastic": "The doubly stochastic fit was still improving",
}
_SOLVERS = ("auto", "direct", *_UNFINISHED)


def _solve_penalised(matrix: Tensor, alpha: float, right: Tensor) -> Tensor:
    """`(matrix + alpha I)^-1 right`, from the lower triangle of `matrix`."""
    factor, _ = cholesky(add_diagonal(matrix, alpha))
    return torch.cholesky_solve(right, factor)


def _solve_directly(features: Map, X: np.ndarray, targets: Tensor, alpha: float) -> Tensor:
    """`(Phi' Phi + alpha I)^-1 Phi' y`, (M, t), from one pass over the rows."""
    size = features._n_features_out
    require_matrix(size, size, copies=4, what="The direct solver", remedy="Use fewer features.")
    gram, right = targets.new_zeros(size, size), targets.new_zeros(size, targets.shape[1])
    for part, values in features._chunks(X):
        gram += lower_product(values, values)
        right += values.T @ targets[part]
    return _solve_penalised(gram, alpha, right)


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
        with torch.no_grad(), serial_blas():
            solution = self._solve(X, inputs, targets)
        self._map, self.n_iter_ = solution.features, solution.n_iterations
        self._weights = solution.weights.reshape(-1, *y.shape[1:])
        if not solution.converged:
            unfinished = _UNFINISHED.get(self.solver, _UNFINISHED["falkon"])
            message = f"{unfinished} after {self.max_iter} iterations. Raise max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _solve(self, table: Any, X: np.ndarray, targets: Tensor) -> Solution:
        """`table` is the user's, and X (n, d) its numbers. The `targets` are (n, t)."""
        rng = np.random.default_rng(arguments.draw_seed(self.random_state))
        tol = self.tol or (1e-3 if self.solver == "eigenpro" else 1e-6)
        settings = Settings(self.alpha, tol, self.max_iter, rng)
        if self.solver in _STOCHASTIC:
            if not (isinstance(self.features, str) and self.features in ("auto", "exact")):
                raise ValueError(
                    f'solver="{self.solver}" takes the exact kernel. Leave features= out.'
                )
            if self.solver == "eigenpro":
                return solve_eigenpro(self._at_rows(X), targets, settings)
            return solve_doubly_stochastic(self._at_rows(X), X, targets, settings)

        if wants_exact(self.features, len(X)) and self.solver != "falkon":
            remedy = "Use features=Nystrom(), which is linear in the rows."
            require_matrix(len(X), len(X), copies=4, what="Exact kernel ridge", remedy=remedy)
            exact = self._at_rows(X)
            matrix = exact.covariance.matrix(exact.points, exact.points)
            return Solution(exact, _solve_penalised(matrix, self.alpha, targets))

        features: Any = fitted_map(self, table, targets[:, 0], len(X))
        self.kernel_, basis = features.kernel_, getattr(features, "_basis", None)
        if not isinstance(basis, NystromBasis):
            if self.solver == "falkon":
                raise ValueError('solver="falkon" needs features=Nystrom(...), or use "direct".')
            return Solution(features, _solve_directly(features, X, targets, self.alpha))
        # With the whitener folded into the weights, a prediction costs O(M) and not O(M^2).
        expansion = KernelExpansion(basis.covariance, features._scaling, basis.points)
        if self.solver == "falkon" or (self.solver == "auto" and basis.size >= _FALKON_FROM):
            return solve_falkon(expansion, basis.whitener, X, targets, settings)
        weights = _solve_directly(features, X, targets, self.alpha)
        return Solution(expansion, basis.whitener.T @ weights)

    def _at_rows(self, X: np.ndarray) -> KernelExpansion:
        covariance, scaling, rows = bind_to_rows(self, self.kernel, X, y=None, seed=0)
        self.kernel_ = covariance.describe()
        return KernelExpansion(covariance, scaling, rows.load().X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predictions (q,) or (q, t) at inputs (q, d)."""
        check_is_fitted(self, "_weights")
        X = arrays.check_inputs(self, X, reset=False, geographic=False)
        return self._map._times(X, self._weights).numpy()
