"""What an `Optimizer` is given, checked: its space, objectives and constraints, and its results."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from scalegp._table.columns import as_frame, is_table
from scalegp.bo._parameters import Categorical, Constraint, Fidelity, Integer, Parameter, Real
from scalegp.bo._space import Polytope, Pool, Space

_SIGNS = {"min": 1, "minimize": 1, "minimise": 1, "max": -1, "maximize": -1, "maximise": -1}
# By the names that saved searches use.
KINDS: dict[str, Any] = {
    "real": Real,
    "integer": Integer,
    "categorical": Categorical,
    "fidelity": Fidelity,
}
Names = list[Hashable]


def _inferred(candidates: Any) -> dict[Any, Parameter]:
    """A range for each column of numbers, and a category for any other."""
    found: dict[Any, Parameter] = {}
    for name, cells in as_frame(candidates).items():
        if cells.dtype.kind in "iuf":
            kind = Real if cells.dtype.kind == "f" else Integer
            found[name] = kind(cells.min().item(), cells.max().item())
        else:
            found[name] = Categorical(list(cells.dropna().unique()))
    return found


def _as_parameter(given: Any, name: Any) -> Parameter:
    """A pair of numbers is a `Real`."""
    if isinstance(given, Real | Categorical):
        return given
    is_pair = not isinstance(given, str) and np.shape(given) == (2,)
    if not is_pair or any(isinstance(end, str) for end in given):
        raise ValueError(
            "bounds must give one (low, high), Real, Integer or Categorical for each input, as in "
            f"[(0, 1), Integer(1, 5)], but for {name!r} it holds {given!r}."
        )
    return Real(*np.asarray(given).tolist())


def _by_name(values: Any) -> dict[Any, Any]:
    """A parameter without a name goes by its place."""
    return {f"x{key}" if isinstance(key, int) else key: value for key, value in values.items()}


def _checked_parameters(bounds: Any) -> dict[Any, Parameter]:
    if bounds is None or isinstance(bounds, Real | Categorical) or not len(bounds):
        raise ValueError("bounds must list at least one range, as in [(0, 1)].")
    if isinstance(bounds, Mapping):
        if not all(isinstance(name, str) for name in bounds):
            raise ValueError(f"The names of the parameters must be text, not {list(bounds)}.")
        if sum(isinstance(one, Fidelity) for one in bounds.values()) > 1:
            raise ValueError("A search takes one Fidelity. Give it a level for each combination.")
        return {name: _as_parameter(given, name) for name, given in bounds.items()}
    found = {f"x{place}": _as_parameter(given, place) for place, given in enumerate(bounds)}
    if any(isinstance(parameter, Categorical) for parameter in found.values()):
        raise ValueError("A Categorical needs a name. Give a mapping, as in {'soil': ...}.")
    return found


def _settings(parameter: Parameter) -> dict[str, Any]:
    """A file's keys are text, so costs go as pairs."""
    is_fidelity = isinstance(parameter, Fidelity)
    return {"costs": list(vars(parameter)["costs"].items())} if is_fidelity else asdict(parameter)


def _checked_objectives(objectives: Any) -> dict[str, str]:
    if objectives is None:
        return {"value": "min"}
    is_mapping = isinstance(objectives, Mapping) and len(objectives) > 0
    if not is_mapping or not all(str(way).casefold() in _SIGNS for way in objectives.values()):
        raise ValueError(
            f'objectives must map names to "min" or "max", as in {{"yield": "max"}}, not '
            f"{objectives!r}."
        )
    return {str(name): way.casefold()[:3] for name, way in objectives.items()}


