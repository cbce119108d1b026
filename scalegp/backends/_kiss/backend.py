"""The KISS-GP backend. Vecchia's likelihood on a sample of the rows gives its hyperparameters."""

import warnings
from dataclasses import replace

import torch

from scalegp._data.rows import ArrayRows
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Backend, Learned, Learner
from scalegp.backends._kiss.grid import Grid, interpolation_error
from scalegp.backends._kiss.posterior import KISSPosterior
from scalegp.backends._kiss.sums import GridSums, require_grid
from scalegp.backends._lowrank.weights import NOISE_FLOOR
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.backend import Vecchia
from scalegp.backends._vecchia.learning import VecchiaLearner
from scalegp.kernels._covariance import Covariance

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


class KISS(Backend):
    """Cubic interpolation from a grid, for a stationary kernel on up to four columns.

    The rows are read once, at a cost that does not depend on the size of the grid.

    Args:
        grid_size: The nodes along each column, from its least value to its greatest. `None` takes
            as many as the kernel and the noise call for, up to some 40,000 in all.
        max_rank: The most directions in which variances are worked out. The mean does not
            depend on it. A fit warns if it is too low.
        max_iter: The most iterations of the optimiser.
        error_bars: As for `Exact`.
    """

    name = "kiss"
    _joins_outputs = False
    _takes_gpu = False
    _size = "grid_size"

    def __init__(
        self,
        *,
        grid_size: int | None = None,
        max_rank: int = 2048,
        max_iter: int = 200,
        error_bars: str | None = None,
    ) -> None:
        self.grid_size = grid_size
        self.max_rank = max_rank
        self.max_iter = max_iter
        self.error_bars = error_bars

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
