"""The course of a fit that RFF, FITC, VFE and SVGP share: start, learn, then one pass."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from scalegp._bases.basis import Basis
from scalegp._data.rows import Batch, Sums
from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick, no_tick
from scalegp._selection.by_evidence import choose_for_basis
from scalegp.backends._base import Backend, Fit, Posterior
from scalegp.backends._exact.learning import (
    PILOT_ROWS,
    learn_dense,
    networks_held,
    start_from_pilot,
)
from scalegp.backends._lowrank.bound import Learnable, full_objective
from scalegp.backends._lowrank.minibatch import MinibatchTraining, Schedule
from scalegp.backends._lowrank.posterior import (
    NOISE_FLOOR,
    LinearModel,
    RowSums,
    WeightPosterior,
    fit_noise,
)
from scalegp.backends._problem import Prior, Problem

# Up to this many rows, L-BFGS on all of them is quicker than minibatches.
_MINIBATCHES_FROM = 5000
# After minibatches, L-BFGS polishes for as many iterations as this many rows allow.
_POLISH_ROWS = 600_000
_DEFAULT_ITERATIONS = 500
# The pilot's few rows are a poor start for this many, so cheap steps on a small basis come first.
_WARM_UP_FROM, _WARM_UP_SIZE, _WARM_UP = 100_000, 128, Schedule(max_iter=40)
# From this many multiply-adds a pass, loading the compiled code pays.
_COMPILED_FROM = 3e10


def _count_noise(least: float, batch: Batch) -> Sums:
    """How many rows have a known noise, and how many have less than `least`."""
    return batch.noise_var.count_nonzero(), (batch.noise_var < least).sum()


class LowRank(Backend):
    """A backend whose posterior is over the weights of a finite basis."""

    _absorbs: ClassVar[bool] = False
    _rigid: ClassVar[bool] = False
    max_iter: int | None
    precision: str

    @abstractmethod
    def _check(self, problem: Problem, prior: Prior) -> int:
        """Check the settings against the problem, and return the size of the basis."""

    @abstractmethod
    def _learnable(self, problem: Problem, prior: Prior) -> Learnable:
        """`prior` with a basis at its start, held unless `problem.optimize`."""

    @abstractmethod
    def _settled(self, learnable: Learnable) -> "LowRank":
        """The settings that give the current basis."""

    @abstractmethod
    def _restore_basis(self, prior: Prior, state: dict[str, Tensor]) -> Basis: ...

    def _start(self, problem: Problem) -> tuple[Prior, list[str]]:
        """A prior at the values of an exact fit to a few rows, and what was chosen."""
        self._require_counts("max_iter", optional=True)
        if self.precision not in ("auto", "float64"):
            raise ValueError(f'precision must be "auto" or "float64", not {self.precision!r}.')
        bind = partial(problem.bind, least_noise=NOISE_FLOOR, rigid=self._rigid)
        prior = bind(problem.given_kernel)
        size, count = self._check(problem, prior), problem.rows.count
        what, remedy, device = (
            f"A basis of size {size:,}",
            "Ask for a smaller one.",
            problem.scaling.device,
        )
        copies = 16 + 4 * prior.covariance.n_parts * (size + Schedule.batch_size) // size
        require_matrix(size, size, copies=copies, what=what, remedy=remedy, device=device)
        choices: list[str] = []
        if problem.kernel is None and problem.optimize:
            prior, choices = choose_for_basis(problem, bind)
        elif count > PILOT_ROWS and not problem.warm:
            start_from_pilot(prior, problem.sample)
        if count <= PILOT_ROWS and not problem.warm:
            with networks_held(prior):
                learn_dense(prior, problem.sample, problem.sample, _DEFAULT_ITERATIONS)
        warms_up = count >= _WARM_UP_FROM and size >= 2 * _WARM_UP_SIZE
        if warms_up and problem.optimize and not problem.warm:
            small = self._resized(_WARM_UP_SIZE)._learnable(problem, prior)
            MinibatchTraining(small, problem, _WARM_UP, self.precision).run(no_tick)
        return prior, choices

    def _fit(self, problem: Problem) -> Fit:
        problem, has_known_noise, cautions = self._floor_noise(problem)
        (prior, choices), count = self._start(problem), problem.rows.count
        learnable = self._learnable(problem, prior)
        # With one noise for all rows, the sums of the final pass give the best noise directly.
        solves_noise = prior.noise.free and not (has_known_noise or self._absorbs)
        to_learn = learnable.vector(count).size - solves_noise
        trace = self._learn(learnable, problem) if to_learn else Trace()
        settled = self._settled(learnable)
        final = settled._learnable(replace(problem, optimize=False), prior.frozen())
        dtype = final.safe_dtype(self.precision, problem.sample, count)
        linear = final.at(dtype)
        with problem.progress.stage("Conditioning on all rows", count, "row") as tick:
            sums = self._last_pass(linear, dtype, problem, tick)
        if solves_noise:
            sums = fit_noise(prior, sums, linear.basis.size)
            linear = replace(linear, prior=replace(linear.prior, noise=prior.frozen().noise))
        posterior = WeightPosterior(linear, sums)
        return Fit(posterior, settled, trace, choices, cautions, prior.bounds_reached())

    def _last_pass(
        self, linear: LinearModel, dtype: torch.dtype, problem: Problem, tick: Tick
    ) -> RowSums:
        rows, checkpoint = problem.rows, problem.checkpoint
        is_large = rows.count * linear.basis.size**2 >= _COMPILED_FROM
        if self.precision == "auto" and is_large and self._has_compiled_pass(linear, problem):
            from scalegp.backends._lowrank.compiled_pass import CompiledPass

            if route := CompiledPass.of(linear, problem.sample, rows.count):
                return route.sums(rows, tick, checkpoint.entry("compiled pass"))
        return linear.sums(rows, dtype, tick, checkpoint.entry("pass"))

    def _has_compiled_pass(self, linear: LinearModel, problem: Problem) -> bool:
        return False

    def _floor_noise(self, problem: Problem) -> tuple[Problem, bool, list[str]]:
        """Raise a held noise that is too small, and find out whether any row has its own."""
        unit = problem.scaling.y_scale**2
        shortfall = 0.0 if problem.noise is None else 0.999 * NOISE_FLOOR - problem.noise / unit
        known, too_quiet = problem.rows.map_add(partial(_count_noise, shortfall), 2**15)
        if not too_quiet:
            return problem, bool(known), []
        caution = (
            f'The "{self.name}" backend cannot interpolate, so it uses a noise variance of at '
            f"least {NOISE_FLOOR * unit:.3g} in place of noise={problem.noise:g}. To interpolate, "
            'use backend="exact" or "vecchia".'
        )
        floored = problem if known else replace(problem, noise=NOISE_FLOOR * unit)
        return floored, bool(known), [caution]

    def _learn(self, learnable: Learnable, problem: Problem) -> Trace:
        """L-BFGS on all rows, after minibatches have done most of the work if there are many."""
        count, rough = problem.rows.count, Trace(converged=False)
        max_iter = self.max_iter or _DEFAULT_ITERATIONS
        with problem.progress.stage("Learning hyperparameters") as tick:
            if count > _MINIBATCHES_FROM:
                rough = MinibatchTraining(learnable, problem, Schedule(), self.precision).run(tick)
                max_iter = self.max_iter or _POLISH_ROWS // count
                if max_iter < 3 and self.max_iter is None:
                    return rough
            vector = learnable.vector(count)
            dtype = learnable.safe_dtype(self.precision, problem.sample, count)
            evidence = partial(full_objective, learnable, problem.rows, dtype, vector)
            trace = lbfgs(
                learnable.prior.with_prior(vector, evidence),
                vector,
                max_iter=max_iter,
                tolerance=min(1e-3, 2e-6 * count) * count,
                patience=3,
                tick=tick,
            )
        converged = trace.converged or (rough.converged and self.max_iter is None)
        return Trace(rough.history + trace.history, converged, trace.stalled and not converged)

    def _restore(self, prior: Prior, state: dict[str, Tensor]) -> Posterior:
        linear = LinearModel(prior, self._restore_basis(prior, state), self._absorbs)
        return WeightPosterior(
            linear, RowSums(*(state[name] for name in ("gram", "log_noise", "left_out", "n_rows")))
        )
