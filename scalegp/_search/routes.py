"""Which way a fit takes: Gaussian algebra, SVGP's minibatches, or expectation propagation.

With the last, the hyperparameters are learned first (`site_learning.py`). Conditioning then starts
afresh with all held, so that the fitted values reproduce the model. A site hardly depends on how
its cavity was found, so most sweeps take a few neighbours, and only the last the model's backend.
"""

from dataclasses import replace

import numpy as np

from scalegp._numerics.optimize import Trace
from scalegp._runtime.progress import Progress, Tick
from scalegp._search.auto import ONE_OF_TIME, WANTS_MORE, fit_automatically, fits_exact
from scalegp._search.fitting import Fit, because, fit_backend, require_able, suits_filter
from scalegp._search.neighbour_counts import COUNTS
from scalegp._search.pooling import copies_in, has_room, on_pools
from scalegp._search.site_learning import (
    Hyperparameters,
    exact_work,
    free_spread,
    learn_by_sites,
    of_first_sites,
    pooled,
    started,
    with_few_neighbours,
)
from scalegp._search.starts import PILOT_ROWS
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch, Rows
from scalegp.backends import FITC, SVGP, Exact, StateSpace, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._lowrank.backend import LowRank
from scalegp.backends._lowrank.minibatch import Schedule
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._problem import SAMPLE_ROWS, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Conditioner, Propagation
from scalegp.backends._vecchia.backend import require_room
from scalegp.kernels._inspection import holds_network
from scalegp.likelihoods._base import Outcomes

# In units of `exact_work`. Up to the first, every sweep of "auto" is exact. Off a map it ends with
# exact ones up to the second, as many as that allows in all.
_QUICKLY_EXACT = 6.0
_AFFORDABLY_EXACT = 150.0
# Two solvers are compared on about this many rows.
_COMPARED_ROWS = 3000
# A count of 100 fixes its log rate to a tenth, which is finer than inducing points follow a field.
_SHARP_VARIANCE = 0.01
# With this many distinct rows for each function, a basis cannot follow the noise of their copies.
_ROWS_A_FUNCTION = 10


class _Conditioning:
    """The sites of all the rows, on their way to a posterior. `work` is their `exact_work`."""

    def __init__(
        self, problem: Problem, observed: Batch, learned: Hyperparameters, work: float, tick: Tick
    ) -> None:
        self._held = problem.holding(learned.kernel, progress=Progress())
        self._observed, self._learned, self._work, self._tick = observed, learned, work, tick
        self._start()

    def _start(self) -> None:
        target, learned = self._held.scaling.target, self._learned
        self.ep = Propagation(self._observed, target, learned.likelihood, learned.noise)
        self.trace = Trace()

    def _first_problem(self) -> Problem:
        # Any other likelihood holds its own noise.
        noise = self._learned.noise if self._learned.likelihood._conjugate else 0.0
        return of_first_sites(self._held, self.ep.sites, noise)

    def _first_function(self, backend: Backend) -> Fit:
        """The fit to one function's sites. All share what it settles, such as inducing points."""
        problem, n_functions = self._first_problem(), self._learned.likelihood._n_functions
        is_open = isinstance(backend, Vecchia) and backend.n_predict_neighbors is None
        if is_open and n_functions > 1 and not problem.is_map:
            # Vague sites mislead the tolerance of `neighbour_counts.py`, so cost decides: all the
            # functions together may take what one does with the most neighbours.
            affordable = [k for k in COUNTS if n_functions * k**3 <= COUNTS[-1] ** 3]
            backend = backend._changed(n_predict_neighbors=max(affordable, default=COUNTS[0]))
        return fit_backend(problem, backend)

    def _sweep(self, backend: Backend, affordable: float = np.inf) -> Fit:
        like = self._first_function(backend)
        trace = self.ep.settle(Conditioner(like.pseudo.functions[0]), self._tick, affordable)
        self.trace = Trace(self.trace.history + trace.history, trace.converged)
        return like

    def on(self, backend: Backend) -> Fit:
        """Settle the sites afresh for this backend, and give its fit of the first function."""
        self._start()
        if isinstance(backend, Vecchia):
            self._sweep(with_few_neighbours(backend))
            return self._first_function(backend)
        if isinstance(backend, Exact) and self._work > _QUICKLY_EXACT:
            self._sweep(with_few_neighbours(None))
            return self._sweep(backend, _AFFORDABLY_EXACT / self._work)
        return self._sweep(backend)

    def automatically(self) -> Fit:
        """The same for `backend="auto"`. Its choice is made here alone."""
        is_map = self._first_problem().is_map
        if self._work <= (_QUICKLY_EXACT if is_map else _AFFORDABLY_EXACT):
            return because(self.on(Exact()), "the rows are few enough for it")
        vecchia = self.on(Vecchia()._for_sites())
        # Sharp sites are as good as Gaussian rows, and so take the same tolerance.
        are_sharp = np.median(self.ep.sites.variances) < _SHARP_VARIANCE
        wants_more = vecchia.posterior.settings()["n_predict_neighbors"] >= COUNTS[-1]
        if are_sharp and wants_more and fits_exact(self._held, vecchia.posterior.count):
            return because(self.on(Exact()), WANTS_MORE)
        if is_map:
            return because(vecchia, "near rows tell most on a map")
        inducing = self._first_function(FITC())
        rivals = inducing.pseudo.functions[0], vecchia.pseudo.functions[0]
        if self.ep.is_clearly_better(*rivals, _COMPARED_ROWS):
            return because(self.on(inducing.backend), "it predicted left-out rows better")
        return because(vecchia, "inducing points did not clearly predict left-out rows better")


