"""How the rows were sampled: in time, and at any fixed sites."""

import math
from dataclasses import dataclass

import numpy as np

from scalegp._numerics.grid import label_rows
from scalegp._numerics.periodogram import is_one_series
from scalegp._search.clusters import ROWS_A_GROUP
from scalegp.backends._problem import Problem


def is_lattice(places: np.ndarray) -> bool:
    """Whether places (n, k) combine a few values of each column, as in a designed experiment."""
    n_combinations = math.prod(len(np.unique(column)) for column in places.T)
    return places.shape[1] > 1 and 2 * int(label_rows(places).max() + 1) > n_combinations


def _sites(places: np.ndarray) -> np.ndarray | None:
    """Labels (n,), if places (n, k) repeat and are no lattice."""
    labels = label_rows(places)
    do_repeat = 1 < labels.max() + 1 <= len(labels) / ROWS_A_GROUP
    return labels if do_repeat and not is_lattice(places) else None


@dataclass(frozen=True)
class Layout:
    """Some rows, and the roles of their columns.

    Attributes:
        X: The inputs (n, d), in the user's units.
        cyclic: The columns in which y might have a cycle.
        time: The column of the time, if there is one.
        place: The columns of the place, if there is a time beside them.
        sites: A label (n,) for each row's place, if places repeat.
    """

    X: np.ndarray
    y: np.ndarray
    cyclic: list[int]
    time: int | None = None
    place: tuple[int, ...] = ()
    sites: np.ndarray | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Layout":
        scaling, features = problem.scaling, problem.scaling.features
        X, y = scaling.decode(problem.data.X).cpu().numpy(), problem.data.y.cpu().numpy()
        numbers = [i for i in problem.columns if not features or features[i].role == "number"]
        # Longitude and latitude are one position, and no kernel takes either alone.
        free = [column for column in numbers if column > 1 or not scaling.geographic]

        def with_time(time: int) -> Layout:
            if is_one_series(X[:, time]) and not scaling.geographic:
                return cls(X, y, [time], time)  # the others are such as a price
            place = tuple(column for column in numbers if column != time)[:2]
            layout = cls(X, y, [time], time, place, _sites(X[:, place]) if place else None)
            # The first two of many columns need not be a place at all.
            is_place = layout.is_network or scaling.geographic or len(problem.columns) <= 3
            return layout if is_place else cls(X, y, [time], time)

        if problem.time_column is not None:
            return with_time(problem.time_column)
        if len(problem.columns) == 1 and free:
            return with_time(free[0])
        # The time of a network of stations is the column without which the rows repeat the most.
        layouts = [with_time(time) for time in numbers[:3] if time in free and len(numbers) >= 3]
        networks = [
            layout
            for layout in layouts
            if layout.is_network and len(np.unique(X[:, layout.time])) <= len(X) / ROWS_A_GROUP
        ]
        return min(networks, key=lambda layout: layout.n_sites, default=cls(X, y, free))

    @property
    def n_sites(self) -> int:
        return 0 if self.sites is None else int(self.sites.max()) + 1

    @property
    def is_network(self) -> bool:
        """Whether there are sites, and a site and a time tell most rows apart."""
        if self.sites is None:
            return False
        readings = label_rows(np.column_stack([self.sites, self.X[:, self.time]]))
        return bool(readings.max() > 0.9 * len(readings))

    def along(self, column: int) -> np.ndarray:
        """y (n,) less the means of any sites, or else less the slopes in the other columns."""
        if self.sites is not None:
            return self.y - (np.bincount(self.sites, self.y) / np.bincount(self.sites))[self.sites]
        others = np.delete(self.X - self.X.mean(0), column, axis=1)
        # Between adjacent rows, the column's own effect all but cancels.
        order = self.X[:, column].argsort(kind="stable")
        steps = np.diff(others[order], axis=0), np.diff(self.y[order])
        return self.y - others @ np.linalg.lstsq(*steps)[0]
