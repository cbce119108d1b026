"""`scalegp suggest`. Its arguments are described in `commands`."""

import math
import sys
import tomllib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scalegp._cli.columns import in_own_spelling
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, Table, Use, folded, note
from scalegp._table.columns import Column, labels_of
from scalegp.bo._optimizer import Optimizer
from scalegp.bo._parameters import Categorical, Constraint, Parameter, Real
from scalegp.bo._problem import KINDS, Problem

_SETTINGS = ("parameters", "objectives", "constraints", "candidates", "n_initial", "random_state")
_FAILED = "failed"
_CAMPAIGN = "campaign"
# A proposal is rounded to the fewest of these digits of its range that keep it allowed.
_DIGITS = range(4, 13)


def _level(text: str, parameter: Categorical, mark: str) -> Any:
    """The level that a cell spells, in any letter case. An unknown one is left to be refused."""
    number = Column().parse(pd.Series([text]), mark)[0].item()
    exact = [level for level in parameter.levels if str(level) == text or level == number]
    loose = [level for level in parameter.levels if str(level).casefold() == text.casefold()]
    return exact[0] if exact else loose[0] if len(loose) == 1 else text


def _read_runs(table: Table, parameters: dict[str, Parameter], outcomes: list[str]) -> pd.DataFrame:
    """The parameters' values, and the outcomes as text."""
    categories = {name: one for name, one in parameters.items() if isinstance(one, Categorical)}
    uses = {name: Use(table.find(name)) for name in parameters}
    for name, category in categories.items():
        uses[name] = Use(table.find(name), Column("category", tuple(map(str, category.levels))))
    uses |= {name: Use(table.find(name), Column("category"), takes_gaps=True) for name in outcomes}
    rows, values = table.load(list(uses.values()), are_observations=True)
    runs = pd.DataFrame(values, columns=list(uses))
    for name in (*categories, *outcomes):
        places, labels = labels_of(table.series(rows, uses[name]))
        if name in categories:
            labels = [_level(text, categories[name], table.dialect.decimal_mark) for text in labels]
        runs[name] = np.array(labels, dtype=object)[places]
    return runs


def _descriptors(path: Path, name: str, levels: list[Any], dialect: Dialect) -> pd.DataFrame:
    """From a table whose first column holds the levels."""
    table = open_table(path, [name], dialect)
    first, *others = table.header
    parameters: dict[str, Parameter] = {first: Categorical(levels)}
    return _read_runs(table, parameters | dict.fromkeys(others, Real(0, 1)), []).set_index(first)


def _parameter(name: str, given: dict[str, Any], folder: Path, dialect: Dialect) -> Parameter:
    settings = dict(given)
    usual = "fidelity" if "costs" in settings else "categorical" if "levels" in settings else "real"
    kind = settings.pop("type", usual).casefold()
    if isinstance(settings.get("costs"), list) and "levels" in settings:
        if len(settings["costs"]) != len(settings["levels"]):
            raise ValueError(f"{name!r} needs one of its costs for each of its levels")
        settings["costs"] = dict(zip(settings.pop("levels"), settings["costs"], strict=True))
    if kind not in KINDS:
        raise ValueError(f"the type of {name!r} must be one of {list(KINDS)}, not {kind!r}")
    if isinstance(file := settings.get("descriptors"), str):
        settings["descriptors"] = _descriptors(folder / file, name, settings["levels"], dialect)
    try:
        return KINDS[kind](**settings)
    except TypeError:
        raise ValueError(
            f"[parameters.{name}] has {list(given)}, but needs levels, and may have descriptors or "
            "costs; "
            "or needs low and high, and may have step, log and type"
        ) from None


def _constraint(given: dict[str, Any]) -> Constraint:
    """What it is on may go by any name, such as `outcome` or `coefficients`."""
    on = [value for key, value in given.items() if key not in ("low", "high")]
    if len(on) != 1:
        raise ValueError(f"[[constraints]] has {list(given)}, but needs on, and low or high")
    return Constraint(on[0], given.get("low"), given.get("high"))