@dataclass(frozen=True, eq=False)
class Problem:
    """Points are rows of numbers (n, d), and results are rows (n, k) of the `outcomes`.

    Attributes:
        is_named: Whether the user's points are tables, and not arrays.
        candidates: Any pool's numbers.
    """

    parameters: dict[str, Parameter]
    objectives: dict[str, str]
    constraints: list[Constraint]
    is_named: bool
    candidates: np.ndarray | None = None

    @classmethod
    def of(cls, bounds: Any, objectives: Any, constraints: Any, candidates: Any) -> "Problem":
        if bounds is None and candidates is not None:
            bounds = _inferred(candidates)
        listed = [constraints] if isinstance(constraints, Constraint) else list(constraints or ())
        if wrong := [one for one in listed if not isinstance(one, Constraint)]:
            raise TypeError(f"constraints must list Constraint objects, not {wrong[0]!r}.")
        is_named = isinstance(bounds, Mapping)
        problem = cls(
            _checked_parameters(bounds), _checked_objectives(objectives), listed, is_named
        )
        if shared := set(problem.objectives) & set(problem.parameters):
            raise ValueError(f"{shared.pop()!r} is both a parameter and an objective. Rename one.")
        if candidates is not None:
            table = as_frame(candidates)
            table = table if is_named else table.set_axis(list(problem.parameters), axis=1)
            problem = replace(problem, candidates=problem.numbers(table, "candidates"))
        _ = problem.space  # which checks the constraints
        return problem

    def _coefficients(self, constraint: Constraint) -> dict[str, float] | None:
        """None if it is on an outcome."""
        terms = _by_name({constraint.on: 1.0} if isinstance(constraint.on, str) else constraint.on)
        unknown = [name for name in terms if name not in self.parameters]
        if unknown and isinstance(constraint.on, str):
            return None
        if unknown:
            raise ValueError(
                f"{constraint} has {unknown[0]!r}, but the parameters are {list(self.parameters)}. "
                f"For a measured outcome, give just its name: Constraint({unknown[0]!r}, ...)."
            )
        if labelled := [name for name in terms if isinstance(self.parameters[name], Categorical)]:
            raise ValueError(f"{constraint} has the category {labelled[0]!r}, which has no sum.")
        return terms

    @cached_property
    def space(self) -> Space:
        parameters = list(self.parameters.values())
        linear = [(one, terms) for one in self.constraints if (terms := self._coefficients(one))]
        space = Space(parameters)
        if linear:
            A = np.array(
                [[terms.get(name, 0.0) for name in self.parameters] for _, terms in linear]
            )
            limits = np.array([one._limits for one, _ in linear])
            space = Polytope(parameters, A, limits, " and ".join(str(one) for one, _ in linear))
        return space if self.candidates is None else Pool(space, self.candidates)

    @cached_property
    def limits(self) -> dict[str, tuple[float, float]]:
        """Of each outcome that is constrained."""
        found: dict[str, tuple[float, float]] = {}
        for constraint in self.constraints:
            if self._coefficients(constraint) is None:
                name, (low, high) = str(constraint.on), constraint._limits
                least, most = found.get(name, (low, high))
                found[name] = low, high = max(low, least), min(high, most)
                if low > high:
                    raise ValueError(f"The feasible set is empty: the limits on {name!r} conflict.")
        return found

    @property
    def outcomes(self) -> list[str]:
        """The objectives come first."""
        return list(self.objectives | self.limits)

    @property
    def signs(self) -> np.ndarray:
        """(m,), which turn the objectives into losses."""
        return np.array([_SIGNS[way] for way in self.objectives.values()])

    def are_within(self, X: np.ndarray) -> np.ndarray:
        """Whether each number (n, d) lies within its range."""
        return self.space.are_within(X)

    def are_allowed(self, X: np.ndarray) -> np.ndarray:
        """Whether each point (n,) lies within the ranges and the linear constraints."""
        return self.are_within(X).all(axis=1) & self.space.holds(X)

    def numbers(self, table: pd.DataFrame, what: str) -> np.ndarray:
        """(n, d), from a table that has a column for each parameter."""
        columns = []
        for name, parameter in self.parameters.items():
            if list(table.columns).count(name) != 1:
                raise ValueError(
                    f"{what} must have one column {name!r}, but has the columns {list(table)}."
                )
            cells = table[name]
            if isinstance(parameter, Categorical):
                places = {level: place for place, level in enumerate(parameter.levels)}
                values = cells.astype(object).where(cells.notna(), None).map(places.get)
                fault = f"is none of its levels, {list(parameter.levels[:20])}"
            else:
                values = pd.to_numeric(cells, errors="coerce")
                values = values.where(values > 0) if parameter.log else values
                fault = f"is not a finite number{' above 0' if parameter.log else ''}"
            columns.append(values.to_numpy(float, na_value=np.nan))
            if len(wrong := np.flatnonzero(~np.isfinite(columns[-1]))):
                value = cells.iloc[wrong[:1]].tolist()[0]
                raise ValueError(
                    f"{what} has {value!r} for {name!r} in row {wrong[0]}, which {fault}."
                )
        return np.column_stack(columns)

    def space_with(self, fixed: Any) -> Space:
        """With the parameters held that the user's mapping names."""
        if fixed is None:
            return self.space
        if not isinstance(fixed, Mapping | pd.Series):
            raise TypeError(f"fixed must map parameters to values, not {fixed!r}.")
        names, given = list(self.parameters), _by_name(fixed)
        _refuse_unknown(given, names, "fixed")
        if not given:
            return self.space
        some = Problem({name: self.parameters[name] for name in given}, {}, [], True)
        numbers = some.numbers(pd.DataFrame([given]), "fixed")
        _require_within(some, numbers, "fixed")
        return self.space.holding(dict(zip(map(names.index, given), numbers[0], strict=True)))

    def table(self, X: np.ndarray) -> pd.DataFrame:
        """The user's values, from numbers (n, d)."""
        columns = {}
        for (name, parameter), values in zip(self.parameters.items(), X.T, strict=True):
            if isinstance(parameter, Categorical):
                is_mixed = len(set(map(type, parameter.levels))) > 1
                levels = pd.Series(parameter.levels, dtype=object if is_mixed else None)
                columns[name] = levels.take(values.astype(int)).reset_index(drop=True)
            else:
                is_whole = isinstance(parameter, Integer) and not (values % 1).any()
                columns[name] = pd.Series(values.astype(int if is_whole else float))
        return pd.DataFrame(columns)

    def state(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in KINDS.items()}
        parameters = self.parameters.items()
        return {
            "parameters": [(name, kinds[type(one)], _settings(one)) for name, one in parameters],
            "objectives": list(self.objectives.items()),
            "constraints": [
                (self._coefficients(one) or one.on, one.low, one.high) for one in self.constraints
            ],
            "is_named": self.is_named,
            "candidates": self.candidates,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Problem":
        return cls(
            {name: KINDS[kind](**settings) for name, kind, settings in state["parameters"]},
            dict(state["objectives"]),
            [Constraint(*settings) for settings in state["constraints"]],
            state["is_named"],
            state["candidates"],
        )


def _input_names(X: Any, width: int) -> Names:
    if isinstance(X, pd.Series):
        is_one_point = width > 1
        return list(X.index) if is_one_point else []
    # Arrow's `columns` are the data, whereas those of pandas and Polars are the names.
    return list(getattr(X, "column_names", getattr(X, "columns", ())))


def _column_order(names: Names, earlier: Names) -> list[int]:
    """Where each of the `earlier` names stands among `names`. Unrelated names go by position."""
    moved = [name for name, old in zip(names, earlier, strict=True) if name != old]
    if set(moved).isdisjoint(earlier):
        return list(range(len(names)))
    if set(names) != set(earlier) or len(set(names)) < len(names):
        raise ValueError(
            f"X has the columns {names}, but an earlier tell had {earlier}. Give the same names, "
            "or an array in the order of the bounds."
        )
    return [names.index(name) for name in earlier]


def _check_row_labels(X: Any, y: Any) -> None:
    """Rows are not matched, as a fresh Series may well be in the order of a sorted table's rows."""
    labelled = (pd.DataFrame, pd.Series)
    if not isinstance(X, labelled) or not isinstance(y, labelled):
        return
    if not X.index.equals(y.index) and Counter(X.index) == Counter(y.index):
        raise ValueError(
            "X and y have the same index labels in different orders. Pass y.loc[X.index] to pair "
            "them by label, or y.to_numpy() to pair them by position."
        )


def _require_within(problem: Problem, X: np.ndarray, what: str) -> None:
    is_within = np.isfinite(X) & problem.are_within(X)
    is_integer = [isinstance(one, Integer) for one in problem.parameters.values()]
    if (is_wrong := ~is_within | (is_integer & (X.round() != X))).any():
        row, column = np.argwhere(is_wrong)[0]
        name, one = list(problem.parameters.items())[column]
        place = f"for {name!r}" if problem.is_named else f"in row {row}, column {column}"
        fault = f"which is not within {one}. Leave it out, or widen the bounds"
        if is_within[row, column]:
            fault = f"but {one} takes whole numbers. Round it, or use Real"
        raise ValueError(f"{what} has {X[row, column]:g} {place}, {fault}.")


def _unnamed_points(problem: Problem, X: Any, earlier: Names | None) -> tuple[np.ndarray, Any]:
    """X is (n, d), one point (d,), or with a single input (n,). The first names told are kept."""
    if isinstance(X, Mapping):
        raise TypeError("Give a point as a sequence of numbers, in the order of the bounds.")
    width = len(problem.parameters)
    points = np.array(X, float)
    if points.ndim < 2:
        points = points.reshape((-1, 1) if width == 1 else (1, -1))
    if points.shape[1:] != (width,):
        raise ValueError(f"X has shape {points.shape}. Give {width} column(s), one for each bound.")
    names = _input_names(X, width)
    if names and earlier:
        points = points[:, _column_order(names, earlier)]
    _require_within(problem, points, "X")
    return points, earlier or names or None


def _as_table(given: Any, known: list[str]) -> pd.DataFrame | None:
    """From a table, one row or several as mappings, or a mapping of columns; or else None."""
    if isinstance(given, pd.Series) and len(given) and set(given.index) & set(known):
        given = given.to_dict()
    if isinstance(given, Mapping):
        are_cells = all(np.ndim(value) == 0 for value in given.values())
        # Columns pair by position, whatever their index.
        columns = {name: list(cells) if np.ndim(cells) else cells for name, cells in given.items()}
        return pd.DataFrame([columns] if are_cells else columns)
    if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping | pd.Series):
        if len({frozenset(row.keys()) for row in given}) > 1:
            raise ValueError("The rows have different names. Tell each kind in a call of its own.")
        return pd.DataFrame([dict(row) for row in given])
    return as_frame(given) if is_table(given) else None


