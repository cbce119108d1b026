"""`scalegp suggest`. Its arguments are described in `commands`."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp._cli import cells
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, NoRowsError, Use, note
from scalegp._cli.writing import write_table
from scalegp.bo._optimizer import Optimizer
from scalegp.bo._parameters import Categorical, Constraint, Integer, Parameter, Real

_KINDS: dict[str, Any] = {"real": Real, "integer": Integer, "categorical": Categorical}
_SETTINGS = ("parameters", "objectives", "constraints", "candidates", "n_initial", "random_state")
_FAILED = "failed"


def _level(text: str, parameter: Categorical, mark: str) -> Any:
    """The level that a cell spells, in any letter case. An unknown one is left to be refused."""
    number = cells.to_numbers(pa.array([text]), mark)[0]
    exact = [level for level in parameter.levels if str(level) == text or level == number]
    loose = [level for level in parameter.levels if str(level).casefold() == text.casefold()]
    return exact[0] if exact else loose[0] if len(loose) == 1 else text


def _read_runs(
    path: Path, parameters: dict[str, Parameter], outcomes: list[str], dialect: Dialect
) -> pd.DataFrame:
    """The parameters' values, and the outcomes as text."""
    with open_table(path, [*parameters, *outcomes], dialect) as table:
        uses = [
            Use(table.find(name), "category" if isinstance(parameter, Categorical) else "number")
            for name, parameter in parameters.items()
        ]
        uses += [Use(table.find(name), "category", takes_gaps=True) for name in outcomes]
        batches = [
            pa.record_batch(typed, [*parameters, *outcomes]) for _, typed in table.read(uses)
        ]
    runs = pa.Table.from_batches(batches).to_pandas()
    for name, parameter in parameters.items():
        if isinstance(parameter, Categorical):
            texts = runs[name].astype(str)
            levels = {text: _level(text, parameter, dialect.decimal_mark) for text in set(texts)}
            runs[name] = texts.map(levels)
    return runs


def _descriptors(path: Path, name: str, levels: list[Any], dialect: Dialect) -> pd.DataFrame:
    """From a table whose first column holds the levels."""
    with open_table(path, [name], dialect) as table:
        first, *others = table.header
    parameters: dict[str, Parameter] = {first: Categorical(levels)}
    return _read_runs(path, parameters | dict.fromkeys(others, Real(0, 1)), [], dialect).set_index(
        first
    )


def _parameter(name: str, given: dict[str, Any], folder: Path, dialect: Dialect) -> Parameter:
    settings = dict(given)
    kind = settings.pop("type", "categorical" if "levels" in settings else "real").casefold()
    if kind not in _KINDS:
        raise ValueError(f"the type of {name!r} must be one of {list(_KINDS)}, not {kind!r}")
    if isinstance(file := settings.get("descriptors"), str):
        settings["descriptors"] = _descriptors(folder / file, name, settings["levels"], dialect)
    try:
        return _KINDS[kind](**settings)
    except TypeError:
        raise ValueError(
            f"[parameters.{name}] has {list(given)}, but needs levels, and may have descriptors; "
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
        settings = tomllib.loads(path.read_text("utf-8-sig"))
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
            pool = path.parent / settings["candidates"]
            settings["candidates"] = _read_runs(pool, parameters, [], dialect)
        return Optimizer(parameters, **settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {str(error).rstrip('.')}.") from error


def _values(texts: pd.Series, path: Path, mark: str) -> np.ndarray:
    """NaN where it failed or is empty."""
    texts = texts.astype("string").fillna("")
    values = cells.to_numbers(pa.array(texts, pa.string()), mark)
    wrong = np.flatnonzero(np.isnan(values) & ~texts.str.casefold().isin(["", _FAILED]))
    if len(wrong):
        raise ValueError(
            f"{path}, column {texts.name!r}, row {wrong[0] + 1} under the header: "
            f"{texts.iloc[wrong[0]]!r} is not a number with {mark!r} as its decimal mark. Write "
            f"one, or {_FAILED}, or leave it empty while it is pending."
        )
    return values


def _tell(optimizer: Optimizer, path: Path, dialect: Dialect) -> None:
    """Each row is a run of its own, so none may settle another."""
    problem = optimizer._problem
    runs = _read_runs(path, problem.parameters, problem.outcomes, dialect)
    X = problem.numbers(runs, str(path))
    Y = np.column_stack(
        [_values(runs[name], path, dialect.decimal_mark) for name in problem.outcomes]
    )
    optimizer._restart_from(X, Y, awaited=runs[problem.outcomes].isna().to_numpy())


def suggest(space: Path, results: Path, count: int, dialect: Dialect) -> None:
    optimizer = _optimizer(space, dialect)
    if not results.exists() or (results.is_file() and not results.stat().st_size):
        note(f"There are no runs in {results} yet, so these are the first.")
    else:
        with suppress(NoRowsError):
            _tell(optimizer, results, dialect)
    runs = optimizer.ask(count)
    for name, parameter in optimizer._problem.parameters.items():
        if isinstance(parameter, Categorical):
            runs[name] = runs[name].map(str)
        elif not (runs[name] % 1).any():
            runs[name] = runs[name].astype(int)
    # With empty outcomes, the rows can be pasted under the results as they are.
    batch = pa.RecordBatch.from_pandas(
        runs.assign(**dict.fromkeys(optimizer._problem.outcomes, ""))
    )
    write_table(None, batch.schema, iter([batch]), dialect.decimal_comma)
