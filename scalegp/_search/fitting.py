"""The course of a fit on one backend: pool, check, start, learn, condition."""

from dataclasses import dataclass, replace

from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._registry import BACKENDS
from scalegp._search import pooling
from scalegp._search.neighbour_counts import choose_neighbours
from scalegp._search.starts import best_of_restarts, find_start, learn_from
from scalegp._table.pools import EvenPools
from scalegp.backends import SVGP, StateSpace, Vecchia
from scalegp.backends._base import Backend, Learned, Learner, Posterior
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._state_space.backend import time_axis
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels import Matern
from scalegp.kernels._leaf import Leaf

# In standard deviations of a column. A kernel with this length scale does not see it.
_ENDLESS = 1e6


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


def may_filter(problem: Problem) -> bool:
    """Whether the rows suit the state-space backend. A GPU that was asked for is put to use."""
    is_at_hand = problem.scaling.device.type == "cpu" and not problem.rows.remote
    return is_at_hand and pooling.has_room(problem)


def suits_filter(problem: Problem) -> bool:
    """Whether the kernel does too, also as `with_every_column` will leave it."""
    kernel = problem.given_kernel
    if problem.is_chosen and isinstance(kernel, Matern) and len(problem.columns) > 1:
        return False
    covariance = problem.bind(kernel).covariance
    return time_axis(covariance) is not None and may_filter(problem)


def start(learner: Learner) -> tuple[Prior, list[str]]:
    """The prior from which to learn, and what came of any restarts."""
    prior = learner.bind(learner.problem.given_kernel)
    find_start(prior, learner)
    return prior, best_of_restarts(prior, learner)


def with_every_column(prior: Prior, problem: Problem) -> Prior:
    """At its learned values. A lone Matérn gets a length scale for each column, even if idle."""
    held = prior.frozen()
    kernel, leaf = held.kernel, held.covariance
    if not (isinstance(kernel, Matern) and isinstance(leaf, Leaf)):
        return held
    if any(one is not None for one in (kernel.ranks, kernel.rotation, kernel.projection)):
        return held
    lengthscale = _ENDLESS * held.scaling.stds
    lengthscale[leaf.columns] = kernel.lengthscale
    kernel = problem.matern(kernel.nu, variance=kernel.variance)
    kernel.set_params(lengthscale=lengthscale[list(problem.columns)])
    return Prior.held(kernel, float(held.noise.in_user_units()), held.trend, held.scaling)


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
        posterior, choices = choose_neighbours(posterior, backend, problem.is_map)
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
        prior, choices = start(learner)
        learned = learn_from(prior, learner)
    del learner  # its search tree may be as large as the posterior's

    unfrozen = learned.prior  # conditioning may yet move its noise
    if problem.is_chosen and not isinstance(backend, StateSpace):
        learned = replace(learned, prior=with_every_column(learned.prior, problem))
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
