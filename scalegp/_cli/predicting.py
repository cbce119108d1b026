"""`scalegp predict` and `forecast`. Their arguments are described in `commands`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from scalegp import series
from scalegp._cli import columns, outputs
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, is_text, note
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor, fitted_model
from scalegp._estimator.statistics import Statistics
from scalegp._runtime.progress import Progress
from scalegp._table.columns import Column, as_series, matching
from scalegp.series._timeline import Timeline

# Without a leading zero or too many digits, a spreadsheet shows a number as it was written.
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{{0,10}})([{mark}]\d+)?)?$"

# Gives the new columns (n,) by name, from encoded rows and any `noise_var` or `exposure` (n,).
Answer = Callable[..., dict[str, np.ndarray]]


def _of_amounts(gp: GPRegressor, **asked: Any) -> Answer:
    statistics = Statistics(gp, **asked)
    endings = [f"_{output}" for output in gp._output_names()] or [""]
    names = [name + ending for ending in endings for name in statistics.names]

    def answer(X: Any, **extras: np.ndarray) -> dict[str, np.ndarray]:
        values = np.stack(statistics.at(X, **extras), -1).reshape(-1, len(names))
        return dict(zip(names, values.T.copy(), strict=True))

    return answer


def _of_classes(gp: GPClassifier) -> Answer:
    def answer(X: Any) -> dict[str, np.ndarray]:
        chances = gp.predict_proba(X)
        each = zip(gp.classes_, chances.T.copy(), strict=True)
        return {"class": gp.classes_[chances.argmax(1)]} | {f"probability_{c}": p for c, p in each}

    return answer


def _for_a_sheet(texts: pa.Array, mark: str) -> pa.Array:
    """A CSV file's column of plain numbers becomes numbers. Anything else stays text."""
    if not matching(texts, _PLAIN_NUMBER.format(mark=mark)).all():
        return texts
    return pa.array(Column().parse(as_series(texts), mark)[0], from_pandas=True)


def predict(
    model: Path,
    table: Path,
    output: Path | None,
    prefix: str,
    inputs: str | None,
    dialect: Dialect,
    **asked: Any,
) -> None:
    """`asked` are the extras' columns, and the arguments of `Statistics`."""
    outputs.check_table_output(output, model, table)
    gp = columns.load_model(model)
    schema, extras = columns.schema_of(gp), columns.take_extras(asked)
    if schema.exposure_name and "exposure" not in extras and not asked["latent"]:
        note("Predicting for an exposure of 1. For each row's own, add --exposure.")
    if isinstance(gp, GPRegressor):
        answer = _of_amounts(gp, **asked)
    elif extras or asked["exceed"] is not None or asked["latent"]:
        raise ValueError("A classifier takes no --exceed, --latent, --noise-var or --exposure.")
    else:
        answer = _of_classes(gp)
    input_names = columns.inputs_for(gp, inputs)
    opened = open_table(table, [*input_names, *extras.values()], dialect)
    uses = columns.uses_by(gp, opened, input_names) + columns.Observed([], extras).uses(opened)
    ending = output and output.suffix.lower()

    def copied(rows: pa.RecordBatch, values: np.ndarray) -> list[pa.Array]:
        """In a format that has types, the columns that were read as numbers are stored so."""
        cells = list(rows.columns)
        if ending == ".xlsx" and opened.separator:
            cells = [_for_a_sheet(texts, dialect.decimal_mark) for texts in cells]
        for use, read in zip(uses, values.T, strict=True):
            was_parsed = use.column.kind == "number" and is_text(rows[use.position].type)
            if was_parsed and ending in outputs.TYPED_ENDINGS:
                cells[use.position] = pa.array(read, from_pandas=True)
        return cells

    def batches() -> Iterator[pa.RecordBatch]:
        with Progress("auto").stage("Predicting", unit="row") as tick:
            for rows, values in opened.read(uses, are_observations=False):
                cells, known = np.hsplit(values, [len(input_names)])
                for use, read in zip(uses, cells.T, strict=False):
                    use.column.warn_of_surprises(opened.series(rows, use), read)
                new = answer(schema.encoded_part(cells), **dict(zip(extras, known.T, strict=True)))
                added = [prefix + name for name in new]
                if taken := list(filter(opened.has, added)):
                    raise ValueError(f"{table} already has {taken}. Add --prefix gp_, say.")
                yield pa.record_batch([*copied(rows, values), *new.values()], opened.header + added)
                tick(len(rows))

    outputs.write_table(output, batches(), dialect.decimal_mark)


def _as_horizon(text: str) -> int | float | str:
    if re.fullmatch(r"[+-]?\d+", text.strip()):
        return int(text)
    return float(text) if re.fullmatch(r"[+-]?\d*\.\d*\d", text.strip()) else text


def _other_columns(gp: GPRegressor, path: Path, dialect: Dialect) -> pd.DataFrame:
    """The table's cells for the model's columns, among which the time may be missing."""
    timeline = Timeline.of(fitted_model(gp, "forecast"), "forecast")
    names = columns.inputs_for(gp, None)
    time = names[timeline.place]
    table = open_table(path, [name for name in names if name != time] or names, dialect)
    found = [name if name != time or table.has(time) else None for name in names]
    uses = columns.uses_by(gp, table, found)
    rows, values = table.load(uses, are_observations=False)
    frame: dict[str, Any] = {}
    for name, use, read in zip(filter(None, found), uses, values.T, strict=True):
        if name == time:
            frame[name] = timeline.shown(read)
        else:
            frame[name] = read if use.column.kind == "number" else table.series(rows, use)
    return pd.DataFrame(frame)


def forecast(
    model: Path,
    horizon: str,
    at: list[str] | None,
    output: Path | None,
    level: float,
    dialect: Dialect,
) -> None:
    tables = [Path(one) for one in at or [] if "=" not in one or Path(one).exists()]
    if tables and len(at or []) > 1:
        raise ValueError("--at takes one table, or else COLUMN=VALUE for each column.")
    is_picture = output is not None and output.suffix.lower() in outputs.PICTURE_ENDINGS
    (outputs.check_output if is_picture else outputs.check_table_output)(output, model, *tables)
    gp = columns.load_model(model)
    if not isinstance(gp, GPRegressor):
        raise ValueError("A classifier has no forecast. Give the times to `scalegp predict`.")
    others: Any = None
    if tables:
        others = _other_columns(gp, tables[0], dialect)
    elif at:
        names = columns.schema_of(gp).names
        others = {names[i] if names else i: one for i, one in columns.held_inputs(gp, at).items()}
    table = series.forecast(gp, _as_horizon(horizon), at=others, level=level)
    if output is not None and is_picture:
        outputs.write_picture(output, series.plot(gp, _as_horizon(horizon), at=others))
        return
    if table.index.name in table.columns:
        table = table.add_prefix("forecast_")
    rows = pa.RecordBatch.from_pandas(table.reset_index(), preserve_index=False)
    outputs.write_table(output, iter([rows]), dialect.decimal_mark)