def fit_by_propagation(problem: Problem, observed: Batch, backend: Backend | None) -> Fit:
    """`observed` are the problem's rows with internal inputs, and all else in the user's units."""
    inner = backend and backend._for_sites()
    first = started(problem, observed, 1.0)
    as_gaussian = of_first_sites(problem, first.sites, 0.0)
    distinct = pooled(as_gaussian, inner or Vecchia()._for_sites())
    if inner is not None:
        require_able(inner, as_gaussian)
        inner._check(distinct)
    work = exact_work(distinct.rows.count, problem.likelihood._n_functions)
    with problem.progress.stage("Learning hyperparameters") as tick:
        quiet = problem.within("learning").changed(progress=Progress())
        learned = learn_by_sites(quiet, observed, inner, work, tick)

    with problem.progress.stage("Conditioning on all rows") as tick:
        course = _Conditioning(problem, observed, learned, work, tick)
        last = course.automatically() if inner is None else course.on(inner)
    sites, trace = course.ep.sites, course.trace
    functions = Conditioner(last.pseudo.functions[0])(sites, is_final=True)

    prior = functions[0].posterior.prior.with_noise(learned.noise)
    pseudo = PseudoObservations(
        prior, functions, trace.history[-1], learned.likelihood, is_gaussian=False
    )
    settled = last.backend._changed(**last.posterior.settings())
    backend = backend or settled
    shared = settled.get_params(deep=False).keys() & backend.get_params(deep=False).keys()
    sweeps = f"Expectation propagation, in {len(trace.history)} sweeps."
    return Fit(
        pseudo=replace(pseudo, rows=observed, sites=sites) if pseudo.keeps_rows else pseudo,
        backend=backend._changed(**{name: getattr(settled, name) for name in shared}),
        trace=Trace(trace.history, trace.converged and learned.converged),
        choices=last.choices + learned.choices,
        conditioning=[sweeps, *last.conditioning],
        warnings=last.warnings,
        bounds=learned.bounds,
    )


def _is_sharp(problem: Problem, raw: Rows) -> bool:
    """Whether most rows all but fix their latent values, with no spread to learn.

    Nothing then absorbs what the inducing points miss, and SVGP's error bars are too narrow.
    """
    likelihood, target = problem.likelihood, problem.scaling.target
    if likelihood._has_noise or likelihood._parameters:
        return False
    sample = Outcomes.of(raw.sample(PILOT_ROWS, problem.seed))
    _, variances = likelihood._pseudo_observations(sample, target)
    return bool(np.median(variances) < _SHARP_VARIANCE * target.variance_unit)