def _refuse_unknown(given: Iterable[Any], known: list[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{what} has the unknown name {unknown[0]!r}. The names are {known}.")


def checked_points(problem: Problem, X: Any, earlier: Names | None) -> tuple[np.ndarray, Any]:
    """Numbers (n, d), and the names by which an unnamed search matches later tables."""
    if not problem.is_named:
        return _unnamed_points(problem, X, earlier)
    known = [*problem.parameters, *problem.outcomes]
    table = _as_table(X, known)
    if table is None:
        raise TypeError(
            f"Give points as a DataFrame or a mapping, with {list(problem.parameters)}."
        )
    _refuse_unknown(table, known, "X")
    return problem.numbers(table, "X"), None


def _results(problem: Problem, X: Any, y: Any, n_rows: int) -> pd.DataFrame:
    """A column for each outcome that was given."""
    outcomes = problem.outcomes
    is_plain = not problem.is_named and len(outcomes) == 1 and not isinstance(y, Mapping)
    table = None if is_plain else _as_table(X if y is None else y, outcomes)
    if table is None and isinstance(y, pd.Series) and y.name in outcomes:
        table = y.to_frame()
    if table is not None:
        _refuse_unknown(table, [*outcomes, *problem.parameters], "y")
        table = table[[name for name in table.columns if name in outcomes]]
    elif y is not None and len(outcomes) == 1:
        table = pd.DataFrame({outcomes[0]: np.array(y, float).reshape(-1)})
    elif not problem.is_named and np.size(y) == n_rows * len(outcomes):
        table = pd.DataFrame(np.reshape(y, (n_rows, -1)), columns=outcomes)
    if table is None or not table.shape[1]:
        raise ValueError(f"Give the results by name, as a DataFrame or a mapping with {outcomes}.")
    if len(table) != n_rows:
        raise ValueError(f"X has {n_rows} point(s) and y has {len(table)} value(s). Give one each.")
    return table


def checked_results(
    problem: Problem, X: Any, y: Any, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes (n, k) at X, whose numbers are `points`; and which of those (k,) were given."""
    table = _results(problem, X, y, len(points))
    _check_row_labels(X, y)
    Y = np.full((len(points), len(problem.outcomes)), np.nan)
    for name, cells in table.items():
        try:
            Y[:, problem.outcomes.index(name)] = cells.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name!r} must hold numbers, or NaN for a failure: {error}."
            ) from None
    if (is_outside := ~problem.are_within(points)).any():
        row, column = np.argwhere(is_outside)[0]
        name = list(problem.parameters)[column]
        warnings.warn(
            f"Row {row} has {points[row, column]:g} for {name!r}, which is outside its range. Such "
            "runs teach the model, but cannot be the best.",
            stacklevel=3,
        )
    return Y, np.isin(problem.outcomes, table.columns)