def _optimizer(path: Path, dialect: Dialect) -> Optimizer:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is no SPACE.toml in UTF-8. If it is a model, `scalegp next {path}` gives the "
            "points that would teach it most."
        ) from None
    try:
        settings = tomllib.loads(text)
        if unknown := [key for key in settings if key not in _SETTINGS]:
            raise ValueError(f"{unknown[0]!r} is none of {list(_SETTINGS)}")
        given = settings.pop("parameters", None)
        if not given or not all(isinstance(one, dict) for one in given.values()):
            raise ValueError("it needs a [parameters.NAME] for each parameter")
        parameters = {
            name: _parameter(name, one, path.parent, dialect) for name, one in given.items()
        }
        settings["constraints"] = list(map(_constraint, settings.get("constraints", [])))
        if "candidates" in settings:
            pool = open_table(path.parent / settings["candidates"], list(parameters), dialect)
            settings["candidates"] = _read_runs(pool, parameters, [])
        return Optimizer(parameters, **settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {str(error).rstrip('.')}.") from error


def _values(texts: pd.Series, table: Table) -> np.ndarray:
    """NaN where it failed or is empty."""
    mark = table.dialect.decimal_mark
    values, _ = Column().parse(texts, mark)
    wrong = np.flatnonzero(np.isnan(values) & ~texts.str.casefold().isin(["", _FAILED]))
    if len(wrong):
        raise ValueError(
            f"{table.path}, column {texts.name!r}, row {wrong[0] + 1} under the header: "
            f"{texts.iloc[wrong[0]]!r} is not a number with {mark!r} as its decimal mark. Write "
            f"one, or {_FAILED}, or leave it empty while it is pending."
        )
    return values


def _tell(optimizer: Optimizer, table: Table) -> None:
    """Each row is a run of its own, so none may settle another."""
    problem = optimizer._problem
    is_own = _CAMPAIGN in folded([*problem.parameters, *problem.outcomes])
    labels = [_CAMPAIGN] * (table.has(_CAMPAIGN) and not is_own)
    runs = _read_runs(table, problem.parameters, problem.outcomes + labels)
    X = problem.numbers(runs, str(table.path))
    Y = np.column_stack([_values(runs[name], table) for name in problem.outcomes])
    if (is_outside := ~problem.are_within(X)).any():
        row, column = np.argwhere(is_outside)[0]
        name = list(problem.parameters)[column]
        warnings.warn(
            f"{is_outside.any(axis=1).sum()} of the {len(X)} runs in {table.path} lie outside the "
            f"ranges: row {row + 1} has {X[row, column]:g} for {name!r}. Check the units. "
            "Such runs teach the model, but cannot be the best.",
            stacklevel=2,
        )
    awaited = (runs[problem.outcomes] == "").to_numpy()
    campaigns = runs[_CAMPAIGN].to_numpy(str) if labels else np.full(len(X), "")
    for name in dict.fromkeys(campaigns.tolist()):
        rows = campaigns == name
        optimizer._restart_from(X[rows], Y[rows], awaited[rows], name)
    if (campaigns != "").all():
        note("Every run names a campaign, and so counts as past. Leave it empty for this one's.")


def _fixed(settings: list[str], problem: Problem, mark: str) -> dict[str, Any]:
    fixed = {}
    for setting in settings:
        given, equals, text = (part.strip() for part in setting.partition("="))
        (name,) = in_own_spelling([given], list(problem.parameters))
        if not equals or name not in problem.parameters or name in fixed:
            raise ValueError(
                f"--fixed takes NAME=VALUE, once for any of {list(problem.parameters)}, not "
                f"{setting!r}."
            )
        one = problem.parameters[name]
        fixed[name] = (
            _level(text, one, mark) if isinstance(one, Categorical) else text.replace(mark, ".")
        )
    return fixed


def _rounded(problem: Problem, run: np.ndarray) -> np.ndarray:
    """A run (d,) without the digits that only tell where the search stopped."""
    for digits in _DIGITS if problem.candidates is None else ():
        rounded = run.copy()
        for place, one in enumerate(problem.parameters.values()):
            if isinstance(one, Real) and one._count == math.inf:
                size = min(one.high - one.low, run[place] if one.log else math.inf)
                rounded[place] = round(float(run[place]), digits - math.floor(math.log10(size)))
        if problem.are_allowed(rounded[None])[0]:
            return rounded
    return run


def _as_texts(problem: Problem, runs: pd.DataFrame, mark: str) -> dict[str, list[str]]:
    X = np.array([_rounded(problem, run) for run in problem.numbers(runs, "The proposal")])
    texts = {}
    for (name, parameter), values in zip(problem.parameters.items(), X.T, strict=True):
        if isinstance(parameter, Categorical):
            texts[name] = [str(parameter.levels[int(place)]) for place in values]
        else:
            # Adding 0 turns -0 into 0.
            plain = [np.format_float_positional(value + 0.0, trim="-") for value in values]
            texts[name] = [text.replace(".", mark) for text in plain]
    return texts


def suggest(
    space: Path, results: Path, count: int, fixed: list[str] | None, dialect: Dialect
) -> None:
    optimizer = _optimizer(space, dialect)
    problem = optimizer._problem
    header = [*problem.parameters, *problem.outcomes]
    positions = list(range(len(problem.parameters)))
    separator = ";" if dialect.decimal_comma else ","
    if not results.exists() or (results.is_file() and not results.stat().st_size):
        note(f"There are no runs in {results} yet, so these are the first.")
    else:
        table = open_table(results, header, dialect, empty=True)
        header, separator = table.header, table.separator or separator
        positions = list(map(table.find, problem.parameters))
        if table.first_rows is not None:
            _tell(optimizer, table)
    runs = optimizer.ask(count, fixed=_fixed(fixed or [], problem, dialect.decimal_mark))
    texts = _as_texts(problem, runs, dialect.decimal_mark)
    # In the file's own layout, the rows can be pasted under the results as they are.
    rows = pd.DataFrame(dict(zip(positions, texts.values(), strict=True)))
    rows = rows.reindex(columns=range(len(header)))
    text = rows.to_csv(sep=separator, header=header, index=False, lineterminator="\n")
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
