"""What RFF, FITC, VFE and SVGP share: learn a basis, then sum over the rows in one pass."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch

from scalegp._bases.basis import Basis
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick, no_tick
from scalegp._table.rows import Batch, Sums
from scalegp.backends._base import Backend, Learned, Learner, Posterior, State
from scalegp.backends._lowrank.minibatch import MinibatchTraining, Schedule, full_objective
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._lowrank.weights import (
    NOISE_FLOOR,
    Learnable,
    LinearModel,
    RowSums,
    fit_noise,
)
from scalegp.backends._problem import Prior, Problem

_DEFAULT_ITERATIONS = 500


def _count_quieter(least: float, batch: Batch) -> Sums:
    return ((batch.noise_var < least).sum(),)


@dataclass(kw_only=True, eq=False, repr=False)
class LowRank(Backend):
    """A backend whose posterior is over the weights of a finite basis."""

    # Whether the variance that the basis misses counts as more noise in each row, as in FITC.
    _absorbs: ClassVar[bool] = False
    # Whether a learned rotation must leave the scaled axes in place, as random frequencies are
    # drawn in those axes once.
    _rigid: ClassVar[bool] = False
    max_iter: int | None = None
    precision: str = "auto"

    @abstractmethod
    def _basis_size(self, problem: Problem) -> int: ...

    @abstractmethod
    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        """`prior` with a basis at its start, held unless `problem.optimize`."""

    def _settled(self, learnable: Learnable) -> "LowRank":
        """The settings that give the current basis."""
        return self

    @abstractmethod
    def _restore_basis(self, prior: Prior, state: State) -> Basis: ...

    def _check(self, problem: Problem) -> None:
        self._require_counts("max_iter", optional=True)
        if self.precision not in ("auto", "float64"):
            raise ValueError(f'precision must be "auto" or "float64", not {self.precision!r}.')
        size = self._basis_size(problem)
        # For a gradient, each part of the kernel keeps its matrices among the basis and a batch.
        n_parts = problem.bind(problem.given_kernel).covariance.n_parts
        require_matrix(
            size,
            size,
            copies=16 + 4 * n_parts * (size + Schedule.batch_size) // size,
            what=f"A basis of size {size:,}",
            remedy="Ask for a smaller one.",
            device=problem.scaling.device,
        )

    def _adapt(self, problem: Problem) -> tuple[Problem, list[str]]:
        """Raise a held noise that is too small."""
        if problem.noise is None or not problem.likelihood._conjugate:
            return problem, []
        unit = problem.scaling.target.variance_unit
        shortfall = 0.999 * NOISE_FLOOR - problem.noise / unit
        if shortfall <= 0:
            return problem, []
        (n_too_quiet,) = problem.rows.map_add(partial(_count_quieter, shortfall), 2**15)
        if not n_too_quiet:
            return problem, []
        warning = (
            f'The "{self.name}" backend cannot interpolate, so it uses a noise variance of at '
            f"least {NOISE_FLOOR * unit:.3g} in place of noise={problem.noise:g}. To interpolate, "
            'use backend="exact" or "vecchia".'
        )
        # Rows with noises of their own are floored one by one.
        if not problem.has_known_noise:
            problem = problem.changed(noise=NOISE_FLOOR * unit)
        return problem, [warning]

    def _learner(self, problem: Problem, tick: Tick) -> Learner:
        return LowRankLearner(self, problem, tick)

    def _held(self, problem: Problem, prior: Prior) -> Learnable:
        """`prior` as it stands, with the basis that these settings give."""
        return self._learnable(problem.changed(optimize=False), prior.frozen())

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        held = self._held(problem, learned.prior)
        dtype = held.safe_dtype(self.precision, problem, problem.sample)
        linear = held.at(dtype)
        with problem.progress.stage("Conditioning on all rows", problem.rows.count, "row") as tick:
            sums = self._last_pass(linear, dtype, problem, tick)
        if replace(held, prior=learned.prior).noise_follows_from_sums(problem):
            sums = fit_noise(learned.prior, sums, linear.n_with_prior)
            best_noise = learned.prior.frozen().noise
            linear = replace(linear, prior=replace(linear.prior, noise=best_noise))
        return WeightPosterior(linear, sums)

    def _last_pass(
        self, linear: LinearModel, dtype: torch.dtype, problem: Problem, tick: Tick
    ) -> RowSums:
        return linear.sums(problem.rows, dtype, tick, problem.checkpoint.entry("pass"))

    def _restore(self, prior: Prior, state: State) -> Posterior:
        linear = LinearModel(prior, self._restore_basis(prior, state), state["absorbs"])
        return WeightPosterior(linear, RowSums(*(state[name] for name in RowSums._fields)))


class LowRankLearner(Learner):
    """L-BFGS on all the rows, after minibatches have done most of the work if there are many."""

    def __init__(self, backend: LowRank, problem: Problem, tick: Tick) -> None:
        super().__init__(problem, tick)
        self._backend = backend
        self._tuning = problem.tuning.low_rank

    def bind(self, kernel: Any) -> Prior:
        return self.problem.bind(kernel, least_noise=NOISE_FLOOR, rigid=self._backend._rigid)

    def learn(self, prior: Prior) -> Learned:
        self._warm_up(prior)
        learnable = self._backend._learnable(self.problem, prior)
        n_free = learnable.vector(self.problem).size
        if learnable.noise_follows_from_sums(self.problem):
            n_free -= 1  # conditioning finds it
        trace = self._maximise(learnable) if n_free else Trace()
        return Learned(prior, self._backend._settled(learnable), trace)

    def _warm_up(self, prior: Prior) -> None:
        """Cheap steps on a small basis, as a pilot's few rows are a poor start for very many."""
        problem, tuning = self.problem, self._tuning
        has_many_rows = problem.rows.count >= tuning.warm_up_from
        has_large_basis = self._backend._basis_size(problem) >= 2 * tuning.warm_up_size
        starts_afresh = problem.optimize and (problem.is_chosen or not problem.is_warm)
        can_shrink = self._backend._size is not None
        if not (has_many_rows and has_large_basis and starts_afresh and can_shrink):
            return
        gaussian = problem.as_gaussian()
        small = self._backend._resized(tuning.warm_up_size)._learnable(gaussian, prior)
        schedule = Schedule(max_iter=tuning.warm_up_steps)
        MinibatchTraining(small, gaussian, schedule, self._backend.precision).run(no_tick)

    def _maximise(self, learnable: Learnable) -> Trace:
        n_rows = self.problem.rows.count
        max_iter = self._backend.max_iter
        if n_rows <= self._tuning.minibatches_from:
            return self._on_all_rows(learnable, max_iter or _DEFAULT_ITERATIONS)

        training = MinibatchTraining(learnable, self.problem, Schedule(), self._backend.precision)
        rough = training.run(self.tick)
        affordable = self._tuning.polish_rows // n_rows
        if max_iter is None and affordable < self._tuning.fewest_polishes:
            return rough
        polish = self._on_all_rows(learnable, max_iter or affordable)
        # Running out of the iterations that we allowed ourselves is no failure.
        converged = polish.converged or (rough.converged and max_iter is None)
        return Trace(rough.history + polish.history, converged, polish.stalled and not converged)

    def _on_all_rows(self, learnable: Learnable, max_iter: int) -> Trace:
        problem = self.problem
        n_rows = problem.rows.count
        vector = learnable.vector(problem)
        dtype = learnable.safe_dtype(self._backend.precision, problem, problem.sample)
        # Rows on a cluster are not read again and again if all have been fetched.
        rows = problem.rows
        if rows.remote and not rows.is_streamed:
            rows = replace(rows.reservoir, transforms=rows.transforms)
        bound = partial(full_objective, learnable, rows, dtype, vector)
        objective = learnable.prior.with_hyperprior(vector, bound)
        return lbfgs(
            problem.checkpoint.remembering("bound", objective),
            vector,
            max_iter=max_iter,
            tolerance=min(1e-3, 2e-6 * n_rows) * n_rows,
            patience=3,
            tick=self.tick,
        )
