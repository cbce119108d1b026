"""`scalegp predict`. Its arguments are described in `commands`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scalegp._cli import columns
from scalegp._cli.outputs import TYPED_ENDINGS, check_output, check_table_name, write_table
from scalegp._cli.reading import open_table
from scalegp._cli.table import Dialect, is_text, note
from scalegp._estimator.classifier import GPClassifier
from scalegp._estimator.regressor import GPRegressor
from scalegp._estimator.statistics import Statistics
from scalegp._runtime.progress import Progress
from scalegp._table.columns import Column, as_series, matching
from scalegp._table.schema import Encoded

# Without a leading zero or too many digits, a spreadsheet shows a number as it was written.
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{{0,10}})([{mark}]\d+)?)?$"


# Gives the new columns (n,) at encoded rows, from those and any `noise_var` or `exposure` (n,).
Answer = Callable[..., list[np.ndarray]]


def _of_amounts(gp: GPRegressor, **asked: Any) -> tuple[pa.Schema, Answer]:
    statistics = Statistics(gp, **asked)
    names = statistics.names
    if outputs := gp._output_names():
        names = [f"{name}_{output}" for output in outputs for name in names]

    def answer(X: Encoded, **extras: np.ndarray) -> list[np.ndarray]:
        values = np.stack(statistics.at(X, **extras), -1)
        return list(values.reshape(len(X.X), -1).T.copy())

    return pa.schema((name, pa.float64()) for name in names), answer


def _of_classes(gp: GPClassifier, exceed: float | None, latent: bool) -> tuple[pa.Schema, Answer]:
    if exceed is not None or latent:
        raise ValueError("A classifier gives probabilities, so takes no --exceed or --latent.")

    def answer(X: Any, **extras: np.ndarray) -> list[np.ndarray]:
        if extras:
            raise ValueError("A classifier takes no --noise-var or --exposure.")
        chances = gp.predict_proba(X)
        return [gp.classes_[chances.argmax(1)], *chances.T.copy()]

    fields = [(f"probability_{label}", pa.float64()) for label in gp.classes_]
    return pa.schema([("class", pa.array(gp.classes_).type), *fields]), answer


def _for_a_sheet(texts: pa.Array, mark: str) -> pa.Array:
    """A CSV file's column of plain numbers becomes numbers. Anything else stays text."""
    if not matching(texts, _PLAIN_NUMBER.format(mark=mark)).all():
        return texts
    return pa.array(Column().parse(as_series(texts), mark)[0], from_pandas=True)


def predict(
    model: Path,
    table: Path,
    output: Path | None,
    level: float,
    exceed: float | None,
    latent: bool,
    prefix: str,
    inputs: str | None,
    dialect: Dialect,
    **named: str | None,
) -> None:
    check_output(output, model, table)
    check_table_name(output)
    gp = columns.load_model(model)
    extras = columns.take_extras(named)
    if columns.schema_of(gp).exposure_name and "exposure" not in extras and not latent:
        note("Predicting for an exposure of 1. For each row's own, add --exposure.")
    input_names = columns.inputs_for(gp, inputs)
    if isinstance(gp, GPClassifier):
        new, answer = _of_classes(gp, exceed, latent)
    else:
        new, answer = _of_amounts(gp, level=level, exceed=exceed, latent=latent)
    added = [field.with_name(prefix + field.name) for field in new]
    ending = output and output.suffix.lower()

    opened = open_table(table, [*input_names, *extras.values()], dialect)
    for name in opened.header:
        if any(name.casefold() == field.name.casefold() for field in added):
            raise ValueError(f"{table} already has a column {name!r}. Add --prefix gp_, say.")
    inputs_used = columns.uses_by(gp, opened, input_names)
    uses = inputs_used + columns.Observed([], extras).uses(opened)
    fields = list(opened.schema)
    # In a format that has types, the columns that were read as numbers are stored so.
    converted = {
        use.position: place
        for place, use in enumerate(uses)
        if ending in TYPED_ENDINGS
        and use.column.kind == "number"
        and is_text(fields[use.position].type)
    }
    for column in converted:
        fields[column] = fields[column].with_type(pa.float64())
    schema = pa.schema(fields + added)

    def batches() -> Iterator[pa.RecordBatch]:
        with Progress("auto").stage("Predicting", unit="row") as tick:
            for batch, values in opened.read(uses, are_observations=False):
                cells, known = np.hsplit(values, [len(inputs_used)])
                for use, read in zip(inputs_used, cells.T, strict=True):
                    given = as_series(batch.column(use.position), opened.header[use.position])
                    use.column.warn_of_surprises(given, read)
                X = columns.schema_of(gp).encoded_part(cells)
                answers = answer(X, **dict(zip(extras, known.T, strict=True)))
                copied = list(batch.columns)
                if ending == ".xlsx" and opened.separator:
                    copied = [_for_a_sheet(texts, dialect.decimal_mark) for texts in copied]
                for column, place in converted.items():
                    copied[column] = pa.array(values[:, place], from_pandas=True)
                yield pa.record_batch([*copied, *answers], schema.names)
                tick(len(batch))

    write_table(output, schema, batches(), dialect.decimal_mark)