def _suits_minibatches(problem: Problem, raw: Rows, backend: Backend | None) -> str | None:
    """Why SVGP's own solver should take rows that are not Gaussian, or None if not."""
    if backend is not None and not isinstance(backend, SVGP):
        return None
    if problem.rows.remote or not has_room(problem):
        return "the rows cannot be held in memory"
    if holds_network(problem.kernel):
        return "the kernel holds a network"
    if backend is None:
        return None
    # For a gamma on 2,500 rows of kin40k, EP has a CRPS 7% lower, in a fifth of the time.
    is_plain = raw.reservoir.exposure is None and not problem.is_censored
    are_better = problem.likelihood._prefers_minibatches and is_plain
    is_one_batch = problem.rows.count <= (backend.batch_size or Schedule.batch_size)
    is_for_ep = (is_one_batch and not are_better) or _is_sharp(problem, raw)
    return None if is_for_ep else "it was asked for"


def for_minibatches(problem: Problem, raw: Rows) -> Problem:
    """The problem as SVGP's own solver takes it; see `VariationalModel`."""
    given, sample = problem.likelihood, Outcomes.of(raw.sample(SAMPLE_ROWS, problem.seed))
    free = given._free_parameters(problem.optimize)
    typical_y = float(np.abs(sample.y).mean()) or 1.0
    observations = VariationalModel(given._started(sample), problem.scaling.target, free, typical_y)
    return replace(problem, rows=raw.mapped(problem.scaling.of_inputs), observations=observations)


def _is_gaussian(problem: Problem) -> bool:
    return problem.likelihood._conjugate and not problem.is_censored


def as_gaussian(problem: Problem, raw: Rows) -> Problem:
    """The problem itself, or else that of rough latent values, on which a kernel can be chosen."""
    if _is_gaussian(problem):
        return problem
    likelihood = problem.likelihood
    # A noise stands in for any spread that the likelihood has yet to learn.
    has_spread = likelihood._has_noise or free_spread(problem)
    noise = problem.noise if likelihood._conjugate else None if has_spread else 0.0
    return replace(for_minibatches(problem, raw), noise=noise, is_censored=False).as_gaussian()


def _fit(problem: Problem, raw: Rows, backend: Backend | None) -> Fit:
    if _is_gaussian(problem):
        return fit_automatically(problem) if backend is None else fit_backend(problem, backend)
    reason = _suits_minibatches(problem, raw, backend)
    if reason is None:
        require_room(problem)
        observed = problem.scaling.of_inputs(raw.load())
        if backend is None and suits_filter(problem):
            return because(fit_by_propagation(problem, observed, StateSpace()), ONE_OF_TIME)
        return fit_by_propagation(problem, observed, backend)
    fit = fit_backend(for_minibatches(problem, raw), backend or SVGP())
    return fit if backend else because(fit, reason)


def _misleading_copies(problem: Problem, backend: Backend | None) -> Pools | None:
    """Copies of rows that would hide a spread which is to be learned."""
    # A backend that pools has its own way to a Gaussian noise, in `pooling.for_learning`.
    pools = backend._pooling != "none" if backend else not holds_network(problem.kernel)
    if not free_spread(problem) or (pools and problem.likelihood._conjugate):
        return None
    copies = copies_in(problem)
    if copies is not None and isinstance(backend, LowRank):
        return copies if copies.count < _ROWS_A_FUNCTION * backend._basis_size(problem) else None
    return copies


def fit_problem(problem: Problem, raw: Rows, backend: Backend | None) -> Fit:
    """Fit with these settings, or with None as "auto" does. `raw` are in the user's units.

    If rows are copies, the hyperparameters are learned from one of each, and then held for all.
    """
    copies = _misleading_copies(problem, backend)
    if copies is None:
        return _fit(problem, raw, backend)
    distinct = ArrayRows.of(raw.load().take(np.unique(copies.labels, return_index=True)[1]))
    rows: Rows = distinct.mapped(problem.scaling)
    if _is_gaussian(problem):
        rows = on_pools(problem, copies).rows  # whose weights no other likelihood could take
    learned = _fit(replace(problem.within("distinct rows"), rows=rows), distinct, backend)

    prior, likelihood = learned.pseudo.prior, learned.pseudo.likelihood
    held = problem.holding(
        prior.kernel,
        noise=float(prior.noise.in_user_units()) if likelihood._has_noise else None,
        observations=replace(problem.observations, likelihood=likelihood),
    )
    choices = [*learned.choices, f"Learned from the {copies.count:,} rows that are no copies."]
    fit = _fit(held, raw, learned.backend)
    return replace(fit, trace=learned.trace, choices=choices, bounds=learned.bounds)
