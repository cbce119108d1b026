"""The KISS-GP backend. Vecchia's likelihood on a sample of the rows gives its hyperparameters.

The mean comes from the whole grid, and variances from its leading directions.

    (I + A K) alpha = W' Lam^-1 (y - H beta),      mean at the nodes = K alpha

A pivoted Cholesky factor R of K is a Nyström basis whose sums over the rows are just `R' A R`. That
gives the variances, the trend and the evidence as for VFE, and preconditions the system above.
"""

import warnings
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, gmres
from torch import Tensor

from scalegp._bases.nystrom import NystromBasis
from scalegp._numerics.linalg import FactorisationError, lower_product, solve_lower
from scalegp._runtime.memory import chunk_rows, require_matrix, spans
from scalegp._runtime.progress import Tick
from scalegp._table.rows import ArrayRows, Batch, Rows, added
from scalegp._table.scaling import Extent
from scalegp.backends._base import Backend, Learned, Learner, Posterior, State
from scalegp.backends._kiss.grid import (
    Grid,
    GridKernel,
    GridSums,
    interpolation_error,
    require_grid,
)
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.weights import NOISE_FLOOR, LinearModel, RowSums, Weights
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._vecchia.backend import Vecchia, VecchiaLearner
from scalegp.kernels._covariance import Covariance

_PIVOTS_AT_ONCE = 128
_SMALLEST_PIVOT = 1e-9
# Pivots are added until the variance that they miss, summed over the rows, is so many noises.
_MISSED = 0.03
_TOLERANCE = 1e-8
# The sizes that a fit chooses from, by the number of axes.
_SIZES = {
    1: (32, 64, 128, 256, 512, 1024, 2048, 4096),
    2: (16, 24, 32, 48, 64, 96, 128, 192),
    3: (8, 12, 16, 22, 30),
    4: (5, 7, 9),
}
_LEARNED_ROWS = 100_000
# A grid is fine enough if its error has this share of the variance of the mean of a node's rows.
_ERROR_SHARE = 3e-4
# Variances are poor if their directions miss this share of what the noise leaves in doubt.
_MISSED_SHARE = 0.5


def _pivots(covariance: Covariance, points: Tensor, precisions: Tensor, most: int) -> Tensor:
    """Some of the points (m, d), drawn by what those before them miss (Chen and others, 2023)."""
    rng = np.random.default_rng(0)
    missed = covariance.diagonal(points).clone()
    floor = _SMALLEST_PIVOT * float(missed[0])
    factor = points.new_empty(most, len(points))
    chosen: list[int] = []
    while len(chosen) < most:
        rank = len(chosen)
        chances = (precisions * missed * (missed > floor)).numpy()
        if rank and chances.sum() <= _MISSED:
            break
        drawn = np.unique(rng.choice(len(points), _PIVOTS_AT_ONCE, p=chances / chances.sum()))
        block = covariance.matrix(points[drawn], points)
        block.addmm_(factor[:rank, drawn].T, factor[:rank], alpha=-1)
        corner, order, count, _ = lapack.dpstrf(block[:, drawn].numpy(), floor / 2, lower=True)
        count = min(count, most - rank)
        kept = order[:count] - 1
        new = solve_lower(torch.from_numpy(corner[:count, :count]), block[kept])
        factor[rank : rank + count] = new
        missed -= new.square_().sum(0)
        chosen += drawn[kept].tolist()
    return points[chosen]


