"""Ask-and-tell minimisation."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from scalegp._persistence.container import read_file, write_file
from scalegp._runtime.arguments import check_count, draw_seed
from scalegp._runtime.files import PathLike
from scalegp.bo._history import History, visits
from scalegp.bo._proposals import propose
from scalegp.bo._space import Integer, Real, Space, checked_ranges
from scalegp.bo._surrogate import fit_surrogate
from scalegp.bo._told import Names, checked_told

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A told point settles a pending one this near, as a share of each range; so it may be rounded.
_SETTLES_WITHIN = 1e-3


def _unsettled(pending: np.ndarray, told: np.ndarray) -> np.ndarray:
    """Which (m,) of `pending` (m, width) still wait. Each told point settles at most one."""
    waiting = np.ones(len(pending), bool)
    if not len(pending) or not len(told):
        return waiting
    # A long history may be told at once, so the tree first finds the few rows that matter.
    to_pending, _ = KDTree(pending).query(told, p=np.inf)
    for point in told[to_pending < _SETTLES_WITHIN]:
        distances = np.where(waiting, np.abs(pending - point).max(1), np.inf)
        if distances.min() < _SETTLES_WITHIN:
            waiting[distances.argmin()] = False
    return waiting


class Optimizer:
    """Minimises an expensive, perhaps noisy, function.

    Args:
        bounds: For each input, `(low, high)`, a `Real` or an `Integer`.
        n_initial: How many points to spread evenly before the model leads. By default, two more
            than twice the number of inputs. Points that are told count towards it.
        random_state: Seeds everything.
    """

    _names: Names | None = None  # of the inputs, from the first table told

    def __init__(self, bounds: Any, *, n_initial: int | None = None, random_state: Any = 0) -> None:
        self._space = Space(checked_ranges(bounds))
        width = self._space.width
        if n_initial is None:
            n_initial = 2 * width + 2
        self._n_initial = check_count("n_initial", n_initial)
        self._seed = draw_seed(random_state)
        self._X = np.empty((0, width))
        self._y = np.empty(0)
        self._pending = np.empty((0, width))

    @property
    def X(self) -> np.ndarray:
        """Every point told (n, d), in order."""
        return self._X.copy()

    @property
    def y(self) -> np.ndarray:
        """Their values (n,), with NaN or infinity for failures."""
        return self._y.copy()

    @property
    def pending(self) -> np.ndarray:
        """The points (m, d) that were asked for and not yet told."""
        return self._pending.copy()

    def _history(self) -> History:
        points = self._space.encode(self._X)
        succeeded = np.isfinite(self._y)
        return History(
            points=points[succeeded],
            values=self._y[succeeded],
            failed=points[~succeeded],
            pruned=points[:0],
            pending=self._space.encode(self._pending),
        )

    def ask(self, n: int = 1) -> np.ndarray:
        """Points (n, d) to evaluate. Later proposals allow for them until they are told."""
        n = check_count("n", n)
        history = self._history()
        points = propose(self._space, history, n, self._n_initial, self._seed)
        if visits(points, history.failed).any():
            raise ValueError("Every point within the bounds has failed. Widen them.")
        X = self._space.decode(points)
        self._pending = np.r_[self._pending, X]
        return X

    def tell(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Record values (n,) at points (n, d), asked for or not. NaN records a failure.

        The first table's columns are in the order of the bounds. Later ones are matched by name.
        """
        told = checked_told(X, y, self._space.ranges, self._names)
        waiting = _unsettled(self._space.encode(self._pending), self._space.encode(told.points))
        self._X = np.r_[self._X, told.points]
        self._y = np.r_[self._y, told.values]
        self._pending = self._pending[waiting]
        self._names = told.names
        return self

    def _successes(self) -> np.ndarray:
        """The rows with a finite value, of which there must be one."""
        rows = np.flatnonzero(np.isfinite(self._y))
        if not len(rows):
            raise ValueError("No evaluation has succeeded yet. Call tell with a finite value.")
        return rows

    @property
    def best(self) -> tuple[np.ndarray, float]:
        """The point (d,) with the lowest finite value, and that value."""
        rows = self._successes()
        row = rows[self._y[rows].argmin()]
        return self._X[row].copy(), float(self._y[row])

    def recommend(self) -> np.ndarray:
        """The tried point (d,) with the lowest posterior mean. Under noise, prefer it to `best`."""
        rows = self._successes()
        history = self._history()
        gp = fit_surrogate(history.points, history.values, self._seed)
        gains = gp.predict(history.points)
        return self._X[rows[gains.argmax()]].copy()

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw each value and the best so far, on `ax` or a new figure, and return the figure."""
        from scalegp._plots.convergence import plot_convergence

        self._successes()
        return plot_convergence(self._y, ax)

    def save(self, path: PathLike) -> None:
        """Write the whole state to one file, atomically."""
        ranges = [
            {"whole": isinstance(r, Integer), "low": r.low, "high": r.high, "log": r.log}
            for r in self._space.ranges
        ]
        state = {
            "X": self._X,
            "y": self._y,
            "pending": self._pending,
            "ranges": ranges,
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
        ranges = []
        for saved in state["ranges"]:
            make_range = Integer if saved["whole"] else Real
            ranges.append(make_range(saved["low"], saved["high"], saved["log"]))
        optimizer = cls(ranges, n_initial=state["n_initial"], random_state=state["seed"])
        optimizer._X = state["X"]
        optimizer._y = state["y"]
        optimizer._pending = state["pending"]
        optimizer._names = state["names"]
        return optimizer
