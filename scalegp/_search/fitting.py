"""The course of a fit on one backend: pool, check, choose a kernel, start, learn, condition."""

from dataclasses import dataclass, replace

from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._registry import BACKENDS
from scalegp._search import pooling, thresholds
from scalegp._search.default_kernel import (
    choose_by_prediction,
    choose_for_basis,
    choose_for_few_rows,
    smoothest_if_clear,
    with_a_lengthscale_a_column,
)
from scalegp._search.hold_out import choose_neighbours
from scalegp._search.starts import best_of_restarts, find_start, has_few_rows, learn_from
from scalegp._table.pools import EvenPools
from scalegp.backends import SVGP, Vecchia
from scalegp.backends._base import Backend, Learned, Learner, Posterior
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._vecchia.backend import VecchiaLearner
from scalegp.backends._vecchia.posterior import VecchiaPosterior


@dataclass(frozen=True)
class Fit:
    """The rows with their posteriors, and how they came about.

    Attributes:
        backend: The settings that reproduce it.
        choices: Sentences for `summary()`.
        conditioning: More of them, about how the posterior was formed.
        bounds: Those on which learning left a number.
    """

    pseudo: PseudoObservations
    backend: Backend
    trace: Trace
    choices: list[str]
    conditioning: list[str]
    warnings: list[str]
    bounds: list[BoundReached]

    @property
    def posterior(self) -> Posterior:
        return self.pseudo.posterior


def because(fit: Fit, reason: str) -> Fit:
    """With the reason for its backend."""
    return replace(fit, choices=[f"Backend {fit.backend.name}, as {reason}.", *fit.choices])


def require_able(backend: Backend, problem: Problem) -> None:
    refusal = backend._refusal(problem)
    if refusal is not None:
        able = [f'"{name}"' for name, kind in BACKENDS.items() if kind()._refusal(problem) is None]
        raise ValueError(
            f'The "{backend.name}" backend {refusal}. For this model, use '
            f'backend={", ".join(able)} or "auto".'
        )


def _choose_kernel(backend: Backend, learner: Learner) -> tuple[Prior, list[str]]:
    """The default kernel at rough values, and why."""
    if not (backend._keeps_rows or isinstance(learner, VecchiaLearner)):
        return choose_for_basis(learner)
    if has_few_rows(learner.problem):
        return choose_for_few_rows(learner)
    if isinstance(learner, VecchiaLearner):
        return choose_by_prediction(learner)
    quicker = Vecchia()._learner(learner.problem, learner.tick)
    prior, choices = choose_by_prediction(quicker)
    smoothest = smoothest_if_clear(prior, learner)
    if smoothest is not None:
        return smoothest
    quicker.settle(prior)
    return prior, choices


def start(backend: Backend, learner: Learner) -> tuple[Prior, list[str]]:
    """The prior from which to learn, and what was chosen."""
    problem = learner.problem
    if problem.chooses_kernel:
        prior, choices = _choose_kernel(backend, learner)
    else:
        prior, choices = learner.bind(problem.given_kernel), []
    choice_gave_a_start = problem.chooses_kernel and not has_few_rows(problem)
    if not choice_gave_a_start:
        find_start(prior, learner)
    return prior, choices + best_of_restarts(prior, learner)


def _joined(learning: Trace, conditioning: Trace | None) -> Trace:
    if conditioning is None:
        return learning
    converged = learning.converged and conditioning.converged
    return Trace(learning.history + conditioning.history, converged)


def condition(problem: Problem, learned: Learned) -> tuple[PseudoObservations, list[str]]:
    """The posterior given all the rows, and what was chosen. `problem` may be one of pools."""
    backend = learned.backend
    if isinstance(problem.observations, VariationalModel):
        assert isinstance(backend, SVGP)
        posteriors, trace = backend._settle_sites(problem, learned)
        posteriors[0].trace = trace
        functions, likelihood = list(map(Pooled, posteriors)), problem.observations.describe()
        prior, bound = learned.prior.frozen(), trace.history[-1]
        return PseudoObservations(prior, functions, bound, likelihood, is_gaussian=False), []
    if problem.pools is not None:
        # The weights within a pool may depend on the noise, which is now known.
        noise = float(learned.prior.noise.in_user_units())
        problem = pooling.on_pools(replace(problem, noise=noise), problem.pools)
    posterior = backend._condition(problem, learned)
    choices: list[str] = []
    if isinstance(backend, Vecchia) and backend.n_predict_neighbors is None:
        assert isinstance(posterior, VecchiaPosterior)
        is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
        posterior, choices = choose_neighbours(posterior, backend, is_map)
    if problem.pools is not None:
        choices = [pooling.describe(problem.pools), *choices]
    return PseudoObservations.of(Pooled(posterior, problem.pools)), choices


def fit_backend(problem: Problem, backend: Backend) -> Fit:
    require_able(backend, problem)
    return fit_pooled(problem, backend, pooling.choose_pools(problem, backend))


def fit_pooled(problem: Problem, backend: Backend, pools: EvenPools | None) -> Fit:
    """With `pools` in place of the rows, if there are any."""
    problem = pooling.on_pools(problem, pools)
    backend._check(problem)
    problem, warnings = backend._adapt(problem)

    with problem.progress.stage("Learning hyperparameters") as tick:
        learner = backend._learner(problem, tick)
        prior, choices = start(backend, learner)
        learned = learn_from(prior, learner)
    del learner  # its search tree may be as large as the posterior's

    unfrozen = learned.prior  # conditioning may yet move its noise
    if problem.chooses_kernel:
        learned = replace(learned, prior=with_a_lengthscale_a_column(learned.prior))
    pseudo, conditioning = condition(problem, learned)
    settings = learned.backend
    if backend._pooling == "auto":
        cell_width = None if problem.pools is None else problem.pools.cell_width
        settings = settings._changed(pooling=cell_width or "equal")
    return Fit(
        pseudo,
        settings,
        _joined(learned.trace, pseudo.posterior.trace),
        choices,
        conditioning,
        warnings,
        unfrozen.bounds_reached(),
    )