class KISSPosterior(WeightPosterior):
    """Its size depends on the grid, and not on the number of rows."""

    # Its features are not quite the interpolated ones, with which a row came in.
    _most_leverage = 0.999

    @torch.no_grad()
    def __init__(self, prior: Prior, grid: Grid, grid_sums: GridSums, max_rank: int) -> None:
        self.grid = grid
        self.grid_sums = grid_sums
        self.max_rank = max_rank
        A = grid_sums.precision(grid)
        # Only the nodes near some row take part.
        nodes = np.flatnonzero(A.diagonal())
        A = A[nodes][:, nodes]
        self._nodes = nodes
        self._points = grid.points(nodes)
        most = min(max_rank, len(nodes))
        remedy = "Use a smaller grid_size or max_rank."
        require_matrix(len(nodes), most, copies=2, what="KISS-GP's variances", remedy=remedy)

        pivots = _pivots(prior.covariance, self._points, torch.from_numpy(A.diagonal()), most)
        basis = NystromBasis.at(prior.covariance, pivots, torch.float64)
        R = self._points.new_empty(len(nodes), basis.size)
        for part in spans(len(nodes), chunk_rows(basis.size)):
            R[part] = basis.features(self._points[part])
        sums = self._in_the_basis(prior, A, R)
        super().__init__(LinearModel(prior, basis, absorbs=False), sums)
        self._solve(A, R)

    def _in_the_basis(self, prior: Prior, A: sparse.csr_array, R: Tensor) -> RowSums:
        sums, rank = self.grid_sums, R.shape[1]
        gram = R.new_zeros(rank + len(sums.gram), rank + len(sums.gram))
        for part in spans(len(R), 2 * chunk_rows(rank)):
            gram[:rank, :rank] += lower_product(R[part], torch.from_numpy(A[part] @ R.numpy()))
        gram[rank:, :rank] = sums.pulls[self._nodes].T @ R
        gram[rank:, rank:] = sums.gram.tril()
        of_prior = sums.band.sum(0).numpy() @ self.grid.covariances(
            prior.covariance, self.grid.band
        )
        missed = (of_prior - gram[:rank, :rank].trace()).clamp_min(0)
        return RowSums(gram, sums.log_noise, missed, sums.n_rows)

    def _solve(self, A: sparse.csr_array, R: Tensor) -> None:
        """Find alpha, the mean at the nodes, and the part of the evidence that follows."""
        K = GridKernel(self.grid, self.prior.covariance)
        rank = R.shape[1]
        weights = Weights(self.sums.gram, rank)
        factor = weights.factor[:rank, :rank].contiguous()

        def on_the_grid(alpha: np.ndarray) -> np.ndarray:
            return K(np.bincount(self._nodes, alpha, self.grid.size))

        def preconditioned(vector: np.ndarray) -> np.ndarray:
            """`(I + A R R')^-1`, by Woodbury's identity."""
            along = torch.cholesky_solve(R.T @ torch.from_numpy(vector)[:, None], factor)
            return vector - A @ (R @ along)[:, 0].numpy()

        def multiply(vector: np.ndarray) -> np.ndarray:
            alpha = preconditioned(vector)
            return alpha + A @ on_the_grid(alpha)[self._nodes]

        to_residual = torch.cat([-self.coefficients, R.new_ones(1)])
        pull = (self.grid_sums.pulls[self._nodes] @ to_residual).numpy()
        system = LinearOperator(A.shape, multiply, dtype=float)
        solution, _ = gmres(system, pull, rtol=_TOLERANCE, restart=150, maxiter=4)
        if np.linalg.norm(multiply(solution) - pull) > 1e4 * _TOLERANCE * np.linalg.norm(pull):
            raise FactorisationError(
                "KISS-GP's solver did not converge, as the kernel has more detail than max_rank "
                'can follow at so little noise. Raise max_rank, or use backend="vecchia".'
            )
        alpha = preconditioned(solution)
        self._alpha = torch.from_numpy(alpha)
        self._at_nodes = torch.from_numpy(on_the_grid(alpha))
        u = self._at_nodes[self._nodes].numpy()
        misfit = float(to_residual @ self.grid_sums.gram @ to_residual)
        misfit += u @ (A @ u + alpha - 2 * pull)
        self.log_evidence += float(weights.misfit - misfit) / 2

    def _kriged(self, covariance: Covariance, X: Tensor) -> Tensor:
        """`k(X, nodes) alpha` at X (q, d)."""
        parts = X.split(chunk_rows(len(self._points)))
        return torch.cat([covariance.matrix(part, self._points) @ self._alpha for part in parts])

    def mean(self, X: Tensor) -> Tensor:
        points = X.reshape(-1, X.shape[-1])
        nodes, weights = self.grid.weights(points)
        values = (weights * self._at_nodes[nodes]).sum(1)
        (beyond,) = torch.where(~self.grid.holds(points))
        if len(beyond):
            values = values.index_put(
                (beyond,), self._kriged(self.prior.covariance, points[beyond])
            )
        return values.reshape(X.shape[:-1]) + self.prior.trend(X) @ self.coefficients

    def _mean_at(self, X: Tensor, columns: Tensor) -> Tensor:
        return self.mean(X)

    def quick_marginals(self, X: np.ndarray) -> None:
        return None

    def terms(self, X: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = super().terms(X)
        for place, summand in enumerate(self.prior.covariance.summands(), 1):
            means[:, place] = self._kriged(summand, X)
        # What interpolation changes goes to the last term, so that all add up to the mean.
        means[:, -1] += self.mean(X) - means.sum(1)
        return means, variances

    def given(self, data: Batch) -> "KISSPosterior":
        sums = GridSums.of(self.grid, self.prior, ArrayRows.of(data))
        return KISSPosterior(self.prior, self.grid, sums, self.max_rank)

    def update(self, rows: Rows) -> "KISSPosterior":
        """The grid grows, at the same spacing, to take in rows that lie beyond it."""
        lowest, highest = Extent.of(rows, geographic=False).inputs
        padding = self.grid.padding_for(-lowest, highest)
        grid = self.grid.padded(padding)
        require_grid(grid.size, len(grid.axes), "The new rows lie far off, so call fit on all.")
        sums = added(self.grid_sums.padded(self.grid, padding), GridSums.of(grid, self.prior, rows))
        return KISSPosterior(self.prior, grid, GridSums(*sums), self.max_rank)

    def state(self) -> State:
        return {"grid": asdict(self.grid), "sums": self.grid_sums._asdict()}


def _axes(covariance: Covariance) -> tuple[int, ...] | None:
    """The internal inputs that a stationary kernel of numbers reads. None for any other."""
    spectrum = covariance.spectrum()
    factors = [factor for term in spectrum or [] for factor in term if not factor.is_constant]
    if not factors or any(factor.profile.distance == "label" for factor in factors):
        return None
    return tuple(sorted({axis for factor in factors for axis in factor.inputs.tolist()}))


class _SampleLearner(VecchiaLearner):
    def __init__(self, settings: "KISS", problem: Problem, tick: Tick) -> None:
        self._whole = problem
        if problem.rows.count > _LEARNED_ROWS or problem.rows.remote:
            sample = problem.rows.sample(_LEARNED_ROWS, problem.seed)
            problem = problem.changed(rows=ArrayRows.of(sample))
        super().__init__(Vecchia(max_iter=settings.max_iter), problem, tick)
        self._settings = settings

    def learn(self, prior: Prior) -> Learned:
        return replace(super().learn(prior), backend=self._settings._for(self._whole, prior))


@dataclass(kw_only=True, eq=False, repr=False)
class KISS(Backend):
    """Cubic interpolation from a grid, for a stationary kernel on up to four columns.

    The rows are read once, at a cost that does not depend on the size of the grid.

    Args:
        grid_size: The nodes along each column, from its least value to its greatest. `None` takes
            as many as the kernel and the noise call for, up to some 40,000 in all.
        max_rank: The most directions in which variances are worked out. The mean does not
            depend on it. A fit warns if it is too low.
        max_iter: The most iterations of the optimiser.
        error_bars, stretch: As for `Exact`.
    """

    name = "kiss"
    _joins_outputs = False
    _takes_gpu = False
    _size = "grid_size"

    grid_size: int | None = None
    max_rank: int = 2048
    max_iter: int = 200

    def _refusal(self, problem: Problem) -> str | None:
        axes = _axes(problem.bind(problem.given_kernel).covariance)
        if axes is None:
            return "needs a kernel with a known spectral density, on columns of numbers"
        if len(axes) not in _SIZES:
            return f"has a grid in at most {max(_SIZES)} columns, and the kernel reads {len(axes)}"
        return None if problem.scaling.device.type == "cpu" else "runs only on a CPU"

    def _check(self, problem: Problem) -> None:
        self._require_counts("max_rank", "max_iter")
        self._require_counts("grid_size", optional=True)
        if self.grid_size == 1:
            raise ValueError("KISS's grid_size must be at least 2.")
        if self.grid_size is not None:
            grid = self._grid(problem, problem.bind(problem.given_kernel), self.grid_size)
            require_grid(grid.size, len(grid.axes), "Use a smaller grid_size.")

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        return _SampleLearner(self, problem, tick)

    def _grid(self, problem: Problem, prior: Prior, size: int) -> Grid:
        assert problem.box is not None
        return Grid.around(*problem.box, _axes(prior.covariance) or (), size)

    @torch.no_grad()
    def _for(self, problem: Problem, prior: Prior) -> "KISS":
        """With a `grid_size` that suits this prior."""
        if self.grid_size is not None:
            return self
        noise = max(float(prior.noise_of(problem.sample).median()), NOISE_FLOOR)
        for size in _SIZES[len(_axes(prior.covariance) or ())]:
            grid = self._grid(problem, prior, size)
            allowed = _ERROR_SHARE * noise * min(grid.size / problem.rows.count, 1)
            if interpolation_error(grid, prior.covariance) < allowed:
                break
        return self._changed(grid_size=size)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        prior = learned.prior.frozen()
        assert self.grid_size is not None
        grid = self._grid(problem, prior, self.grid_size)
        noise = float(prior.noise_of(problem.sample).mean())
        if interpolation_error(grid, prior.covariance) > max(noise, 1e-4):
            warnings.warn(
                f"A grid_size of {self.grid_size} blurs more than the noise does, and the error "
                'bars do not allow for that. Raise it, or use backend="vecchia".',
                stacklevel=2,
            )
        with problem.progress.stage("Conditioning on all rows", problem.rows.count, "row") as tick:
            sums = GridSums.of(grid, prior, problem.rows, tick, problem.checkpoint.entry("pass"))
        posterior = KISSPosterior(prior, grid, sums, self.max_rank)
        is_cut_short = posterior.linear.basis.size == self.max_rank
        if is_cut_short and posterior.sums.residual_variance > _MISSED_SHARE * self.max_rank:
            warnings.warn(
                f"The kernel has more detail than a max_rank of {self.max_rank} can follow, so the "
                'variance of the function is mostly too large. Raise it, or use backend="vecchia".',
                stacklevel=2,
            )
        return posterior

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return KISSPosterior(prior, Grid(**state["grid"]), GridSums(**state["sums"]), self.max_rank)
