"""The Vecchia backend."""

from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.optimize import Trace
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick
from scalegp._selection.by_evidence import choose_for_all_rows
from scalegp.backends._base import Backend, Fit, Posterior
from scalegp.backends._exact.learning import PILOT_ROWS, learn_dense, start_from_pilot
from scalegp.backends._problem import Prior, Problem


class Vecchia(Backend):
    """The nearest-neighbour GP, which keeps fine detail. O(n log n) time and O(n) memory.

    Args:
        n_neighbors: How many earlier rows, in a random order, condition each row's likelihood.
        n_predict_neighbors: How many training rows predict each point. `None` chooses from 30 to
            240 by validation. Every count is capped by the rows.
        n_gap_neighbors: How many predict a point in a gap, where more help. `None` chooses if
            `n_predict_neighbors` is `None`, and is otherwise the same number.
        max_iter: The most iterations of the optimiser.
    """

    name = "vecchia"
    _size = "n_predict_neighbors"

    def __init__(
        self,
        *,
        n_neighbors: int = 30,
        n_predict_neighbors: int | None = None,
        n_gap_neighbors: int | None = None,
        max_iter: int = 200,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_predict_neighbors = n_predict_neighbors
        self.n_gap_neighbors = n_gap_neighbors
        self.max_iter = max_iter

    def _fit(self, problem: Problem) -> Fit:
        from scalegp._selection import by_prediction as choices
        from scalegp.backends._vecchia import kriging, neighbours, posterior, solvers

        self._require_counts("n_neighbors", "max_iter")
        self._require_counts("n_predict_neighbors", "n_gap_neighbors", optional=True)
        count, k, in_gaps = problem.rows.count, self.n_predict_neighbors, self.n_gap_neighbors
        posterior.require_blocks(count, max(self.n_neighbors, k or 0, in_gaps or 0))
        require_room(problem)
        data = problem.rows.load()
        with problem.progress.stage("Learning hyperparameters") as tick:
            prior, trace, reasons = self._learn(problem, data, tick)
        bounds = prior.bounds_reached()
        prior = prior.frozen()
        with problem.progress.stage("Conditioning on all rows", count, "row") as tick:
            rows = neighbours.Neighbourhood(prior.covariance, data, problem.seed)
            evidence = posterior.whole_evidence(prior, rows, self.n_neighbors)
            if k is None:
                quick = solvers.is_compiled(prior, data)
                k, chosen, more = choices.choose_neighbours(
                    rows, kriging.Kriging(prior, rows.data, evidence), quick
                )
                in_gaps, reasons = in_gaps or chosen, reasons + more
            tick(count)
        counts = posterior.Counts(self.n_neighbors, k, max(k, in_gaps or 0))
        conditioned = posterior.VecchiaPosterior(prior, rows, evidence, counts)
        return Fit(conditioned, self, trace, reasons, bounds=bounds)

    def _learn(self, problem: Problem, data: Batch, tick: Tick) -> tuple[Prior, Trace, list[str]]:
        from scalegp._selection import by_prediction as choices
        from scalegp.backends._vecchia import learning, solvers

        few, k = len(data.y) <= PILOT_ROWS, self.n_neighbors
        chooses = problem.kernel is None and problem.optimize
        if chooses and not few:
            prior, learner, reasons = choices.choose_kernel(problem, data, k, tick)
        else:
            given = problem.given_kernel
            prior, reasons = choose_for_all_rows(problem) if chooses else (problem.bind(given), [])
            if not prior.vector(len(data.y)).size:
                return prior, Trace(), reasons
            if few:
                learn_dense(prior, data, None if problem.warm else problem.sample, self.max_iter)
            elif not solvers.is_compiled(prior, data) and not problem.warm:
                start_from_pilot(prior, problem.sample)
            learner = learning.Learner(prior, data, k, problem.seed, tick)
            if not few and not problem.warm:
                learner.start(prior)
        if not few:
            learner.settle(prior)
        return prior, learner.finish(prior, self.max_iter), reasons

    def _restore(self, prior: Prior, state: dict[str, Tensor]) -> Posterior:
        from scalegp.backends._vecchia.posterior import VecchiaPosterior

        return VecchiaPosterior.restore(prior, state)


def require_room(problem: Problem) -> None:
    """Refuse rows that would not fit beside their search tree."""
    require_matrix(
        problem.rows.count,
        problem.scaling.n_columns + 3,
        copies=8,
        what=f"The Vecchia backend on {problem.rows.count:,} rows",
        remedy='Use backend="svgp", which keeps no rows.',
    )
