"""Products `k(X, Z) V` that never hold the whole matrix, and iterative solvers of kernel ridge."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.utils.validation import check_array
from torch import Tensor

from scalegp._bases.fourier import FourierBasis, FourierDraw
from scalegp._numerics.linalg import add_diagonal, cholesky, lower_product, solve_lower
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.scaling import Scaling
from scalegp.features._maps import Map
from scalegp.kernels._covariance import Covariance
from scalegp.kernels._kernel import bind_alone

_TILE_COLUMNS = 4096
_ROWS_PER_LANDMARK = 16  # in Falkon's preconditioner
_SAMPLE_ROWS = 3000  # of EigenPro
# The eigenvectors of a sample hold for all the rows only as far as this share of its size.
_SHARE_OF_DIRECTIONS = 0.1
# Of the doubly stochastic solver.
_BATCH_ROWS = 4096
_FEATURES_A_STEP = 256
_EIGENVALUE_ROWS = 500
# It has converged if the last half of its steps lowered the squared error by less than this share.
_LEVELLED = 0.05


class Settings(NamedTuple):
    """Those of `KernelRidge`, for an iterative solver."""

    alpha: float
    tol: float
    max_iter: int
    rng: np.random.Generator


class Solution(NamedTuple):
    """The weights (m, t) of some `features`, and the iterations that a target took."""

    features: Map
    weights: Tensor
    n_iterations: int = 1
    converged: bool = True


class KernelExpansion(Map):
    """The features `k(x, z_j)`, for `points` z_j (m, d) that `scaling` has already standardised."""

    def __init__(self, covariance: Covariance, scaling: Scaling, points: Tensor) -> None:
        self.covariance, self.scaling, self.points = covariance, scaling, points
        self._n_features_out = len(points)

    def _features(self, X: np.ndarray) -> Tensor:
        return self.covariance.matrix(self.scaling.encode(as_tensor(X)), self.points)

    def _times(self, X: np.ndarray, weights: Tensor) -> Tensor:
        """A strip of the points at a time, as they may be as many as the rows."""
        result = weights.new_zeros(len(X), *weights.shape[1:])
        for strip in spans(len(self.points), _TILE_COLUMNS):
            some = KernelExpansion(self.covariance, self.scaling, self.points[strip])
            for rows, tile in some._chunks(X):
                result[rows] += tile @ weights[strip]
        return result


class _Waves(Map):
    def __init__(self, basis: FourierBasis, scaling: Scaling) -> None:
        self._basis, self._scaling, self._n_features_out = basis, scaling, basis.size

    def _features(self, X: np.ndarray) -> Tensor:
        return self._basis.features(self._scaling.encode(as_tensor(X)))


def kernel_product(kernel: Any, A: ArrayLike, B: ArrayLike, V: ArrayLike) -> np.ndarray:
    """`kernel(A, B) @ V` for A (n, d), B (m, d) and V (m,) or (m, t), in memory linear in n + m."""
    left = check_array(on_host(A))
    right = check_array(on_host(B))
    weights = check_array(on_host(V), ensure_2d=False)
    if left.shape[1] != right.shape[1] or len(right) != len(weights):
        raise ValueError(
            "A and B need the same columns, and V a row for each of B's, but the shapes are "
            f"{left.shape}, {right.shape} and {weights.shape}."
        )
    points = as_tensor(right)
    names = tuple(getattr(A, "columns", ())) or None
    covariance, scaling = bind_alone(kernel, points, names)
    expansion = KernelExpansion(covariance, scaling, scaling.encode(points))
    return expansion._times(left, as_tensor(weights)).numpy()


# Falkon (Rudi, Carratino and Rosasco, 2017): Nyström ridge regression by conjugate gradients.
#
# With n rows, M landmarks and the whitener `W = chol(K_MM)^-1`, it solves
#
#     (W K_Mn K_nM W' + alpha I) b = W K_Mn y,   and   f(x) = k(x, Z) W' b.
#
# The preconditioner is the same matrix with `K_MM D K_MM` in place of `K_Mn K_nM`, as if the rows
# lay on the landmarks. The paper has `D = n / M` for uniform landmarks. Here D counts the rows
# nearest to each landmark, which suits landmarks however they were chosen.


def _rows_near_landmarks(expansion: KernelExpansion, X: np.ndarray) -> Tensor:
    """The diagonal (M,) of D, estimated from a sample of X (n, d). It sums to n."""
    n_landmarks = len(expansion.points)
    n_sampled = min(len(X), _ROWS_PER_LANDMARK * n_landmarks)
    chosen = np.random.default_rng(0).choice(len(X), n_sampled, replace=False)
    sample = expansion.scaling.encode(as_tensor(X[chosen]))

    # Nearness is measured in length scales.
    landmarks = expansion.covariance.coordinates(expansion.points)
    chunks = expansion.covariance.coordinates(sample).split(chunk_rows(n_landmarks))
    nearest = torch.cat([torch.cdist(chunk, landmarks).argmin(1) for chunk in chunks])

    # The half keeps some weight on a landmark that the sample missed.
    counts = nearest.bincount(minlength=n_landmarks).double() + 0.5
    return counts * len(X) / counts.sum()


def _preconditioner(whitener: Tensor, row_counts: Tensor, alpha: float) -> LinearOperator:
    """Multiplies by `(L' D L + alpha I)^-1`, where `L = W^-1` holds the landmarks' features."""
    size = len(whitener)
    features = solve_lower(whitener, torch.eye(size, dtype=whitener.dtype))
    features *= row_counts.sqrt()[:, None]
    factor, _ = cholesky(add_diagonal(lower_product(features, features), alpha))

    def solve(vector: np.ndarray) -> np.ndarray:
        return torch.cholesky_solve(as_tensor(vector)[:, None], factor)[:, 0].numpy()

    return LinearOperator((size, size), solve, dtype=float)


