"""Ask-and-tell optimisation."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from scalegp._persistence.container import read_file, write_file
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.devices import own_settings
from scalegp._runtime.files import PathLike
from scalegp.bo._acquisition import Acquisition, are_undominated, fit_outcome
from scalegp.bo._history import History, Ledger, matches
from scalegp.bo._problem import Names, Problem, checked_points, checked_results
from scalegp.bo._proposals import propose
from scalegp.bo._space import Pool, visits, without

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Optimizer:
    """Finds the best settings of an expensive, perhaps noisy, experiment.

    Args:
        bounds: A mapping from names to a `Real`, an `Integer`, a `Categorical`, a `Fidelity` or
            `(low, high)`; points are then DataFrames. Or a list of ranges, for points that are
            arrays. With `candidates` it may be left out.
        objectives: A mapping from names to `"min"` or `"max"`. By default `{"value": "min"}`.
        constraints: A list of `Constraint`.
        candidates: A table of the only points allowed. None is proposed twice.
        n_initial: The number of space-filling runs before the model takes over. Points that are
            told count towards it. The default is 10, or `2 d + 2` for fewer than four parameters;
            a category of more levels raises it to as many, up to 15.
        random_state: Seeds everything.
    """

    def __init__(
        self,
        bounds: Any = None,
        *,
        objectives: Any = None,
        constraints: Any = (),
        candidates: Any = None,
        n_initial: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self._problem = problem = Problem.of(bounds, objectives, constraints, candidates)
        if n_initial is None:
            n_initial = problem.space.n_initial
        self._n_initial = check_count("n_initial", n_initial)
        self._seed = draw_seed(random_state)
        self._ledger = Ledger.empty(problem)
        self._campaigns: dict[str, Ledger] = {}
        # Of an unnamed search's inputs, from the first table told.
        self._names: Names | None = None

    def _shown(self, X: np.ndarray) -> Any:
        return self._problem.table(X) if self._problem.is_named else X.copy()

    def _shown_row(self, row: int) -> Any:
        point = self._shown(self._ledger.X[[row]])
        return point.astype(object).iloc[0].rename(row) if self._problem.is_named else point[0]

    @property
    def X(self) -> Any:
        """Every point told (n, d), in order."""
        return self._shown(self._ledger.X)

    @property
    def y(self) -> np.ndarray:
        """Their values (n,), or (n, k) for several outcomes, with NaN or infinity for failures."""
        Y = self._ledger.Y.copy()
        return Y[:, 0] if Y.shape[1] == 1 else Y

    @property
    def pending(self) -> Any:
        """The points (m, d) that were asked for and not yet told."""
        return self._shown(self._ledger.pending)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each run told, with its settings and outcomes. NaN failed, or is to come."""
        results = pd.DataFrame(self._ledger.Y, columns=self._problem.outcomes, copy=True)
        return self._problem.table(self._ledger.X).join(results)

    def _history(self) -> History:
        related = tuple(ledger.history() for ledger in self._campaigns.values())
        return self._ledger.history()._replace(related=related)

    def ask(self, n: int = 1, *, fixed: Any = None) -> Any:
        """Points (n, d) to evaluate. Later proposals allow for them until they are told.

        `fixed` maps some parameters to the values at which these runs must hold them.
        """
        n = check_count("n", n)
        space, history = self._problem.space_with(fixed), self._history()
        if isinstance(space, Pool) and len(space.X) < len(history.taken) + n:
            n_left = len(without(space.listed, history.taken))
            if n_left < n:
                raise ValueError(
                    f"The pool is exhausted: {n_left} of its {len(space.X):,} candidates are left, "
                    f"and {n} were asked for. Ask for fewer, or cancel some that are pending."
                )
        points = propose(space, history, n, self._n_initial, self._seed)
        if visits(points, history.failed).any():
            raise ValueError("Every point within the bounds has failed. Widen them.")
        X = space.decode(points)
        self._ledger = replace(self._ledger, pending=np.vstack([self._ledger.pending, X]))
        return self._shown(X)

    def tell(self, X: Any, y: Any = None, *, campaign: Any = None) -> Self:
        """Record results at points, asked for or not. NaN records a failure.

        A point is taken for the pending one that it is close to, so settings may be rounded.

        Args:
            X: A table or a mapping by name. Without names, an array (n, d) in the order of the
                bounds; a first table is then in that order, and later ones are matched to it.
            y: A table or a mapping of outcomes, or the values (n,) of the only one. An outcome
                that is left out is still to come. Without y, the outcomes are columns of X.
            campaign: The name of a related campaign that these runs belong to. They teach the
                model as far as they prove to be related, and are no part of `history` or `best`.
        """
        points, names = checked_points(self._problem, X, self._names)
        results = checked_results(self._problem, X, y, points)
        if campaign is None:
            self._ledger = self._ledger.told(points, *results)
        elif np.ndim(campaign):
            raise TypeError("campaign is one name for all these runs. Tell each in its own call.")
        else:
            earlier = self._campaigns.get(str(campaign), Ledger.empty(self._problem))
            self._campaigns[str(campaign)] = earlier.told(points, *results)
        self._names = names
        return self

    def _restart_from(
        self, X: np.ndarray, Y: np.ndarray, awaited: np.ndarray, campaign: str = ""
    ) -> None:
        """Hold these runs alone as a campaign's. Those that await every outcome are pending."""
        is_told = ~awaited.all(axis=1)
        ledger = Ledger(self._problem, X[is_told], Y[is_told], awaited[is_told], X[~is_told])
        if campaign:
            self._campaigns[campaign] = ledger
        else:
            self._ledger = ledger

    def cancel(self, points: Any) -> Self:
        """Drop pending points that will not be run. They may then be proposed again."""
        X, _ = checked_points(self._problem, points, self._names)
        rows, places = matches(self._problem.space, X, self._ledger.pending)
        if len(rows) < len(X):
            row = np.setdiff1d(np.arange(len(X)), rows)[0]
            raise ValueError(f"Row {row} of the points is not pending, so none was cancelled.")
        self._ledger = replace(self._ledger, pending=np.delete(self._ledger.pending, places, 0))
        return self

    def _feasible_rows(self) -> np.ndarray:
        """Of which there must be one."""
        if not np.isfinite(self._ledger.Y).all(axis=1).any():
            raise ValueError("No evaluation has succeeded yet. Call tell with finite values.")
        rows = np.flatnonzero(self._ledger.are_feasible())
        if self._problem.space.sources(self._ledger.X).all():
            raise ValueError("No run has been made at the real fidelity, which is the last, yet.")
        if not len(rows):
            raise ValueError("No run is feasible yet: each breaks a constraint. See history.")
        return rows

    def _best_row(self, objective: int) -> int:
        rows = self._feasible_rows()
        return int(rows[self._ledger.losses[rows, objective].argmin()])

    def _require_one_objective(self, what: str) -> None:
        if len(self._problem.objectives) > 1:
            raise ValueError(f"With several objectives there is no one {what}. Use pareto_front.")

    @property
    def best(self) -> tuple[Any, float]:
        """The feasible point with the best value, and that value."""
        self._require_one_objective("best")
        row = self._best_row(0)
        return self._shown_row(row), float(self._ledger.Y[row, 0])

    @property
    def pareto_front(self) -> pd.DataFrame:
        """The rows of `history` that are feasible, and that no other beats in every objective."""
        rows = np.flatnonzero(self._ledger.are_feasible())
        losses = self._ledger.losses[rows]
        order = np.argsort(losses[:, 0], kind="stable")
        return self.history.iloc[rows[order][are_undominated(-losses[order])]]

    def _model(self) -> Acquisition:
        with own_settings():
            return Acquisition.of(self._problem.space, self._history())

    def predict(self, points: Any) -> pd.DataFrame:
        """What the model expects at points like those of `tell`, without any noise.

        The columns are `mean_A` and `std_A` for each outcome A.
        """
        problem, history = self._problem, self._history()
        U = problem.space.encode(checked_points(problem, points, self._names)[0])
        columns: dict[str, np.ndarray] = {}
        for place, name in enumerate(problem.outcomes):
            is_objective = place < len(problem.objectives)
            place = place if is_objective else list(problem.limits).index(name)
            with own_settings():
                outcome = fit_outcome(problem.space, history, place, is_objective)
            if outcome is None:
                raise ValueError(f"No run has a value of {name!r} yet. Call tell first.")
            mean, std = outcome.loss_moments(U)
            sign = problem.signs[place] if is_objective else 1
            columns |= {f"mean_{name}": sign * mean, f"std_{name}": std}
        return pd.DataFrame(columns, points.index if isinstance(points, pd.DataFrame) else None)

    def recommend(self) -> Any:
        """The feasible run with the best posterior mean. Under noise, prefer it to `best`."""
        self._require_one_objective("point to recommend")
        rows = self._feasible_rows()
        points = self._problem.space.encode(self._ledger.X[rows])
        return self._shown_row(int(rows[self._model().gains(points).argmax()]))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw each objective's values and its best so far, and return the figure.

        Given `ax`, it draws only the first objective there.
        """
        from scalegp.bo._drawing import plot_progress

        return plot_progress(self._ledger, ax)

    def plot_front(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the runs and the Pareto front, for each pair of objectives, or on `ax` the first."""
        from scalegp.bo._drawing import plot_front

        return plot_front(self._ledger, self.pareto_front.index.to_numpy(), ax)

    def plot_effects(self, objective: str | None = None) -> "Figure":
        """Draw how the model expects an objective to follow each parameter, about the best run."""
        from scalegp.bo._drawing import plot_effects

        names = list(self._problem.objectives)
        if objective is not None and objective not in names:
            raise ValueError(f"{objective!r} is none of the objectives, {names}.")
        place = names.index(objective or names[0])
        best = self._ledger.X[self._best_row(place)]
        return plot_effects(self._problem, self._model().objectives[place], place, best)

    def save(self, path: PathLike) -> None:
        """Write the whole state to one file, atomically."""
        state = {
            "problem": self._problem.state(),
            "ledger": self._ledger.state(),
            "campaigns": {name: ledger.state() for name, ledger in self._campaigns.items()},
            "n_initial": self._n_initial,
            "seed": self._seed,
            "names": self._names,
        }
        write_file(path, "search", state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """An optimiser that goes on exactly as the saved one would have."""
        kind, state = read_file(path)
        if kind != "search":
            raise ValueError(f"{path} is not a saved Optimizer. Open a model with scalegp.load.")
        optimizer = cls([(0, 1)], n_initial=state["n_initial"], random_state=state["seed"])
        optimizer._problem = problem = Problem.restore(state["problem"])
        optimizer._ledger = Ledger.restore(problem, state["ledger"])
        campaigns = state.get("campaigns", {}).items()
        optimizer._campaigns = {name: Ledger.restore(problem, one) for name, one in campaigns}
        optimizer._names = state["names"]
        return optimizer
