"""The course of a fit on one backend: check, choose a kernel, start, learn, condition."""

from dataclasses import dataclass

from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._registry import BACKENDS
from scalegp._selection.kernel_by_evidence import choose_for_basis, choose_for_few_rows
from scalegp._selection.kernel_by_prediction import choose_by_prediction
from scalegp._selection.neighbour_counts import choose_neighbours
from scalegp._selection.starts import find_start, has_few_rows
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend, Learner
from scalegp.backends._posterior import Posterior
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.learning import VecchiaLearner
from scalegp.backends._vecchia.posterior import VecchiaPosterior


@dataclass(frozen=True)
class Fit:
    """A posterior, and how it came about.

    Attributes:
        backend: The settings that reproduce it.
        choices: Sentences for `summary()`.
        bounds: Those on which learning left a number.
    """

    posterior: Posterior
    backend: Backend
    trace: Trace
    choices: list[str]
    warnings: list[str]
    bounds: list[BoundReached]


def _require_able(backend: Backend, problem: Problem) -> None:
    refusal = backend._refusal(problem)
    if refusal is not None:
        able = [f'"{name}"' for name, kind in BACKENDS.items() if kind()._refusal(problem) is None]
        raise ValueError(
            f'The "{backend.name}" backend {refusal}. For this model, use '
            f'backend={", ".join(able)} or "auto".'
        )


def _choose_kernel(backend: Backend, learner: Learner) -> tuple[Prior, list[str]]:
    """The default kernel at rough values, and why."""
    if not backend._keeps_rows:
        return choose_for_basis(learner)
    if has_few_rows(learner.problem):
        return choose_for_few_rows(learner)
    if isinstance(learner, VecchiaLearner):
        return choose_by_prediction(learner)
    quicker = Vecchia()._learner(learner.problem, learner.tick)
    prior, choices = choose_by_prediction(quicker)
    quicker.settle(prior)
    return prior, choices


def _start(backend: Backend, learner: Learner) -> tuple[Prior, list[str]]:
    """The prior from which to learn, and what was chosen."""
    problem = learner.problem
    if problem.chooses_kernel:
        prior, choices = _choose_kernel(backend, learner)
    else:
        prior, choices = learner.bind(problem.given_kernel), []
    choice_gave_a_start = problem.chooses_kernel and not has_few_rows(problem)
    if not choice_gave_a_start:
        find_start(prior, learner)
    return prior, choices


def _joined(learning: Trace, conditioning: Trace | None) -> Trace:
    if conditioning is None:
        return learning
    converged = learning.converged and conditioning.converged
    return Trace(learning.history + conditioning.history, converged)


def fit_backend(problem: Problem, backend: Backend) -> Fit:
    _require_able(backend, problem)
    backend._check(problem)
    problem, warnings = backend._adapt(problem)

    with problem.progress.stage("Learning hyperparameters") as tick:
        learner = backend._learner(problem, tick)
        prior, choices = _start(backend, learner)
        learned = learner.learn(prior)
    del learner  # its search tree may be as large as the posterior's

    posterior = learned.backend._condition(problem, learned)
    if isinstance(backend, Vecchia) and backend.n_predict_neighbors is None:
        assert isinstance(posterior, VecchiaPosterior)
        posterior, reasons = choose_neighbours(posterior, backend.n_gap_neighbors)
        choices += reasons
    trace = _joined(learned.trace, posterior.trace)
    return Fit(posterior, learned.backend, trace, choices, warnings, learned.prior.bounds_reached())