def solve_falkon(
    expansion: KernelExpansion, whitener: Tensor, X: np.ndarray, targets: Tensor, settings: Settings
) -> Solution:
    """Fit `targets` (n, t) at X (n, d). Each iteration is one pass over X, for one target."""
    alpha, tol, max_iter, _ = settings
    size, n_passes = len(whitener), 0

    def multiply(vector: np.ndarray) -> np.ndarray:
        nonlocal n_passes
        n_passes += 1
        weights = whitener.T @ as_tensor(vector)
        total = sum(tile.T @ (tile @ weights) for _, tile in expansion._chunks(X))
        return (whitener @ total).numpy() + alpha * vector

    system = LinearOperator((size, size), multiply, dtype=float)
    preconditioner = _preconditioner(whitener, _rows_near_landmarks(expansion, X), alpha)
    right_sides = whitener @ sum(tile.T @ targets[part] for part, tile in expansion._chunks(X))

    solve = partial(cg, system, rtol=tol, maxiter=max_iter, M=preconditioner)
    solutions, statuses = zip(*map(solve, right_sides.T.numpy()), strict=True)
    weights = whitener.T @ as_tensor(solutions).T
    return Solution(expansion, weights, max(n_passes // len(solutions), 1), not any(statuses))


# EigenPro (Ma and Belkin, 2019): exact kernel ridge by preconditioned stochastic gradients.
#
# It interpolates y with the kernel `K + alpha I`. A few large eigenvalues would force short steps.
# So with the leading eigenpairs (l_i, v_i) among a sample S of the rows, each step on a batch B is
#
#     w_B -= rate g,      w_S += rate V D V' K_SB g,      D_i = (1 - l_last / l_i) / l_i
#
# where g are the batch's residuals. That lowers all those eigenvalues to the last of them.


def solve_eigenpro(expansion: KernelExpansion, targets: Tensor, settings: Settings) -> Solution:
    """Fit `targets` (n, t) at the expansion's own points. An iteration is a pass over them."""
    alpha, tol, max_iter, rng = settings
    points, covariance = expansion.points, expansion.covariance
    n_rows = len(points)
    sample = rng.choice(n_rows, min(n_rows, _SAMPLE_ROWS), replace=False)
    among_sample = covariance.matrix(points[sample], points[sample])
    among_sample.diagonal().add_(alpha)
    values, vectors = torch.linalg.eigh(among_sample)
    count = 1 + int(_SHARE_OF_DIRECTIONS * len(sample))
    values, vectors = values[-count:], vectors[:, -count:]
    damping = (1 - values[0] / values) / values

    # The longest stable step depends on the diagonal and the top eigenvalue that are left.
    diagonal = covariance.diagonal(points) + alpha
    for part in spans(n_rows, chunk_rows(len(sample))):
        along = covariance.matrix(points[part], points[sample]) @ vectors
        diagonal[part] -= along.square() @ damping
    largest, top = float(diagonal.max()), 2 * float(values[0]) / len(sample)
    batch_size = int(np.clip(largest / top, 1, chunk_rows(n_rows)))
    rate = 1 / (largest + (batch_size - 1) * top)

    weights = torch.zeros_like(targets)
    for n_passes in range(1, max_iter + 1):
        squares = 0.0
        order = rng.permutation(n_rows)
        for part in spans(n_rows, batch_size):
            rows = order[part]
            tile = covariance.matrix(points[rows], points)
            tile[np.arange(len(rows)), rows] += alpha
            residuals = tile @ weights - targets[rows]
            along = vectors.T @ (tile[:, sample].T @ residuals)
            weights[rows] -= rate * residuals
            weights[sample] += rate * vectors @ (damping[:, None] * along)
            squares += float(residuals.square().sum())
        if squares <= (tol * float(targets.norm())) ** 2:
            return Solution(expansion, weights, n_passes)
    return Solution(expansion, weights, max_iter, converged=False)


# Doubly stochastic gradients (Dai and others, 2014): each step draws rows and frequencies anew.
#
#     f <- (1 - rate alpha / n) f - rate mean_i[(f(x_i) - y_i) phi(x_i)'phi(.)]
#
# The Fourier features phi make that step unbiased for the exact kernel's. The answer is the mean
# of f over the later half of the steps, and its error falls as the root of their number at best.


def solve_doubly_stochastic(
    expansion: KernelExpansion, X: np.ndarray, targets: Tensor, settings: Settings
) -> Solution:
    """Fit `targets` (n, t) at X (n, d), which are the expansion's points, on all that it draws."""
    alpha, _, max_iter, rng = settings
    points, covariance = expansion.points, expansion.covariance
    spectrum = covariance.spectrum()
    if spectrum is None:
        raise ValueError(
            'solver="doubly_stochastic" needs a kernel with a spectral density. Use "eigenpro".'
        )
    n_rows = len(points)
    few = points[rng.choice(n_rows, min(n_rows, _EIGENVALUE_ROWS), replace=False)]
    top = float(torch.linalg.eigvalsh(covariance.matrix(few, few))[-1]) / len(few)
    rate = 1 / (top + alpha / n_rows)
    decay = 1 - rate * alpha / n_rows

    bases, steps, losses = [], [], []
    fitted = torch.zeros_like(targets)
    for _ in range(max_iter):
        basis = FourierDraw(spectrum, _FEATURES_A_STEP, "iid", int(rng.integers(2**31))).basis()
        rows = rng.choice(n_rows, min(n_rows, _BATCH_ROWS), replace=False)
        step = basis.features(points[rows]).T @ (targets - fitted)[rows] * (rate / len(rows))
        fitted = decay * fitted + _Waves(basis, expansion.scaling)._times(X, step)
        bases.append(basis)
        steps.append(step.unflatten(0, (2, -1)))
        losses.append(float((targets - fitted).square().sum()))

    # How much of each step is left, on average, in the functions that are averaged.
    shares = np.zeros(max_iter + 1)
    for step_number in reversed(range(max_iter)):
        shares[step_number] = (step_number >= max_iter // 2) + decay * shares[step_number + 1]
    shares /= max_iter - max_iter // 2
    weights = torch.cat([share * step for share, step in zip(shares[:-1], steps, strict=True)], 1)
    whole = FourierBasis(
        torch.cat([basis.frequencies for basis in bases]),
        torch.cat([basis.amplitudes for basis in bases]),
    )
    quarters = np.array_split(losses, 4)
    converged = max_iter >= 4 and quarters[3].mean() > (1 - _LEVELLED) * quarters[1].mean()
    return Solution(_Waves(whole, expansion.scaling), weights.flatten(0, 1), max_iter, converged)
