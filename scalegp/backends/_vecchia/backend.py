"""The Vecchia backend."""

from scalegp._runtime.arguments import check_flag, is_number
from scalegp._runtime.devices import CPU
from scalegp._runtime.memory import require_matrix
from scalegp._runtime.progress import Tick
from scalegp.backends._base import Backend, Learned
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.learning import VecchiaLearner
from scalegp.backends._vecchia.posterior import (
    NeighbourCounts,
    VecchiaPosterior,
    require_neighbours,
)


class Vecchia(Backend):
    """The nearest-neighbour GP, which keeps fine detail. O(n log n) time and O(n) memory.

    Args:
        n_neighbors: How many earlier rows, in a random order, condition each row's likelihood.
        n_predict_neighbors: How many training rows predict each point. `None` chooses from 30 to
            240 by validation. Every count is capped by the rows.
        n_gap_neighbors: How many predict a point in a gap, where more help. `None` chooses if
            `n_predict_neighbors` is `None`, and is otherwise the same number.
        multiscale: Whether each term of a sum chooses some of the neighbours, and a point in a gap
            also takes rows from further afield. `None` is yes for a sum; for one kernel it
            chooses if `n_predict_neighbors` is `None`, and is otherwise no.
        blend: Whether a point deep in a gap blends several neighbourhoods, which leaves no seams on
            a map. It takes one kernel in up to three columns. `None` is yes if
            `n_predict_neighbors` is `None`, and is otherwise no.
        pooling: Which rows are replaced by their mean. `"equal"` pools those with equal inputs,
            which loses nothing. A number pools those in cells so many standard deviations of each
            input wide. `"auto"` takes cells if noise hides all that varies within them, and
            otherwise equal rows. `"none"` pools none.
        max_iter: The most iterations of the optimiser.
        error_bars: As for `Exact`.
    """

    name = "vecchia"
    _keeps_rows = True
    _size = "n_predict_neighbors"

    def __init__(
        self,
        *,
        n_neighbors: int = 30,
        n_predict_neighbors: int | None = None,
        n_gap_neighbors: int | None = None,
        multiscale: bool | None = None,
        blend: bool | None = None,
        pooling: str | float = "auto",
        max_iter: int = 200,
        error_bars: str | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_predict_neighbors = n_predict_neighbors
        self.n_gap_neighbors = n_gap_neighbors
        self.multiscale = multiscale
        self.blend = blend
        self.pooling = pooling
        self.max_iter = max_iter
        self.error_bars = error_bars

    @property
    def _pooling(self) -> str | float:
        is_width = is_number(self.pooling) and float(self.pooling) > 0
        if not (is_width or self.pooling in ("auto", "equal", "none")):
            raise ValueError(
                'Vecchia\'s pooling must be "auto", "equal", "none" or a width above 0, '
                f"not {self.pooling!r}."
            )
        return self.pooling

    @property
    def _by_term(self) -> bool:
        return self.multiscale is None or bool(self.multiscale)

    def _for_sites(self) -> "Vecchia":
        """Cells are chosen by the scatter of real targets."""
        return self._changed(pooling="equal") if self._pooling == "auto" else self

    def _counts(self) -> NeighbourCounts:
        """Until a number for prediction has been chosen, it is that of the likelihood."""
        prediction = self.n_predict_neighbors or self.n_neighbors
        in_gaps = max(prediction, self.n_gap_neighbors or 0)
        return NeighbourCounts(self.n_neighbors, prediction, in_gaps)

    def _check(self, problem: Problem) -> None:
        self._require_counts("n_neighbors", "max_iter")
        self._require_counts("n_predict_neighbors", "n_gap_neighbors", optional=True)
        for flag in ("multiscale", "blend"):
            if getattr(self, flag) is not None:
                check_flag(f"Vecchia's {flag}", getattr(self, flag))
        require_neighbours(problem.rows.count, max(self._counts()), problem.scaling.device)
        require_room(problem)

    def _learner(self, problem: Problem, tick: Tick) -> VecchiaLearner:
        return VecchiaLearner(self, problem, tick)

    def _condition(self, problem: Problem, learned: Learned) -> Posterior:
        n_rows = problem.rows.count
        with problem.progress.stage("Conditioning on all rows", n_rows, "row") as tick:
            posterior = VecchiaPosterior.condition(
                learned.prior.frozen(),
                problem.data,
                self._counts(),
                multiscale=self.multiscale,
                blend=bool(self.blend),
                gap_ratio=problem.tuning.vecchia.gap_ratio,
                seed=problem.seed,
            )
            tick(n_rows)
        return posterior

    def _restore(self, prior: Prior, state: State) -> Posterior:
        return VecchiaPosterior.restore(prior, state)


def require_room(problem: Problem) -> None:
    """Refuse rows that would not fit beside their search tree, which is on the host."""
    for device in {CPU, problem.scaling.device}:
        require_matrix(
            problem.rows.count,
            problem.scaling.n_columns + 3,
            copies=8 if device == CPU else 4,
            what=f"The Vecchia backend on {problem.rows.count:,} rows",
            remedy='Use backend="svgp", which keeps no rows.',
            device=device,
        )
