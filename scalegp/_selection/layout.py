"""How the rows were sampled: which column is the time, and whether the places are fixed sites."""

from dataclasses import dataclass

import numpy as np

from scalegp._numerics.grid import label_rows
from scalegp._selection import thresholds
from scalegp._selection.cycles import Cycle, find_cycles
from scalegp.backends._problem import Problem


def kernel_columns(problem: Problem) -> tuple[int, ...] | None:
    """The columns for a kernel that the fit chooses, if not all of them.

    A rare flag is left to a linear trend, which says all that its few rows can. In the kernel it
    would cut those rows off from the others, and too few would be sampled to learn better.
    """
    if problem.trend.size < 2 or problem.kernel_columns is not None:
        return problem.kernel_columns
    X = problem.scaling.decode(problem.sample.X).cpu().numpy()
    columns = []
    for column, values in enumerate(X.T):
        _, sizes = np.unique(values, return_counts=True)
        is_rare_flag = len(sizes) <= 2 and sizes.max() > (1 - thresholds.RARE_FLAG) * len(values)
        is_position = problem.scaling.geographic and column < 2
        if is_position or not is_rare_flag:
            columns.append(column)
    is_sampled = len(X) < problem.rows.count
    return tuple(columns) if is_sampled and 0 < len(columns) < X.shape[1] else None


@dataclass(frozen=True)
class Layout:
    """Some rows, and the roles of their columns.

    Attributes:
        X: The inputs (n, d), in the user's units.
        time: The column of the time, if there is one.
        cyclic: Those of the kernel's columns in which y might have a cycle.
        place: The columns of the place, if there is a time beside them.
        sites: A label (n,) for each row's place, if places repeat.
    """

    X: np.ndarray
    y: np.ndarray
    names: list[str]
    cyclic: list[int]
    time: int | None
    place: list[int]
    sites: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, X: np.ndarray, y: np.ndarray) -> "Layout":
        """For some of the problem's rows, with X in the user's units."""
        columns = _numeric_columns(problem)
        names = list(problem.scaling.names or (f"x{column}" for column in range(X.shape[1])))
        # Longitude and latitude are one position, and no kernel takes either alone.
        cyclic = [column for column in columns if column > 1 or not problem.scaling.geographic]
        time = problem.time_column
        if time is None and len(columns) == 1:
            time = columns[0]
        if time is not None:
            place = [column for column in columns if column != time][:2]
            sites = _sites(X[:, place]) if place else None
            # In a table of many columns, the first two need not be a place at all.
            is_table = problem.is_table and problem.n_kernel_columns > thresholds.MAP_COLUMNS
            if is_table and sites is not None and _is_lattice(X[:, place], sites):
                sites = None
            if is_table and sites is None and not problem.scaling.geographic:
                place = []
            return cls(X, y, names, cyclic, time, place, sites)
        # The time of a network of stations is the column without which the rows repeat the most.
        times = columns[:3] if len(columns) >= 3 else []
        if problem.scaling.geographic:
            times = times[2:]
        layouts = []
        for time in times:
            place = [column for column in columns if column != time][:2]
            sites = _sites(X[:, place])
            if sites is not None and not _is_lattice(X[:, place], sites):
                layouts.append(cls(X, y, names, cyclic, time, place, sites))
        unknown = cls(X, y, names, cyclic, None, [], None)
        return min(layouts, key=lambda layout: layout.n_sites, default=unknown)

    @property
    def n_sites(self) -> int:
        return 0 if self.sites is None else int(self.sites.max()) + 1

    def cycles(self, most: int) -> list[tuple[int, Cycle]]:
        """Those in the time, or without one in any of a few columns; each with its column."""
        y = self.y
        if self.sites is not None:
            y = y - (np.bincount(self.sites, y) / np.bincount(self.sites))[self.sites]
        if self.time is not None:
            return [(self.time, cycle) for cycle in find_cycles(self.X[:, self.time], y, most)]
        found = [
            (column, cycle)
            for column in self.cyclic
            for cycle in find_cycles(self.X[:, column], y, most)
        ]
        return sorted(found, key=lambda pair: -pair[1].share)[:most]


def _numeric_columns(problem: Problem) -> list[int]:
    features = problem.scaling.features
    read = problem.kernel_columns or range(problem.scaling.n_columns)
    if not features:
        return list(read)
    return [features[i].column for i in read if features[i].role in ("number", "straight")]


def _sites(places: np.ndarray) -> np.ndarray | None:
    labels = label_rows(places)
    n_sites = labels.max() + 1
    return labels if 1 < n_sites <= len(labels) / thresholds.LEAST_ROWS_A_SITE else None


def _is_lattice(places: np.ndarray, sites: np.ndarray) -> bool:
    """Whether the places are just the combinations of two columns' few values."""
    n_combinations = np.prod([len(np.unique(column)) for column in places.T])
    return bool(sites.max() + 1 > n_combinations / 2)


def signs_of_structure(problem: Problem) -> list[str]:
    """What a sample shows that one Matérn kernel cannot follow, in sentences."""
    sample = problem.sample
    if len(sample.y) < thresholds.SIGNS_FROM or problem.n_kernel_columns > thresholds.MAP_COLUMNS:
        return []
    X = problem.scaling.decode(sample.X).cpu().numpy()
    layout = Layout.of(problem, X, sample.y.cpu().numpy())
    signs = []
    if layout.sites is not None:
        signs.append("The same places are read at many times, and each may have an effect.")
    if layout.time is not None:
        for column, cycle in layout.cycles(most=1):
            if cycle.share > thresholds.CLEAR_CYCLE:
                name = layout.names[column]
                signs.append(f"y has a cycle of about {cycle.period:.4g} in {name}.")
    return [" ".join(signs)] if signs else []
